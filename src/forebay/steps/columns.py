"""Steps that only rearrange columns."""

from collections.abc import Iterator, Mapping, Sequence, Set
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided
from numpy.typing import NDArray

from forebay._errors import UsageError
from forebay.formats.base import Column, Columns
from forebay.samples.samples import Context, Samples, check_columns
from forebay.steps.step import Step
from forebay.storage.files import Span


@dataclass(frozen=True)
class Select(Step):
    """Keeps only these columns."""

    names: tuple[str, ...]
    stored_name = "Select"
    bulk = True
    reads = ()  # It passes columns on without looking at them.
    writes = ()

    def __repr__(self) -> str:
        return f"select({', '.join(map(repr, self.names))})"

    def narrowed_to(self, wanted: Set[str]) -> Step:
        return Select(tuple(name for name in self.names if name in wanted))

    def columns_needed(self, wanted: Set[str] | None) -> Set[str]:
        return set(self.names)

    def untouched(self, samples: Samples) -> Samples:
        return samples.without(set(samples.columns("select")) - set(self.names))

    def __call__(self, samples: Samples, context: Context) -> Samples:
        columns = samples.columns("select", self.names)
        return samples.holding({name: columns[name] for name in self.names})

    def columns(self, before: list[str]) -> list[str]:
        check_columns("select", self.names, before)
        return list(self.names)


@dataclass(frozen=True)
class Copies(Step):
    """Replaces a column with several that hold the same values. Files in it stay unread."""

    column: str
    names: tuple[str, ...]
    stored_name = "Copies"
    bulk = True
    stands_for = 0

    def __post_init__(self) -> None:
        vars(self).update(reads=[self.column], writes=self.names)

    def __repr__(self) -> str:
        return f"views({self.column!r})"

    def narrowed_to(self, wanted: Set[str]) -> Step | None:
        names = tuple(name for name in self.names if name in wanted)
        return Copies(self.column, names) if names else None

    def columns(self, before: list[str]) -> list[str]:
        check_columns("views", [self.column], before)
        rest = [name for name in before if name != self.column]
        if taken := [name for name in rest if name in self.names]:
            raise UsageError(f"views would replace the column {taken[0]!r}. Choose another name.")
        return [*self.names, *rest]

    def spans_to_fetch(self, samples: Samples, context: Context) -> list[Span]:
        return []

    def untouched(self, samples: Samples) -> Samples:
        columns = samples.columns("views")
        if self.column not in columns:
            return samples
        sources = dict.fromkeys(self.names, self.column)
        return samples.holding({n: columns[sources.get(n, n)] for n in self.columns(list(columns))})

    def __call__(self, samples: Samples, context: Context) -> Samples:
        samples.columns("views", [self.column])
        return self.untouched(samples)


@dataclass(frozen=True)
class AddNotes(Step):
    """Makes columns of the notes that the source has brought, which earlier steps must not see."""

    names: tuple[str, ...]
    made_by: str  # A digest of all that decides their values, for `cache()`.
    stored_name = "AddNotes"
    bulk = True
    reads = ()

    def __post_init__(self) -> None:
        vars(self).update(writes=self.names)

    def __repr__(self) -> str:
        return f"add({', '.join(map(repr, self.names))})"

    def note(self, column: str) -> str:
        return f"{column} {self.made_by}"

    def __call__(self, samples: Samples, context: Context) -> Samples:
        samples.columns("tokenize")
        notes = dict(samples.notes)
        added = samples.with_columns({name: notes.pop(self.note(name)) for name in self.names})
        return replace(added, notes=notes)


