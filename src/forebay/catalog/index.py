"""Index files: a source's listing and its blocks' rows, found once for every job that reads it.

One is a line of JSON, then arrays in one zlib stream, then an 8-byte XXH3 checksum of both.

    forebay_index                The format: 1.
    format, options, extensions  The reader that it was written for.
    files, samples, digest       The totals, and a hash of the names and sizes.
    source                       A hash of the source as it was given. No credential is stored.
    snapshot, place, folders,    For a snapshot: the bucket, the sources' folders, and whether the
    bases, by_name               files are in the order of their names.
    kinds                        For a snapshot: whether each source is a file, folder or pattern.
    arrays                       Each array's name and bytes, in order.

Numbers are little-endian int64, and a list of strings is its bytes and their `_lengths`. The arrays
are `names` and `sizes`; for a table, `blocks` of each file and `rows` of each block, with the files
by name; and for a snapshot, `keys`, `versions`, `origins` and 16-byte `ids`.
"""

import io
import json
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import xxhash

from forebay._errors import FormatError, SourceError, UsageError
from forebay.fetch.client import Session, find_remote
from forebay.formats.base import Format, Opener
from forebay.formats.layout import BlockLayout
from forebay.order.addresses import ranges, starts_of
from forebay.order.hashing import Indices
from forebay.storage.files import ID_BYTES, WEB, Span, encode
from forebay.storage.listing.listing import Listing, Strings
from forebay.storage.listing.searches import SearchNotes
from forebay.storage.listing.sources import describe, list_sources

FORMAT = 1
MAGIC = b'{"forebay_index": '
SPOT_CHECKS = 32  # Files of a snapshot that are looked up, to see that it is of this source.
MOST_BYTES = 8 << 30  # The limit once unpacked, which has room for tens of millions of files.
# For each reader, the options that decide where rows begin and end. Index files and states store
# these names, and the reader's `Opener` must have an attribute for each.
ROW_OPTIONS = {
    "read_csv": (
        "encoding", "delimiter", "multiline", "header", "quote", "totals", "units", "escape"
    ),
    "read_json": ("encoding", "records"),
    "read_jsonl": ("encoding",),
    "read_litdata": ("block_size",),
    "read_text": ("by", "encoding"),
    "read_tokens": ("length", "dtype"),
    "read_webdataset": ("key_dot",),
}  # fmt: skip
# These values give the same rows as the option's default, None.
_LIKE_DEFAULT = (("key_dot", "first"), ("totals", "keep"), ("units", "keep"))
_AGAIN = "Write it again with `forebay index`"


