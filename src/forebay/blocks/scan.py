"""Read samples in the caller's thread, as a `for` loop, a filter or a Ray task does."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import pairwise

import numpy as np

from forebay.blocks.routes import Route
from forebay.order.hashing import Indices, Keys
from forebay.order.orders import BatchSlice
from forebay.samples.samples import Context, Samples
from forebay.steps.step import Step, spans_needed
from forebay.storage.files import total_size

FIRST_CHUNK = 8  # Samples that are gathered at once.
MOST_CHUNK = 16384
CHUNK_BYTES = 16 << 20


def scan(
    route: Route,
    steps: Sequence[Step],
    context: Context,
    at_once: int,
    keys: Callable[[Indices], Keys],
    first: int = FIRST_CHUNK,
) -> Iterator[Samples]:
    """One epoch's stored samples, in pieces to run the steps on, with their bytes fetched ahead.

    A piece has `at_once` samples, unless all steps are vectorised. `keys` gives their seeds.
    """
    session = context.session
    bulk = all(step.bulk for step in steps)

    def gathered() -> Iterator[tuple[int, Indices, Samples] | None]:
        cursor = route.order.open(0, None)
        start = 0
        size = first
        while (stop := cursor.reach(start + size)) > start:
            addresses = cursor.read([BatchSlice(start, stop, start, stop)])[0]
            samples = route.reader.take(addresses, np.zeros(len(addresses), np.uint64))
            spans = spans_needed(steps, samples, context)
            yield session.hint(spans), addresses, samples
            weight = samples.nbytes() + total_size(spans)
            size = min(4 * size, MOST_CHUNK, max(1, CHUNK_BYTES * len(samples) // max(weight, 1)))
            start = stop
        yield None

    for chunk, _ in pairwise(gathered()):  # The next chunk is fetched while this one is used.
        assert chunk is not None
        ticket, addresses, samples = chunk
        size = len(samples) if bulk else at_once
        for start in range(0, len(samples), size):
            piece = samples if size >= len(samples) else samples.take(slice(start, start + size))
            seeds = piece.keys if bulk else keys(addresses[start : start + size])
            yield replace(piece, keys=seeds, places=np.arange(len(piece)))
        session.release([ticket])
