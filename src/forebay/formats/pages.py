"""Read scattered rows of mapped files without waiting for one page after another."""

import ctypes
import mmap

import numpy as np
from numpy.typing import NDArray

from forebay._mapping import Buffer
from forebay.formats.ranged import records
from forebay.order.hashing import Indices

PROBES = 4  # So many rows tell whether a draw's pages are in memory.

_libc = ctypes.CDLL(None)
_libc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
_libc.mincore.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_char_p]


def mapped_records(data: Buffer, starts: Indices, size: int) -> NDArray[np.void]:
    page_in(data, starts, starts + size)
    return records(data, size)[starts]


def page_in(data: Buffer, starts: Indices, stops: Indices) -> None:
    """Make these ranges of a map quick to copy."""
    if not (filled := stops > starts).all():
        starts, stops = starts[filled], stops[filled]
    address, flag = data.ctypes.data, ctypes.create_string_buffer(1)

    def absent(start: int) -> bool:
        page = (address + start) & -mmap.PAGESIZE
        return not _libc.mincore(page, 1, flag) and not flag.raw[0] & 1

    if len(starts) > 1 and any(map(absent, starts[:: len(starts) // PROBES + 1].tolist())):
        # The disk then works on all of them at once.
        pages = (address + starts) & -mmap.PAGESIZE
        for page, size in set(zip(pages.tolist(), (address + stops - pages).tolist(), strict=True)):
            _libc.madvise(page, size, mmap.MADV_WILLNEED)
    # These loads overlap, and need no GIL. With the pages' addresses known to the CPU, the copies
    # that follow take half as long.
    data.take(starts), data.take(stops - 1)
