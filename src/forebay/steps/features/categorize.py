"""The step that turns text into numbers by a vocabulary."""

from collections.abc import Iterable, Sequence, Set
from dataclasses import dataclass, field, replace
from itertools import chain, repeat
from typing import Any

import numpy as np

from forebay._errors import UsageError
from forebay._memo import Memo
from forebay.formats.base import Column
from forebay.formats.columns.recoding import Numbering
from forebay.order.hashing import Indices
from forebay.samples.samples import Context, Loose, Samples, check_columns, items
from forebay.steps.step import Step


@dataclass(frozen=True, eq=False)
class Categorize(Step):
    """Writes each value's place in `vocabulary` to the column `name`.

    A null or an unseen value gets the vocabulary's length. Where `multi_hot`, a sample has several
    values and gets a vector, in which such values are left out.
    """

    name: str
    sources: tuple[str, ...]
    vocabulary: tuple[Any, ...]
    multi_hot: bool
    is_text: bool  # Whether it has one source, which holds a text for each sample.
    coded: bool = False  # Whether the table gives the places already, in the source's column.
    memo: Memo = field(default_factory=Memo)
    stored_name = "Categorize"
    bulk = True

    def __post_init__(self) -> None:
        vars(self).update(reads=self.sources, writes=[self.name])

    def __repr__(self) -> str:
        return f"categorize({self.name}={', '.join(map(repr, self.sources))})"

    @property
    def signature(self) -> object:
        return self.name, self.sources, self.vocabulary, self.multi_hot

    @property
    def categories(self) -> dict[str, Sequence[Any]]:
        return {self.name: self.vocabulary}

    def recodings(self) -> dict[str, Numbering]:
        is_quick = self.is_text and not self.coded
        return {self.sources[0]: Numbering(self.vocabulary)} if is_quick else {}

    def after_recoding(self, columns: Sequence[str]) -> list[Step]:
        return [replace(self, coded=True)]

    def columns(self, before: list[str]) -> list[str]:
        check_columns("categorize", self.sources, before)
        return list(dict.fromkeys([*before, self.name]))

    def columns_needed(self, wanted: Set[str] | None) -> Set[str] | None:
        return None if wanted is None else wanted - {self.name} | set(self.sources)

    def untouched(self, samples: Samples) -> Samples:
        return samples.without([self.name])

    def __call__(self, samples: Samples, context: Context) -> Samples:
        columns = samples.columns("categorize", self.sources)
        first = columns[self.sources[0]]
        if not self.multi_hot:
            return samples.with_columns({self.name: first if self.coded else self._places(first)})
        vectors = np.zeros((len(samples), len(self.vocabulary) + 1), np.float32)
        for source in self.sources:
            lists = list(map(as_list, items(columns[source])))
            rows = np.repeat(np.arange(len(samples)), list(map(len, lists)))
            vectors[rows, self._places(list(chain.from_iterable(lists)))] = 1
        return samples.with_columns({self.name: vectors[:, :-1]})

    def _places(self, column: Column) -> Indices:
        if type(column) is np.ndarray and column.ndim == 1:
            distinct, which = np.unique(column, return_inverse=True)
            return self._places(distinct.tolist())[which]
        places = self.memo.get("places", self._find_places)
        values = items(column)
        if isinstance(column, Loose):  # A function may have given tensors, which hash by address.
            values = [each.tolist() if hasattr(each, "tolist") else each for each in values]
        try:
            found = map(places.get, values, repeat(len(self.vocabulary)))
            return np.fromiter(found, np.int64, len(values))
        except TypeError as error:
            raise UsageError(f"{self!r} takes text and numbers, but met an {error}.") from None

    def _find_places(self) -> dict[Any, int]:
        """A test file may hold as numbers what the training file holds as text, or the reverse."""
        places = {value: at for at, value in enumerate(self.vocabulary)}
        for value, at in list(places.items()):
            if type(value) is int:
                places.setdefault(str(value), at)
            elif isinstance(value, str) and value.isascii() and value.removeprefix("-").isdigit():
                places.setdefault(int(value) if str(int(value)) == value else value, at)
        return places


def as_list(value: Any) -> list[Any]:
    """A sample's values, of which it may have none, one or several."""
    value = value.tolist() if hasattr(value, "tolist") else value
    return list(value) if isinstance(value, list | tuple | set) else [value]


def vocabulary_of(values: Iterable[Any], user: str) -> tuple[Any, ...]:
    """The distinct values but for nulls and empty texts, sorted, as JSON can hold them."""
    kept = set()
    for value in values:
        if value is None or value != value or value == "":
            continue
        if not isinstance(value, str | int | float):
            raise UsageError(f"{user} takes text and numbers, not values such as {value!r:.60}.")
        kept.add(int(value) if isinstance(value, float) and value.is_integer() else value)
    return tuple(sorted(kept, key=lambda value: (isinstance(value, str), value)))
