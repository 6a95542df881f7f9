"""The process's threads that wait for the network, and its limit on those that compute."""

import itertools
import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from queue import SimpleQueue
from typing import TypeVar
from weakref import WeakValueDictionary

from forebay._machine import usable_cpus
from forebay._memo import Memo

T = TypeVar("T")

THREADS = 64  # Most of them wait for the network.

_process = Memo()
_thread = threading.local()  # Its `turn` is the queue from which the thread has a turn.
_pools: WeakValueDictionary[tuple[int, str], ThreadPoolExecutor] = WeakValueDictionary()


@contextmanager
def working() -> Iterator[None]:
    """Take a turn on a CPU. More busy threads than CPUs would only starve the training loop."""
    turns = _process.here("turns", _free_turns)
    with waiting():  # A thread that already has a turn does not take a second.
        turns.get()
        _thread.turn = turns
        try:
            yield
        finally:
            _thread.turn = None
            turns.put(None)


def _free_turns() -> SimpleQueue[None]:
    """A queue is a semaphore that runs no Python."""
    turns = SimpleQueue[None]()
    for _ in range(usable_cpus()):
        turns.put(None)
    return turns


@contextmanager
def waiting(long: bool = True) -> Iterator[None]:
    """Lend this thread's turn, if it has one, to another.

    If a lock is held across a wait, take the lock inside `waiting` too. Otherwise the threads that
    queue for the lock may hold every turn, and the lock's holder would never get one back.
    """
    turn = getattr(_thread, "turn", None)
    if turn is None or not long:
        yield
        return
    _thread.turn = None
    turn.put(None)
    try:
        yield
    finally:
        turn.get()
        _thread.turn = turn


def in_order(
    calls: Iterable[Callable[[], T]], most_ahead: int, gradually: bool = False
) -> Iterator[T]:
    """Each call's result, while up to `most_ahead` later calls are made on the shared threads.

    With `gradually` it goes one further ahead for each result taken, so a peek costs one call.
    The caller makes a call itself if no thread has begun it. So calls can nest without deadlock.
    """
    left = iter(calls)
    started = deque[tuple[Callable[[], T], Future[T]]]()

    def oldest() -> T:
        call, future = started.popleft()
        with waiting():
            return call() if future.cancel() else future.result()

    try:
        for taken in itertools.count():
            ahead = min(taken, most_ahead) if gradually else most_ahead
            wanted = itertools.islice(left, ahead + 1 - len(started))
            started.extend((call, _start(call)) for call in wanted)
            if not started:
                return
            yield oldest()
    finally:
        for _, future in started:
            future.cancel()


def shared_pool(name: str, size: int) -> ThreadPoolExecutor:
    """The process's pool of this name. Its threads end when nothing refers to it any more."""
    key = os.getpid(), name
    return _pools.get(key) or _pools.setdefault(key, ThreadPoolExecutor(size, name))


def _start(call: Callable[[], T]) -> Future[T]:
    pool = shared_pool("forebay-wait", THREADS)
    try:
        return pool.submit(lambda _: call(), pool)  # The argument keeps the pool alive.
    except RuntimeError:  # The main thread has ended, so the caller has to make the call.
        return Future()
