"""Read a source's documents a page at a time, in any thread. A page is about a megabyte of rows."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from forebay._errors import SampleError, UsageError
from forebay._kept import Kept
from forebay.blocks.selections.values import Readers, Stages, Values
from forebay.blocks.source import Outline, Reader, Source
from forebay.fetch.client import Session
from forebay.order.addresses import BLOCK_ROWS, ROW_BITS, blocks_and_rows, edges_of
from forebay.order.hashing import Indices, derive, hash_each
from forebay.samples.samples import Context, Samples
from forebay.steps.columns import Select
from forebay.steps.randomness import RepeatCheck
from forebay.steps.step import SKIP_ADVICE, Step, all_within, never_skipped, run_steps
from forebay.usercode.digests import digest_of
from forebay.usercode.seeding import unseeded

PAGE_BYTES = 1 << 20
LOOSE_BYTES = 512  # A guess at a sample of a sequence, or a loose file. The order depends on it.
TRIED = 16  # The first samples go through the user's functions again, to see if those are random.
KEPT_BLOCKS = 64


class Pages:
    """A source's blocks, with the large ones cut by rows. Only a block with stated rows can be."""

    def __init__(self, outline: Outline) -> None:
        rows = outline["rows"]
        sizes = np.where(outline["in_lanes"], outline["size"], rows * LOOSE_BYTES)
        counts = np.clip(sizes // PAGE_BYTES, 1, np.maximum(rows, 1))
        self._steps = np.where(counts > 1, -(-rows // counts), BLOCK_ROWS)  # Rows a page.
        counts = np.maximum(-(-rows // self._steps), 1)
        self.firsts = edges_of(counts)  # Each block's first page.
        self.blocks = np.repeat(np.arange(len(outline)), counts)  # Each page's block.
        self.sizes = np.maximum(sizes // counts, 1)[self.blocks]
        self._outline = outline
        self._members = Kept(most_items=KEPT_BLOCKS)

    def of(self, addresses: Indices) -> Indices:
        blocks, rows = blocks_and_rows(addresses)
        pages: Indices = self.firsts[blocks] + rows // self._steps[blocks]
        return pages

    def addresses(self, page: int, source: Source, reader: Reader) -> Indices:
        """Those of the page's samples, rising. Its block is counted or judged if it has to be."""
        block = self.blocks[page : page + 1]
        counts = reader.rows(block)
        step = int(self._steps[block[0]])
        start = (int(block[0]) << ROW_BITS) + int(page - self.firsts[block[0]]) * step
        if not self._outline["selected"][block[0]]:
            return np.arange(start, min(start + step, (block[0] << ROW_BITS) + counts[0]))
        if (members := self._members.get(block[0])) is None:
            members = source.members(block, counts)
            self._members.put(block[0], members)
        first, last = members.searchsorted([start, start + step])
        found: Indices = members[first:last]
        return found


def made(values: Values, addresses: Indices, readers: Readers) -> list[Stages]:
    """What the steps make of these samples. `check_fixed` has shown that they need no seeds."""
    if not len(addresses):
        return []
    with unseeded(), _never_skipping(values.asker):
        return list(values.at(addresses, readers))


@contextmanager
def _never_skipping(user: str) -> Iterator[None]:
    """The order must not depend on `on_error`, so the usual advice would not help."""
    try:
        yield
    except SampleError as error:
        advice = f"No sample is skipped before {user}. To leave one out, give None as its value."
        raise never_skipped(str(error).replace(SKIP_ADVICE, advice)) from error.__cause__


def refuse_random(steps: Sequence[Step], user: str) -> None:
    for step in steps:
        if step.random:
            raise UsageError(f"{step!r} is random, {_advice(user)}")


def check_fixed(values: Values, columns: Sequence[str], session: Session) -> None:
    """Raise if the user's functions give other values with other seeds, or than they did before.

    The first call seeds the generators, so it is not for a thread beside training.
    """
    refuse_random(list(all_within(values.all_steps)), values.asker)
    if not values.runs_functions:
        return
    source = values.source
    steps = (*values.all_steps, Select(tuple(columns)))
    context = Context(session)

    def try_first() -> tuple[Samples, bytes] | None:
        if not (count := source.count_up_to(TRIED)):
            return None
        addresses = source.addresses(np.arange(count))
        with source.reader(session) as reader:
            stored = reader.take(addresses, hash_each(addresses, derive("probe")))
            given = RepeatCheck().run(steps, stored, context, _advice(values.asker))
        return stored, digest_of(list(given))

    is_first = "first" not in values.memo.values
    with _never_skipping(values.asker):
        if (first := values.memo.get("first", try_first)) is None or is_first:
            return
        stored, digest = first
        with unseeded():
            again = run_steps(steps, stored.take(np.arange(len(stored))), context).loaded(context)
    if digest_of(list(again)) != digest:
        raise UsageError(
            f"a function before {values.asker} gives other values than it did, and the documents "
            f"have been counted. After such a change, call {values.asker} again for a new loader."
        )


def _advice(user: str) -> str:
    return f"and {user} needs the same documents in every epoch. Put the random part after {user}."
