"""Seconds that this thread has spent on things that `Loader.stats()` tells apart from decoding."""

import resource
import threading
import time
from contextlib import suppress


class _Spent(threading.local):
    """Running totals, one set a thread."""

    fetching = 0.0
    function = 0.0
    starting = 0.0  # Importing torch, and handing workers their code.


spent = _Spent()


class in_function:
    """Counts a block as the user's function, but for what Forebay reads for it in there."""

    def __enter__(self) -> None:
        self._started = time.perf_counter() - spent.fetching

    def __exit__(self, *_: object) -> None:
        spent.function += time.perf_counter() - spent.fetching - self._started


def blocked_seconds() -> float:
    """A clock that runs while this process neither computes nor waits for a free CPU."""
    children = resource.getrusage(resource.RUSAGE_CHILDREN)
    busy = time.process_time() + children.ru_utime + children.ru_stime
    with suppress(OSError), open("/proc/thread-self/schedstat", "rb", buffering=0) as counts:
        busy += int(counts.read().split()[1]) / 1e9  # Only Linux tells the time in its queue.
    return time.perf_counter() - busy
