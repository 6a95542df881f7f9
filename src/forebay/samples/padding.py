"""Pad a batch's arrays of unequal sizes to one shape."""

from collections.abc import Mapping, Sequence
from numbers import Number
from typing import Any

import numpy as np
from numpy.typing import NDArray

from forebay._errors import UsageError
from forebay.formats.tokens.rows import IGNORED
from forebay.samples.samples import Loose, Samples, check_columns

Padding = float | Mapping[str, float]


def padded(samples: Samples, pad: Padding) -> Samples:
    """Tokens get an `attention_mask`, and `labels` that ignore the padding."""
    values = samples.values
    if isinstance(values, Loose) and not isinstance(values[0], Mapping):
        return samples.holding(_unnamed(values, pad))
    columns = dict(samples.columns("pad"))
    if isinstance(values, Loose) and any(len(sample) != len(columns) for sample in values):
        return samples  # Collating them names the samples whose keys differ.
    fills: dict[str, float] = dict(pad) if isinstance(pad, Mapping) else dict.fromkeys(columns, pad)
    check_columns("pad", list(fills), list(columns))
    if "input_ids" in fills and (tokens := _arrays(columns["input_ids"])) is not None:
        columns["input_ids"] = [each.astype(np.int64, copy=False) for each in tokens]
        columns.setdefault("attention_mask", [np.ones(len(each), np.int64) for each in tokens])
        if "label" not in columns:
            columns.setdefault("labels", columns["input_ids"])
        if (labels := _arrays(columns.get("labels"))) and labels[0].dtype.kind in "iu":
            columns["labels"] = [each.astype(np.int64, copy=False) for each in labels]
        own = pad if isinstance(pad, Mapping) else {}
        usual = {"labels": IGNORED, "attention_mask": 0, "token_type_ids": 0}
        fills |= {name: own.get(name, fill) for name, fill in usual.items() if name in columns}
    for name, fill in fills.items():
        if (arrays := _arrays(columns[name])) is not None:
            columns[name] = _stacked(arrays, fill, repr(name))
    return samples.holding(columns)


def _unnamed(samples: Loose, pad: Padding) -> Loose:
    """Samples that are arrays, or tuples of values."""
    if isinstance(pad, Mapping):
        raise UsageError("pad names columns, and these samples are not dicts. Give it one number.")
    if isinstance(samples[0], tuple):
        parts = (_unnamed(Loose(part), pad) for part in zip(*samples, strict=True))
        return Loose(zip(*parts, strict=True))
    arrays = _arrays(samples)
    return samples if arrays is None else Loose(_stacked(arrays, pad, "the samples"))


def _arrays(column: Any) -> list[NDArray[Any]] | None:
    """Each sample's array, if the column is a list of arrays or of lists of numbers."""
    if not isinstance(column, list):
        return None
    present = [value for value in column if value is not None]
    if not present or not all(map(_holds_numbers, present)):
        return None
    arrays = [np.asarray([] if value is None else value) for value in column]
    filled = next((array for array in arrays if array.size), np.zeros(0, np.int64))
    return [array if array.size else filled[:0] for array in arrays]


def _holds_numbers(value: Any) -> bool:
    if isinstance(value, list):
        return not value or isinstance(value[0], Number) or _holds_numbers(value[0])
    return getattr(value, "ndim", 0) > 0 and np.asarray(value).dtype.kind in "biuf"


def _stacked(arrays: Sequence[NDArray[Any]], fill: float, name: str) -> NDArray[Any]:
    dtype = np.result_type(*{array.dtype for array in arrays})
    with np.errstate(invalid="ignore"):
        fits = dtype.kind == "f" or np.array(fill).astype(dtype) == fill
    if not fits or len({array.ndim for array in arrays}) > 1:
        raise UsageError(
            f"cannot pad {name} with {fill}: it needs arrays with one number of axes, whose type, "
            f"{dtype}, holds that value. Give pad a value for each column, as in pad={{'x': 0}}."
        )
    shape = np.max([array.shape for array in arrays], axis=0)
    batch = np.full((len(arrays), *shape), fill, dtype)
    for row, array in zip(batch, arrays, strict=True):
        row[tuple(map(slice, array.shape))] = array
    return batch
