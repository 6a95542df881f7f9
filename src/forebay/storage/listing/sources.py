"""Turn what the user calls a source (paths, URLs, globs, braces) into a listing."""

import os
import posixpath
from array import array
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import wraps
from itertools import filterfalse, groupby
from typing import Any, ParamSpec, TypeAlias, TypeVar
from urllib.parse import unquote

import numpy as np
import xxhash

from forebay._errors import SourceError
from forebay._progress import Progress
from forebay.storage.archives.contents import (
    ARCHIVES,
    ArchiveMembers,
    archives_above,
    bare,
    select,
    wrapper,
)
from forebay.storage.files import (
    WEB,
    File,
    Page,
    Place,
    decode,
    encode,
)
from forebay.storage.listing.listing import Listing, Strings
from forebay.storage.listing.origins import SourceFiles, as_listing
from forebay.storage.listing.searches import SearchNotes
from forebay.storage.local import find_local
from forebay.storage.patterns import GLOB, PART_FILES, PathFilter, expand_braces
from forebay.storage.places import Places, missing, split
from forebay.storage.shares import is_listed, link_error, resolve_within
from forebay.storage.spelling import respell

SourceLike: TypeAlias = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]
# Given keys, yields (the key's number, whether it names a file, some of the files found).
FindRemote: TypeAlias = Callable[[Place, Sequence[str]], Iterator[tuple[int, bool, Page]]]
ReadArchives: TypeAlias = Callable[[Sequence[File]], Iterable[ArchiveMembers]]
# A key to look at, the source that its files go to, and which of them are wanted.
_Target: TypeAlias = tuple[SourceFiles, str, PathFilter]

P = ParamSpec("P")
T = TypeVar("T")

RESTARTS = 2  # How often a fetcher that dies is replaced during one call or listing.


class Interrupted(SourceError):
    """The process that was finding files has died, so the listing has to begin again."""


def restarting(find: Callable[P, T]) -> Callable[P, T]:
    """Wrap `find` so that it begins again when it is `Interrupted`."""

    @wraps(find)
    def call(*arguments: P.args, **options: P.kwargs) -> T:
        for _ in range(RESTARTS):
            with suppress(Interrupted):
                return find(*arguments, **options)
        return find(*arguments, **options)

    return call


def absolute(source: SourceLike) -> tuple[str, ...]:
    """The source's parts, in a form that means the same in another working directory."""
    parts = [source] if isinstance(source, str | os.PathLike) else list(source)
    wrong = [part for part in parts if not (isinstance(part, str | os.PathLike) and part)]
    if wrong or not parts:
        odd = wrong[0] if wrong else parts
        shown = repr(odd) if not odd or isinstance(odd, int) else f"a {type(odd).__name__} object"
        raise SourceError(f"a source is a path, a URL or a list of them, not {shown}.")
    return tuple(respell(os.fspath(part)) for part in parts)


def describe(sources: Sequence[str]) -> str:
    place, key = split(sources[0])
    return place.url(key) + (f" and {len(sources) - 1} more" if len(sources) > 1 else "")


@restarting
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
    opens = set(ARCHIVES).difference(extensions or ()) if read_archives else ()
    origins = [
        SourceFiles(*places.locate(source), number, opens=opens)
        for number, source in enumerate(sources)
    ]
    with Progress(f"Listing {describe(sources)}", "files") as progress:
        finder = _SourceFinder(extensions, find_remote, progress)
        if read_archives:
            origins = list(map(finder.around, origins))
        for _, group in groupby(filterfalse(None, origins), lambda origin: origin.place):
            finder.resolve(list(group))
    return as_listing(finder.unpack(origins, read_archives) if read_archives else origins)


