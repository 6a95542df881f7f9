"""Some samples on their way from a source to a batch."""

import sys
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import repeat
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from forebay._errors import SampleError, UsageError
from forebay.cache.packs import NEIGHBOURS
from forebay.fetch.client import Session
from forebay.formats.base import Column, Columns, Stored
from forebay.order.hashing import NO_INDICES, Indices, Keys
from forebay.storage.files import Span

WEIGHED = 16  # How many of a list's items stand for all when its size is estimated.


class Loose(list[Any]):
    """Values made one sample at a time. Unlike a plain list, they are stacked when collated."""


class Ragged(list[Any]):
    """An array for each sample, such as its boxes. A batch has them as a list of tensors."""


class Origin(NamedTuple):
    """A file or a block."""

    text: str  # For messages.
    entry: str = ""  # Begins the names of the cache entries made from it.
    neighbours: str = ""  # For a file that is one sample: see `Origins.neighbours`.


class Origins(NamedTuple):
    """Where each sample comes from, with no object for each row of a table."""

    all: Sequence[Origin]
    which: Indices
    rows: Indices | None = None

    def name(self, at: int) -> str:
        text = self.all[self.which[at]].text
        return text if self.rows is None or self.rows[at] < 0 else f"row {self.rows[at]} of {text}"

    def neighbours(self, at: int) -> str:
        """Names the samples whose small cache entries share a pack. It begins with a file's id."""
        origin: Origin = self.all[self.which[at]]
        if self.rows is None or self.rows[at] < 0:
            return origin.neighbours
        return origin.entry and f"{origin.entry} {self.rows[at] // NEIGHBOURS}"

    def take(self, index: Indices | slice) -> "Origins":
        used, which = np.unique(self.which[index], return_inverse=True)
        rows = None if self.rows is None else self.rows[index]
        return Origins([self.all[number] for number in used.tolist()], which, rows)


def joined_origins(runs: Sequence[Origins]) -> Origins:
    """Those of several runs of samples, end to end."""
    origins: list[Origin] = []
    which = [NO_INDICES]
    rows = [NO_INDICES]
    for run in runs:
        which.append(run.which + len(origins))
        rows.append(np.full_like(run.which, -1) if run.rows is None else run.rows)
        origins += run.all
    return Origins(origins, np.concatenate(which), np.concatenate(rows))


def placed_origins(parts: Sequence[Origins], places: Sequence[Indices]) -> Origins:
    """Those of a run whose samples come from several parts, each part's at its `places`."""
    origins: list[Origin] = []
    which = np.empty(sum(map(len, places)), np.int64)
    rows = np.full_like(which, -1)
    for part, at in zip(parts, places, strict=True):
        which[at] = part.which + len(origins)
        if part.rows is not None:
            rows[at] = part.rows
        origins += part.all
    return Origins(origins, which, rows)


def exact_array(values: Sequence[Any]) -> NDArray[Any]:
    """NumPy would round whole numbers on both sides of 2**63, such as hashes, to floats."""
    array = np.array(values)
    if array.dtype.kind == "f" and values and all(isinstance(v, Integral) for v in values):
        return np.array(list(map(int, values)), np.uint64 if min(values) >= 0 else object)
    return array


class Context:
    """What steps may use, in whichever process they run."""

    def __init__(self, session: Session, skip: bool = False) -> None:
        self.session = session
        self.skip = skip  # Whether a bad sample is left out, instead of raised.
        self.skipped: list[tuple[str, str]] = []  # Their names, and what is wrong.

    def working_on(self, name: str) -> None:
        """Note the sample, for the message if this process hangs or crashes."""

    def allocate(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any]:
        """Memory for a column of the batch. A worker gives some that it need not copy later."""
        return np.empty(shape, dtype)


