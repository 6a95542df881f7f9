"""Orders that draw from groups of samples: by label, by weight, or from several datasets."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from forebay.order.addresses import by_value, parts_at, starts_of
from forebay.order.hashing import Indices, Keys, derive, hash_each, uniform
from forebay.order.orders import Exact, IndexedOrder
from forebay.order.permutation import permute_each, shuffled

MIX_PERIOD = 1024  # A mix meets its weights, to within one sample, over each of these.


class Groups:
    """The samples of each label. The labels are the different values of a column, rising."""

    def __init__(self, values: NDArray[Any]) -> None:
        self._members = np.argsort(values, kind="stable")
        # For each label: its value, the place of its first member, and how many members it has.
        self.values, self._firsts, self._counts = np.unique(
            values[self._members], return_index=True, return_counts=True, equal_nan=False
        )

    def __len__(self) -> int:
        return len(self.values)

    def sizes(self, labels: Indices) -> Indices:
        return self._counts[labels]

    def members(self, labels: Indices, offsets: Indices) -> Indices:
        ids: Indices = self._members[self._firsts[labels] + offsets]
        return ids


class ByLabel(IndexedOrder):
    """Each label once an epoch, with the next `k` samples of its own endless shuffle."""

    def __init__(self, groups: Groups, k: int, seed: int | None) -> None:
        self._groups = groups
        self.group = k
        self._seed = seed

    def length(self) -> int:
        return len(self._groups)

    def at(self, epoch: int, places: Indices) -> Indices:
        labels = Exact(self.length(), self._seed).at(epoch, places)
        return self._draw(labels, np.full_like(labels, epoch))

    def along(self, places: Indices, width: int) -> Indices:
        turns, labels = np.divmod(places, self.length())
        if self._seed is not None:
            keys = hash_each(np.zeros_like(places), derive("labels", self._seed))
            labels = stream(places, np.full_like(places, self.length()), keys, width)
        return self._draw(labels, turns)

    def _draw(self, labels: Indices, turns: Indices) -> Indices:
        k = self.group
        sizes = np.repeat(self._groups.sizes(labels), k)
        labels = np.repeat(labels, k)
        places = (turns[:, None] * k + np.arange(k)).ravel()
        if self._seed is None:
            return self._groups.members(labels, places % sizes)
        keys = hash_each(labels, derive("label", self._seed))
        return self._groups.members(labels, stream(places, sizes, keys, k))


class Even(IndexedOrder):
    """Single samples, from every label in turn."""

    def __init__(self, groups: Groups, length: int, seed: int) -> None:
        self._labels = ByLabel(groups, 1, seed)
        self._length = length

    def length(self) -> int:
        return self._length

    def at(self, epoch: int, places: Indices) -> Indices:
        return self._labels.along(epoch * self._length + places, 1)


class ByWeight(IndexedOrder):
    """Independent draws, with replacement."""

    def __init__(self, weights: NDArray[np.float64], seed: int) -> None:
        self._ends = np.cumsum(weights / weights.max())
        self._seed = seed

    def length(self) -> int:
        return len(self._ends)

    def at(self, epoch: int, places: Indices) -> Indices:
        draws = uniform(places, derive("weighted", self._seed, epoch)) + 2.0**-53  # Never 0.
        ids: Indices = np.searchsorted(self._ends, draws * self._ends[-1])
        return ids


class Repeating(Exact):
    """An exact order for a mix's small part, of which one batch may take many epochs."""

    def along(self, places: Indices, width: int) -> Indices:
        if self._seed is None:
            return places % self._count
        keys = np.full(len(places), derive("repeat", self._seed), np.uint64)
        return stream(places, np.full_like(places, self._count), keys, 1)


