"""Collect the files that sources give, and sort them into one listing.

There may be millions, so nothing is kept as an object for each file for longer than the sort takes.
"""

import posixpath
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import chain
from urllib.parse import unquote

import numpy as np
from numpy.typing import NDArray

from forebay.order.hashing import Indices
from forebay.storage.archives import bare
from forebay.storage.files import ID_BYTES, MEMBER_NUMBERS, WEB, File, Page, Place, decode, encode
from forebay.storage.listing import Listing, Strings
from forebay.storage.patterns import Filter

_ID = np.dtype(f"V{ID_BYTES}")


@dataclass
class Origin:
    """One of the user's sources, and the files found for it."""

    place: Place
    key: str
    base: str = ""  # The folder that its names are relative to.
    passed_over: str = ""  # One file that was left out, for the error message.
    keys: Strings = field(default_factory=Strings)
    versions: Strings = field(default_factory=Strings)
    sizes: bytearray = field(default_factory=bytearray)
    ids: bytearray = field(default_factory=bytearray)
    named: list[int] = field(default_factory=list)  # The files asked for by name or by ending.
    inner: str = ""  # The rest of a path that leads into an archive.
    # The rest is for the members of one archive.
    archive: File | None = None
    members: bytes = b""
    folder: str | None = None  # Where class folders are, if that is not `base`.

    def remove(self, numbers: list[int]) -> list[File]:
        if not numbers:
            return []
        gone = np.array(numbers)
        sizes, ids = np.frombuffer(self.sizes, np.int64), np.frombuffer(self.ids, _ID)
        files = zip(self.keys.take(gone), sizes[gone], self.versions.take(gone), strict=True)
        removed = [
            File(self.place, key, int(size), version, id.tobytes().hex())
            for (key, size, version), id in zip(files, ids[gone], strict=True)
        ]
        rest = np.delete(np.arange(len(sizes)), gone)
        self.keys, self.versions = self.keys.subset(rest), self.versions.subset(rest)
        self.sizes, self.ids = bytearray(sizes[rest].tobytes()), bytearray(ids[rest].tobytes())
        return removed

    def add(self, page: Page, folder: str, wanted: Filter | None) -> None:
        skip = len(folder) + bool(folder or self.place.local)
        pairs = zip(page.keys.split(b"\0"), page.versions.split(b"\0"), strict=True)
        for at, (key, version) in enumerate(pairs):
            if wanted is None or wanted(decode(key)[skip:]):
                if wanted is None or (wanted.glob and wanted.asks_for(decode(key)[skip:])):
                    self.named.append(len(self.keys))
                self.keys.append(key)
                self.versions.append(version)
                self.sizes += page.sizes[8 * at : 8 * at + 8]
                self.ids += page.ids[ID_BYTES * at : ID_BYTES * (at + 1)]
            else:
                self.passed_over = decode(key)[skip:]


def as_listing(origins: list[Origin]) -> Listing:
    """Name each file relative to its sources' common folder, and sort by name. Empties them."""
    bases: dict[Place, list[list[str]]] = {}
    for origin in origins:
        bases.setdefault(origin.place, []).append(origin.base.split("/"))
    roots = {place: "/".join(posixpath.commonprefix(each)) for place, each in bases.items()}
    counts, folders = [len(origin.keys) for origin in origins], []
    for origin in origins:
        folder = encode(f"{origin.base if origin.folder is None else origin.folder}/")
        folders.append(decode(next(_relative(origin, roots, iter([folder])))).lstrip("/"))
    ids = np.frombuffer(_joined([origin.ids for origin in origins]), _ID)
    order, names = _by_name(origins, roots, _firsts(ids))
    members = None
    if any(origin.archive for origin in origins):
        rows = [
            origin.members or bytes(8 * MEMBER_NUMBERS * len(origin.keys)) for origin in origins
        ]
        members = np.frombuffer(b"".join(rows), np.int64).reshape(-1, MEMBER_NUMBERS)[order]
    return Listing(
        names=names,
        keys=_moved([origin.keys for origin in origins], order),
        versions=_moved([origin.versions for origin in origins], order),
        sizes=np.frombuffer(_joined([origin.sizes for origin in origins]), np.int64)[order],
        ids=ids[order].view(np.uint8).reshape(-1, ID_BYTES),
        origins=np.repeat(np.arange(len(origins), dtype=np.int32), counts)[order],
        places=tuple(origin.place for origin in origins),
        folders=tuple(folders),
        archives=() if members is None else tuple(origin.archive for origin in origins),
        members=members,
    )


def _relative(origin: Origin, roots: dict[Place, str], keys: Iterator[bytes]) -> Iterator[bytes]:
    root = roots[origin.place]
    skip = len(encode(root)) + bool(root or origin.place.local)
    names = (key[skip:] for key in keys)
    if origin.place.scheme not in WEB:
        return names
    # What follows the name of an archive is no part of a URL.
    path = origin.archive and bare(origin.place, origin.archive.key)
    edge = max(0, len(encode(path)) - skip) if path else 1 << 30
    return (encode(unquote(decode(name[:edge]).partition("?")[0])) + name[edge:] for name in names)


def _firsts(ids: NDArray[np.void]) -> Indices | None:
    """Where each file first stands, if sources overlap."""
    halves = np.sort(ids.view(np.uint64)[::2])
    return np.sort(np.unique(ids, True)[1]) if (halves[1:] == halves[:-1]).any() else None


def _by_name(
    origins: list[Origin], roots: dict[Place, str], kept: Indices | None
) -> tuple[Indices, Strings]:
    """Folder by folder, so that a/ comes before a-b/ as class a comes before class a-b."""
    each = (_relative(origin, roots, map(bytes, origin.keys.encoded())) for origin in origins)
    marked = (name.replace(b"/", b"\0") for name in chain.from_iterable(each))
    names = np.fromiter(marked, object, sum(len(origin.keys) for origin in origins))
    order = names.argsort(stable=True) if kept is None else kept[names[kept].argsort(stable=True)]
    return order, Strings(names[at].replace(b"\0", b"/") for at in order.data)


def _joined(parts: list[bytearray]) -> bytearray:
    return parts[0] if len(parts) == 1 else bytearray().join(parts)


def _moved(parts: list[Strings], order: Indices) -> Strings:
    whole = parts[0] if len(parts) == 1 else Strings(chain(*(part.encoded() for part in parts)))
    moved = whole.subset(order)
    for part in parts:
        part.clear()
    return moved
