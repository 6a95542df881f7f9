"""Open chosen record batches of one Arrow file, given its layout."""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from pyarrow import types as kinds

from forebay.fetch.access import Access
from forebay.fetch.ranged import merged
from forebay.formats.arrow.detach import detached
from forebay.formats.arrow.messages import (
    Bytes,
    Malformed,
    compressed_sizes,
    decode,
    header_size,
    is_native,
)
from forebay.formats.arrow.walk import ArrowOffsets, needed
from forebay.formats.columns.schema import Schema
from forebay.formats.expansion import check_expansion
from forebay.storage.files import File, Span

GAP_BYTES = 1 << 10  # Between two wanted buffers, this much is fetched instead of asking twice.


class ColumnParts(NamedTuple):
    """Which of a batch's arrays and buffers make up a column."""

    type: pa.DataType
    nodes: range
    buffers: range


def places(fields: Sequence[pa.Field], node: int = 0, buffer: int = 0) -> list[ColumnParts]:
    found = []
    for field in fields:
        nodes, buffers = _parts(field.type)
        found.append(
            ColumnParts(field.type, range(node, node + nodes), range(buffer, buffer + buffers))
        )
        node += nodes
        buffer += buffers
    return found


def _parts(kind: pa.DataType) -> tuple[int, int]:
    if isinstance(kind, pa.BaseExtensionType):
        return _parts(kind.storage_type)
    no_bitmap = kinds.is_null(kind) or kinds.is_union(kind) or kinds.is_run_end_encoded(kind)
    children = [_parts(kind.field(at).type) for at in range(kind.num_fields)]
    nodes, buffers = zip((1, kind.num_buffers - no_bitmap), *children, strict=True)
    return sum(nodes), sum(buffers)


@lru_cache(16)  # The files of a dataset mostly have the same schema.
def stored_schema(message: bytes) -> tuple[pa.Schema, list[ColumnParts]]:
    schema = decode([message]).schema
    return schema, places(schema)


def checked_fields(file: File, message: bytes, schema: Schema) -> dict[int, str]:
    """The dataset's columns by their numbers in a file, once its schema is known to fit."""
    stored = stored_schema(message)[0]
    schema.check(file, stored)
    return {at: name for at, name in enumerate(stored.names) if name in schema.types}


def open_messages(
    file: File, messages: Sequence[Bytes], fields: Sequence[int] = (), raw: bool = False
) -> pa.Table:
    """These fields of these messages, or all. Validate the table before reading its values.

    The first message is the schema. If `raw`, none is compressed.
    """
    if not raw:
        check_expansion(file.url, file.size, _expanded(messages, fields))
    if not file.place.local:
        return decode(messages, fields)
    table = decode(_headers_copied(messages), fields)
    return pa.Table.from_arrays(list(map(detached, table.columns)), schema=table.schema)


def to_table(
    file: File, messages: Sequence[Bytes], fields: Sequence[int], schema: Schema, raw: bool = False
) -> pa.Table:
    """`open_messages`, validated and in the dataset's types. With no `fields` it has no columns."""
    table = open_messages(file, messages, fields or [0], raw)
    for column in table.columns if fields else ():
        # Offsets that point outside a buffer would crash. Odd dates and decimals do no harm.
        harmless = kinds.is_primitive(column.type) or kinds.is_decimal(column.type)
        column.validate(full=not harmless)
    return schema.conform(file, table)


def _expanded(messages: Sequence[Bytes], fields: Sequence[int]) -> int:
    """The bytes that decompressing these fields, or all, would take."""
    found = stored_schema(bytes(messages[0]))[1] if fields else []
    total = 0
    for sizes in filter(None, map(compressed_sizes, messages[1:])):
        if found and len(sizes) == found[-1].buffers.stop:
            total += sum(sizes[at] for field in fields for at in found[field].buffers)
        else:  # A dictionary, or a batch whose columns cannot be told apart.
            total += sum(sizes)
    return total


def _headers_copied(messages: Sequence[Bytes]) -> Iterator[Bytes]:
    """Each header and each body. pyarrow would crash if a header changed after its check."""
    for message in messages:
        size = header_size(message)
        yield bytes(message[:size])
        if size < len(message):
            yield message[size:]


class Batches:
    """The record batches of one file, which are read as they are asked for."""

    def __init__(self, file: File, layout: ArrowOffsets, schema: Schema, access: Access) -> None:
        self.file = file
        self.layout = layout
        self.schema = schema
        self.access = access
        found = stored_schema(layout.schema)[1]
        empty = not layout.batches[:, 3].any()
        self.fields = {} if empty else checked_fields(file, layout.schema, schema)
        # Whether values are stored as they are used, so that nothing is worth caching.
        self.raw = is_native(layout.schema) and not layout.batches[:, 4].any()
        # Unknown where a type's buffers are not as many as expected, as with views and old unions.
        self.places: list[ColumnParts] | None = None
        counts = layout.nodes.shape[1], layout.buffers.shape[1]
        if found and (found[-1].nodes.stop, found[-1].buffers.stop) == counts:
            offsets, sizes = layout.buffers.T
            room = layout.batches[:, 2] - layout.batches[:, 1]
            if (layout.buffers < 0).any() or (sizes > room - offsets)[sizes > 0].any():
                raise Malformed("a batch's buffers lie outside it")
            self.places = found

    def read(self, numbers: Sequence[int], schema: Schema, keep: bool) -> pa.Table:
        """These batches, given in order, with the columns of `schema`."""
        batches = self.layout.batches
        if not (numbers := [number for number in numbers if batches[number, 3]]):
            return schema.conform(self.file, pa.table({}))
        fields = [at for at, name in self.fields.items() if name in schema.types]
        spans = list(self._spans(numbers, fields))
        if self.file.place.local:
            data = self.access.view(self.file.whole).data
            messages: list[Bytes] = [data[whole.start : whole.stop] for whole, _ in spans]
        else:
            found = iter(self.access.read([span for _, parts in spans for span in parts], keep))
            messages = [_assemble(whole, parts, found) for whole, parts in spans]
        return to_table(self.file, [self.layout.schema, *messages], fields, schema, self.raw)

    def _spans(
        self, numbers: Sequence[int], fields: list[int]
    ) -> Iterator[tuple[Span, list[Span]]]:
        """Each message that it takes to open these batches, and the parts of it that are needed."""
        layout = self.layout
        wanted = None
        since = -1
        if self.places and len(fields) < len(self.places) and not self.file.place.local:
            wanted = [at for field in fields or [0] for at in self.places[field].buffers]
        for number in numbers:
            start, body, stop = layout.batches[number, :3].tolist()
            # In a file with a footer, a dictionary holds for every batch, wherever it stands.
            until = self.file.size if layout.has_footer else start
            for each in needed([one for one in layout.dictionaries if since < one.start < until]):
                yield (whole := Span(self.file, each.start, each.stop)), [whole]
            since = until
            whole = Span(self.file, start, stop)
            if wanted is None:
                yield whole, [whole]
                continue
            buffers = layout.buffers[number, wanted]
            offsets, sizes = buffers[buffers[:, 1] > 0].T
            starts = np.append(body + offsets, start)
            stops = np.append(body + offsets + sizes, body)
            yield whole, merged(self.file, starts, stops, GAP_BYTES)


def _assemble(whole: Span, parts: list[Span], found: Iterator[bytes]) -> Bytes:
    if parts == [whole]:
        return next(found)
    message = np.zeros(whole.size, np.uint8).data  # Pages that are never written take no memory.
    for part in parts:
        message[part.start - whole.start : part.stop - whole.start] = next(found)
    return message
