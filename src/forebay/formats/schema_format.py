"""What Parquet and Arrow have in common: their files state a schema, which gives the columns."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

from forebay.fetch.access import Access
from forebay.formats.base import Bounds, Format
from forebay.formats.columns.schema import Schema
from forebay.storage.listing.listing import Listing


@dataclass(eq=False)
class SchemaFormat(Format):
    """Files that agree on one schema."""

    listing: Listing
    schema: Schema

    def __post_init__(self) -> None:
        self.columns = list(self.schema.types)
        self.classes = self.schema.label_names

    def bounds(self, column: str, access: Access) -> Bounds:
        return Bounds(self.schema.types[column], {})

    def only(self, columns: Sequence[str]) -> Self:
        return replace(self, schema=self.schema.only(columns))
