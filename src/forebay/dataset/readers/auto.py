"""Pick a reader by looking at the files."""

import posixpath
from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import suppress
from itertools import islice
from typing import Any, TypeAlias

import numpy as np

from forebay._errors import FormatError
from forebay.catalog.files import Files
from forebay.dataset.dataset import Dataset
from forebay.dataset.readers import columnar, images
from forebay.dataset.readers.converted import converted_reader, read_beton, read_litdata, read_mds
from forebay.dataset.readers.files import read_files
from forebay.dataset.readers.json import read_json, read_jsonl
from forebay.dataset.readers.text import read_csv
from forebay.dataset.readers.webdataset import read_webdataset
from forebay.fetch.access import Access
from forebay.fetch.listings import list_files
from forebay.fetch.tape import Tape
from forebay.formats.text.csv.opener import Csv
from forebay.formats.text.json.openers import JSON, JSON_LINES
from forebay.storage.archives import tars
from forebay.storage.archives.contents import TARS
from forebay.storage.files import File, Span, decode
from forebay.storage.listing.listing import Listing
from forebay.storage.listing.sources import SourceLike
from forebay.storage.patterns import is_junk

Read: TypeAlias = Callable[..., Dataset]

# A .json file is mostly a note about the data, so it counts only where none of these is found.
ENDINGS: dict[Read, tuple[str, ...]] = {
    images.read_images: images.EXTENSIONS,
    columnar.read_parquet: columnar.PARQUET,
    columnar.read_arrow: columnar.ARROW,
    columnar.read_numpy: columnar.NUMPY,
    read_csv: Csv.extensions,
    read_jsonl: JSON_LINES,
    read_webdataset: TARS,
}
MEMBERS_SEEN = 32  # Of a tar, to tell a shard from a packed folder.
OUTNUMBERED = 4  # Where other files are so many times as many, a table only describes them.


def read(source: SourceLike, **options: Any) -> Dataset:
    """Read a source with the reader that suits its files. `options` go to that reader.

        ds = fb.read("s3://shop/orders", columns=["price", "label"])

    Files of no known format go to `read_files`, and a folder with two kinds of table is an error.
    It lists the source at once, and the reader lists it again: name the reader for a huge one.
    """
    return reader_for(source, options.get("storage_options"), options.get("index"))(
        source, **options
    )


def reader_for(
    source: SourceLike, storage_options: Mapping[str, Any] | None = None, index: Any = None
) -> Read:
    files = Files(source, ("", *TARS), storage_options, index)  # All files, with tars left closed.
    if files.indexed is not None:
        readers = *ENDINGS, read_json, read_files, read_beton, read_litdata, read_mds
        return next(each for each in readers if each.__name__ == files.indexed.reader)
    access = Access(files.session)

    def listed(extensions: tuple[str, ...] | None) -> Listing:
        # A link that leads nowhere matters only if the chosen reader takes it.
        return list_files(files.sources, extensions, files.options, files.session, "follow or skip")

    listing = listed(files.extensions)
    reader = _choose(listing, access, str(files))
    if reader is read_webdataset and not _is_shard(listing, access):
        return _choose(listed(None), access, str(files))
    return reader


def _choose(listing: Listing, access: Access, source: str) -> Read:
    if (reader := converted_reader(listing, access)) is not None:
        return reader
    names = [name.lower() for name in listing.names]
    found = {
        reader: np.flatnonzero([name.endswith(endings) for name in names])
        for reader, endings in ENDINGS.items()
    }
    found = {reader: files for reader, files in found.items() if len(files)}
    if not found:
        largest = int(listing.sizes.argmax())
        if names[largest].endswith(JSON):
            return _json_reader(listing, largest, access)
        return _by_contents(listing.file(largest), access)
    known = np.concatenate(list(found.values()))
    if 2 * len(found.get(images.read_images, ())) > len(known):
        return images.read_images
    others = np.delete(listing.sizes, known)
    if len(others) > OUTNUMBERED * len(known) and others.sum() > listing.sizes[known].sum():
        return read_files
    if len(found) > 1:  # A chart beside a table.
        found.pop(images.read_images, None)
    if len(found) > 1:
        kinds = (
            f"{each.__name__} for {listing.names.take(at[:1])[0]}" for each, at in found.items()
        )
        raise FormatError(
            f"{source} holds several kinds of file. Call the reader that you mean "
            f"({', '.join(kinds)}), or name the files with a pattern such as folder/*.ext."
        )
    return next(iter(found))


def _json_reader(listing: Listing, largest: int, access: Access) -> Read:
    """`read_jsonl` for files of lines, which it streams, and `read_json` for all others."""
    from forebay.formats.text.json.records import read_opening, record_lists

    try:
        opening = read_opening(listing.file(largest), "utf-8", access)
    except FormatError:
        return read_json  # It says what is wrong.
    if opening is None or not opening.is_line:
        return read_json
    is_document = opening.is_alone and (len(listing) == 1 or record_lists(opening.record))
    return read_json if is_document else read_jsonl


def _by_contents(file: File, access: Access) -> Read:
    from forebay.formats.arrow.messages import Malformed
    from forebay.formats.arrow.walk import ArrowFile

    start = access.read([Span(file, 0, min(file.size, 6))], keep=False)[0]
    if start.startswith(b"PAR1"):
        return columnar.read_parquet
    if start == b"\x93NUMPY":
        return columnar.read_numpy
    with suppress(Malformed):
        ArrowFile(file, access).head()
        return columnar.read_arrow
    return read_files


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
