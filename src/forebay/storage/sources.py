"""Turn what the user calls a source (paths, URLs, globs, braces) into a listing."""

import os
import posixpath
from array import array
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any, TypeAlias
from urllib.parse import unquote

import numpy as np
import xxhash

from forebay._errors import SourceError
from forebay._progress import Progress
from forebay.storage.archives import Contents, bare, select, suffix, wrapper
from forebay.storage.files import (
    ID_BYTES,
    MEMBER_NUMBERS,
    WEB,
    File,
    Page,
    Place,
    decode,
    encode,
)
from forebay.storage.listing import Listing, Strings
from forebay.storage.local import find_local
from forebay.storage.patterns import GLOB, Filter, expand_braces
from forebay.storage.places import URL, Places, missing, split
from forebay.storage.shares import is_listed, resolve_within, warn_of_links

SourceLike: TypeAlias = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]
# Given keys, yields (the key's number, whether it names a file, some of the files found).
FindRemote: TypeAlias = Callable[[Place, Sequence[str]], Iterator[tuple[int, bool, Page]]]
ReadArchives: TypeAlias = Callable[[Sequence[File]], Iterable[Contents]]


def absolute(source: SourceLike) -> tuple[str, ...]:
    """The source's parts, in a form that means the same in another working directory."""
    parts = [source] if isinstance(source, str | os.PathLike) else list(source)
    if not parts or not all(isinstance(part, str | os.PathLike) and part for part in parts):
        odd = next((p for p in parts if not (isinstance(p, str | os.PathLike) and p)), parts)
        raise SourceError(f"a source is a path, a URL or a list of them, not {odd!r}.")
    texts = [os.fspath(part).removeprefix("file://") for part in parts]
    return tuple(t if URL.match(t) else os.path.abspath(os.path.expanduser(t)) for t in texts)


def describe(sources: Sequence[str]) -> str:
    place, key = split(sources[0])
    return place.url(key) + (f" and {len(sources) - 1} more" if len(sources) > 1 else "")


def list_sources(
    sources: Sequence[str],
    extensions: tuple[str, ...] | None,
    options: Mapping[str, Any],
    find_remote: FindRemote,
    read_archives: ReadArchives | None = None,
) -> Listing:
    """List afresh. Files in folders must have one of `extensions`; files named outright not.

    With `read_archives`, an archive that is named, and is not of `extensions`, is like a folder.
    """
    places = Places(options, os.urandom(8))
    origins = [_Origin(*places.locate(source)) for source in sources]
    with Progress(f"Listing {describe(sources)}", "files") as progress:
        search = _Search(extensions, find_remote, progress)
        if read_archives is not None:
            origins = [search.around(origin) for origin in origins]
        unresolved = [origin for origin in origins if not origin.keys]
        for _, group in groupby(unresolved, lambda origin: origin.place):
            search.resolve(list(group))
    return _sorted(origins if read_archives is None else search.unpack(origins, read_archives))


@dataclass
class _Origin:
    """One of the user's sources, and the files found for it."""

    place: Place
    key: str
    base: str = ""  # The folder that its names are relative to.
    passed_over: str = ""  # One file that was left out, for the error message.
    keys: list[bytes] = field(default_factory=list)
    versions: list[bytes] = field(default_factory=list)
    sizes: bytearray = field(default_factory=bytearray)
    ids: bytearray = field(default_factory=bytearray)
    named: list[int] = field(default_factory=list)  # The files asked for by name or by ending.
    inner: str = ""  # The rest of a path that leads into an archive.
    # The rest is for the members of one archive.
    archive: File | None = None
    members: bytes = b""
    folder: str | None = None  # Where class folders are, if that is not `base`.

    def pop(self, at: int) -> File:
        size = int(np.frombuffer(self.sizes[8 * at : 8 * at + 8], np.int64)[0])
        id = self.ids[ID_BYTES * at : ID_BYTES * (at + 1)].hex()
        del self.sizes[8 * at : 8 * at + 8], self.ids[ID_BYTES * at : ID_BYTES * (at + 1)]
        return File(self.place, decode(self.keys.pop(at)), size, decode(self.versions.pop(at)), id)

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


