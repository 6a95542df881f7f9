"""Files that are known without a listing of their own."""

from forebay._memo import Memo
from forebay.catalog.files import Files
from forebay.storage.listing.listing import Listing


class SomeFiles(Files):
    """The same source as `files`, with a given part of its listing in place of the whole."""

    def __init__(self, files: Files, listing: Listing) -> None:
        vars(self).update(vars(files), _memo=Memo())
        self._memo.values["listing"] = listing


def is_snapshot(files: Files) -> bool:
    """Whether an index file stands in for the listing, so that nothing else is to be listed."""
    return files.indexed is not None and bool(files.indexed.head.get("snapshot"))
