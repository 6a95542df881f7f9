"""Make numbered things ahead of their use, on the process's CPUs, the urgent ones first."""

import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from typing import Generic, TypeVar
from weakref import WeakValueDictionary

from forebay._machine import usable_cpus
from forebay.fetch.threads import shared_pool

T = TypeVar("T")


class Opening(Future[T]):
    """One thing on its way. It is made only while something refers to this, and freed with it."""

    def __init__(self, make: Callable[[], T], held: object) -> None:
        super().__init__()
        self._make = make
        self._held = held  # What it is made from.
        self._unclaimed = threading.Lock()

    def run(self) -> None:
        if self._unclaimed.acquire(blocking=False):
            try:
                self.set_result(self._make())
            except BaseException as error:
                self.set_exception(error)
            self._held = None

    def get(self) -> T:
        """The caller makes it if no thread has begun to. So openings can nest without deadlock."""
        self.run()
        return self.result()


class Openings(Generic[T]):
    """`prepare(number, soon)` begins to fetch what `make(number)` will need, and holds it."""

    def __init__(self, make: Callable[[int], T], prepare: Callable[[int, bool], object]) -> None:
        self._make = make
        self._prepare = prepare
        self._open: WeakValueDictionary[int, Opening[T]] = WeakValueDictionary()
        self._lock = threading.Lock()
        self._soon = deque[int]()
        self._later = deque[int]()
        self._pool = shared_pool("forebay-text", usable_cpus())

    def open(self, number: int, soon: bool = True) -> Opening[T]:
        opening = self._open.get(number)
        if opening is None or (opening.done() and opening.exception()):
            new = Opening(lambda: self._make(number), self._prepare(number, soon))
            with self._lock:
                if self._open.get(number, opening) is opening:
                    self._open[number] = new
                opening = self._open.get(number, new)
        elif opening.done() or not soon:
            return opening
        (self._soon if soon else self._later).append(number)
        with suppress(RuntimeError):  # The main thread has ended, so the caller has to make it.
            self._pool.submit(self._run_next)
        return opening

    def close(self) -> None:
        self._soon.clear()
        self._later.clear()

    def _run_next(self) -> None:
        with self._lock, suppress(IndexError):
            opening = None
            opening = self._open.get((self._soon or self._later).popleft())
        if opening is not None:
            opening.run()
