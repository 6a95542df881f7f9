"""What MDS and LitData have in common: shards that hold a count, offsets, and then the rows.

A row is the sizes of some of its fields, and then the fields. The index tells how many rows a shard
has, so it is cut into blocks of rows without being read.
"""

from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from forebay._errors import FormatError
from forebay._mapping import Buffer
from forebay.fetch.access import Access
from forebay.fetch.inflated import Compressed, Inflation
from forebay.fetch.ranged import part_sizes
from forebay.formats.base import Column, Columns, Cut, Format, Rows, Stored
from forebay.formats.converted.shard_index import FoundFile
from forebay.formats.converted.shard_values import DAMAGE, Encoding, gather
from forebay.formats.expansion import check_expansion
from forebay.order.hashing import Indices
from forebay.storage.compression import Codec
from forebay.storage.files import File, Span
from forebay.storage.listing.listing import Listing
from forebay.storage.ranges import RangeReader, StreamReader

# Every lane opens a block before the first batch. Smaller ones would only cost more requests.
BLOCK_BYTES = 1 << 20
HEAD_BYTES = 64 << 10  # Offsets that fit are fetched once a shard; the rest, once a block.
LARGE_ROW_BYTES = 16 << 10  # For larger rows, a worker reading a value is quicker than sending it.
STREAMED: dict[str, Codec] = {"gz": "gzip", "bz2": "bz2", "zstd": "zstd"}
AT_ONCE = {"br": "brotli", "snappy": "snappy"}


class RowEncoding(NamedTuple):
    """The fields of a stored row, and the columns that they make."""

    url: str  # Of a file that has this encoding or describes it, for messages.
    sizes: tuple[int | None, ...]  # Each field's size, or None where the row stores it.
    fields: Mapping[str, Encoding]
    # If LitData may keep the rows as Arrow instead: each column, with its type if it is of numbers.
    arrow: Mapping[str, np.dtype[Any] | None] = {}


class ShardInfo(NamedTuple):
    """What the index says about one shard, and how the shard is cut into blocks."""

    found: FoundFile
    rows: int
    size: int  # About how many bytes the rows take, uncompressed.
    step: int  # The rows in a block.
    layout: RowEncoding
    codec: str | None = None  # What the whole file is compressed with. `size` is then the index's.
    items: int = 0  # The items that the writer stored, if the reader cuts them into other rows.

    @property
    def table(self) -> int:
        """The bytes of the count and the offsets."""
        return 4 * (self.items or self.rows) + 8


