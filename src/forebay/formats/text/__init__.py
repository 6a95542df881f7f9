"""CSV and JSONL: the readers' options. pyarrow is imported only when a dataset is opened."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal, TypeAlias

import numpy as np

from forebay.formats.access import Access
from forebay.formats.base import Format, Opener
from forebay.storage.compression import with_compressed
from forebay.storage.listing import Listing

if TYPE_CHECKING:
    from forebay.formats.text.cells import Kind

Types: TypeAlias = tuple[tuple[str, "Kind"], ...]

_JSON_LINES = with_compressed((".jsonl", ".ndjson", ".jsonlines"))
_JSON = with_compressed((".json",))  # What Spark and many corpora call their shards.


@dataclass(frozen=True)
class Csv(Opener):
    types: Types = ()
    encoding: str = "utf-8"
    delimiter: str | None = None
    multiline: bool = False
    header: int | tuple[str, ...] | None = None
    decimal: str | None = None
    quote: str | None = '"'
    # Names in the cache are made from the repr, so a field there renames every parsed block.
    totals: Literal["drop", "keep"] | None = field(default=None, repr=False)

    name = "read_csv"
    extensions = with_compressed((".csv", ".tsv"))

    def open(self, listing: Listing, columns: Sequence[str] | None, access: Access) -> Format:
        from forebay.formats.text.csv import CsvFormat

        return CsvFormat(self, listing, columns, access)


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
