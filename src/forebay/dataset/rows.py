"""Readers of a table's rows: along the lanes, or from anywhere."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from forebay._errors import FormatError, UsageError
from forebay.dataset.blocks import Block, Blocks, Kept
from forebay.dataset.counting import Counter
from forebay.dataset.gather import fill_nulls, merge
from forebay.dataset.layout import Layout
from forebay.dataset.samples import Origin, Origins, Samples
from forebay.dataset.source import Reader, by_value
from forebay.formats.access import Access
from forebay.formats.base import Columns, Format, Rows
from forebay.order.hashing import Indices, Keys
from forebay.order.lanes import ROW_BITS

FILE_ROW_BITS = 40
BLOCKS_AHEAD = 64  # Of one gather from all over a table.


@dataclass(eq=False)
class Table:
    """A table as one session reads it."""

    format: Format
    layout: Layout
    access: Access
    source: str
    columns: list[str]
    constants: dict[str, NDArray[Any]]
    fill_null: Any
    closed: bool  # Whether columns besides `columns` are left out.

    def __post_init__(self) -> None:
        self.blocks = Blocks(self.format, self.layout, self.access)
        self.counter = Counter(self.blocks, self.source)
        self.budget = self.access.session.settings.memory_limit // 2
        self.kept = Kept(self.budget)
        self.stored = any(name not in self.constants for name in self.columns)

    def take(self, rows: Rows, file: int, picks: Indices) -> Columns:
        # Before, as a map of a file that was cut short would crash; after, as it may have changed.
        self.access.session.check(source := self.blocks.file(file)[0])
        try:
            columns = rows.take(picks)
        except FormatError as error:
            if source.url in str(error):
                raise
            raise FormatError(f"cannot read {source.url}: {error}") from None
        self.access.session.check(source)
        return columns

    def samples(
        self,
        parts: Iterable[tuple[Indices, Columns]],
        files: Callable[[], Indices],
        keys: Keys,
        origins: Origins,
    ) -> Samples:
        found = merge(parts, len(keys))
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
        return self.table.blocks.hits

    def close(self) -> None:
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

    def hold(self, ids: Indices) -> object:
        parts = list(by_value(ids >> ROW_BITS))
        return parts, self._open([number for number, _ in parts], True)

    def take(self, ids: Indices, keys: Keys, held: Any = None) -> Samples:
        table, rows = self.table, ids & ((1 << ROW_BITS) - 1)
        parts, blocks = held or self.hold(ids)
        which, origins = np.empty_like(ids), []

        def gathered() -> Iterator[tuple[Indices, Columns]]:
            for (number, places), block in zip(parts, blocks, strict=True):
                file, at = table.layout.locate(number)
                source, prefix = table.blocks.file(file)
                which[places] = len(origins)
                several = len(table.layout.blocks_of(file)) > 1
                text = f"block {at} of {source.url}" if several else source.url
                origins.append(Origin(text, f"{prefix}-{at}"))
                yield places, table.take(block.result(), file, rows[places])
                if self._fits and not block.private:  # It need not be verified again.
                    table.kept.put(number, block, 0)

        def files() -> Indices:
            return table.layout.files[ids >> ROW_BITS]

        return table.samples(gathered(), files, keys, Origins(origins, which, rows))

    @cached_property
    def _fits(self) -> bool:
        return bool(self.table.layout.sizes.sum() <= self.table.budget)

    def _open(self, numbers: list[int], soon: bool) -> list[Block]:
        return [self.table.blocks.open(number, soon) for number in numbers]


class RowReader(_TableReader):
    """Its ids are a file and a row, so that no other file has to be counted."""

    def take(self, ids: Indices, keys: Keys, held: Any = None) -> Samples:
        table, files, rows = self.table, ids >> FILE_ROW_BITS, ids & ((1 << FILE_ROW_BITS) - 1)
        parts, which = list(by_value(files)), np.empty_like(ids)
        origins = []
        for file, places in parts:
            source, prefix = table.blocks.file(file)
            which[places] = len(origins)
            origins.append(Origin(source.url, prefix))
        found = self._gather(parts, rows) if table.stored else ()
        return table.samples(found, lambda: files, keys, Origins(origins, which, rows))

    def _gather(
        self, parts: list[tuple[int, Indices]], rows: Indices
    ) -> Iterator[tuple[Indices, Columns]]:
        table = self.table

        def by_index(part: tuple[int, Indices]) -> Columns | None:
            file, places = part
            if (known := table.kept.get(("file", file))) is None:
                known = [table.format.index(file, table.access)]
                local = table.blocks.file(file)[0].place.local
                table.kept.put(("file", file), known, 0 if local or not known[0] else known[0].nbytes)
            return None if known[0] is None else table.take(known[0], file, rows[places])

        threads = table.format.listing.remote and len(parts) > 1
        found = table.access.each(by_index, parts) if threads else map(by_index, parts)
        wanted: list[tuple[int, Indices, Indices]] = []
        for (file, places), columns in zip(parts, found, strict=True):
            if columns is not None:
                yield places, columns
                continue
            counts = table.layout.rows_of(file)
            ends = np.cumsum(counts[: np.argmax(counts < 0)] if counts.min() < 0 else counts)
            for at, inside in by_value(np.searchsorted(ends, rows[places], "right")):
                picks = rows[places[inside]] - ends[at] + counts[at]
                wanted.append((table.layout.blocks_of(file)[at], places[inside], picks))
        yield from self._from_blocks(wanted)

    def _from_blocks(
        self, wanted: list[tuple[int, Indices, Indices]]
    ) -> Iterator[tuple[Indices, Columns]]:
        table, opening = self.table, list[Block]()
        largest = max((int(table.layout.sizes[number]) for number, _, _ in wanted), default=1)
        ahead = min(max(table.budget // 2 // max(largest, 1), 1), BLOCKS_AHEAD)
        for at, (number, places, picks) in enumerate(wanted):
            for coming, _, _ in wanted[at + len(opening) : at + ahead]:
                opening.append(table.blocks.open(coming))
            block = opening.pop(0)
            yield places, table.take(block.result(), table.layout.locate(number)[0], picks)
            table.kept.put(number, block, block.private)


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
        starts, layout = self._ends, self.table.layout
        files = layout.files[np.searchsorted(starts, indices, "right") - 1]
        return files, indices - starts[layout.firsts[files]]


class FolderGroups:
    """The rows of the files that share a value. A file is counted when its label is drawn."""

    def __init__(self, values: NDArray[Any], reader: RowReader) -> None:
        numbers = np.unique(values, return_inverse=True)[1]
        self._files = [files for _, files in by_value(numbers)]
        self._table = reader.table
        self._starts: dict[int, Indices] = {}  # Of each of a label's files, and the end.

    def __len__(self) -> int:
        return len(self._files)

    def sizes(self, labels: Indices) -> Indices:
        if new := [label for label in set(labels.tolist()) if label not in self._starts]:
            counter = self._table.counter
            counter.of_files(np.concatenate([self._files[label] for label in new]))  # At once.
            for label in new:
                starts = np.append(0, np.cumsum(counter.of_files(self._files[label])))
                if not starts[-1]:
                    url = self._table.format.file(int(self._files[label][0])).url
                    raise UsageError(f"{url} has no rows, so its label has none. Leave it out.")
                self._starts[label] = starts
        return np.array([self._starts[label][-1] for label in labels.tolist()], np.int64)

    def members(self, labels: Indices, offsets: Indices) -> Indices:
        ids = np.empty_like(offsets)
        for label, places in by_value(labels):
            starts, rows = self._starts[label], offsets[places]
            at = starts.searchsorted(rows, "right") - 1
            ids[places] = self._files[label][at] << FILE_ROW_BITS | rows - starts[at]
        return ids
