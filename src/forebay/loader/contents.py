"""Tell a saved state whether its tables still hold the same rows in the same places.

Names and sizes do not show that a file was rewritten in another order, and versions differ in every
copy. So some bytes of the files are compared.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import xxhash

from forebay.blocks.table.source import TableSource
from forebay.catalog.files import versions_digests
from forebay.catalog.index import row_options
from forebay.order.addresses import parts_at
from forebay.storage.files import File, Span

MOST_SPANS = 256  # One request each, for all of a dataset's files together.
MOST_SPANS_A_FILE = 8
SPAN_BYTES = 4096


def sampled_bytes(tables: Sequence[TableSource]) -> str:
    """A digest of spans that are spread evenly over the files, and over each file."""
    listings = [table.opened.format.listing for table in tables]
    starts = np.cumsum([0, *map(len, listings)])
    numbers = np.linspace(0, starts[-1] - 1, min(starts[-1], MOST_SPANS)).astype(np.int64)
    owners = parts_at(starts, numbers)
    count = min(MOST_SPANS // len(numbers), MOST_SPANS_A_FILE)
    files = [listings[n].file(at - starts[n]) for n, at in zip(owners, numbers, strict=True)]
    spans = [span for file in files for span in _spans(file, count)]
    return xxhash.xxh3_64_hexdigest(b"".join(tables[0].files.session.read(spans)))


def listed_versions(tables: Sequence[TableSource]) -> str:
    """A digest that needs no reading, and holds only for these very files."""
    digests = [sorted(versions_digests(table.files.listing)) for table in tables]
    return xxhash.xxh3_64_hexdigest(repr(digests).encode())


def row_rules(tables: Sequence[TableSource]) -> list[dict[str, Any]]:
    """The readers' options that decide which row has which number. Those alike are given once."""
    rules = []
    for table in tables:
        options = row_options(table.opener)
        options.pop("encoding", None)  # Another one mends letters, and moves no row.
        if options not in rules:
            rules.append(options)
    return rules


def _spans(file: File, count: int) -> list[Span]:
    if file.size <= count * SPAN_BYTES:
        return [file.whole]
    if file.member is not None:  # It may be compressed, and then only its start is quick to read.
        return [Span(file, 0, count * SPAN_BYTES)]
    middles = [(2 * at + 1) * file.size // (2 * count) for at in range(count)]
    return [Span(file, middle - SPAN_BYTES // 2, middle + SPAN_BYTES // 2) for middle in middles]
