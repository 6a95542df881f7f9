"""The order of formats that are read a block at a time: round after round, one row a lane.

Each epoch a lane shuffles its strands, then its rows within each window. A global batch is sorted
by lane before the ranks take their slices, so a rank keeps to its own lanes. No block is counted
before the order reaches it.
"""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from forebay._errors import UsageError
from forebay.order.addresses import parts_at, ranges, starts_of
from forebay.order.dealing import MOST_LANES, Deal
from forebay.order.hashing import Indices, hash_each
from forebay.order.laps import Counts, DealtLanes, Lap
from forebay.order.marks import Mark, Marks
from forebay.order.orders import BatchSlice, Cursor, Order, within_batches

ROUND_ORDERS = 251  # How many different orders of the lanes the rounds go through.
SMALL_WINDOW_LANES = 16  # With this many lanes, a third window for each still fits the budget.
UNEVEN = 1.1  # Lanes whose weights differ by more take turns in an endless stream.
_NEVER = np.iinfo(np.int64).max // MOST_LANES


class Lanes(DealtLanes, Order):
    """Reads dealt blocks. With `marks`, for blocks slow to count, a stream's state holds counts."""

    def __init__(
        self,
        deal: Deal,
        counts: Counts,
        seed: int | None,
        members: Callable[[Indices, Indices], Indices] | None = None,
        marks: Marks | None = None,
    ) -> None:
        super().__init__(deal, counts, seed, members)
        self.marks = marks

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
        self._laps = [Lap(order, lane, epoch, *mark) for lane, mark in enumerate(marks)]
        self._next = [Lap(order, lane, epoch + 1) for lane in range(self._count)]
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
            # Lanes are counted abreast, so that their blocks open side by side. Where counting
            # means tokenising, a small batch does not wait for the lanes of later batches.
            wanted = taken if self._order.marks else [max(taken)] * len(taken)
            short = [
                lap
                for lap, rows in zip(self._laps, wanted, strict=True)
                if lap.rows < rows and not lap.counted
            ]
            if not short:
                self._sure = place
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
        self._tracks: dict[int, tuple[int, int, Lap, Lap]] = {}  # Lap, first row, it, the next.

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

    def _lap(self, lane: int, number: int, window: int = 0, row: int = 0) -> Lap:
        shift = number if self._uneven or lane in self._empty else 0
        return Lap(self._order, (lane + shift) % self._count, number, window, row)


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
