"""Read many small ranges of a file at once, and gather values from them with NumPy."""

import numpy as np
from numpy.typing import NDArray

from forebay._mapping import Buffer
from forebay.fetch.access import Access
from forebay.order.addresses import parts_at, starts_of
from forebay.order.hashing import Indices
from forebay.storage.files import File, Span


def part_sizes(total: int, size: int) -> list[int]:
    """`total` cut into parts of `size` and a shorter last one. There is always at least one."""
    whole, rest = divmod(total, size)
    return [size] * whole + [rest] * (rest > 0 or not whole)


def merged(file: File, starts: Indices, stops: Indices, gap: int) -> list[Span]:
    """Sorted spans that cover these ranges. Those at most `gap` bytes apart share one."""
    if not len(starts):
        return []
    order = np.argsort(starts)
    starts = starts[order]
    reach = np.maximum.accumulate(stops[order])
    apart = starts[1:] > reach[:-1] + gap
    firsts = starts[np.append(True, apart)]
    lasts = reach[np.append(apart, True)]
    return [Span(file, *pair) for pair in zip(firsts.tolist(), lasts.tolist(), strict=True)]


class MergedRanges:
    """Some ranges of a file, read at once through the cache and laid end to end in `data`."""

    def __init__(self, access: Access, file: File, starts: Indices, stops: Indices, gap: int = 0):
        spans = merged(file, starts, stops, gap)
        self.data: Buffer = np.frombuffer(b"".join(access.read(spans)), np.uint8)
        self._starts = np.array([span.start for span in spans], np.int64)
        sizes = np.array([span.size for span in spans], np.int64)
        self._shifts = starts_of(sizes) - self._starts

    def find(self, positions: Indices) -> Indices:
        """Where these positions in the file are in `data`."""
        return positions + self._shifts[parts_at(self._starts, positions)]


def records(data: Buffer, size: int) -> NDArray[np.void]:
    """A view whose item `n` is the `size` bytes from byte `n` on, to gather many at once."""
    return np.ndarray((len(data) - size + 1,), f"V{size}", data, strides=(1,))
