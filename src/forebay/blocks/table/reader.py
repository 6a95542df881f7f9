"""Readers of a table's rows: along the lanes, or from anywhere."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import xxhash
from numpy.typing import NDArray

from forebay._errors import FormatError
from forebay._kept import Kept
from forebay._memo import Memo
from forebay._progress import Progress
from forebay.blocks.source import Reader, by_value
from forebay.blocks.table.counting import Counter
from forebay.blocks.table.opening import Block, Blocks
from forebay.fetch.access import Access
from forebay.formats.base import Columns, Format, Rows
from forebay.formats.layout import Layout
from forebay.order.hashing import Indices, Keys
from forebay.order.lanes import ROW_BITS
from forebay.samples.gather import fill_nulls, merge, unpacked
from forebay.samples.samples import Origin, Origins, Samples
from forebay.storage.files import File

FILE_ROW_BITS = 40
BLOCKS_AHEAD = 64  # Of one gather from all over a table.
QUICK_FILE_BYTES = 16 << 20  # Smaller local files are opened sooner than threads are started.


class Part(NamedTuple):
    """A block or an index, and where its rows go."""

    rows: Rows
    places: Indices
    file: File


@dataclass(eq=False)
class Table:
    """A table as one session reads it. Rows that come by range need no other file's blocks."""

    format: Format
    cut: Callable[[], Layout]
    access: Access
    source: str
    columns: list[str]
    constants: dict[str, NDArray[Any]]
    fill_null: Any
    closed: bool  # Whether columns besides `columns` are left out.

    def __post_init__(self) -> None:
        self.budget = self.access.session.settings.memory_limit // 2
        self.kept = Kept(self.budget)
        self.stored = any(name not in self.constants for name in self.columns)
        self._memo = Memo()

    @cached_property
    def layout(self) -> Layout:
        return self.cut()

    @property
    def blocks(self) -> Blocks:
        return self._memo.get("blocks", lambda: Blocks(self.format, self.layout, self.access))

    @property
    def counter(self) -> Counter:
        return self._memo.get("counter", lambda: Counter(self.blocks, self.source))

    @property
    def has_blocks(self) -> bool:
        return "blocks" in self._memo.values

    @cached_property
    def fits(self) -> bool:
        """Whether all its blocks may be open at once."""
        return bool(self.layout.sizes.sum() <= self.budget)

    def gather(self, parts: list[Part], which: Indices, rows: Indices) -> Columns:
        first = parts[0].rows
        if first.kind is not None and all(part.rows.kind is first.kind for part in parts):
            files = {part.file.id: part.file for part in parts}.values()
            with self.access.unchanged(*files):
                found = first.gather([part[:2] for part in parts], which, rows)
            if found is not None:
                return unpacked(found)
        taken = ((at, self.take(each, file, rows[at])) for each, at, file in parts)
        return merge(taken, len(rows))

    def take(self, rows: Rows, file: File, picks: Indices) -> Columns:
        with self.access.unchanged(file):
            try:
                return rows.take(picks)
            except FormatError as error:
                if file.url in str(error):
                    raise
                raise FormatError(f"cannot read {file.url}: {error}") from None

    def samples(
        self, found: Columns, files: Callable[[], Indices], keys: Keys, origins: Origins
    ) -> Samples:
        for name, values in self.constants.items():
            found[name] = values[files()].tolist() if values.dtype == object else values[files()]
        columns = {name: found.pop(name, None) for name in self.columns}
        whole = {name: [None] * len(keys) if c is None else c for name, c in columns.items()}
        whole |= {} if self.closed else found
        filled = whole if self.fill_null is None else fill_nulls(whole, self.fill_null)
        return Samples(filled, keys, np.arange(len(keys)), origins)


class _TableReader(Reader):
    def __init__(self, table: Table) -> None:
        self.table = table

    def hits(self) -> int:
        return self.table.blocks.hits if self.table.has_blocks else 0

    def close(self) -> None:
        if self.table.has_blocks:
            self.table.blocks.close()


