"""What every order offers, and the exact one.

An order lays an epoch out as a row of *places*. A step covers some consecutive places, and each
rank takes a slice of them. What stands at a place depends on neither the batch size nor the ranks,
except in `LikeLengths` and `RankShare`.
"""

import sys
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np

from forebay._errors import StateError
from forebay.order.addresses import ranges, starts_of
from forebay.order.hashing import Indices, derive
from forebay.order.permutation import permute, shuffled

CARRIED = "carried"  # A key of a bookmark.


class BatchSlice(NamedTuple):
    """One global batch, `start:stop`, and this rank's part of it, `first:last`."""

    start: int
    stop: int
    first: int
    last: int


class Cursor:
    """Reads one epoch of an order, forwards."""

    def reach(self, place: int) -> int:
        """`place`, or the epoch's length if that is less. An endless stream has no length."""
        return place

    def read(self, steps: Sequence[BatchSlice]) -> tuple[Indices, Indices]:
        """This rank's addresses in these steps, and for each a number unique within the epoch."""
        raise NotImplementedError

    def bookmark(self, place: int) -> Any:
        """What a saved state needs besides `place` in order to go on from there, as JSON."""
        return None

    def carried(self, place: int) -> Any:
        """The part of the bookmark that an endless stream carries from epoch to epoch."""
        return None


class Order:
    """Says which sample stands at each place of each epoch."""

    group = 1  # How many samples stand at one place.
    digest = ""  # Stands for the way that blocks were dealt to lanes, if they were.

    def length(self) -> int:
        """The places in an epoch. This may have to count rows."""
        raise NotImplementedError

    def open(self, epoch: int, bookmark: Any) -> Cursor:
        raise NotImplementedError

    def endless(self, width: int) -> Cursor:
        """One stream without end, to be read in steps of `width` places."""
        raise NotImplementedError

    def for_steps(self, width: int, carried: Any) -> "Order":
        """The order to read in steps of `width` places, given what a cursor has `carried`."""
        return self

    def bookmark(self, lanes: list[list[int]], carried: Any = None) -> Any:
        """Where each lane stands, in the form that `check` accepts."""
        return {"deal": self.digest, "lanes": lanes} | ({CARRIED: carried} if carried else {})

    def check(self, epoch: int, bookmark: Any) -> None:
        """Refuse a bookmark that is a position in other lanes."""
        if bookmark and bookmark["deal"] != self.digest:
            raise StateError(
                "this state is from another order: the same files were cut into other blocks. "
                "Restore the reader's options, such as multiline= and columns=, or go on from the "
                f"start of an epoch with set_epoch({epoch + 1})."
            )


class IndexedOrder(Order):
    """An order that can tell what stands at any place."""

    def at(self, epoch: int, places: Indices) -> Indices:
        """The `group` samples at each place, in one flat array."""
        raise NotImplementedError

    def along(self, places: Indices, width: int) -> Indices:
        """Like `at`, for places that count on through the epochs."""
        epochs, places = np.divmod(places, self.length())
        each = [self.at(epoch, places[epochs == epoch]) for epoch in np.unique(epochs).tolist()]
        return np.concatenate(each)

    def open(self, epoch: int, bookmark: Any) -> Cursor:
        return IndexedCursor(partial(self.at, epoch), self.length(), self.group)

    def endless(self, width: int) -> Cursor:
        return IndexedCursor(partial(self.along, width=width), sys.maxsize, self.group)


class Exact(IndexedOrder):
    """Every sample once: in file order, or with a seed in a new permutation each epoch."""

    def __init__(self, count: int, seed: int | None) -> None:
        self._count = count
        self._seed = seed

    def length(self) -> int:
        return self._count

    def at(self, epoch: int, places: Indices) -> Indices:
        if self._seed is None:
            return places
        return permute(places, self._count, derive("shuffle", self._seed, epoch))


class Given(IndexedOrder):
    """These samples, in every epoch."""

    def __init__(self, samples: Indices) -> None:
        self._samples = samples

    def length(self) -> int:
        return len(self._samples)

    def at(self, epoch: int, places: Indices) -> Indices:
        return self._samples[places]


class Addressed(IndexedOrder):
    """An order of indices, each turned into its sample's address."""

    def __init__(self, order: IndexedOrder, addresses: Callable[[Indices], Indices]) -> None:
        self.group = order.group
        self._order = order
        self._addresses = addresses

    def length(self) -> int:
        return self._order.length()

    def at(self, epoch: int, places: Indices) -> Indices:
        return self._addresses(self._order.at(epoch, places))

    def along(self, places: Indices, width: int) -> Indices:
        return self._addresses(self._order.along(places, width))


@lru_cache(2)
def within_batches(sizes: tuple[int, ...], key: int) -> Indices:
    """A permutation that keeps each sample in its batch."""
    within = {size: shuffled(size, key) for size in set(sizes)}
    places: Indices = np.concatenate([within[n] for n in sizes])
    places += np.repeat(starts_of(np.array(sizes)), sizes)
    return places


class IndexedCursor(Cursor):
    """Reads an order that can tell what stands at any place."""

    def __init__(self, at: Callable[[Indices], Indices], length: int, group: int) -> None:
        self._at = at
        self._length = length
        self._group = group

    def reach(self, place: int) -> int:
        return min(place, self._length)

    def read(self, steps: Sequence[BatchSlice]) -> tuple[Indices, Indices]:
        _, _, firsts, lasts = np.array(steps).T
        places = ranges(firsts, lasts - firsts)
        return self._at(places), (places[:, None] * self._group + np.arange(self._group)).ravel()
