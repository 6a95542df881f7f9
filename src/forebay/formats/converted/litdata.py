"""LitData's chunks: rows as they are, compressed whole, by frame or by row, Arrow, or tokens."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice, pairwise
from typing import Any

import numpy as np

from forebay._errors import FormatError
from forebay.fetch.access import Access
from forebay.formats.base import Opener, Rows
from forebay.formats.converted import shard_values as values
from forebay.formats.converted.litdata_values import (
    GROUP_ROWS,
    LEAVES,
    Node,
    bare_type,
    leaf,
    nested,
    numpy_types,
)
from forebay.formats.converted.shard_index import (
    FoundFile,
    ShardFinder,
    ShardIndex,
    count,
    load_indexes,
)
from forebay.formats.converted.shard_values import Encoding
from forebay.formats.converted.shards import (
    RowBytes,
    RowEncoding,
    ShardFormat,
    ShardInfo,
    ShardReader,
    ShardRows,
    check_count,
    check_size,
    damaged,
    read_offsets,
    rows_a_block,
)
from forebay.order.hashing import Indices
from forebay.storage.compression import Inflater, inflate
from forebay.storage.listing.listing import Listing

TEXT_EXPANSION = 3  # The index does not tell what compressed frames hold, so this is a guess.
MEDIA_ROW_BYTES = 16 << 10  # Rows that are larger when compressed are taken to be media.
PLAIN = {"str", "int", "float", "bool", "bytes", "json", "pickle"}  # Leaves that Arrow may replace.

_ZSTD = b"\x28\xb5\x2f\xfd"
_FRAMED = b"LDFZ01\0\0\1\0\0\0"  # A mark, a version and flags. Three counts follow.
_FRAME = np.dtype([("row", "<u4"), ("rows", "<u4"), ("at", "<u8"), ("size", "<u4"), ("", "V4")])


@dataclass(frozen=True)
class LitDataOpener(Opener):
    """The options of `read_litdata`."""

    allow_pickle: bool = False
    block_size: int | None = None

    name = "read_litdata"
    extensions = None

    def open(self, listing: Listing, columns: Sequence[str] | None, access: Access) -> ShardFormat:
        finder = ShardFinder(listing)
        shards = list[ShardInfo]()
        indexes = load_indexes(listing, self.name, access)
        for index in indexes:
            with index.trusted():
                if not (chunks := index.content["chunks"]):
                    continue
                self._check_kind(index)
                layout = self._tokens(index) if self.block_size else self._layout(index, columns)
                located = finder.find(index, [[chunk["filename"]] for chunk in chunks])
                for chunk, (_, one) in zip(chunks, located, strict=True):
                    shards.append(self._shard(index, chunk, one, layout))
        if not shards:
            raise FormatError(f"{indexes[0].url} names no chunk. Write the dataset again.")
        kind = _TokenFormat if self.block_size else _ChunkFormat
        return kind(listing, shards, columns)

    def _check_kind(self, index: ShardIndex) -> None:
        config = index.content["config"]
        has_dim = index.content["chunks"][0].get("dim") is not None
        loader = config.get("item_loader") or ("TokensLoader" if has_dim else "PyTreeLoader")
        problem = None
        if config.get("encryption"):
            problem = "encrypted chunks, which cannot be read. Write them without encryption"
        elif loader == "ParquetLoader":
            problem = "Parquet files. Use read_parquet"
        elif loader not in ("PyTreeLoader", "TokensLoader"):
            problem = f"chunks of the unknown kind {loader!r}. Use from_sequence with LitData"
        elif (codec := config.get("compression")) and codec.partition(":")[0] != "zstd":
            problem = f"chunks with the unknown compression {codec!r}. Upgrade Forebay"
        elif loader == "TokensLoader" and not self.block_size:
            problem = "runs of tokens. Pass block_size=, the number of tokens in a sample"
        elif loader == "PyTreeLoader" and self.block_size:
            problem = "whole samples, not runs of tokens. Leave block_size= out"
        if problem:
            raise FormatError(f"{index.url} lists {problem}.")

    def _tokens(self, index: ShardIndex) -> RowEncoding:
        config = index.content["config"]
        if (dtype := bare_type(name := config["data_format"][0], numpy_types(config))) is None:
            raise values.unknown(index.url, "data", name)
        encoding = Encoding(dtype.name, dtype=dtype, shape=(self.block_size or 0,), places=(0,))
        return RowEncoding(index.url, (encoding.size,), {"data": encoding})

    def _layout(self, index: ShardIndex, wanted: Sequence[str] | None) -> RowEncoding:
        config = index.content["config"]
        formats = config["data_format"]
        version, spec = json.loads(config["data_spec"])
        if version != 1:
            raise FormatError(
                f"{index.url} has a data_spec of the unknown version {version!r}. Upgrade Forebay."
            )
        root = Node.parse(spec)
        if root.leaves != len(formats):
            raise ValueError("data_spec and data_format disagree")
        nodes = root.children if root.kind else (root,)
        names = [f"field{at}" for at in range(len(nodes))] if root.kind else ["data"]
        types = _plain_types(config, root)
        fields = {}
        left = iter(range(len(formats)))
        for name, node in zip(map(str, root.keys or names), nodes, strict=True):
            places = tuple(islice(left, node.leaves))
            encodings = []
            for at in places:
                encoding = leaf(stored := formats[at], numpy_types(config))
                if wanted is None or name in wanted:
                    encoding = self._checked(index.url, name, stored, encoding, types)
                encodings.append(encoding or Encoding(stored))
            fields[name] = nested(node, encodings)._replace(places=places)
        for name in types:  # A key that the first sample lacks is only in Arrow chunks.
            fields.setdefault(name, Encoding("json", _nothing))
        arrow = {name: _dtype(kind) for name, kind in types.items()}
        return RowEncoding(index.url, (None,) * len(formats), fields, arrow)

    def _checked(
        self, url: str, column: str, name: str, encoding: Encoding | None, types: dict[str, Any]
    ) -> Encoding:
        if encoding is None:
            raise values.unknown(url, column, name)
        if name == "pickle" and not self.allow_pickle:
            # The first sample's None is listed as a pickle, but Arrow chunks hold none.
            if '"json"' in json.dumps(types.get(column, "json")):
                raise values.refusal(url, column)
            return Encoding(name, partial(_refuse, url, column))
        return encoding._replace(late=False) if types else encoding  # Arrow's come decoded.

    def _shard(
        self, index: ShardIndex, chunk: Any, found: FoundFile, layout: RowEncoding
    ) -> ShardInfo:
        config = index.content["config"]
        file = found.file
        items = count(chunk["chunk_size"])
        size = count(chunk["chunk_bytes"])
        codec = "zstd" if f".{config.get('compression')}." in chunk["filename"] else None
        table = 4 * items + 8  # The writers of 2024 left this out of the size.
        if not codec and file.size != size + table:
            check_size(file, size, index.url)
        size = size if codec else file.size
        rows = count(chunk["dim"]) // self.block_size if self.block_size else items
        if (0 if codec else table) + rows * sum(filter(None, layout.sizes)) > size:
            raise damaged(file, f"{size:,} bytes cannot hold the {rows:,} rows in its index")
        level = config.get("compression_level")
        least = 1
        if config.get("ipc_compression") or level == "batch":  # These are inflated whole.
            least = count(config.get("compression_batch_size") or GROUP_ROWS)
        if (least > 1 or level == "sample") and size < MEDIA_ROW_BYTES * rows:
            size *= TEXT_EXPANSION
        step = max(1, rows_a_block(rows, size) // least) * least
        return ShardInfo(found, rows, size, step, layout, codec, items)


def _plain_types(config: Any, root: Node) -> dict[str, Any]:
    """The columns' types, if samples are dicts of plain values, which may be kept as Arrow."""
    plain = root.keys is not None and PLAIN.issuperset(config["data_format"])
    return dict(config.get("types") or {}) if plain else {}


