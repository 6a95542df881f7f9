"""The step that indexes a user's sequence."""

from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from forebay.samples.samples import Context, Loose, Samples
from forebay.steps.functions import Caller
from forebay.steps.libraries import Batched
from forebay.steps.step import Step
from forebay.usercode.copies import own_copy


class _Item:
    """Indexes a sequence. Unlike the sequence's bound `__getitem__`, it can always be pickled."""

    __name__ = "__getitem__"
    stored_name = "_Item"

    def __init__(self, sequence: Any) -> None:
        self._sequence = sequence

    def __call__(self, index: int) -> Any:
        return self._sequence[index]


@dataclass(frozen=True, eq=False)
class Lookup(Step):
    """Gets each sample from the sequence, many at once where its library allows."""

    sequence: Any
    quick: Batched | None
    caller: Caller = field(init=False)
    stage = "function"
    stored_name = "Lookup"

    def __post_init__(self) -> None:
        indexed = self.sequence if self.quick is None else self.quick
        object.__setattr__(self, "caller", Caller(_Item(indexed), 0, "lookup"))

    def __repr__(self) -> str:
        return "lookup()"

    def __call__(self, samples: Samples, context: Context) -> Samples:
        indices = np.asarray(samples.columns("lookup")["index"]).tolist()
        if self.quick is not None:
            with suppress(Exception):  # One by one, the error names the sample at fault.
                return samples.holding(self.quick.read(indices))
        keys = samples.keys.tolist()

        def copied(item: Any) -> Any:
            return own_copy(item, keep=[self.sequence])  # An item may refer to its sequence.

        def look_up(at: int) -> Any:
            return self.caller(indices[at], keys[at], samples.origins.name(at), copied)

        with self.caller.session():
            samples, found = samples.each(context, look_up)
        return samples.holding(Loose(found))

    def columns(self, before: list[str]) -> None:
        return None
