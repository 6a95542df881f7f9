"""Sources that keep some of another's samples."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import xxhash

from forebay._errors import UsageError
from forebay.dataset.functions import blame, name_of
from forebay.dataset.samples import Samples
from forebay.dataset.scan import read_column, stored_values
from forebay.dataset.source import Memo, Reader, Source
from forebay.dataset.step import Step
from forebay.fetch.client import Session
from forebay.order.hashing import Indices, Keys, derive, hash_each
from forebay.storage.files import encode

CHUNK = 1 << 20


class Subset(Source):
    """`rule` picks indices of `whole`, when they are first needed."""

    def __init__(self, whole: Source, rule: Callable[[Source], Indices]) -> None:
        self._whole = self._read = whole
        self._rule, self._memo = rule, Memo()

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

    def identities(self, indices: Indices) -> Keys:
        return self._whole.identities(self.indices[indices])

    def fingerprint(self) -> str:
        digest = xxhash.xxh3_64_hexdigest(self.indices.astype("<i8").data)
        return f"{len(self.indices):,} samples ({digest}) of {self._whole.fingerprint()}"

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
    count: int

    def __repr__(self) -> str:
        return f"take({self.count})"

    def __call__(self, source: Source) -> Indices:
        return np.arange(source.count_up_to(self.count))


@dataclass(frozen=True)
class Share:
    """The samples whose hash, between 0 and 1, is in `low:high`."""

    low: float
    high: float
    seed: int
    by: str | None

    def __repr__(self) -> str:
        by = "" if self.by is None else f", by={self.by!r}"
        return f"split({self.low:g} to {self.high:g}, seed={self.seed}{by})"

    def __call__(self, source: Source) -> Indices:
        if self.by is not None:
            values, which = np.unique(read_column(source, self.by, "split"), return_inverse=True)
            # A value falls on one side whatever its type: 7, 7.0 and "7" are one patient.
            plain = [
                int(v) if isinstance(v, float) and v.is_integer() else v for v in values.tolist()
            ]
            hashes = [xxhash.xxh3_64_intdigest(encode(str(value))) for value in plain]
            return np.flatnonzero(self._inside(np.array(hashes, np.uint64))[which])
        count, kept = source.count(), [np.empty(0, np.int64)]
        for start in range(0, count, CHUNK):
            indices = np.arange(start, min(start + CHUNK, count))
            kept.append(indices[self._inside(source.identities(indices))])
        return np.concatenate(kept)

    def _inside(self, identities: Keys) -> Any:
        draws = (hash_each(identities, derive("split", self.seed)) >> np.uint64(11)) / (1 << 53)
        return (self.low <= draws) & (draws < self.high)


@dataclass(frozen=True, eq=False)
class Passing:
    function: Callable[[Any], Any]
    columns: tuple[str, ...] | None

    def __repr__(self) -> str:
        return f"filter({name_of(self.function)})"

    def __call__(self, source: Source) -> Indices:
        verdicts = [np.empty(0, bool)]
        for samples in stored_values(source, self.columns, "filter", "Filtering"):
            verdicts.append(np.empty(len(samples), bool))
            for at, sample in enumerate(samples):
                try:
                    verdicts[-1][at] = bool(self.function(sample))
                except Exception as error:
                    what = f"{self!r}, which sees stored columns only, failed on"
                    raise blame(error, f"{what} {samples.origins.name(at)}", False) from error
        return np.flatnonzero(np.concatenate(verdicts))
