"""The memory through which workers hand over batches. A slot is reused once nothing views it."""

import os
import weakref
from collections import deque
from typing import Any

import numpy as np

from forebay._mapping import Buffer, Memory, map_file
from forebay.usercode.pickling import Extents, anonymous_file, load

MOST_LENT = 8  # Past it the user is keeping batches, and gets copies, which hold no descriptor.

_forks = 0


def _count_fork() -> None:
    global _forks
    _forks += 1


os.register_at_fork(before=_count_fork)


class Slot:
    def __init__(self) -> None:
        self.descriptor = anonymous_file()
        self.mapped: Buffer = np.empty(0, np.uint8)
        weakref.finalize(self, os.close, self.descriptor).atexit = False


class Slots:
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
        size = extents[-1][1]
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
