"""Gather rows from many blocks into one set of columns."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from forebay._errors import UsageError
from forebay.formats.base import BUNDLE, NULLS, Column, Columns
from forebay.order.hashing import Indices
from forebay.samples.samples import check_columns


def merge(parts: Iterable[tuple[Indices, Columns]], length: int) -> Columns:
    """Put each part's rows at its places. A list column that a part lacks is None there."""
    merged: dict[str, Any] = {}
    lists: dict[str, list[tuple[Indices, list[Any]]]] = {}
    for places, columns in parts:
        for name, column in columns.items():
            if isinstance(column, list):
                lists.setdefault(name, []).append((places, column))
                continue
            if isinstance(column, np.ma.MaskedArray):
                _place(merged, NULLS + name, places, np.ma.getmaskarray(column), length)
                column = column.data
            _place(merged, name, places, column, length)
    for name, pieces in lists.items():
        items: list[Any] = [None]
        for _, piece in pieces:
            items += piece
        index = np.zeros(length, np.int64)
        index[np.concatenate([places for places, _ in pieces])] = np.arange(1, len(items))
        kind = next((type(piece) for _, piece in pieces if type(piece) is not list), list)
        merged[name] = kind(map(items.__getitem__, index.tolist()))
    return unpacked(merged)


def bundled(parts: list[Columns]) -> list[Columns]:
    """With the columns that are fields of one array of records as a bundle, to move in one copy."""
    bundles = [bundle for part in parts if (bundle := _bundle(part)) is not None]
    if len(bundles) < len(parts) or len({bundle.dtype for bundle in bundles}) != 1:
        return parts
    fields = set(bundles[0].dtype.names or ())
    return [
        {BUNDLE: bundle} | {name: column for name, column in part.items() if name not in fields}
        for part, bundle in zip(parts, bundles, strict=True)
    ]


def _bundle(columns: Columns) -> NDArray[Any] | None:
    fields = {
        name: column
        for name, column in columns.items()
        if type(column) is np.ndarray
        and type(base := column.base) is np.ndarray
        and base.dtype.kind == "V"
        and (base.shape, base.strides) == (column.shape, column.strides)
    }
    if len({id(column.base) for column in fields.values()}) != 1:
        return None
    records: Any = next(iter(fields.values())).base
    layout: Any = {
        "names": list(fields),
        "formats": [column.dtype for column in fields.values()],
        "offsets": [column.ctypes.data - records.ctypes.data for column in fields.values()],
        "itemsize": records.itemsize,
    }
    bundle: NDArray[Any] = records.view(np.dtype(layout))
    return bundle


def unpacked(columns: dict[str, Any]) -> Columns:
    """With a bundle's fields as columns, and each mask on its column."""
    if (bundle := columns.pop(BUNDLE, None)) is not None:
        columns |= {name: bundle[name] for name in bundle.dtype.names}
    for name in [name for name in columns if name.startswith(NULLS)]:
        column = name.removeprefix(NULLS)
        columns[column] = np.ma.MaskedArray(columns[column], columns.pop(name))
    return columns


def _place(
    merged: dict[str, Any], name: str, places: Indices, values: NDArray[Any], length: int
) -> None:
    if (target := merged.get(name)) is None:
        make = np.zeros_like if name.startswith(NULLS) else np.empty_like
        # Unlike `empty`, these keep images channels-last.
        target = merged[name] = make(values, shape=(length, *values.shape[1:]))
    if name == BUNDLE:  # As plain bytes: NumPy copies a structure field by field.
        whole = np.dtype((np.void, values.itemsize))
        target.view(whole)[places] = values.view(whole)
    else:
        target[places] = values


def fill_nulls(columns: Columns, fill: Any) -> Columns:
    """With a value for each named column, or one for every column that could hold it."""
    if isinstance(fill, Mapping):
        return columns | {n: _filled(n, columns[n], fill[n]) for n in fill if n in columns}
    text = isinstance(fill, str)
    return {
        name: _filled(name, column, fill) if _takes(column, text) else column
        for name, column in columns.items()
    }


def check_fill(fill: Any, columns: list[str]) -> None:
    if isinstance(fill, Mapping):
        check_columns("fill_null", list(fill), columns)


def _takes(column: Column, text: bool) -> bool:
    if isinstance(column, list):
        return text and all(value is None or isinstance(value, str) for value in column)
    return not text and column.dtype.kind in "biuf"


def _filled(name: str, column: Column, value: Any) -> Column:
    if isinstance(column, list):
        return type(column)(value if item is None else item for item in column)
    if isinstance(column, np.ma.MaskedArray):
        nulls = np.ma.getmaskarray(column)
        column = column.data
    elif column.dtype.kind in "fmM":
        nulls = np.isnan(column)
    else:
        return column
    if nulls.any():
        try:
            fitted = np.array(value, column.dtype)
            if column.dtype.kind in "biu" and fitted != value:
                raise ValueError
        except (ValueError, TypeError, OverflowError):
            widen = f", or pass types={{{name!r}: float}}" if isinstance(value, float) else ""
            raise UsageError(
                f"fill_null is {value!r}, which the {column.dtype} column {name!r} cannot hold. "
                f"Give it a value of its own, as in fill_null={{{name!r}: 0}}{widen}."
            ) from None
        column[nulls] = fitted
    return column