@dataclass
class _SourceFinder:
    """Finds the files of each source for one listing, on a disk, in a store or in archives."""

    extensions: tuple[str, ...] | None
    find_remote: FindRemote
    progress: Progress

    def resolve(self, origins: list[SourceFiles]) -> None:
        """Find the files of sources in one place."""
        self._search(origins)
        for origin in origins:
            if not origin:
                raise self._nothing(origin, origin.key)

    def around(self, origin: SourceFiles) -> SourceFiles:
        """For a path such as `data.zip/train`, the archives that it leads into."""
        for key, inner in archives_above(origin.place, origin.key):
            opens = ARCHIVES if inner else origin.opens
            outer = SourceFiles(origin.place, key, origin.number, opens=opens, inner=inner)
            self._search([outer])
            if outer and not (inner and outer.keys):  # A folder may be named like an archive.
                return outer
        return origin

    def unpack(self, origins: list[SourceFiles], read_archives: ReadArchives) -> list[SourceFiles]:
        """Replace each archive by an origin of its own."""
        contents = iter(read_archives([file for each in origins for file, _ in each.archives]))
        found = []
        for origin in origins:
            inside = [self._members(origin, *each, next(contents)) for each in origin.archives]
            if not (filled := [each for each in (origin, *inside) if each.keys]):
                raise self._nothing(inside[0], inside[0].key)
            found += filled
        return found

    def _members(
        self, outer: SourceFiles, archive: File, request: int, contents: ArchiveMembers
    ) -> SourceFiles:
        place = outer.place
        path = bare(place, archive.key)
        inner = unquote(outer.inner) if place.scheme in WEB else outer.inner
        rows, base = select(archive.url, contents, inner, self.extensions)
        names = [contents.names[at] for at in rows]
        table = contents.table[rows]
        top = base if inner or not names else wrapper(list(map(decode, names)))
        key = f"{path}/{inner}".rstrip("/")
        origin = SourceFiles(place, key, outer.number, f"{path}/{base}"[:-1])
        origin.requests[request] = outer.requests[request] + inner
        origin.asked_by = array("i", [request]) * len(names)
        origin.folder = f"{path}/{top}"[:-1]
        if names != [encode(inner)]:
            self._note_others(origin.search, f"{path}/", contents, rows, base, inner[len(base) :])
        if archive.key != outer.key:  # The archive is one match of a pattern.
            if origin.search.kind == "folder":
                origin.search.kind = "pattern"
            origin.base = outer.base
            if not any(b"/" in name[len(encode(top)) :] for name in names):
                origin.folder = outer.base  # With no folders in it, the archive is a class folder.
        prefix = encode(f"{path}/")
        salt = archive.id.encode()
        origin.keys = Strings(prefix + name for name in names)
        origin.versions = Strings(b"" for _ in names)
        origin.ids += b"".join(xxhash.xxh3_128_digest(salt + name) for name in names)
        origin.sizes += table[:, 0].tobytes()
        origin.archive = archive
        origin.members = table[:, 1:].tobytes()
        return origin

    def _note_others(
        self,
        search: SearchNotes,
        archive: str,
        contents: ArchiveMembers,
        rows: list[int],
        base: str,
        rest: str,
    ) -> None:
        """Note what an archive holds besides `rows`, the members in `base` that match `rest`."""
        search.kind = "pattern" if rest else "folder"
        glob = tuple(expand_braces(rest)[0].split("/")) if rest else ()
        wanted = PathFilter(self.extensions, glob)
        # Backwards, so that the first member is the one that a message names.
        for at in reversed(np.delete(np.arange(len(contents.names)), rows).tolist()):
            name = decode(contents.names[at])
            if name.startswith(base):
                search.note_file(archive + base, name[len(base) :], wanted)
            else:
                search.note_table(archive + name)

    def _search(self, origins: list[SourceFiles]) -> None:
        """Find each source's files. It is a pattern only if no file or folder has its very name."""
        kinds = self._collect(
            [(origin, origin.key, PathFilter(self.extensions)) for origin in origins]
        )
        for number, origin in enumerate(origins):
            if number not in kinds:
                self._expand(origin)
                origin.search.kind = "pattern" if any(origin.requests.values()) else "file"
            elif kinds[number]:
                origin.base = bare(origin.place, origin.key).rpartition("/")[0]
            else:
                origin.base = origin.key
                origin.search.kind = "folder"

    def _expand(self, origin: SourceFiles) -> None:
        """Find the files of a source that has braces or globs."""
        parts = origin.key.split("/")
        fixed = self._literal_parts(origin.place, parts)
        if fixed == len(parts):
            return
        origin.base = "/".join(parts[:fixed])
        targets = []
        for rest in expand_braces("/".join(parts[fixed:])):
            levels = rest.split("/")
            plain = [*(_is_glob(origin.place, level) for level in levels), True].index(True)
            key = "/".join(parts[:fixed] + levels[:plain])
            glob = tuple(levels[plain:])
            targets.append((origin, key, PathFilter(self.extensions, glob)))
        kinds = self._collect(targets)
        for number, (_, key, wanted) in enumerate(targets):
            if number not in kinds and not wanted.glob:  # A missing shard must not go unnoticed.
                raise self._nothing(origin, key)

    def _literal_parts(self, place: Place, parts: list[str]) -> int:
        """How many leading parts are no pattern, counting real folders with names like `[a]`."""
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

    def _collect(self, targets: list[_Target]) -> dict[int, bool]:
        """Add the targets' files to their origins.

        The result says, for each target that gave files, whether it names a file or a folder.
        """
        place = targets[0][0].place
        if not place.local:
            pages = self.find_remote(place, [key for _, key, _ in targets])
        else:
            pages = ((at, *found) for at, each in enumerate(targets) for found in _find_here(*each))
        kinds = {}
        for number, named, page in pages:
            origin, key, wanted = targets[number]
            if page and not (named and wanted.glob):
                kinds[number] = named
                origin.add(page, key, None if named else wanted, number)
            self.progress.add(page.files)
        return kinds

    def _nothing(self, origin: SourceFiles, key: str) -> SourceError:
        """The error for a source, or one name in its braces, that gave no file."""
        url = origin.place.url(key)
        if origin.place.scheme in WEB and origin.archive is None:
            message = (
                f"found no file at {url}. Check its spelling. A web server has no listing, so "
                "for many files give a list of URLs, or a brace pattern such as {000..099}.jpg."
            )
        elif key != origin.key or not (other := origin.search.passed_over):
            message = missing(origin.place, key)
        else:
            endings = [ending for ending in self.extensions or () if ending != PART_FILES]
            kinds = f"files that end in {', '.join(endings)}" if endings else "files"
            message = (
                f"found no matching file at {url}, only others such as {other}. In a "
                f"folder this reader takes {kinds}, unless hidden. Name others with a pattern such "
                "as folder/*.ext."
            )
        return SourceError(message, out_of_reach=True)


def _find_here(origin: SourceFiles, key: str, wanted: PathFilter) -> Iterator[tuple[bool, Page]]:
    """Find local files. In a share on its own node, find only those that its server would list."""
    root = origin.place.bucket
    links = list[str]()

    def keep(path: str, is_folder: bool) -> bool:
        if root and not is_listed(root, key, links, path, is_folder):
            return False
        kept = wanted(path, is_folder)
        if is_folder:
            origin.search.note_folder(f"{key}/", path)
            # An Iceberg table is known only by the files in this folder.
            return kept or posixpath.basename(path) == "metadata"
        if not kept:
            origin.search.note_file(f"{key}/", path, wanted)
        return kept

    if not root or resolve_within(root, key):
        yield from find_local(key, keep)
        for link in links:
            if wanted(link, os.path.isdir(f"{key}/{link}")):
                raise link_error(f"{key}/{link}")


def _is_glob(place: Place, part: str) -> bool:
    return place.scheme not in WEB and bool(GLOB.search(part))
