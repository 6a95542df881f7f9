"""Read by range what can only be inflated from its start, by keeping its pieces in the cache."""

import os
import struct
import threading
from collections import Counter, deque
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple
from weakref import WeakValueDictionary

from forebay._kept import Kept
from forebay._progress import log
from forebay.cache.cache import is_mapped
from forebay.fetch.span_source import SpanSource
from forebay.fetch.threads import in_order, waiting
from forebay.storage.archives import zips
from forebay.storage.compression import Codec, Inflater
from forebay.storage.files import File, Span
from forebay.storage.ranges import chunk_spans, join_chunks

FORMAT = 1
PIECE = 1 << 19  # An entry is verified whole for each read, so it is not much larger than a photo.
CHUNK = 1 << 20  # The stored bytes in one request. WebDataset's blocks and order depend on it.
CHUNKS_AHEAD = 2  # This many chunks on their way about keep up with inflating.
MOST_PAUSED = 128  # Unfinished inflations that are kept: two for each lane.
MOST_REFUSED = 128  # Pieces that the cache had no room for, kept in memory.
WARN_AFTER_RESTARTS = 8

_GZIP_HEADER = b"\x1f\x8b\x08" + bytes(7)
_CHUNK_NUMBER = struct.Struct("<q")  # Each entry ends with the chunk that its piece begins in.


def chunk(archive: File, number: int) -> Span:
    return Span(archive, number * CHUNK, min((number + 1) * CHUNK, archive.size))


class Compressed(NamedTuple):
    """A compressed file or, with no codec, a deflated member of a zip."""

    file: File
    codec: Codec | None = None

    def entry(self, piece: int) -> str:
        """A piece's name in the cache."""
        return f"{self.file.id}-{self.codec or 'deflate'}{FORMAT}-{piece}"


class Inflation:
    """One pass through a compressed file, which can be paused anywhere.

    Read either `data`, as it comes, or `entries`, which is the same cut into pieces for the cache.
    """

    session: SpanSource  # That of the current reader. A paused inflation keeps none alive.

    def __init__(self, compressed: Compressed) -> None:
        self.name = compressed.entry(0)
        self.next = 0  # The number of the next piece.
        self.data = self._inflated(*compressed)
        self.entries = self._entries()

    def _entries(self) -> Iterator[bytes]:
        pending = bytearray()
        began = 0
        for number, data in self.data:
            began = began if pending else number
            pending += data
            while len(pending) > PIECE:  # The last piece waits for the checksum.
                yield b"".join([pending[:PIECE], _CHUNK_NUMBER.pack(began)])
                del pending[:PIECE]
                began = number
        yield b"".join([pending, _CHUNK_NUMBER.pack(began)])
        if len(pending) == PIECE:
            yield _CHUNK_NUMBER.pack(began)

    def _inflated(self, file: File, codec: Codec | None) -> Iterator[tuple[int, bytes]]:
        """The inflated bytes, each time with the number of the chunk that completed them."""
        whole = file.whole
        inflater = Inflater(codec or "gzip", file.url)
        total = 0
        for number, chunk in enumerate(self._chunks(whole) if codec else self._as_gzip(file)):
            for data in inflater.feed(chunk):
                total += len(data)
                if total > file.size and not codec:
                    raise zips.wrong_size(file)
                yield number, data
        inflater.finish()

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
        reads = (partial(self.session.read, [each], False) for each in chunk_spans(span, CHUNK))
        if span.file.place.local:
            return (read()[0] for read in reads)
        return (data for (data,) in in_order(reads, CHUNKS_AHEAD, gradually=True))


class _InflatedPieces:
    """Gives pieces of compressed archives, from the cache or by inflating them into it.

    It keeps paused inflations, and pieces that the cache refused. Losing them only costs time.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._file_locks: WeakValueDictionary[str, threading.Lock] = WeakValueDictionary()
        self._paused: deque[Inflation] = deque(maxlen=MOST_PAUSED)
        self._refused = Kept(most_items=MOST_REFUSED)
        self._cache_is_full = False
        self._restarts: Counter[str] = Counter()
        self._warned = False

    def piece(
        self, session: SpanSource, compressed: Compressed, number: int
    ) -> tuple[memoryview, int]:
        """A piece, and the number of the chunk that it begins in. The last is short or empty."""
        name = compressed.entry(number)
        cache = session.cache
        with waiting(not compressed.file.place.local):
            if (entry := cache.view(name)) is None and (entry := self._refused.get(name)) is None:
                with self._lock:
                    lock = self._file_locks.setdefault(compressed.entry(0), threading.Lock())
                with lock:
                    if (entry := self._refused.get(name)) is None:
                        fill = partial(self._inflate, session, compressed, number)
                        entry = cache.get_or_fill(name, fill, (number + 1) * PIECE)
                        assert entry is not None
                        if not is_mapped(entry):
                            self._refuse(name, entry)
        data = memoryview(entry)  # type: ignore[arg-type]
        return data[: -_CHUNK_NUMBER.size], _CHUNK_NUMBER.unpack(data[-_CHUNK_NUMBER.size :])[0]

    def read(
        self, session: SpanSource, compressed: Compressed, start: int, stop: int
    ) -> memoryview:
        """A range of the inflated bytes. It is short if they end before `stop`."""
        return join_chunks(lambda at: self.piece(session, compressed, at)[0], PIECE, start, stop)

    def _inflate(self, session: SpanSource, compressed: Compressed, number: int) -> list[bytes]:
        """The entry of this piece. Those that are passed on the way are stored."""
        inflation = self._resume(compressed, number)
        inflation.session = session
        for entry in inflation.entries:
            name = compressed.entry(inflation.next)
            inflation.next += 1
            if inflation.next > number:
                del inflation.session
                if len(entry) == PIECE + _CHUNK_NUMBER.size:
                    with self._lock:
                        self._paused.append(inflation)
                return [entry]
            if not (session.cache.has(name) or session.cache.write(name, [entry])):
                self._refuse(name, entry)
        return [_CHUNK_NUMBER.pack(0)]

    def _refuse(self, name: str, entry: object) -> None:
        self._cache_is_full = True
        self._refused.put(name, entry)

    def _resume(self, compressed: Compressed, number: int) -> Inflation:
        """The paused inflation that is nearest before this piece, or a new one."""
        name = compressed.entry(0)
        with self._lock:
            if behind := [
                each for each in self._paused if each.name == name and each.next <= number
            ]:
                nearest = max(behind, key=lambda each: each.next)
                self._paused.remove(nearest)
                return nearest
            if self._cache_is_full and number > MOST_REFUSED:
                self._restarts[name] += 1
            if self._restarts[name] > WARN_AFTER_RESTARTS and not self._warned:
                self._warned = True
                log.warning(
                    "The cache has no room for what %s inflates to, so it is inflated again and "
                    "again. Raise FOREBAY_CACHE_LIMIT, or make the archive without compression.",
                    compressed.file.url,
                )
        return Inflation(compressed)


pieces = _InflatedPieces()
os.register_at_fork(after_in_child=pieces.__init__)  # type: ignore[misc]
