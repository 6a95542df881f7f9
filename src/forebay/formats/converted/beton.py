"""FFCV's `.beton` files: a table of fixed-size records, which point to the larger values."""

import json
import struct
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from forebay._errors import FormatError
from forebay._memo import Memo
from forebay.fetch.access import Access
from forebay.fetch.threads import waiting
from forebay.formats.base import Column, Columns, Cut, Format, Opener, Rows, Stored
from forebay.formats.converted import shard_values as values
from forebay.formats.converted.shard_values import DAMAGE, Encoding
from forebay.formats.converted.shards import ShardReader, agree, damaged
from forebay.order.addresses import parts_at
from forebay.order.hashing import Indices
from forebay.storage.files import File, Span
from forebay.storage.listing.listing import Listing

VERSION = 2
_HEADER = struct.Struct("<HHIQQ")  # Version, fields, page size, rows, where the allocations are.
_FIELD = struct.Struct("<B16s1024s")  # Kind, name, arguments.
_ARRAY = struct.Struct("<32QQ")  # The shape, and the length of the type's description.
_HEAD_BYTES = 16 << 10  # The header and 15 fields, in one request.
_JPEG = 0
_RAW = 1

# Sizes and pointers are unsigned in the file. Read as signed, an absurd one is negative.
_SIZED = np.dtype([("at", "<i8"), ("size", "<i8")])
_IMAGE = np.dtype([("mode", "u1"), ("width", "<u2"), ("height", "<u2"), ("at", "<i8")])
_ALLOCATION = np.dtype([("row", "<i8"), ("at", "<i8"), ("size", "<i8")])
KINDS: dict[int, tuple[str, DTypeLike]] = {
    0: ("float", "<f8"),
    1: ("int", "<i8"),
    2: ("image", _IMAGE),
    3: ("bytes", _SIZED),
    4: ("array", "<i8"),
    5: ("json", _SIZED),
    6: ("array", "<i8"),
}


@dataclass(frozen=True)
class BetonOpener(Opener):
    """Opens the files of `read_beton`, which has no options of its own."""

    name = "read_beton"
    extensions = (".beton", ".ffcv")

    def open(
        self, listing: Listing, columns: Sequence[str] | None, access: Access
    ) -> "BetonFormat":
        files = listing.all_files()
        return BetonFormat(
            listing, list(access.each(partial(_BetonFile, access=access), files)), columns
        )


