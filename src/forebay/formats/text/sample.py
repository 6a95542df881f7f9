"""Read the text from which types are settled. The listing alone says which text that is."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from forebay.fetch.access import Access
from forebay.formats.text.lines import after_last_break, after_next_break
from forebay.formats.text.stream import TextUnpacker, cuttable, find_head
from forebay.order.addresses import evenly_spread
from forebay.storage.archives.contents import bare
from forebay.storage.compression import codec_of_name
from forebay.storage.files import File, Span
from forebay.storage.listing.listing import Listing

# A dataset within both of these limits is read whole,
SMALL_BYTES = 8 << 20
SMALL_FILES = 512
SMALL_EXPANSION = 8  # unless that means more text than this many times its size.
# Otherwise a few files are read at a few places, all at once, which costs one round trip.
FILES = 8
PLACES = 16
# The fewest and the most bytes that are read at each place.
LEAST = 32 << 10
MOST = 64 << 10
# Where rows are long, more of a file's start is read, until it has so many rows or bytes.
ROWS = 16
ROWS_BYTES = 1 << 20
_STEP = 4 << 10  # So many stored bytes are unpacked at a time, so as to stop when there is enough.


class Excerpt(NamedTuple):
    """What was read of one file."""

    file: File
    head: bytes  # Its first lines, which hold the header.
    start: bytes  # Whole lines from its start, the head among them.
    others: list[bytes]  # Whole lines from further on.
    whole: bool
    expansion: float | None  # How many times as large its text is, if it is compressed.
    stored: bytes | None  # The whole file, if that was fetched.


def read_sample(listing: Listing, encoding: str, above: int, access: Access) -> list[Excerpt]:
    filled = np.flatnonzero(listing.sizes)
    total = listing.total_size
    if total <= SMALL_BYTES and len(filled) <= SMALL_FILES:
        size = SMALL_BYTES
        places = 1
    else:
        size = min(max(total // 1024, LEAST), MOST)
        files = min(max(PLACES * size * len(filled) // total, FILES), SMALL_FILES // 4, len(filled))
        filled = filled[evenly_spread(len(filled) - 1, files)]
        places = max(PLACES // files, 2) if cuttable(encoding) else 1

    def read(number: int) -> Excerpt:
        return _excerpt(listing.file(number), size, places, encoding, above, access)

    return list(access.each(read, filled.tolist()))


def _excerpt(
    file: File, size: int, places: int, encoding: str, above: int, access: Access
) -> Excerpt:
    if file.size <= places * size:
        size = file.size
        places = 1
    elif codec_of_name(bare(file.place, file.key)):
        places = 1
    starts = evenly_spread(file.size - size, places)
    first, *others = access.read([Span(file, start, start + size) for start in starts])
    unpacker = TextUnpacker(file, encoding)
    text = bytearray()

    def unpack() -> Iterator[bytes]:
        stored = first
        while stored:
            for at in range(0, len(stored), _STEP):
                text.extend(piece := unpacker.feed(stored[at : at + _STEP]))
                yield piece
            stop = min(4 * unpacker.taken, file.size)
            stored = access.read([Span(file, unpacker.taken, stop)])[0]

    pieces = unpack()
    head = find_head(pieces, file.url, above)
    wanted = max(SMALL_EXPANSION * size, LEAST) if size == file.size else size
    while len(text) < wanted and next(pieces, None) is not None:
        if len(text) >= wanted and wanted < ROWS_BYTES and _rows(text) < ROWS:
            wanted *= 4
    whole = unpacker.taken == file.size
    start = bytes(text if whole else text[: after_last_break(text)])
    if unpacker.inflater or whole:
        others = []
    others = [other[after_next_break(other) : after_last_break(other)] for other in others]
    expansion = len(text) / unpacker.taken if unpacker.inflater else None
    stored = first if size == file.size else None
    return Excerpt(file, head, start, others, whole, expansion, stored)


def _rows(text: bytearray) -> int:
    """About how many rows the text has: the dialect is not known yet."""
    unquoted = b"".join(text.split(b'"')[::2])
    return max(unquoted.count(b"\n"), unquoted.count(b"\r"))
