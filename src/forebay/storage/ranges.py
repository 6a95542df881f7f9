"""Read a file by range, wherever it is, and offer that to other libraries as a file object."""

import errno
import io
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

from forebay.storage.files import Span

Range: TypeAlias = tuple[int, int]  # Start, stop.
ReadSpans: TypeAlias = Callable[[Sequence[Span]], list[bytes]]


class RangeReader:
    """The bytes of a local or remote file, of an archive's member, or of memory."""

    size: int

    def read(self, start: int, stop: int) -> memoryview:
        raise NotImplementedError

    def close(self) -> None:
        """Stop fetching ahead."""


class DirectReader(RangeReader):
    """Fetches just what is asked for. `fetch` gets many ranges in one round trip."""

    def __init__(self, size: int, fetch: Callable[[Sequence[Range]], Sequence[Any]]) -> None:
        self.size = size
        self.fetch = fetch
        self._held: list[tuple[Range, Any]] = []

    @staticmethod
    def of_bytes(data: bytes) -> "DirectReader":
        return DirectReader(len(data), lambda ranges: [data[start:stop] for start, stop in ranges])

    @staticmethod
    def of_span(span: Span, read: ReadSpans) -> "DirectReader":
        return DirectReader(span.size, lambda ranges: read(spans_within(span, ranges)))

    def hold(self, ranges: Sequence[Range]) -> None:
        """Fetch these in place of those held before. Reading them then costs no request."""
        self._held = list(zip(ranges, self.fetch(ranges), strict=True))

    def read(self, start: int, stop: int) -> memoryview:
        for (first, last), data in self._held:
            if first < stop <= last:
                held = memoryview(data)[max(0, start - first) : stop - first]
                if first <= start:
                    return held
                return memoryview(b"".join([*self.fetch([(start, first)]), held]))
        return memoryview(self.fetch([(start, stop)])[0])


class StreamReader(RangeReader):
    """Bytes that come in chunks of any size. No read may start before `start`.

    A read is short if the chunks end first, since `size` is not known.
    """

    def __init__(self, chunks: Iterator[Any]) -> None:
        self.start = 0  # Of the bytes that are still held. It is never past the last read's start.
        self._chunks = chunks
        self._data = memoryview(b"")

    def read(self, start: int, stop: int) -> memoryview:
        end = self.start + len(self._data)
        if end < stop:
            parts = [self._data[start - self.start :]] if start < end else []
            for chunk in self._chunks:
                if start < end + len(chunk):
                    parts.append(memoryview(chunk)[max(0, start - end) :])
                end += len(chunk)
                if end >= stop:
                    break
            self._data = parts[0] if len(parts) == 1 else memoryview(b"".join(parts))
            self.start = end - len(self._data)
        return self._data[start - self.start : stop - self.start]


class SeekableFile(io.RawIOBase):
    """A `RangeReader` as a binary file object."""

    def __init__(self, reader: RangeReader) -> None:
        self._reader = reader
        self._position = 0

    def read_buffer(self, size: int = -1) -> memoryview:
        """Like `read`, without the copy. pyarrow prefers it."""
        start = self._position
        stop = self._reader.size if size < 0 else min(start + size, self._reader.size)
        data = self._reader.read(start, stop) if start < stop else memoryview(b"")
        self._position += len(data)
        return data

    def read(self, size: int = -1) -> bytes:
        return as_bytes(self.read_buffer(size))

    readall = read

    def readinto(self, buffer: Any) -> int:
        target = memoryview(buffer).cast("B")
        data = self.read_buffer(len(target))
        target[: len(data)] = data
        return len(data)

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        position = offset + (0, self._position, self._reader.size)[whence]
        if position < 0:
            raise OSError(errno.EINVAL, "cannot seek to before the start")
        self._position = position
        return position

    def readable(self) -> bool:
        return True

    seekable = readable

    def close(self) -> None:
        self._reader.close()
        super().close()


def spans_within(span: Span, ranges: Sequence[Range]) -> list[Span]:
    """The spans of these ranges, which count from the start of `span`."""
    base = span.start
    return [span._replace(start=base + start, stop=base + stop) for start, stop in ranges]


def chunk_spans(span: Span, size: int) -> Iterator[Span]:
    """The span, cut into chunks of `size`."""
    for start in range(span.start, span.stop, size):
        yield Span(span.file, start, min(start + size, span.stop))


def join_chunks(chunk: Callable[[int], memoryview], size: int, start: int, stop: int) -> memoryview:
    """A range of something that is kept in numbered chunks of `size`.

    It is short if the chunks end before `stop`. A range within one chunk is not copied.
    """
    number, offset = divmod(start, size)
    data = chunk(number)[offset : offset + stop - start]
    if offset + stop - start <= size:
        return data
    parts = [data]
    for edge in range((number + 1) * size, stop, size):
        parts.append(chunk(edge // size)[: stop - edge])
        if len(parts[-1]) < size:
            break
    return memoryview(b"".join(parts))


def as_bytes(data: memoryview) -> bytes:
    """Without a copy, if `data` shows the whole of a bytes object."""
    whole = data.obj
    return whole if isinstance(whole, bytes) and len(whole) == len(data) else data.tobytes()
