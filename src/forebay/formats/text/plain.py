"""Plain text, in which each line, each paragraph or each file is a row."""

import re
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import islice

import numpy as np
import pyarrow as pa

from forebay.fetch.access import Access
from forebay.formats.text import lines
from forebay.formats.text.blocks import TextCut, TextFormat
from forebay.formats.text.cells import ColumnKind, from_buffers, offsets
from forebay.formats.text.lines import BOM, TextDialect, too_long
from forebay.formats.text.sample import read_sample
from forebay.formats.text.signatures import Described
from forebay.formats.text.stream import to_utf8
from forebay.storage.files import File
from forebay.storage.listing.listing import Listing

PARAGRAPH_MARGIN = 8 << 10  # So much is fetched past a block's end, where its last one may end.
_EMPTY_LINE = re.compile(rb"\n[ \t\r]*\n|\r[ \t]*\r")
_EMPTY_LINES = re.compile(rb"\n(?:[ \t]*\n)+")


class PlainFormat(TextFormat):
    """One column, `text`. Every kind of line break becomes a line feed."""

    stored_name = "PlainFormat"
    usual = TextDialect()

    def __init__(self, by: str, encoding: str, listing: Listing, access: Access) -> None:
        self._by = by
        super().__init__(listing, encoding, read_sample(listing, encoding, 0, access))
        self.settle({"text": ColumnKind(pa.string())}, Described("Text", by=by, encoding=encoding))

    def blocks(self, file: int, first: int, access: Access) -> Iterator[Callable[[], pa.Table]]:
        stored = self.file(file)
        texts: Iterator[bytes]
        if self._by == "line":
            texts = (text.data for text in self._texts(stored, first, access))
        elif self._by == "file":
            texts = self._from_start(stored, access)[1]
        elif (cut := self._cut_of(stored)).by_range:
            texts = (self._paragraphs(stored, n, access) for n in range(first, cut.blocks))
        else:
            texts = islice(self._paragraphs_in_turn(stored, access), first, None)
        return (partial(self._table, text, stored) for text in texts)

    def count(self, file: int, access: Access) -> Sequence[int] | None:
        return [1] if self._by == "file" else None

    def _cut(self, key: str, size: int) -> TextCut:
        return TextCut(max(size, 1), 1, False) if self._by == "file" else super()._cut(key, size)

    def _table(self, data: bytes, file: File) -> pa.Table:
        data = to_utf8(data, self.encoding, file.url).removeprefix(BOM)
        if b"\r" in data:
            data = data.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
        rows = [data]
        if self._by != "file":
            parts = (
                data.split(b"\n") if self._by == "line" else _EMPTY_LINES.split(b"\n%b\n" % data)
            )
            rows = [part.strip(b"\n") for part in parts if part and not part.isspace()]
        edges = offsets(list(map(len, rows)))
        array = from_buffers(pa.string(), np.ones(len(rows), bool), edges, b"".join(rows))
        return self.table([array] if self.columns else [], len(rows))

    def _paragraphs(self, file: File, block: int, access: Access) -> bytes:
        """From the first empty line in a block to the first one after it."""
        step = self._cut_of(file).step
        start = block * step
        data = self._read_one(file, start, start + step + PARAGRAPH_MARGIN, access)
        while (last := _EMPTY_LINE.search(data, step)) is None and start + len(data) < file.size:
            if len(data) - step > lines.MAX_ROW:
                raise too_long(file.url)
            if block and _EMPTY_LINE.search(data) is None and data[-1:] not in b" \t\r\n":
                return b""
            data += self._read_one(file, start + len(data), start + 2 * len(data), access)
        first = _EMPTY_LINE.search(data)
        begin = (first.end() if first else len(data)) if block else 0
        return data[begin : last.end() if last else None]

    def _paragraphs_in_turn(self, file: File, access: Access) -> Iterator[bytes]:
        """For each block, the paragraphs that its bytes complete."""
        pending = b""
        blocks = self._cut_of(file).blocks
        for number, text in enumerate(self._from_start(file, access)[1], 1):
            pending += text
            ends = [found.end() for found in _EMPTY_LINE.finditer(pending)]
            end = len(pending) if number == blocks else max(ends, default=0)
            if len(pending) - end > lines.MAX_ROW:
                raise too_long(file.url)
            yield pending[:end]
            pending = pending[end:]
