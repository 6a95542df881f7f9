"""JSON: the readers' options. pyarrow is imported only when a dataset is opened."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from forebay.fetch.access import Access
from forebay.formats.base import Format, Opener
from forebay.formats.text.signatures import Described, Types, describe_types
from forebay.storage.compression import with_compressed
from forebay.storage.listing.listing import Listing

JSON_LINES = with_compressed((".jsonl", ".ndjson", ".jsonlines"))
JSON = with_compressed((".json",))  # Also what Spark and many corpora call their shards of lines.


@dataclass(frozen=True)
class Jsonl(Opener):
    """The options of `read_jsonl`."""

    types: Types = ()
    encoding: str = "utf-8"
    json_shards: bool = True  # Whether .json files beside .jsonl ones may be shards too.

    name = "read_jsonl"
    extensions = JSON_LINES + JSON

    def describe(self) -> Described:
        """The options that are in the name of every cached block."""
        return Described("Jsonl", types=describe_types(self.types), encoding=self.encoding)

    def open(self, listing: Listing, columns: Sequence[str] | None, access: Access) -> Format:
        from forebay.formats.text.json.format import open_lines

        return open_lines(self, self._without_notes(listing, access), columns, access)

    def _without_notes(self, listing: Listing, access: Access) -> Listing:
        """Where a source has .jsonl files, its .json files mostly describe the data."""
        from forebay.formats.text.json.shards import shards_among

        names = [name.lower() for name in listing.names]
        lines = np.array([name.endswith(JSON_LINES) for name in names], bool)
        plain = np.array([name.endswith(JSON) for name in names], bool)
        notes = plain & np.isin(listing.origins, listing.origins[lines])
        if notes.any() and self.json_shards:
            others = np.flatnonzero(notes).tolist()
            models = np.flatnonzero(lines).tolist()
            notes[shards_among(listing, others, models, self.encoding, access)] = False
        return listing.subset(np.flatnonzero(~notes)) if notes.any() else listing


@dataclass(frozen=True)
class Json(Opener):
    """The options of `read_json`."""

    types: Types = ()
    encoding: str = "utf-8"
    records: str | Literal[False] | None = None

    name = "read_json"
    extensions = JSON

    def describe(self) -> Described:
        """The options that are in the name of every cached block."""
        types = describe_types(self.types)
        return Described("Json", types=types, encoding=self.encoding, records=self.records)

    def open(self, listing: Listing, columns: Sequence[str] | None, access: Access) -> Format:
        from forebay.formats.text.json.documents import JsonFormat

        return JsonFormat(self, listing, columns, access)
