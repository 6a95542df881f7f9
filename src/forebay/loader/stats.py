"""Where the training loop's wait went."""

import time
from collections import Counter
from collections.abc import Mapping
from typing import Any

from forebay.loader.skipping import Skipped

STAGES = ("listing", "fetching", "decoding", "function", "transfer")
COUNTERS = ("requests", "retries", "bytes_fetched", "cache_hits", "cache_misses")


class Meter:
    """What one loader has measured."""

    def __init__(self) -> None:
        self.batches = self.samples = 0
        self.waits = dict.fromkeys(STAGES, 0.0)
        self.counters: Counter[str] = Counter()  # Of the sessions that have ended.
        self.skipped = Skipped()

    def waited(self, since: float, shares: Mapping[str, float]) -> None:
        """Divide the time from `since` until now among the stages, in these proportions."""
        seconds, total = time.perf_counter() - since, sum(shares.values())
        for stage, share in shares.items():
            self.waits[stage] += seconds * share / total if total else 0.0

    def report(self, counters: Counter[str]) -> dict[str, Any]:
        counters = counters + self.counters
        return {
            "batches": self.batches,
            "samples": self.samples,
            "wait_seconds": sum(self.waits.values()),
            **{f"{stage}_seconds": seconds for stage, seconds in self.waits.items()},
            **{name: counters[name] for name in COUNTERS},
            "skipped": self.skipped.count,
        }
