"""Open JSON files. pyarrow is imported only then."""

from collections.abc import Sequence

from forebay.fetch.access import Access
from forebay.formats.base import Format, Opener
from forebay.formats.text.json.options import JSON, JSON_LINES, JsonlOptions, JsonOptions
from forebay.storage.listing.listing import Listing


class Jsonl(JsonlOptions, Opener):
    """Opens JSON Lines with the options of `read_jsonl`."""

    name = "read_jsonl"
    extensions = JSON_LINES + JSON

    def open(self, listing: Listing, columns: Sequence[str] | None, access: Access) -> Format:
        from forebay.formats.text.json.format import open_lines

        return open_lines(self, listing, columns, access)


class Json(JsonOptions, Opener):
    """Opens JSON documents with the options of `read_json`."""

    name = "read_json"
    extensions = JSON

    def open(self, listing: Listing, columns: Sequence[str] | None, access: Access) -> Format:
        from forebay.formats.text.json.documents import JsonFormat

        return JsonFormat(self, listing, columns, access)
