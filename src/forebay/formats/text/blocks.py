"""Cut text files into blocks of whole rows: by range where that is possible, else in turn."""

import copy
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import accumulate, chain, islice
from typing import NamedTuple

import pyarrow as pa

from forebay._errors import FormatError
from forebay._memo import Memo
from forebay.fetch.access import Access
from forebay.fetch.threads import waiting
from forebay.formats.base import Bounds, Cut, Decoded, Format
from forebay.formats.text import lines
from forebay.formats.text.cells import ColumnKind
from forebay.formats.text.lines import Lines, RowError, TextDialect, after_next_break, too_long
from forebay.formats.text.sample import Excerpt
from forebay.formats.text.signatures import describe_dialect, describe_kind, digest
from forebay.formats.text.stream import HEAD_BYTES, TextUnpacker, cuttable, find_head, whole_rows
from forebay.storage.compression import MAGIC_BYTES, codec_of_magic, codec_of_name
from forebay.storage.files import File, Span
from forebay.storage.listing.listing import Listing

VERSION = 1  # Raise it when a parsed block changes, so that cached ones are made again.
BLOCK = 1 << 20  # A block of this size is worth a request, and comes soon enough for a first batch.
# A small dataset has smaller blocks, so that lanes and nodes can share it,
FEWEST_BLOCKS = 512
SMALLEST_BLOCK = 64 << 10
# and a huge one has larger blocks, so that the list of them stays small.
MOST_BLOCKS = 1 << 18
LARGEST_BLOCK = 8 << 20
EXPANSION = 4  # Typical text is so many times as large as its compressed form.
LEAST_MARGIN = 512  # So much is fetched past a block's end, where its last row probably ends.
# A multiline file with more than this share of the data is scanned for its cuts. Read in turn, it
# would stay in one lane, and batches would draw on too few places.
SCANNED_SHARE = 1 / 32
# A file that proves to be compressed is read from its start for each block, so it may have few.
REREAD_BLOCKS = 16


class TextCut(NamedTuple):
    """How one file is cut into blocks."""

    step: int  # The stored bytes of each block.
    blocks: int
    by_range: bool  # Whether there are several, and each can be read without those before it.