@dataclass(frozen=True, eq=False)
class IndexFile:
    """An index file that has been read: its line of JSON, and its arrays by name."""

    url: str
    id: str  # The index file's own `File.id`.
    head: dict[str, Any]
    arrays: dict[str, bytes]

    @property
    def reader(self) -> str:
        return f"read_{self.head['format']}"

    def recall(
        self, sources: Sequence[str], extensions: Sequence[str] | None, options: Mapping[str, Any]
    ) -> Listing | None:
        """The listing, if this is a snapshot of this very source, and some files bear it out."""
        if not self.head.get("snapshot") or not self._has_reader_of(extensions):
            return None
        if self.head["source"] != _digest(sources, self.head["extensions"]):
            return None
        sizes = self._numbers("sizes")
        keys = self._strings("keys")
        ids = np.frombuffer(self.arrays["ids"], np.uint8).reshape(-1, ID_BYTES)
        some = np.linspace(0, len(sizes) - 1, SPOT_CHECKS).astype(np.int64)
        urls = [self.head["place"] + key for key in keys.take(some)]
        try:
            found = list_sources(urls, None, options, find_remote)
        except SourceError:
            return None
        if set(map(bytes, found.ids)) != set(map(bytes, ids[some])):
            return None
        return Listing(
            names=self._strings("names"),
            keys=keys,
            versions=self._strings("versions"),
            sizes=sizes,
            ids=ids,
            origins=self._numbers("origins").astype(np.int32),
            places=found.places[:1] * len(self.head["folders"]),
            folders=tuple(self.head["folders"]),
            bases=tuple(self.head["bases"]),
            by_name=self.head["by_name"],
            searches=tuple(map(SearchNotes, self.head.get("kinds", ()))),
        )

    def checked(self, listing: Listing, source: str, extensions: Sequence[str] | None) -> Listing:
        """Raise unless the index describes `listing`. Returns the listing without the index file.

        Only names and sizes must agree, so an index also serves a copy of the files.
        """
        others = (listing.ids != np.frombuffer(bytes.fromhex(self.id), np.uint8)).any(1)
        if not others.all():  # The index file is among the listed files.
            listing = listing.subset(np.flatnonzero(others))
        if listing.in_name_order().digest == self.head["digest"]:
            return listing
        then = dict(zip(self._strings("names"), self._numbers("sizes").tolist(), strict=True))
        now = dict(zip(listing.names, listing.sizes.tolist(), strict=True))
        changes = [
            *(f"{name} is new" for name in now if name not in then),
            *(f"{name} is missing" for name in then if name not in now),
            *(
                f"{name} had {size:,} bytes and has {now[name]:,}"
                for name, size in then.items()
                if now.get(name, size) != size
            ),
        ] or ["the files' names repeat differently"]
        more = f" (one of {len(changes):,} differences)" if len(changes) > 1 else ""
        same = self._has_reader_of(extensions)
        reader = "" if same else f" and this reader as --format: it was written for {self.reader}"
        raise SourceError(
            f"the index {self.url} does not describe {source}: {changes[0]}{more}. "
            f"{_AGAIN}{reader}."
        )

    def fill(self, layout: BlockLayout, opener: Opener, format: Format) -> None:
        """Give the layout its rows. Each block is checked against them when it is opened."""
        if (layout.rows >= 0).all():
            return
        if self.reader != opener.name:
            raise FormatError(
                f"the index {self.url} was written for {self.reader}, not {opener.name}. {_AGAIN} "
                f"and --format {opener.name.removeprefix('read_')}."
            )
        for name, value in row_options(opener).items():
            if (then := self.head["options"].get(name, value)) != value:
                raise FormatError(
                    f"the index {self.url} was written with {name}={then!r}, and the reader has "
                    f"{name}={value!r}. {_AGAIN}, giving it the reader's options."
                )
        files = format.listing.name_order()
        counts = self._numbers("blocks")
        if not np.array_equal(counts, np.diff(layout.firsts)[files]):
            raise FormatError(f"the index {self.url} cuts the files into other blocks. {_AGAIN}.")
        # A file that is named twice has its rows in the index once.
        ids = list(map(bytes, format.listing.ids))
        numbers = {ids[file]: number for number, file in enumerate(files.tolist())}
        stored = np.array([numbers[id] for id in ids], np.int64)
        starts = starts_of(counts)
        layout.rows[:] = self._numbers("rows")[ranges(starts[stored], counts[stored])]

    def _has_reader_of(self, extensions: Sequence[str] | None) -> bool:
        """Whether the index is for the reader of these endings, known by the first of them.

        A reader may have gained other endings since the index was written.
        """
        return list(self.head["extensions"] or ())[:1] == list(extensions or ())[:1]

    def _numbers(self, name: str) -> Indices:
        return np.frombuffer(self.arrays[name], "<i8")

    def _strings(self, name: str) -> Strings:
        return Strings.cut(self.arrays[name], self._numbers(f"{name}_lengths"))


def row_options(opener: Opener) -> dict[str, Any]:
    """The reader's options that decide where rows begin and end, as plain JSON."""
    options = {}
    for name in ROW_OPTIONS.get(opener.name, ()):
        value = getattr(opener, name)
        options[name] = None if (name, value) in _LIKE_DEFAULT else value
    return dict(json.loads(json.dumps(options)))


