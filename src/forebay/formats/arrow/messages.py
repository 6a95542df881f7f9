"""Parse the headers of Arrow messages, since pyarrow does not tell where their parts are."""

import struct
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple, TypeAlias

import pyarrow as pa

Bytes: TypeAlias = bytes | memoryview
Extent: TypeAlias = tuple[int, int, int]  # Where a message starts, its header ends, and it stops.

MAGIC = b"ARROW1"
MARKER = b"\xff\xff\xff\xff"  # Starts each message, since Arrow 0.15.
SCHEMA = 1
DICTIONARY = 2
BATCH = 3
OLDEST_VERSION = 3  # Arrow 0.14 left it out of footers.

_short, _int, _long = (struct.Struct(f"<{code}").unpack_from for code in "Hiq")


class Malformed(Exception):
    """Some bytes of an Arrow file are not the message that should be there."""


class Message(NamedTuple):
    """Where one message is in its file, and what its header says."""

    kind: int
    start: int
    body: int  # Where its header ends.
    stop: int
    rows: int = 0  # Only a batch has any.
    compressed: bool = False
    dictionary: int = 0  # The id of the dictionary that the message holds.
    delta: bool = False  # Whether the message adds to that dictionary instead of replacing it.
    nodes: bytes = b""  # A length and a null count for each array, depth first, as int64.
    buffers: bytes = b""  # An offset in the body and a size for each of their buffers.


def header_size(data: Bytes) -> int:
    """The size of a message's header, given its first 8 bytes. It is 0 at the stream's end."""
    prefix = 8 if data[:4] == MARKER else 4
    if len(data) < prefix:
        raise Malformed("it ends early")
    size: int = _int(data, prefix - 4)[0]
    if size < 0:
        raise Malformed("a message is damaged")
    return size and prefix + size


def parse(header: Bytes, start: int) -> Message:
    body = start + len(header)
    try:
        _, kind_at, content_at, size_at = _fields(header, _root(header), 4)
        kind = header[kind_at]
        size = size_at and _long(header, size_at)[0]
        if not (kind_at and content_at and SCHEMA <= kind <= BATCH and size >= 0):
            raise IndexError
        content = _follow(header, content_at)
        if kind == SCHEMA:
            return Message(kind, start, body, body + size)
        number = 0
        delta = False
        if kind == DICTIONARY:  # Its values are a batch within it.
            id_at, batch_at, delta_at = _fields(header, content, 3)
            number = id_at and _long(header, id_at)[0]
            delta = bool(delta_at and header[delta_at])
            content = _follow(header, batch_at)
        rows_at, nodes_at, buffers_at, codec_at = _fields(header, content, 4)
        if (rows := _long(header, rows_at)[0] if rows_at and kind == BATCH else 0) < 0:
            raise IndexError
        # Arrow 0.17 named its codec among the custom metadata.
        packed = bool(codec_at) or b"ARROW:experimental_compression" in bytes(header)
        nodes = _vector(header, nodes_at, 16)
        buffers = _vector(header, buffers_at, 16)
        return Message(kind, start, body, body + size, rows, packed, number, delta, nodes, buffers)
    except (struct.error, IndexError):
        raise Malformed(f"there is no message at byte {start:,}") from None


def compressed_sizes(message: Bytes) -> list[int]:
    """What each buffer of a batch or a dictionary says that it expands to, if it is compressed."""
    header = message[: header_size(message)]
    try:
        if not (found := parse(header, 0)).compressed:
            return []
        return [
            max(0, _long(message, found.body + offset)[0]) if size >= 8 else 0
            for offset, size in struct.iter_unpack("<2q", found.buffers)
        ]
    except (Malformed, struct.error, OverflowError):
        raise Malformed("a message is damaged") from None


def parse_footer(footer: bytes) -> tuple[bytes, list[Extent], list[Extent]]:
    """A file's schema as a message, and where its dictionaries and its batches are."""
    try:
        version_at, schema_at, *lists = _fields(footer, _follow(footer, 0), 4)
        dictionaries, batches = (
            [
                (start, start + header, start + header + body)
                for start, header, body in struct.iter_unpack("<qi4xq", _vector(footer, at, 24))
            ]
            for at in lists
        )
        version = _short(footer, version_at)[0] if version_at else OLDEST_VERSION
        # Flatbuffers point forwards, so a message's table in front of the footer can point at its
        # schema. The message at the file's start would not do: some writers get it wrong.
        to_schema = 12 + _follow(footer, schema_at)
        table = struct.pack("<i5H2xiiHB5x", 16, 10, 12, 8, 10, 4, 12, to_schema, version, SCHEMA)
    except (struct.error, IndexError):
        raise Malformed("its footer is damaged") from None
    message = table + footer + bytes(-len(footer) % 8)
    return MARKER + struct.pack("<i", len(message)) + message, dictionaries, batches


def is_native(schema: bytes) -> bool:
    """Whether this schema's numbers are little-endian."""
    content = _fields(schema, _root(schema), 3)[2]
    (order_at,) = _fields(schema, _follow(schema, content), 1)
    return not (order_at and schema[order_at])


def decode(messages: Iterable[Bytes], fields: Sequence[int] = ()) -> pa.Table:
    """These messages' batches, not copied if possible. With no `fields`, all columns are read."""
    options = pa.ipc.IpcReadOptions(use_threads=False, included_fields=list(fields))
    return pa.ipc.open_stream(_MessageStream(iter(messages)), options=options).read_all()


class _MessageStream:
    """Messages from anywhere as one stream, not copied. pyarrow never reads across two."""

    closed = False

    def __init__(self, messages: Iterator[Bytes]) -> None:
        self._messages = messages
        self._rest = memoryview(b"")

    def read(self, size: int) -> memoryview:
        if size and not self._rest:
            self._rest = memoryview(next(self._messages, b""))
        data = self._rest[:size]
        self._rest = self._rest[size:]
        return data

    read_buffer = read

    def close(self) -> None:
        pass


def _root(header: Bytes) -> int:
    """Where a message's outermost table is."""
    return _follow(header, 8 if header[:4] == MARKER else 4)


def _follow(data: Bytes, at: int) -> int:
    step: int = _int(data, at)[0]
    if step <= 0:
        raise IndexError
    return at + step


def _fields(data: Bytes, table: int, count: int) -> list[int]:
    """Where a flatbuffer table's first fields are, with 0 for those left at their default."""
    if (index := table - _int(data, table)[0]) < 0:
        raise IndexError
    stored = max(0, min(count, _short(data, index)[0] // 2 - 2))
    offsets = struct.unpack_from(f"<{stored}H", data, index + 4)
    return [offset and table + offset for offset in offsets] + [0] * (count - stored)


def _vector(data: Bytes, at: int, width: int) -> bytes:
    if not at:
        return b""
    start = _follow(data, at) + 4
    if not start <= (stop := start + width * _int(data, start - 4)[0]) <= len(data):
        raise IndexError
    return bytes(data[start:stop])
