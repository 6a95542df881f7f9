"""The order of a mix whose parts each keep an order of their own, such as lanes.

A global batch takes its share of each part's stream, and a rank takes the same fraction of every
share. So each rank's batch meets the weights, and each rank keeps to its own lanes of every part.
"""

import sys
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np

from forebay.order.addresses import ranges, starts_of
from forebay.order.hashing import Indices, derive, hash_each
from forebay.order.orders import BatchSlice, Cursor, IndexedOrder, Order, within_batches


class Interleaved(Order):
    """Draws from several orders in the proportions of `weights`, which are whole numbers."""

    def __init__(
        self,
        parts: Sequence[Order],
        weights: Sequence[int],
        count: Callable[[], int],
        seed: int | None,
    ) -> None:
        self.parts = parts
        self.seed = seed
        self.digest = " ".join(part.digest for part in parts)
        self._weights = weights
        self._count = cache(count)

    def length(self) -> int:
        return self._count()

    def open(self, epoch: int, bookmark: Any) -> Cursor:
        self.check(epoch, bookmark)
        return _MixEpoch(self, epoch, counted=bool(epoch or bookmark))

    def endless(self, width: int) -> Cursor:
        return _MixCursor(self, 0, [part.endless(1) for part in self.parts])

    def for_steps(self, width: int, carried: Any) -> Order:
        for part, own in zip(self.parts, carried or (), strict=False):
            part.for_steps(1, own)
        return self

    def drawn(self, totals: Indices) -> Indices:
        """For each part, how many of so many first draws go to it. No count ever shrinks."""
        left = totals.astype(object)  # Python's integers, since the products pass 64 bits.
        counts = []
        for at, weight in enumerate(self._weights):
            counts.append(left * weight // sum(self._weights[at:]))
            left = left - counts[-1]
        return np.array(counts, np.int64)


class _MixCursor(Cursor):
    """Reads a mix from one endless cursor a part."""

    def __init__(self, order: Interleaved, epoch: int, parts: Sequence[Cursor]) -> None:
        self._order = order
        self._epoch = epoch
        self._parts = parts

    def bookmark(self, place: int) -> Any:
        return self._order.bookmark([], self.carried(place))

    def carried(self, place: int) -> Any:
        places = self._order.drawn(np.array([place]))[:, 0].tolist()
        each = [part.carried(own) for part, own in zip(self._parts, places, strict=True)]
        return each if any(each) else None

    def read(self, steps: Sequence[BatchSlice]) -> tuple[Indices, Indices]:
        order = self._order
        earlier = self._epoch and self._epoch * order.length()  # Draws go on through the epochs.
        shares = order.drawn(np.array(steps) + earlier)
        sizes = shares[:, :, 3] - shares[:, :, 2]
        batches = sizes.sum(0)
        starts = starts_of(batches) + np.cumsum(sizes, 0) - sizes
        found = np.empty((2, batches.sum()), np.int64)
        for part in np.flatnonzero(sizes.any(1)).tolist():
            addresses, numbers = self._parts[part].read(shares[part].tolist())
            places = ranges(starts[part], sizes[part])
            found[0, places] = addresses
            found[1, places] = _renumbered(numbers, part)
        if order.seed is not None:
            key = derive("interleave", order.seed, self._epoch)
            found = found.take(within_batches(tuple(batches.tolist()), key), 1)
        return found[0], found[1]


class _MixEpoch(_MixCursor):
    """One epoch of a mix. The first counts no rows until one of the parts has been used up."""

    def __init__(self, order: Interleaved, epoch: int, counted: bool) -> None:
        self._laps = [_RepeatedCursor(part, counted) for part in order.parts]
        self._counted = counted
        super().__init__(order, epoch, self._laps)

    def reach(self, place: int) -> int:
        if not self._counted:
            turns = zip(
                self._laps, self._order.drawn(np.array([place]))[:, 0].tolist(), strict=True
            )
            if all(laps.reach(turn) == turn for laps, turn in turns):
                return place
            self._counted = True
        return min(place, self._order.length())


class _RepeatedCursor(Cursor):
    """Reads an order's epochs one after another. `reach` tells where the first one ends."""

    def __init__(self, order: Order, counted: bool) -> None:
        self._order = order
        self._counted = counted
        self._length = sys.maxsize  # Until the first lap has ended.
        self._lap = 0
        self._cursor = order.open(0, None)

    def reach(self, place: int) -> int:
        if self._counted:
            self._length = self._order.length()
            self._counted = False
        if self._length == sys.maxsize and (reached := self._cursor.reach(place)) < place:
            self._length = reached
        return min(place, self._length)

    def read(self, steps: Sequence[BatchSlice]) -> tuple[Indices, Indices]:
        if isinstance(self._order, IndexedOrder):  # A small part may have many laps in one batch.
            return self._order.endless(1).read(steps)
        edges = np.array(steps)
        self.reach(edges[-1, 1])
        found = []
        # Where a step spans two laps, a rank takes the same fraction of its places in each.
        left = edges - edges[:, :1]
        for lap in range(edges[0, 0] // self._length, (edges[-1, 1] - 1) // self._length + 1):
            starts, stops = np.clip(edges[:, :2] - lap * self._length, 0, self._length).T
            taken = left * (stops - starts)[:, None] // np.maximum(left[:, 1:2], 1)
            left -= taken
            inside = starts[:, None] + taken
            if (inside[:, 2] < inside[:, 3]).any():
                if lap != self._lap:
                    self._cursor = self._order.open(lap, None)
                    self._lap = lap
                self._cursor.reach(inside[-1, 1])
                addresses, numbers = self._cursor.read(inside.tolist())
                found.append((addresses, _renumbered(numbers, lap)))
        addresses, numbers = np.concatenate(found, 1)
        return addresses, numbers


def _renumbered(numbers: Indices, group: int) -> Indices:
    """Numbers that differ from those of every other group."""
    return hash_each(numbers, derive("group", group)).view(np.int64)
