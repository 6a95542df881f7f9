"""What the user says about CSV files."""

from dataclasses import dataclass
from typing import Literal

from forebay.formats.text.signatures import Described, Types, describe_types


@dataclass(frozen=True)
class CsvOptions:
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
