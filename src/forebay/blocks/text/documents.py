"""The rule that leaves out the samples with nothing to tokenise, and the count of those."""

from collections.abc import Sized
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from forebay.blocks.selections.rule import Rule
from forebay.blocks.selections.values import Readers, Values
from forebay.blocks.text.pages import check_fixed, made
from forebay.fetch.client import Session
from forebay.order.addresses import ROW_BITS, by_value
from forebay.order.hashing import Indices
from forebay.samples.samples import Origins, items, joined_origins
from forebay.steps.step import Step

JUDGED_AT_ONCE = 4096


class Texts(NamedTuple):
    """Some samples' values in the columns that are tokenised."""

    documents: list[tuple[Any, ...]]
    origins: Origins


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

    def check_fixed(self, session: Session) -> None:
        check_fixed(self.view(), self.columns, session)

    def keep(self, addresses: Indices, readers: Readers) -> Indices:
        has_text: list[bool] = []
        for start in range(0, len(addresses), JUDGED_AT_ONCE):
            some = addresses[start : start + JUDGED_AT_ONCE]
            texts = self.texts(some, readers)
            has_text += [all(map(_is_filled, document)) for document in texts.documents]
        empty = addresses.compress(np.logical_not(has_text))
        counts = {block: len(places) for block, places in by_value(empty >> ROW_BITS)}
        self.left_out_by_block.update(counts)
        return addresses.compress(has_text)

    def texts(self, addresses: Indices, readers: Readers) -> Texts:
        runs = [stages.made for stages in made(self.view(), addresses, readers)]
        documents: list[tuple[Any, ...]] = []
        for samples in runs:
            columns = samples.columns("tokenize", self.columns)
            documents += zip(*(items(columns[name]) for name in self.columns), strict=True)
        return Texts(documents, joined_origins([samples.origins for samples in runs]))


def _is_filled(value: Any) -> bool:
    return len(value) > 0 if isinstance(value, Sized) else value is not None and value == value
