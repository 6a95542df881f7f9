"""The `index.json` of an MDS or LitData folder, and the shards that it names."""

import json
import posixpath
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple
from urllib.parse import quote

import numpy as np

from forebay._errors import FormatError
from forebay.fetch.access import Access
from forebay.fetch.listings import files_named
from forebay.storage.archives.contents import bare
from forebay.storage.files import WEB, File
from forebay.storage.listing.listing import Listing
from forebay.storage.listing.sources import restarting

INDEX = "index.json"
MOST_INDEX_BYTES = 1 << 30  # A million shards take about half of this.
READERS = {"shards": "read_mds", "chunks": "read_litdata"}  # By a key that only one index has.


class FoundFile(NamedTuple):
    """A file of a listing, or one that is to join it."""

    name: str
    file: File
    origin: int


class ShardIndex(NamedTuple):
    """One `index.json`: where it is, and what it says."""

    found: FoundFile
    content: Any

    @property
    def url(self) -> str:
        return self.found.file.url

    @property
    def reader(self) -> str | None:
        content = self.content if isinstance(self.content, dict) else {}
        return next((r for key, r in READERS.items() if isinstance(content.get(key), list)), None)

    @contextmanager
    def trusted(self) -> Iterator[None]:
        """Blame the index for whatever goes wrong in taking it apart."""
        try:
            yield
        except (AttributeError, LookupError, RecursionError, TypeError, ValueError) as error:
            raise FormatError(
                f"{self.url} is damaged or incomplete ({error!r}). Replace the file."
            ) from None


def count(value: object) -> int:
    """A number of rows or bytes from an index."""
    if type(value) is not int or not 0 <= value < 1 << 48:
        raise ValueError(f"{value!r} is not a count")
    return value


def find_indexes(listing: Listing) -> list[FoundFile]:
    """The outermost indexes. One in a folder below another is a part that has been merged."""
    numbers = [at for at, name in enumerate(listing.names) if posixpath.basename(name) == INDEX]
    found = _found(listing, numbers)
    folders = {(listing.places[each.origin], _folder(each.file)) for each in found}

    def merged(index: FoundFile) -> bool:
        place = listing.places[index.origin]
        folder = _folder(index.file)
        above = [folder[: at + 1] for at, char in enumerate(folder[:-1]) if char == "/"]
        return bool(folder) and any((place, each) in folders for each in ["", *above])

    return [each for each in found if not merged(each)]


def load_index(found: FoundFile, access: Access) -> ShardIndex:
    file = found.file
    if file.size > MOST_INDEX_BYTES:
        raise FormatError(f"{file.url} is over the limit of 1 GB for an index. Split the dataset.")
    try:
        return ShardIndex(found, json.loads(access.read([file.whole])[0]))
    except (RecursionError, ValueError) as error:
        raise FormatError(f"{file.url} is not valid JSON ({error}). Replace the file.") from None


def load_indexes(listing: Listing, reader: str, access: Access) -> list[ShardIndex]:
    indexes = list(access.each(lambda found: load_index(found, access), find_indexes(listing)))
    if not indexes:
        raise FormatError(
            f"{reader} found no {INDEX} with {listing.file(0).url}. Name the folder that holds "
            "it. If there is none, the writer did not finish."
        )
    for index in indexes:
        if index.reader != reader:
            fix = f"Use {index.reader}." if index.reader else "Name the dataset's own folder."
            raise FormatError(f"{index.url} is not an index that {reader} reads. {fix}")
    return indexes


class ShardFinder:
    """Finds the files that an index names."""

    def __init__(self, listing: Listing) -> None:
        self._listing = listing
        everything = _found(listing, range(len(listing)))
        self._known = {(listing.places[each.origin], each.file.key): each for each in everything}

    def find(
        self, index: ShardIndex, shards: Sequence[Sequence[str]]
    ) -> list[tuple[int, FoundFile]]:
        """For each shard, the first of its names that exists, and which one that is."""
        place = self._listing.places[index.found.origin]
        found = []
        keys = [[_key(index, name) for name in names] for names in shards]
        for choice in range(max(map(len, shards), default=0)):
            # The source may be the index alone, as on a web server, which cannot be listed.
            unlisted = {
                options[choice]: names[choice]
                for names, options in zip(shards, keys, strict=True)
                if choice < len(names) and not any((place, key) in self._known for key in options)
            }
            if unlisted and index.found.file.member is None:
                self._look_up(index.found, unlisted)
        for names, options in zip(shards, keys, strict=True):
            present = [at for at, key in enumerate(options) if (place, key) in self._known]
            if not present:
                raise FormatError(
                    f"{index.url} names the shard {names[-1]}, which is missing. "
                    "Copy the whole folder again."
                )
            found.append((present[0], self._known[place, options[present[0]]]))
        return found

    @restarting
    def _look_up(self, index: FoundFile, names: dict[str, str]) -> None:
        place = index.file.place
        for file in files_named(place, list(names)):
            name = index.name.removesuffix(INDEX) + posixpath.normpath(names[file.key])
            self._known[place, file.key] = FoundFile(name, file, index.origin)


def _found(listing: Listing, numbers: Sequence[int]) -> list[FoundFile]:
    at = np.array(numbers, np.int64)
    return list(
        map(FoundFile, listing.names.take(at), listing.files(at), listing.origins[at].tolist())
    )


def _folder(index: File) -> str:
    return bare(index.place, index.key).removesuffix(INDEX)


def _key(index: ShardIndex, name: str) -> str:
    parts = name.replace("\\", "/").split("/")
    if not parts[0] or ".." in parts or "://" in name or "\0" in name:
        raise FormatError(
            f"{index.url} names the shard {name!r}, which is outside its folder. "
            "Move the shard into the folder, and correct the index."
        )
    file = index.found.file
    name = posixpath.normpath(name)
    if file.place.scheme in WEB:  # A token in the index's URL is for its shards too.
        return _folder(file) + quote(name) + "".join(file.key.partition("?")[1:])
    return _folder(file) + name
