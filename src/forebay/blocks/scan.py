"""Read a source from start to end in the caller's thread, as a `for` loop or a filter does."""

import random
from collections.abc import Iterator, Sequence
from contextlib import closing
from itertools import pairwise

import numpy as np

from forebay.blocks.source import Source
from forebay.order.hashing import Keys
from forebay.order.orders import Step as Places
from forebay.samples.samples import Context, Samples
from forebay.steps.step import Step, spans_needed

FIRST_CHUNK, MOST_CHUNK = 8, 16384  # Samples gathered at once.
CHUNK_BYTES = 16 << 20


def random_keys(count: int) -> Keys:
    """Outside a loader, `random.seed` decides the random steps."""
    return np.array([random.getrandbits(64) for _ in range(count)], np.uint64)


def chunks(source: Source, steps: Sequence[Step], context: Context) -> Iterator[Samples]:
    """The stored samples in file order, each chunk's bytes fetched while the last is used."""
    session = context.session
    order, reader = source.in_file_order(session)

    def gathered() -> Iterator[tuple[int, Samples | None]]:
        cursor = order.open(0, None)
        start = 0
        size = FIRST_CHUNK
        while (stop := cursor.reach(start + size)) > start:
            ids = cursor.read([Places(start, stop, start, stop)])[0]
            samples = reader.take(ids, np.zeros(len(ids), np.uint64))
            session.fetch_ahead(start, spans := spans_needed(steps, samples, context))
            yield start, samples
            weight = samples.nbytes() + sum(span.size for span in spans)
            size = min(4 * size, MOST_CHUNK, max(1, CHUNK_BYTES * len(ids) // max(weight, 1)))
            start = stop
        yield start, None

    with closing(reader):
        for (ticket, samples), _ in pairwise(gathered()):
            assert samples is not None
            yield samples
            session.release([ticket])
