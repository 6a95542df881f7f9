"""Which blocks a table's files have, and what is known so far of their rows."""

from collections.abc import Sequence
from itertools import chain

import numpy as np
import xxhash

from forebay._errors import FormatError
from forebay.formats.base import Cut, Format
from forebay.order.hashing import Indices


class Layout:
    """Blocks are numbered through all the files."""

    def __init__(self, cuts: Sequence[Cut]) -> None:
        counts = np.array([len(cut.sizes) for cut in cuts], np.int64)
        self.firsts = np.append(0, np.cumsum(counts))  # Of each file.
        self.files = np.repeat(np.arange(len(cuts)), counts)  # Of each block.
        self.sequential = np.array([cut.sequential for cut in cuts], bool)
        self.sizes = np.fromiter(chain.from_iterable(cut.sizes for cut in cuts), np.int64)
        rows = ([-1] * len(cut.sizes) if cut.rows is None else cut.rows for cut in cuts)
        self.rows = np.fromiter(chain.from_iterable(rows), np.int64)  # -1 until it is known.
        # What is learnt later must not change the order.
        self.weights = self.rows.copy() if (self.rows >= 0).all() else self.sizes

    def strands(self) -> Indices:
        blocks = np.arange(len(self.files))
        firsts: Indices = blocks[~self.sequential[self.files] | (blocks == self.firsts[self.files])]
        return firsts

    def blocks_of(self, file: int) -> range:
        return range(self.firsts[file], self.firsts[file + 1])

    def locate(self, block: int) -> tuple[int, int]:
        """Its file, and its number there."""
        file = int(self.files[block])
        return file, block - int(self.firsts[file])

    def rows_of(self, file: int) -> Indices:
        """A view."""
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
