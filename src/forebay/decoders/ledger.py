"""The JPEGs that have decoded to their end with no complaint, so that next time it may stop early.

Damage often shows only at a JPEG's end, which is why the first decode goes all the way. The pixels
are the same either way, so forgetting a file costs only time.
"""

import mmap

import xxhash

LEDGER_BYTES = 16 << 20  # Four bytes a file: room for most of three million.

_slots: memoryview | None = None


def share_ledger(descriptor: int) -> None:
    """Keep the ledger in this file of `LEDGER_BYTES` zeros, with all the processes that map it."""
    global _slots
    _slots = memoryview(mmap.mmap(descriptor, LEDGER_BYTES)).cast("I")


def fingerprint(data: bytes, name: str) -> int:
    # With the name, a benchmark of repeated files is no faster than one of real files.
    seed = xxhash.xxh3_64_intdigest(name.encode(errors="surrogateescape"))
    return xxhash.xxh3_64_intdigest(data, seed)


def is_sound(mark: int) -> bool:
    return _slots is not None and _slots[mark % len(_slots)] == mark >> 32 | 1


def note_sound(mark: int) -> None:
    global _slots
    if _slots is None:
        _slots = memoryview(mmap.mmap(-1, LEDGER_BYTES)).cast("I")
    if not _slots[mark % len(_slots)]:  # In a shuffle, keeping what came first hits most.
        _slots[mark % len(_slots)] = mark >> 32 | 1
