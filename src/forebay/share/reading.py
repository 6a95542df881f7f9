"""Read one listed file at any offset, through the cache."""

import errno
import io
import os
import threading
from collections.abc import Callable, Iterator
from typing import Any

from forebay.fetch.client import Session
from forebay.storage.files import File, Span

WHOLE = 4 << 20  # Smaller files are one entry: the one that readers and `forebay warm` make.
BLOCK = 1 << 20
MOST_AHEAD = 32  # Blocks.


class Ranges:
    """Fetches the blocks that are read, and more of them ahead the longer reading goes in order."""

    def __init__(
        self, session: Session, file: File, on_store: Callable[[], None] | None = None
    ) -> None:
        """`on_store` is called when a read first puts some of the file in the cache."""
        self.file = file
        self._session = session
        self._on_store = on_store
        self._block = max(file.size, 1) if file.size <= WHOLE else BLOCK
        self._number, self._data = -2, memoryview(b"")  # The block that was read last.
        # A reader may have cached a large file in one entry.
        self._whole = (
            session.cache.view(Span(file, 0, file.size).entry) if self._count > 1 else None
        )
        self._ahead = 0
        self._tickets: dict[int, int] = {}
        self._lock = threading.Lock()

    def read(self, start: int, size: int) -> bytes:
        stop = min(start + size, self.file.size)
        numbers = range(start // self._block, -(-stop // self._block) if start < stop else 0)
        with self._lock:
            return b"".join(
                self._get(n, numbers[-1])[max(0, start - n * self._block) : stop - n * self._block]
                for n in numbers
            )

    def pieces(self) -> Iterator[bytes]:
        """All of it, for a caller that stores it: what is fetched is not cached as well."""
        if self._whole is not None:
            yield from (self.read(at, BLOCK) for at in range(0, self.file.size, BLOCK))
            return
        for first in range(0, self._count, MOST_AHEAD):
            spans = map(self._span, range(first, self._count)[:MOST_AHEAD])
            yield from self._session.read(list(spans), keep=False)

    def close(self) -> None:
        self._session.release(list(self._tickets.values()))
        self._tickets.clear()

    @property
    def _count(self) -> int:
        return -(-self.file.size // self._block)

    def _span(self, number: int) -> Span:
        return Span(
            self.file, number * self._block, min((number + 1) * self._block, self.file.size)
        )

    def _get(self, number: int, last: int) -> memoryview:
        if number == self._number:
            return self._data
        session = self._session
        span = self._span(number)
        if (whole := self._whole) is not None:
            data = whole[span.start : span.stop].data
        else:
            self._look_ahead(number, last)
            on_store = None if session.cache.has(span.entry) else self._on_store
            data = memoryview(session.read([span])[0])
            if on_store is not None and session.cache.has(span.entry):
                self._on_store = None
                on_store()
            if number in self._tickets:
                session.release([self._tickets.pop(number)])
        self._number = number
        self._data = data
        return data

    def _look_ahead(self, number: int, last: int) -> None:
        if number == self._number + 1:
            self._ahead = min(2 * self._ahead + 1, MOST_AHEAD)
        else:
            self._ahead = 0
            self.close()
        stop = min(max(number + self._ahead, min(last, number + MOST_AHEAD)) + 1, self._count)
        for ahead in range(number + 1, stop):
            if ahead not in self._tickets:
                self._tickets[ahead] = self._session.hint([self._span(ahead)])


class Stream(io.RawIOBase):
    def __init__(self, ranges: Ranges) -> None:
        self._ranges = ranges
        self._position = 0
        self.name = ranges.file.url
        self.mode = "rb"

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        position = offset + (0, self._position, self._ranges.file.size)[whence]
        if position < 0:
            raise OSError(errno.EINVAL, "cannot seek to before the start", self.name)
        self._position = position
        return position

    def readinto(self, buffer: Any) -> int:
        data = self._take(len(view := memoryview(buffer).cast("B")))
        view[: len(data)] = data
        return len(data)

    def readall(self) -> bytes:
        return self._take(self._ranges.file.size)

    def close(self) -> None:
        self._ranges.close()
        super().close()

    def _take(self, size: int) -> bytes:
        data = self._ranges.read(self._position, size)
        self._position += len(data)
        return data
