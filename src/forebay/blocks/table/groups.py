"""Draw by a value that each file has, such as its folder, with no other file opened."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from forebay._errors import UsageError
from forebay.blocks.table.reader import TableReader
from forebay.order.addresses import ROW_BITS, ranges
from forebay.order.draws import Groups
from forebay.order.hashing import Indices

LABEL_BITS = 40  # Room for the rows of all the files of one label.


class FolderGroups(Groups):
    """The rows of the files that share a value. A file is counted when its label is drawn."""

    def __init__(self, values: NDArray[Any], reader: TableReader) -> None:
        super().__init__(values)  # Its members are files, which this class turns into rows.
        self._reader = reader
        self._sizes = np.zeros(len(self), np.int64)  # 0 until a label is counted.
        # Where each file ends within its label, after its label's number: so these always rise.
        self._labels = np.repeat(np.arange(len(self)), self._counts) << LABEL_BITS
        self._ends = self._labels.copy()
        self._starts = self._labels.copy()

    def sizes(self, labels: Indices) -> Indices:
        if len(new := np.unique(labels[self._sizes[labels] == 0])):
            counts = self._counts[new]
            at = ranges(self._firsts[new], counts)
            lasts = np.cumsum(counts) - 1
            lengths = self._reader.lengths(self._members[at])
            ends = np.cumsum(lengths)
            sizes = np.diff(ends[lasts], prepend=0)
            if not sizes.all():
                file = self._reader.table.format.file(self._members[at[lasts[sizes.argmin()]]])
                raise UsageError(f"{file.url} has no rows, so its label has none. Leave it out.")
            self._ends[at] = self._labels[at] + ends - np.repeat(ends[lasts] - sizes, counts)
            self._starts[at] = self._ends[at] - lengths
            self._sizes[new] = sizes
        return self._sizes[labels]

    def members(self, labels: Indices, offsets: Indices) -> Indices:
        wanted = labels << LABEL_BITS | offsets
        at = self._ends.searchsorted(wanted, "right")
        addresses: Indices = self._members[at] << ROW_BITS | wanted - self._starts[at]
        return addresses
