"""How Arrow's types become columns of samples."""

from collections.abc import Mapping
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from pyarrow import types

from forebay._errors import FormatError
from forebay.formats.base import NULLS, Columns, Decoded
from forebay.formats.columns import categories
from forebay.formats.columns.pages import DenseRows
from forebay.formats.columns.schema import numpy_type, plain
from forebay.formats.columns.views import as_arrow
from forebay.order.hashing import Indices


class TableRows(DenseRows):
    """A table's rows. Numbers with no nulls are gathered from its own buffers."""

    def __init__(self, table: pa.Table) -> None:
        self.length = table.num_rows
        self.nbytes = table.nbytes
        self.arrays, self.others = split_table(table)
        if not self.others:
            self.offer(self.arrays)

    def take(self, rows: Indices) -> Columns:
        return take_rows(self.arrays, self.others, rows)


def as_table(decoded: Decoded) -> pa.Table:
    if not isinstance(decoded, np.ndarray):
        return decoded
    names = decoded.dtype.names or ()
    return pa.Table.from_arrays([as_arrow(decoded[name]) for name in names], list(names))


def split_table(table: pa.Table) -> tuple[dict[str, NDArray[Any]], dict[str, pa.Array]]:
    """The columns that batches hold as arrays, with their masks, and those that they list."""
    arrays = {}
    others = {}
    for name, chunks in zip(table.column_names, table.columns, strict=True):
        array = _joined(chunks)
        if is_dense(array.type):
            arrays[name], nulls = _dense(array)
            if nulls is not None:
                arrays[NULLS + name] = nulls
        else:
            others[name] = array
    return arrays, others


def vector_pieces(table: pa.Table) -> dict[str, list[NDArray[Any]]]:
    """The chunks, as arrays, of each column of vectors that needs no mask."""
    found = {}
    for name, column in zip(table.column_names, table.columns, strict=True):
        if types.is_fixed_size_list(column.type) and is_dense(column.type) and column.num_chunks:
            values, masks = zip(*map(_dense, column.chunks), strict=True)
            if all(mask is None for mask in masks):
                found[name] = list(values)
    return found


def take_rows(
    arrays: Mapping[str, NDArray[Any]], others: Mapping[str, pa.Array], rows: Indices
) -> Columns:
    columns: Columns = {name: array.take(rows, 0) for name, array in arrays.items()}
    if others:
        indices = categories.as_indices(rows)
        for name, array in others.items():
            try:
                columns[name] = _listed(array.take(indices))
            except (pa.ArrowException, ValueError, OverflowError, KeyError) as error:
                raise FormatError(
                    f"its column {name!r}, of type {array.type}, has no Python value ({error}). "
                    "Leave it out with columns=."
                ) from None
    return columns


def is_dense(kind: pa.DataType) -> bool:
    if types.is_fixed_size_list(kind):
        return is_dense(kind.value_type)
    return _dtype(kind) is not None or isinstance(kind, pa.FixedShapeTensorType)


def _dtype(kind: pa.DataType) -> np.dtype[Any] | None:
    if types.is_boolean(kind) or types.is_integer(kind) or types.is_floating(kind):
        return numpy_type(kind)
    if types.is_date(kind):
        return np.dtype("M8[D]" if types.is_date32(kind) else "M8[ms]")
    if types.is_timestamp(kind):
        return np.dtype(f"M8[{kind.unit}]")
    if types.is_duration(kind) or types.is_time(kind):
        return np.dtype(f"m8[{kind.unit}]")
    return None


def _joined(column: pa.ChunkedArray) -> pa.Array:
    """The column as one array, which is not a copy if it has one chunk."""
    chunks = column.chunks or [pa.nulls(0, column.type)]
    join = categories.joined
    if not categories.is_categorical(column.type):
        chunks = list(map(_plain, chunks))
        join = pa.concat_arrays
    return join(chunks) if len(chunks) > 1 else chunks[0]


def _plain(array: pa.Array) -> pa.Array:
    """The same values, in an encoding that can be gathered."""
    kind = array.type
    if isinstance(kind, pa.BaseExtensionType) and not isinstance(kind, pa.FixedShapeTensorType):
        return _plain(array.storage)
    if types.is_dictionary(kind):
        return _plain(_plain(array.dictionary).take(array.indices))
    if types.is_run_end_encoded(kind):
        return _plain(categories.from_runs(array))
    if types.is_string_view(kind) or types.is_binary_view(kind):
        return array.cast(plain(kind))
    return array


def _dense(array: pa.Array) -> tuple[NDArray[Any], NDArray[np.bool_] | None]:
    """The values, and a mask where nulls have no NaN or NaT to stand for them."""
    kind = array.type
    length = len(array)
    if isinstance(kind, pa.FixedShapeTensorType):
        values, nulls = _dense(array.storage)
        axes = (0, *(axis + 1 for axis in kind.permutation or range(len(kind.shape))))
        shape = (length, *kind.shape)
        return (
            values.reshape(shape).transpose(axes),
            None if nulls is None else nulls.reshape(shape).transpose(axes),
        )
    nulls = None
    if types.is_fixed_size_list(kind):
        size = kind.list_size
        values, nulls = _dense(array.values.slice(array.offset * size, length * size))
        values = values.reshape(length, size, *values.shape[1:])
        nulls = None if nulls is None else nulls.reshape(values.shape)
    elif not length:
        values = np.empty(0, _dtype(kind))
    elif types.is_boolean(kind):
        values = _bits(array, 1)
    else:
        dtype = _dtype(kind)
        stored = dtype if dtype and dtype.itemsize == kind.byte_width else np.int32
        values = np.frombuffer(array.buffers()[1], stored, length, array.offset * kind.byte_width)
        values = values.astype(dtype, copy=False)
    if not array.null_count:
        return values, nulls
    missing = ~_bits(array, 0)
    values = values.copy()
    if values.dtype.kind in "fmM":
        values[missing] = np.nan if values.dtype.kind == "f" else "NaT"
        return values, None
    nulls = np.zeros(values.shape, bool) if nulls is None else nulls
    values[missing] = 0
    nulls[missing] = True
    return values, nulls


def _bits(array: pa.Array, buffer: int) -> NDArray[np.bool_]:
    packed = np.frombuffer(array.buffers()[buffer], np.uint8)
    first, skipped = divmod(array.offset, 8)
    bits = np.unpackbits(packed[first:], count=skipped + len(array), bitorder="little")
    return bits[skipped:].view(bool)


def _listed(array: pa.Array) -> list[Any]:
    kind = array.type
    if categories.is_categorical(kind):
        return categories.listed(array)
    if (types.is_list(kind) or types.is_large_list(kind)) and is_dense(kind.value_type):
        values, nulls = _dense(array.values)
        values = values.copy() if nulls is None else np.ma.MaskedArray(values, nulls, copy=True)
        offsets = _dense(array.offsets)[0].tolist()
        found: list[Any] = [values[a:b] for a, b in pairwise(offsets)]
        if nulls is not None:
            found = [item.tolist() if item.mask.any() else item.data for item in found]
        for at in np.flatnonzero(~_bits(array, 0)).tolist() if array.null_count else ():
            found[at] = None
        return found
    return array.to_pylist()  # type: ignore[no-any-return]
