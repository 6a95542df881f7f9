"""Put a reader's `fill_null` in the place of nulls."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from forebay._errors import UsageError
from forebay.formats.base import Column, Columns
from forebay.samples.samples import check_columns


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
