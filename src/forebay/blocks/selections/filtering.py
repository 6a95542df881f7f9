"""The rule of `filter`. It runs the steps before it only if the user's function needs them."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from forebay._errors import SampleError
from forebay.blocks.selections.values import Stages, Values
from forebay.blocks.source import Source
from forebay.order.hashing import Indices
from forebay.samples.samples import check_columns
from forebay.steps.functions import blame, name_of
from forebay.steps.step import Step


@dataclass(frozen=True, eq=False)
class Passing:
    """Keeps the samples for which `function` is true, as `steps` give them."""

    function: Callable[[Any], Any]
    columns: tuple[str, ...] | None
    steps: tuple[Step, ...]

    def __repr__(self) -> str:
        return f"filter({name_of(self.function)})"

    def __call__(self, source: Source) -> Indices:
        values = Values(source, self.steps, "filter")
        if self.columns is not None:
            return self._passing(values.behind(self.columns))
        if all(step.writes is not None for step in self.steps):
            written = frozenset(name for step in self.steps for name in step.writes or ())
            others = [name for name in source.columns() or () if name not in written]
            stored = Values(source.only(others) if written and others else source, (), "filter")
            with suppress(_NeedsSteps):
                return self._passing(stored, written)
        try:
            return self._passing(values)
        except SampleError as error:
            # After a map that gives tuples, a function that asks for names means stored columns.
            if values.steps and isinstance(error.__cause__, TypeError | IndexError):
                with suppress(SampleError):
                    if not isinstance(values.first(), Mapping):
                        return self._passing(replace(values, steps=()))
            raise

    def _passing(self, values: Values, unmade: frozenset[str] = frozenset()) -> Indices:
        def verdicts(stages: Stages) -> NDArray[np.bool_]:
            # A sample that a step finds bad is kept, so that the loader's on_error decides.
            found = np.ones(stages.length, bool)
            samples = self._seen(stages) if values.steps else self._stored(stages)
            each = zip(stages.made.places.tolist(), samples, strict=True)
            for at, (place, sample) in enumerate(each):
                try:
                    found[place] = bool(
                        self.function(_Unmade(sample, unmade) if unmade else sample)
                    )
                except Exception as error:
                    after = f", which sees what {values.steps[-1]!r} gives," if values.steps else ""
                    what = f"{self!r}{after} failed on {stages.made.origins.name(at)}"
                    raise blame(error, what, False) from error
            return found

        return np.flatnonzero(values.judged(verdicts, "Filtering", skip=True))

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
    """The function has asked for a column that a step makes. No `except Exception` stops it."""


class _Unmade(Mapping[str, Any]):
    """A stored sample, of which some columns have yet to be made by the steps."""

    def __init__(self, sample: Mapping[str, Any], unmade: frozenset[str]) -> None:
        self._sample = sample
        self._unmade = unmade

    def __getitem__(self, name: str) -> Any:
        if name in self._unmade:
            raise _NeedsSteps
        return self._sample[name]

    def __iter__(self) -> Iterator[str]:
        raise _NeedsSteps

    def __len__(self) -> int:
        raise _NeedsSteps
