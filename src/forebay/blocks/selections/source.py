"""Sources that keep some of another's samples."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import xxhash

from forebay._errors import UsageError
from forebay._memo import Memo
from forebay.blocks.selections.values import Values, column_texts, text_of
from forebay.blocks.source import Reader, Source
from forebay.fetch.client import Session
from forebay.order.hashing import Indices, Keys, derive, hash_each
from forebay.order.orders import IndexedOrder
from forebay.samples.samples import Context, Samples
from forebay.steps.step import Step
from forebay.storage.files import encode

CHUNK = 1 << 20


class Subset(Source):
    """`rule` picks indices of `whole`, when they are first needed."""

    def __init__(self, whole: Source, rule: Callable[[Source], Indices]) -> None:
        self._whole = self._read = whole
        self._rule = rule
        self._memo = Memo()
        self.weighted = whole.weighted

    def __repr__(self) -> str:
        return f"{self._whole!r}.{self._rule!r}"

    @property
    def indices(self) -> Indices:
        def choose() -> Indices:
            if not len(indices := self._rule(self._whole)):
                raise UsageError(f"{self!r} leaves no samples.")
            return indices

        return self._memo.get("indices", choose)

    @property
    def steps(self) -> tuple[Step, ...]:
        return self._read.steps

    def columns(self) -> list[str] | None:
        return self._whole.columns()

    def classes(self) -> list[str] | None:
        return self._whole.classes()

    def count(self, quick: bool = False) -> int:
        if quick and not self._memo.values and not isinstance(self._rule, First):
            self._whole.count(quick)
        return len(self.indices)

    def identities(self, indices: Indices, seed: int) -> Keys:
        found = self._whole.identities(self.indices[indices], seed)
        return hash_each(found, derive("again")) if self._went_by(None, seed) else found

    def splits_by(self, column: str, seed: int) -> int:
        return self._whole.splits_by(column, seed) + self._went_by(column, seed)

    def _went_by(self, column: str | None, seed: int) -> bool:
        """Whether this is a part of such a split. A loose file's identity is its path."""
        rule = self._rule
        if not isinstance(rule, Share) or rule.seed != seed:
            return False
        return rule.by == column or {rule.by, column} == {None, "path"}

    def fingerprint(self) -> str:
        digest = xxhash.xxh3_64_hexdigest(self.indices.astype("<i8").data)
        return f"{len(self.indices):,} samples ({digest}) of {self._whole.fingerprint()}"

    def tables(self) -> list[Any]:
        return self._whole.tables()

    def drawn_order(self, seed: int | None, kept: Indices | None = None) -> IndexedOrder:
        return self._whole.drawn_order(seed, self.indices if kept is None else self.indices[kept])

    def only(self, columns: Sequence[str]) -> Source:
        narrowed = copy.copy(self)
        narrowed._read = self._whole.only(columns)
        return narrowed

    def reader(self, session: Session) -> Reader:
        return _SubsetReader(self._read.reader(session), self.indices)


@dataclass(frozen=True, eq=False)
class _SubsetReader(Reader):
    reader: Reader
    indices: Indices

    def take(self, ids: Indices, keys: Keys, held: Any = None) -> Samples:
        return self.reader.take(self.indices[ids], keys)

    def hits(self) -> int:
        return self.reader.hits()

    def close(self) -> None:
        self.reader.close()


@dataclass(frozen=True)
class First:
    """Keeps the first samples: in file order or, of a mix, the first that a loader would draw."""

    count: int

    def __repr__(self) -> str:
        return f"take({self.count})"

    def __call__(self, source: Source) -> Indices:
        if not source.weighted or self.count >= source.count():
            return np.arange(source.count_up_to(self.count))
        order = source.drawn_order(None)
        draws = self.count
        while True:  # A small part of a mix comes again before a large one is used up.
            drawn = order.at(0, np.arange(min(draws, order.length())))
            if draws >= order.length():
                drawn = np.append(drawn, np.arange(order.length()))
            firsts = np.sort(np.unique(drawn, return_index=True)[1])
            if len(firsts) >= self.count:
                return np.sort(drawn[firsts[: self.count]])
            draws *= 2


@dataclass(frozen=True, eq=False)
class Share:
    """Keeps the samples whose hash, between 0 and 1, is in `low:high`."""

    low: float
    high: float
    seed: int
    by: str | None
    steps: tuple[Step, ...]  # Those before it, which may make the column `by`.
    earlier: int  # Splits by the same column and seed, whose draws this one must not repeat.

    def __repr__(self) -> str:
        by = "" if self.by is None else f", by={self.by!r}"
        return f"split({self.low:g} to {self.high:g}, seed={self.seed}{by})"

    def __call__(self, source: Source) -> Indices:
        if self.by is not None:
            column = Values(source, self.steps, "split").column(self.by)
            values, which = np.unique(column, return_inverse=True)
            return np.flatnonzero(self.holds(list(map(text_of, values.tolist())))[which])
        count = source.count()
        kept = [np.empty(0, np.int64)]
        for start in range(0, count, CHUNK):
            indices = np.arange(start, min(start + CHUNK, count))
            kept.append(indices[self._inside(source.identities(indices, self.seed))])
        return np.concatenate(kept)

    def holds(self, values: Sequence[str]) -> Any:
        """Whether each of these values of `by` is in this part."""
        hashes = [xxhash.xxh3_64_intdigest(encode(value)) for value in values]
        identities = np.array(hashes, np.uint64)
        for _ in range(self.earlier):
            identities = hash_each(identities, derive("again"))
        return self._inside(identities)

    def _inside(self, identities: Keys) -> Any:
        draws = (hash_each(identities, derive("split", self.seed)) >> np.uint64(11)) / (1 << 53)
        return (self.low <= draws) & (draws < self.high)


@dataclass(frozen=True, eq=False)
class LeakCheck(Step):
    """Follows a split by a column that a function may change, and stops a sample of another part.

    Such a split goes by the stored column if the function leaves it alone in the samples that are
    tried. This step makes sure of the others.
    """

    share: Share
    bulk = True

    def __repr__(self) -> str:
        return f"check({self.share.by!r})"

    @property
    def writes(self) -> Sequence[str]:
        return ()

    def __call__(self, samples: Samples, context: Context) -> Samples:
        by = str(self.share.by)
        texts = column_texts(samples, by)
        for at in np.flatnonzero(~self.share.holds([text or "" for text in texts])).tolist():
            if texts[at] is not None:
                raise UsageError(
                    f"split(by={by!r}) went by the stored column, but a map before it makes "
                    f"{by!r} {texts[at]} in {samples.origins.name(at)}, which belongs to another "
                    "part. Have the map write a column with a new name and split by that, or put "
                    "split before the map to go by the stored values."
                )
        return samples
