"""Open CSV files. pyarrow is imported only then."""

from collections.abc import Sequence

from forebay.fetch.access import Access
from forebay.formats.base import Format, Opener
from forebay.formats.text.csv.options import CsvOptions
from forebay.storage.compression import with_compressed
from forebay.storage.listing.listing import Listing


class Csv(CsvOptions, Opener):
    """Opens CSV files with the options of `read_csv`."""

    name = "read_csv"
    extensions = with_compressed((".csv", ".tsv"))

    def open(self, listing: Listing, columns: Sequence[str] | None, access: Access) -> Format:
        from forebay.formats.text.csv.format import open_csv

        return open_csv(self, listing, columns, access)
