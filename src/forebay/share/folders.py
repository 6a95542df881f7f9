"""A real folder with the files of a bucket's folder, an archive or a share."""

import itertools
import posixpath
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from typing import Any

import xxhash
from humanfriendly import format_size

from forebay._errors import SourceError
from forebay._progress import Progress
from forebay.cache.folders import folder_of
from forebay.fetch.listings import list_files
from forebay.fetch.threads import in_order
from forebay.share.lookup import FileLookup
from forebay.share.reading import WHOLE, CachingReader
from forebay.storage.archives.contents import bare
from forebay.storage.files import File
from forebay.storage.listing.sources import describe
from forebay.storage.places import split

FILES_AT_ONCE = 16  # Small files that are asked for together.
GROUPS_AHEAD = 4


def local_folder(lookup: FileLookup, source: str, options: Mapping[str, Any]) -> str:
    session = lookup.session
    listing = list_files([source], None, options, session)
    label = describe([source])
    names = list(listing.names)
    for name in names:
        if name.startswith("/") or {"", ".", ".."} & set(name.split("/")):
            raise SourceError(f"{label} has a file called {name!r}, which no folder can hold.")
    id = xxhash.xxh3_128_hexdigest(listing.ids.tobytes() + listing.digest.encode())
    lookup.hold(label, bytes.fromhex(id))

    def fetch(numbers: list[int]) -> Iterator[Iterable[bytes]]:
        session.use(listing, label)
        files = map(listing.file, numbers)
        with Progress(f"Copying {label}", "files", len(numbers)) as progress:
            for is_small, run in itertools.groupby(files, lambda file: file.size <= WHOLE):
                large = (CachingReader(session, file).pieces() for file in run)
                for pieces in small(run) if is_small else large:
                    yield pieces
                    progress.add(1)

    def small(files: Iterator[File]) -> Iterator[list[bytes]]:
        groups = iter(lambda: [file.whole for file in itertools.islice(files, FILES_AT_ONCE)], [])
        reads = (partial(session.read, spans, keep=False) for spans in groups)
        return ([data] for found in in_order(reads, GROUPS_AHEAD) for data in found)

    place, key = split(source)
    top = posixpath.basename(bare(place, key).rstrip("/")).strip(".") or place.bucket or "files"
    folder = folder_of(session.cache, id, top, names, listing.sizes.tolist(), fetch)
    if folder is None:
        raise SourceError(
            f"{label} takes {format_size(listing.total_size)}, and the cache has no room for it "
            f"under its limit of {format_size(session.cache.limit)}. Raise FOREBAY_CACHE_LIMIT, "
            "or point FOREBAY_CACHE_DIR at a larger disk."
        )
    return folder
