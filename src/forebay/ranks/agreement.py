"""Check that ranks read the same order and the same epoch, without ever depending on them.

Each rank posts what its loader reads and the loops that it has made, and compares that with its
two neighbours' notes: at a loop's first batches, then ever more rarely. If all neighbours agree,
all ranks do.
"""

import itertools
import json
import sys
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from types import FrameType
from typing import Any, NamedTuple

import xxhash

from forebay._errors import StateError
from forebay.ranks.board import Board, find_board
from forebay.ranks.world import Ranks

# A rank waits this long for a neighbour's note, so that both are told, not just the later one.
GRACE_S = 1.0
LOOPS_KEPT = 16
FRAMES = 3  # This many calls on the stack tell where a loader is made.
WHOLE = sys.maxsize  # The batches of a loop that came to its end.

_made: defaultdict[str, Iterator[int]] = defaultdict(itertools.count)


class Loop(NamedTuple):
    """One `for` loop over a loader, and how many batches it has taken."""

    epoch: int
    place: int  # The sample at which the loop began.
    batches: int

    def __str__(self) -> str:
        return f"epoch {self.epoch}" + (f" from sample {self.place:,}" if self.place else "")


def loader_name(frame: FrameType | None) -> str:
    """Pairs a new loader with those of other ranks, by where in the program each is made.

    A count alone would be thrown by a loader that only one rank makes.
    """
    places: list[str] = []
    while frame is not None and len(places) < FRAMES:
        places.append(f"{frame.f_code.co_name}:{frame.f_lineno}")
        # What runs the script may differ between ranks.
        frame = None if frame.f_code.co_name == "<module>" else frame.f_back
    site = xxhash.xxh3_64_hexdigest(" ".join(places).encode())
    return f"{site}-{next(_made[site])}"


class Agreement:
    """Posts one loader's order and loops, and compares them with the neighbouring ranks'."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._board: Board | None = None
        self._order: dict[str, Any] = {}
        self._loops: list[Loop] = []

    def __reduce__(self) -> tuple[Any, ...]:
        return Agreement, (self._name,)

    def joins(self, ranks: Ranks) -> bool:
        """Whether these are a process group's ranks. If not, there is nobody to ask."""
        self._board = find_board(f"loader/{self._name}", ranks.peers)
        return self._board is not None

    def begin(self, order: dict[str, Any], epoch: int, place: int) -> None:
        self._order = order
        self._loops = [*self._loops[1 - LOOPS_KEPT :], Loop(epoch, place, 0)]
        self._post()

    def step(self, last: bool) -> None:
        """Call it before each batch is handed out."""
        if (board := self._board) is None:
            return
        count = self._loops[-1].batches + 1
        self._loops[-1] = self._loops[-1]._replace(batches=count)
        if count == 2:  # This shows a real loop, and not `next(iter(loader))`.
            self._post()
        if count.bit_count() == 1:  # Check at batches 1, 2, 4, 8 and so on.
            waits = count == 2 or (count == 1 and len(self._loops) == 1)
            board.ask_each(board.neighbours, partial(self._agrees, board), GRACE_S * waits)
        if last:
            self._loops[-1] = self._loops[-1]._replace(batches=WHOLE)

    def _agrees(self, board: Board, rank: int) -> bool:
        """Raise if this rank disagrees with us. Return False if it is too early to tell."""
        ours = self._loops[-1]
        if (posted := board.read(str(rank))) is None:
            return ours.batches > 1
        note = json.loads(posted)
        if differences := [
            f"{name} is {value!r} on rank {board.rank} and {other!r} on rank {rank}"
            for name, value in self._order.items()
            if (other := note["order"].get(name)) != value
        ]:
            raise StateError(
                f"the ranks' loaders differ, so their samples would overlap: "
                f"{'; '.join(differences)}. Give every rank the same files and options: the loader "
                "gives each its own share. Where each has data of its own, pass world_size=1."
            )
        *earlier, theirs = (Loop(*loop) for loop in note["loops"])
        same = [loop for loop in earlier if loop[:2] == ours[:2]]
        behind = [loop for loop in self._loops[:-1] if loop[:2] == theirs[:2]]
        if theirs[:2] == ours[:2] or ours.batches == 1:
            return True
        if any(loop.batches >= ours.batches for loop in same):
            return True
        if behind and not note["apart"]:  # If we left that loop early, it may be about to as well.
            return behind[-1].batches == WHOLE
        if theirs.batches < 2:
            return False
        if not (same or behind) and LOOPS_KEPT in (len(self._loops), len(earlier) + 1):
            return True  # One is far ahead, in a job that never makes them wait for each other.
        self._post(apart=True)
        raise StateError(
            f"the ranks are out of step, so their samples overlap: rank {board.rank} is reading "
            f"{ours} and rank {rank} {theirs}. A loop that takes any batch, even a peek, uses up "
            "an epoch. Call set_epoch(epoch) before each loop, and load a state on every rank."
        )

    def _post(self, apart: bool = False) -> None:
        if self._board is not None:
            note = {"order": self._order, "loops": self._loops, "apart": apart}
            self._board.post(str(self._board.rank), json.dumps(note).encode())
