"""The locks by which processes share the cache. They are the kernel's, and end with their process.

No wait for one is endless, since its holder may be suspended.
"""

import fcntl
import os
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress

import xxhash

LOCK_WAIT_S = 0.5
# How long to wait for another process's claim. A suspended process holds many claims, so after
# one wait in vain the next waits are short for a while.
PATIENCE_S = 8.0
SHORT_PATIENCE_S = 0.25
IMPATIENT_FOR_S = 60.0
SLOWEST_FILL = 5e6  # Bytes a second. A large entry is given this much more time.
SHORTEST_PAUSE_S = 0.01
LONGEST_PAUSE_S = 0.1
CLAIMED_AT_ONCE = 8  # Few, so that jobs that want the same entries share the work.


def try_lock(descriptor: int, kind: int = fcntl.LOCK_EX) -> bool:
    """Lock a whole file, unless another process has it.

    On NFS, an exclusive lock needs a file that is open for writing.
    If the file system has no locks, go on as if the lock were held.
    """
    try:
        fcntl.flock(descriptor, kind | fcntl.LOCK_NB)
    except OSError as error:
        return not isinstance(error, BlockingIOError)
    return True


@contextmanager
def open_locked(
    path: str, kind: int = fcntl.LOCK_EX, wait_s: float = LOCK_WAIT_S
) -> Iterator[tuple[int, bool]]:
    """Open or create a private file. Gives its descriptor, and whether its lock came in time."""
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
    try:
        deadline = time.monotonic() + wait_s
        while not (locked := try_lock(descriptor, kind)) and time.monotonic() < deadline:
            time.sleep(0.0005)
        yield descriptor, locked
    finally:
        if kind == fcntl.LOCK_EX:  # Closing is not enough, since a fork may hold a copy.
            with suppress(OSError):
                fcntl.flock(descriptor, fcntl.LOCK_UN)
        os.close(descriptor)


class Claims:
    """Which process is filling which entry. A claim is a lock on one byte of the claims file."""

    def __init__(self, claims_file: Callable[[], int]) -> None:
        self._file = claims_file
        self._impatient_until = 0.0

    @contextmanager
    def taking(
        self, names: Mapping[int, str], size: int
    ) -> Iterator[tuple[Iterator[float], list[int]]]:
        """Claim a few of these entries, which take `size` bytes of work, until the block ends.

        Gives the pauses to sleep, in a thread or an event loop, while other processes hold all of
        them. After the last pause, the list has the numbers of the entries to fill: those that
        were claimed, or all if the wait was given up. Look for them in the cache again first.
        """
        mine: list[int] = []

        def pauses() -> Iterator[float]:
            since = time.monotonic()
            while True:
                for number, name in names.items():
                    if self._lock(name, fcntl.LOCK_EX | fcntl.LOCK_NB):
                        mine.append(number)
                    if len(mine) == CLAIMED_AT_ONCE:
                        break
                if mine:
                    return
                now = time.monotonic()
                patience = SHORT_PATIENCE_S if now < self._impatient_until else PATIENCE_S
                if now - since > patience + size / SLOWEST_FILL:
                    self._impatient_until = now + IMPATIENT_FOR_S
                    mine.extend(names)
                    return
                yield min(SHORTEST_PAUSE_S + (now - since) / 8, LONGEST_PAUSE_S)

        try:
            yield pauses(), mine
        finally:
            for number in mine:
                self._lock(names[number], fcntl.LOCK_UN)

    def _lock(self, name: str, action: int) -> bool:
        try:
            fcntl.lockf(self._file(), action, 1, xxhash.xxh3_64_intdigest(name.encode()) >> 2)
        except OSError as error:  # With no cache, or no locks, each process fills for itself.
            return not isinstance(error, BlockingIOError)
        return True
