"""A frozen list of files, held as arrays."""

from array import array
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import xxhash
from numpy.typing import NDArray

from forebay.order.hashing import Indices
from forebay.storage.files import ID_BYTES, MEMBER_NUMBERS, File, Member, Place, decode, encode
from forebay.storage.listing.searches import SearchNotes


class Strings:
    """Many short strings in one buffer, so that a forked process does not copy them by reading."""

    def __init__(self, items: Iterable[bytes | bytearray] = ()) -> None:
        self.clear()
        for item in items:
            self.append(item)

    @classmethod
    def cut(cls, buffer: bytes, lengths: Indices) -> "Strings":
        strings = cls()
        strings.buffer += buffer
        strings._edges.frombytes(np.cumsum(lengths, dtype=np.int64).tobytes())
        return strings

    def clear(self) -> None:
        self.buffer = bytearray()
        self._edges = array("q", [0])

    def append(self, item: bytes | bytearray) -> None:
        self.buffer += item
        self._edges.append(len(self.buffer))

    def __len__(self) -> int:
        return len(self._edges) - 1

    @property
    def offsets(self) -> Indices:
        return np.frombuffer(self._edges, np.int64)

    def encoded(self, indices: Indices | None = None) -> Iterator[bytearray]:
        buffer = self.buffer
        edges = self._edges
        numbers = range(len(self)) if indices is None else np.ascontiguousarray(indices).data
        return (buffer[edges[at] : edges[at + 1]] for at in numbers)

    def take(self, indices: Indices) -> list[str]:
        starts = self.offsets[indices].tolist()
        stops = self.offsets[indices + 1].tolist()
        return [decode(self.buffer[start:stop]) for start, stop in zip(starts, stops, strict=True)]

    def subset(self, indices: Indices) -> "Strings":
        return Strings(self.encoded(indices))

    def __iter__(self) -> Iterator[str]:
        return map(decode, self.encoded())


def sort_key(name: bytes | bytearray) -> bytes:
    """Sorts folder by folder, so that a/ comes before a-b/ as class a comes before class a-b."""
    return bytes(name).replace(b"/", b"\0")


@dataclass(frozen=True, eq=False)
class Listing:
    """Files in the order in which the sources name them. Those of a folder or glob go by name."""

    names: Strings  # Relative to the source.
    keys: Strings
    versions: Strings
    sizes: Indices
    ids: NDArray[np.uint8]  # One row a file.
    origins: NDArray[np.int32]  # Which of the user's sources gave each file.
    places: tuple[Place, ...]  # One for each of those sources.
    # For each source, the part of the names above its class folders: "" or ending in "/".
    folders: tuple[str, ...]
    # For each source, the part of the names that they would lack if it were read alone.
    bases: tuple[str, ...]
    # False if the sources name the files in another order than that of their names, or repeat some.
    by_name: bool
    archives: tuple[File | None, ...] = ()  # One for each source, if any source is an archive.
    members: NDArray[np.int64] | None = None  # For each file, a row of `Member`'s numbers.
    searches: tuple[SearchNotes, ...] = ()  # One for each source, or none if that is not known.

    def __len__(self) -> int:
        return len(self.sizes)

    @cached_property
    def digest(self) -> str:
        """A hash of the names and sizes, so a copy of the files elsewhere has the same one."""
        digest = xxhash.xxh3_128(self.names.buffer)
        digest.update(self.names.offsets.astype("<i8", copy=False).data)
        digest.update(np.ascontiguousarray(self.sizes, "<i8").data)
        return digest.hexdigest()

    @property
    def total_size(self) -> int:
        return int(self.sizes.sum())

    @property
    def remote(self) -> bool:
        return not all(place.local for place in self.places)

    @property
    def cache_ids(self) -> bytes:
        """The ids that begin the names of these files' cache entries."""
        archives = "".join(archive.id for archive in self.archives if archive is not None)
        return self.ids.tobytes() + bytes.fromhex(archives)

    def name_order(self) -> Indices:
        """The numbers of the files in the order of their names, with repeated files left out."""
        if self.by_name:
            return np.arange(len(self))
        firsts = np.sort(np.unique(self.ids, axis=0, return_index=True)[1])
        names = np.fromiter(map(sort_key, self.names.encoded(firsts)), object, len(firsts))
        return firsts[names.argsort(stable=True)]

    def in_name_order(self) -> "Listing":
        return self if self.by_name else replace(self.subset(self.name_order()), by_name=True)

    def subset(self, indices: Indices) -> "Listing":
        return replace(
            self,
            names=self.names.subset(indices),
            keys=self.keys.subset(indices),
            versions=self.versions.subset(indices),
            sizes=self.sizes[indices],
            ids=self.ids[indices],
            origins=self.origins[indices],
            members=None if self.members is None else self.members[indices],
        )

    def without(self, numbers: Sequence[int] | Indices) -> "Listing":
        return self.subset(np.delete(np.arange(len(self)), numbers))

    def holding(
        self, names: Sequence[str], files: Sequence[File], origins: Sequence[int]
    ) -> "Listing":
        """A listing of other files, which belong to the same sources."""
        ids = bytes.fromhex("".join(file.id for file in files))
        numbers = [file.member[1:] if file.member else (0,) * MEMBER_NUMBERS for file in files]
        return replace(
            self,
            names=Strings(map(encode, names)),
            keys=Strings([encode(file.key) for file in files]),
            versions=Strings([encode(file.version) for file in files]),
            sizes=np.array([file.size for file in files], np.int64),
            ids=np.frombuffer(ids, np.uint8).reshape(-1, ID_BYTES),
            origins=np.array(origins, np.int32),
            members=None if self.members is None else np.array(numbers, np.int64),
        )

    def name(self, number: int) -> str:
        return self.names.take(np.array([number]))[0]

    def under_source(self, name: str, origin: int) -> str:
        """The part of a file's name that it would have if its own source were read alone."""
        return name[len(self.bases[origin]) :]

    def first_files(self) -> Iterator[tuple[int, int]]:
        """The number of each source that gave files, and the number of its first file."""
        origins, firsts = np.unique(self.origins, return_index=True)
        return zip(origins.tolist(), firsts.tolist(), strict=True)

    def file(self, number: int) -> File:
        return self.files(np.array([number]))[0]

    def all_files(self) -> list[File]:
        return self.files(np.arange(len(self)))

    def files(self, indices: Indices) -> list[File]:
        origins = self.origins[indices].tolist()
        files = list(
            map(
                File,
                [self.places[origin] for origin in origins],
                self.keys.take(indices),
                self.sizes[indices].tolist(),
                self.versions.take(indices),
                [row.tobytes().hex() for row in self.ids[indices]],
            )
        )
        if self.members is not None:
            for at, numbers in enumerate(self.members[indices].tolist()):
                if (archive := self.archives[origins[at]]) is not None:
                    _, key, size, _, id, _ = files[at]
                    files[at] = archive.holding(key, size, id, Member(archive, *numbers))
        return files
