"""Gather scattered rows from many blocks at once. Pages on a disk are read in parallel."""

import mmap
import resource
from collections.abc import Hashable, Mapping, Sequence
from functools import lru_cache
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from forebay._mapping import Buffer, Memory, keep_heap, libc
from forebay.fetch.ranged import records
from forebay.formats.base import Columns, Rows
from forebay.kernel.jobs import copy_ranges, gather_records
from forebay.order.hashing import Indices

T = TypeVar("T", bound=Hashable)

PROBES = 4  # This many rows are tested to tell whether a draw's pages are in memory.
_THIS_THREAD = getattr(resource, "RUSAGE_THREAD", resource.RUSAGE_SELF)


class DenseRows(Rows):
    """Rows that, if every column is a plain array, are copied once, straight into a batch."""

    length: int

    def __len__(self) -> int:
        return self.length

    def offer(self, arrays: Mapping[str, NDArray[Any]], sparse: bool = False) -> None:
        """Let `gather` use these columns, if they are all contiguous."""
        if arrays and all(array.flags.c_contiguous and array.size for array in arrays.values()):
            self._offered = arrays
            self._extents = np.array([(a.ctypes.data, a.nbytes) for a in arrays.values()])
            self.kind = shared(tuple((name, a.dtype, a.shape[1:]) for name, a in arrays.items()))
            self._sparse = sparse

    def gather(self, parts: Sequence["DenseRows"], which: Indices, rows: Indices) -> Columns:
        if (rows >= np.array([len(part) for part in parts])[which]).any():
            raise IndexError("a row lies outside its block")
        addresses, sizes = np.array([part._extents for part in parts]).T
        memory, low = spanning(addresses, sizes, parts)
        columns = Columns()
        for (name, array), starts in zip(self._offered.items(), addresses - low, strict=True):
            size = array.nbytes // len(array)
            at = starts[which] + rows * size
            if self._sparse:
                page_in(memory, at, at + size)
            found = _gathered(memory, at, size).view(array.dtype)
            columns[name] = found.reshape(len(rows), *array.shape[1:])
        return columns


@lru_cache(64)
def shared(kind: T) -> T:
    """One object for equal ones, so that blocks are quickly seen to be alike."""
    return kind


def spanning(addresses: Indices, sizes: Indices, owner: object) -> tuple[Buffer, int]:
    """One array over all these pieces of memory, and its address. Never read between them."""
    low = int(addresses.min())
    return np.asarray(Memory(low, int((addresses + sizes).max()) - low, False, owner)), low


def mapped_records(data: Buffer, starts: Indices, size: int) -> NDArray[np.void]:
    page_in(data, starts, starts + size)
    return _gathered(data, starts, size)


def _gathered(data: Buffer, starts: Indices, size: int) -> NDArray[np.void]:
    found = gather_records(data, starts, size)
    return records(data, size)[starts] if found is None else found


def page_in(data: Buffer, starts: Indices, stops: Indices) -> None:
    """If these ranges of a map are not in memory, have the disk read them all at once."""
    if not (filled := stops > starts).all():
        starts = starts[filled]
        stops = stops[filled]
    if len(starts) > 1 and _are_absent(data, starts[:: len(starts) // PROBES + 1]):
        address = data.ctypes.data
        pages = (address + starts) & -mmap.PAGESIZE
        for page, size in set(zip(pages.tolist(), (address + stops - pages).tolist(), strict=True)):
            libc.madvise(page, size, mmap.MADV_WILLNEED)


def _are_absent(data: Buffer, places: Indices) -> bool:
    """Whether touching these bytes reads from a disk. `mincore` says no for another user's file."""
    before = resource.getrusage(_THIS_THREAD).ru_majflt
    data.take(places)
    return resource.getrusage(_THIS_THREAD).ru_majflt > before


def copies(data: Buffer, starts: Indices, stops: Indices) -> list[bytes]:
    page_in(data, starts, stops)
    keep_heap()
    return copy_ranges(data, starts, stops)