class Stack(Step):
    """Replaces each list of numeric columns with one matrix."""

    stored_name = "Stack"
    bulk = True
    dtype = "float32"

    def __init__(self, matrices: Mapping[str, tuple[str, ...]], dtype: Any) -> None:
        self.matrices = matrices
        # The names of cache entries go by a step's own attributes, so the default is not one.
        if (name := _dtype_name(dtype)) != self.dtype:
            self.dtype = name

    @property
    def signature(self) -> object:
        matrices = [(name, list(map(repr, parts))) for name, parts in self.matrices.items()]
        return [matrices] if self.dtype == Stack.dtype else [matrices, self.dtype]

    def __repr__(self) -> str:
        shown = (f"{name}=[{len(parts)} columns]" for name, parts in self.matrices.items())
        return f"stack({', '.join(shown)})"

    @property
    def reads(self) -> list[str]:  # type: ignore[override]
        return [name for parts in self.matrices.values() for name in parts]

    @property
    def writes(self) -> list[str]:  # type: ignore[override]
        return list(self.matrices)

    def __call__(self, samples: Samples, context: Context) -> Samples:
        columns = samples.columns("stack")
        result: Columns = {name: columns.get(name, []) for name in self.columns(list(columns))}
        for name, parts in self.matrices.items():
            arrays = [self._checked(part, columns[part], samples) for part in parts]
            blocks = list(side_by_side(arrays))
            result[name] = np.concatenate(blocks, axis=1, dtype=self.dtype, casting="unsafe")
        return samples.holding(result)

    def _checked(self, name: str, column: Column, samples: Samples) -> NDArray[Any]:
        array = as_numbers(name, column, "stack")
        if self.dtype.startswith("float") or np.can_cast(array.dtype, self.dtype):
            return array
        with np.errstate(invalid="ignore"):
            changed = np.argwhere(array.astype(self.dtype) != array)
        if len(changed):
            raise UsageError(
                f"cannot stack {name!r} as {self.dtype}: it is {array[tuple(changed[0])]} in "
                f"{samples.origins.name(changed[0][0])}. Choose another dtype, or give the reader "
                "fill_null= if that is a null."
            )
        return array

    def columns(self, before: list[str]) -> list[str]:
        check_columns("stack", self.reads, before)
        used = set(self.reads)
        rest = [name for name in before if name not in used]
        if taken := [name for name in rest if name in self.matrices]:
            raise UsageError(f"stack would replace the column {taken[0]!r}. Choose another name.")
        return [*self.matrices, *rest]


def _dtype_name(dtype: Any) -> str:
    """From one of NumPy's or torch's types, or its name."""
    with suppress(TypeError, ValueError):
        known = np.dtype(str(dtype)[6:] if str(dtype).startswith("torch.") else dtype)
        if known.kind in "biuf":
            return known.name
    raise UsageError(f'dtype is {dtype!r}. Give a type of numbers, such as "float32" or "int64".')


def as_numbers(name: str, column: Column, user: str) -> NDArray[Any]:
    """The column as an array, with NaN for a null."""
    if isinstance(column, list):
        try:
            array = np.array([np.nan if value is None else value for value in column])
        except ValueError:
            raise UsageError(f"cannot {user} {name!r}: its values differ in length.") from None
    elif isinstance(column, np.ma.MaskedArray):
        array = np.ma.filled(column.astype(float), np.nan) if column.mask.any() else column.data
    else:
        array = column
    if array.dtype.kind not in "biuf":
        raise UsageError(
            f"cannot {user} {name!r}: it holds values such as {column[0]!r:.60}, not numbers. "
            "Leave it out, or convert it with categorize or map_batches."
        )
    return array


def side_by_side(columns: Sequence[NDArray[Any]]) -> Iterator[NDArray[Any]]:
    """The columns as matrices, those that are neighbours in memory as one."""
    at = 0
    while at < len(columns):
        first = columns[at]
        width = 1
        if first.ndim > 1:
            yield first.reshape(len(first), -1)
        else:
            address = first.ctypes.data
            for other in columns[at + 1 :]:
                alike = (other.dtype, other.strides) == (first.dtype, first.strides)
                if not alike or other.ctypes.data != address + width * first.itemsize:
                    break
                width += 1
            yield as_strided(first, (len(first), width), (first.strides[0], first.itemsize))
        at += width
