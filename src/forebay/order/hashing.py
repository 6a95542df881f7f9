"""All of Forebay's randomness: SplitMix64 over integers.

Saved states depend on these values, so they never change and owe nothing to a library's generator.
"""

from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

Indices: TypeAlias = NDArray[np.int64]
Keys: TypeAlias = NDArray[np.uint64]

NO_INDICES = np.empty(0, np.int64)

_MASK = (1 << 64) - 1
_STEP = 0x9E3779B97F4A7C15
_FIRST = 0xBF58476D1CE4E5B9
_SECOND = 0x94D049BB133111EB


def _scramble(value: int) -> int:
    value = (value ^ value >> 30) * _FIRST & _MASK
    value = (value ^ value >> 27) * _SECOND & _MASK
    return value ^ value >> 31


def derive(purpose: str, *numbers: int) -> int:
    """A 64-bit key. Keys for another purpose, seed or epoch are unrelated to it."""
    key = 0
    for number in (*purpose.encode(), *numbers):
        key = _scramble(((key ^ number) + _STEP) & _MASK)
    return key


def hash_each(values: Indices | Keys, key: int | Keys) -> Keys:
    """One 64-bit hash for each value. Under one key, different values never collide."""
    mixed: Keys = values.astype(np.uint64)
    mixed *= _STEP
    mixed += np.asarray(key, np.uint64)
    for shift, factor in ((30, _FIRST), (27, _SECOND)):
        mixed ^= mixed >> shift
        mixed *= factor
    mixed ^= mixed >> 31
    return mixed


class Draws:
    """The stream of uniform numbers in [0, 1) that a key stands for."""

    def __init__(self, key: int) -> None:
        self._state = key

    def __call__(self) -> float:
        self._state = (self._state + _STEP) & _MASK
        return (_scramble(self._state) >> 11) / (1 << 53)


def uniform(values: Indices | Keys, key: int | Keys) -> NDArray[np.float64]:
    """For each value, its hash as a number from 0 up to 1."""
    return (hash_each(values, key) >> np.uint64(11)) / (1 << 53)


def nth_draws(keys: Keys, number: int) -> NDArray[np.float64]:
    """For each key, what its `Draws` gives at this call. The first is number 1."""
    return uniform(np.full_like(keys, number), keys)
