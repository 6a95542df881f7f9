"""The rule of `filter`. It runs the steps before it only if the user's function needs them."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from forebay._errors import SampleError
from forebay.blocks.selections.rule import Rule
from forebay.blocks.selections.values import Readers, Stages, Values
from forebay.order.hashing import Indices
from forebay.samples.samples import check_columns
from forebay.steps.functions import blame, name_of
from forebay.steps.step import Step


@dataclass(frozen=True, eq=False)
class Filter(Rule):
    """Keeps the samples for which `function` is true, as `steps` give them."""

    function: Callable[[Any], Any]
    columns: tuple[str, ...] | None
    steps: tuple[Step, ...]

    def __repr__(self) -> str:
        return f"filter({name_of(self.function)})"

    def view(self) -> Values:
        """What is tried first: the named columns, or else those that the steps leave alone."""
        return self.memo.get("view", self._find_view)

    def runs_functions(self) -> bool:
        return (self.view() if self.columns else self._with(self.steps)).runs_functions

    def keep(self, addresses: Indices, readers: Readers) -> Indices:
        if self.columns is not None:
            return self._passing(self.view(), addresses, readers)
        written = self._written()
        asked = self.memo.get("asked", set[str])  # The written columns that the function looks at.
        while written is not None:
            made = frozenset(asked)
            try:
                return self._passing(self._making(made), addresses, readers, written - made)
            except _NeedsSteps as need:
                if not need.args:
                    break
                asked.update(need.args)
        values = self._with(self.steps)
        try:
            return self._passing(values, addresses, readers)
        except SampleError as error:
            # After a map that gives tuples, a function that asks for names means stored columns.
            if values.steps and isinstance(error.__cause__, TypeError | IndexError):
                with suppress(SampleError):
                    if not isinstance(values.first(), Mapping):
                        return self._passing(self._with(()), addresses, readers)
            raise

    def _find_view(self) -> Values:
        if self.columns is not None:
            return self._with(self.steps).behind(self.columns)
        if (written := self._written()) is None:
            return self._with(self.steps)
        others = [name for name in self.whole.columns() or () if name not in written]
        return Values(self.whole.only(others) if written and others else self.whole, (), "filter")

    def _making(self, columns: frozenset[str]) -> Values:
        """With only the steps that give these columns, and the stored ones that no step writes."""
        if not columns:
            return self.view()
        written = self._written() or ()
        others = [name for name in self.whole.columns() or () if name not in written]
        wanted = [*others, *sorted(columns)]
        return self.memo.get(repr(wanted), lambda: self._with(self.steps).behind(wanted))

    def _with(self, steps: tuple[Step, ...]) -> Values:
        return self.memo.get(f"{len(steps)} steps", lambda: Values(self.whole, steps, "filter"))

    def _written(self) -> frozenset[str] | None:
        """The columns that the steps change, or None if only running them can tell."""
        if any(step.writes is None for step in self.steps):
            return None
        return frozenset(name for step in self.steps for name in step.writes or ())

    def _passing(
        self,
        values: Values,
        addresses: Indices,
        readers: Readers,
        unmade: frozenset[str] = frozenset(),
    ) -> Indices:
        def verdicts(stages: Stages) -> NDArray[np.bool_]:
            samples = self._seen(stages) if values.steps else self._stored(stages)
            function = self.function
            fails = bytearray()
            for sample in samples:
                try:
                    fails.append(not function(_Unmade(sample, unmade) if unmade else sample))
                except Exception as error:
                    after = f", which sees what {values.steps[-1]!r} gives," if values.steps else ""
                    what = f"{self!r}{after} failed on {stages.made.origins.name(len(fails))}"
                    raise blame(error, what, False) from error
            # A sample that a step finds bad is kept, so that the loader's on_error decides.
            found = np.ones(stages.length, bool)
            found[stages.made.places] = ~np.frombuffer(fails, bool)
            return found

        return addresses.compress(values.judged(verdicts, addresses, readers, skip=True))

    def _stored(self, stages: Stages) -> Iterator[Any]:
        samples = stages.made
        if self.columns is not None and len(samples):
            found = samples.columns("filter", self.columns)
            samples = replace(samples, values={name: found[name] for name in self.columns})
        return iter(samples)

    def _seen(self, stages: Stages) -> Iterator[Any]:
        """What the steps made of each sample, with the stored columns that they dropped."""
        before = stages.stored.loaded(stages.context)
        stored = dict(zip(before.places.tolist(), before, strict=True))
        for place, sample in zip(stages.made.places.tolist(), stages.made, strict=True):
            if isinstance(sample, Mapping) and isinstance(stored[place], Mapping):
                sample = {**stored[place], **sample}
            if self.columns is not None:
                check_columns("filter", self.columns, list(sample))
                sample = {name: sample[name] for name in self.columns}
            yield sample


class _NeedsSteps(BaseException):
    """The function has asked for this column, or for all. No `except Exception` stops it."""


class _Unmade(Mapping[str, Any]):
    """A stored sample, of which some columns have yet to be made by the steps."""

    def __init__(self, sample: Mapping[str, Any], unmade: frozenset[str]) -> None:
        self._sample = sample
        self._unmade = unmade

    def __getitem__(self, name: str) -> Any:
        if name in self._unmade:
            raise _NeedsSteps(name)
        return self._sample[name]

    def __iter__(self) -> Iterator[str]:
        raise _NeedsSteps

    def __len__(self) -> int:
        raise _NeedsSteps
