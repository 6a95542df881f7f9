"""Go through all of a reader's stored samples, fetching ahead and going on past a bad block."""

import itertools
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import NamedTuple, TypeAlias

import numpy as np

from forebay._errors import ForebayError
from forebay._machine import usable_cpus
from forebay.blocks.files import FileSource
from forebay.blocks.routes import file_route
from forebay.blocks.source import Reader
from forebay.blocks.table.reader import TableReader
from forebay.blocks.table.source import TableSource
from forebay.dataset.dataset import Dataset
from forebay.dataset.history import histories
from forebay.fetch.client import Session
from forebay.order.addresses import ROW_BITS
from forebay.order.hashing import Indices
from forebay.samples.samples import Context, Samples
from forebay.steps.step import spans_needed
from forebay.storage.files import Span, total_size

CHUNK_BYTES = 4 << 20
CHUNK_FILES = 64
CHUNK_ROWS = 65536
AHEAD_BYTES = 256 << 20
MOST_AHEAD = 64
FILES_AT_ONCE = 16  # A tar or a compressed file is read from its start, by few connections.


class Problem(NamedTuple):
    """A file or a sample that cannot be read, and why."""

    name: str  # Of the file, or of the sample within it.
    error: ForebayError

    @property
    def reason(self) -> str:
        return str(self.error).partition("\n")[0]


# What to do with some stored samples, and the spans that are being fetched for them.
Work: TypeAlias = Callable[[Samples, list[Span]], list[Problem]]


def source_of(dataset: Dataset) -> FileSource | TableSource:
    source = histories(dataset._pipeline)[0].source
    assert isinstance(source, FileSource | TableSource)
    return source


def walk(dataset: Dataset, session: Session, work: Work) -> Iterator[tuple[int, list[Problem]]]:
    """Call `work` on each chunk of samples, in threads. Yield the chunk's length and problems."""
    source, steps = dataset._plan()
    reader = file_route(source, session).reader
    context = Context(session)
    if isinstance(reader, TableReader) and reader.in_turn:
        gathered = _by_block(reader)
    else:
        size = source_of(dataset).files.listing.total_size
        gathered = _chunks(reader, source.addresses, source.count(), max(size, 1), CHUNK_FILES)
    pool = ThreadPoolExecutor(usable_cpus())
    running = deque[tuple[Future[list[Problem]], int, int, int]]()
    most = min(AHEAD_BYTES, session.budget.fetched)

    def oldest() -> tuple[int, list[Problem]]:
        future, ticket, length, _ = running.popleft()
        problems = future.result()
        session.release([ticket])
        return length, problems

    try:
        with reader:
            for samples in gathered:
                if isinstance(samples, Problem):
                    yield 0, [samples]
                    continue
                spans = spans_needed(steps, samples, context)
                size = samples.nbytes() + total_size(spans)
                ticket = session.hint(spans)
                running.append((pool.submit(work, samples, spans), ticket, len(samples), size))
                while len(running) > MOST_AHEAD or sum(each[-1] for each in running) > most:
                    yield oldest()
            while running:
                yield oldest()
    finally:
        pool.shutdown(cancel_futures=True)


def _chunks(
    reader: Reader, addresses: Callable[[Indices], Indices], count: int, size: int, most: int
) -> Iterator[Samples]:
    """`count` samples that take `size` bytes in all, at most `most` at a time."""
    length = max(1, min(most, CHUNK_BYTES * count // size))
    for start in range(0, count, length):
        rows = np.arange(start, min(start + length, count))
        yield reader.take(addresses(rows), np.zeros(len(rows), np.uint64))


def _by_block(reader: TableReader) -> Iterator[Samples | Problem]:
    layout = reader.table.layout
    blocks = reader.table.blocks
    within = np.arange(len(layout.files)) - layout.firsts[layout.files]
    coming = iter(np.lexsort((within, layout.files // FILES_AT_ONCE)).tolist())
    ahead = max(2, min(MOST_AHEAD, AHEAD_BYTES // max(1, int(layout.sizes.max()))))
    opening = deque(map(blocks.open, itertools.islice(coming, ahead)))
    while opening:
        block = opening.popleft()
        opening.extend(map(blocks.open, itertools.islice(coming, 1)))
        try:
            addresses = partial(np.add, block.number << ROW_BITS)
            size = layout.sizes[block.number] + 1
            yield from _chunks(reader, addresses, len(block.result()), size, CHUNK_ROWS)
        except ForebayError as error:
            yield Problem(block.file.url, error)
