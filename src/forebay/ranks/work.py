"""Divide work that every rank needs done, such as counting rows, without depending on any rank."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from forebay._progress import Progress
from forebay.order.hashing import Indices
from forebay.ranks.board import Board

LATE_S = 2.0  # After its own part, a rank waits so long before it takes one that nobody has begun.
MOST_PARTS = 128  # The work has no more parts, since every rank reads each from one store.
_FAILED = b"failed"


class Team(NamedTuple):
    """The ranks that have made one loader, and so must have given it the same dataset."""

    loader: str
    peers: Sequence[int]
    rules: Sequence[object]  # Of the dataset's selections. Ranks know each by its place here.


current_team: ContextVar[Team | None] = ContextVar("team", default=None)


@contextmanager
def working_with(team: Team | None) -> Iterator[None]:
    token = current_team.set(team if team and len(team.peers) > 1 else None)
    try:
        yield
    finally:
        current_team.reset(token)


def count_parts(board: Board) -> int:
    return min(board.size, MOST_PARTS)


def share_work(
    board: Board,
    task: str,
    do: Callable[[int], bytes],
    is_needed: Callable[[int], bool],
    learn: Callable[[int, bytes], None],
) -> None:
    """Do this rank's part, and learn the others' notes. What is left, the caller does itself."""
    parts = count_parts(board)
    own = board.rank * parts // board.size

    def take_on(part: int) -> None:
        if board.claim(str(part)):
            note = _FAILED  # A rank that reads this does the part itself, and meets the error.
            try:
                with board.working(str(part)), working_with(None):
                    note = do(part)
            finally:
                board.post(str(part), note)

    take_on(own)
    late = time.monotonic() + LATE_S
    with Progress(f"Waiting for other ranks to {task}", "parts", parts) as progress:
        for part in np.roll(np.arange(parts), -own).tolist():
            for _ in board.while_alive(str(part)) if is_needed(part) else ():
                if time.monotonic() > late:
                    take_on(part)
                if (note := board.read(str(part))) is not None:
                    if note != _FAILED:
                        learn(part, note)
                    break
                progress.add(0)
            progress.add(1)


def place_in_lanes(places: NDArray[np.float64], sizes: Indices, lanes: Sequence[Indices]) -> None:
    """Give these lanes' blocks a place from 0 to 1, along which ranks read them in turn."""
    for number, blocks in enumerate(lanes):
        weights = sizes[blocks] + 1
        places[blocks] = (number + (np.cumsum(weights) - weights / 2) / weights.sum()) / len(lanes)
