"""One pass over one lane: its windows, counted and opened only as the order reaches them."""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Protocol

import numpy as np

from forebay.order.addresses import ROW_BITS, ranges, starts_of
from forebay.order.dealing import Deal, Pieces
from forebay.order.hashing import NO_INDICES, Indices, derive
from forebay.order.permutation import permute, shuffled

MOST_SORTED_ROWS = 1 << 18  # A larger window is permuted without an array of its own.
# Where lanes end, the ranks' slices shift, and a rank borrows a few rows of its neighbour's lanes.
FEW_BORROWED = 2  # For this many borrowings, a rank opens only those rows' blocks, none ahead.


class Counts(Protocol):
    """What lanes ask of a reader."""

    def rows(self, blocks: Indices) -> Indices:
        """How many rows these blocks have. It opens those that it has to."""

    def known(self, blocks: Indices) -> bool:
        """Whether `rows` can answer without opening any of these blocks."""

    def total(self, blocks: Indices) -> int:
        """How many rows these blocks have together. It holds few of them open at a time."""

    def open(self, blocks: Indices, soon: bool) -> object:
        """Begin to open these blocks, and keep them open for as long as the result lives."""


class DealtLanes:
    """What all laps share. Where only some of a block's rows are samples, `members` says which."""

    def __init__(
        self,
        deal: Deal,
        counts: Counts,
        seed: int | None,
        members: Callable[[Indices, Indices], Indices] | None,
    ) -> None:
        self.deal = deal
        self.counts = counts
        self.seed = seed
        self.members = members
        self.ahead: dict[int, object] = {}  # Holds each lane's first window of the next epoch.

    def key(self, purpose: str, *numbers: int) -> int | None:
        return None if self.seed is None else derive(purpose, self.seed, *numbers)


class Lap:
    """One pass over one lane."""

    def __init__(
        self, lanes: DealtLanes, lane: int, epoch: int, window: int = 0, row: int = 0
    ) -> None:
        self._lanes = lanes
        self._lane = lane
        self._epoch = epoch
        self._skipped = window  # A resumed lane never counts the windows before its bookmark.
        self.starts = [row]  # Of each window from there on, as far as they have been counted.
        self._holds: dict[int, object] = {}
        self._settled = False  # Whether it holds the open window and the next, and no other.
        self._borrowed = 0
        # A window's start, and its shuffled addresses.
        self._open: tuple[int, Indices] = (-1, NO_INDICES)
        self._members: tuple[int, Indices] = self._open  # A large window's start and members.

    @cached_property
    def _windows(self) -> tuple[Pieces, Indices]:
        key = self._lanes.key("strands", self._epoch, self._lane)
        pieces, edges = self._lanes.deal.windows(self._lane, key)
        return pieces, edges[self._skipped :]

    @property
    def counted(self) -> bool:
        return len(self.starts) == len(self._windows[1])

    @property
    def rows(self) -> int:
        """How many rows have been counted so far."""
        return self.starts[-1]

    def hold(self, window: int, soon: bool = True) -> object:
        if window not in self._holds:
            self._holds[window] = self._lanes.counts.open(self._pieces(window).blocks, soon)
        return self._holds[window]

    def prepare(self) -> None:
        """Begin what `count_more` would wait for, so that many lanes wait at once."""
        window = len(self.starts) - 1
        if not self._lanes.counts.known(self._pieces(window).blocks):
            self.hold(window)

    def look_further(self) -> None:
        """Open one more window, or the network would idle while all lanes count their next."""
        if 1 < len(self.starts) < len(self._windows[1]) - 1:
            self.hold(len(self.starts), soon=False)

    def count_more(self) -> None:
        pieces, edges = self._windows
        edges = edges[len(self.starts) - 1 :]
        rest = pieces.take(slice(edges[0], None))
        # If the last block's count is known, the others' likely are, and one pass takes them all.
        known = self._lanes.counts.known
        if not (known(rest.blocks[-1:]) and known(rest.blocks)):
            self.prepare()
            edges = edges[:2]
            rest = rest.take(slice(edges[1] - edges[0]))
        ends = np.cumsum(rest.rows(self._lanes.counts.rows(rest.blocks))[1])
        self.starts += (self.rows + ends[edges[1:] - edges[0] - 1]).tolist()

    def addresses(self, start: int, stop: int, then: "Lap", few: bool = False) -> list[Indices]:
        """The rows `start:stop`, which have been counted. `then` is the lap that follows."""
        base, addresses = self._open
        if self._settled and base <= start and stop <= base + len(addresses):
            return [addresses[start - base : stop - base]]
        self._borrowed += few
        borrows = few and self._borrowed <= FEW_BORROWED
        first = bisect_right(self.starts, start) - 1
        last = bisect_left(self.starts, stop) - 1
        found = []
        for window in range(first, last + 1):
            base, end = self.starts[window : window + 2]
            if base < end:
                if not borrows:
                    self.hold(window)
                found.append(
                    self._of_window(window, max(start, base) - base, min(stop, end) - base)
                )
        self._settled = first == last and not borrows
        if borrows:
            return found
        if last + 2 < len(self._windows[1]):
            self.hold(last + 1, soon=False)
            self._lanes.ahead.pop(self._lane, None)
        else:
            self._lanes.ahead[self._lane] = then.hold(0, soon=False)
        for window in [window for window in self._holds if window < first]:
            del self._holds[window]
        return found

    def forget(self) -> None:
        self._holds.clear()

    def bookmark(self, row: int) -> list[int]:
        window = bisect_left(self.starts, row)
        window -= self.starts[window] > row
        return [self._skipped + window, self.starts[window]]

    def bookmarks(self, start: int, stop: int) -> Iterator[tuple[int, int]]:
        """Those of all the windows from one row's to another's."""
        first = bisect_right(self.starts, start) - 1
        return enumerate(
            self.starts[first : bisect_right(self.starts, stop)], self._skipped + first
        )

    def _pieces(self, window: int) -> Pieces:
        pieces, edges = self._windows
        return pieces.take(slice(edges[window], edges[window + 1]))

    def _of_window(self, window: int, start: int, stop: int) -> Indices:
        base = self.starts[window]
        length = self.starts[window + 1] - base
        if self._open[0] == base:
            return self._open[1][start:stop]
        pieces = self._pieces(window)
        whole = self._lanes.counts.rows(pieces.blocks)
        firsts, counts = pieces.rows(whole)
        members = self._lanes.members
        firsts += pieces.blocks << ROW_BITS if members is None else starts_of(whole)
        key = self._lanes.key("rows", self._epoch, self._lane, self._skipped + window)
        if key is not None and length <= MOST_SORTED_ROWS:
            rows = shuffled(length, key)
            rows = rows + firsts if len(firsts) == 1 else ranges(firsts, counts)[rows]
            self._open = base, rows if members is None else members(pieces.blocks, whole)[rows]
            return self._open[1][start:stop]
        rows = np.arange(start, stop)
        rows = rows if key is None else permute(rows, length, key)
        ends = np.cumsum(counts)
        rows += (firsts - ends + counts)[np.searchsorted(ends, rows, "right")]
        if members is None:
            return rows
        if self._members[0] != base:
            self._members = base, members(pieces.blocks, whole)
        return self._members[1][rows]
