"""The source in which each file is a sample."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import xxhash

from forebay._memo import Memo
from forebay.blocks.source import CountedReader, Reader, Source, as_categories
from forebay.cache.packs import NEIGHBOURS
from forebay.catalog.files import Files, fingerprint
from forebay.catalog.identities import file_identities
from forebay.catalog.labels import Labelling, Labels
from forebay.catalog.left_out import checked_labels
from forebay.fetch.client import Session
from forebay.formats.base import Columns, Stored
from forebay.order.hashing import Indices, Keys
from forebay.samples.samples import Origin, Origins, Samples
from forebay.storage.files import ID_BYTES


@dataclass(frozen=True, eq=False)
class FileSource(Source):
    """Each file is a sample, with its path and perhaps a label."""

    files: Files
    labelling: Labelling
    column: str = "bytes"  # The column that holds the files' contents.
    contents: bool = True  # Whether anything asks for the contents.
    memo: Memo = field(default_factory=Memo)

    def __repr__(self) -> str:
        return f"files({self.files.summary()})"

    @property
    def labels(self) -> Labels | None:
        return self.memo.get("labels", lambda: checked_labels(self.labelling, self.files))

    def columns(self) -> list[str]:
        stored = ["path", "bytes"] if self.column == "bytes" else [self.column, "path"]
        return stored if self.labels is None else [*stored, "label"]

    def categories(self) -> dict[str, Sequence[Any]]:
        return as_categories(self.labels and self.labels.classes)

    def count(self, quick: bool = False) -> int:
        return len(self.files.listing)

    def identities(self, addresses: Indices, seed: int) -> Keys:
        listing = self.files.listing
        ones = np.ones(len(listing), np.int64)
        return self.memo.get("identities", lambda: file_identities(listing, ones))[addresses]

    def fingerprint(self, shuffle_bytes: int) -> str:
        return fingerprint(self.files.listing)

    def only(self, columns: Sequence[str]) -> Source:
        return replace(self, contents=self.column in columns)

    def reader(self, session: Session) -> Reader:
        self.files.use(session)
        return _FileReader(self)


class _FileReader(CountedReader):
    """Gives each file's path and label, and leaves its bytes to be read later."""

    def __init__(self, source: FileSource) -> None:
        super().__init__(source)
        self._source = source
        self._columns = source.columns()

    def take(self, addresses: Indices, keys: Keys, held: Any = None) -> Samples:
        source = self._source
        places = np.arange(len(addresses))
        files = source.files.listing.files(addresses)
        found: Columns = {"path": source.files.listing.names.take(addresses)}
        if source.contents:
            found[source.column] = Stored(file.whole for file in files)
        if source.labels is not None:
            found["label"] = source.labels.of_files[addresses]
        values = {name: found[name] for name in self._columns if name in found}
        firsts = (addresses - addresses % NEIGHBOURS).tolist()
        each = zip(files, map(self._neighbours, firsts), strict=True)
        origins = Origins([Origin(file.url, file.id, group) for file, group in each], places)
        return Samples(values, keys, places, origins)

    def _neighbours(self, first: int) -> str:
        """It changes with any of the files, so that a pack never fills with outdated entries."""
        ids = self._source.files.listing.ids[first : first + NEIGHBOURS].tobytes()
        return ids[:ID_BYTES].hex() + xxhash.xxh3_64_hexdigest(ids)
