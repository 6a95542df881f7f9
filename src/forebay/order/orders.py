"""What every order offers, and the exact one.

An order lays an epoch out as a row of *places*. A step covers some consecutive places, and each
rank takes a slice of them. What stands at a place depends on neither the batch size nor the ranks.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from forebay.order.hashing import Indices, derive
from forebay.order.permutation import permute


class Step(NamedTuple):
    """One global batch, `start:stop`, and this rank's part of it, `first:last`."""

    start: int
    stop: int
    first: int
    last: int


class Cursor:
    """Reads one epoch of an order, forwards."""

    def reach(self, place: int) -> int:
        """`place`, or the epoch's length if that is less."""
        raise NotImplementedError

    def read(self, steps: Sequence[Step]) -> tuple[Indices, Indices]:
        """This rank's samples in these steps, and for each a number unique within the epoch."""
        raise NotImplementedError

    def bookmark(self, place: int) -> Any:
        """What a saved state needs besides `place` in order to go on from there, as JSON."""
        return None


class Order:
    group = 1  # How many samples stand at one place.

    def length(self) -> int:
        """The places in an epoch. This may have to count rows."""
        raise NotImplementedError

    def open(self, epoch: int, place: int, bookmark: Any) -> Cursor:
        raise NotImplementedError


class IndexedOrder(Order):
    """An order that can tell what stands at any place."""

    def at(self, epoch: int, places: Indices) -> Indices:
        """The `group` samples at each place, in one flat array."""
        raise NotImplementedError

    def open(self, epoch: int, place: int, bookmark: Any) -> Cursor:
        return _IndexedCursor(self, epoch)


class Exact(IndexedOrder):
    """Every sample once: in file order, or with a seed in a new permutation each epoch."""

    def __init__(self, count: int, seed: int | None) -> None:
        self._count, self._seed = count, seed

    def length(self) -> int:
        return self._count

    def at(self, epoch: int, places: Indices) -> Indices:
        if self._seed is None:
            return places
        return permute(places, self._count, derive("shuffle", self._seed, epoch))


def places_of(steps: Sequence[Step]) -> Indices:
    return np.concatenate([np.arange(step.first, step.last) for step in steps])


class _IndexedCursor(Cursor):
    def __init__(self, order: IndexedOrder, epoch: int) -> None:
        self._order, self._epoch = order, epoch

    def reach(self, place: int) -> int:
        return min(place, self._order.length())

    def read(self, steps: Sequence[Step]) -> tuple[Indices, Indices]:
        places, group = places_of(steps), self._order.group
        numbers = (places[:, None] * group + np.arange(group)).ravel()
        return self._order.at(self._epoch, places), numbers
