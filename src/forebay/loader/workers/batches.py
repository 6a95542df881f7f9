"""Give a collated batch its final form."""

import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from forebay.samples.collate import is_tensor
from forebay.samples.samples import Ragged


def each_value(batch: Any, change: Callable[[Any], Any], parts: type = tuple) -> Any:
    """Apply `change` to each array or list in a batch. A plain tuple is rebuilt as `parts`."""
    if isinstance(batch, dict):
        return {name: each_value(value, change, parts) for name, value in batch.items()}
    if isinstance(batch, tuple):
        values = [each_value(value, change, parts) for value in batch]
        return type(batch)(*values) if hasattr(batch, "_fields") else parts(values)
    return change(batch)


def grouped(batch: Any, k: int) -> Any:
    """Reshape each value of a batch to `(labels, k, ...)`."""

    def split(values: Any) -> Any:
        if isinstance(values, list):
            kind = type(values)
            return kind(kind(values[at : at + k]) for at in range(0, len(values), k))
        return values.reshape(len(values) // k, k, *values.shape[1:])

    return each_value(batch, split)


def without_tensors(batch: Any) -> Any:
    return each_value(batch, lambda value: value.numpy(force=True) if is_tensor(value) else value)


def as_output(batch: Any, output: str) -> Any:
    """Make arrays tensors if `output` says so, and tuples lists as `default_collate` does."""
    convert = _tensor if output == "torch" else lambda value: value

    def change(value: Any) -> Any:
        return _each_array(value, convert) if isinstance(value, Ragged) else convert(value)

    return each_value(batch, change, list)


def _each_array(values: list[Any], convert: Callable[[Any], Any]) -> list[Any]:
    """Under `PerLabel`, each item is a label's list of arrays."""
    return [_each_array(v, convert) if isinstance(v, Ragged) else convert(v) for v in values]


def _tensor(value: Any) -> Any:
    if isinstance(value, np.ndarray) and value.dtype.char in "?bBhHiIlLqQefdFD":
        return sys.modules["torch"].from_numpy(value)
    return value