class _BetonFile:
    """One file's records."""

    def __init__(self, file: File, access: Access) -> None:
        self.file = file
        source = ShardReader(file, access, _HEAD_BYTES)
        header = source.get(0, _HEADER.size).tobytes()
        version, count, self._page, rows, self._end = _HEADER.unpack(header)
        if version != VERSION:
            raise FormatError(
                f"{file.url} is not a beton file, or has the unknown version {version}. "
                f"Only version {VERSION}, which FFCV 1.0 writes, can be read."
            )
        table = _HEADER.size + count * _FIELD.size
        described = _FIELD.iter_unpack(source.get(_HEADER.size, table).tobytes())
        self.encodings: dict[str, Encoding] = {}
        entries = []
        try:
            for kind, stored_name, arguments in described:
                name = stored_name.partition(b"\0")[0].decode()
                if kind not in KINDS:
                    raise FormatError(
                        f"{file.url} stores {name!r} in a custom or unknown encoding, {kind}, so "
                        "its records cannot be laid out. Write it with FFCV's own field types."
                    )
                entries.append((name, KINDS[kind][1]))
                self.encodings[name] = _encoding(KINDS[kind][0], arguments)
            record = np.dtype(entries, align=True)
        except (*DAMAGE, TypeError) as error:
            raise damaged(file, f"its list of fields cannot be read ({error})") from None
        self._data = table + rows * record.itemsize
        if not count or not self._page or not self._data <= self._end <= file.size:
            raise damaged(
                file,
                f"its header points to byte {self._end:,}, and it has {file.size:,}. "
                "The writer or the copy may not have finished",
            )
        self.records = source.get(table, self._data).view(record)
        self._source = source
        self._extents = Memo()
        # The columns whose records only point to their values.
        self.pointing = [n for n, e in self.encodings.items() if e.name not in ("int", "float")]

    def has_raw(self, name: str) -> bool:
        return self.encodings[name].name == "image" and bool(self.records[name]["mode"].any())

    def extents(self, name: str) -> tuple[Indices, Indices]:
        """Where each value of a column starts, and its size."""
        with waiting(not self.file.place.local):
            return self._extents.get(name, partial(self._measure, name))

    def _starts(self, name: str) -> Indices:
        entries = self.records[name]
        return np.array(entries["at"] if entries.dtype.names else entries, np.int64)

    def _measure(self, name: str) -> tuple[Indices, Indices]:
        entries = self.records[name]
        encoding = self.encodings[name]
        starts = self._starts(name)
        if encoding.size is not None:
            sizes = np.broadcast_to(np.int64(encoding.size), len(starts))
        elif encoding.name == "image":
            if (mode := entries["mode"].max(initial=0)) > _RAW:
                raise values.unknown(self.file.url, name, f"image mode {mode}")
            sizes = 3 * entries["width"].astype(np.int64) * entries["height"]
            if (jpegs := entries["mode"] == _JPEG).any():
                sizes[jpegs] = self._allocated(starts[jpegs])
        else:
            sizes = np.array(entries["size"])
        inside = (starts >= self._data) & (sizes >= 0) & (sizes <= self._end - starts)
        if not inside.all():
            row = int(inside.argmin())
            raise damaged(
                self.file,
                f"{name!r} of row {row:,} points to byte {starts[row]:,}, where no such value is",
            )
        return starts, sizes

    def _allocated(self, starts: Indices) -> Indices:
        """The size of what is at each of these, or -1. A record does not tell a JPEG's."""
        end = self.file.size - (self.file.size - self._end) % _ALLOCATION.itemsize
        table = self._source.get(self._end, end).view(_ALLOCATION)
        if len(table):
            order = np.lexsort([table["size"], table["at"]])  # An empty value shares its place.
            known = table["at"][order]
            sizes = table["size"][order]
        else:
            # The writer leaves the table out when its workers wrote unequal shares. A value then
            # ends where the next or its page does, and decoders ignore what follows a JPEG.
            known = np.unique(np.concatenate([self._starts(name) for name in self.pointing]))
            pages = (known // self._page + 1) * self._page
            sizes = np.minimum(np.append(known[1:], self._end), pages) - known
        found = parts_at(known, starts)
        return np.where(known[found] == starts, sizes[found], -1)


def _encoding(kind: str, arguments: bytes) -> Encoding:
    if kind != "array":
        return Encoding(kind)
    *shape, length = _ARRAY.unpack_from(arguments)
    ((_, code),) = json.loads(arguments[_ARRAY.size :][:length])
    if (dtype := np.dtype(code)).kind not in "biufc" or not dtype.isnative:
        raise ValueError(f"arrays of {dtype} are not supported")
    encoding = Encoding(kind, dtype=dtype, shape=tuple(size for size in shape if size))
    if (encoding.size or 0) >> 48:
        raise ValueError(f"an array has the shape {encoding.shape}")
    return encoding._replace(name=f"{dtype}{list(encoding.shape)}")


def _json(data: bytes) -> Any:
    return values.json_text(data.partition(b"\0")[0])


def _image(stored: Any) -> bytes | NDArray[np.uint8]:
    if isinstance(stored, bytes):
        return stored
    shape, data = stored
    return values.array(np.dtype(np.uint8), shape, data).transpose(2, 0, 1)


class BetonFormat(Format):
    """Beton files. Each is one block, and any of its rows can be read by range."""

    stored_name = "Betons"
    random_access = True

    def __init__(
        self, listing: Listing, files: list[_BetonFile], wanted: Sequence[str] | None
    ) -> None:
        self.listing = listing
        self._files = files
        self.columns = agree({each.file.url: each.encodings for each in files}, wanted)
        self._mapped = all(each.file.place.local for each in files)
        parsers: dict[str, Callable[[Any], Any]] = {}
        for name in self.columns:
            encoding = files[0].encodings[name]
            if encoding.name == "json":
                parsers[name] = _json
            elif encoding.dtype is not None and not self._mapped:
                parsers[name] = partial(values.array, encoding.dtype, encoding.shape)
            elif any(each.has_raw(name) for each in files):
                parsers[name] = _image
        self.parser = parsers.get if parsers else None

    def cut(self, access: Access) -> list[Cut]:
        return [Cut([each.file.size], [len(each.records)]) for each in self._files]

    def blocks(self, file: int, first: int, access: Access) -> Iterator[Rows]:
        yield self.index(file, access)

    def index(self, file: int, access: Access) -> Rows:
        return _BetonRows(self._files[file], self.columns, access if self._mapped else None)


class _BetonRows(Rows):
    """A beton file's rows. With `local`, arrays are gathered from its map, not read one by one."""

    def __init__(self, beton: _BetonFile, columns: list[str], local: Access | None) -> None:
        self._beton = beton
        self._columns = columns
        self.nbytes = beton.records.nbytes
        self._mapped = local.view(beton.file.whole) if local else None
        self._extents = {name: beton.extents(name) for name in columns if name in beton.pointing}

    def __len__(self) -> int:
        return len(self._beton.records)

    def take(self, rows: Indices) -> Columns:
        return {name: self._column(name, rows) for name in self._columns}

    def _column(self, name: str, rows: Indices) -> Column:
        file = self._beton.file
        encoding = self._beton.encodings[name]
        entries: NDArray[Any] = self._beton.records[name][rows]
        if name not in self._extents:
            return entries
        starts, sizes = (each[rows] for each in self._extents[name])
        if encoding.dtype is not None and self._mapped is not None:
            return encoding.gather(self._mapped, starts)
        spans = map(partial(Span, file), starts.tolist(), (starts + sizes).tolist())
        if encoding.name != "image":
            return Stored(spans)
        return Stored(
            span._replace(note=(height, width, 3)) if mode == _RAW else span
            for span, (mode, width, height, _) in zip(spans, entries.tolist(), strict=True)
        )
