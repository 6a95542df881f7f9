"""A shuffle of range(n) that can be read at any place, with no array as long as n."""

from functools import lru_cache

import numpy as np

from forebay.order.hashing import Indices, Keys, derive, hash_each

ROUNDS = 6
# A Feistel network over a handful of values favours some orders, so short ranges are sorted.
SORTED_UP_TO = 4096
TABLED_BITS = 32  # Up to such a length, the rounds' tables take at most 3 MB.
_ROUND_KEYS = [np.uint64(derive("round", number)) for number in range(ROUNDS)]


def shuffled(length: int, key: int) -> Indices:
    """A whole permutation of range(length), for ranges that fit in memory."""
    # Sorting the numbers with a hash in their high bits is several times as fast as argsort.
    numbers = np.arange(length, dtype=np.uint64)
    low = np.uint64((1 << length.bit_length()) - 1)
    tagged = hash_each(numbers, key) & ~low | numbers
    tagged.sort()
    return (tagged & low).view(np.int64)


def permute(places: Indices, length: int, key: int) -> Indices:
    """What stands at `places` in the permutation of range(length) that `key` picks."""
    if length <= SORTED_UP_TO:
        return shuffled(length, key)[places]
    bits = (length - 1).bit_length()
    if bits > TABLED_BITS or len(places) < 1 << bits // 2:
        keys = np.full(len(places), key, np.uint64)
        return permute_each(places, np.full(len(places), length), keys)
    tables = _round_tables(bits, key)
    values = _feistel_by_tables(places, bits, tables)
    outside = np.flatnonzero(values >= length)
    while len(outside):
        values[outside] = again = _feistel_by_tables(values[outside], bits, tables)
        outside = outside[again >= length]
    return values


@lru_cache(4)
def _round_tables(bits: int, key: int) -> list[Indices]:
    """What each round of `_feistel` makes of every half. Looking up is four times as quick."""
    widths = [bits // 2, bits - bits // 2]
    tables = []
    for number, round_key in enumerate(_ROUND_KEYS):
        hashes = hash_each(np.arange(1 << widths[number % 2]), key ^ int(round_key))
        tables.append((hashes >> 64 - widths[1 - number % 2]).view(np.int64))
    return tables


def _feistel_by_tables(values: Indices, bits: int, tables: list[Indices]) -> Indices:
    high = values >> bits // 2
    low = values & (1 << bits // 2) - 1
    for table in tables:
        high ^= table.take(low, mode="wrap")
        high, low = low, high
    joined: Indices = high << bits // 2 | low
    return joined


def permute_each(places: Indices, lengths: Indices, keys: Keys) -> Indices:
    """The same for many permutations at once: each place has its own length and key."""
    bits = np.maximum(np.frexp(lengths - 1)[1], 2).astype(np.uint64)
    values = _feistel(places.astype(np.uint64), bits, keys)
    limits = lengths.astype(np.uint64)
    # The network permutes 2**bits values: apply it again to those that land outside the range.
    outside = np.flatnonzero(values >= limits)
    while len(outside):
        values[outside] = _feistel(values[outside], bits[outside], keys[outside])
        outside = outside[values[outside] >= limits[outside]]
    return values.view(np.int64)


def _feistel(values: Keys, bits: Keys, keys: Keys) -> Keys:
    low_bits = bits >> 1
    high = values >> low_bits
    low = values - (high << low_bits)
    drop = 64 - (bits - low_bits)
    next_drop = 64 - low_bits
    for round_key in _ROUND_KEYS:  # An even number, so the halves end as wide as they began.
        high, low = low, high ^ (hash_each(low, keys ^ round_key) >> drop)
        drop, next_drop = next_drop, drop
    joined: Keys = high << low_bits | low
    return joined