class LaneReader(_TableReader):
    """Its ids are a block and a row. It also answers the lanes' questions about counts."""

    def rows(self, blocks: Indices) -> Indices:
        for block in self._open(blocks[self.table.layout.rows[blocks] < 0].tolist(), True):
            block.result()
        return self.table.layout.rows[blocks]

    def known(self, blocks: Indices) -> bool:
        return bool((self.table.layout.rows[blocks] >= 0).all())

    def total(self) -> int:
        return self.table.counter.total()

    def open(self, blocks: Indices, soon: bool) -> object:
        return self._open(blocks.tolist(), soon)

    def hold(self, ids: Indices) -> tuple[list[tuple[int, Indices]], list[Block]]:
        parts = list(by_value(ids >> ROW_BITS))
        return parts, self._open([number for number, _ in parts], True)

    def take(self, ids: Indices, keys: Keys, held: Any = None) -> Samples:
        table = self.table
        rows = ids & ((1 << ROW_BITS) - 1)
        parts, blocks = held or self.hold(ids)
        which = _which(parts, len(ids))
        origins = []
        opened = []
        for (number, places), block in zip(parts, blocks, strict=True):
            file, at = table.layout.locate(number)
            source, prefix = table.blocks.file(file)
            several = len(table.layout.blocks_of(file)) > 1
            text = f"block {at} of {source.url}" if several else source.url
            origins.append(Origin(text, f"{prefix}-{at}"))
            opened.append(Part(block.result(), places, source))
            if table.fits and not block.private:  # It need not be verified again.
                table.kept.put(number, block, 0)

        def files() -> Indices:
            numbers: Indices = table.layout.files[ids >> ROW_BITS]
            return numbers

        found = table.gather(opened, which, rows) if opened else {}
        return table.samples(found, files, keys, Origins(origins, which, rows))

    def _open(self, numbers: list[int], soon: bool) -> list[Block]:
        return [self.table.blocks.open(number, soon) for number in numbers]


class _Opened(NamedTuple):
    file: File
    origin: Origin
    rows: Rows | None


