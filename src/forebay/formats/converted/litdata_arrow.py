"""LitData's chunks of plain values, which are an Arrow file, its length and a mark."""

import mmap
import struct
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from forebay.formats.arrow.batches import open_messages
from forebay.formats.arrow.messages import MAGIC, Malformed, parse_footer
from forebay.formats.arrow.walk import hop
from forebay.formats.base import Column, Columns, Rows
from forebay.formats.columns.categories import as_indices
from forebay.formats.converted.litdata_values import GROUP_ROWS
from forebay.formats.converted.shards import BLOCK_BYTES, ShardReader, damaged
from forebay.order.hashing import Indices

MARK = b"LDARW01\0"
_TAIL_BYTES = 16 << 10  # Most footers fit, and then one request finds them.


class ArrowChunkRows(Rows):
    """Rows `start` to `stop`. `dtypes` has the columns, with a type for those of numbers."""

    def __init__(
        self, source: ShardReader, rows: int, start: int, stop: int, dtypes: Mapping[str, Any]
    ) -> None:
        self._dtypes = dtypes
        try:
            table = _read(source, rows, start, stop)
            if len(table) != stop - start:
                raise ValueError("it does not have the rows that its index says")
            table.validate(full=True)
            # Each chunk has its own columns and types, by the values that happen to be in it.
            self._columns = {}
            for name, dtype in dtypes.items():
                column = table[name] if name in table.column_names else pa.nulls(len(table))
                if dtype is not None:
                    column = column.cast(pa.from_numpy_dtype(dtype))
                self._columns[name] = column
        except (pa.ArrowException, Malformed, EOFError, OSError, ValueError, struct.error) as error:
            raise damaged(source.file, f"its Arrow data cannot be read ({error})") from None
        self._rows = len(table)
        self.nbytes = table.nbytes

    def __len__(self) -> int:
        return self._rows

    def take(self, rows: Indices) -> Columns:
        indices = as_indices(rows)
        return {
            name: _column(values.take(indices).to_pylist(), self._dtypes[name])
            for name, values in self._columns.items()
        }


def _column(values: list[Any], dtype: np.dtype[Any] | None) -> Column:
    if dtype is None:
        return values
    if dtype.kind == "f" or None not in values:
        return np.array(values, dtype)  # None becomes NaN.
    filled = np.array([value or 0 for value in values], dtype)
    return np.ma.MaskedArray(filled, [value is None for value in values])


def _read(source: ShardReader, rows: int, start: int, stop: int) -> pa.Table:
    file = source.file
    end = source.size - 12
    tail = source.get(max(0, source.size - _TAIL_BYTES), source.size).tobytes()
    if not tail.endswith(MARK):
        raise ValueError("its last row does not end where the file does")
    begin = end - struct.unpack_from("<I", tail, -12)[0]
    if not tail[:-12].endswith(MAGIC):  # The first writers made a stream, which has no footer.
        data = source.get(begin, end).data
        messages = hop(lambda first, last: data[first:last], 0, len(data))
        return open_messages(file, [data[each.start : each.stop] for each in messages])[start:stop]
    length = struct.unpack_from("<I", tail, -22)[0] + 10
    fits = length + 12 <= len(tail)
    footer = tail[-12 - length : -12] if fits else source.get(end - length, end).tobytes()
    described, dictionaries, blocks = parse_footer(footer[:-10])
    if len(blocks) != -(-rows // GROUP_ROWS):
        data = source.get(begin, end).data
        parts = [data[first:last] for first, _, last in dictionaries + blocks]
        return open_messages(file, [described, *parts])[start:stop]
    schema = pa.ipc.read_schema(pa.py_buffer(described))
    tables = []
    for first in range(start - start % GROUP_ROWS, stop, GROUP_ROWS):
        at, body, after = (begin + place for place in blocks[first // GROUP_ROWS])
        wanted = slice(max(0, start - first), stop - first)
        held = min(GROUP_ROWS, rows - first)
        part = wanted.start > 0 or wanted.stop < held
        batch = None
        if part and not file.place.local:
            batch = _part_of_batch(source, schema, at, body - at, after - body, wanted)
        if batch is None:
            batch = open_messages(file, [described, source.get(at, after).data])
        if len(batch) != held:
            raise ValueError(f"a batch has {len(batch)} rows instead of {held}")
        tables.append(batch[wanted])
    return pa.concat_tables(tables or [schema.empty_table()])


def _part_of_batch(
    source: ShardReader, schema: pa.Schema, at: int, head: int, body: int, rows: slice
) -> pa.Table | None:
    """An uncompressed batch in which only `rows` can be read, or None if that would save little.

    256 photos are too many to fetch for a few. Arrow reads a batch in place, so it is opened over
    blank memory, and then the parts that these rows need are filled in.
    """
    if not 0 < head <= head + body <= source.size:
        raise ValueError("a batch lies outside the file")
    memory = np.frombuffer(mmap.mmap(-1, head + body, mmap.MAP_PRIVATE), np.uint8)

    def fill(start: int, stop: int) -> None:
        memory[start:stop] = source.get(at + start, at + stop)

    fill(0, head)
    whole = pa.py_buffer(memory)
    batch = pa.ipc.read_record_batch(whole, schema)
    found = [array.buffers()[1:] for column in batch.columns for array in _blobs(column)]
    large = [(ends, data) for ends, data in found if data and data.size >= BLOCK_BYTES]
    if body - sum(data.size for _, data in large) > BLOCK_BYTES:
        return None
    edge = head
    for _, data in large:
        fill(edge, first := data.address - whole.address)
        edge = first + data.size
    fill(edge, head + body)
    for ends, data in large:
        offsets = np.frombuffer(ends, "<i4", len(batch) + 1)[rows.start : rows.stop + 1]
        fill(*(data.address - whole.address + int(offset) for offset in offsets[[0, -1]]))
    return pa.Table.from_batches([batch])


def _blobs(array: pa.Array) -> Iterator[pa.Array]:
    """The arrays of bytes or text in a column that have one value a row."""
    if pa.types.is_struct(array.type):
        for field in range(array.type.num_fields):
            yield from _blobs(array.field(field))
    elif array.type in (pa.binary(), pa.string()):
        yield array
