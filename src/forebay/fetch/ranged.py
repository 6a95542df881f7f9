"""Read parts of a file: many small ranges at once, or as a file object for another library."""

import io
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from forebay._mapping import Buffer
from forebay.fetch.access import Access
from forebay.order.hashing import Indices
from forebay.storage.files import File, Span


def merged(file: File, starts: Indices, stops: Indices, gap: int) -> list[Span]:
    """Sorted spans that cover these ranges. Those at most `gap` bytes apart share one."""
    if not len(starts):
        return []
    order = np.argsort(starts)
    starts = starts[order]
    reach = np.maximum.accumulate(stops[order])
    apart = starts[1:] > reach[:-1] + gap
    firsts = starts[np.append(True, apart)]
    lasts = reach[np.append(apart, True)]
    return [Span(file, *pair) for pair in zip(firsts.tolist(), lasts.tolist(), strict=True)]


class Fetched:
    """Some ranges of a file, read at once through the cache and laid end to end in `data`."""

    def __init__(self, access: Access, file: File, starts: Indices, stops: Indices, gap: int = 0):
        spans = merged(file, starts, stops, gap)
        self.data: Buffer = np.frombuffer(b"".join(access.read(spans)), np.uint8)
        self._starts = np.array([span.start for span in spans], np.int64)
        sizes = np.array([span.size for span in spans], np.int64)
        self._shifts = np.cumsum(sizes) - sizes - self._starts

    def find(self, positions: Indices) -> Indices:
        """Where these positions in the file are in `data`."""
        return positions + self._shifts[self._starts.searchsorted(positions, "right") - 1]


class RangedFile(io.RawIOBase):
    """A file object that reads past the cache. What `hold` fetched costs no further request."""

    def __init__(self, file: File, access: Access) -> None:
        self._file = file
        self._access = access
        self._at = 0
        self._held: list[tuple[Span, bytes]] = []

    def hold(self, spans: Sequence[Span]) -> None:
        self._held = list(zip(spans, self._access.read(spans, keep=False), strict=True))

    def read_buffer(self, size: int) -> memoryview:
        """Like `read`, without the copy. pyarrow prefers it."""
        start = min(self._at, self._file.size)
        self._at = stop = self._file.size if size < 0 else min(start + size, self._file.size)
        for span, data in self._held:
            if span.start <= start and stop <= span.stop:
                return memoryview(data)[start - span.start : stop - span.start]
        return memoryview(self._access.read([Span(self._file, start, stop)], keep=False)[0])

    def read(self, size: int = -1) -> bytes:
        return self.read_buffer(size).tobytes()

    def readinto(self, buffer: memoryview) -> int:  # type: ignore[override]
        data = self.read_buffer(len(buffer))
        buffer[: len(data)] = data
        return len(data)

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        position = offset + (0, self._at, self._file.size)[whence]
        if position < 0:
            raise OSError("it points before its own start")
        self._at = position
        return position

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True


def records(data: Buffer, size: int) -> NDArray[np.void]:
    """A view whose item `n` is the `size` bytes from byte `n` on, to gather many at once."""
    return np.ndarray((len(data) - size + 1,), f"V{size}", data, strides=(1,))
