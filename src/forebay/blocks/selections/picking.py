"""Keep the samples that have given numbers in file order."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import xxhash

from forebay._errors import UsageError
from forebay.blocks.selections.rule import Rule
from forebay.blocks.selections.selection import Selection
from forebay.blocks.selections.values import Readers
from forebay.blocks.source import CountedReader, Decider, Outline, Reader, Source
from forebay.fetch.client import Session
from forebay.order.addresses import blocks_among
from forebay.order.hashing import Indices, Keys
from forebay.samples.samples import Samples
from forebay.steps.step import Step


def picked(whole: Source, given: Any) -> Source:
    """`given` has numbers, or a boolean for each sample. Rising numbers keep the whole's lanes."""
    indices = np.asarray(given)
    count = whole.count()
    if indices.dtype == bool and indices.shape == (count,):
        indices = np.flatnonzero(indices)
    if indices.ndim != 1 or (indices.size and indices.dtype.kind not in "iu"):
        raise UsageError(
            f"take needs a count, a list of whole numbers, or a boolean for each of the {count:,} "
            f"samples, not {given!r:.60}."
        )
    if len(outside := indices[(indices < -count) | (indices >= count)]):
        raise UsageError(f"there is no sample {outside[0]} among {count:,}.")
    indices = indices.astype(np.int64) % max(count, 1)
    if len(indices) and (np.diff(indices) > 0).all():
        return Selection(whole, Pick(whole, whole.addresses(indices)))
    return Reordered(whole, whole.addresses(indices) if len(indices) else indices)


def among(addresses: Indices, kept: Indices) -> Indices:
    """Those of the addresses that are in `kept`. Both rise."""
    first, last = kept.searchsorted([addresses[0], addresses[-1] + 1])
    return np.intersect1d(addresses, kept[first:last], assume_unique=True)


@dataclass(frozen=True, eq=False)
class Pick(Rule):
    """Keeps the samples at these rising addresses."""

    addresses: Indices

    def __repr__(self) -> str:
        return _described(self.addresses)

    def keep(self, addresses: Indices, readers: Readers) -> Indices:
        return among(addresses, self.addresses)

    def mark(self, outline: Outline) -> None:
        outline["dropped"] = True
        outline["dropped"][blocks_among(self.addresses)] = False
        # The whole has been counted, so no split needs its files read in turn.
        outline["same_file"] = False
        outline["needs_row_offset"] = False

    def check_quick(self) -> None:
        pass

    def starts_quickly(self) -> bool:
        return True


@dataclass(frozen=True, eq=False)
class Reordered(Source):
    """Samples of `whole` in any order, and maybe repeated. They are read at random."""

    whole: Source
    chosen: Indices  # Their addresses in the whole.

    def __repr__(self) -> str:
        return f"{self.whole!r}.{_described(self.chosen)}"

    @property
    def steps(self) -> tuple[Step, ...]:
        return self.whole.steps

    def columns(self) -> list[str] | None:
        return self.whole.columns()

    def categories(self) -> dict[str, Sequence[Any]]:
        return self.whole.categories()

    def count(self, quick: bool = False) -> int:
        return len(self.chosen)

    def identities(self, addresses: Indices, seed: int) -> Keys:
        return self.whole.identities(self.chosen[addresses], seed)

    def splits_by(self, column: str, seed: int) -> int:
        return self.whole.splits_by(column, seed)

    def fingerprint(self, shuffle_bytes: int) -> str:
        return f"{_described(self.chosen)} of {self.whole.fingerprint(shuffle_bytes)}"

    def stored_fingerprint(self) -> str:
        return f"{_described(self.chosen)} of {self.whole.stored_fingerprint()}"

    def rules(self) -> list[Decider]:
        return self.whole.rules()

    def tables(self) -> list[Any]:
        return self.whole.tables()

    def bytes_in_lanes(self) -> int:
        return 0

    def only(self, columns: Sequence[str]) -> Source:
        return replace(self, whole=self.whole.only(columns))

    def pruned(self) -> Source:
        return replace(self, whole=self.whole.pruned())

    def reader(self, session: Session) -> Reader:
        return _ReorderedReader(self, self.whole.reader(session))


class _ReorderedReader(CountedReader):
    """Takes the whole's samples in the place of its own."""

    def __init__(self, source: Reordered, whole: Reader) -> None:
        super().__init__(source)
        self._chosen = source.chosen
        self._whole = whole

    def take(self, addresses: Indices, keys: Keys, held: Any = None) -> Samples:
        return self._whole.take(self._chosen[addresses], keys)

    def hits(self) -> int:
        return self._whole.hits()

    def close(self) -> None:
        self._whole.close()


def _described(addresses: Indices) -> str:
    """States store this text."""
    digest = xxhash.xxh3_64_hexdigest(addresses.astype("<i8").data)
    return f"take({len(addresses):,} samples, {digest})"
