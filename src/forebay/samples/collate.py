"""Join samples into a batch of NumPy arrays and lists. Tensors that users made stay tensors.

In a batch, a list has one item a sample, and a tuple holds the parts of samples that had several.
"""

import sys
from collections.abc import Callable, Mapping, Sequence
from numbers import Number
from typing import Any

import numpy as np
from numpy.typing import NDArray

from forebay._errors import FormatError, UsageError
from forebay.samples.samples import Loose, Origins, Ragged, Samples, exact_array


def collate(samples: Samples) -> Any:
    if isinstance(samples.values, Loose):
        return _join(samples.values, "", samples.origins)
    return {key: _column(column, key, samples.origins) for key, column in samples.values.items()}


def is_tensor(value: object) -> bool:
    tensor = getattr(sys.modules.get("torch"), "Tensor", None)
    return tensor is not None and isinstance(value, tensor)


def _column(column: Any, key: str, origins: Origins) -> Any:
    if isinstance(column, Ragged):
        return column
    if isinstance(column, list):
        return _join(column, key, origins) if isinstance(column, Loose) else list(column)
    if isinstance(column, np.ma.MaskedArray):
        if (nulls := np.ma.getmaskarray(column)).any():
            raise _null(key, origins.name(int(np.nonzero(nulls)[0][0])))
        column = column.data
    column = np.asarray(column)
    if column.dtype.kind in "OSU":
        return column.tolist()
    dense = column.flags.c_contiguous or (column.ndim > 2 and _channels_last(column))
    if dense and column.flags.writeable and column.dtype.isnative:
        return column
    return np.array(column, column.dtype.newbyteorder("="), order="C")


def _join(values: Sequence[Any], key: str, origins: Origins) -> Any:
    """As torch's `default_collate`, but a list of plain values under a name stays one item."""
    first = next((value for value in values if value is not None), None)
    if hasattr(first, "getbands"):  # A PIL image.
        pixels = (np.atleast_3d(np.asarray(value)).transpose(2, 0, 1) for value in values)
        return _join(list(pixels), key, origins)
    if isinstance(first, str | bytes | np.str_) or first is None:
        return list(values)
    if isinstance(first, Number | np.generic) and np.asarray(first).dtype.kind != "O":
        return _numbers(values, key, origins)
    if isinstance(first, np.ndarray) or is_tensor(first):
        return _stack(values, key, origins)
    if any(value is None for value in values):
        return list(values)
    if isinstance(first, Mapping):
        _check_alike(values, lambda value: sorted(map(str, value)), "the keys", key, origins)
        return {k: _join([value[k] for value in values], str(k), origins) for k in first}
    if isinstance(first, tuple) or (isinstance(first, list) and (not key or _arrays(values))):
        _check_alike(values, len, "a length of", key, origins)
        parts = tuple(_join(part, key, origins) for part in zip(*values, strict=True))
        return type(first)(*parts) if hasattr(first, "_fields") else parts
    return list(values)


def _arrays(values: Sequence[Any]) -> bool:
    """Whether these are equally long lists of arrays, such as several views of each image."""
    same = len({len(value) for value in values}) == 1 and len(values[0])
    return bool(same and (isinstance(values[0][0], np.ndarray) or is_tensor(values[0][0])))


def _numbers(values: Sequence[Any], key: str, origins: Origins) -> Any:
    present = exact_array([value for value in values if value is not None])
    if present.dtype.kind in "OSU":
        return list(values)
    if len(present) == len(values):
        return present
    if present.dtype.kind not in "fcmM":
        raise _null(key, origins.name([value is None for value in values].index(True)))
    return np.array(values, present.dtype)


def _stack(values: Sequence[Any], key: str, origins: Origins) -> Any:
    def shape(value: Any) -> tuple[int, ...] | None:
        return None if value is None else tuple(np.shape(value))

    _check_alike(values, shape, "the shape", key, origins)
    if is_tensor(first := values[0]):
        return sys.modules["torch"].stack(list(map(sys.modules["torch"].as_tensor, values)))
    if any(np.ma.is_masked(value) for value in values):
        raise _null(key, origins.name([np.ma.is_masked(value) for value in values].index(True)))
    values = [np.asarray(value) for value in values]
    if first.ndim == 3 and not first.flags.c_contiguous and _channels_last(first):
        return np.array([value.transpose(1, 2, 0) for value in values]).transpose(0, 3, 1, 2)
    return _column(np.array(values), key, origins)


def _channels_last(array: NDArray[Any]) -> bool:
    return bool(np.moveaxis(array, -3, -1).flags.c_contiguous)


def _check_alike(
    values: Sequence[Any],
    measure: Callable[[Any], object],
    what: str,
    key: str,
    origins: Origins,
) -> None:
    expected = measure(values[0])
    for at, value in enumerate(values):
        if (found := measure(value)) != expected:
            raise UsageError(
                f"cannot make a batch of {repr(key) if key else 'these samples'}: "
                f"{origins.name(0)} has {what} {expected} and {origins.name(at)} has {found}. "
                "Make them alike, images with a transform such as fb.Resize((224, 224)), or give "
                "Loader a collate_fn."
            )


def _null(key: str, sample: str) -> FormatError:
    return FormatError(
        f"column {key!r} is null in {sample}, and a tensor of integers or booleans cannot hold "
        f"that. Give the reader a value for it, as in fill_null={{{key!r}: 0}}."
    )
