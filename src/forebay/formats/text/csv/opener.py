"""CSV: the reader's options. pyarrow is imported only when a dataset is opened."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal, TypeAlias

from forebay.fetch.access import Access
from forebay.formats.base import Format, Opener
from forebay.storage.compression import with_compressed
from forebay.storage.listing.listing import Listing

if TYPE_CHECKING:
    from forebay.formats.text.cells import Kind

Types: TypeAlias = tuple[tuple[str, "Kind"], ...]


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
    units: Literal["drop", "keep"] | None = field(default=None, repr=False)
    escape: str | None = field(default=None, repr=False)

    name = "read_csv"
    extensions = with_compressed((".csv", ".tsv"))

    def open(self, listing: Listing, columns: Sequence[str] | None, access: Access) -> Format:
        from forebay.formats.text.csv.format import open_csv

        return open_csv(self, listing, columns, access)
