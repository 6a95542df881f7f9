"""Read bytes from anywhere: local files in place, remote ones from the cache or the fetcher.

The fetcher is one helper process for each user process, shared with its workers and forks. Asking
it to fetch ahead is only a hint: `read` gives the right bytes whatever was or was not fetched.
"""

import itertools
import os
import threading
import time
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np

from forebay._budget import Budget
from forebay._clock import spent
from forebay._errors import FormatError
from forebay._kept import Kept
from forebay._mapping import Buffer
from forebay._memo import Memo
from forebay._process import Channel
from forebay._settings import Settings, current_settings
from forebay.cache.cache import Cache, open_cache
from forebay.cache.space import Lease
from forebay.fetch import members
from forebay.fetch.link import KEEPS_DYING, fetcher
from forebay.storage.compression import (
    ENCODED_STARTS,
    ENCODINGS,
    Codec,
    inflate,
    is_named_as_packed,
)
from forebay.storage.files import File, Page, Place, Span
from forebay.storage.listing.listing import Listing
from forebay.storage.listing.sources import RESTARTS, Interrupted
from forebay.storage.local import check_unchanged, map_local, read_local
from forebay.storage.ranges import as_bytes

T = TypeVar("T")

# Files that are read in parts, which cannot be unpacked one by one.
_READ_IN_PARTS = (
    *(".parquet", ".parq", ".pq", ".arrow", ".feather", ".ipc", ".npy", ".npz"),
    *(".zip", ".beton", ".ffcv", ".mds", ".bin"),
)

# The name of sessions whose requests nobody counts. They keep no connection to the fetcher open.
UNCOUNTED = b""

_tickets = itertools.count(1)


def find_remote(place: Place, keys: Sequence[str]) -> Iterator[tuple[int, bool, Page]]:
    """Yield (the key's number, whether it names a file, page), with empty pages while waiting."""
    asked = time.time()
    fetcher.call("ping")  # Replaces a fetcher that has died.
    try:
        with fetcher.borrow() as channel:
            channel.send(("find", current_settings(), place, list(keys), asked))
            while (reply := channel.receive()[0]) is not None:
                if isinstance(reply, Exception):
                    raise reply
                yield reply
    except EOFError:
        raise Interrupted(KEEPS_DYING) from None


