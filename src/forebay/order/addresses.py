"""A sample's address: the number of its block and its row in that block, in one integer.

Orders give addresses, and readers take them. Unlike a sample's index, its address is known before
the blocks that come earlier have been counted. A selection keeps the addresses of the source under
it. Loose files and sequences have blocks of `BLOCK_ROWS`, so their addresses equal their indices.
"""

from collections.abc import Iterator

import numpy as np

from forebay.order.hashing import Indices

ROW_BITS = 32
BLOCK_ROWS = 1 << ROW_BITS


def blocks_and_rows(addresses: Indices) -> tuple[Indices, Indices]:
    return addresses >> ROW_BITS, addresses & (BLOCK_ROWS - 1)


def blocks_among(addresses: Indices) -> Indices:
    """The block of each run of addresses that are in one block."""
    blocks = addresses >> ROW_BITS
    return blocks[np.flatnonzero(np.diff(blocks, prepend=-1))]


def locate(indices: Indices, ends: Indices) -> Indices:
    """The addresses of the samples with these indices. `ends` is the blocks' running total."""
    blocks = np.searchsorted(ends, indices, "right")
    addresses: Indices = (blocks << ROW_BITS) + indices - np.where(blocks, ends[blocks - 1], 0)
    return addresses


def ranges(starts: Indices, lengths: Indices) -> Indices:
    """The ranges, one after another."""
    joined: Indices = np.repeat(starts - starts_of(lengths), lengths) + np.arange(lengths.sum())
    return joined


def starts_of(lengths: Indices) -> Indices:
    """Where each of these lengths begins, if they are laid end to end."""
    return np.cumsum(lengths) - lengths


def edges_of(lengths: Indices) -> Indices:
    """The same, followed by where the last one ends."""
    return np.append(0, np.cumsum(lengths))


def evenly_spread(last: int, count: int) -> list[int]:
    """`count` numbers from 0 to `last`."""
    return [last * at // max(count - 1, 1) for at in range(count)]


def parts_at(starts: Indices, places: Indices) -> Indices:
    """The number of the part that holds each place, given where the parts start."""
    return starts.searchsorted(places, "right") - 1


def known_ends(counts: Indices) -> Indices:
    """The running total of the blocks before the first whose count is -1, for unknown."""
    return np.cumsum(counts[: np.argmax(np.append(counts, -1) < 0)])


def numbered(values: Indices) -> tuple[list[int], Indices]:
    """The different values, rising, and for each place the number of its value among them."""
    if values.max(initial=0) > 4 * len(values):
        distinct, which = np.unique(values, return_inverse=True)
        return distinct.tolist(), which
    present = np.zeros(values.max(initial=0) + 1, bool)
    present[values] = True
    return np.flatnonzero(present).tolist(), (np.cumsum(present) - 1).take(values)


def by_value(values: Indices) -> Iterator[tuple[int, Indices]]:
    """Each different value, rising, with the places where it stands."""
    bits = len(values).bit_length()
    tagged = np.sort(values << bits | np.arange(len(values)))  # This is much quicker than argsort.
    values = tagged >> bits
    places = tagged & ((1 << bits) - 1)
    starts = np.flatnonzero(np.diff(values, prepend=-1)).tolist()
    for start, stop in zip(starts, [*starts[1:], len(values)], strict=False):
        yield int(values[start]), places[start:stop]
