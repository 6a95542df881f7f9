"""Pick a reader by looking at the files."""

import posixpath
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from itertools import islice
from typing import Any

import numpy as np

from forebay._errors import FormatError
from forebay.catalog.files import Files
from forebay.dataset.dataset import Dataset
from forebay.dataset.readers import columnar, image_metadata, images
from forebay.dataset.readers.converted import converted_format, read_beton, read_litdata, read_mds
from forebay.dataset.readers.files import read_files
from forebay.dataset.readers.json import read_json, read_jsonl
from forebay.dataset.readers.language import read_text, read_tokens
from forebay.dataset.readers.text import read_csv
from forebay.dataset.readers.webdataset import read_webdataset
from forebay.decoders.opening import EXTENSIONS
from forebay.fetch.access import Access
from forebay.fetch.listings import list_files
from forebay.fetch.tape import Tape
from forebay.formats.text.csv.opener import Csv
from forebay.formats.text.json.options import JSON, JSON_LINES
from forebay.storage.archives import tars
from forebay.storage.archives.contents import TARS
from forebay.storage.files import File, Span, decode, encode
from forebay.storage.listing.listing import Listing
from forebay.storage.listing.sources import SourceLike
from forebay.storage.patterns import is_junk

# The keys are the names of formats on the command line and in index files, so they never change.
READERS: dict[str, Callable[..., Dataset]] = {
    "images": images.read_images,
    "files": read_files,
    "csv": read_csv,
    "jsonl": read_jsonl,
    "json": read_json,
    "parquet": columnar.read_parquet,
    "arrow": columnar.read_arrow,
    "numpy": columnar.read_numpy,
    "webdataset": read_webdataset,
    "beton": read_beton,
    "mds": read_mds,
    "litdata": read_litdata,
    "text": read_text,
    "tokens": read_tokens,
}
# A .json file is mostly a note about the data, so it counts only where none of these is found.
ENDINGS = {
    "images": EXTENSIONS,
    "parquet": columnar.PARQUET,
    "arrow": columnar.ARROW,
    "numpy": columnar.NUMPY,
    "csv": Csv.extensions,
    "jsonl": JSON_LINES,
    "webdataset": TARS,
}
MEMBERS_SEEN = 32  # So many members of a tar tell a shard from a packed folder.
OUTNUMBERED = 4  # Where other files are so many times as many, a table only describes them.
METADATA_SEEN = 64 << 10  # So many bytes of a table are searched for the name of an image.


def read(source: SourceLike, **options: Any) -> Dataset:
    """Read a source with the reader that suits its files. `options` go to that reader.

        ds = fb.read("s3://shop/orders", columns=["price", "label"])

    Files of no known format go to `read_files`, and a folder with two kinds of table is an error.
    It lists the source at once, and the reader lists it again: name the reader for a huge one.
    """
    format = format_of(source, options.get("storage_options"), options.get("index"))
    return READERS[format](source, **options)


def format_of(source: SourceLike, storage_options: Mapping[str, Any] | None, index: Any) -> str:
    """The key in `READERS` of the reader that suits a source."""
    files = Files(source, ("", *TARS), storage_options, index)  # All files, with tars left closed.
    if files.indexed is not None:
        format = files.indexed.reader.removeprefix("read_")
        if format not in READERS:
            raise FormatError(
                f"the index {files.indexed.url} is for the format {format!r}, from a later "
                "Forebay. Upgrade to read it."
            )
        return format
    access = Access(files.session)
    for endings in (files.extensions, None):  # A tar that is no shard is then read as a folder.
        # A link that leads nowhere matters only if the chosen reader takes it.
        listing = list_files(files.sources, endings, files.options, files.session, "follow or skip")
        format = _choose(listing, access, str(files))
        if format != "webdataset" or not endings or _is_shard(listing, access):
            break
    return format


def _choose(listing: Listing, access: Access, source: str) -> str:
    if format := converted_format(listing, access):
        return format
    names = [name.lower() for name in listing.names]
    found = {
        format: files
        for format, endings in ENDINGS.items()
        if len(files := np.flatnonzero([name.endswith(endings) for name in names]))
    }
    if not found:
        largest = int(listing.sizes.argmax())
        if names[largest].endswith(JSON):
            return _json_format(listing, largest, access)
        return _by_contents(listing.file(largest), access)
    known = np.concatenate(list(found.values()))
    if 2 * len(found.get("images", ())) > len(known):
        return "images"
    others = np.delete(listing.sizes, known)
    if len(others) > OUTNUMBERED * len(known) and others.sum() > listing.sizes[known].sum():
        return "files"
    if len(found) > 1 and "images" in found:
        pictures = found.pop("images")  # They are charts beside a table, unless it describes them.
        if _describes(
            listing.files(np.setdiff1d(known, pictures)), listing.file(pictures[0]), access
        ):
            return "images"
    if len(found) > 1:
        kinds = (f"read_{each} for {listing.names.take(at[:1])[0]}" for each, at in found.items())
        raise FormatError(
            f"{source} holds several kinds of file. Call the reader that you mean "
            f"({', '.join(kinds)}), or name the files with a pattern such as folder/*.ext."
        )
    return next(iter(found))


def _describes(tables: Sequence[File], image: File, access: Access) -> bool:
    """Whether all the tables are named as metadata is, and the first has a row for the image."""
    if not all(posixpath.basename(each.key).lower() in image_metadata.NAMES for each in tables):
        return False
    start = access.read([Span(tables[0], 0, min(tables[0].size, METADATA_SEEN))])[0]
    return encode(image_metadata.KEY) in start and encode(posixpath.basename(image.key)) in start


def _json_format(listing: Listing, largest: int, access: Access) -> str:
    """Files of lines go to `read_jsonl`, which streams them, and all others to `read_json`."""
    from forebay.formats.text.json.records import read_opening, record_lists

    try:
        opening = read_opening(listing.file(largest), "utf-8", access)
    except FormatError:
        return "json"  # Its reader says what is wrong.
    if opening is None or not opening.is_line:
        return "json"
    is_document = opening.is_alone and (len(listing) == 1 or record_lists(opening.record))
    return "json" if is_document else "jsonl"


def _by_contents(file: File, access: Access) -> str:
    from forebay.formats.arrow.messages import Malformed
    from forebay.formats.arrow.walk import ArrowFile

    start = access.read([Span(file, 0, min(file.size, 6))], keep=False)[0]
    if start.startswith(b"PAR1"):
        return "parquet"
    if start == b"\x93NUMPY":
        return "numpy"
    with suppress(Malformed):
        ArrowFile(file, access).head()
        return "arrow"
    return "files"


def _is_shard(listing: Listing, access: Access) -> bool:
    """Whether the first tar starts as a WebDataset does: with several members to a key."""
    first = next(at for at, name in enumerate(listing.names) if name.lower().endswith(TARS))
    fields = defaultdict[tuple[str, str], set[str]](set)
    file = listing.file(first)
    with Tape(access.session, file) as tape:
        names = (decode(entry.name).removeprefix("./") for entry in tars.walk(tape.read, file.url))
        for name in islice((name for name in names if not is_junk(name)), MEMBERS_SEEN):
            folder, base = posixpath.split(name)
            key, _, field = base.partition(".")
            fields[folder, key].add(field)
    return 2 * sum(len(each) > 1 for each in fields.values()) > len(fields)
