"""The reader of every table: whole blocks along lanes, or single rows from anywhere."""

from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import xxhash

from forebay._progress import Progress
from forebay.blocks.source import Reader
from forebay.blocks.table.opening import Block
from forebay.blocks.table.table import OpenRows, Table
from forebay.formats.base import Columns, Rows
from forebay.order.addresses import (
    BLOCK_ROWS,
    ROW_BITS,
    blocks_and_rows,
    by_value,
    locate,
    numbered,
)
from forebay.order.hashing import Indices, Keys
from forebay.samples.gather import merge
from forebay.samples.samples import Origin, Origins, Samples
from forebay.storage.files import File

BLOCKS_AHEAD = 64  # How many blocks open at once for a batch from all over a table.
QUICK_FILE_BYTES = 16 << 20  # Smaller local files are opened sooner than threads are started.


class _OpenFile(NamedTuple):
    """A file, with its rows if they can be read by range."""

    file: File
    origin: Origin
    rows: Rows | None


class TableReader(Reader):
    """Reads blocks whole once it follows lanes. Until then it reads rows by range where it can.

    With `whole_files`, each file counts as one block, so that no other file's footer is needed.
    """

    def __init__(self, table: Table, whole_files: bool = False) -> None:
        self.table = table
        self.in_turn = False
        self._whole_files = whole_files
        self._lanes: Sequence[Indices] = ()
        self._own = object()  # Sets its items apart from other readers' among the kept ones.
        kind = f"{table.format.stored_name} {table.format.signature}"
        self._key = xxhash.xxh3_64_hexdigest(kind.encode())

    def follow(self, lanes: Sequence[Indices]) -> None:
        self.in_turn = not self.table.format.random_access
        self._lanes = lanes

    def count_stored(self, lanes: Sequence[Indices]) -> None:
        self.table.counter.total(lanes=lanes)

    def rows(self, blocks: Indices) -> Indices:
        layout = self.table.layout
        unknown = blocks[layout.rows[blocks] < 0]
        for block in self.open(unknown, True):
            block.result()
        if not self.known(unknown):
            self.table.counter.of_files(layout.files[unknown])
        return layout.rows[blocks]

    def known(self, blocks: Indices) -> bool:
        return bool((self.table.layout.rows[blocks] >= 0).all())

    def total(self, blocks: Indices) -> int:
        if self.known(blocks):
            return int(self.table.layout.rows[blocks].sum())
        if len(blocks) == len(self.table.layout.rows):
            return self.table.counter.total(lanes=self._lanes)
        return int(self.table.counter.of_blocks(blocks).sum())

    def open(self, blocks: Indices, soon: bool) -> list[Block]:
        numbers = blocks.tolist() if self.in_turn and self.table.stored else []
        return [self.table.blocks.open(number, soon) for number in numbers]

    def hold(self, addresses: Indices) -> tuple[list[int], Indices, list[Block]] | None:
        if not self.in_turn:
            return None
        numbers, which = numbered(addresses >> ROW_BITS)
        return numbers, which, self.open(np.array(numbers), True)

    def take(self, addresses: Indices, keys: Keys, held: Any = None) -> Samples:
        if self.in_turn:
            return self._from_blocks(addresses, keys, held or self.hold(addresses))
        table = self.table
        split = blocks_and_rows if self._whole_files else table.layout.in_files
        files, rows = split(addresses)
        numbers, which = numbered(files)
        opened = self._open_files(numbers, table.stored)
        if not (table.stored and numbers):
            found = {}
        elif table.format.always_decodes and not self._whole_files and table.fits:
            blocks, inner = blocks_and_rows(addresses)
            wanted, of_blocks = numbered(blocks)
            found = table.gather(list(self._scattered(wanted)), of_blocks, inner)
        else:
            found = self._from_files(list(by_value(files)), opened, which, rows)
        origins = Origins([each.origin for each in opened], which, rows)
        return table.samples(found, lambda: files, keys, origins)

    def lengths(self, files: Indices) -> Indices:
        """How many rows these files have. Those that can be read by range stay open."""
        indexes = [each.rows for each in self._open_files(files.tolist(), True)]
        lengths = np.array([-1 if index is None else len(index) for index in indexes], np.int64)
        if (unknown := lengths < 0).any():
            lengths[unknown] = self.table.counter.of_files(files[unknown])
        return lengths

    def hits(self) -> int:
        return self.table.blocks.hits if self.table.has_blocks else 0

    def close(self) -> None:
        if self.table.has_blocks:
            self.table.blocks.release(self.table)

    def _from_blocks(self, addresses: Indices, keys: Keys, held: Any) -> Samples:
        table = self.table
        numbers, which, blocks = held
        rows = addresses & BLOCK_ROWS - 1
        origins = Origins(list(map(table.blocks.origin, numbers)), which, rows)
        opened = [OpenRows(block.result(), block.file) for block in blocks]
        for block in blocks if table.fits else ():
            if not block.private:  # A block that is kept is not verified again.
                table.kept.put((self._own, block.number), block)
        found = table.gather(opened, which, rows) if opened else {}
        return table.samples(
            found, lambda: table.layout.files[addresses >> ROW_BITS], keys, origins
        )

    def _open_files(self, numbers: list[int], indexed: bool) -> list[_OpenFile]:
        table = self.table

        def open_one(number: int) -> _OpenFile:
            file = table.format.file(number)
            index = None
            if indexed:
                with table.access.unchanged(file):
                    index = table.format.index(number, table.access)
            if index is not None and not self._whole_files:
                table.layout.confirm(number, len(index), table.format)
            opened = _OpenFile(file, Origin(file.url, f"{file.id}-rows-{self._key}"), index)
            cost = 0 if index is None else index.private if file.place.local else index.nbytes
            table.kept.put((self._own, number, indexed), opened, cost)
            return opened

        found = {number: table.kept.get((self._own, number, indexed)) for number in numbers}
        if new := [number for number, opened in found.items() if opened is None]:
            sizes = table.format.listing.sizes[new]
            slow = indexed and (table.format.listing.remote or sizes.max() > QUICK_FILE_BYTES)
            each = table.access.each if slow and len(new) > 1 else map
            with Progress(f"Opening the files of {table.source}", "files", len(new)) as progress:
                for number, opened in zip(new, each(open_one, new), strict=True):
                    found[number] = opened
                    progress.add(1)
        return list(map(found.__getitem__, numbers))

    def _from_files(
        self,
        parts: list[tuple[int, Indices]],
        opened: list[_OpenFile],
        which: Indices,
        rows: Indices,
    ) -> Columns:
        table = self.table
        indexed: list[tuple[OpenRows, Indices]] = []
        wanted: dict[int, Indices] = {}  # Blocks, with their rows' places.
        inner = rows.copy()
        for (number, places), (file, _, index) in zip(parts, opened, strict=True):
            if index is not None:
                indexed.append((OpenRows(index, file), places))
                continue
            ends = np.cumsum(np.maximum(table.layout.rows_of(number), 0))
            blocks, inner[places] = blocks_and_rows(locate(rows[places], ends))
            first = int(table.layout.firsts[number])
            wanted |= {first + at: places[inside] for at, inside in by_value(blocks)}
        remote = table.format.listing.remote
        if not (wanted or remote):
            return table.gather([part for part, _ in indexed], which, inner)
        if not indexed and table.fits:
            of_blocks = np.empty_like(which)
            for at, places in enumerate(wanted.values()):
                of_blocks[places] = at
            return table.gather(list(self._scattered(list(wanted))), of_blocks, inner)

        def take(part: tuple[OpenRows, Indices]) -> tuple[Indices, Columns]:
            return table.take(*part, inner)

        each = table.access.each if remote and len(indexed) > 1 else map
        scattered = zip(self._scattered(list(wanted)), wanted.values(), strict=True)
        return merge(chain(each(take, indexed), map(take, scattered)), len(rows))

    def _scattered(self, wanted: list[int]) -> Iterator[OpenRows]:
        """Open these blocks a few at a time, and keep those that the budget has room for."""
        if not wanted:  # Finding the layout would open every file.
            return
        table = self.table
        opening = list[Block]()
        largest = int(table.layout.sizes[wanted].max(initial=1))
        ahead = min(max(table.access.session.budget.opening // largest, 1), BLOCKS_AHEAD)
        for at, number in enumerate(wanted):
            opening += map(table.blocks.open, wanted[at + len(opening) : at + ahead])
            block = opening.pop(0)
            rows = OpenRows(block.result(), block.file)
            table.kept.put((self._own, number), block, block.private)
            yield rows
