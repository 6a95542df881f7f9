"""Keep the link full: split large spans, adapt the requests in flight, repeat stragglers."""

import asyncio
import time
from collections import Counter
from collections.abc import Awaitable, Callable

from forebay.fetch.fetcher.remotes import Remotes
from forebay.storage.clouds.remote import FileVersion
from forebay.storage.files import Span
from forebay.storage.ranges import chunk_spans

PART_BYTES = 8 << 20  # One connection to S3 carries about 90 MB/s, so this takes 0.1 s.
PARTS_AT_ONCE = 16  # Of the parts of one span.
WEIGHT_BYTES = 1 << 20  # Towards the limit, a request counts once for each of these.
FIRST_LIMIT = 64
LEAST_LIMIT = 32
MOST_LIMIT = 1024
SPARE_DESCRIPTORS = 96
CONNECTION_RATE = 40e6  # Bytes a second that a healthy connection is sure to reach.
# A request is repeated after this many typical durations, and only this share of the bytes is.
STRAGGLER_FACTOR = 5.0
LEAST_STRAGGLER_S = 0.3
REPEAT_SHARE = 0.03
MOST_REPEATS = 2


class Abandoned(Exception):
    """A failed request that nobody waits for. Retrying it would hold up those that are wanted."""


class Requests:
    """Makes the requests for spans, and learns how many may be in flight."""

    def __init__(self, remotes: Remotes, descriptors: int) -> None:
        self._remotes = remotes
        self._most = max(8, min(MOST_LIMIT, descriptors - SPARE_DESCRIPTORS))
        self.limit = float(min(FIRST_LIMIT, self._most))
        self.backlog = False  # Whether the limit is holding anything back.
        self._unloaded: float | None = None  # The latency of the link when it is quiet.
        self._typical = 1.0  # Its latency now.
        self._repeat_budget = 0.0

    @staticmethod
    def weight(size: int) -> int:
        return 1 + min(size, PART_BYTES * PARTS_AT_ONCE) // WEIGHT_BYTES

    async def get(
        self, span: Span, counters: Counter[str], wanted: Callable[[], bool]
    ) -> list[memoryview]:
        remote = await self._remotes.get(span.file.place)
        entry = FileVersion(span.file.key, span.file.size, span.file.version)

        def retried() -> None:
            if not wanted():
                raise Abandoned
            counters["retries"] += 1
            self._set_limit(self.limit * 0.95)

        async def request(part: Span) -> memoryview:
            counters["requests"] += 1
            data = await remote.get(entry, part.start, part.stop, retried)
            counters["bytes_fetched"] += part.size
            return data

        if span.size <= PART_BYTES:
            return [await self._race(request, span)]
        turns = asyncio.Semaphore(PARTS_AT_ONCE)

        async def in_turn(part: Span) -> memoryview:
            async with turns:
                return await self._race(request, part)

        tasks = [asyncio.create_task(in_turn(part)) for part in chunk_spans(span, PART_BYTES)]
        try:
            return await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()

    async def _race(
        self, request: Callable[[Span], Awaitable[memoryview]], span: Span
    ) -> memoryview:
        """Make the request, and another beside it if it straggles."""
        size = span.size
        loop = asyncio.get_running_loop()
        started = time.monotonic()
        first = asyncio.current_task()
        assert first is not None
        repeats: list[asyncio.Task[None]] = []
        won: memoryview | None = None
        timer: asyncio.TimerHandle

        async def repeat() -> None:
            nonlocal won
            try:
                data = await request(span)
            except Exception:
                return  # The first request reports what is wrong.
            if won is None:
                won = data
                first.cancel()

        def look() -> None:
            """Check for a straggler, repeatedly: no latency is known when the first ones leave."""
            nonlocal timer
            expected = STRAGGLER_FACTOR * (self._typical + size / CONNECTION_RATE)
            patience = (1 + len(repeats)) * max(expected, LEAST_STRAGGLER_S)
            if time.monotonic() - started >= patience and self._repeat_budget >= size:
                self._repeat_budget -= size
                repeats.append(loop.create_task(repeat()))
            if len(repeats) < MOST_REPEATS:
                timer = loop.call_later(LEAST_STRAGGLER_S, look)

        self._repeat_budget = min(self._repeat_budget + REPEAT_SHARE * size, 64.0 * size)
        timer = loop.call_later(LEAST_STRAGGLER_S, look)
        try:
            data = await request(span)
        except asyncio.CancelledError:
            if won is None or first.uncancel():
                raise
            return won
        finally:
            timer.cancel()
            for task in repeats:
                task.cancel()
        self._adapt(max(time.monotonic() - started - size / CONNECTION_RATE, 0.001))
        return data

    def _adapt(self, latency: float) -> None:
        """Allow more requests for as long as they do not make each other slower."""
        if self._unloaded is None:
            self._unloaded = self._typical = latency
        self._typical += 0.02 * (min(latency, 4 * self._typical) - self._typical)
        self._unloaded *= 1.01 if latency > self._unloaded else 0.96  # Settles at the lowest fifth.
        if self.backlog:
            self._set_limit(self.limit + (1 if latency < 2 * self._unloaded else -1))

    def _set_limit(self, limit: float) -> None:
        self.limit = min(max(limit, LEAST_LIMIT), self._most)
