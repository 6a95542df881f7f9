"""The values by which selections and samplers choose: those that the steps before them give."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence, Sized
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from forebay._errors import SampleError, UsageError
from forebay._memo import Memo
from forebay._progress import Progress
from forebay.blocks.routes import Route, file_route
from forebay.blocks.scan import FIRST_CHUNK, MOST_CHUNK, scan
from forebay.blocks.source import Reader, Source
from forebay.fetch.client import Session
from forebay.formats.base import Column
from forebay.order.addresses import blocks_among
from forebay.order.hashing import Indices, Keys, derive, hash_each
from forebay.order.orders import Given
from forebay.order.permutation import shuffled
from forebay.samples.samples import Context, Loose, Samples, check_columns, exact_array, items
from forebay.steps.columns import Select
from forebay.steps.step import Step, expanded, pruned, run_steps, spans_needed, steps_that_make
from forebay.storage.files import total_size

TRIED_TWICE = 64  # Samples that go through the steps with two seeds, to see if a choice is random.
RUN_AT_ONCE = 32  # Samples. What a step makes of each may be large.
# How much is tried to see whether a function changes a stored column.
MOST_PROBED = 1024
MOST_PROBED_BYTES = 64 << 20


class Stages(NamedTuple):
    """A run of samples, before and after the user's steps. Skipped samples are missing."""

    length: int  # Before any was skipped.
    stored: Samples
    made: Samples
    context: Context

    def column(self, name: str, user: str) -> NDArray[Any]:
        """One number or text for each sample that was made."""
        column = self.made.columns(user, [name])[name]
        values: Any
        if isinstance(column, list) or np.ma.is_masked(column) or column.shape[1:] == (1,):
            values = list(map(_plain, items(column)))
            odd = [
                at for at, v in enumerate(values) if not isinstance(v, str | bytes | int | float)
            ]
        else:
            nans = np.isnan(column) if column.dtype.kind in "fmM" else False
            values = column
            odd = [0] if column.ndim > 1 else np.flatnonzero(nans).tolist()
        if odd:
            raise UsageError(
                f"{user} needs one number or text for each sample, but {name!r} is "
                f"{values[odd[0]]!r:.60} in {self.made.origins.name(odd[0])}. Filter such "
                "samples out, or give the reader fill_null=."
            )
        return exact_array(values) if isinstance(values, list) else np.asarray(values)


class Readers:
    """The readers through which one session looks at values, one for each view of the source."""

    def __init__(self, session: Session) -> None:
        self.session = session
        self._readers: dict[Source, Reader] = {}

    def of(self, source: Source, blocks: Indices) -> Reader:
        """The source's reader, ready to read these blocks in turn."""
        reader = self._readers.get(source) or source.reader(self.session)
        reader = self._readers.setdefault(source, reader)  # Another thread may have been first.
        reader.follow([blocks])
        return reader

    def open(self, blocks: Indices, soon: bool) -> object:
        return [reader.open(blocks, soon) for reader in list(self._readers.values())]

    def close(self) -> None:
        for reader in list(self._readers.values()):
            reader.close()