def _dtype(described: Any) -> np.dtype[Any] | None:
    kind = described if isinstance(described, str) else described["type"]
    return LEAVES[kind].dtype if kind in LEAVES else None


def _nothing(_: object) -> None:
    """The value of a column that a chunk does not store."""


def _refuse(url: str, column: str, _: object) -> None:
    raise values.refusal(url, column)


class _ChunkFormat(ShardFormat):
    """LitData's chunks of samples. A dataset may mix their kinds, so first bytes tell each."""

    stored_name = "_Chunks"

    def head(self, shard: ShardInfo) -> int:
        return 28 + 4 * shard.rows + _FRAME.itemsize * (shard.rows // GROUP_ROWS + 1)

    def block(self, source: ShardReader, shard: ShardInfo, start: int, stop: int) -> Rows:
        if source.get(0, 4).tobytes() == _FRAMED[:4]:
            body = _frames(source, shard.rows, start, stop)
        elif not shard.codec and shard.layout.arrow and self._has_footer(source, shard):
            from forebay.formats.converted.litdata_arrow import ArrowChunkRows

            dtypes = {name: shard.layout.arrow.get(name) for name in self.columns}
            return ArrowChunkRows(source, shard.rows, start, stop, dtypes)
        else:
            data, offsets, _ = body = self.body(source, shard, start, stop)
            if data[:4].tobytes() == _ZSTD:  # As a field's size, these bytes would be over 4 GB.
                inflater = Inflater("zstd", source.file.url)  # One limit for all the rows.
                rows = []
                for begin, end in pairwise(offsets.tolist()):
                    rows.append(b"".join(inflater.feed(data[begin:end])))
                    inflater.finish()
                data = np.frombuffer(b"".join(rows), np.uint8)
                body = RowBytes(data, np.cumsum([0, *map(len, rows)]))
        return ShardRows(source, body, shard.layout, self)

    def _has_footer(self, source: ShardReader, shard: ShardInfo) -> bool:
        """Whether anything follows the last row."""
        return bool(self.offsets(source, shard, shard.rows, shard.rows)[0] < source.size)


def _frames(source: ShardReader, rows: int, start: int, stop: int) -> RowBytes:
    """The rows of a chunk whose offsets are followed by a table of zstd frames."""
    file = source.file
    if (mark := source.get(0, len(_FRAMED)).tobytes()) != _FRAMED:
        raise FormatError(
            f"{file.url} has frames of an unknown version, {mark!r}. Upgrade Forebay."
        )
    check_count(source, 12, rows)
    table = 28 + 4 * rows
    frames = int(source.get(20, 24).view("<u4")[0])
    every = source.get(table, table + _FRAME.itemsize * frames).view(_FRAME)
    used = every[(every["row"] < stop) & (every["row"].astype(np.int64) + every["rows"] > start)]
    if not len(used) or (first := int(used["row"][0])) > start:
        raise damaged(file, f"no frame holds row {start:,}")
    packed = source.get(int(used["at"][0]), int(used["at"][-1]) + int(used["size"][-1]))
    data = np.frombuffer(inflate(packed, "zstd", file.url), np.uint8)
    offsets = read_offsets(source, 24, first, stop)
    if offsets[-1] - offsets[0] > len(data):
        raise damaged(file, f"the frame of row {start:,} is shorter than its rows")
    return RowBytes(data, offsets[start - first :] - offsets[0])


class _TokenFormat(ShardFormat):
    """A chunk is one run of tokens, cut into samples of one length. The rest is dropped."""

    stored_name = "_Tokens"

    def head(self, shard: ShardInfo) -> int:
        return 4

    def offsets(self, source: ShardReader, shard: ShardInfo, start: int, stop: int) -> Indices:
        check_count(source, 0, shard.items)  # The items' offsets, which follow, are of no use.
        return shard.table + np.arange(start, stop + 1) * (shard.layout.sizes[0] or 0)
