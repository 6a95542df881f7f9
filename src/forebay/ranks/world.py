"""Which of how many ranks this process is, and how many of them share its machine."""

import os
import socket
from collections.abc import Sequence
from typing import Any, NamedTuple
from weakref import WeakSet

from forebay._errors import UsageError
from forebay._machine import note_ranks_here, stated_ranks_here
from forebay.ranks.board import find_board, process_group
from forebay.ranks.trainers import data_parallel, lightning_trainer, uses_lightning

GATHERING_S = 1.0  # A rank waits this long, once, for the others to tell which machine they are on.

_registered = WeakSet[Any]()  # The process groups in which this process has told its machine.


class Ranks(NamedTuple):
    """This process's rank, and how many ranks share the dataset."""

    rank: int
    world_size: int
    # The ranks of torch.distributed that read one order with this one, where those are known.
    peers: Sequence[int] = ()


def find_ranks(rank: int | None, world_size: int | None) -> Ranks:
    """Take what is not given from the trainer, the process group, or else the environment."""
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
    return found if found and found[:2] == (rank, size) else Ranks(rank or 0, size)


def ranks_of(group: Any) -> Ranks:
    """From a process group, or a device mesh of one dimension."""
    if hasattr(group, "get_group"):
        if group.ndim != 1:
            raise UsageError(
                f"group is a mesh of {group.ndim} dimensions, {group.mesh_dim_names}. Give its "
                'data-parallel one, as in mesh["dp"].'
            )
        group = group.get_group()
    distributed = process_group()
    if distributed is None or not isinstance(group, distributed.ProcessGroup):
        raise UsageError(
            f"group is {group!r:.60}. Give a process group that this rank is in, or a device mesh "
            "of one dimension."
        )
    members = tuple(distributed.get_process_group_ranks(group))
    return Ranks(distributed.get_rank(group), len(members), members)


def find_ranks_here() -> None:
    """If the launcher has not said how many ranks share this machine, find that out."""
    if stated_ranks_here() is not None or (distributed := process_group()) is None:
        return
    if (trainer := lightning_trainer()) is not None:
        note_ranks_here(trainer.num_devices)
    elif (board := find_board("machines")) is not None:
        machine = f"machine {socket.gethostname()}"
        if distributed.group.WORLD not in _registered:
            _registered.add(distributed.group.WORLD)
            board.add(machine, 1)
            board.add("all", 1)
            any(board.add("all", 0) >= board.size for _ in board.polls(GATHERING_S))
        note_ranks_here(max(1, board.add(machine, 0)))


def _launched() -> Ranks | None:
    if (distributed := process_group()) is not None:
        everyone = range(distributed.get_world_size())
        place, copies = data_parallel(distributed) or (distributed.get_rank(), len(everyone))
        return Ranks(place, copies, everyone)
    rank = os.environ.get("RANK")
    size = os.environ.get("WORLD_SIZE")
    if rank and size:
        return Ranks(int(rank), int(size))
    # Lightning runs the script again for its other ranks. Until `fit`, they must see what rank 0
    # saw, which was alone then.
    if size and int(size) > 1 and not (uses_lightning() and "LOCAL_RANK" in os.environ):
        raise UsageError(
            f"WORLD_SIZE is {size} but RANK is not set. Iterate after init_process_group, or pass "
            "rank= and world_size=."
        )
    return None
