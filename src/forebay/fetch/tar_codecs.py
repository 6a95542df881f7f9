"""Find how a tar is compressed from its first bytes, whatever its name says."""

from typing import get_args

from forebay._kept import Kept
from forebay.fetch.inflated import Compressed, chunk
from forebay.fetch.span_source import SpanSource
from forebay.fetch.threads import waiting
from forebay.storage.archives.tars import RECORD, is_header
from forebay.storage.compression import Codec, codec_of_magic
from forebay.storage.files import File, Span

MOST_REMEMBERED = 1 << 16

# Each tar's codec, or "" for none, by file id, since every read of a member asks.
_remembered = Kept(most_items=MOST_REMEMBERED)


def tar_codec(session: SpanSource, file: File, from_start: bool = True) -> Codec | None:
    """The codec, or None for a plain tar. It costs no request if the tar is read `from_start`."""
    if (codec := _remembered.get(file.id)) is None:
        with waiting(not file.place.local):
            codec = _find_codec(session, file, from_start) or ""
        _remembered.put(file.id, codec)
    return codec or None


def _find_codec(session: SpanSource, file: File, from_start: bool) -> Codec | None:
    span = Span(file, 0, min(RECORD, file.size))
    if not file.place.local:
        codecs: tuple[Codec, ...] = get_args(Codec)
        for codec in codecs:
            if session.cache.has(Compressed(file, codec).entry(0)):  # It was inflated before.
                return codec
        first_chunk = chunk(file, 0)
        if from_start or session.cache.has(first_chunk.entry):
            span = first_chunk
    start = session.read([span])[0][:RECORD]
    # A plain tar starts with a member's name, which may look like any signature.
    return None if len(start) == RECORD and is_header(start) else codec_of_magic(start)