class RowReader(_TableReader):
    """Its ids are a file and a row, so that no other file has to be counted."""

    def __init__(self, table: Table) -> None:
        super().__init__(table)
        kind = f"{table.format.stored_name} {table.format.signature}"
        self._key = xxhash.xxh3_64_hexdigest(kind.encode())

    def take(self, ids: Indices, keys: Keys, held: Any = None) -> Samples:
        table = self.table
        files = ids >> FILE_ROW_BITS
        rows = ids & ((1 << FILE_ROW_BITS) - 1)
        which = _which(parts := list(by_value(files)), len(ids))
        opened = self._open([file for file, _ in parts], table.stored)
        found = self._gather(parts, opened, which, rows) if table.stored and parts else {}
        origins = Origins([each.origin for each in opened], which, rows)
        return table.samples(found, lambda: files, keys, origins)

    def lengths(self, files: Indices) -> Indices:
        """How many rows these files have. Those that can be read by range stay open."""
        indexes = [each.rows for each in self._open(files.tolist(), True)]
        lengths = np.array([-1 if index is None else len(index) for index in indexes], np.int64)
        if (unknown := lengths < 0).any():
            lengths[unknown] = self.table.counter.of_files(files[unknown])
        return lengths

    def _open(self, numbers: list[int], indexed: bool) -> list[_Opened]:
        table = self.table

        def open_one(number: int) -> _Opened:
            file = table.format.file(number)
            index = None
            if indexed:
                with table.access.unchanged(file):
                    index = table.format.index(number, table.access)
            if index is not None and table.has_blocks:
                table.layout.confirm(number, len(index), table.format)
            opened = _Opened(file, Origin(file.url, f"{file.id}-rows-{self._key}"), index)
            cost = 0 if index is None else index.private if file.place.local else index.nbytes
            table.kept.put((number, indexed), opened, cost)
            return opened

        found = {number: table.kept.get((number, indexed)) for number in numbers}
        if new := [number for number, opened in found.items() if opened is None]:
            sizes = table.format.listing.sizes[new]
            slow = indexed and (table.format.listing.remote or sizes.max() > QUICK_FILE_BYTES)
            each = table.access.each if slow and len(new) > 1 else map
            with Progress(f"Opening the files of {table.source}", "files", len(new)) as progress:
                for number, opened in zip(new, each(open_one, new), strict=True):
                    found[number] = opened
                    progress.add(1)
        return list(map(found.__getitem__, numbers))

    def _gather(
        self, parts: list[tuple[int, Indices]], opened: list[_Opened], which: Indices, rows: Indices
    ) -> Columns:
        table = self.table
        indexed = []
        wanted: list[tuple[int, Indices]] = []  # Blocks, with their rows' places.
        inner = rows.copy()
        for (number, places), (file, _, index) in zip(parts, opened, strict=True):
            if index is not None:
                indexed.append(Part(index, places, file))
                continue
            counts = table.layout.rows_of(number)
            ends = np.cumsum(counts[: np.argmax(counts < 0)] if counts.min() < 0 else counts)
            blocks = np.searchsorted(ends, rows[places], "right")
            first = table.layout.firsts[number]
            inner[places] -= ends[blocks] - counts[blocks]
            wanted += [(int(first) + at, places[inside]) for at, inside in by_value(blocks)]
        remote = table.format.listing.remote
        if not (wanted or remote):
            return table.gather(indexed, which, inner)
        if not indexed and table.fits:
            found = list(self._blocks(wanted))
            return table.gather(found, _which(wanted, len(rows)), inner)

        def take(part: Part) -> tuple[Indices, Columns]:
            return part.places, table.take(part.rows, part.file, inner[part.places])

        each = table.access.each if remote and len(indexed) > 1 else map
        return merge(chain(each(take, indexed), map(take, self._blocks(wanted))), len(rows))

    def _blocks(self, wanted: list[tuple[int, Indices]]) -> Iterator[Part]:
        table = self.table
        opening = list[Block]()
        largest = max((int(table.layout.sizes[number]) for number, _ in wanted), default=1)
        ahead = min(max(table.budget // 2 // max(largest, 1), 1), BLOCKS_AHEAD)
        for at, (number, places) in enumerate(wanted):
            for coming, _ in wanted[at + len(opening) : at + ahead]:
                opening.append(table.blocks.open(coming))
            block = opening.pop(0)
            yield Part(block.result(), places, table.blocks.file(table.layout.locate(number)[0])[0])
            table.kept.put(number, block, block.private)


def _which(parts: list[tuple[int, Indices]], length: int) -> Indices:
    """The number of the part at each place."""
    which = np.empty(length, np.int64)
    places = [places for _, places in parts]
    if places:
        which[np.concatenate(places)] = np.repeat(np.arange(len(parts)), list(map(len, places)))
    return which


class IndexReader(RowReader):
    def __init__(self, table: Table) -> None:
        super().__init__(table)
        self._ends = np.zeros(1, np.int64)  # Where each block begins, as far as they are counted.

    def take(self, ids: Indices, keys: Keys, held: Any = None) -> Samples:
        files, rows = self.locate(ids)
        return super().take(files << FILE_ROW_BITS | rows, keys)

    def locate(self, indices: Indices) -> tuple[Indices, Indices]:
        """Each sample's file, and its row there."""
        if (most := int(indices.max(initial=-1)) + 1) > self._ends[-1]:
            self._ends = np.append(0, self.table.counter.ends(most))
        starts = self._ends
        layout = self.table.layout
        files = layout.files[np.searchsorted(starts, indices, "right") - 1]
        return files, indices - starts[layout.firsts[files]]
