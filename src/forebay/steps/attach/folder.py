"""Find the files of one folder by name, from a single listing."""

import posixpath
import unicodedata
from collections.abc import Mapping, Sequence
from typing import Any
from urllib.parse import quote

import numpy as np
import xxhash

from forebay._errors import UsageError
from forebay._kept import Kept
from forebay._memo import Memo
from forebay.catalog.files import Files
from forebay.fetch.client import Session, find_remote
from forebay.order.hashing import Indices, Keys
from forebay.steps.attach.template import Template
from forebay.storage.archives.contents import ARCHIVES, archives_above, common_folder
from forebay.storage.files import WEB, File, encode
from forebay.storage.listing.sources import restarting
from forebay.storage.places import Places, split
from forebay.usercode.digests import Bookkeeping


class ListedFolder(Bookkeeping):
    """A folder on a disk, in a bucket or in an archive. Its pickle holds no listing."""

    stored_name = "ListedFolder"

    def __init__(self, files: Files) -> None:
        self.files = files
        self._memo = Memo()

    def list_now(self) -> None:
        self._memo.get("by hash", self._by_hash)

    def find(self, names: Sequence[str], session: Session) -> list[File | None]:
        listing = self.files.listing
        self.files.use(session)
        numbers = self._numbers(names)
        if (numbers < 0).any() and (wrapper := self._memo.get("wrapper", self._wrapper)):
            wrapped = self._numbers([wrapper + name for name in names])
            numbers = np.where(numbers < 0, wrapped, numbers)
        files = iter(listing.files(numbers[numbers >= 0]))
        return [next(files) if number >= 0 else None for number in numbers.tolist()]

    def version(self) -> str:
        """It changes with any of the files."""
        return self._memo.get(
            "version", lambda: xxhash.xxh3_128_hexdigest(self.files.listing.cache_ids)
        )

    def example(self) -> str:
        return f" The folder has files such as {self.files.listing.name(0)!r}."

    def _numbers(self, names: Sequence[str]) -> Indices:
        """Each name's number in the listing, or -1."""
        hashes, order = self._memo.get("by hash", self._by_hash)
        wanted = np.fromiter(map(_hash, names), np.uint64, len(names))
        at = hashes.searchsorted(wanted).clip(max=len(hashes) - 1)
        return np.where(hashes[at] == wanted, order[at], -1)

    def _wrapper(self) -> str:
        """An archive often has one folder around everything, which a table's names leave out."""
        listing = self.files.listing
        return common_folder(listing.names) if listing.archives else ""

    def _by_hash(self) -> tuple[Keys, Indices]:
        names = self.files.listing.names
        hashes = np.fromiter(map(_hash, names), np.uint64, len(names))
        order = hashes.argsort(stable=True)
        return hashes[order], order


class WebFolder(Bookkeeping):
    """A folder of a web server, which has no listing. Each file is asked about by itself."""

    stored_name = "WebFolder"

    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        self._url = url
        self._options = options
        self._memo = Memo()

    def list_now(self) -> None:
        pass

    @restarting
    def find(self, names: Sequence[str], session: Session) -> list[File | None]:
        known = self._memo.get("known", lambda: Kept(most_items=1 << 20))
        place, folder = self._memo.get(
            "place", lambda: Places(self._options, b"").locate(self._url)
        )
        new = [name for name in dict.fromkeys(names) if known.get(name) is None]
        keys = [posixpath.join(folder, quote(encode(name))) for name in new]
        for number, named, page in find_remote(place, keys) if keys else ():
            if named and page:
                known.put(new[number], page.only_file(place))
        return list(map(known.get, names))

    def version(self) -> str:
        raise UsageError(
            "cache() cannot tell whether files on a web server have changed when a function makes "
            "their names. Put attach before the function, or after cache()."
        )

    def example(self) -> str:
        return ""


def folder_of(template: Template, options: Mapping[str, Any]) -> ListedFolder | WebFolder:
    place, key = split(template.folder)
    if place.scheme in WEB and not list(archives_above(place, f"{key}/file")):
        return WebFolder(template.folder, options)
    source = template.folder
    levels = template.relative.split("/")[:-1]
    for depth, level in enumerate(levels):
        # Where rows choose among archives, a pattern that ends as they do opens them all.
        if ending := next((each for each in ARCHIVES if level.endswith(each)), None):
            source += f"/{'*/' * depth}*{ending}"
            break
    extension = posixpath.splitext(f"name{template.ending}")[1].lower()
    is_plain = extension and extension not in ARCHIVES
    return ListedFolder(Files(source, (extension,) if is_plain else None, options))


def _hash(name: str) -> int:
    """macOS stores accented letters in two parts, and a table may have them in one."""
    return xxhash.xxh3_64_intdigest(encode(unicodedata.normalize("NFC", name)))
