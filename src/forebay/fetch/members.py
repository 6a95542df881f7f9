"""Turn a span of an archive's member into spans of the archive, and their bytes into its own."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, TypeAlias

from forebay._errors import FormatError
from forebay.fetch.inflated import CHUNK, Stream, read_inflated
from forebay.fetch.tar_codecs import tar_codec
from forebay.storage.archives import zips
from forebay.storage.archives.tars import cut_short
from forebay.storage.files import COMPRESSED_TAR, SMALL_MEMBER, STORED, TAR, File, Span

if TYPE_CHECKING:
    from forebay.fetch.client import Session

Bytes: TypeAlias = bytes | memoryview

NEAR = 4 * CHUNK  # A walk through a remote tar fetches members up to this size, and hops over more.
MOST_CHECKED_VIEW = 16 << 20  # A larger view is there to be read in part.


def chunk(archive: File, number: int) -> Span:
    return Span(archive, number * CHUNK, min((number + 1) * CHUNK, archive.size))


def needs(session: "Session", span: Span) -> list[Span]:
    """What `assemble` must be given. A span of a plain file needs only itself."""
    file, start, stop = span[:3]
    if (member := file.member) is None:
        return [span]
    archive = member.archive
    if start == stop or member.kind == COMPRESSED_TAR:
        return []
    if member.kind == TAR:
        span = Span(archive, member.start + start, member.start + stop)
        return [] if in_chunks(session, span) else [span]
    if _is_unpacked(span):
        if member.kind != STORED and file.size > session.settings.memory_limit + SMALL_MEMBER:
            raise FormatError(
                f"{file.url} expands to {file.size:,} bytes, which is more than the memory limit. "
                "If you trust it, raise FOREBAY_MEMORY_LIMIT."
            )
        return [Span(archive, member.start, member.stop)]
    if member.kind != STORED:
        return []
    # Only the header tells its own length, so take enough for any, and need not wait for it.
    return [
        Span(archive, member.start, member.start + zips.HEADER.size),
        Span(archive, member.start + start, member.stop - member.packed + stop),
    ]


def assemble(session: "Session", span: Span, parts: Sequence[Bytes], view: bool = False) -> Bytes:
    file, start, stop = span[:3]
    if (member := file.member) is None or (member.kind == TAR and parts):
        return parts[0]
    if start == stop:
        return b""
    if member.kind == TAR:
        return _from_chunks(
            session, Span(member.archive, member.start + start, member.start + stop)
        )
    if member.kind == COMPRESSED_TAR:
        stream = Stream(member.archive, tar_codec(session, member.archive))
        data = read_inflated(session, stream, member.start + start, member.start + stop)
        if len(data) != span.size:
            raise cut_short(member.archive.url)
        return data
    if not parts:
        return read_inflated(session, Stream(file), start, stop)
    if len(parts) == 1 and not (view and member.kind == STORED and file.size > MOST_CHECKED_VIEW):
        whole = zips.unpack(file, member, parts[0])
        return whole if span.size == file.size else memoryview(whole)[start:stop]
    skip = zips.header_size(file, member, parts[0])
    return memoryview(parts[-1])[skip : skip + span.size]


def _is_unpacked(span: Span) -> bool:
    """Whether all of the zip's member is read for this span."""
    return span.file.size <= SMALL_MEMBER or span.size == span.file.size


def _chunks(span: Span) -> list[Span]:
    return [chunk(span.file, at) for at in range(span.start // CHUNK, -(-span.stop // CHUNK))]


def in_chunks(session: "Session", span: Span) -> bool:
    """Whether the walk through this tar's headers has left these bytes in the cache."""
    if span.file.place.local or span.file.member is not None or span.size > NEAR:
        return False
    return all(session.cache.has(each.entry) for each in _chunks(span))


def _from_chunks(session: "Session", span: Span) -> Bytes:
    parts = [
        session.view(each).data[max(0, span.start - each.start) : span.stop - each.start]
        for each in _chunks(span)
    ]
    return parts[0] if len(parts) == 1 else b"".join(parts)