def pack_index(
    listing: Listing,
    sources: Sequence[str],
    extensions: Sequence[str] | None,
    format: str,
    table: tuple[Opener, BlockLayout, Format] | None,
    snapshot: bool,
) -> bytes:
    """The contents of an index file. A table's rows must all be known.

    A `snapshot` also holds the listing, which readers then take in place of a fresh one.
    """
    head: dict[str, Any] = {
        "forebay_index": FORMAT,
        "format": format,
        "options": {},
        "files": len(listing),
        "samples": len(listing),
        "digest": listing.in_name_order().digest,
        "source": _digest(sources, extensions),
        "extensions": extensions,
    }
    numbers: dict[str, Any] = {"sizes": listing.sizes}
    strings = {"names": listing.names}
    if table is not None:
        opener, layout, stored = table
        head |= {"options": row_options(opener), "samples": int(layout.rows.sum())}
        files = stored.listing.name_order()
        counts = np.diff(layout.firsts)[files]
        numbers |= {"blocks": counts, "rows": layout.rows[ranges(layout.firsts[files], counts)]}
    if snapshot:
        place = listing.places[0]
        # A web address may hold a secret, and an archive is listed at once.
        if len(set(listing.places)) > 1 or listing.archives or place.scheme in WEB:
            raise UsageError(
                "a snapshot is of files in one bucket or on a disk, not of an archive, a web "
                "server or several stores. Leave --snapshot out."
            )
        head |= {"snapshot": True, "place": "" if place.local else place.url("")}
        head |= {"folders": listing.folders, "bases": listing.bases, "by_name": listing.by_name}
        head["kinds"] = [search.kind for search in listing.searches]
        numbers["origins"] = listing.origins
        strings |= {"keys": listing.keys, "versions": listing.versions}
    numbers |= {f"{name}_lengths": np.diff(each.offsets) for name, each in strings.items()}
    arrays = {name: each.astype("<i8").tobytes() for name, each in numbers.items()}
    arrays |= {name: bytes(each.buffer) for name, each in strings.items()}
    if snapshot:
        arrays["ids"] = listing.ids.tobytes()
    head["arrays"] = {name: len(data) for name, data in arrays.items()}
    contents = json.dumps(head).encode() + b"\n" + zlib.compress(b"".join(arrays.values()), 1)
    return contents + xxhash.xxh3_64_digest(contents)


def read_index(path: str, options: Mapping[str, Any], session: Session) -> IndexFile:
    url = describe([path])
    listing = list_sources([path], None, options, find_remote)
    file = listing.file(0)
    start = session.read([Span(file, 0, min(file.size, len(MAGIC) + 8))], keep=False)[0]
    version = start.removeprefix(MAGIC).partition(b",")[0]
    if len(listing) > 1 or not start.startswith(MAGIC) or not version.isdigit():
        raise FormatError(f"{url} is not an index file. Write one with `forebay index`.")
    if int(version) > FORMAT:
        raise FormatError(
            f"the index {url} has format {int(version)}, from a later Forebay. Upgrade to read it."
        )
    _check_size(url, file.size)
    contents = session.read([file.whole])[0]
    line, _, packed = contents[:-8].partition(b"\n")
    if xxhash.xxh3_64_digest(contents[:-8]) != contents[-8:]:
        raise FormatError(f"the index {url} is damaged or cut short. {_AGAIN}.")
    head = json.loads(line)
    _check_size(url, total := sum(head["arrays"].values()))
    if len(body := zlib.decompressobj().decompress(packed, max(total, 0) + 1)) != total:
        raise FormatError(f"the index {url} does not have the size that it states. {_AGAIN}.")
    stream = io.BytesIO(body)
    arrays = {name: stream.read(size) for name, size in head["arrays"].items()}
    return IndexFile(url, file.id, head, arrays)


def _check_size(url: str, size: int) -> None:
    if size > MOST_BYTES:
        raise FormatError(
            f"the index {url} holds more than {MOST_BYTES >> 30} GiB, which is the limit. Index "
            "parts of the source apart, and join them with fb.concat."
        )


def _digest(sources: Sequence[str], extensions: Sequence[str] | None) -> str:
    return xxhash.xxh3_128_hexdigest(encode(json.dumps([sources, extensions])))
