"""Any rows of an uncompressed Arrow file, found by arithmetic on where its buffers are.

Opening a record batch for each row would cost ten times as much, and fetch the whole batch.
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from pyarrow import types as kinds

from forebay._mapping import Buffer
from forebay.formats.arrow.batches import Batches, Place, places
from forebay.formats.arrow.messages import Malformed
from forebay.formats.arrow.walk import arrow_errors
from forebay.formats.base import Column, Columns, Rows, Stored
from forebay.formats.ranged import Fetched, records
from forebay.formats.rows import TableRows
from forebay.formats.schema import BYTES, TEXT, damaged, is_media, numpy_type, plain, widest
from forebay.order.hashing import Indices
from forebay.storage.files import Span

PAGE_BYTES = 1 << 10  # Narrow remote values come this much at a time, and serve later draws too.
PADDING_BYTES = 64
# Bytes that are wider than this on average are left to the loader, which fetches them ahead.
WIDE_REMOTE = 256
WIDE_LOCAL = 32 << 10  # From a cold disk, one read then beats a fault for each page.


@dataclass(frozen=True, eq=False)
class _Strip:
    """A buffer in each batch, with a record for each row."""

    origins: Indices  # For each batch, where the file's row 0 would be if the buffer went so far.
    step: int
    size: int  # Of a record. A pair of offsets takes two steps.


@dataclass(frozen=True, eq=False)
class _Numbers:
    strip: _Strip
    stored: np.dtype[Any]
    shape: tuple[int, ...]
    type: np.dtype[Any]


@dataclass(frozen=True, eq=False)
class _Blobs:
    strip: _Strip
    stored: np.dtype[Any]  # Of the offsets.
    starts: Indices  # Of each batch's values.
    sizes: Indices
    text: bool
    wide: bool


class ArrowIndex(Rows):
    def __init__(self, batches: Batches) -> None:
        self._batches, self._file, self._access = batches, batches.file, batches.access
        self._counts = batches.layout.batches[:, 3]
        self._ends = np.cumsum(self._counts)
        self._firsts = self._ends - self._counts
        self._map: Buffer | None = None
        if self._file.place.local:
            self._map = self._access.view(Span(self._file, 0, self._file.size), sparse=True)
        self._direct: dict[str, _Numbers | _Blobs] = {}
        for field in batches.fields if batches.places else ():
            name, place = batches.stored.field(field).name, (batches.places or [])[field]
            if (column := self._locate(place, batches.schema.types[name])) is not None:
                self._direct[name] = column
        self._rest = batches.schema.only([n for n in batches.schema.types if n not in self._direct])
        self._records = {}
        if self._map is not None:
            self._records = {n: records(self._map, c.strip.size) for n, c in self._direct.items()}
        # The map is left out: a draw touches only a few of its pages, which the kernel can drop.
        layout = batches.layout
        arrays = layout.batches, layout.buffers, layout.nodes
        self.nbytes = self.private = 2 * sum(array.nbytes for array in arrays) + 4096

    def __len__(self) -> int:
        return int(self._ends[-1]) if len(self._ends) else 0

    def take(self, rows: Indices) -> Columns:
        if not len(rows):
            return TableRows(self._batches.read([], self._batches.schema, False)).take(rows)
        batch = self._ends.searchsorted(rows, "right")
        fetched = self._fetch(rows, batch) if self._map is None and self._direct else None
        columns = {}
        for name, column in self._direct.items():
            at = column.strip.origins[batch] + rows * column.strip.step
            if fetched is None:
                found = self._records[name][at].view(column.stored)
            else:
                found = records(fetched.data, column.strip.size)[fetched.find(at)]
                found = found.view(column.stored)
            if isinstance(column, _Blobs):
                columns[name] = self._blobs(name, column, found, batch)
            else:
                columns[name] = found.reshape(column.shape).astype(column.type, copy=False)
        return columns | self._opened(rows, batch) if self._rest.types else columns

    def _blobs(self, name: str, column: _Blobs, offsets: NDArray[Any], batch: Indices) -> Column:
        starts, stops = (
            offsets[::2],
            offsets[1::2],
        )  # Unsigned, so that a negative one is too large.
        if np.count_nonzero((starts > stops) | (stops > column.sizes[batch])):
            raise damaged(self._file, "Arrow", f"column {name!r} has damaged offsets")
        origins = column.starts[batch]
        starts, stops = origins + starts.astype(np.int64), origins + stops.astype(np.int64)
        if column.wide:
            pairs = zip(starts.tolist(), stops.tolist(), strict=True)
            return Stored([Span(self._file, start, stop) for start, stop in pairs])
        if self._map is None:
            fetched = Fetched(self._access, self._file, starts, stops)
            data, sizes, starts = fetched.data.data, stops - starts, fetched.find(starts)
            stops = starts + sizes
        else:
            data = self._map.data
        pairs = zip(starts.tolist(), stops.tolist(), strict=True)
        if not column.text:
            return [data[start:stop].tobytes() for start, stop in pairs]
        with arrow_errors(self._file):
            return [str(data[start:stop], "utf-8") for start, stop in pairs]

    def _fetch(self, rows: Indices, batch: Indices) -> Fetched:
        """The pages that hold these rows' records, for all columns in one round trip."""
        starts, stops = [], []
        firsts, ends = self._firsts[batch], self._ends[batch]
        for strip in (column.strip for column in self._direct.values()):
            count = max(1, PAGE_BYTES // strip.step)
            page = rows - (rows - firsts) % count
            last = np.minimum(page + count, ends) - 1
            starts.append(strip.origins[batch] + page * strip.step)
            stops.append(strip.origins[batch] + last * strip.step + strip.size)
        ranges = np.concatenate(starts), np.concatenate(stops)
        return Fetched(self._access, self._file, *ranges, PADDING_BYTES)

    def _opened(self, rows: Indices, batch: Indices) -> Columns:
        """The columns that only pyarrow can read, from just the batches that hold these rows."""
        numbers, which = np.unique(batch, return_inverse=True)
        counts = self._counts[numbers]
        with arrow_errors(self._file):
            table = self._batches.read(numbers.tolist(), self._rest, keep=True)
        return TableRows(table).take(rows - self._firsts[batch] + (counts.cumsum() - counts)[which])

    def _locate(self, place: Place, target: pa.DataType) -> _Numbers | _Blobs | None:
        """Where a column's values are, if they are plain numbers, text or bytes with no nulls."""
        layout, kind = self._batches.layout, place.type
        nodes, last = list(place.nodes), place.buffers.stop - 1
        if is_media(kind) and target == BYTES:
            parts = places(kind, place.nodes.start + 1, place.buffers.start + 1)
            kind, inner, buffers = parts[kind.get_field_index("bytes")]
            nodes, last = [place.nodes.start, *inner], buffers.stop - 1
        if layout.nodes[:, nodes, 1].any():
            return None
        if target in (BYTES, TEXT):
            if plain(kind, decoded=False) != target:
                return None
            width = 8 if kind == target else 4
            offsets, sizes = layout.buffers[:, last].T
            least = WIDE_LOCAL if self._file.place.local else WIDE_REMOTE
            wide = target == BYTES and sizes.sum() >= least * len(self)
            strip, starts = self._strip(last - 1, width, 2 * width), layout.batches[:, 1] + offsets
            return _Blobs(strip, np.dtype(f"u{width}"), starts, sizes, target == TEXT, wide)
        if isinstance(kind, pa.FixedShapeTensorType):
            kind = kind.storage_type
        (item, stored_shape), (wanted, shape) = _unwrap(kind), _unwrap(target)
        count = math.prod(shape)
        if not (kinds.is_integer(item) or kinds.is_floating(item)) or not count:
            return None
        # Other casts can lose values, which pyarrow checks.
        exact = (
            kinds.is_integer(item) == kinds.is_integer(wanted) and widest([item, wanted]) == wanted
        )
        if not exact or count != math.prod(stored_shape) or bool(shape) != bool(stored_shape):
            return None
        strip = self._strip(last, count * item.byte_width, count * item.byte_width)
        return _Numbers(strip, numpy_type(item), (-1, *shape), numpy_type(wanted))

    def _strip(self, buffer: int, step: int, size: int) -> _Strip:
        offsets, sizes = self._batches.layout.buffers[:, buffer].T
        if ((sizes - size) // step < self._counts - 1)[self._counts > 0].any():
            raise Malformed("a batch's buffer is too short for its rows")
        return _Strip(
            self._batches.layout.batches[:, 1] + offsets - self._firsts * step, step, size
        )


def _unwrap(kind: pa.DataType) -> tuple[pa.DataType, tuple[int, ...]]:
    shape = []
    while kinds.is_fixed_size_list(kind):
        shape.append(kind.list_size)
        kind = kind.value_type
    return kind, tuple(shape)
