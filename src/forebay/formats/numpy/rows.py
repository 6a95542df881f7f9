"""Rows of NumPy arrays, in memory, mapped or in a remote file, as the columns of a batch."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from forebay._errors import FormatError
from forebay.fetch.access import Access
from forebay.fetch.ranged import MergedRanges, records
from forebay.formats.base import Column, Columns, Rows
from forebay.formats.columns.pages import DenseRows
from forebay.formats.numpy.headers import StoredArray
from forebay.order.hashing import Indices
from forebay.storage.files import File

if TYPE_CHECKING:
    import pyarrow as pa

Types: TypeAlias = Mapping[str, np.dtype[Any]]


@dataclass(eq=False)
class ArrayRows(DenseRows):
    """Rows of arrays that are in memory or mapped."""

    file: File
    arrays: Mapping[str, NDArray[Any]]
    length: int
    types: Types
    sparse: bool = False

    def __post_init__(self) -> None:
        arrays = self.arrays
        self.nbytes = sum(array.nbytes for array in arrays.values())
        if all(a.dtype == self.types[n] and a.dtype.kind in "biufcmM" for n, a in arrays.items()):
            self.offer(arrays, self.sparse)

    def take(self, rows: Indices) -> Columns:
        return {
            name: _column(_cast(self.file, name, array[rows], self.types))
            for name, array in self.arrays.items()
        }


@dataclass(eq=False)
class RemoteRows(Rows):
    """Arrays in remote files, of which only the rows that are taken are fetched."""

    files: Mapping[str, File]  # The file of each array.
    arrays: Mapping[str, StoredArray]
    length: int
    types: Types
    access: Access

    def __len__(self) -> int:
        return self.length

    def take(self, rows: Indices) -> Columns:
        columns: Columns = {}
        for file in dict.fromkeys(map(self.files.__getitem__, self.arrays)):
            own = {name: each for name, each in self.arrays.items() if self.files[name] == file}
            columns |= self._take(file, own, rows)
        return columns

    def _take(self, file: File, arrays: Mapping[str, StoredArray], rows: Indices) -> Columns:
        starts = {name: (each.start or 0) + rows * each.row_bytes for name, each in arrays.items()}
        stops = [starts[name] + each.row_bytes for name, each in arrays.items()]
        begins, ends = (np.concatenate([rows[:0], *each]) for each in (starts.values(), stops))
        fetched = MergedRanges(self.access, file, begins, ends)
        columns = {}
        for name, array in arrays.items():
            found = np.empty(0, array.dtype)
            if len(rows) and array.row_bytes:
                found = records(fetched.data, array.row_bytes)[fetched.find(starts[name])]
            found = found.view(array.dtype).reshape(len(rows), *array.shape[1:])
            columns[name] = _column(_cast(file, name, found, self.types))
        return columns


def as_table(file: File, arrays: Mapping[str, NDArray[Any]], types: Types) -> "pa.Table | None":
    """Arrays of plain numbers in the form that the cache keeps."""
    for name, array in arrays.items():
        if not array.size or types[name].kind not in "iuf" or types[name].itemsize > 8:
            return None
    import pyarrow as pa

    from forebay.formats.columns.views import as_arrow

    columns = {}
    for name, array in arrays.items():
        column = as_arrow(_cast(file, name, array, types).ravel())
        for size in reversed(array.shape[1:]):
            column = pa.FixedSizeListArray.from_arrays(column, size)
        columns[name] = column
    return pa.table(columns)


def _cast(file: File, name: str, values: NDArray[Any], types: Types) -> NDArray[Any]:
    kind = types[name]
    if values.dtype == kind or kind.hasobject or (values.dtype.kind == kind.kind in "SU"):
        return np.ascontiguousarray(values)
    try:
        with np.errstate(invalid="ignore"):
            cast = values.astype(kind, order="C")
        narrowed = kind.kind in "iub" and values.dtype.kind in "iuf"
        if not narrowed or np.can_cast(values.dtype, kind) or np.array_equal(cast, values):
            return cast
    except (TypeError, ValueError):
        pass
    raise FormatError(
        f"array {name!r} of {file.url} has values that do not fit {kind}. Give it another type "
        f'in types=, such as {{"{name}": "{values.dtype.name}"}}.'
    )


def _column(values: NDArray[Any]) -> Column:
    """Numbers and times stay an array. Records become dicts, as Arrow's structs do."""
    if (names := values.dtype.names) is not None:
        if values.ndim > 1:
            return [_column(row) for row in values]
        fields = [values[name].astype(values.dtype[name].base.newbyteorder("=")) for name in names]
        plain = [
            each.tolist() if each.ndim == 1 and each.dtype.kind not in "mM" else _column(each)
            for each in fields
        ]
        return [dict(zip(names, row, strict=True)) for row in zip(*plain, strict=True)]
    return values.tolist() if values.dtype.kind in "OSUV" else values