@dataclass(frozen=True)
class Values:
    """A source and the user's steps so far, as `asker`, a selection or a sampler, sees them."""

    source: Source
    steps: tuple[Step, ...]
    asker: str
    memo: Memo = field(default_factory=Memo, init=False)

    @property
    def all_steps(self) -> tuple[Step, ...]:
        return (*self.source.steps, *self.own_steps)

    @property
    def own_steps(self) -> list[Step]:
        """The user's steps, as a plan runs them."""
        return self.memo.get("steps", lambda: expanded(self.steps))

    @property
    def runs_functions(self) -> bool:
        return any(step.stage == "function" for step in self.all_steps)

    def behind(self, columns: Sequence[str]) -> "Values":
        """With only the steps that give these columns. One that they drop is read as stored."""
        steps, wanted = pruned((*steps_that_make(self.steps, columns), Select(tuple(columns))))
        needed = replace(self, steps=steps[:-1])
        if needed.steps and wanted is not None and (stored := self.source.columns()):
            used = [name for name in stored if name in wanted or name in columns]
            needed = replace(needed, source=self.source.only(used))
        if needed.steps:
            made = needed.first()
            if not isinstance(made, Mapping) or not any(name in made for name in columns):
                needed = replace(self, steps=())
        if needed.steps:
            return needed
        if (present := self.source.columns()) is not None:
            check_columns(self.asker, columns, present)
        return replace(needed, source=self.source.only(columns))

    def first(self) -> Any:
        """What the steps make of the first sample that is not bad."""
        for stages in self.stages(skip=True, at_once=1):
            for sample in stages.made:
                return sample
        return None

    def judged(
        self,
        judge: Callable[[Stages], NDArray[Any]],
        addresses: Indices,
        readers: Readers,
        skip: bool = False,
    ) -> NDArray[Any]:
        """What `judge` makes of each of these samples. It is given a run of them at a time."""
        self._check_not_random(judge, skip)
        return np.concatenate(list(map(judge, self.at(addresses, readers, skip))))

    def at(self, addresses: Indices, readers: Readers, skip: bool = False) -> Iterator[Stages]:
        """These samples, a run at a time."""
        blocks = blocks_among(addresses)
        reader = readers.of(self.source, blocks)
        _held = reader.open(blocks, True)
        reader.rows(blocks)
        # The rows of open blocks are at hand, so they need not be taken a few at first.
        at_hand = self.memo.get("at hand", lambda: self.source.outline()["in_lanes"].all())
        route = Route(Given(addresses), reader)
        first = MOST_CHUNK if at_hand else FIRST_CHUNK
        yield from self._stages(route, readers.session, skip, first=first)

    def giving(self, name: str) -> "Values":
        """With only what it takes to give one column of numbers or text."""
        needed = self._behind_one(name)
        if needed.steps and needed.runs_functions:
            with suppress(UsageError):  # The steps may make the column, or mend its nulls.
                stored = replace(self, steps=()).behind([name])
                tried = self.source.addresses(_one_of_each(stored.column(name)))
                with Session() as session, self.source.reader(session) as reader:
                    if not needed._changes(name, reader, tried, session):
                        return stored
        return needed

    def column(self, name: str, probing: bool = True) -> NDArray[Any]:
        """One column of numbers or text, whole. Without `probing`, the steps run on all of it."""
        needed = self.giving(name) if probing else self.behind([name])
        needed._check_not_random(lambda stages: stages.column(name, self.asker), False)
        parts = []
        with Progress(f"Reading the column {name!r}", "samples") as progress:
            for stages in needed.stages(False):
                parts.append(stages.column(name, self.asker))
                progress.add(stages.length)
        return np.concatenate(parts) if parts else np.empty(0)

    def lengths(self, name: str) -> NDArray[np.float64]:
        """A column's numbers, or the lengths of its lists or texts. A null counts as 0."""
        parts = [np.empty(0)]
        with Progress(f"Reading the column {name!r}", "samples") as progress:
            for stages in self.behind([name]).stages(True):
                column = stages.made.columns(self.asker, [name])[name] if len(stages.made) else []
                parts.append(np.zeros(stages.length))
                parts[-1][stages.made.places] = list(map(_length, items(column)))
                progress.add(stages.length)
        return np.nan_to_num(np.concatenate(parts))

    def whole(self, name: str) -> Column:
        """One column of any values: an array where every run gives a like one, or else a list."""
        parts = [
            s.made.columns(self.asker, [name])[name] for s in self.behind([name]).stages(False)
        ]
        arrays = [part for part in parts if isinstance(part, np.ndarray)]
        if parts and len(arrays) == len(parts) and len({each.shape[1:] for each in arrays}) == 1:
            join: Any = np.ma.concatenate if any(map(np.ma.is_masked, arrays)) else np.concatenate
            return join(arrays)  # type: ignore[no-any-return]
        values = [value for part in parts for value in items(part)]
        are_numbers = all(isinstance(value, int | float | np.number) for value in values)
        return exact_array(values) if are_numbers else values

    def relabels(self, name: str, session: Session) -> bool:
        """Whether the steps change a column that has one value a file, such as a folder's label.

        One sample is tried with each value in turn, so that no other file has to be opened.
        """
        if not self._behind_one(name).steps:
            return False
        groups, reader = self.source.groups(name, session)  # type: ignore[misc]
        first = np.zeros(1, np.int64)
        with reader, suppress(SampleError):
            groups.sizes(first)
            trials = _WithEachValue(reader, groups.members(first, first), name, groups.values)
            return self._changes(name, trials, _one_of_each(groups.values), session)
        return False

    def _behind_one(self, name: str) -> "Values":
        """`behind`, for one value a sample. A label that is made one-hot is read as stored."""
        needed = self.behind([name])
        if needed.steps and np.ndim(_plain(needed.first()[name])):
            stored = replace(self, steps=())
            if isinstance(sample := stored.first(), Mapping) and name in sample:
                return stored.behind([name])
        return needed

    def _changes(self, name: str, reader: Reader, ids: Indices, session: Session) -> bool:
        """Whether the steps change the column in any of these samples, as far as they are tried."""
        context = Context(session, skip=True)
        ids = ids[shuffled(len(ids), derive("probe"))]
        start = spent = 0
        while start < len(ids) and spent < MOST_PROBED_BYTES:
            some = ids[start : start + min(start + 1, RUN_AT_ONCE)]
            samples = reader.take(some, hash_each(some, derive("probe")))
            spans = spans_needed(self.all_steps, samples, context)
            spent += samples.nbytes() + total_size(spans)
            stored = run_steps(self.source.steps, samples, context)
            before = dict(zip(stored.places.tolist(), column_texts(stored, name), strict=True))
            made = run_steps(self.own_steps, stored, context)
            if [before[at] for at in made.places.tolist()] != column_texts(made, name):
                return True
            start += len(some)
        return False

    def stages(self, skip: bool, seed: int = 0, at_once: int = RUN_AT_ONCE) -> Iterator[Stages]:
        """All samples in file order, a run at a time. With `skip`, bad ones are left out."""
        with Session() as session:
            route = file_route(self.source, session, 0)
            with route.reader:
                yield from self._stages(route, session, skip, seed, at_once)

    def _stages(
        self,
        route: Route,
        session: Session,
        skip: bool,
        seed: int = 0,
        at_once: int = RUN_AT_ONCE,
        first: int = FIRST_CHUNK,
    ) -> Iterator[Stages]:
        context = Context(session, skip)
        keys = partial(hash_each, key=derive("choosing", seed))
        for samples in scan(route, self.all_steps, context, at_once, keys, first):
            stored = run_steps(self.source.steps, samples, context)
            made = run_steps(self.own_steps, stored, context).loaded(context)
            yield Stages(len(samples), stored, made, context)
            context.skipped.clear()

    def _check_not_random(self, judge: Callable[[Stages], Any], skip: bool) -> None:
        if self.runs_functions or any(step.random for step in self.all_steps):
            self.memo.get("not random", lambda: self._try_two_seeds(judge, skip))

    def _try_two_seeds(self, judge: Callable[[Stages], Any], skip: bool) -> None:
        tried = 0
        for first, second in zip(self.stages(skip), self.stages(skip, seed=1), strict=True):
            if not np.array_equal(judge(first), judge(second)):
                raise UsageError(
                    f"{self.asker} depends on what a random step gives, such as a map or a decode "
                    f"that draws, so it would choose otherwise in every epoch. Put {self.asker} "
                    "before that step, or choose by a column that the step leaves alone."
                )
            tried += first.length
            if tried >= TRIED_TWICE:
                return


