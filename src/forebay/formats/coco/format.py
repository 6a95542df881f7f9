"""A COCO file as a table of images, which is parsed once a machine and mapped from the cache."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from forebay._errors import FormatError
from forebay.fetch.access import Access
from forebay.formats.base import Cut, Format, Opener, Rows
from forebay.formats.columns import packed
from forebay.storage.files import File
from forebay.storage.listing.listing import Listing

COLUMNS = ["path", "boxes", "labels", "category_id", "iscrowd", "image_id", "width", "height"]
FETCHED_AT_ONCE = 16 << 20


@dataclass(frozen=True)
class Coco(Opener):
    """The options of `read_coco`."""

    masks: bool
    name = "read_coco"
    extensions = (".json",)

    def open(self, listing: Listing, columns: Sequence[str] | None, access: Access) -> Format:
        if len(listing) > 1:
            raise FormatError(
                f"read_coco takes one file, but was given {listing.file(0).url} and "
                f"{len(listing) - 1:,} more. Name one, and join several datasets with fb.concat."
            )
        return CocoFormat(listing, [*COLUMNS, "segmentation"] if self.masks else COLUMNS, access)


class CocoFormat(Format):
    """Its cache entry has the length of a header, the header, and a packed block."""

    stored_name = "Coco"
    random_access = True

    def __init__(self, listing: Listing, columns: list[str], access: Access) -> None:
        self.listing = listing
        self.columns = columns
        file = listing.file(0)
        entry = access.derived(file, f"coco1-rows{packed.FORMAT}", lambda: _parsed(file, access))
        end = 8 + int.from_bytes(entry[:8].tobytes(), "little")
        names, ids = json.loads(entry[8:end].tobytes())
        self.categories = {"labels": names, "category_id": ids}
        self._block = entry[end:]

    def cut(self, access: Access) -> list[Cut]:
        return [Cut([len(self._block)], [len(self.index(0, access))])]

    def index(self, file: int, access: Access) -> Rows:
        return packed.PackedRows(self._block, self.columns)

    def blocks(self, file: int, first: int, access: Access) -> Iterator[Rows]:
        yield self.index(file, access)


def _parsed(file: File, access: Access) -> list[bytes | memoryview]:
    from forebay.formats.coco.parsing import parse

    def text() -> str:
        data = bytearray()
        for chunk in access.chunks(file, FETCHED_AT_ONCE, keep=False):
            data += chunk.data
        return data.decode(json.detect_encoding(data))

    table, names, ids = parse(text, file.url)
    header = json.dumps([names, ids]).encode()
    header += b" " * (-(8 + len(header)) % packed.ALIGN)
    return [len(header).to_bytes(8, "little") + header, *packed.pack(table)]
