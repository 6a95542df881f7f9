"""The source that wraps any object with a length and indexing."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from forebay._errors import UsageError
from forebay.dataset.functions import Caller
from forebay.dataset.samples import Context, Loose, Origin, Origins, Samples
from forebay.dataset.source import Reader, Source
from forebay.dataset.step import Step
from forebay.fetch.client import Session
from forebay.order.hashing import Indices, Keys, derive, hash_each


@dataclass(frozen=True, eq=False)
class SequenceSource(Source):
    sequence: Any

    def __post_init__(self) -> None:
        kind = type(self.sequence)
        if isinstance(self.sequence, str) or not all(
            hasattr(kind, method) for method in ("__len__", "__getitem__")
        ):
            raise UsageError(
                f"a {kind.__name__} is no dataset. Give an object with len() and indexing, or "
                "read files with one of the fb.read_* functions."
            )

    def __repr__(self) -> str:
        return f"sequence({type(self.sequence).__name__})"

    @property
    def steps(self) -> tuple[Step, ...]:
        return (Lookup(self.sequence),)

    def columns(self) -> None:
        return None

    def classes(self) -> list[str] | None:
        return getattr(self.sequence, "classes", None)

    def count(self, quick: bool = False) -> int:
        return len(self.sequence)

    def identities(self, indices: Indices) -> Keys:
        return hash_each(indices, derive("sequence"))

    def fingerprint(self) -> str:
        return f"a sequence of {self.count():,}"

    def reader(self, session: Session) -> Reader:
        return _Numbers(Origin(f"the {type(self.sequence).__name__}"))


@dataclass(frozen=True)
class _Numbers(Reader):
    origin: Origin

    def take(self, ids: Indices, keys: Keys, held: Any = None) -> Samples:
        origins = Origins([self.origin], np.zeros_like(ids), ids)
        return Samples({"index": ids}, keys, np.arange(len(ids)), origins)


@dataclass(frozen=True, eq=False)
class Lookup(Step):
    sequence: Any
    stage = "function"

    def __repr__(self) -> str:
        return "lookup()"

    def __call__(self, samples: Samples, context: Context) -> Samples:
        indices = np.asarray(samples.columns("lookup")["index"]).tolist()
        caller, keys = Caller(self.sequence.__getitem__, 0), samples.keys.tolist()
        name = samples.origins.name
        with caller.session():
            samples, found = samples.each(context, lambda at: caller(indices[at], keys[at], name(at)))
        return samples.holding(Loose(found))

    def columns(self, before: list[str]) -> None:
        return None
