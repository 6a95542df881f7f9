"""A dataset as a Ray dataset: each task reads one run of an unshuffled epoch."""

import os
import pickle
from collections.abc import Iterator
from functools import lru_cache, partial
from typing import Any

import numpy as np

from forebay.blocks.routes import Route, block_route, drawn_order, exact_route, strand_starts
from forebay.blocks.source import Source
from forebay.blocks.table.source import TableSource
from forebay.dataset.dataset import Dataset
from forebay.fetch.client import Session
from forebay.integrations.cluster import connect, part_count
from forebay.order.addresses import edges_of
from forebay.order.hashing import Indices
from forebay.order.orders import Given
from forebay.plan.plan import Plan
from forebay.samples.collate import is_tensor
from forebay.samples.samples import items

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
    plan = _plan(pickled, nonce)
    with Session() as session:
        route = _route(plan.source, session, np.array([part, part + 1]), parts)
        for samples in plan.scan(route, session, DECODED_AT_ONCE):
            yield {name: _for_ray(column) for name, column in samples.columns("to_ray").items()}


@lru_cache(1)
def _plan(pickled: bytes, nonce: bytes) -> Plan:
    """A worker lists once for all its tasks."""
    dataset: Dataset = pickle.loads(pickled)
    return dataset._plan()


def _for_ray(column: Any) -> Any:
    if isinstance(column, list):
        return [np.asarray(v) if is_tensor(v) or hasattr(v, "getbands") else v for v in column]
    return items(column) if np.ma.is_masked(column) else np.ascontiguousarray(column)


def _route(source: Source, session: Session, shares: Indices, parts: int) -> Route:
    """The route through one task's samples. A table is dealt by blocks, so it needs no count."""
    outline = source.outline()
    if isinstance(source, TableSource) and source.stores_a_column and outline["in_lanes"].any():
        edges = np.append(strand_starts(outline), len(outline))
        before = edges_of(outline["size"] + 1)[edges]  # An empty block counts too.
        blocks = np.arange(*edges[np.searchsorted(before, before[-1] * shares // parts)])
        if len(blocks):
            return block_route(source, session, blocks)
        return exact_route(source, session, Given(blocks))
    places = np.arange(*(source.count() * shares // parts))
    return exact_route(source, session, Given(drawn_order(source, None).at(0, places)))
