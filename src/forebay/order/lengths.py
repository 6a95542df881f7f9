"""A shuffle in which each global batch holds samples of like length."""

import sys
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from forebay.order.addresses import by_value
from forebay.order.hashing import Indices, derive, uniform
from forebay.order.orders import CARRIED, Cursor, Exact, IndexedCursor, IndexedOrder
from forebay.order.permutation import shuffled

POOL_BATCHES = 256  # So many batches are sorted together, which leaves about 2% of padding.
JITTER = 0.02  # Lengths that differ by less may change places, so batches differ between epochs.
_GOLDEN = (5**0.5 - 1) / 2


class LikeLengths(IndexedOrder):
    """Each pool of a shuffle is sorted and cut into batches of `width`, which are shuffled.

    A resumed loader keeps the `width` of its state, so that it goes on with the samples left.
    """

    def __init__(
        self,
        lengths: NDArray[Any],
        seed: int,
        addresses: Callable[[Indices], Indices],
        width: int = 1,
    ) -> None:
        self._lengths = lengths
        self._seed = seed
        self._addresses = addresses
        self._width = width
        self._plain = Exact(len(lengths), seed)
        self._size = width * min(POOL_BATCHES, max(1, len(lengths) // width))  # Of a pool.
        self._pool = lru_cache(2)(self._find_pool)

    def length(self) -> int:
        return len(self._lengths)

    def for_steps(self, width: int, carried: Any) -> "LikeLengths":
        return LikeLengths(self._lengths, self._seed, self._addresses, int(carried or width))

    def open(self, epoch: int, bookmark: Any) -> Cursor:
        return _WidthCursor(partial(self.at, epoch), self.length(), self._width)

    def endless(self, width: int) -> Cursor:
        return _WidthCursor(partial(self.along, width=width), sys.maxsize, self._width)

    def at(self, epoch: int, places: Indices) -> Indices:
        return self._from_pools(epoch, places)

    def along(self, places: Indices, width: int) -> Indices:
        return self._from_pools(None, places)

    def _from_pools(self, epoch: int | None, places: Indices) -> Indices:
        found = np.empty_like(places)
        for number, inside in by_value(places // self._size):
            found[inside] = self._pool(epoch, number)[places[inside] % self._size]
        return self._addresses(found)

    def _find_pool(self, epoch: int | None, number: int) -> Indices:
        """With no epoch, it is a pool of the endless stream."""
        width = self._width
        places = np.arange(number * self._size, (number + 1) * self._size)
        if epoch is None:
            samples = self._plain.along(places, width)
        else:
            samples = self._plain.at(epoch, places[places < self.length()])
        key = derive("lengths", self._seed, -1 if epoch is None else epoch, number)
        whole, rest = np.split(samples, [len(samples) - len(samples) % width])
        jitter = 1 + JITTER * uniform(whole, key)
        batches = whole[np.argsort(self._lengths[whole] * jitter, kind="stable")].reshape(-1, width)
        # In this order any stretch of a batch, such as a rank's, has short and long ones alike.
        spread = np.argsort(np.argsort(np.arange(width) * _GOLDEN % 1))
        return np.append(batches[shuffled(len(batches), key)][:, spread], rest)


class _WidthCursor(IndexedCursor):
    """Notes in its bookmark how wide the batches are that the order was made for."""

    def __init__(self, at: Callable[[Indices], Indices], length: int, width: int) -> None:
        super().__init__(at, length, 1)
        self._width = width

    def bookmark(self, place: int) -> Any:
        return {CARRIED: self._width}
