"""The rule that leaves out the samples with nothing to tokenise, and the count of those."""

from collections.abc import Sized
from dataclasses import dataclass
from typing import Any

import numpy as np

from forebay.blocks.selections.rule import Rule
from forebay.blocks.selections.values import Readers, Stages, Values
from forebay.blocks.text.pages import made
from forebay.order.addresses import ROW_BITS, by_value
from forebay.order.hashing import Indices
from forebay.samples.samples import items
from forebay.steps.step import Step

JUDGED_AT_ONCE = 4096


@dataclass(frozen=True, eq=False)
class HasText(Rule):
    """Keeps the samples in which none of these columns is null or empty."""

    columns: tuple[str, ...]
    steps: tuple[Step, ...]

    def __repr__(self) -> str:
        return f"nonempty({', '.join(map(repr, self.columns))})"

    def view(self) -> Values:
        values = Values(self.whole, self.steps, "tokenize")
        return self.memo.get("view", lambda: values.behind(self.columns))

    def runs_functions(self) -> bool:
        return False  # They run unseeded, and so may run in a thread as lanes reach each block.

    def keep(self, addresses: Indices, readers: Readers) -> Indices:
        has_text = [
            all(map(_is_filled, document))
            for start in range(0, len(addresses), JUDGED_AT_ONCE)
            for stages in made(self.view(), addresses[start : start + JUDGED_AT_ONCE], readers)
            for document in self.documents(stages)
        ]
        empty = addresses.compress(np.logical_not(has_text))
        counts = {block: len(places) for block, places in by_value(empty >> ROW_BITS)}
        self.dropped_by_block.update(counts)
        return addresses.compress(has_text)

    def documents(self, stages: Stages) -> list[tuple[Any, ...]]:
        columns = stages.made.columns("tokenize", self.columns)
        return list(zip(*(items(columns[name]) for name in self.columns), strict=True))

    @property
    def dropped_by_block(self) -> dict[int, int]:
        """As far as this process has judged them."""
        return self.memo.get("left out", dict)


def _is_filled(value: Any) -> bool:
    return len(value) > 0 if isinstance(value, Sized) else value is not None and value == value
