"""An entry's file: the payload, then a trailer with a mark, the length and a checksum."""

import os
import struct
from collections.abc import Iterable, Sequence
from io import BufferedReader
from typing import IO, TYPE_CHECKING, Any

import xxhash

if TYPE_CHECKING:
    from forebay._mapping import Buffer

Part = bytes | memoryview
Parts = Sequence[Part]  # An entry's bytes, in pieces.

FORMAT = 1
_MARK = b"forebay%d" % FORMAT
TRAILER = struct.Struct("<8sQQ")
LARGE_ENTRY = 32 << 20  # From this size on, the C library takes new memory for each copy.
LARGE_PART = 2 << 20
MOST_PARTS_AT_ONCE = 512  # Systems limit how many one call may write.


def mapped_payload(stream: IO[bytes], size: int) -> "Buffer":
    from forebay._mapping import map_file  # The fetcher starts sooner without NumPy.

    return map_file(stream.fileno(), size)


def copied_payload(stream: BufferedReader, size: int) -> bytes:
    if size < LARGE_ENTRY:
        return stream.read(size)
    from forebay._mapping import read_large

    return read_large(stream.fileno(), size)


def writable_payload(stream: BufferedReader, size: int) -> memoryview:
    import numpy as np

    data = np.empty(size, np.uint8).data
    stream.readinto(data)
    return data


def write_with_trailer(descriptor: int, name: str, parts: Iterable[Part]) -> None:
    """Small parts wait for the next, so that most entries take one system call."""
    checksum = _checksum(name)
    size = 0
    waiting: list[Part] = []
    for part in parts:
        checksum.update(part)
        size += len(part)
        waiting.append(part)
        if len(part) >= LARGE_PART or len(waiting) == MOST_PARTS_AT_ONCE:
            _write_all(descriptor, waiting)
            waiting = []
    _write_all(descriptor, [*waiting, TRAILER.pack(_MARK, size, checksum.intdigest())])


def _write_all(descriptor: int, parts: Parts) -> None:
    written = os.writev(descriptor, parts)
    for part in parts:  # A disk that fills up takes only some, and tells why at the next write.
        while written < len(part):
            written += os.write(descriptor, memoryview(part)[written:])
        written -= len(part)


def _checksum(name: str) -> xxhash.xxh3_64:
    return xxhash.xxh3_64(name.encode())  # With the name, so that a swapped entry fails too.


def trailer_of(name: str, parts: Sequence[Any]) -> bytes:
    checksum = _checksum(name)
    for part in parts:
        checksum.update(part)
    return TRAILER.pack(_MARK, sum(map(len, parts)), checksum.intdigest())
