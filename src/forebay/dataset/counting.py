"""Count a table's rows: only the files that are asked about, each once a machine."""

import numpy as np

from forebay._progress import Progress
from forebay.dataset.blocks import Blocks
from forebay.order.hashing import Indices

# `len` reads no more than this: progress bars call it unasked.
QUICK_BYTES = 256 * 10**6
SKIM_FACTOR = 100  # How much quicker it is to hop between a local file's headers.
BLOCKS_AT_ONCE = 32


class Counter:
    def __init__(self, blocks: Blocks, source: str) -> None:
        self._blocks, self._source = blocks, source
        self._format, self._layout, self._access = blocks.format, blocks.layout, blocks.access

    def total(self, quick: bool = False) -> int:
        files = np.arange(len(self._format.listing))
        if quick and self._cost(self._unknown(files)) > QUICK_BYTES:
            for file in self._unknown(files).tolist():
                if (known := self._access.session.cache.read(self._entry(file))) is not None:
                    self._layout.rows_of(file)[:] = np.frombuffer(known, "<i8")
            if self._cost(self._unknown(files)) > QUICK_BYTES:
                raise TypeError(
                    f"len() would have to read over {QUICK_BYTES // 10**6} MB of {self._source}. "
                    "Call the dataset's count() first, which is remembered."
                )
        self._count(self._unknown(files))
        return int(self._layout.rows.sum())

    def of_files(self, files: Indices) -> Indices:
        rows_of = self._layout.rows_of
        self._count(np.array([f for f in set(files.tolist()) if (rows_of(f) < 0).any()], np.int64))
        return np.array([rows_of(file).sum() for file in files.tolist()], np.int64)

    def ends(self, most: int) -> Indices:
        """Where the first blocks end: as many as hold `most` rows, or all."""
        rows, more = self._layout.rows, 1
        while True:
            known = int(np.argmax(rows < 0)) if (rows < 0).any() else len(rows)
            ends = np.cumsum(rows[:known])
            if known == len(rows) or (known and ends[-1] >= most):
                return ends
            if more > BLOCKS_AT_ONCE or self._format.skims:
                self._count(self._unknown(np.unique(self._layout.files[known : known + more])))
            else:
                self._open(range(known, min(known + more, len(rows))))
            more *= 2

    def _unknown(self, files: Indices) -> Indices:
        return np.intersect1d(self._layout.files[self._layout.rows < 0], files)

    def _cost(self, files: Indices) -> int:
        listing = self._format.listing
        skims = self._format.skims and not listing.remote
        return int(listing.sizes[files].sum()) // (SKIM_FACTOR if skims else 1)

    def _entry(self, file: int) -> str:
        return f"{self._format.file(file).id}-{self._name(file)}"

    def _name(self, file: int) -> str:
        return f"counts1-{self._layout.key(file, self._format)}"

    def _count(self, files: Indices) -> None:
        if len(files):
            with Progress(f"Counting the rows of {self._source}", "files", len(files)) as progress:
                for _ in self._access.each(self._count_file, files.tolist()):
                    progress.add(1)

    def _count_file(self, file: int) -> None:
        def find() -> bytes:
            rows = self._format.count(file, self._access)
            if rows is None:
                blocks = self._layout.blocks_of(file)
                for at in range(0, len(blocks), BLOCKS_AT_ONCE):
                    self._open(blocks[at : at + BLOCKS_AT_ONCE])
            return np.array(self._layout.rows_of(file) if rows is None else rows, "<i8").tobytes()

        known = self._access.remember(self._format.file(file), self._name(file), find)
        counts = np.frombuffer(known, "<i8").tolist()
        for block, rows in zip(self._layout.blocks_of(file), counts, strict=True):
            self._layout.learn(block, rows, self._format)

    def _open(self, blocks: range) -> None:
        opening = [self._blocks.open(block) for block in blocks if self._layout.rows[block] < 0]
        with self._access.waiting():
            while opening:
                opening.pop(0).result()
