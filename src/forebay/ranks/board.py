"""Notes between the ranks of a job, in torch.distributed's key-value store.

Nothing here is a collective: any rank may be the only one that calls it.
"""

import math
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import xxhash

FORMAT = 1
FIRST_POLL_S = 0.005
LONGEST_POLL_S = 0.5
HEARTBEAT_S = 5.0
DEAD_S = 60.0

_inherited: list[Any] = []  # Process groups from before a fork, which only the parent may use.
_signed = WeakKeyDictionary[Any, int]()  # By process group, the attempt that this process is in.
_signing = threading.Lock()


class Board:
    """The ranks' notes on one topic.

    If the store goes, as when rank 0 ends first, notes are lost and nothing is raised.
    """

    def __init__(self, distributed: Any, topic: str, peers: Sequence[int]) -> None:
        """`peers` are the ranks that use it. Its `rank` is this one's place among them."""
        self.rank = peers.index(distributed.get_rank())
        self.size = len(peers)
        self._store = distributed.distributed_c10d._get_default_store()
        attempt = self._ask(partial(_attempt, distributed), 0)
        everyone = self.size == distributed.get_world_size()
        who = self.size if everyone else xxhash.xxh3_64_hexdigest(repr(tuple(peers)).encode())
        self._prefix = f"forebay{FORMAT}/{attempt}/{who}/{topic}/"

    def post(self, name: str, note: bytes) -> None:
        self._ask(lambda store: store.set(self._prefix + name, note), None)

    def read(self, name: str) -> bytes | None:
        key = self._prefix + name
        found: bytes | None = self._ask(lambda s: s.get(key) if s.check([key]) else None, None)
        return found

    def add(self, name: str, amount: int) -> int:
        """Add to a counter, and give its total."""
        return int(self._ask(lambda store: store.add(self._prefix + name, amount), amount))

    def claim(self, name: str) -> bool:
        """True for the first rank to ask."""
        return self.add(f"{name}/claims", 1) == 1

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


def find_board(topic: str, peers: Sequence[int] | None = None) -> Board | None:
    """The board of these ranks, or of all. None where there is no other rank to talk to."""
    distributed = process_group()
    if distributed is None or distributed.group.WORLD in _inherited:
        return None
    peers = range(distributed.get_world_size()) if peers is None else peers
    return Board(distributed, topic, peers) if len(peers) > 1 else None


def _attempt(distributed: Any, store: Any) -> int:
    """Which start of the job this is. torchrun's store outlives the workers that it restarts.

    Each node counts only its own restarts. So each rank signs in here, and one that finds its name
    signed already begins a new attempt, which the others then join.
    """
    key = f"forebay{FORMAT}/attempt"
    with _signing:
        while True:
            attempt = int(store.compare_set(key, "", "0"))
            if _signed.get(distributed.group.WORLD) == attempt:
                return attempt
            if store.add(f"{key}/{attempt}/{distributed.get_rank()}", 1) == 1:
                _signed[distributed.group.WORLD] = attempt
            else:
                store.compare_set(key, str(attempt), str(attempt + 1))


def _after_fork() -> None:
    if (distributed := process_group()) is not None:
        _inherited.append(distributed.group.WORLD)


os.register_at_fork(after_in_child=_after_fork)
