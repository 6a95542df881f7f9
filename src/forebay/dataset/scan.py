"""Read a source from start to end in the caller's thread, as a `for` loop or a filter does."""

import random
from collections.abc import Iterator, Sequence
from contextlib import closing
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from forebay._errors import UsageError
from forebay._progress import Progress
from forebay.dataset.samples import Context, Samples, check_columns, items
from forebay.dataset.source import Source
from forebay.dataset.step import Step, run_steps, spans_needed
from forebay.fetch.client import Session
from forebay.order.hashing import Keys
from forebay.order.orders import Step as Places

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
        cursor, start, size = order.open(0, None), 0, FIRST_CHUNK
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


def stored_values(
    source: Source, columns: Sequence[str] | None, user: str, task: str
) -> Iterator[Samples]:
    """All of a source's samples with these columns, for `user` to choose among them."""
    if columns is not None:
        if (present := source.columns()) is not None:
            check_columns(user, columns, present)
        source = source.only(columns)
    with closing(Session()) as session, Progress(task, "samples") as progress:
        context = Context(session)
        for samples in chunks(source, source.steps, context):
            samples = run_steps(source.steps, samples, context)
            if columns is not None:
                found = samples.columns(user, columns)
                samples = samples.holding({name: found[name] for name in columns})
            yield samples.loaded(context)
            progress.add(len(samples))


def read_column(source: Source, name: str, user: str) -> NDArray[Any]:
    """One stored column of numbers or text, whole."""
    parts = []
    for samples in stored_values(source, [name], user, f"Reading the column {name!r}"):
        column = samples.columns(user)[name]
        values: Any
        if isinstance(column, list) or np.ma.is_masked(column):
            values = [v.item() if hasattr(v, "item") and not v.ndim else v for v in items(column)]
            odd = [
                at for at, v in enumerate(values) if not isinstance(v, str | bytes | int | float)
            ]
        else:
            nans = np.isnan(column) if column.dtype.kind in "fmM" else False
            values, odd = column, [0] if column.ndim > 1 else np.flatnonzero(nans).tolist()
        if odd:
            raise UsageError(
                f"{user} needs one number or text for each sample, but {name!r} is "
                f"{values[odd[0]]!r:.60} in {samples.origins.name(odd[0])}. Filter such samples "
                "out, or give the reader fill_null=."
            )
        parts.append(np.asarray(values))
    return np.concatenate(parts) if parts else np.empty(0)