class Mixed(IndexedOrder):
    """Parts laid end to end, drawn from by weight. Each is used up before it starts again.

    `inner` has the orders of those parts, by number, that have weights of their own.
    """

    def __init__(
        self,
        sizes: Sequence[int],
        weights: Sequence[float],
        seed: int | None,
        inner: Mapping[int, IndexedOrder],
    ) -> None:
        self._sizes = np.array(sizes)
        self._weights = weights
        self._seed = seed
        self._inner = inner

    def length(self) -> int:
        return int(self._sizes.sum())

    def at(self, epoch: int, places: Indices) -> Indices:
        period = min(MIX_PERIOD, self.length())
        numbers, offsets = np.divmod(epoch * self.length() + places, period)
        parts = np.empty_like(places)
        turns = np.empty_like(places)
        for number, inside in by_value(numbers):
            before = self._drawn(number * period)
            after = self._drawn((number + 1) * period)
            counts = after - before
            slots = np.repeat(np.arange(len(counts)), counts)
            slots = slots[shuffled(period, derive("mix", self._seed or 0, number))]
            earlier = np.argsort(np.argsort(slots, kind="stable"))
            earlier += (before - starts_of(counts))[slots]
            parts[inside] = slots[offsets[inside]]
            turns[inside] = earlier[offsets[inside]]
        sizes = self._sizes[parts]
        picks = turns % sizes
        if self._seed is not None:
            picks = stream(turns, sizes, hash_each(parts, derive("part", self._seed)), 1)
        for part, order in self._inner.items():
            if (inside := parts == part).any():
                picks[inside] = order.along(turns[inside], 1)
        ids: Indices = starts_of(self._sizes)[parts] + picks
        return ids

    def _drawn(self, total: int) -> Indices:
        """How many of the first `total` draws go to each part. No count ever shrinks."""
        counts = []
        for at, weight in enumerate(self._weights):
            counts.append(int(total * (weight / sum(self._weights[at:]))) if weight else 0)
            total -= counts[-1]
        return np.array(counts)


class Chained(IndexedOrder):
    """One epoch of each of several orders: one after another, or with a seed shuffled together."""

    def __init__(self, orders: Sequence[IndexedOrder], seed: int | None) -> None:
        self._orders = orders
        self._starts = np.cumsum([0, *(order.length() for order in orders)])
        self._all = Exact(self.length(), seed)

    def length(self) -> int:
        return int(self._starts[-1])

    def at(self, epoch: int, places: Indices) -> Indices:
        places = self._all.at(epoch, places)
        parts = parts_at(self._starts, places)
        ids = np.empty_like(places)
        for part, inside in by_value(parts):
            start = self._starts[part]
            ids[inside] = start + self._orders[part].at(epoch, places[inside] - start)
        return ids


def stream(places: Indices, sizes: Indices, keys: Keys, k: int) -> Indices:
    """What stands at `places` in endless rows of permutations, each of range(size) by its key.

    Cut into draws of `k`, a row has no number twice in a draw, unless its size is under `k`.
    """
    laps, offsets = np.divmod(places, sizes)
    straddles = sizes % k > 0
    laps[straddles & (sizes < 3 * k)] = 0  # Too few to rearrange: go round and round one order.
    found = permute_each(offsets, sizes, hash_each(laps, keys))
    # Of a lap's first 2k numbers, those that ended the lap before go last.
    early = np.flatnonzero(straddles & (laps > 0) & (offsets < 2 * k))
    if len(early):
        lap_keys = hash_each(laps[early], keys[early])
        _, firsts, which = np.unique(lap_keys, return_index=True, return_inverse=True)
        at = early[firsts]

        def part(start: Indices, count: int, lap: Indices) -> Indices:
            wanted = (start[:, None] + np.arange(count)).ravel()
            each = np.repeat(sizes[at], count), np.repeat(hash_each(lap, keys[at]), count)
            return permute_each(wanted, *each).reshape(-1, count)

        heads = part(0 * at, 2 * k, laps[at])
        tails = part(sizes[at] - k, k, laps[at] - 1)
        rows = np.arange(len(at))[:, None] * sizes.max()  # Keeps the rows apart in one search.
        again = np.isin(heads + rows, tails + rows)
        heads = np.take_along_axis(heads, np.argsort(again, axis=1, kind="stable"), 1)
        found[early] = heads[which, offsets[early]]
    return found
