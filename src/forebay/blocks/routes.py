"""Choose the order in which a source is read: lanes where its tables are large, or an exact one."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from forebay._errors import UsageError
from forebay.blocks.mark_exchange import MarkExchange
from forebay.blocks.source import EVERYTHING, Outline, Reader, Source
from forebay.fetch.client import Session
from forebay.order.addresses import locate
from forebay.order.dealing import Deal, deal, one_lane
from forebay.order.draws import Chained, Mixed, Repeating
from forebay.order.hashing import Indices, derive
from forebay.order.interleaving import Interleaved
from forebay.order.lanes import Lanes
from forebay.order.marks import Marks
from forebay.order.orders import Addressed, Exact, IndexedOrder, Order
from forebay.order.shares import NodeShares

SHUFFLE_BYTES = 10**9  # A loader's default.
UNSHUFFLED_WINDOW = 32 << 20  # How far an unshuffled table is opened ahead.
TOKENIZED_WINDOW = 4 << 20  # The same where its text has to be tokenised, which takes far longer.
MOST_UNMIXED = 0.1  # Of an epoch. Lanes that leave more unmixed give way to an exact shuffle.
WEIGHT_SCALE = 1 << 53  # Turns a mix's weights into whole numbers, with no rounding to speak of.


class Route(NamedTuple):
    """An order of addresses, and the reader that is ready for it."""

    order: Order
    reader: Reader


def exact_route(source: Source, session: Session, order: IndexedOrder) -> Route:
    """The route for any order of the source's indices."""
    return Route(Addressed(order, source.addresses), source.reader(session))


def route(
    source: Source, session: Session, shuffle: bool | str, seed: int, shuffle_bytes: int
) -> Route:
    """The route for a loader's `shuffle`.

    A plain table goes in lanes whatever its size. A selection or a join does so where the tables
    under it are larger than `shuffle_bytes`.
    """
    key = seed if shuffle else None
    plain = source.tables() == [source]
    in_lanes = shuffle != "global" and _goes_in_lanes(source, shuffle_bytes, bool(shuffle))
    if in_lanes or shuffle == "node":
        builder = _OrderBuilder(source, session, shuffle)
        order = builder.in_lanes(source, 0, key, shuffle_bytes, plain) if in_lanes else None
        if order is None and not builder.outline["in_lanes"].all() and shuffle == "node":
            order = builder.by_node(source, 0, seed, shuffle_bytes)
        if order is not None:
            return Route(order, builder.reader)
        if plain and shuffle and in_lanes:
            source.tables()[0].check_room(session)
    return exact_route(source, session, drawn_order(source, key))


def file_route(source: Source, session: Session, shuffle_bytes: int = SHUFFLE_BYTES) -> Route:
    """The route through every sample once, in file order, whatever the weights of a mix."""
    if _goes_in_lanes(source, shuffle_bytes, False):
        return block_route(source, session, np.flatnonzero(~source.outline()["dropped"]))
    return exact_route(source, session, Exact(source.count(), None))


def block_route(source: Source, session: Session, blocks: Indices) -> Route:
    """The route through these blocks in turn. No other block is counted."""
    builder = _OrderBuilder(source, session, "lanes")
    return Route(builder.in_turn(source, blocks), builder.reader)


def drawn_order(source: Source, seed: int | None, counts: Indices | None = None) -> IndexedOrder:
    """An exact order of the source's indices that meets the weights of any mix in it.

    With `counts`, it is an order of so many samples of each block, which a selection has left.
    """
    parts = source.parts
    if parts is None or not source.weighted:
        return Exact(source.count() if counts is None else int(counts.sum()), seed)
    if counts is None:
        source.count()  # Ranks share this counting.
        counts = np.diff(source.ends(EVERYTHING), prepend=0)
    own = np.split(counts, parts.edges()[1:-1])
    sizes = [int(each.sum()) for each in own]

    def order_of(part: int) -> IndexedOrder:
        if not sizes[part]:
            return Exact(0, None)
        return drawn_order(parts.sources[part], _part_seed(seed, part), own[part])

    if parts.weights is None:
        return Chained(list(map(order_of, range(len(sizes)))), seed)
    weights = _usable_weights(source, [size > 0 for size in sizes])
    inner = {n: order_of(n) for n, part in enumerate(parts.sources) if weights[n] and part.weighted}
    return Mixed(sizes, weights, seed, inner)


def strand_starts(outline: Outline, by_file: bool = False) -> Indices:
    """The blocks at which reading can begin. With `by_file`, a split's files are read in turn."""
    inside = outline["sequential"] | (outline["needs_row_offset"] & by_file)
    return np.flatnonzero(np.append(True, ~inside[1:]))


