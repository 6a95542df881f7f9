"""How a format gets bytes: by plain blocking calls, from any number of threads."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar

import numpy as np

from forebay import _bus_errors
from forebay._errors import SourceError
from forebay._mapping import Buffer
from forebay.cache.entries import Parts
from forebay.fetch.client import Session
from forebay.fetch.threads import THREADS, in_order, waiting, working
from forebay.storage.files import File, Span
from forebay.storage.ranges import DirectReader, chunk_spans

T = TypeVar("T")
R = TypeVar("R")

CHUNKS_AHEAD = 2


class Access:
    """A session's bytes, for formats. It holds nothing else: all share the process's threads."""

    def __init__(self, session: Session) -> None:
        self.session = session

    def read(self, spans: Sequence[Span], keep: bool = True) -> list[bytes]:
        """Fetch these at once. Without `keep` they pass the cache by, as bytes to decode should."""
        with waiting(any(not span.file.place.local for span in spans)):
            return self.session.read(spans, keep)

    def view(self, span: Span, sparse: bool = False) -> Buffer:
        """Read-only and not copied: a local file in place, or the cache's copy of a remote span.

        With `sparse`, only the pages that are touched are read from a local disk.
        A local file may change under its view, so use what was read only after `check`.
        """
        _bus_errors.install_handler()
        with waiting(not span.file.place.local):
            return self.session.view(span, sparse)

    def reader(self, file: File) -> DirectReader:
        """The file by range, past the cache."""
        return DirectReader.of_span(file.whole, partial(self.read, keep=False))

    def check(self, file: File) -> None:
        """Raise if views of this file no longer show what was listed."""
        self.session.check(file)

    @contextmanager
    def unchanged(self, *files: File) -> Iterator[None]:
        """Check the files around this block. A change is also the cause of any error in it."""
        for file in files:
            self.check(file)
        _bus_errors.install_handler()
        try:
            yield
        except Exception as error:
            for file in files:
                self.check(file)
                if not isinstance(error, SourceError):
                    self.session.check_encoding(file)
            raise
        for file in files:
            self.check(file)

    def chunks(self, file: File, size: int, keep: bool = True) -> Iterator[Buffer]:
        """The file in chunks of `size`, fetched ahead once two are taken."""

        def get(span: Span) -> Buffer:
            return self.view(span) if keep else np.frombuffer(self.read([span], keep)[0], np.uint8)

        spans = chunk_spans(file.whole, size)
        if file.place.local:
            return map(get, spans)
        return in_order((partial(get, span) for span in spans), CHUNKS_AHEAD, gradually=True)

    def derived(
        self, file: File, name: str, make: Callable[[], bytes | memoryview | list[Any]]
    ) -> Buffer:
        """Bytes that are made from a file once a machine, and mapped from the cache.

        `make` may give them in a list of parts. Put a format version in `name`.
        """

        def fill() -> Parts:
            with self.unchanged(file):
                return made if isinstance(made := make(), list) else [made]

        known = self.session.cache.get_or_fill(f"{file.id}-{name}", fill, file.size, waiting)
        assert known is not None
        return known

    def has_derived(self, file: File, name: str) -> bool:
        return self.session.cache.has(f"{file.id}-{name}")

    def remember(self, file: File, name: str, find: Callable[[], bytes]) -> bytes:
        """Like `derived`, for a small fact about a file."""
        return self.derived(file, name, find).tobytes()

    def remember_remote(self, file: File, name: str, find: Callable[[], bytes]) -> bytes:
        """Like `remember`, for a fact that a local file tells sooner than the cache would."""
        return find() if file.place.local else self.remember(file, name, find)

    def each(self, function: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
        """`map`, with many waits for the network at once. `function` may call `each` too."""

        def call(item: T) -> R:
            with working():
                return function(item)

        return in_order((partial(call, item) for item in items), 2 * THREADS)