@dataclass(frozen=True, eq=False)
class _WithEachValue(Reader):
    """Gives one sample for any id, with the value of that number in one column."""

    reader: Reader
    sample: Indices
    column: str
    values: NDArray[Any]

    def take(self, ids: Indices, keys: Keys, held: Any = None) -> Samples:
        samples = self.reader.take(np.repeat(self.sample, len(ids)), keys)
        column = self.values[ids].tolist() if self.values.dtype == object else self.values[ids]
        return samples.holding(samples.columns("a sampler") | {self.column: column})


def text_of(value: Any) -> str:
    """The same for a value whatever its type: 7, 7.0 and "7" are one patient."""
    value = _plain(value)
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


def _length(value: Any) -> float:
    return len(value) if isinstance(value, Sized) and getattr(value, "ndim", True) else value or 0


def _plain(value: Any) -> Any:
    return value.item() if hasattr(value, "item") and math.prod(value.shape) == 1 else value


def column_texts(samples: Samples, name: str) -> list[str | None]:
    """Each sample's value in that column as text, or None where it has no single one."""
    if isinstance(samples.values, Loose):
        found = [each.get(name) if isinstance(each, Mapping) else None for each in samples.values]
    else:
        found = items(samples.values.get(name, [None] * len(samples)))
    return [None if v is None or np.ndim(_plain(v)) else text_of(v) for v in found]


def _one_of_each(values: NDArray[Any]) -> Indices:
    """All samples if they are few, or else one for each value, of as many values as are probed."""
    if len(values) <= MOST_PROBED:
        return np.arange(len(values))
    firsts = np.unique(values, return_index=True)[1]
    return firsts[:: -(-len(firsts) // MOST_PROBED)]
