"""Read by range what can only be inflated from its start, by keeping its pieces in the cache."""

import os
import struct
import threading
from collections import Counter, deque
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple
from weakref import WeakValueDictionary

from forebay._progress import log
from forebay.storage.archives import zips
from forebay.storage.compression import Codec, Inflater
from forebay.storage.files import File, Span

if TYPE_CHECKING:
    from forebay.fetch.client import Session

FORMAT = 1
PIECE = 1 << 19  # An entry is verified whole for each read, so it is not much larger than a photo.
CHUNK = 1 << 20  # Of an archive, in one request. WebDataset's blocks, and so its order, follow it.
CHUNKS_AT_ONCE = 4  # About what it takes to keep up with inflating.
MOST_CURSORS = 128  # Two for each lane.
MOST_REFUSED = 128  # Pieces that the cache had no room for, kept in memory.
WARN_AFTER_RESTARTS = 8

_GZIP_HEADER = b"\x1f\x8b\x08" + bytes(7)
_CHUNK_NUMBER = struct.Struct("<q")  # Ends each entry.


class Stream(NamedTuple):
    """A compressed file or, with no codec, a deflated member of a zip."""

    file: File
    codec: Codec | None = None

    @property
    def name(self) -> str:
        return f"{self.file.id}-{self.codec or 'deflate'}{FORMAT}"


def read_piece(session: "Session", stream: Stream, number: int) -> tuple[memoryview, int]:
    """A piece, and the number of the chunk that its start came from. The last is short or empty."""
    name = f"{stream.name}-{number}"
    if (entry := _state.find(session, name)) is None:
        with _state.turn(stream):
            entry = _state.find(session, name) or _inflate(session, stream, number)
    return entry[: -_CHUNK_NUMBER.size], _CHUNK_NUMBER.unpack(entry[-_CHUNK_NUMBER.size :])[0]


def read_inflated(session: "Session", stream: Stream, start: int, stop: int) -> bytes:
    return b"".join(
        read_piece(session, stream, edge // PIECE)[0][max(0, start - edge) : stop - edge]
        for edge in range(start - start % PIECE, stop, PIECE)
    )


def _inflate(session: "Session", stream: Stream, number: int) -> memoryview:
    cursor = _state.take_cursor(stream, number)
    cursor.session = session
    for entry in cursor.entries:
        name = f"{stream.name}-{cursor.next}"
        if not (session.cache.has(name) or session.cache.write(name, [entry])):
            _state.refuse(name, entry)
        cursor.next += 1
        if cursor.next > number:
            del cursor.session
            if len(entry) == PIECE + _CHUNK_NUMBER.size:
                _state.return_cursor(cursor)
            return memoryview(entry)
    return memoryview(_CHUNK_NUMBER.pack(0))


class _Cursor:
    """An inflater on its way through a stream."""

    session: "Session"  # Of whoever is moving it.

    def __init__(self, stream: Stream) -> None:
        self.name = stream.name
        self.next = 0
        self.entries = self._entries(*stream)

    def _entries(self, file: File, codec: Codec | None) -> Iterator[bytes]:
        inflater = Inflater(codec or "gzip", file.url)
        chunks = self._chunks(Span(file, 0, file.size)) if codec else self._as_gzip(file)
        pending = bytearray()
        began = 0
        total = 0
        for number, chunk in enumerate(chunks):
            for data in inflater.feed(chunk):
                began = began if pending else number
                pending += data
                if (total := total + len(data)) > file.size and not codec:
                    raise zips.wrong_size(file)
                while len(pending) > PIECE:  # The last one waits for the checksum.
                    yield b"".join([pending[:PIECE], _CHUNK_NUMBER.pack(began)])
                    del pending[:PIECE]
                    began = number
        inflater.finish()
        yield b"".join([pending, _CHUNK_NUMBER.pack(began)])
        if len(pending) == PIECE:
            yield _CHUNK_NUMBER.pack(began)

    def _as_gzip(self, file: File) -> Iterator[bytes]:
        """A deflated member differs from a gzip file only in where its checksum and size are."""
        member = file.member
        assert member is not None
        header = Span(member.archive, member.start, member.start + zips.HEADER.size)
        start = member.start + zips.header_size(file, member, self.session.read([header])[0])
        yield _GZIP_HEADER
        yield from self._chunks(Span(member.archive, start, start + member.packed))
        yield struct.pack("<II", member.crc, file.size % 2**32)

    def _chunks(self, span: Span) -> Iterator[bytes]:
        file = span.file
        start = span.start
        stop = span.stop
        count = 1
        while starts := range(start, stop, CHUNK)[:count]:
            spans = [Span(file, at, min(at + CHUNK, stop)) for at in starts]
            yield from self.session.read(spans, keep=False)
            start = spans[-1].stop
            count = 1 if file.place.local else min(2 * count, CHUNKS_AT_ONCE)


class _State:
    """What this process keeps between reads. Losing any of it only costs time."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._turns: WeakValueDictionary[str, threading.Lock] = WeakValueDictionary()
        self._cursors: deque[_Cursor] = deque(maxlen=MOST_CURSORS)
        self._refused: dict[str, bytes] = {}
        self._restarts: Counter[str] = Counter()
        self._warned = False

    def find(self, session: "Session", name: str) -> memoryview | None:
        if (mapped := session.cache.view(name)) is not None:
            return mapped.data
        return None if (entry := self._refused.get(name)) is None else memoryview(entry)

    def refuse(self, name: str, entry: bytes) -> None:
        with self._lock:
            self._refused[name] = entry
            if len(self._refused) > MOST_REFUSED:
                del self._refused[next(iter(self._refused))]

    def turn(self, stream: Stream) -> threading.Lock:
        with self._lock:
            return self._turns.setdefault(stream.name, threading.Lock())

    def take_cursor(self, stream: Stream, number: int) -> _Cursor:
        """The nearest one before this piece, or a new one."""
        name = stream.name
        with self._lock:
            if behind := [c for c in self._cursors if c.name == name and c.next <= number]:
                self._cursors.remove(nearest := max(behind, key=lambda cursor: cursor.next))
                return nearest
            if self._refused and number > MOST_REFUSED:
                self._restarts[name] += 1
            if self._restarts[name] > WARN_AFTER_RESTARTS and not self._warned:
                self._warned = True
                log.warning(
                    "The cache has no room for what %s inflates to, so it is inflated again and "
                    "again. Raise FOREBAY_CACHE_LIMIT, or make the archive without compression.",
                    stream.file.url,
                )
        return _Cursor(stream)

    def return_cursor(self, cursor: _Cursor) -> None:
        with self._lock:
            self._cursors.append(cursor)


_state = _State()


def _after_fork() -> None:
    global _state
    _state = _State()


os.register_at_fork(after_in_child=_after_fork)
