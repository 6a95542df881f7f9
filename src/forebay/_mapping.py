"""Get memory cheaply: maps of files, huge pages for large reads, and a heap that stays.

The maps hold no file descriptor, so that thousands fit under `ulimit -n 256`.
"""

import ctypes
import functools
import io
import mmap
import os
import weakref
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Buffer: TypeAlias = NDArray[np.uint8]

libc = ctypes.CDLL(None, use_errno=True)
libc.mmap.restype = ctypes.c_void_p
libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64]
libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
libc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
_FAILED = ctypes.c_void_p(-1).value


class Memory:
    """Bytes at an address, for `np.asarray`. Every view of them keeps this, and `owner`, alive."""

    def __init__(self, address: int, size: int, writable: bool, owner: object = None) -> None:
        self.__array_interface__ = {
            "data": (address, not writable),
            "shape": (size,),
            "typestr": "|u1",
            "version": 3,
        }
        self.address = address
        self.size = size
        self._owner = owner


def map_file(descriptor: int, size: int, *, writable: bool = False, sparse: bool = False) -> Buffer:
    """Map a file until its last view is dropped. `sparse` turns the kernel's read-ahead off."""
    if not size:
        return np.empty(0, np.uint8)
    protection = mmap.PROT_READ | (mmap.PROT_WRITE if writable else 0)
    address = libc.mmap(None, size, protection, mmap.MAP_SHARED, descriptor, 0)
    if address == _FAILED:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    if sparse:
        libc.madvise(address, size, mmap.MADV_RANDOM)
    memory = Memory(address, size, writable)
    weakref.finalize(memory, libc.munmap, address, size).atexit = False  # Threads may be reading.
    return np.asarray(memory)


class _IntoHugePages(io.RawIOBase):
    """A file that asks for huge pages under the memory that it is read into."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        address = np.frombuffer(buffer, np.uint8).ctypes.data
        if hasattr(mmap, "MADV_HUGEPAGE"):
            libc.madvise(address & -mmap.PAGESIZE, len(buffer), mmap.MADV_HUGEPAGE)
        return os.readv(self._descriptor, [buffer])


def read_large(descriptor: int, size: int) -> bytes:
    """Read on from a file. Faulting new memory in 4 KB at a time would take most of the time."""
    return io.BufferedReader(_IntoHugePages(descriptor)).read(size)


@functools.cache
def keep_heap() -> None:
    """Have glibc keep some freed memory, and not fault it in again for each run of batches.

    It keeps twice as much as the largest block of under 32 MiB that it has unmapped.
    """
    bytes(31 << 20)
