"""Read one listed file at any offset, through the cache."""

import threading
from collections.abc import Callable, Iterator
from functools import partial

from forebay.fetch.client import Session
from forebay.fetch.forward import ForwardReader
from forebay.fetch.threads import in_order
from forebay.storage.files import File, Span
from forebay.storage.ranges import chunk_spans

WHOLE = 4 << 20  # Smaller files are one entry: the one that readers and `forebay warm` make.
CHUNK = 1 << 20
MOST_AHEAD = 32  # Chunks.


class CachingReader(ForwardReader):
    """Fetches the chunks that are read, and more of them ahead the longer reading goes in order."""

    def __init__(
        self, session: Session, file: File, on_store: Callable[[], None] | None = None
    ) -> None:
        """`on_store` is called when a read first puts some of the file in the cache."""
        is_large = file.size > WHOLE
        super().__init__(session, file, CHUNK if is_large else max(file.size, 1))
        self._on_store = on_store
        # A dataset may have cached a large file in one entry.
        self._whole = session.cache.view(file.whole.entry) if is_large else None
        self._last = -2  # The chunk that was loaded last.
        self._needed = 0  # The last chunk of the read that is under way.
        self._lock = threading.Lock()

    def read(self, start: int, stop: int) -> memoryview:
        stop = min(stop, self.size)
        if start >= stop:
            return memoryview(b"")
        if self._whole is not None:
            return self._whole[start:stop].data
        with self._lock:
            self._needed = (stop - 1) // self._chunk_size
            return super().read(start, stop)

    def pieces(self) -> Iterator[bytes]:
        """All of the file, for a caller that stores it: what is fetched is not cached as well."""
        spans = chunk_spans(Span(self.file, 0, self.size), self._chunk_size)
        if self._whole is not None:
            return (self.read(span.start, span.stop).tobytes() for span in spans)
        reads = (partial(self._session.read, [span], keep=False) for span in spans)
        return (data for (data,) in in_order(reads, MOST_AHEAD - 1))

    def _load(self, number: int) -> memoryview:
        if number == self._last + 1:
            self._ahead = min(2 * self._ahead + 1, MOST_AHEAD)
        else:
            self._ahead = 0
            self.close()
        ahead = max(self._ahead, min(self._needed - number, MOST_AHEAD))
        self._fetch_ahead(number + 1, number + ahead)
        cache = self._session.cache
        span = self._span(number)
        on_store = None if cache.has(span.entry) else self._on_store
        (data,) = self._session.read([span])
        if on_store is not None and cache.has(span.entry):
            self._on_store = None
            on_store()
        self._release(number)
        self._last = number
        return memoryview(data)
