"""Arrow files as blocks. A file is not opened until the order reaches it."""

import struct
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from forebay.fetch.access import Access
from forebay.fetch.ranged import part_sizes
from forebay.formats.arrow.batches import Batches, checked_fields, stored_schema, to_table
from forebay.formats.arrow.index import ArrowIndex
from forebay.formats.arrow.messages import BATCH, MAGIC, SCHEMA, Bytes, Malformed, Message
from forebay.formats.arrow.saved import data_files
from forebay.formats.arrow.walk import ArrowFile, arrow_errors, hop, needed
from forebay.formats.base import Cut, Rows
from forebay.formats.columns.rows import TableRows
from forebay.formats.columns.schema import settle
from forebay.formats.schema_format import SchemaFormat
from forebay.order.addresses import edges_of
from forebay.order.hashing import Indices
from forebay.storage.files import File
from forebay.storage.listing.listing import Listing
from forebay.storage.ranges import StreamReader

BLOCK_BYTES = 4 << 20  # A block is the record batches that start within this much of a file.
CHUNK_BYTES = 2 << 20  # A remote stream holds a few of these in memory.
EXPANSION = 3  # A guess at how much a compressed batch grows.
ALL_PROBED = 8  # With up to this many files, the schema comes from all of them.
PROBES = 4  # With more, it comes from this many and the largest.
OPEN_FILES = 64  # The offsets of this many files are kept between blocks.


class FileSummary(NamedTuple):
    """What the two ends of a file tell."""

    file: File
    schema: bytes
    has_rows: bool
    compressed: bool
    sizes: list[int] | None  # The sizes of the file's blocks, if it has a footer.


@dataclass(eq=False)
class ArrowFormat(SchemaFormat):
    """Arrow streams or files with one schema. A block is some neighbouring record batches."""

    stored_name = "Arrow"
    skims = True
    footers: bool  # Whether to read footers. Streams have none, and are cut by size alone.
    expansion: int

    def __post_init__(self) -> None:
        super().__post_init__()
        self.signature = f"arrow-{self.footers:d}-{self.schema.signature}"
        self._batches = lru_cache(OPEN_FILES)(self._open)

    def cut(self, access: Access) -> list[Cut]:
        def cut(number: int) -> Cut:
            if self.footers and (sizes := _summary(self.file(number), access).sizes) is not None:
                return Cut([size * self.expansion for size in sizes] or [1])
            size = max(1, int(self.listing.sizes[number])) * self.expansion
            return Cut(part_sizes(size, BLOCK_BYTES * self.expansion), sequential=True)

        numbers = range(len(self.listing))
        return list(access.each(cut, numbers) if self.footers else map(cut, numbers))

    def count(self, file: int, access: Access) -> Sequence[int] | None:
        batches = self._batches(file, access)
        return _sums(batches.layout.batches[:, 3], self._edges(batches)).tolist()  # type: ignore[no-any-return]

    def index(self, file: int, access: Access) -> Rows | None:
        batches = self._batches(file, access)
        with arrow_errors(batches.file):
            return ArrowIndex(batches) if batches.raw else None

    def blocks(self, file: int, first: int, access: Access) -> Iterator[pa.Table | Rows]:
        stored = self.file(file)
        with arrow_errors(stored):
            if not (first or stored.place.local or self.footers):
                stream = StreamReader(access.chunks(stored, CHUNK_BYTES, keep=False))
                if stream.read(0, min(len(MAGIC), stored.size)) != MAGIC:
                    yield from self._streamed(stored, stream)
                    return
            batches = self._batches(file, access)
            for start, stop in pairwise(self._edges(batches)[first:].tolist()):
                access.check(stored)
                table = batches.read(range(start, stop), self.schema, keep=False)
                yield TableRows(table) if batches.raw and stored.place.local else table

    def _open(self, number: int, access: Access) -> Batches:
        file = self.file(number)
        with access.unchanged(file), arrow_errors(file):
            return Batches(file, ArrowFile(file, access).layout(), self.schema, access)

    def _edges(self, batches: Batches) -> Indices:
        """The first batch of each block, and then the number of batches."""
        starts = batches.layout.batches[:, 0]
        if self.footers and batches.layout.has_footer:
            return _footer_edges(starts)
        limits = np.arange(0, max(1, batches.file.size) + BLOCK_BYTES, BLOCK_BYTES)
        return np.maximum.accumulate(starts).searchsorted(limits)

    def _streamed(self, file: File, stream: StreamReader) -> Iterator[pa.Table]:
        """A remote stream's blocks as its bytes arrive, with no walk first."""
        messages = hop(stream.read, 0, file.size)
        if (message := next(messages, None)) is None or message.kind != SCHEMA:
            raise Malformed("it does not start with a schema")
        schema = bytes(stream.read(0, message.stop))
        fields = list[int]()
        dictionaries: dict[Message, bytes] = {}
        message = next(messages, None)
        for start in range(0, file.size, BLOCK_BYTES):
            dictionaries = {each: dictionaries[each] for each in needed(list(dictionaries))}
            parts: list[Bytes] = [schema, *dictionaries.values()]
            rows = 0
            while message is not None and message.start < start + BLOCK_BYTES:
                parts.append(stream.read(message.start, message.stop))
                if message.kind != BATCH:
                    dictionaries[message] = bytes(parts[-1])
                rows += message.rows
                message = next(messages, None)
            if not rows:
                yield self.schema.conform(file, pa.table({}))
                continue
            fields = fields or list(checked_fields(file, schema, self.schema))
            yield to_table(file, parts, fields, self.schema)


