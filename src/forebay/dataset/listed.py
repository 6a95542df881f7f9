"""A dataset's files: listed at first use, and again wherever its pickle goes."""

import os
from collections.abc import Mapping
from typing import Any

import numpy as np
import xxhash

from forebay._errors import SourceError
from forebay.dataset.index import Index, read_index
from forebay.dataset.source import Memo
from forebay.fetch.client import Session
from forebay.fetch.listings import list_files
from forebay.order.hashing import Indices, Keys
from forebay.storage.files import encode
from forebay.storage.listing import Listing
from forebay.storage.sources import SourceLike, absolute, describe


class Files:
    def __init__(
        self,
        source: SourceLike,
        extensions: tuple[str, ...] | None,
        storage_options: Mapping[str, Any] | None = None,
        index: str | os.PathLike[str] | None = None,
    ) -> None:
        self.sources, self.extensions = absolute(source), extensions
        self.options = dict(storage_options or {})
        self.index = None if index is None else absolute(index)[0]
        self._seen: str | None = None  # What the first listing had, in whichever process.
        self._memo = Memo()

    def __str__(self) -> str:
        return describe(self.sources)

    @property
    def listing(self) -> Listing:
        return self._memo.get("listing", self._list)

    @property
    def indexed(self) -> Index | None:
        if (index := self.index) is None:
            return None
        return self._memo.get("index", lambda: read_index(index, self.options, self.session))

    @property
    def session(self) -> Session:
        """For reading outside a loader."""
        return self._memo.here("session", Session)

    def use(self, session: Session) -> None:
        session.use(self.listing, str(self))

    def summary(self) -> str:
        """Its name, and its size if that is known without a request."""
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
        self._seen = found
        return listing


def fingerprint(listing: Listing) -> str:
    return f"{len(listing):,} files of {int(listing.sizes.sum()):,} bytes ({listing.digest[:16]})"


def name_hashes(listing: Listing, files: Indices) -> Keys:
    names = map(encode, listing.names.take(files))
    return np.fromiter(map(xxhash.xxh3_64_intdigest, names), np.uint64, len(files))
