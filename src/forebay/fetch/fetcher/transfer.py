"""One span's way from a store into the cache, or into memory."""

import asyncio
import queue
import time
from collections import Counter, deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from itertools import islice

from forebay._errors import ForebayError
from forebay.cache.cache import Cache
from forebay.fetch.fetcher.requests import Outcome, Request, Requests
from forebay.storage.files import Span
from forebay.storage.ranges import chunk_spans

PART_BYTES = 8 << 20  # One connection to S3 carries about 90 MB/s, so this takes 0.1 s.
PARTS_AT_ONCE = 16  # Of the parts of one span.


@dataclass(eq=False, slots=True)
class Download:
    """One span on its way, shared by all who want it."""

    path: str  # Of its entry in the cache.
    span: Span
    cache: Cache
    counters: Counter[str]
    passing: bool  # Whether the bytes are left out of the cache.
    keep: bool = False  # Whether a reader needs the bytes in a message.
    holders: int = 0
    weight: int = 0  # What it counts towards the limit. It is above zero while it runs.
    done: bool = False
    finished: asyncio.Event | None = None  # The first reader who has to wait makes it.
    claim: ExitStack = field(default_factory=ExitStack)
    parts: list[memoryview] | None = None  # The bytes, if the cache did not take them or `keep`.
    refused: bool = False  # Whether the cache had no room.
    error: ForebayError | None = None

    def wanted(self) -> bool:
        return self.holders > 0

    def needs_fetching(self) -> bool:
        """Claim the entry, which waits for another process that is fetching it."""
        if self.passing:
            return True
        name = self.span.entry
        pauses, _ = self.claim.enter_context(self.cache.claims.taking({0: name}, self.span.size))
        for pause in pauses:
            time.sleep(pause)
        return self.keep or not self.cache.has(name)

    def store(self, parts: list[memoryview]) -> None:
        self.refused = not self.passing and not self.cache.write(self.span.entry, parts)
        if self.keep or self.refused:
            self.parts = parts

    def fetch_in_parts(self, requests: Requests, on_part: Callable[[int], None]) -> None:
        """Write each part as it comes, if it can. `on_part` is told how many bytes are left."""

        def parts() -> Iterator[memoryview]:
            left = self.span.size
            for part in self._parts(requests):
                yield part
                left -= len(part)
                on_part(left)

        if self.keep:
            self.store(list(parts()))
        elif not self.cache.write_from(self.span.entry, self.span.size, parts):
            self.parts = list(parts())
            self.refused = True

    def _parts(self, requests: Requests) -> Iterator[memoryview]:
        """The span's parts in order, while the next ones are on their way."""
        left = iter(chunk_spans(self.span, PART_BYTES))
        started = deque[tuple[Request, queue.SimpleQueue[Outcome]]]()
        try:
            while True:
                for part in islice(left, PARTS_AT_ONCE - len(started)):
                    outcomes = queue.SimpleQueue[Outcome]()
                    request = Request(part, self.counters, self.wanted, outcomes.put)
                    started.append((request, outcomes))
                    requests.start(request)
                if not started:
                    return
                outcome = started.popleft()[1].get()
                if isinstance(outcome, Exception):
                    raise outcome
                yield outcome
        finally:
            for request, _ in started:
                requests.cancel(request)
