"""The same numbers as Arrow or as NumPy. pyarrow's own conversions would import pandas."""

from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import DTypeLike, NDArray


def as_arrow(numbers: NDArray[Any]) -> pa.Array:
    """Of an array with one dimension."""
    buffer = pa.py_buffer(np.ascontiguousarray(numbers))
    return pa.Array.from_buffers(pa.from_numpy_dtype(numbers.dtype), len(numbers), [None, buffer])


def as_numpy(numbers: pa.Array, dtype: DTypeLike) -> NDArray[Any]:
    """Of an array whose type is `dtype`. A null becomes any number."""
    if not len(numbers):
        return np.empty(0, dtype)
    skipped = numbers.offset * numbers.type.byte_width
    return np.frombuffer(numbers.buffers()[1], dtype, len(numbers), skipped)
