"""Any rows of an uncompressed Arrow file, found by arithmetic on where its buffers are.

Opening a record batch for each row would cost ten times as much, and fetch the whole batch.
"""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any, Literal, NamedTuple

import numpy as np
import pyarrow as pa
from pyarrow import types as kinds

from forebay._mapping import Buffer
from forebay.fetch.ranged import MergedRanges, records
from forebay.formats.arrow.batches import Batches, ColumnParts, places
from forebay.formats.arrow.messages import Malformed
from forebay.formats.arrow.walk import arrow_errors
from forebay.formats.base import Column, Columns, Rows, Stored
from forebay.formats.columns.pages import copies, mapped_records, shared, spanning
from forebay.formats.columns.rows import TableRows
from forebay.formats.columns.schema import BYTES, TEXT, is_media, numpy_type, plain, widest
from forebay.order.addresses import by_value, starts_of
from forebay.order.hashing import Indices
from forebay.storage.files import Span

PAGE_BYTES = 1 << 10  # Narrow remote values come this much at a time, and serve later draws too.
PADDING_BYTES = 64
# Bytes that are wider than this on average are left to the loader, which fetches them ahead.
WIDE_REMOTE = 256
WIDE_LOCAL = 32 << 10  # From a cold disk, one read then beats a fault for each page.


class _DirectColumn(NamedTuple):
    """A column that has a record for each row in one buffer of each batch."""

    name: str
    step: int  # The bytes from one row's record to the next.
    size: int  # The bytes of a record. A pair of offsets takes two steps.
    stored: np.dtype[Any]
    form: Literal["numbers", "text", "bytes", "wide"]
    shape: tuple[int, ...] = (-1, 2)  # Of some rows' records. Text and bytes have two offsets.
    type: np.dtype[Any] | None = None


