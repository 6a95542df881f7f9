"""CSV: the reader's options. pyarrow is imported only when a dataset is opened."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from forebay.fetch.access import Access
from forebay.formats.base import Format, Opener
from forebay.formats.text.signatures import Described, Types, describe_types
from forebay.storage.compression import with_compressed
from forebay.storage.listing.listing import Listing


@dataclass(frozen=True)
class Csv(Opener):
    """The options of `read_csv`."""

    types: Types = ()
    encoding: str = "utf-8"
    delimiter: str | None = None
    multiline: bool = False
    header: int | tuple[str, ...] | None = None
    decimal: str | None = None
    quote: str | None = '"'
    totals: Literal["drop", "keep"] | None = None
    units: Literal["drop", "keep"] | None = None
    escape: str | None = None

    name = "read_csv"
    extensions = with_compressed((".csv", ".tsv"))

    def describe(self) -> Described:
        """The options that are in the name of every cached block. The others become notes."""
        return Described(
            "Csv",
            types=describe_types(self.types),
            encoding=self.encoding,
            delimiter=self.delimiter,
            multiline=self.multiline,
            header=self.header,
            decimal=self.decimal,
            quote=self.quote,
        )

    def open(self, listing: Listing, columns: Sequence[str] | None, access: Access) -> Format:
        from forebay.formats.text.csv.format import open_csv

        return open_csv(self, listing, columns, access)