class Session:
    """One user of the cache and the fetcher, such as a loader.

    Requests from its pickled copies in workers are added to its counters.
    """

    def __init__(self, settings: Settings | None = None, name: bytes | None = None) -> None:
        self.settings = settings or current_settings()
        self.budget = Budget.of(self.settings.memory_limit)
        self.memo = Memo()  # What all the readers of this session share.
        self._name = os.urandom(8) if name is None else name
        self._original = name is None
        self._leases: dict[Listing, Lease | None] = {}
        self._hints: Channel | None = None
        self.read_seconds = 0.0  # The time spent reading, summed over this process's threads.
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return Session, (self.settings, self._name)

    @property
    def cache(self) -> Cache:
        return open_cache(self.settings)

    @property
    def kept(self) -> Kept:
        """The blocks and pages that this session's readers have used last."""
        return self.memo.get("kept", lambda: Kept(self.budget.kept))

    def use(self, listing: Listing, label: str) -> None:
        """Keep these files' entries in the cache until the session ends."""
        if listing not in self._leases:
            self._leases[listing] = self.cache.lease(label, listing.cache_ids)
            if listing.remote and self._leases[listing] is None:
                fetcher.call("silence", self.settings)

    def read(self, spans: Sequence[Span], keep: bool = True) -> list[bytes]:
        """The bytes of these spans. Without `keep`, what is fetched is not put in the cache."""
        if all(span.file.member is None for span in spans):
            return self._get(spans, read_local, self.cache.read, keep)
        needs = [members.needs(self, span) for span in spans]
        found = self.read([each for some in needs for each in some], keep)[::-1]
        return [
            as_bytes(memoryview(members.assemble(self, span, [found.pop() for _ in some])))
            for span, some in zip(spans, needs, strict=True)
        ]

    def read_samples(self, spans: Sequence[Span]) -> list[bytes]:
        """Like `read`, but an object in a bucket comes without its Content-Encoding.

        A folder's listing does not tell encodings, so such a sample outgrows its span.
        """
        found = self.read(spans)
        for at, data in enumerate(found):
            if data.startswith(ENCODED_STARTS) and (codec := self._encoding(spans[at])):
                found[at] = inflate(data, codec, spans[at].file.url)
        return found

    def check_encoding(self, file: File) -> None:
        """After a table or an archive could not be read: raise if its encoding is the cause."""
        if file.key.lower().endswith(_READ_IN_PARTS):
            codec = self._encoding(file.whole)
            if codec is not None:
                raise FormatError(
                    f"{file.url} is stored with Content-Encoding: {codec}, which a folder's "
                    "listing does not tell. Name the files in a list or with braces, or store "
                    "them without the encoding."
                )

    def _encoding(self, span: Span) -> Codec | None:
        """The store is asked once a machine, and only about a whole file that looks compressed."""
        file = span.file
        if file.place.local or file.member or span.size < file.size or is_named_as_packed(file.key):
            return None
        stored = self.cache.get_or_fill(
            f"{file.id}-encoding1", lambda: [(fetcher.call("encoding", file) or "").encode()], 0
        )
        return None if stored is None else ENCODINGS.get(stored.tobytes().decode())

    def view(self, span: Span, sparse: bool = False) -> Buffer:
        """The span's bytes, read-only, and mapped where they can be."""
        if span.file.member is not None:
            parts = [self.view(each, sparse).data for each in members.needs(self, span)]
            return np.frombuffer(members.assemble(self, span, parts, view=True), np.uint8)

        def local(span: Span) -> Buffer:
            return map_local(span.file, sparse)[span.start : span.stop]

        data = self._get([span], local, self.cache.view, True)[0]
        return np.frombuffer(data, np.uint8) if isinstance(data, bytes) else data

    def check(self, file: File) -> None:
        """Raise if views of this file no longer show what was listed."""
        if file.member is not None:
            self.check(file.member.archive)
        elif file.place.local:
            check_unchanged(file)

    def hint(self, spans: Sequence[Span]) -> int:
        """Start to fetch these spans, and return their ticket.

        What the cache does not admit waits in memory until `release` is given the ticket.
        """
        remote = [s for s in spans if s.size and not s.file.place.local and s.within is None]
        if any(span.file.member is not None for span in remote):
            return self.hint([each for span in remote for each in members.needs(self, span)])
        ticket = next(_tickets)
        if remote:
            self._hint("want", self.settings, self._name, ticket, remote)
        return ticket

    def release(self, tickets: Sequence[int]) -> None:
        """Tell the fetcher that these tickets' spans have been read, or are no longer wanted."""
        if tickets and self._hints is not None:
            self._hint("release", tickets)

    def counters(self) -> Counter[str]:
        return Counter(fetcher.call("counters", self._name) if self._hints else {})

    def __enter__(self) -> "Session":
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def close(self) -> None:
        for lease in filter(None, self._leases.values()):
            lease.close()
        self._leases.clear()
        self.memo = Memo()
        with self._lock:
            if self._hints is not None:
                self._hints.close()
                self._hints = None

    def _get(
        self,
        spans: Sequence[Span],
        local: Callable[[Span], T],
        cached: Callable[[str], T | None],
        keep: bool,
    ) -> list[T | bytes]:
        started = time.perf_counter()

        def at_hand(span: Span) -> T | bytes | None:
            if span.file.place.local:
                return local(span)
            if (whole := span.within) is not None:
                return self.cache.read_part(whole.entry, span.start - whole.start, span.size)
            return cached(span.entry) if span.size else b""

        found = list(map(at_hand, spans))
        for delivery in ("cache", "both") if keep else ("message",):
            if missing := [at for at, data in enumerate(found) if data is None]:
                # The fetcher counts for a session while its connection for hints lasts.
                if self._hints is None and self._original:
                    self._hint("want", self.settings, self._name, 0, [])
                wanted = [spans[at] for at in missing]
                replies = fetcher.call("read", self.settings, self._name, wanted, delivery)
                for at, data in zip(missing, replies, strict=True):
                    found[at] = cached(spans[at].entry) if data is None else data
        spent.fetching += (seconds := time.perf_counter() - started)
        self.read_seconds += seconds
        return found  # type: ignore[return-value]

    def _hint(self, *message: object) -> None:
        # On a connection of the session's own: when that closes, the fetcher drops its hints.
        with self._lock:
            for _ in range(RESTARTS):
                if self._hints is None:
                    self._hints = fetcher.connect()
                    weakref.finalize(self, self._hints.close).atexit = False  # Loaders end first.
                try:
                    return self._hints.send(message)
                except EOFError:
                    self._hints.close()
                    self._hints = None
