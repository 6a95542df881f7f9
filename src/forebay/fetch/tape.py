"""A tar's bytes, for reading from front to back: mapped in place, fetched ahead or inflated."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

from forebay.fetch.client import Session
from forebay.fetch.inflated import CHUNK, PIECE, Stream, read_piece
from forebay.fetch.members import NEAR, chunk
from forebay.fetch.tar_codecs import tar_codec
from forebay.storage.files import COMPRESSED_TAR, TAR, File, Member, Span

WALK_AHEAD = 32  # Chunks: enough to fill a fast link, for a walk that wants only the headers.


def contents_file(session: Session, archive: File) -> File:
    """A stand-in whose spans are those of the tar's contents, at the offsets that a walk gives."""
    member = Member(archive, COMPRESSED_TAR if tar_codec(session, archive) else TAR, 0)
    return archive.holding(archive.key, archive.size, archive.id, member)


class Tape:
    """What it has passed stays in the cache, so that members are not fetched a second time."""

    def __init__(
        self,
        session: Session,
        file: File,
        most_ahead: int = WALK_AHEAD,
        waiting: Callable[[], AbstractContextManager[None]] = nullcontext,
    ) -> None:
        self._session = session
        self._file = file
        self._waiting = waiting
        self._stream = Stream(file, tar_codec(session, file))
        self._size = PIECE if self._stream.codec else CHUNK
        if file.place.local and not self._stream.codec:
            self._size = max(1, file.size)
        self._open: dict[int, tuple[memoryview, int]] = {}
        self._tickets: dict[int, int] = {}
        self._most_ahead = most_ahead
        self._ahead = 0
        self._last = -1

    def __enter__(self) -> "Tape":
        return self

    def __exit__(self, *_: object) -> None:
        self._session.release(list(self._tickets.values()))

    def read(self, start: int, stop: int) -> memoryview:
        """Fewer bytes where the tar ends. Those within one chunk are not copied."""
        number, offset = divmod(start, self._size)
        data = self._part(number)[0][offset : offset + stop - start]
        if offset + stop - start <= self._size:
            return data
        parts = [data]
        for edge in range((number + 1) * self._size, stop, self._size):
            parts.append(self._part(edge // self._size)[0][: stop - edge])
            if not parts[-1]:
                break
        return memoryview(b"".join(parts))

    def chunk_of(self, offset: int) -> int:
        """The number of the chunk of the file, as it is stored, that this byte comes from."""
        return self._part(offset // PIECE)[1] if self._stream.codec else offset // CHUNK

    def _part(self, number: int) -> tuple[memoryview, int]:
        if (part := self._open.get(number)) is None:
            if len(self._open) > 1:
                del self._open[min(self._open)]
            part = self._open[number] = self._load(number)
        return part

    def _load(self, number: int) -> tuple[memoryview, int]:
        session = self._session
        file = self._file
        if self._stream.codec:
            with nullcontext() if file.place.local else self._waiting():
                return read_piece(session, self._stream, number)
        if number * self._size >= file.size:
            return memoryview(b""), number
        if file.place.local:
            return session.view(Span(file, 0, file.size)).data, number
        self._look_ahead(number)
        with self._waiting():
            data = session.view(chunk(file, number)).data
        if passed := [self._tickets.pop(at) for at in list(self._tickets) if at <= number]:
            session.release(passed)
        return data, number

    def _look_ahead(self, number: int) -> None:
        """Further the longer the reading goes on without a hop."""
        hop = self._last >= 0 and (number - self._last - 1) * CHUNK > NEAR
        self._ahead = 0 if hop else min(2 * self._ahead or 1, self._most_ahead)
        self._last = number
        for at in range(number, min(number + 1 + self._ahead, -(-self._file.size // CHUNK))):
            span = chunk(self._file, at)
            if at not in self._tickets and not self._session.cache.has(span.entry):
                self._tickets[at] = self._session.hint([span])
