"""Gather rows from many blocks into one set of columns."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from forebay.formats.base import BUNDLE, NULLS, Columns
from forebay.order.hashing import Indices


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
