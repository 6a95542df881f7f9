"""Notes between the ranks of a job, in torch.distributed's key-value store.

Nothing here is a collective: any rank may be the only one that calls it.
"""

import math
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

FORMAT = 1
FIRST_POLL_S = 0.005
LONGEST_POLL_S = 0.5
HEARTBEAT_S = 5.0
DEAD_S = 60.0

_inherited: list[Any] = []  # Process groups from before a fork, which only the parent may use.


class Board:
    """The ranks' notes on one topic.

    If the store goes, as when rank 0 ends first, notes are lost and nothing is raised.
    """

    def __init__(self, distributed: Any, topic: str) -> None:
        self.rank: int = distributed.get_rank()
        self.size: int = distributed.get_world_size()
        self._store = distributed.distributed_c10d._get_default_store()
        # torchrun's store outlives the workers that it restarts.
        attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
        self._prefix = f"forebay{FORMAT}/{attempt}/{self.size}/{topic}/"

    def post(self, name: str, note: bytes) -> None:
        self._ask(lambda store: store.set(self._prefix + name, note), None)

    def read(self, name: str) -> bytes | None:
        key = self._prefix + name
        found: bytes | None = self._ask(lambda s: s.get(key) if s.check([key]) else None, None)
        return found

    def claim(self, name: str) -> bool:
        """True for the first rank to ask."""
        return bool(self._ask(lambda store: store.add(f"{self._prefix}{name}/claims", 1), 1) == 1)

    @contextmanager
    def working(self, name: str) -> Iterator[None]:
        """Post a heartbeat during the block, so that other ranks go on waiting for this note."""
        done = threading.Event()

        def beat() -> None:
            while not done.wait(HEARTBEAT_S):
                self.post(f"{name}/alive", os.urandom(8))

        threading.Thread(target=beat, name="forebay-heartbeat", daemon=True).start()
        try:
            yield
        finally:
            done.set()

    def while_alive(self, name: str) -> Iterator[None]:
        """Poll for as long as some rank shows that it is working on this note."""
        beat = None
        heard = 0.0
        for waited in self.polls(math.inf):
            yield
            if (latest := self.read(f"{name}/alive")) != beat:
                beat = latest
                heard = waited
            elif waited - heard > DEAD_S:
                return

    @property
    def neighbours(self) -> set[int]:
        return {(self.rank + side) % self.size for side in (-1, 1)}

    def ask_each(self, ranks: set[int], heard: Callable[[int], bool], seconds: float) -> set[int]:
        """Poll until `heard` has been true for each rank. Return the ranks left at the end."""
        for _ in self.polls(seconds):
            ranks = {rank for rank in sorted(ranks) if not heard(rank)}
            if not ranks:
                break
        return ranks

    def polls(self, seconds: float) -> Iterator[float]:
        """The time waited so far, at growing intervals, the first at once."""
        started = time.monotonic()
        pause = FIRST_POLL_S
        yield 0.0
        while (left := started + seconds - time.monotonic()) > 0 and self._store is not None:
            time.sleep(min(pause, left))
            pause = min(1.5 * pause, LONGEST_POLL_S)
            yield time.monotonic() - started

    def _ask(self, request: Callable[[Any], Any], otherwise: Any) -> Any:
        try:
            return otherwise if self._store is None else request(self._store)
        except RuntimeError:
            self._store = None
            return otherwise


def process_group() -> Any:
    """`torch.distributed`, if the user has initialised it. It is never imported here."""
    distributed = sys.modules.get("torch.distributed")
    ready = distributed is not None and distributed.is_available() and distributed.is_initialized()
    return distributed if ready else None


def find_board(topic: str) -> Board | None:
    """The board for a topic, or None where there is no other rank to talk to."""
    distributed = process_group()
    if distributed is None or distributed.group.WORLD in _inherited:
        return None
    return Board(distributed, topic) if distributed.get_world_size() > 1 else None


def _after_fork() -> None:
    if (distributed := process_group()) is not None:
        _inherited.append(distributed.group.WORLD)


os.register_at_fork(after_in_child=_after_fork)
