"""Hash users' functions with all that they read, alike in every process and after they have run."""

import os
import threading
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from forebay._kept import Kept
from forebay.usercode.digests import Bookkeeping, DigestWalk, HashedValue, opaque_digest

_MOST_REMEMBERED = 4096

_lock = threading.RLock()
# The digest of a state that running a function has left it in, and the digest before it ever ran.
_origins = Kept(most_items=_MOST_REMEMBERED)
_unsettled: deque["Fingerprint"] = deque(maxlen=4)


def _new_lock() -> None:
    global _lock
    _lock = threading.RLock()


os.register_at_fork(after_in_child=_new_lock)


class Fingerprint(Bookkeeping):
    """A digest of some steps, which follows the user's changes but not the functions' own."""

    stored_name = "Fingerprint"

    def __init__(self) -> None:
        self._large: dict[int, HashedValue] = {}
        self._steps: object = None
        self._digest = b""
        self._has_run = False

    def __reduce__(self) -> tuple[Any, ...]:
        """A worker hashes its own copy, and is sent only the digest from before the steps ran."""
        with _lock:
            _settle_all()
            origin = _origins.get(self._digest)
            return Fingerprint, (), origin and (self._digest, origin)

    def __setstate__(self, state: tuple[bytes, bytes]) -> None:
        _remember(*state)

    def of(self, steps: object) -> str:
        with _lock:
            if not self._digest:
                _settle_all()
            self._hash(steps)
            return _origin(self._digest).hex()

    def latest(self, steps: object) -> str:
        """The last result of `of`. Another thread may be running the steps, so do not rehash."""
        with _lock:
            return _origin(self._digest).hex() or self.of(steps)

    def look_closely(self) -> None:
        """Hash all but huge values in full the next time."""
        with _lock:
            _settle_all()
            self._forget_all_but_huge()

    def _forget_all_but_huge(self) -> None:
        self._large = {key: large for key, large in self._large.items() if large.huge}

    @contextmanager
    def running(self) -> Iterator[None]:
        """Ignore what changes during this block: the functions are filling logs and memos."""
        with _lock:
            first = not self._has_run
            self._has_run = True
            if first:
                self._forget_all_but_huge()
                self._hash(self._steps)
            before = self._digest
        try:
            yield
        finally:
            with _lock:
                if first:  # It may have set up what no probe shows, such as a tokenizer's padding.
                    self._forget_all_but_huge()
                self._hash(self._steps, ran=True)
                _remember(self._digest, before)
                outdated = any(large.outdated for large in self._large.values())
                if outdated and self not in _unsettled:
                    _unsettled.append(self)

    def _settle(self) -> None:
        """Hash the memos that have grown. Doing so after each batch would take quadratic time."""
        before = self._digest
        self._hash(self._steps)
        if self._digest == before:  # Nobody else has changed anything since.
            self._large = {key: each for key, each in self._large.items() if not each.outdated}
            self._hash(self._steps)
            _remember(self._digest, before)

    def _hash(self, steps: object, ran: bool = False) -> None:
        walk = DigestWalk(self._large, ran)
        self._steps = steps
        try:
            self._digest = walk.digest(steps)
        except RecursionError:
            self._digest = opaque_digest(steps)
        self._large = walk.large


def _settle_all() -> None:
    while _unsettled:
        _unsettled.pop()._settle()


def _origin(digest: bytes) -> bytes:
    return _origins.get(digest) or digest


def _remember(after: bytes, before: bytes) -> None:
    if after != (origin := _origin(before)):
        _origins.put(after, origin)
