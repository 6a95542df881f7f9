"""The rule of a split that meets its fractions within each value of a column."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from forebay._memo import Memo
from forebay.blocks.selections.picking import among
from forebay.blocks.selections.rule import Rule
from forebay.blocks.selections.splitting import Share
from forebay.blocks.selections.values import Readers, Values, text_of
from forebay.order.hashing import Indices


@dataclass(frozen=True, eq=False)
class Strata:
    """Ranks the samples of each value by the hash that a plain split goes by. Parts share it."""

    values: Values
    column: str
    memo: Memo = field(default_factory=Memo)

    def places(self, share: Share) -> tuple[Indices, NDArray[np.float64]]:
        """Every sample's address, and how far along its value's samples it stands, from 0 to 1."""
        return self.memo.get("places", lambda: self._rank(share))

    def _rank(self, share: Share) -> tuple[Indices, NDArray[np.float64]]:
        source = self.values.source
        strata = np.unique(self.values.column(self.column), return_inverse=True)[1]
        addresses = source.addresses(np.arange(len(strata)))
        if share.by is None:
            draws = share.draws(source.identities(addresses, share.seed))
            return addresses, _middles(strata, draws, np.ones_like(strata))
        keys = self.values.column(share.by, probing=False)
        groups, firsts, which, sizes = np.unique(keys, True, True, True)
        draws = share.draws(share.identities_of(list(map(text_of, groups.tolist()))))
        # A group whose samples have several values is ranked with those of its first.
        return addresses, _middles(strata[firsts], draws, sizes)[which]


@dataclass(frozen=True, eq=False)
class Stratified(Rule):
    """Keeps one share of each value's samples."""

    share: Share
    strata: Strata

    def __repr__(self) -> str:
        return f"{repr(self.share)[:-1]}, stratify={self.strata.column!r})"

    def keep(self, addresses: Indices, readers: Readers) -> Indices:
        return among(addresses, self.memo.get("kept", self._kept))

    def runs_functions(self) -> bool:
        return self.strata.values.runs_functions

    def went_by(self, column: str | None, seed: int) -> bool:
        return self.share.goes_by(column, seed)

    def _kept(self) -> Indices:
        addresses, places = self.strata.places(self.share)
        return addresses[(self.share.low <= places) & (places < self.share.high)]


def _middles(strata: Indices, draws: NDArray[Any], sizes: Indices) -> NDArray[np.float64]:
    """Lay each stratum's groups end to end in the order of their draws, over 0 to 1."""
    order = np.lexsort((draws, strata))
    totals = np.bincount(strata, sizes)
    ends = np.empty(len(order))
    ends[order] = np.cumsum(sizes[order])
    before = np.cumsum(totals) - totals
    middles: NDArray[np.float64] = (ends - before[strata] - sizes / 2) / totals[strata]
    return middles
