"""Keep the link full: adapt the number of requests in flight, and repeat stragglers.

A request blocks its own thread where the store allows, which takes less CPU than an awaited one
and none of the event loop's. All others run on the loop, as does whatever has failed once.
"""

import asyncio
import threading
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial

from forebay.fetch.fetcher.remotes import Remotes
from forebay.storage.clouds.remote import FileVersion
from forebay.storage.files import Span

FIRST_LIMIT = 64
LEAST_LIMIT = 32
MOST_LIMIT = 1024
MOST_BLOCKED = 512  # While more requests than this are in flight, further ones take no thread.
SPARE_DESCRIPTORS = 96
CONNECTION_RATE = 40e6  # Bytes a second that a healthy connection is sure to reach.
# A request is repeated after this many typical durations, and only this share of the bytes is.
STRAGGLER_FACTOR = 5.0
LEAST_STRAGGLER_S = 0.3
REPEAT_SHARE = 0.03
MOST_REPEATS = 2
MOST_SAVED = 64  # The budget for repeats stops growing once it would pay for so many.
WATCH_EVERY_S = 0.1

Outcome = memoryview | Exception


class Abandoned(Exception):
    """A failed request that nobody waits for. Retrying it would hold up those that are wanted."""


@dataclass(eq=False, slots=True)
class Request:
    """The request for one span, with its repeats. The first of them to be answered settles it."""

    span: Span
    counters: Counter[str]
    wanted: Callable[[], bool]
    on_outcome: Callable[[Outcome], None]  # Is called once, if the event loop settles it.
    started: float = field(default_factory=time.monotonic)
    repeats: int = 0
    crowded: bool = False  # Whether so many others were in flight that they may have slowed it.
    on_loop: list[Future[None]] = field(default_factory=list)

    @property
    def entry(self) -> FileVersion:
        file = self.span.file
        return FileVersion(file.key, file.size, file.version)


class Requests:
    """Makes requests from any thread, and learns how many may be in flight."""

    def __init__(self, remotes: Remotes, descriptors: int, lock: threading.RLock) -> None:
        """`lock` guards the counters, and all that this object knows."""
        self._remotes = remotes
        self._lock = lock
        self._loop = asyncio.get_running_loop()
        self._most = max(8, min(MOST_LIMIT, descriptors - SPARE_DESCRIPTORS))
        self.limit = float(min(FIRST_LIMIT, self._most))
        self.backlog = False  # Whether the limit is holding anything back.
        self._in_flight: set[Request] = set()
        self._watching = False
        self._unloaded: float | None = None  # The latency of the link when it is quiet.
        self._typical = 1.0  # Its latency now.
        self._repeat_budget = 0.0

    def make(self, request: Request) -> Outcome | None:
        """Wait for the outcome in this thread, or give None if it goes to `on_outcome`."""
        span = request.span
        remote = self._remotes.if_open(span.file.place)
        entry = request.entry
        if remote is None or len(self._in_flight) > MOST_BLOCKED or not remote.can_block(entry):
            self.start(request)
            return None
        self._begin(request)
        outcome: Outcome | None
        try:
            outcome = remote.get_now(entry, span.start, span.stop, partial(self._retried, request))
        except Abandoned as error:
            outcome = error
        if outcome is None:
            self._send_on_loop(request)
            return None
        return outcome if self._settle(request, outcome) else None

    def start(self, request: Request) -> None:
        """Return at once. The outcome goes to `on_outcome`."""
        self._begin(request)
        self._send_on_loop(request)

    def cancel(self, request: Request) -> None:
        self._settle(request, Abandoned())

    def _begin(self, request: Request) -> None:
        size = request.span.size
        with self._lock:
            self._in_flight.add(request)
            request.crowded = len(self._in_flight) > FIRST_LIMIT
            if self._repeat_budget < MOST_SAVED * size:  # A small request never lowers it.
                self._repeat_budget += REPEAT_SHARE * size
            if not self._watching:
                self._watching = True
                self._loop.call_soon_threadsafe(self._watch)

    def _send_on_loop(self, request: Request, is_repeat: bool = False) -> None:
        async def send() -> None:
            span = request.span
            outcome: Outcome
            try:
                remote = await self._remotes.get(span.file.place)
                retried = partial(self._retried, request)
                outcome = await remote.get(request.entry, span.start, span.stop, retried)
            except Exception as error:
                if is_repeat:
                    return  # The first request reports what is wrong.
                outcome = error
            if self._settle(request, outcome):
                request.on_outcome(outcome)

        with self._lock:
            if request in self._in_flight:
                request.on_loop.append(asyncio.run_coroutine_threadsafe(send(), self._loop))

    def _retried(self, request: Request) -> None:
        if not request.wanted():
            raise Abandoned
        with self._lock:
            request.counters["retries"] += 1
            self._set_limit(self.limit * 0.95)

    def _settle(self, request: Request, outcome: Outcome) -> bool:
        """End the request and its repeats. False if it has ended already."""
        size = request.span.size
        with self._lock:
            if request not in self._in_flight:
                return False
            self._in_flight.remove(request)
            request.counters["requests"] += 1 + request.repeats
            if not isinstance(outcome, Exception):
                request.counters["bytes_fetched"] += size
                self._adapt(request)
        while request.on_loop:
            request.on_loop.pop().cancel()
        return True

    def _watch(self) -> None:
        """Make another request beside each one that straggles."""
        now = time.monotonic()
        with self._lock:
            for request in self._in_flight:
                size = request.span.size
                expected = STRAGGLER_FACTOR * (self._typical + size / CONNECTION_RATE)
                patience = (1 + request.repeats) * max(expected, LEAST_STRAGGLER_S)
                may_repeat = request.repeats < MOST_REPEATS and self._repeat_budget >= size
                if may_repeat and now - request.started >= patience:
                    self._repeat_budget -= size
                    request.repeats += 1
                    self._send_on_loop(request, is_repeat=True)
            self._watching = bool(self._in_flight)
            if self._watching:
                self._loop.call_later(WATCH_EVERY_S, self._watch)

    def _adapt(self, request: Request) -> None:
        """Allow more requests for as long as they do not make each other slower."""
        seconds = time.monotonic() - request.started
        latency = max(seconds - request.span.size / CONNECTION_RATE, 0.001)
        if self._unloaded is None:
            self._unloaded = self._typical = latency
        self._typical += 0.02 * (min(latency, 4 * self._typical) - self._typical)
        if not request.crowded:  # This settles at the lowest fifth.
            self._unloaded *= 1.01 if latency > self._unloaded else 0.96
        if self.backlog:
            self._set_limit(self.limit + (1 if latency < 2 * self._unloaded else -1))

    def _set_limit(self, limit: float) -> None:
        self.limit = min(max(limit, LEAST_LIMIT), self._most)
