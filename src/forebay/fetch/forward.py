"""Read a file in chunks that stay in the cache, and have later chunks fetched ahead."""

import math

from forebay.fetch.client import Session
from forebay.storage.files import File, Span
from forebay.storage.ranges import RangeReader, join_chunks


class ForwardReader(RangeReader):
    """For reading mostly from front to back. A subclass loads a chunk and says how far to look."""

    def __init__(self, session: Session, file: File, chunk_size: int) -> None:
        self.file = file
        self.size = file.size
        self._session = session
        self._chunk_size = chunk_size
        self._open: dict[int, memoryview] = {}  # The last two chunks that were loaded.
        self._tickets: dict[int, int] = {}  # By chunk, for those that are being fetched ahead.
        self._ahead = 0  # How many chunks that was, last time.

    def read(self, start: int, stop: int) -> memoryview:
        return join_chunks(self._chunk, self._chunk_size, start, stop)

    def close(self) -> None:
        self._release(math.inf)

    def _load(self, number: int) -> memoryview:
        raise NotImplementedError

    def _chunk(self, number: int) -> memoryview:
        if (data := self._open.get(number)) is None:
            if len(self._open) > 1:
                del self._open[next(iter(self._open))]
            data = self._open[number] = self._load(number)
        return data

    def _span(self, number: int) -> Span:
        start = number * self._chunk_size
        return Span(self.file, start, min(start + self._chunk_size, self.size))

    def _fetch_ahead(self, first: int, last: int) -> None:
        for number in range(first, min(last + 1, -(-self.size // self._chunk_size))):
            if number not in self._tickets:
                span = self._span(number)
                if not self._session.cache.has(span.entry):
                    self._tickets[number] = self._session.hint([span])

    def _release(self, last: float) -> None:
        """Tell the fetcher that the chunks up to this one are no longer wanted."""
        passed = [number for number in self._tickets if number <= last]
        self._session.release([self._tickets.pop(number) for number in passed])