@dataclass(frozen=True)
class Samples:
    """Some samples' values, by column, and where they come from."""

    values: Columns | Loose  # `Loose` where the samples are not dicts with the same keys.
    keys: Keys  # The seed of each sample's random steps.
    places: Indices  # Each one's number among those that were asked for. Skipping leaves gaps.
    origins: Origins
    # What a step tells later ones about each sample. Users' functions and batches see none of it.
    notes: Mapping[str, list[Any]] = field(default_factory=dict, kw_only=True)

    def __len__(self) -> int:
        return len(self.keys)

    def __iter__(self) -> Iterator[Any]:
        if isinstance(self.values, Loose):
            return iter(self.values)
        names = list(self.values)
        columns = map(items, self.values.values())
        if len(names) == 1:  # A filter on one column spends most of its time here.
            return ({names[0]: value} for value in next(columns))
        return map(dict, map(zip, repeat(names), zip(*columns, strict=True)))

    def columns(self, step: str, names: Sequence[str] = ()) -> Columns:
        """The values by column, for a step that needs them so, and needs these."""
        values = self.values
        if isinstance(values, Loose):
            if not all(isinstance(sample, Mapping) for sample in values):
                raise UsageError(
                    f"{step} needs samples that are dicts, not {type(values[0]).__name__}. "
                    "Put a map that names the values before it."
                )
            shared = [name for name in values[0] if all(name in sample for sample in values)]
            values = {name: Loose(sample[name] for sample in values) for name in shared}
        check_columns(step, names, list(values))
        return values

    def holding(self, values: Columns | Loose) -> "Samples":
        return replace(self, values=values)

    def noting(self, notes: Mapping[str, Any]) -> "Samples":
        return replace(self, notes={**self.notes, **notes})

    def notes_at(self, index: Indices | slice) -> dict[str, Any]:
        return {name: take(note, index) for name, note in self.notes.items()}

    def with_columns(self, columns: Columns) -> "Samples":
        """With these columns added or replaced. Samples that are `Loose` stay so."""
        if not isinstance(self.values, Loose):
            return self.holding(self.values | columns)
        rows = zip(self.values, self.holding(columns), strict=True)
        return self.holding(Loose({**sample, **changes} for sample, changes in rows))

    def take(self, index: Indices | slice) -> "Samples":
        values = self.values
        if isinstance(values, Loose):
            values = Loose(take(values, index))
        else:
            values = {name: take(column, index) for name, column in values.items()}
        origins = self.origins.take(index)
        notes = self.notes_at(index)
        return Samples(values, self.keys[index], self.places[index], origins, notes=notes)

    def nbytes(self) -> int:
        """About how much memory the values take."""
        total = 0
        for column in [self.values] if isinstance(self.values, Loose) else self.values.values():
            if isinstance(column, list):
                some = column[:: len(column) // WEIGHED + 1]
                total += sum(map(_weight, some)) * len(column) // max(len(some), 1)
            else:
                total += column.nbytes
        return total

    def without(self, names: Collection[str]) -> "Samples":
        columns = self.columns("a step")
        dropped = set(names)
        return self.holding({name: each for name, each in columns.items() if name not in dropped})

    def spans(self, names: Collection[str] | None = None) -> list[Span]:
        """The bytes that are yet to be read, sample by sample, in these columns or in all."""
        columns = {} if isinstance(self.values, Loose) else self.values
        stored = [
            column
            for name, column in columns.items()
            if isinstance(column, Stored) and (names is None or name in names)
        ]
        return [span for row in zip(*stored, strict=True) for span in row if isinstance(span, Span)]

    def loaded(self, context: Context) -> "Samples":
        """With the bytes of every `Stored` column."""
        if isinstance(self.values, Loose):
            return self
        values = dict(self.values)
        for name, column in values.items():
            if isinstance(column, Stored):
                found = iter(
                    context.session.read_samples([v for v in column if isinstance(v, Span)])
                )
                values[name] = [
                    _noted(v, next(found)) if isinstance(v, Span) else v for v in column
                ]
        return self.holding(values)

    def each(self, context: Context, work: Callable[[int], Any]) -> tuple["Samples", list[Any]]:
        """Call `work` with each sample's number: the samples that did not fail, and its results.

        It raises `SampleError` for a bad sample, with the sample's name in the message.
        """
        results = []
        good = []
        for at in range(len(self)):
            context.working_on(name := self.origins.name(at))
            try:
                results.append(work(at))
                good.append(at)
            except SampleError as error:
                if not context.skip or not getattr(error, "skippable", True):
                    raise
                context.skipped.append((name, str(error).partition("\n")[0]))
        return self if len(good) == len(self) else self.take(np.array(good, np.int64)), results


def items(column: Column) -> list[Any]:
    """A column's value for each sample: Python's numbers, None for a null, NumPy's for the rest."""
    if isinstance(column, list):
        return column
    if column.ndim == 1 and column.dtype.kind not in "mM":
        return column.tolist()  # type: ignore[no-any-return]
    return list(column)


def take(column: Column, index: Indices | slice) -> Column:
    if not isinstance(column, list):
        if isinstance(index, slice) or column.ndim < 3:
            return column[index]
        taken = np.empty_like(column, shape=(len(index), *column.shape[1:]))  # Keeps channels last.
        taken[...] = column[index]
        return taken
    picked = column[index] if isinstance(index, slice) else [column[at] for at in index.tolist()]
    return type(column)(picked)


def _noted(span: Span, data: bytes) -> Any:
    return data if span.note is None else (span.note, data)


def _weight(value: Any) -> int:
    if isinstance(value, dict | list):
        inner = list(value.values() if isinstance(value, dict) else value)
        return sum(map(_weight, inner[:WEIGHED])) * max(1, len(inner) // WEIGHED)
    return max(sys.getsizeof(value), getattr(value, "nbytes", 0))


def check_columns(user: str, wanted: Sequence[str], present: Sequence[str]) -> None:
    if missing := [name for name in wanted if name not in present]:
        shown = ", ".join(map(repr, present[:50])) + ", ..." * (len(present) > 50)
        raise UsageError(f"{user} names no column: {missing[0]!r}. The columns are {shown}.")
