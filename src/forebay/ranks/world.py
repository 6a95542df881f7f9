"""Which of how many ranks this process is."""

import os
from typing import NamedTuple

from forebay._errors import UsageError
from forebay.ranks.board import process_group


class Ranks(NamedTuple):
    """This process's rank, and how many ranks share the dataset."""

    rank: int
    world_size: int


def find_ranks(rank: int | None, world_size: int | None) -> Ranks:
    """Take what is not given from the process group, or else from the environment."""
    if world_size == 1 and not rank:
        return Ranks(0, 1)
    found = _launched()
    if rank is None and found:
        rank = found.rank
    size = world_size or (found.world_size if found else 1)
    if rank is None and size > 1:
        raise UsageError(f"world_size is {size}, but nothing says which rank this is. Pass rank=.")
    if (rank or 0) >= size:
        raise UsageError(f"there is no rank {rank} among {size}. Pass both rank= and world_size=.")
    return Ranks(rank or 0, size)


def _launched() -> Ranks | None:
    if (distributed := process_group()) is not None:
        return Ranks(distributed.get_rank(), distributed.get_world_size())
    rank = os.environ.get("RANK")
    size = os.environ.get("WORLD_SIZE")
    if rank and size:
        return Ranks(int(rank), int(size))
    if size and int(size) > 1:
        raise UsageError(
            f"WORLD_SIZE is {size} but RANK is not set. Iterate after init_process_group, or pass "
            "rank= and world_size=."
        )
    return None
