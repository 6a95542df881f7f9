"""JSON: the readers' options. pyarrow is imported only when a dataset is opened."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from forebay.formats.access import Access
from forebay.formats.base import Format, Opener
from forebay.formats.text import Types
from forebay.storage.compression import with_compressed
from forebay.storage.listing import Listing

_JSON_LINES = with_compressed((".jsonl", ".ndjson", ".jsonlines"))
_JSON = with_compressed((".json",))  # What Spark and many corpora call their shards.


@dataclass(frozen=True)
class Jsonl(Opener):
    types: Types = ()
    encoding: str = "utf-8"

    name = "read_jsonl"
    extensions = _JSON_LINES + _JSON

    def open(self, listing: Listing, columns: Sequence[str] | None, access: Access) -> Format:
        from forebay.formats.text.jsonl import JsonlFormat

        return JsonlFormat(self, _without_sidecars(listing), columns, access)


def _without_sidecars(listing: Listing) -> Listing:
    """Where a source has .jsonl files, its .json files describe the data and are no part of it."""
    names = [name.lower() for name in listing.names]
    lines = np.array([name.endswith(_JSON_LINES) for name in names], bool)
    plain = np.array([name.endswith(_JSON) for name in names], bool)
    sidecars = plain & np.isin(listing.origins, listing.origins[lines])
    return listing.subset(np.flatnonzero(~sidecars)) if sidecars.any() else listing
