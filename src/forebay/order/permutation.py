"""A shuffle of range(n) that can be read at any place, with no array as long as n."""

import numpy as np

from forebay.order.hashing import Indices, Keys, derive, hash_each

ROUNDS = 6
# A Feistel network over a handful of values favours some orders, so short ranges are sorted.
SORTED_UP_TO = 4096


def shuffled(length: int, key: int) -> Indices:
    """A whole permutation of range(length), for ranges that fit in memory."""
    return np.argsort(hash_each(np.arange(length), key))


def permute(places: Indices, length: int, key: int) -> Indices:
    """What stands at `places` in the permutation of range(length) that `key` picks."""
    if length <= SORTED_UP_TO:
        return shuffled(length, key)[places]
    bits = (length - 1).bit_length()
    round_keys = [derive("round", key, number) for number in range(ROUNDS)]
    values = _feistel(places.astype(np.uint64), bits, round_keys)
    # The network permutes 2**bits values: apply it again to those that land outside the range.
    outside = np.flatnonzero(values >= length)
    while len(outside):
        values[outside] = _feistel(values[outside], bits, round_keys)
        outside = outside[values[outside] >= length]
    return values.astype(np.int64)


def _feistel(values: Keys, bits: int, round_keys: list[int]) -> Keys:
    low_bits, high_bits = bits // 2, bits - bits // 2
    high, low = values >> np.uint64(low_bits), values & np.uint64((1 << low_bits) - 1)
    for key in round_keys:
        high, low = low, high ^ (hash_each(low, key) >> np.uint64(64 - high_bits))
        high_bits, low_bits = low_bits, high_bits
    return high << np.uint64(low_bits) | low
