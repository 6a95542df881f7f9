"""Turn a span of an archive's member into spans of the archive, and their bytes into its own."""

from collections.abc import Sequence

from forebay._errors import FormatError
from forebay.fetch.inflated import CHUNK, Compressed, chunk, pieces
from forebay.fetch.span_source import SpanSource
from forebay.fetch.tar_codecs import tar_codec
from forebay.storage.archives import zips
from forebay.storage.archives.tars import cut_short
from forebay.storage.files import COMPRESSED_TAR, SMALL_MEMBER, STORED, TAR, Span
from forebay.storage.ranges import join_chunks

NEAR = 4 * CHUNK  # A walk through a remote tar fetches members up to this size, and hops over more.
MOST_CHECKED_VIEW = 16 << 20  # A larger view skips the zip's checksum: it is read only in part.


def needs(session: SpanSource, span: Span) -> list[Span]:
    """The spans whose bytes `assemble` needs. A span of a plain file needs only itself."""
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
    # The header's length is unknown, so fetch enough for any length and save a round trip.
    return [
        Span(archive, member.start, member.start + zips.HEADER.size),
        Span(archive, member.start + start, member.stop - member.packed + stop),
    ]


def assemble(
    session: SpanSource, span: Span, parts: Sequence[bytes | memoryview], view: bool = False
) -> bytes | memoryview:
    """The span's bytes, from those of the spans that `needs` named."""
    file, start, stop = span[:3]
    if (member := file.member) is None or (member.kind == TAR and parts):
        return parts[0]
    if start == stop:
        return b""
    archive = member.archive
    in_tar = member.start + start, member.start + stop
    if member.kind == TAR:
        return join_chunks(lambda at: session.view(chunk(archive, at)).data, CHUNK, *in_tar)
    if member.kind == COMPRESSED_TAR:
        data = pieces.read(session, Compressed(archive, tar_codec(session, archive)), *in_tar)
        if len(data) != span.size:
            raise cut_short(archive.url)
        return data
    if not parts:
        return pieces.read(session, Compressed(file), start, stop)
    if len(parts) == 1 and not (view and member.kind == STORED and file.size > MOST_CHECKED_VIEW):
        whole = zips.unpack(file, member, parts[0])
        return whole if span.size == file.size else memoryview(whole)[start:stop]
    skip = zips.header_size(file, member, parts[0])
    return memoryview(parts[-1])[skip : skip + span.size]


def _is_unpacked(span: Span) -> bool:
    """Whether all of the zip's member is read for this span."""
    return span.file.size <= SMALL_MEMBER or span.size == span.file.size


def in_chunks(session: SpanSource, span: Span) -> bool:
    """Whether the walk through this tar's headers has left these bytes in the cache."""
    if span.file.place.local or span.file.member is not None or span.size > NEAR:
        return False
    numbers = range(span.start // CHUNK, -(-span.stop // CHUNK))
    return all(session.cache.has(chunk(span.file, at).entry) for at in numbers)