@dataclass
class _Search:
    extensions: tuple[str, ...] | None
    find_remote: FindRemote
    progress: Progress

    def resolve(self, origins: list[_Origin]) -> None:
        """Find the files of sources in one place."""
        self._search(origins)
        for origin in origins:
            if not origin.keys:
                raise self._nothing(origin, origin.key)

    def around(self, origin: _Origin) -> _Origin:
        """For a path such as `data.zip/train`, the archives that it leads into."""
        place, path = origin.place, bare(origin.place, origin.key)
        parts, query = path.split("/"), origin.key[len(path) :]
        for at in range(1, len(parts)):
            if suffix(place, parts[at - 1]):
                outer = _Origin(place, "/".join(parts[:at]) + query, inner="/".join(parts[at:]))
                self._search([outer])
                if outer.keys and len(outer.named) == len(outer.keys):
                    return outer
        return origin

    def unpack(self, origins: list[_Origin], read_archives: ReadArchives) -> list[_Origin]:
        """Replace each archive by an origin of its own."""
        taken = [self._take_archives(origin) for origin in origins]
        contents = iter(read_archives([archive for archives in taken for archive in archives]))
        found = []
        for origin, archives in zip(origins, taken, strict=True):
            inside = [self._members(origin, archive, next(contents)) for archive in archives]
            if not (filled := [each for each in (origin, *inside) if each.keys]):
                raise self._nothing(inside[0], inside[0].key)
            found += filled
        return found

    def _take_archives(self, origin: _Origin) -> list[File]:
        kept = (None,) if origin.inner else (None, *(self.extensions or ()))
        return [
            origin.pop(at)
            for at in reversed(origin.named)
            if suffix(origin.place, decode(origin.keys[at])) not in kept
        ]

    def _members(self, outer: _Origin, archive: File, contents: Contents) -> _Origin:
        place, path = outer.place, bare(outer.place, archive.key)
        inner = unquote(outer.inner) if place.scheme in WEB else outer.inner
        rows, base, passed_over = select(archive.url, contents, inner, self.extensions)
        names, table = [contents.names[at] for at in rows], contents.table[rows]
        top = base if inner or not names else wrapper(list(map(decode, names)))
        origin = _Origin(place, f"{path}/{inner}".rstrip("/"), f"{path}/{base}"[:-1], passed_over)
        origin.folder = f"{path}/{top}"[:-1]
        if archive.key != outer.key:  # One match of a pattern. With no folders in it, it is one.
            origin.base = outer.base
            if not any(b"/" in name[len(encode(top)) :] for name in names):
                origin.folder = outer.base
        prefix, salt = encode(f"{path}/"), archive.id.encode()
        origin.keys, origin.versions = [prefix + name for name in names], [b""] * len(names)
        origin.ids += b"".join(xxhash.xxh3_128_digest(salt + name) for name in names)
        origin.sizes += table[:, 0].tobytes()
        origin.archive, origin.members = archive, table[:, 1:].tobytes()
        return origin

    def _search(self, origins: list[_Origin]) -> None:
        """A literal path wins over a pattern."""
        kinds = self._collect([(origin, origin.key, Filter(self.extensions)) for origin in origins])
        for number, origin in enumerate(origins):
            if number in kinds:
                origin.base = _parent(origin.place, origin.key) if kinds[number] else origin.key
            else:
                self._expand(origin)

    def _expand(self, origin: _Origin) -> None:
        parts = origin.key.split("/")
        fixed = self._literal_parts(origin.place, parts)
        if fixed == len(parts):
            return
        origin.base = "/".join(parts[:fixed])
        targets = []
        for rest in expand_braces("/".join(parts[fixed:])):
            levels = rest.split("/")
            plain = [_is_glob(origin.place, level) for level in levels] + [True]
            key = "/".join(parts[:fixed] + levels[: plain.index(True)])
            glob = tuple(levels[plain.index(True) :])
            targets.append((origin, key, Filter(self.extensions, glob)))
        kinds = self._collect(targets)
        for number, (_, key, wanted) in enumerate(targets):
            if number not in kinds and not wanted.glob:  # A missing shard must not go unnoticed.
                raise self._nothing(origin, key)

    def _literal_parts(self, place: Place, parts: list[str]) -> int:
        """How many leading parts are no pattern. A real folder called `[a]` is none."""
        for at, part in enumerate(parts):
            if _is_glob(place, part) or "{" in part:
                folder = "/".join(parts[: at + 1])
                if place.local:
                    real = os.path.isdir(folder)
                else:
                    odd = at + 1 < len(parts) and "*" not in part and place.scheme not in WEB
                    real = odd and any(page for _, _, page in self.find_remote(place, [folder]))
                if not real:
                    return at
        return len(parts)

    def _collect(self, targets: list[tuple[_Origin, str, Filter]]) -> dict[int, bool]:
        """Add the targets' files to their origins. For those found, tell which name a file."""
        kinds = {}
        for number, named, page in self._find(targets):
            origin, key, wanted = targets[number]
            if page and not (named and wanted.glob):
                kinds[number] = named
                origin.add(page, key, None if named else wanted)
            self.progress.add(page.files)
        return kinds

    def _find(self, targets: list[tuple[_Origin, str, Filter]]) -> Iterator[tuple[int, bool, Page]]:
        place = targets[0][0].place
        if not place.local:
            yield from self.find_remote(place, [key for _, key, _ in targets])
            return
        for number, (origin, key, wanted) in enumerate(targets):
            for named, page in _find_here(origin, key, wanted):
                yield number, named, page

    def _nothing(self, origin: _Origin, key: str) -> SourceError:
        url = origin.place.url(key)
        if origin.place.scheme in WEB and origin.archive is None:
            return SourceError(
                f"found no file at {url}. Check its spelling. A web server has no listing, so "
                "for many files give a list of URLs, or a brace pattern such as {000..099}.jpg."
            )
        if key != origin.key or not origin.passed_over:
            return SourceError(missing(origin.place, key))
        kinds = f"files that end in {', '.join(self.extensions)}" if self.extensions else "files"
        return SourceError(
            f"found no matching file at {url}, only others such as {origin.passed_over}. In a "
            f"folder this reader takes {kinds}, unless hidden. Name others with a pattern such "
            "as folder/*.ext."
        )


