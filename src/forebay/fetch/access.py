"""How a format gets bytes: by plain blocking calls, from any number of threads."""

import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import TypeVar

import numpy as np

from forebay import _bus_errors
from forebay._errors import SourceError
from forebay._mapping import Buffer
from forebay._settings import usable_cpus
from forebay.fetch.client import Session
from forebay.storage.files import File, Span

T = TypeVar("T")
R = TypeVar("R")

THREADS = 64  # Most of them wait for the network.
CHUNKS_AHEAD = 2


class Access:
    def __init__(self, session: Session) -> None:
        self.session = session
        self._cpus = threading.Semaphore(usable_cpus())
        self._local = threading.local()

    def read(self, spans: Sequence[Span], keep: bool = True) -> list[bytes]:
        """Fetch these at once. Without `keep` they pass the cache by, as bytes to decode should."""
        with self.waiting(any(not span.file.place.local for span in spans)):
            return self.session.read(spans, keep)

    def view(self, span: Span, sparse: bool = False) -> Buffer:
        """Read-only and not copied: a local file in place, or the cache's copy of a remote span.

        With `sparse`, only the pages that are touched are read from a local disk.
        A local file may change under its view, so use what was read only after `check`.
        """
        with self.waiting(not span.file.place.local), self.watching(span.file, sparse):
            return self.session.view(span, sparse)

    @contextmanager
    def watching(self, file: File, sparse: bool = False) -> Iterator[None]:
        """Views of the file that are made in this block survive its being cut short."""
        stored = _outermost(file)
        if stored.place.local:
            whole = self.session.view(Span(stored, 0, stored.size), sparse)  # They share this map.
            _bus_errors.watch(whole, stored.id)
        yield

    def check(self, file: File) -> None:
        """Raise if views of this file no longer show what was listed."""
        self.session.check(file)
        if _bus_errors.lost and _outermost(file).id in _bus_errors.lost:
            raise SourceError(
                f"{file.url} was cut short while it was being read, or its disk failed. "
                "Check the file, and start again."
            )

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

    def chunks(self, file: File, size: int, first: int = 0, keep: bool = True) -> Iterator[Buffer]:
        """The file in chunks of `size` from chunk `first` on, fetched ahead once two are taken."""

        def get(start: int) -> Buffer:
            span = Span(file, start, min(start + size, file.size))
            if keep:
                return self.view(span)
            return np.frombuffer(self.session.read([span], keep)[0], np.uint8)

        starts = range(first * size, file.size, size)
        if file.place.local:
            yield from map(get, starts)
            return
        pool = ThreadPoolExecutor(CHUNKS_AHEAD + 1)
        ahead = deque[Future[Buffer]]()
        try:
            for at in range(len(starts)):
                wanted = starts[at + len(ahead) : at + 1 + min(at, CHUNKS_AHEAD)]
                ahead.extend(pool.submit(get, start) for start in wanted)
                with self.waiting():
                    chunk = ahead.popleft().result()
                yield chunk
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    def remember(self, file: File, name: str, find: Callable[[], bytes]) -> bytes:
        """A small fact about a file, found once a machine. Put a format version in `name`."""
        cache = self.session.cache
        entry = f"{file.id}-{name}"
        if (known := cache.read(entry)) is None:
            with cache.filling(entry, file.size, self.waiting):
                if (known := cache.read(entry)) is None:
                    with self.unchanged(file):
                        known = find()
                    cache.write(entry, [known])
        return known

    def each(self, function: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
        """`map`, with many waits for the network at once."""

        def call(item: T) -> R:
            with self.working():
                return function(item)

        pool = ThreadPoolExecutor(THREADS)
        running = deque[Future[R]]()

        def oldest() -> R:
            with self.waiting():
                return running.popleft().result()

        try:
            for item in items:
                running.append(pool.submit(call, item))
                if len(running) > 2 * THREADS:
                    yield oldest()
            while running:
                yield oldest()
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    @contextmanager
    def working(self) -> Iterator[None]:
        """Take a turn on a CPU. More busy threads than CPUs would only starve the training loop."""
        with self._cpus:
            self._local.working = True
            try:
                yield
            finally:
                self._local.working = False

    @contextmanager
    def waiting(self, long: bool = True) -> Iterator[None]:
        """Lend this thread's turn, if it has one, to another."""
        if not (long and getattr(self._local, "working", False)):
            yield
            return
        self._local.working = False
        self._cpus.release()
        try:
            yield
        finally:
            self._cpus.acquire()
            self._local.working = True


def _outermost(file: File) -> File:
    """The archive that holds this file, or else the file itself."""
    return file if file.member is None else _outermost(file.member.archive)
