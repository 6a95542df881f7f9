"""Parquet. A block is a row group, of which only the wanted columns are fetched."""

import mmap
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from forebay._kept import Kept
from forebay.fetch.access import Access
from forebay.fetch.ranged import merged
from forebay.formats.base import Bounds, Cut, ValueRange
from forebay.formats.columns.categories import BLOBS, is_categorical
from forebay.formats.columns.schema import damaged, reading, settle
from forebay.formats.expansion import check_expansion
from forebay.formats.schema_format import SchemaFormat
from forebay.storage.compression import FREE_EXPANSION
from forebay.storage.files import File
from forebay.storage.listing.listing import Listing
from forebay.storage.ranges import Range, SeekableFile

MAGIC = b"PAR1"
TAIL_BYTES = 32 << 10  # Most footers fit in this much, and then take one request.
GAP_BYTES = 16 << 10  # Fetching this much in vain costs less than another request.
READ_BYTES = 1 << 20  # Pages are read this much at a time, instead of a whole column at once.
DECODE_BYTES = 2 << 20  # Rows are decoded this much at a time: list levels double the memory.
UNKNOWN_WIDTH = 8  # The least bytes that a text or a list takes once open.
FOOTER_GROWTH = 10  # About how much larger a footer is once it is parsed.
FOOTER_SHARE = 16  # Parsed footers may take one part in so many of the memory limit.
REPEATS = 8  # Text that is this much larger spelled out than stored keeps its dictionary.
LONG_VALUE = 4 << 10  # Writers give no statistics for a column with longer values.
VALUE_BYTES = {"BOOLEAN": 1, "INT32": 4, "FLOAT": 4, "INT64": 8, "DOUBLE": 8, "INT96": 8}
_BAD_SIZE_STATISTICS = ("histogram size mismatch", "Unencoded byte array")  # In pyarrow's words.
_ORDERED = (  # The types whose statistics are used.
    *(pa.types.is_integer, pa.types.is_float32, pa.types.is_float64, pa.types.is_date32),
    *(pa.types.is_timestamp, pa.types.is_string, pa.types.is_large_string),
)


