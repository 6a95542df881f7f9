"""A tar's bytes, for reading from front to back: mapped in place, fetched ahead or inflated."""

from forebay.fetch.client import Session
from forebay.fetch.forward import ForwardReader
from forebay.fetch.inflated import CHUNK, PIECE, Compressed, pieces
from forebay.fetch.members import NEAR
from forebay.fetch.tar_codecs import tar_codec
from forebay.fetch.threads import waiting
from forebay.storage.files import COMPRESSED_TAR, TAR, File, Member

WALK_AHEAD = 32  # Chunks: enough to fill a fast link, for a walk that wants only the headers.


def contents_file(session: Session, archive: File) -> File:
    """A stand-in whose spans are those of the tar's contents, at the offsets that a walk gives."""
    member = Member(archive, COMPRESSED_TAR if tar_codec(session, archive) else TAR, 0)
    return archive.holding(archive.key, archive.size, archive.id, member)


class Tape(ForwardReader):
    """A tar's contents. What it has passed stays in the cache, so members are not fetched again.

    `read` gives fewer bytes where the tar ends. That may be past `size`, which is the stored size.
    """

    def __init__(self, session: Session, file: File, most_ahead: int = WALK_AHEAD) -> None:
        self._codec = tar_codec(session, file)
        plain_chunk = max(1, file.size) if file.place.local else CHUNK  # A local tar is one map.
        super().__init__(session, file, PIECE if self._codec else plain_chunk)
        self._origins: dict[int, int] = {}  # For each inflated piece, the chunk that it begins in.
        self._most_ahead = most_ahead
        self._last = -1

    def __enter__(self) -> "Tape":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def chunk_of(self, offset: int) -> int:
        """The number of the chunk of the file, as it is stored, that this byte comes from."""
        if not self._codec:
            return offset // CHUNK
        self._chunk(offset // PIECE)
        return self._origins[offset // PIECE]

    def _load(self, number: int) -> memoryview:
        if self._codec:
            compressed = Compressed(self.file, self._codec)
            data, self._origins[number] = pieces.piece(self._session, compressed, number)
            return data
        span = self._span(number)
        if span.size <= 0:
            return memoryview(b"")
        # Look further ahead the longer the reading goes on without a hop.
        hop = self._last >= 0 and (number - self._last - 1) * CHUNK > NEAR
        self._ahead = 0 if hop else min(2 * self._ahead or 1, self._most_ahead)
        self._last = number
        self._fetch_ahead(number, number + self._ahead)
        with waiting(not self.file.place.local):
            data = self._session.view(span).data
        self._release(number)
        return data