class _OrderBuilder:
    """Builds a source's order from the orders of its parts, all in the source's own addresses."""

    def __init__(self, source: Source, session: Session, shuffle: bool | str) -> None:
        self.reader = source.reader(session)
        self._session = session
        self.outline = source.outline()
        self._source = source
        self._however_few = shuffle == "lanes"  # Whether lanes are used even if they mix badly.
        self._by_node = shuffle == "node"

    def in_lanes(
        self, part: Source, first: int, seed: int | None, budget: int, plain: bool = False
    ) -> Order | None:
        """The order of a part whose blocks begin at `first`, or None if an exact one is better."""
        blocks = self._blocks(part, first)
        outline = self.outline[blocks]
        if not (plain or part.packings) and outline["size"].sum() <= budget:
            return None
        if not part.weighted and seed is None:
            return self.in_turn(part, blocks)
        if not part.weighted and outline["in_lanes"].all():
            dealt = self._deal(blocks, budget)
            mixes = self._however_few or part.packings or dealt.unmixed() <= MOST_UNMIXED
            return self._lanes(part, dealt, seed) if mixes else None
        if part.parts is None or (seed is None and part.parts.weights is None):
            return None
        return self._interleaved(part, first, seed, budget)

    def by_node(self, part: Source, first: int, seed: int, budget: int) -> Order | None:
        """The order of a part that is read a sample at a time, in which nodes keep their shares."""
        if part.weighted:
            return self._interleaved(part, first, seed, budget)
        return self._exact(part, first, seed)

    def in_turn(self, part: Source, blocks: Indices) -> Lanes:
        window = TOKENIZED_WINDOW if part.tokenizes else UNSHUFFLED_WINDOW
        return self._lanes(part, one_lane(self.outline["size"], blocks, window), None)

    def _lanes(self, part: Source, dealt: Deal, seed: int | None) -> Lanes:
        self.reader.follow([lane.pieces.blocks for lane in dealt.lanes])
        selected = self.outline["selected"][dealt.blocks].any()
        marks = None
        if part.tokenizes:
            order = f"{dealt.digest} {dealt.blocks[:1]} {seed}"
            marks = Marks(MarkExchange(self._source, order, self._session.cache))
        return Lanes(dealt, self.reader, seed, self._source.members if selected else None, marks)

    def _blocks(self, part: Source, first: int) -> Indices:
        dropped = self.outline["dropped"][first : first + len(part.outline())]
        return first + np.flatnonzero(~dropped)

    def _deal(self, blocks: Indices, budget: int) -> Deal:
        outline = self.outline[blocks]
        sizes = self.outline["size"]
        weights = self.outline["rows"] if (outline["rows"] >= 0).all() else sizes
        dealt = deal(sizes, weights, blocks, strand_starts(outline), budget)
        if outline["needs_row_offset"].any():
            # A lane that reads a file from its start knows each row's number, with no count.
            by_file = deal(sizes, weights, blocks, strand_starts(outline, by_file=True), budget)
            if len(by_file.lanes) >= len(dealt.lanes) and by_file.unmixed() <= MOST_UNMIXED:
                return by_file
            self.reader.count_stored([lane.pieces.blocks for lane in dealt.lanes])
        return dealt

    def _interleaved(
        self, joined: Source, first: int, seed: int | None, budget: int
    ) -> Order | None:
        assert joined.parts is not None
        sources = joined.parts.sources
        firsts = (first + joined.parts.edges()).tolist()
        blocks = list(map(self._blocks, sources, firsts))
        shares = joined.parts.weights
        drawn = [n for n in range(len(sources)) if shares is None or shares[n]]
        budget //= max(1, sum(bool(self.outline["in_lanes"][blocks[n]].any()) for n in drawn))
        orders = {}
        for n in drawn:
            order = self.in_lanes(sources[n], firsts[n], _part_seed(seed, n), budget)
            orders[n] = order or self._exact(sources[n], firsts[n], _part_seed(seed, n))
        if shares is None:  # Each part of a concat is used up just as the epoch ends.
            weights = list(map(self.reader.total, blocks))
        else:
            has_samples = [
                n in orders and self._has_samples(sources[n], own) for n, own in enumerate(blocks)
            ]
            if not any(has_samples):
                return None
            weights = [round(each * WEIGHT_SCALE) for each in _usable_weights(joined, has_samples)]
        used = np.flatnonzero(weights).tolist()
        count = partial(self.reader.total, np.concatenate(blocks))
        return Interleaved([orders[n] for n in used], [weights[n] for n in used], count, seed)

    def _exact(self, part: Source, first: int, seed: int | None) -> Order:
        blocks = self._blocks(part, first)
        counts = np.zeros(len(self.outline), np.int64)
        total = self.reader.total(blocks)
        counts[blocks] = self.reader.rows(blocks)
        addresses: Callable[[Indices], Indices] = partial(locate, ends=np.cumsum(counts))
        if self.outline["selected"][blocks].any():
            addresses = self._source.members(blocks, counts[blocks]).take
        order: IndexedOrder = Repeating(total, seed)
        if part.weighted and total:
            order = drawn_order(part, seed, counts[first : first + len(part.outline())])
        elif self._by_node and total and seed is not None:
            return NodeShares(total, seed, addresses)
        return Addressed(order, addresses)

    def _has_samples(self, part: Source, blocks: Indices) -> bool:
        if part.packings and not self.outline["selected"][blocks].any():
            return bool(len(blocks))  # Its lanes raise if it has none, and no block is tokenised.
        return bool(self.reader.rows(blocks[:1]).any() or self.reader.total(blocks))


def _goes_in_lanes(source: Source, shuffle_bytes: int, shuffled: bool) -> bool:
    if (tables := source.tables()) != [source]:
        return source.bytes_in_lanes() > shuffle_bytes
    return bool((shuffled or tables[0].stores_a_column) and source.outline()["in_lanes"].any())


def _part_seed(seed: int | None, part: int) -> int | None:
    return None if seed is None else derive("inner", seed, part)


def _usable_weights(mix: Source, has_samples: list[bool]) -> list[float]:
    """A part that a selection has left empty gives its share to the others."""
    assert mix.parts is not None and mix.parts.weights is not None
    weights = []
    for part, weight, has in zip(mix.parts.sources, mix.parts.weights, has_samples, strict=True):
        if weight and not has and not part.count_up_to(1):
            raise UsageError(f"a dataset in {mix!r} has a weight but no samples.")
        weights.append(weight if has else 0.0)
    if not any(weights):
        raise UsageError(f"the samples that are kept of {mix!r} all have the weight 0.")
    return weights
