"""Ranks that go away. Without torchrun, rank 0 holds the store."""

import os
import sys

import torch.distributed as dist

from forebay.ranks import board
from tests.ranks.datasets import loader, read
from tests.ranks.jobs import FOLDER, RANK

board.HEARTBEAT_S, board.DEAD_S = 0.1, 1.0
rows = read(FOLDER / "csv", "csv")
dist.init_process_group("gloo")
dist.barrier()
if RANK == 2:  # It dies as it begins its part of the counting.
    type(rows._source.counter).of_blocks = lambda *_: os._exit(0)
assert rows.count() == 3200
if RANK == 0:
    os._exit(0)
sys.stdin.read()  # Until rank 0 has gone.
print(sum(len(batch["id"]) for batch in loader(rows, 100, shuffle=True, drop_last=True)))