def open_arrow(
    listing: Listing, columns: Sequence[str] | None, types: Mapping[str, Any], access: Access
) -> ArrowFormat:
    listing = data_files(listing, access)
    count = len(listing)
    numbers = (
        np.arange(count) if count <= ALL_PROBED else np.arange(PROBES) * (count - 1) // (PROBES - 1)
    )
    files = listing.files(np.unique(np.append(numbers, listing.sizes.argmax())))
    found = list(access.each(lambda file: _summary(file, access), files))
    # A file with no rows is ignored: its writer had no values to take the types from.
    found = [each for each in found if each.has_rows] or found
    schemas = []
    for each in found:
        with arrow_errors(each.file):
            schemas.append((each.file, stored_schema(each.schema)[0]))
    footers = all(each.sizes is not None for each in found)
    expansion = EXPANSION if any(each.compressed for each in found) else 1
    return ArrowFormat(listing, settle(schemas, columns, types), footers, expansion)


def _footer_edges(starts: Indices) -> Indices:
    """Each block's first batch in a file with a footer. No block is empty unless the file is."""
    blocks = np.maximum.accumulate(starts) // BLOCK_BYTES
    return np.concatenate([[0], np.flatnonzero(np.diff(blocks)) + 1, [len(starts)]])


def _sums(values: Indices, edges: Indices) -> Indices:
    """The sum of the values between each edge and the next."""
    return np.diff(edges_of(values)[edges])


def _summary(file: File, access: Access) -> FileSummary:
    def find() -> bytes:
        with access.unchanged(file), arrow_errors(file):
            head = (opened := ArrowFile(file, access)).head()
            first = opened.first_rows(head)
        starts, _, stops = np.array(head.batches or [], np.int64).reshape(-1, 3).T
        sizes = _sums(stops - starts, _footer_edges(starts)).clip(1)
        flags = first is not None, first and first.compressed, head.batches is not None
        return struct.pack("<3?q", *flags, len(head.schema)) + head.schema + sizes.tobytes()

    data = access.remember_remote(file, "arrow-summary-1", find)
    has_rows, compressed, has_footer, length = struct.unpack_from("<3?q", data)
    sizes = np.frombuffer(data[11 + length :], np.int64).tolist() if has_footer else None
    return FileSummary(file, data[11 : 11 + length], has_rows, compressed, sizes)
