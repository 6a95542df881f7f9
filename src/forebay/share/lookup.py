"""Find the one file that a URL names, quickly enough to do it for every sample."""

import os
from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Any
from urllib.parse import unquote

import xxhash

from forebay._errors import SourceError
from forebay._kept import Kept
from forebay._progress import Progress
from forebay._settings import Settings, current_settings
from forebay.fetch.client import Session, find_remote
from forebay.fetch.listings import list_files
from forebay.storage.archives.contents import archives_above, bare
from forebay.storage.files import WEB, File, Place, encode
from forebay.storage.listing.sources import restarting
from forebay.storage.local import find_local
from forebay.storage.places import Places, missing
from forebay.storage.shares import resolve_within

MOST_LEASES = 128  # Kept for archives, and as many for folders. Each may hold a descriptor.


class MissingFile(SourceError, FileNotFoundError):
    """There is no such file. Code that was written for the built-in `open` catches this too."""


class NotOneFile(SourceError, IsADirectoryError):
    """The URL names a folder."""


class FileLookup:
    """Finds files for one process and one cache.

    Each call asks the store for the file's version, or for its archive's.
    """

    def __init__(self, settings: Settings) -> None:
        self.session = Session(settings)
        # Each one's listing, its members' numbers and a lease.
        self._archives = Kept(most_items=MOST_LEASES)
        self._leases = Kept(most_items=MOST_LEASES)
        self._held: dict[bytes, object] = {}

    def find(self, source: str, options: Mapping[str, Any]) -> File:
        place, key = Places(options, b"").locate(source)
        for outer, inner in archives_above(place, key):
            if archive := _stat(place, outer, folder_ok=True):
                path = bare(place, outer)
                query = outer[len(path) :]
                url = source.rstrip("/").removesuffix(f"/{inner}{query}") + query
                name = unquote(inner) if place.scheme in WEB else inner
                if file := self._member(archive, url, name, options):
                    return file
                if (file := self._unlisted(source, options)).key != f"{path}/{name}":
                    raise _folder(place, key)
                return file
        if (file := _stat(place, key)) is None:
            raise MissingFile(missing(place, key))
        return file

    def keeper(self, file: File) -> Callable[[], None]:
        """What to call once `file` is in the cache. The files of a top folder are one dataset."""
        if file.member is not None:
            return lambda: None  # Its archive has a lease.
        top, slash, _ = file.key.partition("/")
        folder = file.place.url(top if slash else "")
        if (lease := self._leases.get(folder)) is None:
            lease = self.session.cache.lease(folder, xxhash.xxh3_128_digest(encode(folder)))
            self._leases.put(folder, lease)
        return lambda: None if lease is None else lease.add(bytes.fromhex(file.id))

    def hold(self, label: str, id: bytes) -> None:
        """Keep the entries with this id in the cache for as long as the process lives."""
        if id not in self._held:
            self._held[id] = self.session.cache.lease(label, id)

    def _member(
        self, archive: File, url: str, name: str, options: Mapping[str, Any]
    ) -> File | None:
        if (known := self._archives.get(archive.id)) is None:
            listing = list_files([url], None, options, self.session, links="follow or skip")
            archive = listing.archives[0] or archive  # The archive may have just been replaced.
            lease = self.session.cache.lease(archive.url, listing.cache_ids)
            known = listing, {each: at for at, each in enumerate(listing.names)}, lease
            self._archives.put(archive.id, known)
        listing, numbers, _ = known
        if name not in numbers:
            return None
        file = listing.file(numbers[name])
        assert file.member is not None
        # Use this call's place: the first call's token or signature may have expired.
        member = file.member._replace(archive=archive)
        return archive.holding(file.key, file.size, file.id, member)

    def _unlisted(self, source: str, options: Mapping[str, Any]) -> File:
        """Find a member that a listing of the whole archive leaves out, such as a hidden one."""
        try:
            return list_files([source], None, options, self.session).file(0)
        except SourceError as error:
            if not error.out_of_reach:  # A failed connection says nothing about the file.
                raise
            raise MissingFile(str(error)) from None


def file_lookup() -> FileLookup:
    return _file_lookup(os.getpid(), current_settings())


@lru_cache(4)
def _file_lookup(pid: int, settings: Settings) -> FileLookup:
    return FileLookup(settings)


@restarting
def _stat(place: Place, key: str, folder_ok: bool = False) -> File | None:
    """The file at `key`, or None. A folder there is an error, unless `folder_ok`."""
    file = None
    is_folder = False
    if not place.local:
        with Progress(f"Looking for {place.url(key)}", "files") as progress:
            for _, named, page in find_remote(place, [key]):
                progress.add(page.files)
                if named:
                    file = page.only_file(place)
                elif is_folder := bool(page):
                    break
    elif place.bucket and not resolve_within(place.bucket, key):
        return None
    elif not (is_folder := os.path.isdir(key or "/")):
        for _, page in find_local(key, lambda *_: False):
            file = page.only_file(place)
    if is_folder and not folder_ok:
        raise _folder(place, key)
    return file


def _folder(place: Place, key: str) -> NotOneFile:
    return NotOneFile(
        f"{place.url(key)} is not one file. Name a file in it, or see it as a folder with "
        "fb.local_path or `forebay mount`."
    )
