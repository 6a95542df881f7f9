"""Open JSON files. pyarrow is imported only then."""

from collections.abc import Sequence

import numpy as np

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


class Json(JsonOptions, Opener):
    """Opens JSON documents with the options of `read_json`."""

    name = "read_json"
    extensions = JSON

    def open(self, listing: Listing, columns: Sequence[str] | None, access: Access) -> Format:
        from forebay.formats.text.json.documents import JsonFormat

        return JsonFormat(self, listing, columns, access)
