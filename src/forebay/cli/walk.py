"""Go through all of a reader's stored samples, fetching ahead and going on past a bad block."""

import itertools
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from typing import NamedTuple, TypeVar

import numpy as np

from forebay._errors import ForebayError
from forebay._settings import usable_cpus
from forebay.blocks.files import FileSource
from forebay.blocks.routes import file_route
from forebay.blocks.source import Reader, Source
from forebay.blocks.table.reader import TableReader
from forebay.blocks.table.source import TableSource
from forebay.dataset.dataset import Dataset
from forebay.fetch.client import Session
from forebay.order.addresses import ROW_BITS
from forebay.samples.samples import Context, Samples
from forebay.steps.step import spans_needed
from forebay.storage.files import Span

T = TypeVar("T")

CHUNK_BYTES = 4 << 20
CHUNK_FILES = 64
CHUNK_ROWS = 65536
AHEAD_BYTES = 256 << 20
MOST_AHEAD = 64
FILES_AT_ONCE = 16  # A tar or a compressed file is read from its start, by few connections.


class Chunk(NamedTuple):
    """Some stored samples."""

    samples: Samples
    spans: list[Span]  # What is being fetched for them.


class Unreadable(NamedTuple):
    """A block that cannot be opened."""

    file: str
    error: ForebayError


def source_of(dataset: Dataset) -> FileSource | TableSource:
    assert isinstance(dataset._source, FileSource | TableSource)
    return dataset._source


def walk(
    dataset: Dataset, session: Session, work: Callable[[Chunk], T]
) -> Iterator[tuple[int, T] | Unreadable]:
    """Call `work` on each chunk, in threads. Yield the chunk's length with the result."""
    source, steps = dataset._plan()
    reader = file_route(source, session).reader
    context = Context(session)
    if isinstance(reader, TableReader) and reader.in_turn:
        gathered = _by_block(reader)
    else:
        gathered = _by_index(reader, source, _total_bytes(dataset))
    pool = ThreadPoolExecutor(usable_cpus())
    running = deque[tuple[Future[T], int, int, int]]()
    most = min(AHEAD_BYTES, session.budget.fetched)

    def oldest() -> tuple[int, T]:
        future, ticket, length, _ = running.popleft()
        result = future.result()
        session.release([ticket])
        return length, result

    try:
        with closing(reader):
            for samples in gathered:
                if isinstance(samples, Unreadable):
                    yield samples
                    continue
                chunk = Chunk(samples, spans_needed(steps, samples, context))
                size = samples.nbytes() + sum(span.size for span in chunk.spans)
                ticket = session.hint(chunk.spans)
                running.append((pool.submit(work, chunk), ticket, len(samples), size))
                while running and (
                    len(running) > MOST_AHEAD or sum(each[-1] for each in running) > most
                ):
                    yield oldest()
            while running:
                yield oldest()
    finally:
        pool.shutdown(cancel_futures=True)


def _total_bytes(dataset: Dataset) -> int:
    return int(source_of(dataset).files.listing.sizes.sum())


def _by_index(reader: Reader, source: Source, size: int) -> Iterator[Samples]:
    count = source.count()
    length = max(1, min(CHUNK_FILES, CHUNK_BYTES * count // max(size, 1)))
    for start in range(0, count, length):
        addresses = source.addresses(np.arange(start, min(start + length, count)))
        yield reader.take(addresses, np.zeros(len(addresses), np.uint64))


def _by_block(reader: TableReader) -> Iterator[Samples | Unreadable]:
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
            rows = len(block.result())
            length = max(1, min(CHUNK_ROWS, CHUNK_BYTES * rows // (layout.sizes[block.number] + 1)))
            for start in range(0, rows, length):
                addresses = block.number << ROW_BITS | np.arange(start, min(start + length, rows))
                yield reader.take(addresses, np.zeros(len(addresses), np.uint64))
        except ForebayError as error:
            yield Unreadable(block.file.url, error)
