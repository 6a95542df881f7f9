"""A dataset's files: listed at first use, and again wherever its pickle goes."""

import os
import socket
from collections.abc import Mapping
from itertools import chain
from typing import Any

import xxhash

from forebay._errors import SourceError
from forebay._memo import Memo
from forebay.catalog.index import IndexFile, read_index
from forebay.fetch.client import UNCOUNTED, Session
from forebay.fetch.listings import list_files
from forebay.storage.listing.listing import Listing
from forebay.storage.listing.sources import SourceLike, absolute, describe
from forebay.storage.local import lasting_versions


class Files:
    """The files that a reader was given: its sources, the endings that it takes, and its options.

    A pickle holds no listing. Its copy lists again, and refuses files that have changed.
    """

    def __init__(
        self,
        source: SourceLike,
        extensions: tuple[str, ...] | None,
        storage_options: Mapping[str, Any] | None = None,
        index: str | os.PathLike[str] | None = None,
    ) -> None:
        self.sources = absolute(source)
        self.extensions = extensions
        self.options = dict(storage_options or {})
        self.index = None if index is None else absolute(index)[0]
        self._seen: str | None = None  # The first listing's fingerprint, in whichever process.
        self._seen_versions: dict[str, set[str]] = {}  # By the machine that saw them.
        self._memo = Memo()

    def __getstate__(self) -> dict[str, Any]:
        """A pickle holds the files' versions, so that its copy can refuse changed ones."""
        listing = self._memo.values.get("listing")
        if listing is not None and _machine(listing) not in self._seen_versions:
            self._seen_versions[_machine(listing)] = versions_digests(listing)
        return vars(self)

    def __str__(self) -> str:
        return describe(self.sources)

    @property
    def listing(self) -> Listing:
        return self._memo.get("listing", self._list)

    @property
    def indexed(self) -> IndexFile | None:
        if (index := self.index) is None:
            return None
        return self._memo.get("index", lambda: read_index(index, self.options, self.session))

    @property
    def session(self) -> Session:
        """The session for reading these files outside a loader."""
        return self._memo.here("session", lambda: Session(name=UNCOUNTED))

    def read_through(self, session: Session) -> None:
        """Have `session` make, and count, the requests for listing and opening these files."""
        self._memo.here("session", lambda: session)

    def use(self, session: Session) -> None:
        """Keep these files' entries in the cache until `session` ends."""
        session.use(self.listing, str(self))

    def alike(self, source: SourceLike) -> "Files":
        """The files that the same reader would take from another source in the same store."""
        return Files(source, self.extensions, self.options)

    def summary(self) -> str:
        """The source's name, and its number of files if that is known without a request."""
        listing = self._memo.values.get("listing")
        return repr(str(self)) + ("" if listing is None else f", {len(listing):,} files")

    def _list(self) -> Listing:
        index = self.indexed
        listing = index.recall(self.sources, self.extensions, self.options) if index else None
        if listing is None:
            listing = list_files(self.sources, self.extensions, self.options, self.session)
            if index is not None:
                listing = index.checked(listing, str(self), self.extensions)
        found = fingerprint(listing)
        if self._seen not in (None, found):
            raise SourceError(
                f"{self} had {self._seen} when this dataset was made, and here it has {found}. "
                "Make the dataset again, or give every machine the same files."
            )
        versions = self._seen_versions.get(_machine(listing))
        if versions is not None and versions.isdisjoint(versions_digests(listing)):
            raise SourceError(
                f"a file of {self} has changed since this dataset was made. Make the dataset again."
            )
        self._seen = found
        return listing


def _machine(listing: Listing) -> str:
    """The host on which the versions of these files hold, or "" if they hold everywhere."""
    return socket.gethostname() if any(place.local for place in listing.places) else ""


def fingerprint(listing: Listing) -> str:
    """A line that changes when any name or size does. States store it, so its wording is fixed."""
    return f"{len(listing):,} files of {listing.total_size:,} bytes ({listing.digest[:16]})"


def versions_digests(listing: Listing) -> set[str]:
    """Two digests of the files' versions.

    Two listings share at least one if no file has changed. Local copies elsewhere share none.
    """
    archives = [archive.version for archive in listing.archives if archive is not None]
    by_inode = xxhash.xxh3_64()
    by_change = xxhash.xxh3_64()
    for version in chain(listing.versions, archives):
        first, second = lasting_versions(version)
        by_inode.update(first.encode())
        by_change.update(second.encode())
    return {by_inode.hexdigest(), by_change.hexdigest()}
