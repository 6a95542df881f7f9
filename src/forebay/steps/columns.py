"""Steps that only rearrange columns."""

from collections.abc import Iterator, Mapping, Sequence, Set
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided
from numpy.typing import NDArray

from forebay._errors import UsageError
from forebay.formats.base import Column, Columns
from forebay.samples.samples import Context, Samples, check_columns
from forebay.steps.step import Step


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


@dataclass(frozen=True, eq=False)
class Stack(Step):
    """Replaces each list of numeric columns with one float32 matrix."""

    matrices: Mapping[str, tuple[str, ...]]
    stored_name = "Stack"
    bulk = True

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
            blocks = list(_side_by_side([_numbers(part, columns[part]) for part in parts]))
            result[name] = np.concatenate(blocks, axis=1, dtype=np.float32, casting="unsafe")
        return samples.holding(result)

    def columns(self, before: list[str]) -> list[str]:
        check_columns("stack", self.reads, before)
        used = set(self.reads)
        rest = [name for name in before if name not in used]
        if taken := [name for name in rest if name in self.matrices]:
            raise UsageError(f"stack would replace the column {taken[0]!r}. Choose another name.")
        return [*self.matrices, *rest]


def _numbers(name: str, column: Column) -> NDArray[Any]:
    if isinstance(column, list):
        try:
            array = np.array([np.nan if value is None else value for value in column])
        except ValueError:
            raise UsageError(f"cannot stack {name!r}: its values differ in length.") from None
    elif isinstance(column, np.ma.MaskedArray):
        array = np.ma.filled(column.astype(np.float32), np.nan)
    else:
        array = column
    if array.dtype.kind not in "biuf":
        raise UsageError(
            f"cannot stack {name!r}: it holds values such as {column[0]!r:.60}, not numbers. "
            "Leave it out, or convert it with map_batches."
        )
    return array


def _side_by_side(columns: Sequence[NDArray[Any]]) -> Iterator[NDArray[Any]]:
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