class ArrowIndex(Rows):
    """All the rows of one uncompressed file, any of which can be taken without the others."""

    def __init__(self, batches: Batches) -> None:
        self._batches = batches
        self._file = batches.file
        self._access = batches.access
        self._layout = layout = batches.layout
        self._counts = layout.batches[:, 3]
        self._ends = np.cumsum(self._counts)
        self._firsts = self._ends - self._counts
        located = (
            self._locate(name, batches.places[at], batches.schema.types[name])
            for at, name in batches.fields.items()
            if batches.places
        )
        found = dict(filter(None, located))
        self._direct = shared(tuple(found))
        # By batch and column: where the file's row 0 would be if the buffer went so far and, for
        # text and bytes, where the values start and their size.
        places = np.array([*found.values()], np.int64).reshape(len(found), 3, len(self._ends))
        self._places = places.transpose(2, 0, 1).copy()
        names = {column.name for column in found}
        self._rest = batches.schema.only([n for n in batches.schema.types if n not in names])
        self._map: Buffer | None = None
        if self._file.place.local:
            self._map = self._access.view(self._file.whole, sparse=True)
            if not self._rest.types and all(column.form != "wide" for column in self._direct):
                self.kind = self._direct
                self._extent = (self._map.ctypes.data, len(self._map))
        # The map is left out: a draw touches only a few of its pages, which the kernel can drop.
        arrays = layout.batches, layout.buffers, layout.nodes, self._places
        self.nbytes = self.private = sum(array.nbytes for array in arrays) + 4096

    def __len__(self) -> int:
        return int(self._ends[-1]) if len(self._ends) else 0

    def take(self, rows: Indices) -> Columns:
        if not len(rows):
            return TableRows(self._batches.read([], self._batches.schema, False)).take(rows)
        batch = self._ends.searchsorted(rows, "right")
        columns = Columns()
        if self._direct:
            source = self._fetch(rows, batch) if self._map is None else self._map
            with arrow_errors(self._file):
                columns = self._direct_columns(source, self._places[batch], rows)
        return columns | self._opened(rows, batch) if self._rest.types else columns

    def gather(
        self, parts: Sequence["ArrowIndex"], which: Indices, rows: Indices
    ) -> Columns | None:
        groups = [(parts[number], at) for number, at in by_value(which)]
        by_part = [
            index._places.take(index._ends.searchsorted(rows[at], "right"), 0)
            for index, at in groups
        ]
        back = np.empty_like(rows)
        back[np.concatenate([at for _, at in groups])] = np.arange(len(rows))
        places = np.concatenate(by_part).take(back, 0)
        addresses, sizes = np.array([index._extent for index in parts]).T
        memory, low = spanning(addresses, sizes, parts)
        places[:, :, :2] += (addresses - low)[which, None, None]
        try:
            return self._direct_columns(memory, places, rows)
        except (Malformed, UnicodeDecodeError):
            return None  # Taking them file by file names the damaged one.

    def _direct_columns(
        self, source: Buffer | MergedRanges, places: Indices, rows: Indices
    ) -> Columns:
        """These rows, out of a map or of what `_fetch` gave. `places` is `_places` by row."""
        columns = Columns()
        for number, column in enumerate(self._direct):
            at = places[:, number, 0] + rows * column.step
            if isinstance(source, MergedRanges):
                found = records(source.data, column.size)[source.find(at)]
            else:
                found = mapped_records(source, at, column.size)
            stored = found.view(column.stored).reshape(column.shape)
            if column.form == "numbers":
                columns[column.name] = stored.astype(column.type, copy=False)
            else:
                columns[column.name] = self._blobs(column, source, stored, places[:, number])
        return columns

    def _blobs(
        self, column: _DirectColumn, source: Buffer | MergedRanges, pairs: Indices, places: Indices
    ) -> Column:
        """The text or bytes between each pair of offsets."""
        starts, stops = pairs.T  # They are unsigned, so that a negative one is too large.
        if np.count_nonzero((starts > stops) | (stops > places[:, 2])):
            raise Malformed(f"column {column.name!r} has damaged offsets")
        starts = places[:, 1] + starts.astype(np.int64)
        stops = places[:, 1] + stops.astype(np.int64)
        if column.form == "wide":
            return Stored(map(partial(Span, self._file), starts.tolist(), stops.tolist()))
        if isinstance(source, MergedRanges):
            fetched = MergedRanges(self._access, self._file, starts, stops)
            moved = fetched.find(starts)
            found = copies(fetched.data, moved, moved + stops - starts)
        else:
            found = copies(source, starts, stops)
        return list(map(bytes.decode, found)) if column.form == "text" else found

    def _fetch(self, rows: Indices, batch: Indices) -> MergedRanges:
        """The pages that hold these rows' records, for all columns in one round trip."""
        starts = []
        stops = []
        firsts = self._firsts[batch]
        ends = self._ends[batch]
        for number, column in enumerate(self._direct):
            count = max(1, PAGE_BYTES // column.step)
            origins = self._places[batch, number, 0]
            page = rows - (rows - firsts) % count
            last = np.minimum(page + count, ends) - 1
            starts.append(origins + page * column.step)
            stops.append(origins + last * column.step + column.size)
        ranges = np.concatenate(starts), np.concatenate(stops)
        return MergedRanges(self._access, self._file, *ranges, PADDING_BYTES)

    def _opened(self, rows: Indices, batch: Indices) -> Columns:
        """The columns that only pyarrow can read, from just the batches that hold these rows."""
        numbers, which = np.unique(batch, return_inverse=True)
        counts = self._counts[numbers]
        with arrow_errors(self._file):
            table = self._batches.read(numbers.tolist(), self._rest, keep=True)
        return TableRows(table).take(rows - self._firsts[batch] + starts_of(counts)[which])

    def _locate(
        self, name: str, place: ColumnParts, target: pa.DataType
    ) -> tuple[_DirectColumn, list[Indices]] | None:
        """Where a column's values are, if they are plain numbers, text or bytes with no nulls."""
        layout = self._layout
        kind = place.type
        nodes = list(place.nodes)
        last = place.buffers.stop - 1
        if is_media(kind) and target == BYTES:
            parts = places(kind, place.nodes.start + 1, place.buffers.start + 1)
            kind, inner, buffers = parts[kind.get_field_index("bytes")]
            nodes = [place.nodes.start, *inner]
            last = buffers.stop - 1
        if layout.nodes[:, nodes, 1].any():
            return None
        if target in (BYTES, TEXT):
            if plain(kind, decoded=False) != target:
                return None
            width = 8 if kind == target else 4
            offsets, sizes = layout.buffers[:, last].T
            least = WIDE_LOCAL if self._file.place.local else WIDE_REMOTE
            wide = target == BYTES and sizes.sum() >= least * len(self)
            form: Any = "wide" if wide else "text" if target == TEXT else "bytes"
            column = _DirectColumn(name, width, 2 * width, np.dtype(f"u{width}"), form)
            return column, [self._origins(last - 1, column), layout.batches[:, 1] + offsets, sizes]
        if isinstance(kind, pa.FixedShapeTensorType):
            kind = kind.storage_type
        item, stored_shape = _unwrap(kind)
        wanted, shape = _unwrap(target)
        count = math.prod(shape)
        if not (kinds.is_integer(item) or kinds.is_floating(item)) or not count:
            return None
        # Other casts can lose values, which pyarrow checks.
        exact = (
            kinds.is_integer(item) == kinds.is_integer(wanted) and widest([item, wanted]) == wanted
        )
        if not exact or count != math.prod(stored_shape) or bool(shape) != bool(stored_shape):
            return None
        size = count * item.byte_width
        column = _DirectColumn(
            name, size, size, numpy_type(item), "numbers", (-1, *shape), numpy_type(wanted)
        )
        return column, [self._origins(last, column)] * 3

    def _origins(self, buffer: int, column: _DirectColumn) -> Indices:
        offsets, sizes = self._layout.buffers[:, buffer].T
        if ((sizes - column.size) // column.step < self._counts - 1)[self._counts > 0].any():
            raise Malformed("a batch's buffer is too short for its rows")
        origins: Indices = self._layout.batches[:, 1] + offsets - self._firsts * column.step
        return origins


def _unwrap(kind: pa.DataType) -> tuple[pa.DataType, tuple[int, ...]]:
    shape = []
    while kinds.is_fixed_size_list(kind):
        shape.append(kind.list_size)
        kind = kind.value_type
    return kind, tuple(shape)
