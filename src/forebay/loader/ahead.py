"""Run an iterator in a thread, a bounded way ahead of whoever reads it."""

import threading
from collections import deque
from collections.abc import Callable, Iterator
from typing import TypeVar

T = TypeVar("T")


class Ahead(Iterator[T]):
    """An iterator that a thread fills. An error is raised after the items that came before it.

    `load` gives an item's share of the buffer, which is full at 1.
    """

    def __init__(self, name: str, items: Iterator[T], load: Callable[[T], float]) -> None:
        self._buffer: deque[tuple[T, float]] = deque()
        self._load = 0.0
        self._end: BaseException | None = None
        self._changed = threading.Condition()
        self.thread = threading.Thread(
            target=self._fill, args=(items, load), name=f"forebay-{name}", daemon=True
        )
        self.thread.start()

    def __next__(self) -> T:
        with self._changed:
            self.wait(None)
            if not self._buffer:
                assert self._end is not None
                raise self._end
            item, load = self._buffer.popleft()
            self._load = self._load - load if self._buffer else 0.0
            self._changed.notify_all()
            return item

    def wait(self, seconds: float | None) -> bool:
        """Whether `next` would return at once."""
        with self._changed:
            return self._changed.wait_for(lambda: bool(self._buffer or self._end), seconds)

    def close(self) -> None:
        with self._changed:
            self._end = StopIteration()
            self._buffer.clear()
            self._changed.notify_all()

    def _fill(self, items: Iterator[T], load: Callable[[T], float]) -> None:
        try:
            while self._room():
                self._put(next(items), load)
        except BaseException as error:
            with self._changed:
                self._end = self._end or error
                self._changed.notify_all()

    def _room(self) -> bool:
        with self._changed:
            self._changed.wait_for(lambda: self._load < 0.999 or self._end)
            return self._end is None

    def _put(self, item: T, load: Callable[[T], float]) -> None:
        share = load(item)
        with self._changed:
            if self._end is None:
                self._buffer.append((item, share))
                self._load += share
                self._changed.notify_all()
