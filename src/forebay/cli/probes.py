"""The measurements behind `forebay doctor`."""

import itertools
import os
import statistics
import tempfile
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import forebay as fb
from forebay._settings import current_settings
from forebay.blocks.routes import file_route
from forebay.blocks.table.reader import TableReader
from forebay.blocks.table.source import TableSource
from forebay.cache.contents import Contents
from forebay.dataset.dataset import Dataset
from forebay.fetch.client import Session
from forebay.formats.columns.packed import PackedRows
from forebay.storage.files import COMPRESSED_TAR, File, Span, total_size
from forebay.storage.listing.listing import Listing

PINGS = 7
MOST_FILES = 20_000
MOST_READ_BYTES = 10**9
PIECE_BYTES = 2 << 20
GROUP_PIECES = 32
GROUP_BYTES = 16 << 20
THREADS = 16
QUICK_S = 0.5  # After a group of reads that took less, a thread asks for twice as much.
DISK_BYTES = 64 << 20
SAMPLE_BLOCKS = 4
SAMPLE_BYTES = 64 << 20


class Reading(NamedTuple):
    """How fast a source's bytes can be had."""

    bytes_per_second: float
    requests_per_second: float


class Parsing(NamedTuple):
    """Of a table's first blocks."""

    rows: int
    cpu_seconds: float
    share: float  # Of the whole table.
    cached_bytes: int  # What all its blocks would take in the cache,
    decoded: bool  # and whether that is in place of the files' own bytes.


class Feeding(NamedTuple):
    """Samples a second."""

    first: float
    later: float
    fetching: bool  # Whether the first epoch waited mostly for that.


def latency(listing: Listing, seconds: float) -> float:
    """The median time to fetch one byte, over a connection that is open."""
    files = [_outer(file) for file in _some_files(listing, PINGS + 1)]
    times = list[float]()
    deadline = time.monotonic() + seconds
    with _uncached() as session:
        for at in range(PINGS + 1):
            file = files[at % len(files)]
            started = time.perf_counter()
            session.read([Span(file, 0, min(1, file.size))], keep=False)
            times.append(time.perf_counter() - started)
            if at and time.monotonic() > deadline:
                break
    return statistics.median(times[1:])


def reading(listing: Listing, seconds: float) -> Reading:
    """Read files from all over the listing at once, each byte at most once."""
    pieces = _pieces(listing)
    lock = threading.Lock()
    started = time.perf_counter()

    def read() -> list[int]:
        sizes = list[int]()
        room = PIECE_BYTES // 2
        while (began := time.perf_counter()) < started + seconds or not sizes:
            group = list[Span]()
            with lock:
                for piece in pieces:
                    group.append(piece)
                    if len(group) == GROUP_PIECES or total_size(group) >= room:
                        break
            if not group:
                break
            sizes += map(len, session.read(group, keep=False))
            room = min(GROUP_BYTES, 2 * room) if time.perf_counter() - began < QUICK_S else room
        return sizes

    with _uncached() as session, ThreadPoolExecutor(THREADS) as pool:
        threads = [pool.submit(read) for _ in range(THREADS if listing.remote else 2)]
        sizes = [size for thread in threads for size in thread.result()]
    elapsed = time.perf_counter() - started
    return Reading(sum(sizes) / elapsed, len(sizes) / elapsed)


def disk(folder: str, seconds: float) -> float | None:
    """Bytes a second written through to this folder's disk, or None if it takes none."""
    there = next(path for path in Path(folder, "file").parents if os.path.exists(path))
    data = os.urandom(DISK_BYTES // 8)
    written = 0
    try:
        with tempfile.TemporaryFile(dir=there, buffering=0) as file:
            started = time.perf_counter()
            while written < DISK_BYTES and time.perf_counter() < started + seconds:
                written += file.write(data)
                os.fsync(file.fileno())
            return written / (time.perf_counter() - started)
    except OSError:
        return None


def parsing(source: TableSource) -> Parsing | None:
    """Open a table's first blocks. None if it is read by rows."""
    with Session() as session, file_route(source, session).reader as reader:
        if not (isinstance(reader, TableReader) and reader.in_turn):
            return None
        layout = reader.table.layout
        few = 1 + int(np.cumsum(layout.sizes[: SAMPLE_BLOCKS - 1]).searchsorted(SAMPLE_BYTES))
        first = range(min(few, len(layout.sizes)))
        before = Contents(session.settings).used
        started = time.process_time()
        opened = list(map(reader.table.blocks.open, first))
        blocks = [block.result() for block in opened]
        seconds = time.process_time() - started
        decoded = sum(block.nbytes for block in blocks if isinstance(block, PackedRows))
        size = decoded or Contents(session.settings).used - before
        weights = layout.stated_rows if (layout.stated_rows >= 0).all() else layout.sizes
        share = float(weights[:few].sum() / max(1, weights.sum())) or 1.0
        return Parsing(sum(map(len, blocks)), seconds, share, round(size / share), decoded > 0)


def feeding(dataset: Dataset, batch_size: int, seconds: float, **options: Any) -> Feeding:
    """Run a loader for one epoch, and then for `seconds` more."""
    with fb.Loader(
        dataset, batch_size, shuffle=True, output="numpy", on_error="skip", world_size=1, **options
    ) as loader:
        for _ in loader:
            pass
        cold = loader.stats()
        started = time.perf_counter()
        for _ in itertools.chain.from_iterable(itertools.repeat(loader)):
            if (elapsed := time.perf_counter() - started) > seconds:
                break
        fetching = cold["fetching_seconds"]
        decoding = cold["decoding_seconds"]
        return Feeding(
            first=cold["samples"] / (fetching + decoding + cold["function_seconds"]),
            later=(loader.stats()["samples"] - cold["samples"]) / elapsed,
            fetching=fetching > decoding,
        )


def _uncached() -> Session:
    return Session(replace(current_settings(), cache_dir=os.devnull))


def _some_files(listing: Listing, most: int) -> list[File]:
    rng = np.random.default_rng()  # Other ones each time, which no cache on the way has seen.
    return listing.files(rng.choice(len(listing), min(most, len(listing)), replace=False))


def _outer(file: File) -> File:
    return file if file.member is None else _outer(file.member.archive)


def _pieces(listing: Listing) -> Iterator[Span]:
    """As a loader would ask: a member by its range of the archive, unless that is compressed."""
    total = 0
    seen = set[str]()
    for file in _some_files(listing, MOST_FILES):
        outer = _outer(file)
        member = file.member
        start = 0
        stop = outer.size
        if member is not None and member.kind != COMPRESSED_TAR:
            start = member.start
            stop = min(stop, member.start + (member.packed or file.size))
        elif outer.id in seen:
            continue
        seen.add(outer.id)
        for at in range(start, stop, PIECE_BYTES):
            yield (span := Span(outer, at, min(at + PIECE_BYTES, stop)))
            if (total := total + span.size) > MOST_READ_BYTES:
                return
