"""Which blocks a table's files have, and what is known so far of their rows."""

from collections.abc import Sequence
from itertools import chain

import numpy as np
import xxhash

from forebay._errors import FormatError
from forebay.formats.base import Cut, Format
from forebay.order.addresses import blocks_and_rows, edges_of
from forebay.order.hashing import Indices


class BlockLayout:
    """A table's blocks, numbered through all its files."""

    def __init__(self, cuts: Sequence[Cut]) -> None:
        counts = np.array([len(cut.sizes) for cut in cuts], np.int64)
        self.firsts = edges_of(counts)  # Each file's first block.
        self.files = np.repeat(np.arange(len(cuts)), counts)  # Each block's file.
        self.sequential = np.array([cut.sequential for cut in cuts], bool)
        self.sizes = np.fromiter(chain.from_iterable(cut.sizes for cut in cuts), np.int64)
        rows = ([-1] * len(cut.sizes) if cut.rows is None else cut.rows for cut in cuts)
        self.rows = np.fromiter(chain.from_iterable(rows), np.int64)  # -1 until it is known.
        # The order goes by these, since counts that are learnt later must not change it.
        self.stated_rows = self.rows.copy()
        self.same_file = np.diff(self.files, prepend=-1) == 0  # As the block before.
        self._first_rows = np.where(self.same_file, -1, 0)  # Within its file. -1 until it is known.

    def in_files(self, addresses: Indices) -> tuple[Indices, Indices]:
        """Each sample's file, and its row there. The file's earlier blocks have been counted."""
        blocks, rows = blocks_and_rows(addresses)
        files = self.files[blocks]
        for file in np.unique(files[self._first_rows[blocks] < 0]).tolist():
            counts = self.rows_of(file)
            known = np.argmax(np.append(counts[:-1], -1) < 0)
            self._first_rows[self.firsts[file] + 1 :][:known] = np.cumsum(counts[:known])
        firsts = self._first_rows[blocks]
        assert firsts.min(initial=0) >= 0
        return files, firsts + rows

    def blocks_of(self, file: int) -> range:
        return range(self.firsts[file], self.firsts[file + 1])

    def locate(self, block: int) -> tuple[int, int]:
        """The block's file, and its number within that file."""
        file = int(self.files[block])
        return file, block - int(self.firsts[file])

    def rows_of(self, file: int) -> Indices:
        """The counts of this file's blocks, as a view of `rows`."""
        return self.rows[self.firsts[file] : self.firsts[file + 1]]

    def key(self, file: int, format: Format) -> str:
        """Stands for how the file is cut and read, in the names of cache entries."""
        digest = xxhash.xxh3_64(self.sizes[self.firsts[file] : self.firsts[file + 1]].data)
        digest.update(f"{format.stored_name} {format.signature}".encode())
        return digest.hexdigest()

    def learn(self, block: int, rows: int, format: Format) -> None:
        if self.rows[block] not in (-1, rows):
            raise _miscounted(
                f"a block of {format.file(self.locate(block)[0]).url}", rows, self.rows[block]
            )
        self.rows[block] = rows

    def confirm(self, file: int, rows: int, format: Format) -> None:
        if (counts := self.rows_of(file)).min() >= 0 and counts.sum() != rows:
            raise _miscounted(format.file(file).url, rows, counts.sum())


def _miscounted(what: str, rows: int, counted: int) -> FormatError:
    return FormatError(
        f"{what} has {rows:,} rows where {counted:,} were counted. The file, or an index of it, "
        "is damaged or out of date: write it again."
    )
