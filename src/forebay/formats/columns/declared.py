"""The types that a reader's `types=` may give, and the types inside one."""

from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa

from forebay._errors import UsageError

# Arrow's "float" is float32, and it has no type called "date" or "datetime".
_PYTHON_NAMES = {"float": "float64", "date": "date32", "datetime": "timestamp[us]"}


def parse_type(column: str, given: Any) -> pa.DataType:
    """The Arrow type for a Python, NumPy or Arrow type, or for the name of one."""
    if isinstance(given, pa.DataType):
        return given
    name = getattr(given, "__name__", str(given))
    with suppress(ValueError):
        return pa.type_for_alias(_PYTHON_NAMES.get(name, name))
    if given is not None:  # NumPy takes None for float64.
        with suppress(TypeError, pa.ArrowException):
            return pa.from_numpy_dtype(np.dtype(given))
    raise UsageError(
        f"types= gives column {column!r} the unknown type {given!r}. Use str, int, float, bool, "
        'datetime.date, or a NumPy or Arrow type or its name, such as "float32". For CSV and JSON '
        'it may also be the spelling of a date, such as "%d/%m/%Y".'
    )


def inner_types(kind: pa.DataType) -> list[pa.DataType]:
    """The types of a struct's fields, or of a list's items."""
    return [kind.field(at).type for at in range(kind.num_fields)]
