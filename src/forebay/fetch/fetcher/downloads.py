"""Bring spans into the cache in the order that they were asked for, each once a machine."""

import asyncio
import functools
from collections import Counter, deque
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from forebay._errors import ForebayError, SourceError
from forebay.cache.cache import Cache
from forebay.fetch.fetcher.remotes import Remotes
from forebay.fetch.fetcher.requests import PART_BYTES, Abandoned, Requests
from forebay.storage.files import Span
from forebay.storage.redaction import redact_message


@dataclass(eq=False)
class Download:
    """One span on its way, shared by all who want it."""

    path: str  # Of its entry in the cache.
    span: Span
    cache: Cache
    counters: Counter[str]
    holders: int = 0
    task: "asyncio.Task[None] | None" = None
    done: asyncio.Event = field(default_factory=asyncio.Event)
    parts: list[memoryview] | None = None  # The bytes, if the cache did not take them or `keep`.
    keep: bool = False  # Whether a reader needs the bytes in a message.
    passing: bool = False  # Whether the bytes are left out of the cache.
    error: ForebayError | None = None

    def wanted(self) -> bool:
        return self.holders > 0


class Downloads:
    """The queue of wanted spans, of which as many run as `Requests` allows."""

    def __init__(self, remotes: Remotes, descriptors: int) -> None:
        self._requests = Requests(remotes, descriptors)
        self._known: dict[str, Download] = {}
        self._waiting: deque[Download] = deque()
        self._load = 0

    def hold(
        self, spans: Sequence[Span], cache: Cache, counters: Counter[str], urgent: bool = False
    ) -> list[Download]:
        """Fetch these spans and keep them until `release`. Urgent ones go to the front."""
        held = []
        for span in spans:
            download = self._known.get(path := cache.path(span.entry))
            if download is None or download.error is not None:
                download = self._known[path] = Download(path, span, cache, counters)
                self._waiting.append(download)
            elif not urgent:
                counters["cache_hits"] += 1
            download.holders += 1
            held.append(download)
        if urgent:
            self._waiting.extendleft(each for each in reversed(held) if each.task is None)
        self._start_more()
        return held

    def release(self, downloads: Sequence[Download]) -> None:
        for download in downloads:
            download.holders -= 1
            if download.task is None or download.done.is_set():
                self._forget(download)

    async def read(
        self, spans: Sequence[Span], cache: Cache, counters: Counter[str], delivery: str
    ) -> list[list[memoryview] | None]:
        """Fetch spans now. `delivery` is by the "cache", by a "message" or by "both".

        Gives each span's bytes, or None where the reader is to take them from the cache.
        """
        inline = delivery != "cache"
        if inline:  # The reader found no sound entry, so what was fetched before is of no use.
            for span in spans:
                known = self._known.get(cache.path(span.entry))
                if known is not None and known.done.is_set() and known.parts is None:
                    del self._known[known.path]
        held = self.hold(spans, cache, counters, urgent=True)
        try:
            for download in held:
                download.keep |= inline
                download.passing = delivery == "message" and download.holders == 1
            for download in held:
                await download.done.wait()
                if download.error is not None:
                    raise download.error
            return [each.parts for each in held]
        finally:
            self.release(held)

    def _forget(self, download: Download) -> None:
        if not download.holders and self._known.get(download.path) is download:
            del self._known[download.path]

    def _start_more(self) -> None:
        while self._waiting and self._load < self._requests.limit:
            download = self._waiting.popleft()
            if download.holders and download.task is None:
                self._load += self._requests.weight(download.span.size)
                download.task = asyncio.create_task(self._run(download))
        self._requests.backlog = bool(self._waiting)

    async def _run(self, download: Download) -> None:
        try:
            while download.holders:  # A span may be wanted again just as it is abandoned.
                with suppress(Abandoned):
                    await self._fill(download)
                    break
        except ForebayError as error:
            download.error = error
        except Exception as error:
            cause = redact_message(repr(error))
            download.error = SourceError(f"cannot fetch {download.span.file.url}: {cause}")
        download.done.set()
        self._forget(download)
        self._load -= self._requests.weight(download.span.size)
        self._start_more()

    async def _fill(self, download: Download) -> None:
        cache = download.cache
        span = download.span
        name = span.entry
        if download.passing:
            download.counters["cache_misses"] += 1
            download.parts = await self._requests.get(span, download.counters, download.wanted)
            return
        with cache.claims.taking({0: name}, span.size) as (pauses, _):
            for pause in pauses:
                await asyncio.sleep(pause)
            if not download.keep and cache.has(name):
                download.counters["cache_hits"] += 1
                return
            download.counters["cache_misses"] += 1
            parts = await self._requests.get(span, download.counters, download.wanted)
            write = functools.partial(cache.write, name, parts)
            # A large write would hold up the other downloads.
            if not (kept := await asyncio.to_thread(write) if span.size > PART_BYTES else write()):
                download.counters["bytes_not_cached"] += span.size
            if not kept or download.keep:
                download.parts = parts
