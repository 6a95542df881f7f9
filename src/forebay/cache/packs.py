"""Files that hold many small entries, each of which would otherwise take a disk block.

A pack begins with a table of slots: a hash of an entry's name, its offset and its size. Entries
are appended first and their slots after, so a killed writer leaves only bytes that no slot names.
Readers take no lock. They verify each entry by its trailer, as if it were a file of its own.
"""

import os
import struct
from collections.abc import Mapping
from contextlib import suppress
from io import FileIO

import xxhash

from forebay.cache.locks import open_locked
from forebay.cache.space import Space

LARGEST_PACKED = 16 << 10  # A larger entry wastes under a fifth of the blocks of its own file.
NEIGHBOURS = 64  # How many entries callers should give one pack. It has slots for twice as many.
_SLOT = struct.Struct("<8sIH2x")
_TABLE_BYTES = 2 * NEIGHBOURS * _SLOT.size


def read_pack(path: str, names: Mapping[int, str]) -> list[tuple[int, bytearray]]:
    """The entries of these names that the pack has, by number, with their trailers."""
    found = []
    with suppress(OSError), FileIO(path) as stream:
        descriptor = stream.fileno()
        ours = os.fstat(descriptor).st_uid == os.getuid()
        table = os.pread(descriptor, _TABLE_BYTES, 0) if ours else b""
        for number, name in names.items():
            # The last slot of a name counts: the entry of an earlier one was damaged.
            if 0 <= (at := table.rfind(_tag(name))) <= len(table) - _SLOT.size:
                _, start, size = _SLOT.unpack_from(table, at)
                found.append((number, bytearray(os.pread(descriptor, size, start))))
    return found


def append_to_pack(path: str, entries: Mapping[str, bytes], space: Space) -> bool:
    """Add these entries, unless the pack is full or stays locked, or the cache has no room."""
    if not os.path.exists(path):  # Reserve its first block before it is made.
        if not space.reserve(path, _TABLE_BYTES):
            return False
        os.makedirs(os.path.dirname(path), exist_ok=True)
    with open_locked(path) as (descriptor, locked):
        end = max(os.fstat(descriptor).st_size, _TABLE_BYTES)
        taken = len(os.pread(descriptor, _TABLE_BYTES, 0).rstrip(b"\0"))
        taken += -taken % _SLOT.size
        slots = b""
        stop = end
        for name, entry in entries.items():
            slots += _SLOT.pack(_tag(name), stop, len(entry))
            stop += len(entry)
        if not locked or taken + len(slots) > _TABLE_BYTES or not space.reserve(path, stop, end):
            return False
        os.pwrite(descriptor, b"".join(entries.values()), end)
        os.pwrite(descriptor, slots, taken)
    return True


def _tag(name: str) -> bytes:
    return xxhash.xxh3_64_digest(name.encode())
