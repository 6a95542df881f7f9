"""Measure where the training loop's time goes. Only the training thread calls a meter."""

import os
from collections import Counter, deque
from collections.abc import Mapping
from time import perf_counter

from forebay._clock import spent
from forebay.loader.stats.advice import STAGES, Setup
from forebay.loader.stats.report import Stats
from forebay.loader.stats.trace import LOOP, TRANSFER, Event
from forebay.loader.workers.program import Result
from forebay.loader.workers.skipping import Skipped

COUNTERS = (
    "requests",
    "retries",
    "bytes_fetched",
    "bytes_not_cached",
    "cache_hits",
    "cache_misses",
)
MOST_EVENTS = 20_000  # The latest are kept for a trace, in about 4 MB.
LEAST_TRACED_S = 1e-4


class Meter:
    """What one loader has measured."""

    def __init__(self) -> None:
        self.batches = 0
        self.samples = 0
        self.waits = dict.fromkeys(("startup", *STAGES), 0.0)
        self.counters: Counter[str] = Counter()  # The totals of the sessions that have ended.
        self.skipped = Skipped()
        self.setup = Setup()
        self._training = 0.0
        self._blocked = 0.0  # The part of the wait for functions in which they were waiting too.
        self._events: deque[Event] = deque(maxlen=MOST_EVENTS)
        self._workers = {os.getpid()}

    def trained(self, since: float) -> None:
        """The loop's body has run from `since` until now."""
        now = perf_counter()
        self._training += now - since
        self._events.append((LOOP, "step", since, now, None))

    def listed(self, since: float) -> None:
        """Charge the time from `since` to finding the files, and to importing what is needed."""
        starting = spent.starting
        spent.starting = 0.0
        listing = max(0.0, perf_counter() - since - starting)
        self.waited(since, {"listing": listing, "startup": starting})

    def waited(self, since: float, shares: Mapping[str, float], until: float | None = None) -> None:
        """Divide the time from `since` among the stages, in these proportions."""
        until = perf_counter() if until is None else until
        seconds = until - since
        total = sum(shares.values())
        if seconds > 0 and total:
            for stage, share in shares.items():
                self.waits[stage] += seconds * share / total
            if seconds >= LEAST_TRACED_S:
                self._events.append((LOOP, f"wait: {_largest(shares)}", since, until, None))

    def received(self, since: float, result: Result, sent: tuple[float, float] | None) -> None:
        """Charge the wait for a task to whatever was being done to that task at the time."""
        seconds = result.seconds
        now = perf_counter()
        if result.pid not in self._workers:
            self._workers.add(result.pid)
            self.waited(since, {"startup": 1}, result.started)
            since = max(since, result.started)
        made = now if sent is None else max(since, sent[0])
        self.waited(since, seconds, made)
        if result.blocked:
            self._blocked += max(0.0, made - since) * result.blocked / sum(seconds.values())
        ended = result.started + sum(seconds.values())
        self._events.append((result.pid, _largest(seconds), result.started, ended, seconds))
        if sent is not None:
            self.waited(made, {"transfer": 1}, now)
            self._events.append((TRANSFER, "transfer", *sent, None))

    def report(self, counters: Counter[str]) -> Stats:
        counters = counters + self.counters
        waited = sum(self.waits.values())
        stats = Stats(
            batches=self.batches,
            samples=self.samples,
            training_seconds=self._training,
            wait_seconds=waited,
            wait_fraction=waited and waited / (waited + self._training),
            **{f"{stage}_seconds": seconds for stage, seconds in self.waits.items()},
            function_blocked_seconds=self._blocked,
            **{name: counters[name] for name in COUNTERS},
            skipped=self.skipped.count,
        )
        stats.skipped_samples = dict(self.skipped.reasons)
        stats._setup = self.setup
        stats._events = self._events
        return stats


def _largest(shares: Mapping[str, float]) -> str:
    return max(shares, key=shares.__getitem__)