class TextFormat(Format):
    """What CSV and JSONL share. A subclass parses rows, and reads headers if it has any."""

    kinds: dict[str, ColumnKind]
    usual: TextDialect  # The first file's dialect, which most likely is every file's.
    above = 0  # So many lines are known to come before a header.
    multiline = False
    always_decodes = True

    def __init__(self, listing: Listing, encoding: str, sample: Sequence[Excerpt]) -> None:
        self.listing = listing
        self.encoding = encoding
        self._total = listing.total_size
        usual_block = min(max(self._total // FEWEST_BLOCKS, SMALLEST_BLOCK), BLOCK)
        self._block = min(max(self._total // MOST_BLOCKS, usual_block), LARGEST_BLOCK)
        # A store may keep `a.csv` compressed. If one such file is, the others probably are.
        self._all_packed = any(e.expansion and not codec_of_name(e.file.key) for e in sample)
        expansions = [e.expansion for e in sample if e.expansion]
        self._expansion = round(sum(expansions) / len(expansions)) if expansions else EXPANSION
        text = b"".join(e.start[: 4 * HEAD_BYTES] for e in sample)
        rows = max(text.count(b"\n"), text.count(b"\r"), 1)
        cells = rows + max(map(text.count, b",;\t|"))
        self._growth = max(round(8 * cells / max(len(text), 1)), 1)  # "0," takes 8 bytes parsed.
        self._margin = min(max(3 * len(text) // rows, LEAST_MARGIN), self._block // 4)
        # The remote files that were fetched whole for the sample are not fetched again.
        self._held = {e.file.id: e.stored for e in sample if e.stored and not e.file.place.local}
        self._dialects: dict[str, TextDialect] = {}
        self._scans: dict[str, Memo] = {}  # By file, so that files are scanned side by side.

    def read_dialect(self, head: bytes, file: File) -> TextDialect:
        return self.usual

    def parse(self, text: Lines, file: File) -> Decoded:
        raise NotImplementedError

    def settle(self, kinds: dict[str, ColumnKind], options: object) -> None:
        """Fix the columns. `options` is all else that decides a block, for `digest`."""
        self.kinds = kinds
        self.columns = list(kinds)
        self._options = options
        described = {name: describe_kind(kind) for name, kind in kinds.items()}
        usual = describe_dialect(self.usual)
        facts = VERSION, options, described, usual, self.multiline, self._block, self._all_packed
        self.signature = digest(facts, self._scanned_size)

    def only(self, columns: Sequence[str]) -> Format:
        fewer = copy.copy(self)
        wanted = set(columns)
        fewer.settle({n: kind for n, kind in self.kinds.items() if n in wanted}, self._options)
        return fewer

    def bounds(self, column: str, access: Access) -> Bounds:
        return Bounds(self.kinds[column].type, {})

    def dialect(self, head: bytes, file: File) -> TextDialect:
        return self.usual if self._is_usual(head) else self.read_dialect(head, file)

    def table(self, arrays: Sequence[pa.Array], rows: int) -> pa.Table:
        if not arrays:
            return pa.table({"": pa.nulls(rows)}).select([])
        return pa.Table.from_arrays(arrays, self.columns)

    def cut(self, access: Access) -> list[Cut]:
        cuts = []
        for key, size in zip(self.listing.keys, self.listing.sizes.tolist(), strict=True):
            step, count, by_range = self._cut(key, size)
            weight = self._growth * (max(self._expansion, 1) if self._packed(key) else 1)
            cuts.append(Cut([step * weight] * count, None, count > 1 and not by_range))
        return cuts

    def blocks(self, file: int, first: int, access: Access) -> Iterator[Callable[[], Decoded]]:
        stored = self.file(file)
        return (partial(self._parsed, text, stored) for text in self._texts(stored, first, access))

    def count(self, file: int, access: Access) -> Sequence[int] | None:
        stored = self.file(file)
        if not stored.place.local and stored.id not in self._held:
            return None  # Opening its blocks keeps them, which saves a second download.
        try:
            return [text.rows(stored.url)[1] for text in self._texts(stored, 0, access)]
        except RowError:
            return None  # Parsing says what is wrong.

    def _parsed(self, text: Lines, file: File) -> Decoded:
        if text.has_marks:
            raise FormatError(
                f"{file.url} holds the control character 0x1E or 0x1F, which cannot be read "
                "together with escaped quotes or a delimiter of several characters. Save it as a "
                "plain CSV file."
            )
        try:
            return self.parse(text, file)
        except RowError as error:
            advice = " If its quoted fields hold line breaks, pass multiline=True."
            was_cut = self._cut_of(file).by_range and not self.multiline
            raise FormatError(f"{error}{advice if was_cut else ''}") from None

    @property
    def _scanned_size(self) -> int:
        return int(self._total * SCANNED_SHARE) if self.multiline else 0

    def _packed(self, key: str) -> bool:
        return self._all_packed or codec_of_name(key.partition("?")[0]) is not None

    def _cut(self, key: str, size: int) -> TextCut:
        count = max(-(-size // (self._block // (EXPANSION if self._packed(key) else 1))), 1)
        step = max(-(-size // count), 1)
        count = max(-(-size // step), 1)
        return TextCut(step, count, count > 1 and not self._in_turn(key, size))

    def _cut_of(self, file: File) -> TextCut:
        return self._cut(file.key, file.size)

    def _in_turn(self, key: str, size: int) -> bool:
        return self._packed(key) or not cuttable(self.encoding) or size <= self._scanned_size

    def _is_usual(self, start: bytes) -> bool:
        return bool(self.usual.top) and start.startswith(self.usual.top)

    def _read(self, file: File, ranges: Sequence[tuple[int, int]], access: Access) -> list[bytes]:
        if held := self._held.get(file.id):
            return [held[start:stop] for start, stop in ranges]
        spans = [Span(file, start, min(stop, file.size)) for start, stop in ranges]
        return access.read(spans, keep=False)

    def _read_one(self, file: File, start: int, stop: int, access: Access) -> bytes:
        return self._read(file, [(start, stop)], access)[0]

    def _texts(self, file: File, first: int, access: Access) -> Iterator[Lines]:
        """The text of each of the file's blocks, from block `first` on."""
        step, count, by_range = self._cut_of(file)
        if not by_range:
            yield from self._texts_in_turn(file, first, access)
            return
        for block in range(first, count):
            start = max(block * step - 1, 0)
            ranges = [] if self.multiline else [(start, (block + 1) * step + self._margin)]
            known = file.id in self._dialects
            if not known:  # The file's start is fetched in the same round trip.
                ranges.append((0, max(len(self.usual.top), MAGIC_BYTES)))
            fetched = self._read(file, ranges, access)
            if not known:
                if codec_of_magic(fetched[-1]):
                    if count > REREAD_BLOCKS:
                        raise FormatError(
                            f"{file.url} is compressed, unlike the files around it, and its name "
                            "does not say so. Decompress it, or give it its extension, such as .gz."
                        )
                    yield next(self._texts_in_turn(file, block, access))
                    continue
                self._dialects[file.id] = self._fetch_dialect(file, fetched[-1], access)
            dialect = self._dialects[file.id]
            if self.multiline:
                edges = self._scan(file, access)
                yield Lines(self._read_one(file, edges[block], edges[block + 1], access), dialect)
                continue
            text = self._starting_in(file, block, fetched[0], dialect, access)
            if text.stray and block:  # An inch mark, or the end of a field that was cut in two?
                before = self._read_one(file, max(start - step, 0), start + self._margin, access)
                if self._starting_in(file, block - 1, before, dialect, access).unclosed is not None:
                    raise FormatError(
                        f"{file.url} has a line break in a quoted field near byte {start:,}, where "
                        "it was cut into blocks. Pass multiline=True."
                    )
            yield text

    def _texts_in_turn(self, file: File, first: int, access: Access) -> Iterator[Lines]:
        """Like `_texts`, reading the file from its start."""
        dialect, texts = self._from_start(file, access)
        return (Lines(text, dialect) for text in islice(texts, first, None))

    def _from_start(self, file: File, access: Access) -> tuple[TextDialect, Iterator[bytes]]:
        """The file's dialect, and for each block the rows that its stored bytes complete."""
        step, count, _ = self._cut_of(file)
        chunks: Iterable[memoryview]
        if count == 1 or file.id in self._held:
            chunks = [memoryview(self._read_one(file, 0, file.size, access))]
        else:
            size = step * max(BLOCK // step, 1)
            chunks = (chunk.data for chunk in access.chunks(file, size, keep=False))
        unpacker = TextUnpacker(file, self.encoding)
        texts = (
            unpacker.feed(bytes(chunk[at : at + step]))
            for chunk in chunks
            for at in range(0, len(chunk) or 1, step)
        )
        seen: list[bytes] = []

        def watched() -> Iterator[bytes]:
            for text in texts:
                seen.append(text)
                yield text

        dialect = self.dialect(find_head(watched(), file.url, self.above), file)
        return dialect, whole_rows(chain(seen, texts), count, dialect, file.url)

    def _fetch_dialect(self, file: File, start: bytes, access: Access) -> TextDialect:
        if self._is_usual(start) or not self.usual.delimiter:
            return self.usual

        def pieces() -> Iterator[bytes]:
            at = 0
            while at < file.size:
                yield self._read_one(file, at, at := 4 * at + HEAD_BYTES + 1, access)

        return self.dialect(find_head(pieces(), file.url, self.above), file)

    def _starting_in(
        self, file: File, block: int, data: bytes, dialect: TextDialect, access: Access
    ) -> Lines:
        """The rows that start in a block, given its bytes with the one before and some after."""
        step = self._cut_of(file).step
        start = max(block * step - 1, 0)
        size = min((block + 1) * step, file.size) - start
        if block * step <= len(dialect.top):
            first = len(dialect.top) - start
        else:
            first = after_next_break(data) or size
        if first >= size:
            return Lines(b"", dialect)
        while not (last := after_next_break(data, size - 1)) and start + len(data) < file.size:
            if len(data) - size > lines.MAX_ROW:
                raise too_long(file.url)
            more = min(3 * (len(data) - size), lines.MAX_ROW // 4) + self._margin
            data += self._read_one(file, start + len(data), start + len(data) + more, access)
        return Lines(data[first : last or None], dialect)

    def _scan(self, file: File, access: Access) -> Sequence[int]:
        """Where each block of a multiline file starts, and where the last one ends."""

        def scan() -> bytes:
            dialect, texts = self._from_start(file, access)
            return array("q", accumulate(map(len, texts), initial=len(dialect.top))).tobytes()

        def recall() -> Sequence[int]:
            name = digest(VERSION, self._options, describe_dialect(self.usual), self._block)
            return memoryview(access.remember(file, f"cuts-{name}", scan)).cast("q")

        # The file's blocks are opened by many threads at once, and the cache may have no room.
        with waiting():
            return self._scans.setdefault(file.id, Memo()).get("cuts", recall)
