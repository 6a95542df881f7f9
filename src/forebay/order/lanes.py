"""The order of formats that are read a block at a time: round after round, one row a lane.

Each epoch a lane shuffles its strands, then its rows within each window. A global batch is sorted
by lane before the ranks take their slices, so a rank keeps to its own lanes. No block is counted
before the order reaches it.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any, Protocol

import numpy as np

from forebay._errors import UsageError
from forebay.order.addresses import ROW_BITS, parts_at, ranges, starts_of
from forebay.order.dealing import MOST_LANES, Deal, Pieces
from forebay.order.hashing import NO_INDICES, Indices, derive, hash_each
from forebay.order.marks import Mark, Marks
from forebay.order.orders import BatchSlice, Cursor, Order, within_batches
from forebay.order.permutation import permute, shuffled

ROUND_ORDERS = 251  # How many different orders of the lanes the rounds go through.
MOST_SORTED_ROWS = 1 << 18  # A larger window is permuted without an array of its own.
SMALL_WINDOW_LANES = 16  # With this many lanes, a third window for each still fits the budget.
UNEVEN = 1.1  # Lanes whose weights differ by more take turns in an endless stream.
# Where lanes end, the ranks' slices shift, and a rank borrows a few rows of its neighbour's lanes.
FEW_BORROWED = 2  # For this many borrowings, a rank opens only those rows' blocks, none ahead.
_NEVER = np.iinfo(np.int64).max // MOST_LANES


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


class Lanes(Order):
    """Reads dealt blocks. Where only some of their rows are samples, `members` says which.

    `marks` is for blocks that are slow to count. An endless stream's state then holds them.
    """

    def __init__(
        self,
        deal: Deal,
        counts: Counts,
        seed: int | None,
        members: Callable[[Indices, Indices], Indices] | None = None,
        marks: Marks | None = None,
    ) -> None:
        self.deal = deal
        self.marks = marks
        self.members = members
        self.counts = counts
        self.seed = seed
        self.ahead: dict[int, object] = {}  # Holds each lane's first window of the next epoch.

    @cached_property
    def digest(self) -> str:  # type: ignore[override]
        return self.deal.digest

    def length(self) -> int:
        return self.counts.total(self.deal.blocks)

    def open(self, epoch: int, bookmark: Any) -> Cursor:
        return _Epoch(self, epoch, bookmark)

    def endless(self, width: int) -> Cursor:
        return _Endless(self)

    def for_steps(self, width: int, carried: Any) -> Order:
        if carried and self.marks:
            self.marks.load(carried)
        return self

    def key(self, purpose: str, *numbers: int) -> int | None:
        return None if self.seed is None else derive(purpose, self.seed, *numbers)


class _Lap:
    """One pass over one lane."""

    def __init__(self, order: Lanes, lane: int, epoch: int, window: int = 0, row: int = 0) -> None:
        self._order = order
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
        key = self._order.key("strands", self._epoch, self._lane)
        pieces, edges = self._order.deal.windows(self._lane, key)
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
            self._holds[window] = self._order.counts.open(self._pieces(window).blocks, soon)
        return self._holds[window]

    def prepare(self) -> None:
        """Begin what `count_more` would wait for, so that many lanes wait at once."""
        window = len(self.starts) - 1
        if not self._order.counts.known(self._pieces(window).blocks):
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
        known = self._order.counts.known
        if not (known(rest.blocks[-1:]) and known(rest.blocks)):
            self.prepare()
            edges = edges[:2]
            rest = rest.take(slice(edges[1] - edges[0]))
        ends = np.cumsum(rest.rows(self._order.counts.rows(rest.blocks))[1])
        self.starts += (self.rows + ends[edges[1:] - edges[0] - 1]).tolist()

    def addresses(self, start: int, stop: int, then: "_Lap", few: bool = False) -> list[Indices]:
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
            self._order.ahead.pop(self._lane, None)
        else:
            self._order.ahead[self._lane] = then.hold(0, soon=False)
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
        whole = self._order.counts.rows(pieces.blocks)
        firsts, counts = pieces.rows(whole)
        members = self._order.members
        firsts += pieces.blocks << ROW_BITS if members is None else starts_of(whole)
        key = self._order.key("rows", self._epoch, self._lane, self._skipped + window)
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


class _Rounds(Cursor):
    """Turns places into rows of lanes, given how long the lanes are."""

    def __init__(self, order: Lanes, epoch: int) -> None:
        self._order = order
        self._count = len(order.deal.lanes)
        self._key = order.key("rounds", epoch)
        self._turns = _turns(self._count, self._key or 0)
        self._lengths = np.full(self._count, _NEVER)

    def read(self, steps: Sequence[BatchSlice]) -> tuple[Indices, Indices]:
        starts, stops, firsts, lasts = np.array(steps).T
        taken = self._taken(np.append(starts, stops[-1]))
        ends = starts[:, None] + np.cumsum(np.diff(taken, axis=0), axis=1)  # Of each lane's part.
        begins = np.column_stack([starts, ends[:, :-1]])
        low = np.maximum(begins, firsts[:, None])
        counts = np.maximum(np.minimum(ends, lasts[:, None]) - low, 0)
        rows = taken[:-1] + low - begins
        lanes = np.flatnonzero(counts.any(0))
        least = np.where(counts, rows, _NEVER).min(0)
        most = np.where(counts, rows + counts, 0).max(0)
        wanted = np.column_stack([lanes, least[lanes], most[lanes]]).tolist()
        found = self._rows(wanted)
        spans = np.maximum(most - least, 0)
        picks = ranges((rows - least + starts_of(spans)).ravel(), counts.ravel())
        if self._key is not None:  # Unshuffled, each lane's rows stand side by side in a batch.
            picks = picks.take(within_batches(tuple((lasts - firsts).tolist()), self._key))
        numbers = [np.arange(n + a * MOST_LANES, b * MOST_LANES, MOST_LANES) for n, a, b in wanted]
        return np.concatenate(found).take(picks), np.concatenate(numbers).take(picks)

    def _rows(self, wanted: list[list[int]]) -> list[Indices]:
        """The addresses of the rows `start:stop`, for each wanted lane, start and stop."""
        raise NotImplementedError

    def _taken(self, places: Indices) -> Indices:
        """How many rows each lane has given before each place."""
        lengths = self._lengths
        rising = np.append(0, np.sort(lengths))
        left = np.arange(self._count, -1, -1)  # The lanes that go on after each has ended.
        ended_at = np.cumsum(rising) + rising * left
        ended = parts_at(ended_at, places)
        rounds, more = np.divmod(places - ended_at[ended], np.maximum(left[ended], 1))
        rounds += rising[ended]
        turns = self._turns[rounds % ROUND_ORDERS]
        going = lengths[turns] > rounds[:, None]
        extra = np.zeros(turns.shape, np.int64)
        np.put_along_axis(extra, turns, going & (np.cumsum(going, 1) <= more[:, None]), 1)
        taken: Indices = np.minimum(lengths, rounds[:, None]) + extra
        return taken


class _Epoch(_Rounds):
    """One pass over every lane. It counts each lane only as far as the places asked for."""

    def __init__(self, order: Lanes, epoch: int, bookmark: Any) -> None:
        super().__init__(order, epoch)
        order.check(epoch, bookmark)
        marks = (bookmark and bookmark["lanes"]) or [()] * self._count
        self._laps = [_Lap(order, lane, epoch, *mark) for lane, mark in enumerate(marks)]
        self._next = [_Lap(order, lane, epoch + 1) for lane in range(self._count)]
        self._sure = 0  # The places before this one are settled.

    def reach(self, place: int) -> int:
        while self._sure < place:
            going = [lap for lap in self._laps if not lap.counted]
            known = np.array([lap.rows for lap in self._laps])
            rounds = min((lap.rows for lap in going), default=_NEVER)
            self._lengths = np.where([lap.counted for lap in self._laps], known, _NEVER)
            self._sure = int(np.minimum(known, rounds).sum())
            if self._sure >= place or not going:
                break
            taken = self._taken(np.array([place]))[0].tolist()
            if self._order.marks:  # A small batch does not wait for the lanes of later batches.
                short = [
                    lap for lap, rows in zip(self._laps, taken, strict=True) if lap.rows < rows
                ]
                self._sure = self._sure if short else place
            else:
                wanted = max(taken)
                short = [lap for lap in going if lap.rows < wanted]
            for lap in short:
                lap.prepare()
            for lap in short if self._count >= SMALL_WINDOW_LANES else ():
                lap.look_further()
            for lap in short:
                lap.count_more()
        return min(place, self._sure)

    def bookmark(self, place: int) -> Any:
        taken = self._taken(np.array([place]))[0].tolist()
        lanes = [lap.bookmark(row) for lap, row in zip(self._laps, taken, strict=True)]
        return self._order.bookmark(lanes)

    def _rows(self, wanted: list[list[int]]) -> list[Indices]:
        few = max(stop - start for _, start, stop in wanted) // 2
        return [
            addresses
            for lane, start, stop in wanted
            for addresses in self._laps[lane].addresses(
                start, stop, self._next[lane], stop - start < few
            )
        ]


class _Endless(_Rounds):
    """Each lane starts again when it ends, so no rank has to count another's."""

    def __init__(self, order: Lanes) -> None:
        super().__init__(order, 0)
        # A short lane's rows would otherwise come more often than a long one's.
        weights = order.deal.weights
        self._uneven = bool(order.members or order.marks or weights.max() > UNEVEN * weights.min())
        self._empty: set[int] = set()
        self._tracks: dict[int, tuple[int, int, _Lap, _Lap]] = {}  # Lap, first row, it, the next.

    def bookmark(self, place: int) -> Any:
        return self._order.bookmark([], self.carried(place))

    def carried(self, place: int) -> Any:
        if (marks := self._order.marks) is None:
            return None
        taken = self._taken(np.array([place]))[0].tolist()
        return [list(marks.before(lane, row)) for lane, row in enumerate(taken)]

    def _begin(self, lane: int, row: int) -> None:
        marks = self._order.marks
        mark = marks.before(lane, row) if marks else Mark()
        if mark.was_empty:
            self._empty.add(lane)
        lap = self._lap(lane, mark.lap, mark.window, mark.row - mark.lap_row)
        self._tracks[lane] = mark.lap, mark.lap_row, lap, self._lap(lane, mark.lap + 1)
        if not lap.counted:
            lap.prepare()

    def _rows(self, wanted: list[list[int]]) -> list[Indices]:
        marks = self._order.marks
        for lane, start, _ in wanted:
            if lane not in self._tracks:
                self._begin(lane, start)
        found = []
        for lane, start, stop in wanted:
            number, base, lap, then = self._tracks[lane]
            while True:
                while not lap.counted and base + lap.rows < stop:
                    lap.count_more()
                    if base + lap.rows <= start:
                        lap.forget()
                end = min(stop, base + lap.rows)
                if start < end:
                    found += lap.addresses(start - base, end - base, then)
                    if marks:
                        for window, row in lap.bookmarks(start - base, end - base):
                            mark = Mark(base + row, number, window, base, lane in self._empty)
                            marks.add(lane, mark)
                    start = end
                if start == stop:
                    break
                if not lap.rows:  # A lane with no rows takes those of the lanes after it.
                    if not self._order.length():
                        raise UsageError("the dataset has no samples.")
                    self._empty.add(lane)
                number += 1
                base += lap.rows
                lap = then
                then = self._lap(lane, number + 1)
            self._tracks[lane] = number, base, lap, then
        return found

    def _lap(self, lane: int, number: int, window: int = 0, row: int = 0) -> _Lap:
        shift = number if self._uneven or lane in self._empty else 0
        return _Lap(self._order, (lane + shift) % self._count, number, window, row)


def _turns(count: int, key: int) -> Indices:
    """Orders of the lanes in which any 2**k neighbours in turn are spread evenly over the lanes.

    So a small batch, too, has a part for each rank's own lanes. This is Owen's scrambling.
    """
    bits = (count - 1).bit_length()
    turns = np.arange(1 << bits)
    lanes = np.zeros((ROUND_ORDERS, 1 << bits), np.int64)
    for bit in range(bits):
        nodes = (np.arange(ROUND_ORDERS)[:, None] << 8) + (1 << bit) + turns % (1 << bit)
        flips = (hash_each(nodes, key) & 1).view(np.int64)
        lanes = lanes << 1 | (turns >> bit & 1) ^ flips
    return lanes[lanes < count].reshape(ROUND_ORDERS, count)