def _find_here(origin: _Origin, key: str, wanted: Filter) -> Iterator[tuple[bool, Page]]:
    """In a share on its own node, the files that its server would list."""
    root, links = origin.place.bucket, list[str]()

    def keep(path: str, is_folder: bool) -> bool:
        if root and not is_listed(root, key, links, path, is_folder):
            return False
        if not (kept := wanted(path, is_folder)) and not is_folder:
            origin.passed_over = path
        return kept

    if not root or resolve_within(root, key):
        yield from find_local(key, keep)
        warn_of_links([f"{key}/{link}" for link in links])


def _is_glob(place: Place, part: str) -> bool:
    return place.scheme not in WEB and bool(GLOB.search(part))


def _parent(place: Place, key: str) -> str:
    return bare(place, key).rpartition("/")[0]


def _sorted(origins: list[_Origin]) -> Listing:
    """Name each file relative to its sources' common folder, and sort by name."""
    bases: dict[Place, list[list[str]]] = {}
    for origin in origins:
        bases.setdefault(origin.place, []).append(origin.base.split("/"))
    roots = {place: "/".join(posixpath.commonprefix(each)) for place, each in bases.items()}
    names: list[bytes] = []
    folders, numbers = [], array("i")
    for number, origin in enumerate(origins):
        root, local = roots[origin.place], origin.place.local
        skip = len(encode(root)) + bool(root or local)
        folder = origin.base if origin.folder is None else origin.folder
        relative = [key[skip:] for key in (*origin.keys, encode(f"{folder}/"))]
        if origin.place.scheme in WEB:
            # What follows the name of an archive is no part of a URL.
            path = origin.archive and bare(origin.place, origin.archive.key)
            edge = max(0, len(encode(path)) - skip) if path else 1 << 30
            relative = [
                encode(unquote(decode(name[:edge]).partition("?")[0])) + name[edge:]
                for name in relative
            ]
        folders.append(decode(relative.pop()).lstrip("/"))
        names += relative
        numbers.extend([number] * len(relative))
    ids = np.frombuffer(b"".join(origin.ids for origin in origins), f"V{ID_BYTES}")
    once = np.sort(np.unique(ids, return_index=True)[1]).tolist()  # Sources may overlap.
    # Folder by folder, so that a/ comes before a-b/ as class a comes before class a-b.
    order = sorted(once, key=lambda at: names[at].replace(b"/", b"\0"))
    keys = [key for origin in origins for key in origin.keys]
    versions = [version for origin in origins for version in origin.versions]
    members = None
    if any(origin.archive for origin in origins):
        rows = [
            origin.members or bytes(8 * MEMBER_NUMBERS * len(origin.keys)) for origin in origins
        ]
        members = np.frombuffer(b"".join(rows), np.int64).reshape(-1, MEMBER_NUMBERS)[order]
    return Listing(
        names=Strings([names[at] for at in order]),
        keys=Strings([keys[at] for at in order]),
        versions=Strings([versions[at] for at in order]),
        sizes=np.frombuffer(b"".join(origin.sizes for origin in origins), np.int64)[order],
        ids=ids[order].view(np.uint8).reshape(-1, ID_BYTES),
        origins=np.frombuffer(numbers, np.int32)[order],
        places=tuple(origin.place for origin in origins),
        folders=tuple(folders),
        archives=() if members is None else tuple(origin.archive for origin in origins),
        members=members,
    )
