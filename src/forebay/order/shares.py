"""Orders in which a rank reads the same share of the samples in every epoch."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from forebay._errors import StateError
from forebay.order.dealing import MOST_LANES, WHOLE, Deal, Lane, Pieces, one_lane
from forebay.order.hashing import Indices, derive
from forebay.order.lanes import Lanes
from forebay.order.orders import BatchSlice, Cursor, Order
from forebay.order.permutation import permute

# Which lane a sample is in depends on no seed, so that other jobs find it on the same node too.
_DEALING_KEY = derive("nodes")


class NodeShares(Order):
    """Single samples, dealt to lanes once. As with a table's lanes, a rank keeps to its own."""

    def __init__(self, count: int, seed: int, addresses: Callable[[Indices], Indices]) -> None:
        self._count = count
        self._addresses = addresses
        self._lanes = Lanes(_one_block_in_lanes(count), _OneBlock(count), seed)
        self.digest = self._lanes.digest

    def length(self) -> int:
        return self._count

    def open(self, epoch: int, bookmark: Any) -> Cursor:
        return _Dealt(self._lanes.open(epoch, bookmark), self._dealt)

    def endless(self, width: int) -> Cursor:
        return _Dealt(self._lanes.endless(width), self._dealt)

    def _dealt(self, rows: Indices) -> Indices:
        return self._addresses(permute(rows, self._count, _DEALING_KEY))


def _one_block_in_lanes(count: int) -> Deal:
    lanes = min(MOST_LANES, 1 << max(count.bit_length() - 2, 0))  # Each has two samples or more.
    first = np.zeros(1, np.int64)
    shares = [
        Pieces(first, first + n * WHOLE // lanes, first + (n + 1) * WHOLE // lanes)
        for n in range(lanes)
    ]
    sizes = first + count
    weights = np.concatenate([pieces.shares(sizes) for pieces in shares])
    return Deal([Lane(pieces, first) for pieces in shares], first, sizes, weights, count)


class _OneBlock:
    """The `Counts` of a block that needs no opening."""

    def __init__(self, count: int) -> None:
        self._count = count

    def rows(self, blocks: Indices) -> Indices:
        return np.full_like(blocks, self._count)

    def known(self, blocks: Indices) -> bool:
        return True

    def total(self, blocks: Indices) -> int:
        return self._count

    def open(self, blocks: Indices, soon: bool) -> None:
        pass


class _Dealt(Cursor):
    """Turns another cursor's rows into addresses."""

    def __init__(self, rows: Cursor, addresses: Callable[[Indices], Indices]) -> None:
        self._rows = rows
        self._addresses = addresses

    def reach(self, place: int) -> int:
        return self._rows.reach(place)

    def read(self, steps: Sequence[BatchSlice]) -> tuple[Indices, Indices]:
        rows, numbers = self._rows.read(steps)
        return self._addresses(rows), numbers

    def bookmark(self, place: int) -> Any:
        return self._rows.bookmark(place)


class RankShare(Order):
    """One rank's unbroken stretch of an unshuffled order. Its steps are as large as any order's.

    What stands at a place depends on the number of ranks.
    """

    def __init__(self, whole: Order, rank: int, world_size: int) -> None:
        self.digest = whole.digest
        self.world_size = world_size
        self._rank = rank
        self._count = whole.length()
        each, more = divmod(self._count, world_size)
        self.first = rank * each + min(rank, more)
        self._own = whole
        self.skipped = 0  # The samples of the whole that come before those of `_own`.
        if isinstance(whole, Lanes) and (size := self.taken(self._count)):
            blocks = whole.deal.blocks
            ends = np.cumsum(whole.counts.rows(blocks))
            start, last = ends.searchsorted([self.first, self.first + size - 1], "right")
            lane = one_lane(whole.deal.sizes, blocks[start : last + 1], whole.deal.window)
            self._own = Lanes(lane, whole.counts, None, whole.members)
            self.skipped = int(ends[start - 1]) if start else 0

    def length(self) -> int:
        return self._count

    def taken(self, place: int) -> int:
        """How many of the first samples of an epoch go to this rank."""
        each, more = divmod(place, self.world_size)
        return each + (self._rank < more)

    def open(self, epoch: int, bookmark: Any) -> Cursor:
        check_world_size(epoch, bookmark, self.world_size)
        return _ShareCursor(self, self._own.open(epoch, None))


def check_world_size(epoch: int, bookmark: Any, world_size: int) -> None:
    if bookmark and bookmark["world_size"] != world_size:
        raise StateError(
            f"this state is from {bookmark['world_size']} ranks, and there are now {world_size}. "
            'With shard="blocks", what is left of an epoch depends on their number. Use as many, '
            f"or go on from the start of an epoch with set_epoch({epoch + 1})."
        )


class _ShareCursor(Cursor):
    """Reads a rank's stretch on from where its earlier steps have left it."""

    def __init__(self, share: RankShare, own: Cursor) -> None:
        self._share = share
        self._own = own

    def reach(self, place: int) -> int:
        return min(place, self._share.length())

    def read(self, steps: Sequence[BatchSlice]) -> tuple[Indices, Indices]:
        share = self._share
        first = share.first + share.taken(steps[0].start)
        size = sum(step.last - step.first for step in steps)
        start = first - share.skipped
        stop = self._own.reach(start + size)
        addresses, _ = self._own.read([BatchSlice(start, stop, start, stop)])
        return addresses, np.arange(first, first + size)

    def bookmark(self, place: int) -> Any:
        return {"world_size": self._share.world_size}
