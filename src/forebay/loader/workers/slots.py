"""The memory through which workers hand over batches. A slot is reused once nothing views it."""

import os
import tempfile
import weakref
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, TypeAlias

import numpy as np

from forebay._kept import Kept
from forebay._mapping import Buffer, Memory, map_file
from forebay.usercode.pickling import load

Extents: TypeAlias = list[tuple[int, int]]  # Where each part of a pickle starts and stops.

# A user who keeps more batches than this gets copies, which hold no descriptor.
MOST_LENT = 8
MOST_BATCH_MAPS = 32  # A worker keeps so many. Mapping a slot costs as much as copying into it.
_ALIGNMENT = 64

_batch_maps = Kept(most_items=MOST_BATCH_MAPS)
_forks = 0


def _count_fork() -> None:
    global _forks
    _forks += 1


os.register_at_fork(before=_count_fork)


def map_for_batch(descriptor: int, size: int) -> Buffer | None:
    """The start of a slot, for a worker to make a batch in. None if it cannot have the room."""
    key = os.fstat(descriptor).st_ino, size
    if (mapped := _batch_maps.get(key)) is None and hasattr(os, "posix_fallocate"):
        with suppress(OSError):
            os.posix_fallocate(descriptor, 0, size)  # Or a lack of room would give SIGBUS later.
            mapped = map_file(descriptor, size, writable=True)
            _batch_maps.put(key, mapped)
    return mapped  # type: ignore[no-any-return]


def write_parts(
    descriptor: int, parts: Sequence[memoryview], maps: Sequence[Buffer] = ()
) -> Extents:
    """Write the parts in turn after `maps` of the file's start, but for those that lie in one."""
    extents = []
    at = max(map(len, maps), default=0)
    for part in parts:
        address = np.frombuffer(part, np.uint8).ctypes.data
        offsets = ((address - mapped.ctypes.data, len(mapped)) for mapped in maps)
        if starts := [offset for offset, size in offsets if 0 <= offset < size]:
            extents.append((starts[0], starts[0] + len(part)))
            continue
        at += -at % _ALIGNMENT
        extents.append((at, at + len(part)))
        while part:
            written = os.pwrite(descriptor, part, at)
            part = part[written:]
            at = at + written
    return extents


def end_of(extents: Extents) -> int:
    return max(stop for _, stop in extents)


class AnonymousFile:
    """Memory with no name to leave behind. It does not count against /dev/shm.

    It is closed with the last reference to this object.
    """

    def __init__(self, size: int = 0) -> None:
        if hasattr(os, "memfd_create"):
            self.descriptor = os.memfd_create("forebay")
        else:
            with tempfile.TemporaryFile() as file:
                self.descriptor = os.dup(file.fileno())
        weakref.finalize(self, os.close, self.descriptor).atexit = False
        os.ftruncate(self.descriptor, size)


class Slot(AnonymousFile):
    """The memory into which a worker writes one result."""

    mapped: Buffer = np.empty(0, np.uint8)


class Slots:
    """One pool's slots: those that are free, and those that the user's batches still view."""

    def __init__(self, in_flight: int) -> None:
        self._free: deque[Slot] = deque(maxlen=in_flight)
        self._lent: set[Slot] = set()
        self._most_lent = in_flight + MOST_LENT

    def take(self) -> Slot:
        try:
            return self._free.pop()
        except IndexError:
            return Slot()

    def give_back(self, slot: Slot) -> None:
        self._free.append(slot)

    def read(self, slot: Slot, extents: Extents) -> Any:
        size = end_of(extents)
        if size > len(slot.mapped):
            slot.mapped = map_file(slot.descriptor, size, writable=True)
        if len(self._lent) >= self._most_lent:
            parts = [slot.mapped[start:stop].copy() for start, stop in extents]
            self.give_back(slot)
            return load(parts)
        memory = Memory(slot.mapped.ctypes.data, size, True, slot.mapped)
        self._lent.add(slot)
        weakref.finalize(memory, _returned, weakref.ref(self), weakref.ref(slot), _forks)
        whole = np.asarray(memory)
        return load([whole[start:stop] for start, stop in extents])


def _returned(owner: "weakref.ref[Slots]", lent: "weakref.ref[Slot]", forks: int) -> None:
    if (slots := owner()) is not None and (slot := lent()) is not None:
        slots._lent.discard(slot)
        if forks == _forks:  # Otherwise a forked process may still be looking at the batch.
            slots.give_back(slot)
