"""A page's tokens as the cache holds them.

24 bytes  int64: the documents, the bytes of an id, and whether there are marks of the loss
edges     int64: where each document starts, and where the last one ends
ids       uint16 or uint32, and then perhaps a byte for each: whether it has a loss
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from forebay._mapping import Buffer
from forebay.cache.entries import Parts
from forebay.encoders.documents import Encoded
from forebay.formats.tokens.rows import end_to_end
from forebay.order.addresses import edges_of

FORMAT = 1  # This version is in the names of cache entries.
_HEADER_BYTES = 24


def pack_tokens(documents: Sequence[Encoded]) -> Parts:
    edges = edges_of(np.array([len(each.ids) for each in documents], np.int64))
    ids = end_to_end([each.ids for each in documents], np.uint32)
    ids = ids.astype(np.uint16) if ids.max(initial=0) < 1 << 16 else ids
    losses = [each.has_loss for each in documents if each.has_loss is not None]
    header = np.array([len(documents), ids.itemsize, bool(losses)], np.int64)
    arrays: list[Any] = [header, edges, ids, *losses]
    return [array.view(np.uint8).data for array in arrays]


class PageTokens:
    """The tokens that `pack_tokens` laid out, read in place."""

    def __init__(self, buffer: Buffer) -> None:
        count, width, has_marks = buffer[:_HEADER_BYTES].view(np.int64).tolist()
        start = _HEADER_BYTES + 8 * (count + 1)
        self.edges = buffer[_HEADER_BYTES:start].view(np.int64)
        stop = start + width * int(self.edges[-1])
        self.ids = buffer[start:stop].view(f"u{width}")
        self.has_loss = buffer[stop:].view(bool) if has_marks else None
