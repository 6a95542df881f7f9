"""A dataset as a Ray dataset: each task reads one run of an unshuffled epoch."""

import os
import pickle
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import Any

import numpy as np

from forebay.blocks.scan import chunks, random_keys
from forebay.blocks.source import Reader, Route, Source
from forebay.blocks.table.reader import LaneReader
from forebay.blocks.table.source import UNSHUFFLED_WINDOW, TableSource
from forebay.dataset.dataset import Dataset
from forebay.fetch.client import Session
from forebay.integrations.cluster import connect, part_count
from forebay.order.dealing import one_lane
from forebay.order.hashing import Indices, Keys
from forebay.order.lanes import ROW_BITS, Lanes
from forebay.order.orders import Given
from forebay.samples.collate import is_tensor
from forebay.samples.samples import Context, Samples, items
from forebay.steps.step import Step, run_steps

DECODED_AT_ONCE = 32  # Samples, since what a step makes of each may be large.


def to_ray(dataset: Dataset, parts: int | None) -> Any:
    ray = connect("forebay.ray.to_ray")
    dataset._plan()  # Lists the files, so that every task is held to the same ones.
    parts = parts or part_count(ray)
    read = partial(_read, pickle.dumps(dataset), os.urandom(8), parts)

    def read_forebay(batch: dict[str, Indices]) -> Iterator[dict[str, Any]]:  # Ray shows its name.
        for part in batch["id"].tolist():
            yield from read(part)

    numbers = ray.data.range(parts, override_num_blocks=parts)
    return numbers.map_batches(read_forebay, batch_size=None)


def _read(pickled: bytes, nonce: bytes, parts: int, part: int) -> Iterator[dict[str, Any]]:
    source, steps = _plan(pickled, nonce)
    with closing(Session()) as session:
        context = Context(session)
        for chunk in chunks(_Part(source, part, parts), steps, context):
            size = len(chunk) if all(step.bulk for step in steps) else DECODED_AT_ONCE
            for start in range(0, len(chunk), size):
                samples = chunk.take(slice(start, start + size))
                if not all(step.bulk for step in steps):
                    samples = replace(samples, keys=random_keys(len(samples)))
                columns = run_steps(steps, samples, context).loaded(context).columns("to_ray")
                yield {name: _for_ray(column) for name, column in columns.items()}


@lru_cache(1)
def _plan(pickled: bytes, nonce: bytes) -> tuple[Source, Sequence[Step]]:
    """A worker lists once for all its tasks."""
    dataset: Dataset = pickle.loads(pickled)
    return dataset._plan()


def _for_ray(column: Any) -> Any:
    if isinstance(column, list):
        return [np.asarray(v) if is_tensor(v) or hasattr(v, "getbands") else v for v in column]
    return items(column) if np.ma.is_masked(column) else np.ascontiguousarray(column)


@dataclass(frozen=True, eq=False)
class _Part(Source):
    whole: Source
    part: int
    parts: int

    def in_file_order(self, session: Session) -> Route:
        """A table is dealt by blocks, so that nobody has to count its rows."""
        whole = self.whole
        shares = np.array([self.part, self.part + 1])
        reader = whole.in_file_order(session).reader if isinstance(whole, TableSource) else None
        if not isinstance(reader, LaneReader):
            places = np.arange(*(whole.count() * shares // self.parts))
            indices = whole.drawn_order(None).at(0, places)
            return Route(Given(indices), reader or whole.reader(session))
        layout = reader.table.layout
        edges = np.append(layout.strands(), len(layout.sizes))
        before = np.append(0, np.cumsum(layout.sizes + 1))[edges]  # An empty block counts too.
        first, stop = edges[np.searchsorted(before, before[-1] * shares // self.parts)].tolist()
        if first == stop:
            return Route(Given(np.arange(0)), reader)
        blocks = _From(reader, first, stop)
        lane = one_lane(layout.sizes[first:stop], UNSHUFFLED_WINDOW)
        return Route(Lanes(lane, blocks, None), blocks)


@dataclass(frozen=True, eq=False)
class _From(Reader):
    """Some of a table's blocks, numbered from 0."""

    reader: LaneReader
    first: int
    stop: int

    def rows(self, blocks: Indices) -> Indices:
        return self.reader.rows(blocks + self.first)

    def known(self, blocks: Indices) -> bool:
        return self.reader.known(blocks + self.first)

    def total(self) -> int:
        return int(self.reader.rows(np.arange(self.first, self.stop)).sum())

    def open(self, blocks: Indices, soon: bool) -> object:
        return self.reader.open(blocks + self.first, soon)

    def take(self, ids: Indices, keys: Keys, held: Any = None) -> Samples:
        return self.reader.take(ids + (self.first << ROW_BITS), keys)

    def close(self) -> None:
        self.reader.close()
