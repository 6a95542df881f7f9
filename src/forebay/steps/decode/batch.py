"""The array into which one column's images are decoded."""

from typing import Any

import numpy as np

from forebay.decoders.picture import Pixels
from forebay.decoders.render import Allocate


class ImageBatch:
    """One array for the samples' images, for as long as they all have one size and type."""

    def __init__(self, size: int, may_be_alike: bool, allocate: Allocate) -> None:
        self._allocate = allocate
        self._size = size
        self._alike = may_be_alike
        self._array: Pixels | None = None

    def place(self, at: int, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Pixels:
        """The memory for one sample's crops."""
        if self._alike:
            if self._array is None:
                self._array = self._allocate((self._size, *shape), dtype)
            slot: Pixels = self._array[at]
            if slot.shape == shape and slot.dtype == dtype:
                return slot
        self._alike = False
        return np.empty(shape, dtype)

    def column(self, places: list[int], crops: bool) -> Pixels | None:
        """The images at `places`, which are those of the samples that were not skipped."""
        if self._array is None or not self._alike:
            return None
        kept = self._array if len(places) == self._size else self._array[places]
        array = kept.transpose(0, 1, 4, 2, 3)
        return array if crops else array[:, 0]
