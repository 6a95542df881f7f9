"""MosaicML Streaming's MDS shards."""

import pickle
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from decimal import Decimal
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from forebay._errors import FormatError
from forebay.fetch.access import Access
from forebay.formats.base import Opener
from forebay.formats.converted import shard_values as values
from forebay.formats.converted.shard_index import (
    FoundFile,
    ShardFinder,
    ShardIndex,
    count,
    load_indexes,
)
from forebay.formats.converted.shard_values import Encoding
from forebay.formats.converted.shards import (
    AT_ONCE,
    STREAMED,
    RowEncoding,
    ShardFormat,
    ShardInfo,
    check_size,
    damaged,
    rows_a_block,
)
from forebay.storage.listing.listing import Listing

VERSION = 2
DTYPES = {
    **{8: "uint8", 9: "int8", 16: "uint16", 17: "int16", 18: "float16"},
    **{32: "uint32", 33: "int32", 34: "float32", 64: "uint64", 65: "int64", 66: "float64"},
}


def _decimal(data: bytes) -> Decimal:
    return Decimal(data.decode())


def _array(dtype: str | None, data: bytes) -> NDArray[Any]:
    """Decode an array, stored after its type (unless given), its rank and width, and its shape."""
    at = 0 if dtype else 1
    rank, width = divmod(data[at], 4)
    shape = struct.unpack_from(f"<{rank}{'BHIQ'[width]}", data, at + 1)
    return values.array(np.dtype(dtype or DTYPES[data[0]]), shape, data, at + 1 + (rank << width))


ENCODINGS = {
    encoding.name: encoding
    for encoding in [
        *map(Encoding, ("bytes", "jpeg", "png")),
        *(Encoding(name, dtype=np.dtype(name)) for name in DTYPES.values()),
        Encoding("int", dtype=np.dtype("int64")),
        Encoding("str", bytes.decode),
        Encoding("str_int", int),
        Encoding("str_float", float),
        Encoding("str_decimal", _decimal),
        Encoding("json", values.json_text),
        Encoding("pkl", pickle.loads, late=True),
        Encoding("pil", values.pixels, late=True),
        Encoding("list[pil]", partial(values.several, values.pixels, 4)),
        Encoding("list[jpeg]", partial(values.several, bytes, 4)),
        Encoding("list[png]", partial(values.several, bytes, 4)),
        Encoding("jpeg_array", partial(values.several, bytes, 0)),
        Encoding("jpegarray", partial(values.several, bytes, 0)),
        Encoding("ndarray", partial(_array, None), late=True),
        *(Encoding(f"ndarray:{t}", partial(_array, t), late=True) for t in DTYPES.values()),
    ]
}


def _encoding(name: str) -> Encoding | None:
    match name.split(":"):
        case ["ndarray", dtype, sizes] if dtype in DTYPES.values():
            shape = tuple(count(int(size)) for size in sizes.split(","))
            return Encoding(name, dtype=np.dtype(dtype), shape=shape)
    return ENCODINGS.get(name)


@dataclass(frozen=True)
class MdsOpener(Opener):
    """The options of `read_mds`."""

    allow_pickle: bool = False

    name = "read_mds"
    extensions = None

    def open(self, listing: Listing, columns: Sequence[str] | None, access: Access) -> ShardFormat:
        finder = ShardFinder(listing)
        shards = list[ShardInfo]()
        layouts: dict[str, RowEncoding] = {}  # Each distinct one.
        indexes = load_indexes(listing, self.name, access)
        for index in indexes:
            with index.trusted():
                entries = _entries(index)
                copies = [[e["raw_data"], *filter(None, [e.get("zip_data")])] for e in entries]
                names = [[copy["basename"] for copy in each] for each in copies]
                located = finder.find(index, names)
                for entry, each, (zipped, one) in zip(entries, copies, located, strict=True):
                    check_size(one.file, count(each[zipped]["bytes"]), index.url)
                    described = [entry[f"column_{key}"] for key in ("names", "encodings", "sizes")]
                    if (key := repr(described)) not in layouts:
                        layouts[key] = self._layout(one.file.url, columns, *described)
                    shards.append(_shard(one, entry, layouts[key], bool(zipped)))
        if not shards:
            raise FormatError(f"{indexes[0].url} names no shard. Write the dataset again.")
        return ShardFormat(listing, shards, columns)

    def _layout(
        self,
        url: str,
        wanted: Sequence[str] | None,
        names: list[str],
        encodings: list[str],
        sizes: list[int | None],
    ) -> RowEncoding:
        fields = {}
        for at, (name, stored, _) in enumerate(zip(names, encodings, sizes, strict=True)):
            encoding = _encoding(stored)
            if wanted is None or name in wanted:
                if encoding is None:
                    raise values.unknown(url, name, stored)
                if stored == "pkl" and not self.allow_pickle:
                    raise values.refusal(url, name)
            fields[name] = (encoding or Encoding(stored))._replace(places=(at,))
        return RowEncoding(url, tuple(count(size) if size else None for size in sizes), fields)


def _entries(index: ShardIndex) -> list[Any]:
    entries: list[Any] = index.content["shards"]
    for version in [index.content.get("version"), *(e.get("version", VERSION) for e in entries)]:
        if version != VERSION:
            raise FormatError(
                f"{index.url} has the unknown version {version!r}, and only version {VERSION} "
                "can be read. Upgrade Forebay."
            )
    for entry in entries:
        if (kind := entry["format"]) != "mds":
            reader = {"json": "read_jsonl", "csv": "read_csv", "tsv": "read_csv"}.get(kind)
            fix = f"Use {reader}." if reader else "Upgrade Forebay."
            raise FormatError(f"{index.url} lists shards in the format {kind!r}, not MDS. {fix}")
    return entries


def _shard(found: FoundFile, entry: Any, layout: RowEncoding, zipped: bool) -> ShardInfo:
    rows = count(entry["samples"])
    size = count(entry["raw_data"]["bytes"])
    codec = entry["compression"].partition(":")[0] if zipped else None
    if zipped and codec not in STREAMED and codec not in AT_ONCE:
        raise FormatError(
            f"{found.file.url} has the unknown compression {entry['compression']!r}. "
            "Decompress it, or upgrade Forebay."
        )
    if 4 * rows + 8 > size:
        raise damaged(found.file, f"{size:,} bytes cannot hold the {rows:,} rows in its index")
    return ShardInfo(found, rows, size, rows_a_block(rows, size), layout, codec)
