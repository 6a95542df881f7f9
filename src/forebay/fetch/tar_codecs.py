"""Find how a tar is compressed from its first bytes, whatever its name says."""

from typing import TYPE_CHECKING, get_args

from forebay.fetch.inflated import CHUNK, Stream
from forebay.storage.archives.tars import RECORD, is_header
from forebay.storage.compression import Codec, codec_of_magic
from forebay.storage.files import File, Span

if TYPE_CHECKING:
    from forebay.fetch.client import Session

MOST_REMEMBERED = 1 << 16

_remembered: dict[str, Codec | None] = {}  # By file id, since every read of a member asks.


def tar_codec(session: "Session", file: File, from_start: bool = True) -> Codec | None:
    """None for a plain tar. For one that will be read `from_start` this adds no request."""
    try:
        return _remembered[file.id]
    except KeyError:
        codec = _find_codec(session, file, from_start)
    if len(_remembered) >= MOST_REMEMBERED:
        _remembered.clear()
    _remembered[file.id] = codec
    return codec


def _find_codec(session: "Session", file: File, from_start: bool) -> Codec | None:
    span = Span(file, 0, min(RECORD, file.size))
    if not file.place.local:
        codecs: tuple[Codec, ...] = get_args(Codec)
        for codec in codecs:
            if session.cache.has(f"{Stream(file, codec).name}-0"):  # It was inflated before.
                return codec
        first_chunk = Span(file, 0, min(CHUNK, file.size))
        if from_start or session.cache.has(first_chunk.entry):
            span = first_chunk
    start = session.read([span])[0][:RECORD]
    # A plain tar starts with a member's name, which may look like any signature.
    return None if len(start) == RECORD and is_header(start) else codec_of_magic(start)