@dataclass(eq=False)
class ParquetFormat(SchemaFormat):
    """Parquet files, whose footers have all been read and agree on one schema."""

    stored_name = "Parquet"
    always_decodes = True
    cuts: list[Cut]
    footers: Kept  # Parsed footers by file, since parsing takes time for every row group.

    def __post_init__(self) -> None:
        super().__post_init__()
        self.signature = f"parquet-{self.schema.signature}"

    def cut(self, access: Access) -> list[Cut]:
        return self.cuts

    def blocks(
        self, file: int, first: int, access: Access
    ) -> Iterator[pa.Table | Callable[[], pa.Table]]:
        stored = self.file(file)
        for number, size in enumerate(self.cuts[file].sizes[first:], first):
            reader = access.reader(stored)
            stream = SeekableFile(reader)
            with reading(stored, "Parquet"):
                metadata = self._metadata(stored, access)
                if number >= metadata.num_row_groups or not metadata.row_group(number).num_rows:
                    yield self.schema.conform(stored, pa.table({}))
                    continue
                leaves = _leaves(_open(stream, metadata), self.columns)
                if not stored.place.local:
                    reader.hold(_chunks(stored, metadata.row_group(number), leaves))
            yield partial(self._decode, stored, stream, metadata, number, leaves, size)

    def bounds(self, column: str, access: Access) -> Bounds:
        kind = self.schema.types[column]
        kind = kind.value_type if is_categorical(kind) else kind
        if column in self.schema.forced or not any(is_kind(kind) for is_kind in _ORDERED):
            return Bounds(kind, {})

        def of_file(number: int) -> list[ValueRange | None]:
            file = self.file(number)
            metadata = self._metadata(file, access)
            parquet = _open(SeekableFile(access.reader(file)), metadata)
            leaves = _leaves(parquet, [column])
            if len(leaves) != 1 or not metadata.num_row_groups:
                return [None] * len(self.cuts[number].sizes)
            groups = map(metadata.row_group, range(metadata.num_row_groups))
            with reading(file, "Parquet"):
                return [_value_range(_chunk(parquet, group, leaves[0]), kind) for group in groups]

        found = chain.from_iterable(access.each(of_file, range(len(self.cuts))))
        return Bounds(kind, {block: each for block, each in enumerate(found) if each})

    def _metadata(self, file: File, access: Access) -> pq.FileMetaData:
        metadata = self.footers.get(file.id)
        if metadata is None:
            metadata = _read_metadata(file, access)
            if metadata.num_row_groups > 1:
                self.footers.put(file.id, metadata, FOOTER_GROWTH * metadata.serialized_size)
        return metadata

    def _decode(
        self,
        file: File,
        stream: SeekableFile,
        metadata: pq.FileMetaData,
        number: int,
        leaves: list[int],
        size: int,
    ) -> pa.Table:
        group = metadata.row_group(number)
        rows = group.num_rows
        tables = []
        with reading(file, "Parquet"):
            parquet = _open(stream, metadata)
            repeated = _repeated(parquet, group, leaves)
            others = sorted(set(leaves).difference(repeated))
            if size > FREE_EXPANSION or group.total_byte_size > FREE_EXPANSION:
                stored = sum(group.column(leaf).total_uncompressed_size for leaf in repeated)
                check_expansion(file.url, file.size, stored + _decoded(parquet, group, others))
            if repeated:  # These are read whole: each piece would get a copy of the dictionary.
                reader = _open(stream, metadata, repeated).reader
                tables.append(reader.read_row_group(number, repeated, use_threads=False))
                size -= _decoded(parquet, group, repeated)
            if others or not repeated:
                step = max(1, rows * DECODE_BYTES // max(size, DECODE_BYTES))
                batches = parquet.reader.iter_batches(step, [number], others, use_threads=False)
                tables.append(pa.Table.from_batches(list(batches) or [pa.record_batch({})]))
        for table in tables:
            if len(table) != rows:
                problem = f"row group {number} has {len(table)} of its {rows} rows"
                raise damaged(file, "Parquet", problem)
        if len(tables) > 1:
            columns = [column for each in tables for column in each.columns]
            names = [name for each in tables for name in each.column_names]
            table = pa.Table.from_arrays(columns, names)
        return self.schema.conform(file, table)


def open_parquet(
    listing: Listing, columns: Sequence[str] | None, types: Mapping[str, Any], access: Access
) -> ParquetFormat:
    """Read every footer, so that a file that does not fit is reported before training starts."""

    def describe(number: int) -> tuple[File, pa.Schema, Cut]:
        file = listing.file(number)
        with reading(file, "Parquet"):
            parquet = _open(SeekableFile(access.reader(file)), _read_metadata(file, access))
            _check_chunks(file, parquet, columns)
            return file, parquet.schema_arrow, _cut(parquet, columns)

    cuts = []
    schemas = dict[bool, dict[bytes, tuple[File, pa.Schema]]]()
    for file, stored, cut in access.each(describe, range(len(listing))):
        cuts.append(cut)
        # A file with no rows is ignored: its writer had no values to take the types from.
        alike = schemas.setdefault(any(cut.rows or ()), {})
        alike.setdefault(stored.serialize().to_pybytes(), (file, stored))
    schema = settle(list(schemas[max(schemas)].values()), columns, types)
    footers = Kept(access.session.settings.memory_limit // FOOTER_SHARE)
    return ParquetFormat(listing, schema, cuts, footers)


def _read_metadata(file: File, access: Access) -> pq.FileMetaData:
    footer = access.remember_remote(file, "parquet-footer-1", lambda: _footer(file, access))
    return pq.read_metadata(pa.BufferReader(MAGIC + footer))


def _check_chunks(file: File, parquet: pq.ParquetFile, columns: Sequence[str] | None) -> None:
    """Raise for a footer on which pyarrow's `RowGroupMetaData.column` would abort the process.

    Only pyarrow's reader catches that fault. So it plans to read every chunk, from a file of zeros.
    """
    leaves = None if columns is None else _leaves(parquet, columns)
    zeros = pa.BufferReader(mmap.mmap(-1, file.size, mmap.MAP_PRIVATE, mmap.PROT_READ))
    reader = pq.ParquetFile(zeros, metadata=parquet.metadata, pre_buffer=True).reader
    try:
        next(reader.iter_batches(1, range(parquet.num_row_groups), leaves, use_threads=False), None)
    except (OSError, pa.ArrowException) as error:
        if any(words in str(error) for words in _BAD_SIZE_STATISTICS):
            raise


def _open(
    stream: SeekableFile, metadata: pq.FileMetaData, dictionaries: list[int] | None = None
) -> pq.ParquetFile:
    return pq.ParquetFile(
        stream,
        metadata=metadata,
        read_dictionary=dictionaries,
        buffer_size=READ_BYTES,
        pre_buffer=False,
        coerce_int96_timestamp_unit="us",  # In nanoseconds, a year past 2262 wraps round silently.
        page_checksum_verification=True,
    )


def _footer(file: File, access: Access) -> bytes:
    reader = access.reader(file)
    reader.hold([(max(0, file.size - TAIL_BYTES), file.size)])
    tail = reader.read(max(0, file.size - 8), file.size).tobytes()
    size = int.from_bytes(tail[-8:-4], "little") + 8
    if tail.endswith(b"PARE"):
        raise damaged(file, "Parquet", "it is encrypted, and encryption is not supported")
    if not tail.endswith(MAGIC) or size > file.size:
        raise damaged(file, "Parquet", "it has no footer" if file.size else "it is empty")
    return reader.read(file.size - size, file.size).tobytes()


def _leaves(parquet: pq.ParquetFile, columns: Sequence[str]) -> list[int]:
    """The stored columns that make up these. Asking by name would take `a.b` for a part of `a`."""
    wanted = set(columns)
    return [at for at, path in enumerate(parquet.reader.column_paths) if path[0] in wanted]


def _cut(parquet: pq.ParquetFile, columns: Sequence[str] | None) -> Cut:
    stored = parquet.schema_arrow
    wanted = set(stored.names if columns is None else columns)
    widths = {field.name: _width(field.type) for field in stored if field.name in wanted}
    # Asking a footer about each of a thousand plain columns would be slow.
    loose = _leaves(parquet, [name for name, width in widths.items() if width is None])
    width = sum(UNKNOWN_WIDTH if each is None else each for each in widths.values())
    groups = list(map(parquet.metadata.row_group, range(parquet.num_row_groups)))
    sizes = [max(1, group.num_rows * width + _decoded(parquet, group, loose)) for group in groups]
    rows = [group.num_rows for group in groups]
    return Cut(sizes or [1], rows or [0])


def _chunk(
    parquet: pq.ParquetFile, group: pq.RowGroupMetaData, leaf: int
) -> pq.ColumnChunkMetaData:
    """A chunk of its column's type. pyarrow would abort on the `statistics` of any other."""
    chunk = group.column(leaf)
    if chunk.physical_type != parquet.schema.column(leaf).physical_type:
        raise pa.ArrowInvalid(f"its footer gives {chunk.path_in_schema!r} two types")
    return chunk


def _value_range(chunk: pq.ColumnChunkMetaData, kind: pa.DataType) -> ValueRange | None:
    known = chunk.statistics
    with suppress(pa.ArrowException, ValueError, TypeError, OverflowError):
        if known is not None and known.has_min_max and known.min <= known.max:
            has_nulls = known.null_count != 0 or pa.types.is_floating(kind)
            return ValueRange(pa.scalar(known.min, kind), pa.scalar(known.max, kind), has_nulls)
    return None


def _width(kind: pa.DataType) -> int | None:
    if pa.types.is_fixed_size_list(kind):
        return (width := _width(kind.value_type)) and int(kind.list_size * width)
    return max(1, kind.bit_width // 8) if pa.types.is_primitive(kind) else None


def _decoded(parquet: pq.ParquetFile, group: pq.RowGroupMetaData, leaves: Sequence[int]) -> int:
    """About the bytes of these columns' values. Where they repeat, far less is stored."""
    total = 0
    for leaf in leaves:
        chunk = _chunk(parquet, group, leaf)
        count = chunk.num_values
        width = VALUE_BYTES.get(chunk.physical_type, 0)
        if not width and chunk.has_dictionary_page and (known := chunk.statistics) is not None:
            count = known.num_values
            width = (len(known.min_raw) + len(known.max_raw)) // 2 if known.has_min_max else 0
        total += max(chunk.total_uncompressed_size, count * width)
    return total


def _repeated(
    parquet: pq.ParquetFile, group: pq.RowGroupMetaData, leaves: Sequence[int]
) -> list[int]:
    """The columns of text or bytes that may be far larger spelled out than as they are stored."""
    paths = parquet.reader.column_paths
    fields = {field.name: field.type for field in parquet.schema_arrow}
    found = []
    for leaf in leaves:
        kind = fields[paths[leaf][0]]
        if is_categorical(kind):
            found.append(leaf)
        elif kind in BLOBS and (chunk := _chunk(parquet, group, leaf)).has_dictionary_page:
            measured = chunk.statistics is not None and chunk.statistics.has_min_max
            spelled = (
                _decoded(parquet, group, [leaf]) if measured else chunk.num_values * LONG_VALUE
            )
            if spelled > max(DECODE_BYTES, REPEATS * chunk.total_uncompressed_size):
                found.append(leaf)
    return found


def _chunks(file: File, group: pq.RowGroupMetaData, leaves: Sequence[int]) -> list[Range]:
    """The ranges that hold these columns of a row group."""
    chunks = list(map(group.column, leaves))
    # Some writers give 0 for a page that is not there.
    pages = [(chunk.dictionary_page_offset, chunk.data_page_offset) for chunk in chunks]
    starts = np.array([min(filter(None, pair), default=0) for pair in pages])
    stops = starts + [chunk.total_compressed_size for chunk in chunks]
    spans = merged(file, starts.clip(0, file.size), stops.clip(0, file.size), GAP_BYTES)
    return [(span.start, span.stop) for span in spans]
