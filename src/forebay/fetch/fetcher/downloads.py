"""Bring spans into the cache in the order that they were asked for, each once a machine.

The event loop only queues them. Threads take them in turn, and see each one through.
"""

import asyncio
import threading
from collections import Counter, deque
from collections.abc import Sequence
from contextlib import suppress
from functools import partial

from forebay._errors import ForebayError, SourceError
from forebay.cache.cache import Cache
from forebay.fetch.fetcher.remotes import Remotes
from forebay.fetch.fetcher.requests import Abandoned, Outcome, Request, Requests
from forebay.fetch.fetcher.transfer import PART_BYTES, PARTS_AT_ONCE, Download
from forebay.storage.files import Span
from forebay.storage.redaction import redact_message

WEIGHT_BYTES = 1 << 20  # Towards the limit, a download counts once for each of these in flight.
IDLE_S = 10.0  # A thread ends after it has been idle for this long. One always stays.


class Downloads:
    """The queue of wanted spans, of which as many run as `Requests` allows."""

    def __init__(self, remotes: Remotes, descriptors: int) -> None:
        self._lock = threading.RLock()
        self._room = threading.Condition(self._lock)
        self._loop = asyncio.get_running_loop()
        self._requests = Requests(remotes, descriptors, self._lock)
        self._known: dict[str, Download] = {}
        self._waiting: deque[Download] = deque()
        self._load = 0
        self._idle = 0  # The threads that wait for a download.
        self._waking = False  # Whether a thread is on its way to the queue.
        with self._lock:
            self._start_thread(None)

    def want(self, spans: Sequence[Span], cache: Cache, counters: Counter[str]) -> list[Download]:
        """Fetch those of these spans that the cache lacks, and keep them until `release`."""
        distinct = {span.entry: span for span in spans}
        missing = [span for entry, span in distinct.items() if not cache.has(entry)]
        with self._lock:
            held = [self._hold(span, cache, counters, "cache") for span in missing]
            new = [download for download in held if download.holders == 1]
            counters["cache_hits"] += len(spans) - len(new)
            self._waiting.extend(new)
            self._wake()
        return held

    def release(self, downloads: Sequence[Download]) -> None:
        with self._lock:
            for download in downloads:
                download.holders -= 1
                self._forget(download)

    async def read(
        self, spans: Sequence[Span], cache: Cache, counters: Counter[str], delivery: str
    ) -> list[list[memoryview] | None]:
        """Fetch spans now. `delivery` is by the "cache", by a "message" or by "both".

        Gives each span's bytes, or None where the reader is to take them from the cache.
        """
        with self._lock:
            held = [self._hold(span, cache, counters, delivery) for span in spans]
            self._waiting.extendleft(reversed(held))
            self._wake()
        try:
            found = []
            for download in held:
                await self._until_done(download)
                parts = download.parts
                if parts is None and delivery != "cache":  # It was too far along to keep them.
                    (parts,) = await self.read([download.span], cache, counters, delivery)
                found.append(parts)
            return found
        finally:
            self.release(held)

    async def _until_done(self, download: Download) -> None:
        with self._lock:
            if not download.done and download.finished is None:
                download.finished = asyncio.Event()
        if download.finished is not None:
            await download.finished.wait()
        if download.error is not None:
            raise download.error

    def _hold(self, span: Span, cache: Cache, counters: Counter[str], delivery: str) -> Download:
        path = cache.path(span.entry)
        download = self._known.get(path)
        keep = delivery != "cache"
        # A reader who asks for a message found no sound entry, so one that was written is no use.
        if download is None or download.error or (keep and download.done and not download.parts):
            download = Download(path, span, cache, counters, passing=delivery == "message")
            self._known[path] = download
        download.keep |= keep
        download.holders += 1
        return download

    def _forget(self, download: Download) -> None:
        unused = not download.holders and not download.weight
        if unused and self._known.get(download.path) is download:
            del self._known[download.path]

    def _wake(self) -> None:
        """Send one thread to the queue, if a download can start. That thread sends the next."""
        has_room = self._load < self._requests.limit
        self._requests.backlog = bool(self._waiting) and not has_room
        if self._waiting and has_room and not self._waking:
            if self._idle:
                self._waking = True
                self._room.notify()
            else:
                with suppress(RuntimeError):  # The system allows no more threads.
                    self._start_thread(IDLE_S)

    def _start_thread(self, idle_s: float | None) -> None:
        threading.Thread(target=self._work, args=[idle_s], daemon=True).start()
        self._waking = True

    def _work(self, idle_s: float | None) -> None:
        is_new = True
        while (download := self._next(idle_s, is_new)) is not None:
            is_new = False
            self._run(download)
            del download  # Or an idle thread would keep its bytes.

    def _next(self, idle_s: float | None, is_new: bool) -> Download | None:
        with self._lock:
            if is_new:
                self._waking = False
            while (download := self._take()) is None:
                self._idle += 1
                was_woken = self._room.wait(idle_s)
                self._idle -= 1
                self._waking = False
                if not was_woken:  # A notice may have come just as the wait ended.
                    self._wake()
                    return None
            self._wake()
            return download

    def _take(self) -> Download | None:
        while self._waiting and self._load < self._requests.limit:
            download = self._waiting.popleft()
            if download.holders and not download.weight and not download.done:
                self._weigh(download, download.span.size)
                return download
        self._requests.backlog = bool(self._waiting)
        return None

    def _weigh(self, download: Download, left: int | None) -> None:
        """Count a download by the bytes that it has yet to store. With None, it has ended."""
        weight = 0 if left is None else 1 + min(left, PART_BYTES * PARTS_AT_ONCE) // WEIGHT_BYTES
        self._load += weight - download.weight
        download.weight = weight

    def _run(self, download: Download) -> None:
        outcome: Outcome | None = None
        try:
            is_missing = download.needs_fetching()
            with self._lock:
                download.counters["cache_misses" if is_missing else "cache_hits"] += 1
            if is_missing and download.span.size > PART_BYTES:
                download.fetch_in_parts(self._requests, partial(self._on_part, download))
            elif is_missing:
                on_outcome = partial(self._finish_on_loop, download)
                request = Request(download.span, download.counters, download.wanted, on_outcome)
                if (outcome := self._requests.make(request)) is None:
                    return
        except Exception as error:
            outcome = error
        self._finish(download, outcome)

    def _on_part(self, download: Download, left: int) -> None:
        with self._lock:
            self._weigh(download, left)
            self._wake()

    def _finish_on_loop(self, download: Download, outcome: Outcome) -> None:
        self._finish(download, outcome)
        with self._lock:
            self._wake()

    def _finish(self, download: Download, outcome: Outcome | None) -> None:
        try:
            with download.claim:
                if isinstance(outcome, Exception):
                    raise outcome
                if outcome is not None:
                    download.store([outcome])
        except Abandoned:
            pass
        except ForebayError as error:
            download.error = error
        except Exception as error:
            cause = redact_message(repr(error))
            download.error = SourceError(f"cannot fetch {download.span.file.url}: {cause}")
        with self._lock:
            self._weigh(download, None)
            self._forget(download)
            if isinstance(outcome, Abandoned):  # It may have been wanted again since.
                self._waiting.appendleft(download)
                return
            download.done = True
            download.counters["bytes_not_cached"] += download.refused * download.span.size
            if download.finished is not None:
                self._loop.call_soon_threadsafe(download.finished.set)
