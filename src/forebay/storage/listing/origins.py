"""Collect the files that sources give, and put them in order in one listing.

There may be millions, so nothing is kept as an object for each file for longer than the sort takes.
"""

import posixpath
from array import array
from collections import Counter
from collections.abc import Container, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import chain
from urllib.parse import unquote

import numpy as np
from numpy.typing import NDArray

from forebay.order.hashing import Indices
from forebay.storage.archives.contents import bare, suffix
from forebay.storage.files import ID_BYTES, MEMBER_NUMBERS, WEB, File, Page, Place, decode, encode
from forebay.storage.listing.listing import Listing, Strings, sort_key
from forebay.storage.listing.searches import SearchNotes
from forebay.storage.patterns import PathFilter

_ID = np.dtype(f"V{ID_BYTES}")


@dataclass
class SourceFiles:
    """One of the user's sources, and the files found for it.

    The code calls it an origin. Each archive that a source names becomes an origin of its own.
    """

    place: Place
    key: str
    number: int  # Its place in the user's list.
    base: str = ""  # The folder that its names are relative to.
    search: SearchNotes = field(default_factory=SearchNotes)
    keys: Strings = field(default_factory=Strings)
    versions: Strings = field(default_factory=Strings)
    sizes: bytearray = field(default_factory=bytearray)
    ids: bytearray = field(default_factory=bytearray)
    # A file that is asked for by name or by ending, and has one of the endings in `opens`, stands
    # for its members. It goes in `archives`, with the number of its request, and not in `keys`.
    opens: Container[str | None] = ()
    archives: list[tuple[File, int]] = field(default_factory=list)
    # A source asks for files once, or once for each name that its braces stand for. `requests`
    # holds the folder or glob of each request, or "" where it names a file. `asked_by` gives the
    # number of each file's request.
    requests: dict[int, str] = field(default_factory=dict)
    asked_by: "array[int]" = field(default_factory=lambda: array("i"))
    inner: str = ""  # The rest of a path that leads into an archive.
    # The rest is for the members of one archive.
    archive: File | None = None
    members: bytes = b""
    folder: str | None = None  # Where class folders are, if that is not `base`.

    def __bool__(self) -> bool:
        """Whether anything has been found."""
        return bool(self.keys or self.archives)

    def add(self, page: Page, folder: str, wanted: PathFilter | None, request: int) -> None:
        """Add those of a page's files that are `wanted`. With None, the page is a named file."""
        self.requests[request] = "" if wanted is None else "/".join([folder, *wanted.glob, ""])
        skip = len(folder) + bool(folder or self.place.local)
        pairs = zip(page.keys.split(b"\0"), page.versions.split(b"\0"), strict=True)
        for at, (key, version) in enumerate(pairs):
            path = decode(key)
            if wanted is not None and not wanted(path[skip:]):
                self.search.note_file(path[:skip], path[skip:], wanted)
                continue
            size = page.sizes[8 * at : 8 * at + 8]
            id = page.ids[ID_BYTES * at : ID_BYTES * (at + 1)]
            is_named = wanted is None or (wanted.glob and wanted.asks_for(path[skip:]))
            if is_named and suffix(self.place, path) in self.opens:
                self.archives.append((Page(key, version, size, id).only_file(self.place), request))
            else:
                self.asked_by.append(request)
                self.keys.append(key)
                self.versions.append(version)
                self.sizes += size
                self.ids += id


def as_listing(origins: list[SourceFiles]) -> Listing:
    """Name files relative to the sources' common folder, and order them. Empties the origins."""
    bases: dict[Place, list[list[str]]] = {}
    for origin in origins:
        bases.setdefault(origin.place, []).append(origin.base.split("/"))
    roots = {place: "/".join(posixpath.commonprefix(each)) for place, each in bases.items()}
    counts = [len(origin.keys) for origin in origins]

    def prefix(origin: SourceFiles, folder: str | None = None) -> str:
        key = encode(f"{origin.base if folder is None else folder}/")
        return decode(next(_relative(origin, roots, [key]))).lstrip("/")

    ids = np.frombuffer(_joined([origin.ids for origin in origins]), _ID)
    order, names, by_name = _in_order(origins, roots, ids)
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
        folders=tuple(prefix(origin, origin.folder) for origin in origins),
        bases=tuple(map(prefix, origins)),
        by_name=by_name,
        archives=() if members is None else tuple(origin.archive for origin in origins),
        members=members,
        searches=tuple(origin.search for origin in origins),
    )


def _relative(
    origin: SourceFiles, roots: dict[Place, str], keys: Iterable[bytes]
) -> Iterator[bytes]:
    """Turn an origin's keys into names relative to the common folder of its place's sources."""
    root = roots[origin.place]
    skip = len(encode(root)) + bool(root or origin.place.local)
    names = (key[skip:] for key in keys)
    if origin.place.scheme not in WEB:
        return names
    # What follows the name of an archive is no part of a URL.
    path = origin.archive and bare(origin.place, origin.archive.key)
    edge = max(0, len(encode(path)) - skip) if path else 1 << 30
    return (encode(unquote(decode(name[:edge]).partition("?")[0])) + name[edge:] for name in names)


def _in_order(
    origins: list[SourceFiles], roots: dict[Place, str], ids: NDArray[np.void]
) -> tuple[Indices, Strings, bool]:
    """The files' order, their names in that order, and whether that is each once by name."""
    each = (_relative(origin, roots, map(bytes, origin.keys.encoded())) for origin in origins)
    names = np.fromiter(map(sort_key, chain.from_iterable(each)), object, len(ids))
    order = names.argsort(stable=True)
    by_name = True
    if len(origins) > 1 or len(origins[0].requests) > 1:
        turns = np.concatenate(
            [np.array(origin.asked_by, np.int64) | origin.number << 32 for origin in origins]
        )
        ranks = turns[order].argsort(stable=True)
        if _any_repeated(ids):
            ranks = ranks[_not_overlapping(origins, ids, order[ranks])]
        by_name = bool((np.diff(ranks) > 0).all()) and not _any_repeated(ids[order[ranks]])
        order = order[ranks]
    return order, Strings(names[at].replace(b"\0", b"/") for at in order.data), by_name


def _any_repeated(ids: NDArray[np.void]) -> bool:
    halves = np.sort(ids.view(np.uint64)[::2])
    return bool((halves[1:] == halves[:-1]).any())


def _not_overlapping(
    origins: list[SourceFiles], ids: NDArray[np.void], order: Indices
) -> list[bool]:
    """Which places of `order` stay, where a file was found more than once.

    A file comes as often as its name, its folder or its glob is repeated. Different patterns that
    happen to match one file give it once.
    """
    requests = [origin.requests[number] for origin in origins for number in origin.asked_by]
    asked = Counter[tuple[bytes, str]]()
    given = Counter[bytes]()
    stays = []
    for at in order.tolist():
        file = ids[at].tobytes()
        asked[file, requests[at]] += 1
        stays.append(asked[file, requests[at]] > given[file])
        given[file] += stays[-1]
    return stays


def _joined(parts: list[bytearray]) -> bytearray:
    return parts[0] if len(parts) == 1 else bytearray().join(parts)


def _moved(parts: list[Strings], order: Indices) -> Strings:
    """Join the parts' strings in this order, and empty the parts to free their memory."""
    whole = parts[0] if len(parts) == 1 else Strings(chain(*(part.encoded() for part in parts)))
    moved = whole.subset(order)
    for part in parts:
        part.clear()
    return moved
