"""Where the windows of an endless stream's lanes begin, so that resuming need not count up to them.

A mark is a fact about a lane, whichever rank has found it. An older one is as right as a newer one,
and only leaves more to count.
"""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple, Protocol

# Of each lane. A rank's plan runs ahead of training, so a state needs marks from a while ago.
MOST_KEPT = 256


class Mark(NamedTuple):
    """The start of one window."""

    row: int = 0  # Among all that the lane gives, through its laps.
    lap: int = 0
    window: int = 0
    lap_row: int = 0  # The row at which that lap began.
    was_empty: bool = False  # Whether a lap before it had no rows.


class Exchange(Protocol):
    """How marks get from the rank that reads a lane to the rank that saves a state."""

    def post(self, lane: int, marks: Sequence[Mark]) -> None: ...

    def read(self, lane: int) -> Iterable[Mark]: ...


class Marks:
    """The marks that this process has found or loaded, and a way to those of the others."""

    def __init__(self, exchange: Exchange) -> None:
        self._exchange = exchange
        self._loaded: dict[int, Mark] = {}
        self._found = defaultdict[int, list[Mark]](list)

    def load(self, saved: Sequence[Sequence[int]]) -> None:
        """`saved` has a mark for each lane."""
        self._loaded = {lane: Mark._make(fields) for lane, fields in enumerate(saved)}

    def add(self, lane: int, mark: Mark) -> None:
        found = self._found[lane]
        at = bisect_left(found, mark)
        if found[at : at + 1] != [mark]:
            # A mark before the others means that the loader has gone back.
            self._found[lane] = [*found[:at], mark][-MOST_KEPT:]
            self._exchange.post(lane, self._found[lane])

    def before(self, lane: int, row: int) -> Mark:
        """The latest that is known to anyone, at this row or before it."""
        told = self._exchange.read(lane) if row else ()
        marks = [Mark(), self._loaded.get(lane, Mark()), *self._found[lane], *told]
        return max(mark for mark in marks if mark.row <= row)