def rows_a_block(rows: int, size: int) -> int:
    """The rows in a block: a power of two, so that blocks line up with LitData's groups."""
    return 1 << (max(1, 3 * BLOCK_BYTES * rows // max(1, 2 * size)).bit_length() - 1)


def damaged(file: File, problem: str) -> FormatError:
    return FormatError(f"{file.url} is damaged: {problem}. Replace the file.")


def check_size(file: File, size: int, index: str) -> None:
    if file.size != size:
        raise FormatError(
            f"{file.url} has {file.size:,} bytes, but {index} says {size:,}. The copy may be "
            "unfinished, or the index may belong to other files. Copy the whole folder again."
        )


class ShardReader(RangeReader):
    """Parts of one file, through the cache. Its first `head` bytes are fetched together."""

    def __init__(self, file: File, access: Access, head: int) -> None:
        self.file = file
        self.size = file.size
        self._access = access
        self._head = self._fetch(0, min(head, HEAD_BYTES, file.size))

    def read(self, start: int, stop: int) -> memoryview:
        return self._head[start:stop] if stop <= len(self._head) else self._fetch(start, stop)

    def get(self, start: int, stop: int) -> Buffer:
        """Like `read`, for a range that the file itself gave, and which may be outside it."""
        if not 0 <= start <= stop <= self.size:
            raise damaged(
                self.file, f"it points to bytes {start:,} to {stop:,}, and has {self.size:,}"
            )
        return np.frombuffer(self.read(start, stop), np.uint8)

    def at_hand(self, span: Span) -> bool:
        """Whether any process can read parts of this span, which `get` gave, at little cost."""
        if self.file.member is not None:
            return False
        return self.file.place.local or self._access.session.cache.has(span.entry)

    def _fetch(self, start: int, stop: int) -> memoryview:
        return self._access.view(Span(self.file, start, stop)).data


class InflatedShardReader(ShardReader):
    """Parts of a compressed shard's contents: its offsets, and later ones in turn.

    Each part is a cache entry of its own, unlike an archive's pieces, so that a block is one map.
    """

    def __init__(self, file: File, access: Access, shard: ShardInfo) -> None:
        self.file = file
        self.size = shard.size + shard.table
        self._access = access
        check_expansion(file.url, file.size, self.size)
        self._stream = StreamReader(_inflated(file, shard, access))
        self._head = self._fetch(0, shard.table)
        # LitData's indexes of 2024 leave the offsets out of the size.
        if int.from_bytes(self._head[-4:], "little") != self.size:
            self.size = shard.size

    def at_hand(self, span: Span) -> bool:
        return False

    def catch_up(self, edges: Sequence[int]) -> None:
        """Keep the blocks between these edges, if the last has to be inflated and they precede it.

        Otherwise reading blocks in a random order would inflate the file once for each.
        """
        *earlier, wanted = pairwise(edges)
        if not self._access.has_derived(self.file, _part_name(*wanted)):
            for block in earlier:
                if not self._access.has_derived(self.file, _part_name(*block)):
                    self.get(*block)

    def _fetch(self, start: int, stop: int) -> memoryview:
        def inflate() -> memoryview:
            if start < self._stream.start:
                raise damaged(self.file, "its rows overlap")
            # Asking for a byte past the end also has the codec check its checksum.
            data = self._stream.read(start, stop + (stop == self.size))
            if len(data) != stop - start:
                amount = "fewer" if len(data) < stop - start else "more"
                raise damaged(self.file, f"it holds {amount} bytes than the index says")
            return data

        return self._access.derived(self.file, _part_name(start, stop), inflate).data


def _part_name(start: int, stop: int) -> str:
    return f"inflated1-{start}-{stop}"


def _inflated(file: File, shard: ShardInfo, access: Access) -> Iterator[bytes]:
    codec = shard.codec or ""
    if codec in STREAMED:
        inflation = Inflation(Compressed(file, STREAMED[codec]))
        inflation.session = access.session
        yield from (data for _, data in inflation.data)
        return
    import pyarrow as pa

    (data,) = access.read([file.whole], keep=False)
    try:
        yield pa.decompress(data, shard.size, AT_ONCE[codec], asbytes=True)
    except (OSError, pa.ArrowException) as error:
        raise damaged(file, f"it is not {AT_ONCE[codec]} data ({error})") from None


def read_offsets(source: ShardReader, table: int, start: int, stop: int) -> Indices:
    """Where rows `start` to `stop` begin and end, by the table at `table`."""
    offsets = source.get(table + 4 * start, table + 4 * stop + 4).view("<u4").astype(np.int64)
    if (np.diff(offsets) < 0).any():
        raise damaged(source.file, f"the offsets of rows {start:,} to {stop:,} go backwards")
    return offsets


def check_count(source: ShardReader, at: int, rows: int) -> None:
    if (stored := int(source.get(at, at + 4).view("<u4")[0])) != rows:
        raise damaged(source.file, f"it has {stored:,} rows, and its index says {rows:,}")


class RowBytes(NamedTuple):
    """Some rows' bytes, and where in them each row begins and the last one ends."""

    data: Buffer
    offsets: Indices
    span: Span | None = None  # Where the same bytes can be read without a request.


class ShardRows(Rows):
    """A block's rows. The `large` columns are left `Stored`, for the workers to read."""

    def __init__(
        self, source: ShardReader, body: RowBytes, layout: RowEncoding, shards: "ShardFormat"
    ) -> None:
        file = source.file
        data, offsets, self._span = body
        self._source = source
        self._data = data
        self.nbytes = len(data)
        self._large = shards.large
        self.mapped = bool(body.span)
        self._fields = {name: layout.fields[name] for name in shards.columns}
        told = [at for at, size in enumerate(layout.sizes) if size is None]
        header = 4 * len(told)
        begins = offsets[:-1]
        if (np.diff(offsets) < header).any():
            raise damaged(file, "a row is too short for its fields")
        sizes = np.tile(np.array([header, *(s or 0 for s in layout.sizes)]), (len(begins), 1))
        sizes[:, 1:][:, told] = gather(data, begins, header).view("<u4")
        self._edges = sizes.cumsum(axis=1) + begins[:, None]
        if (self._edges[:, -1] != offsets[1:]).any():
            raise damaged(file, "the sizes of a row's fields do not add up to the row's")
        for name, encoding in self._fields.items():
            size = encoding.size
            if size is not None and (sizes[:, encoding.places[0] + 1] != size).any():
                raise damaged(file, f"a value of {name!r} is not the size of {encoding.name}")

    def __len__(self) -> int:
        return len(self._edges)

    def take(self, rows: Indices) -> Columns:
        edges = self._edges[rows]
        return {name: self._column(name, field, edges) for name, field in self._fields.items()}

    def _column(self, name: str, encoding: Encoding, edges: Indices) -> Column:
        places = encoding.places
        if encoding.dtype is not None:
            return encoding.gather(self._data, edges[:, places[0]])
        if name in self._large:
            return self._stored(edges[:, places[0] : places[0] + 2].tolist())
        data = self._data.data
        parts = [[data[a:b].tobytes() for a, b in edges[:, at : at + 2].tolist()] for at in places]
        values: list[Any] = parts[0] if len(parts) == 1 else list(zip(*parts, strict=True))
        if not parts:
            values = [()] * len(edges)
        if encoding.late or encoding.decode is None:
            return values
        try:
            return list(map(encoding.decode, values))
        except DAMAGE as error:
            raise damaged(
                self._source.file, f"a value of {name!r} is not {encoding.name} ({error})"
            ) from None

    def _stored(self, extents: list[list[int]]) -> Stored:
        if (span := self._span) is None or not self._source.at_hand(span):
            return Stored(self._data[start:stop].tobytes() for start, stop in extents)  # type: ignore[misc]
        file = span.file
        base = span.start
        within = None if file.place.local else span
        return Stored(Span(file, base + a, base + b, within=within) for a, b in extents)


class ShardFormat(Format):
    """Shards of rows, as MDS has them. LitData's kinds of chunk are subclasses."""

    stored_name = "Shards"

    def __init__(
        self, listing: Listing, shards: list[ShardInfo], wanted: Sequence[str] | None
    ) -> None:
        self.listing = listing.holding(*zip(*(shard.found for shard in shards), strict=True))
        self.shards = shards
        self.columns = agree({shard.layout.url: shard.layout.fields for shard in shards}, wanted)
        layout = shards[0].layout
        size = sum(shard.size for shard in shards)
        large = size >= LARGE_ROW_BYTES * sum(shard.rows for shard in shards) and not layout.arrow
        fields = [(name, layout.fields[name]) for name in self.columns]
        self.large = {name for name, encoding in fields if large and encoding.stays_bytes}
        self.signature = repr([(name, encoding.name) for name, encoding in fields])
        if late := {name: encoding.decode for name, encoding in fields if encoding.late}:
            self.parser = late.get

    def cut(self, access: Access) -> list[Cut]:
        cuts = []
        for shard in self.shards:
            rows = part_sizes(shard.rows, shard.step)
            sizes = [count * shard.size // max(1, shard.rows) for count in rows]
            cuts.append(Cut(sizes, rows, sequential=shard.codec is not None))
        return cuts

    def blocks(self, file: int, first: int, access: Access) -> Iterator[Rows]:
        shard = self.shards[file]
        source: ShardReader
        if shard.codec:
            source = InflatedShardReader(self.file(file), access, shard)
            if first:
                offsets = self.offsets(source, shard, 0, min((first + 1) * shard.step, shard.rows))
                source.catch_up([*offsets[: -1 : shard.step].tolist(), int(offsets[-1])])
        else:
            source = ShardReader(self.file(file), access, self.head(shard))
        for start in range(first * shard.step, max(1, shard.rows), shard.step):
            yield self.block(source, shard, start, min(start + shard.step, shard.rows))

    def head(self, shard: ShardInfo) -> int:
        """How many bytes at a shard's start tell where its rows are."""
        return shard.table

    def offsets(self, source: ShardReader, shard: ShardInfo, start: int, stop: int) -> Indices:
        """Where rows `start` to `stop` begin, and where the last of them ends."""
        check_count(source, 0, shard.rows)
        return read_offsets(source, 4, start, stop)

    def body(self, source: ShardReader, shard: ShardInfo, start: int, stop: int) -> RowBytes:
        offsets = self.offsets(source, shard, start, stop)
        span = Span(source.file, int(offsets[0]), int(offsets[-1]))
        data = source.get(span.start, span.stop)
        return RowBytes(data, offsets - span.start, span if source.at_hand(span) else None)

    def block(self, source: ShardReader, shard: ShardInfo, start: int, stop: int) -> Rows:
        return ShardRows(source, self.body(source, shard, start, stop), shard.layout, self)


def agree(files: Mapping[str, Mapping[str, Encoding]], wanted: Sequence[str] | None) -> list[str]:
    """The columns to read, which must be alike in all files. `files` has their columns by URL."""
    names = list(dict.fromkeys(name for fields in files.values() for name in fields))
    names = names if wanted is None else [name for name in wanted if name in names]
    for name in names:
        kinds = {
            f"as {fields[name].name}" if name in fields else "not at all": url
            for url, fields in files.items()
        }
        if len(kinds) > 1:
            (one, here), (other, there) = list(kinds.items())[:2]
            raise FormatError(
                f"{here} stores {name!r} {one}, and {there} {other}. "
                "Read them apart, or leave it out with columns=."
            )
    return names
