"""The source that wraps any object with a length and indexing."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from forebay._errors import UsageError
from forebay.blocks.source import CountedReader, Reader, Source, as_categories
from forebay.fetch.client import Session
from forebay.order.hashing import Indices, Keys, derive, hash_each
from forebay.samples.samples import Origin, Origins, Samples
from forebay.steps.libraries import Batched, batched
from forebay.steps.lookup import Lookup
from forebay.steps.step import Step


@dataclass(frozen=True, eq=False)
class SequenceSource(Source):
    """Its stored samples are only numbers, which its one step looks up in the sequence."""

    sequence: Any
    quick: Batched | None = field(init=False)

    def __post_init__(self) -> None:
        kind = type(self.sequence)
        object.__setattr__(self, "quick", batched(self.sequence))
        indexed = all(hasattr(kind, method) for method in ("__len__", "__getitem__"))
        if self.quick is None and (isinstance(self.sequence, str) or not indexed):
            raise UsageError(
                f"a {kind.__name__} is no dataset. Give an object with len() and indexing, or "
                "read files with one of the fb.read_* functions."
            )

    def __repr__(self) -> str:
        return f"sequence({type(self.sequence).__name__})"

    @property
    def steps(self) -> tuple[Step, ...]:
        return (Lookup(self.sequence, self.quick),)

    def columns(self) -> list[str] | None:
        return None if self.quick is None else self.quick.columns

    def only(self, columns: Sequence[str]) -> Source:
        narrow = copy.copy(self)
        object.__setattr__(narrow, "quick", self.quick and self.quick.only(columns))
        return narrow

    def categories(self) -> dict[str, Sequence[Any]]:
        return as_categories(getattr(self.sequence, "classes", None))

    def count(self, quick: bool = False) -> int:
        return len(self.sequence)

    def identities(self, addresses: Indices, seed: int) -> Keys:
        return hash_each(addresses, derive("sequence"))

    def fingerprint(self, shuffle_bytes: int) -> str:
        return f"a sequence of {self.count():,}"

    def reader(self, session: Session) -> Reader:
        return _NumberReader(self)


class _NumberReader(CountedReader):
    """Gives each sample's index."""

    def __init__(self, source: SequenceSource) -> None:
        super().__init__(source)
        self._origin = Origin(f"the {type(source.sequence).__name__}")

    def take(self, addresses: Indices, keys: Keys, held: Any = None) -> Samples:
        origins = Origins([self._origin], np.zeros_like(addresses), addresses)
        return Samples({"index": addresses}, keys, np.arange(len(keys)), origins)
