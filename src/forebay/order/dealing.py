"""Deal a dataset's blocks to lanes of equal weight, once for all seeds and epochs.

A *strand* is a run of blocks that must be read in turn, such as a tar; any other block is a strand
by itself. A lane is some strands. Where two lanes meet they share a block's rows, but never a
longer strand's.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from forebay.order.addresses import edges_of, ranges
from forebay.order.hashing import Indices, derive, hash_each
from forebay.order.permutation import shuffled

MOST_LANES = 64  # A power of two, so that it divides common batch sizes and ranks keep their lanes.
LEAST_LANE_BYTES = 16 << 10
ENOUGH_LANES = 4  # With fewer, sorted data comes out badly mixed.
WHOLE = 1 << 20  # A share of a block's rows is counted in these parts.


class Pieces(NamedTuple):
    """Blocks, and of each the share `low:high` of its rows."""

    blocks: Indices
    low: Indices
    high: Indices

    def take(self, index: Indices | slice) -> "Pieces":
        return Pieces(self.blocks[index], self.low[index], self.high[index])

    def rows(self, counts: Indices) -> tuple[Indices, Indices]:
        """The first row and the number of rows of each piece, given its block's."""
        first = counts * self.low // WHOLE
        return first, counts * self.high // WHOLE - first

    def shares(self, amounts: Indices) -> Indices:
        """Each piece's share of its block's amount, given an amount for every block."""
        return self.rows(amounts[self.blocks])[1]


class Lane(NamedTuple):
    """Strands that are read one after another."""

    pieces: Pieces
    strands: Indices  # Where each begins among the pieces.


@dataclass(frozen=True)
class Deal:
    """Which blocks each lane has."""

    lanes: list[Lane]
    blocks: Indices  # Those that were dealt, rising.
    sizes: Indices  # Of all the source's blocks, in bytes.
    weights: Indices  # Of the lanes.
    window: int  # About how many bytes of a lane are shuffled together.

    @cached_property
    def digest(self) -> str:
        """Tells a saved state whether it is a position in these lanes."""
        counts = [len(lane.strands) for lane in self.lanes]
        numbers = np.concatenate([self.sizes, self.weights, counts, [self.window]])
        keys = hash_each(np.arange(len(numbers)), derive("digest"))
        return f"{hash_each(numbers, keys).sum():016x}"

    def windows(self, lane: int, key: int | None) -> tuple[Pieces, Indices]:
        """The lane's pieces in the order that `key` picks, and its windows' edges among them."""
        pieces, strands = self.lanes[lane]
        if key is not None:
            order = shuffled(len(strands), key)
            lengths = np.diff(strands, append=len(pieces.blocks))
            pieces = pieces.take(ranges(strands[order], lengths[order]))
        sizes = pieces.shares(self.sizes)
        numbers = (np.cumsum(sizes) - sizes // 2) // self.window
        return pieces, np.append(np.flatnonzero(np.diff(numbers, prepend=-1)), len(sizes))

    def unmixed(self) -> float:
        """The share of an epoch in which too few lanes are left, with more than a window each."""
        longest = np.argsort(-self.weights, kind="stable")
        few = longest[: ENOUGH_LANES - 1]
        others = longest[ENOUGH_LANES - 1 :]
        beyond = self.weights[few] - self.weights[others].max(initial=0)
        long = [self.lanes[lane].pieces.shares(self.sizes).sum() > self.window for lane in few]
        return float(beyond[long].sum() / max(1, self.weights.sum()))


def one_lane(sizes: Indices, blocks: Indices, window: int) -> Deal:
    pieces = Pieces(blocks, np.zeros_like(blocks), np.full_like(blocks, WHOLE))
    return Deal(
        [Lane(pieces, pieces.low[:1])], blocks, sizes, sizes[blocks].sum(keepdims=True), window
    )


def deal(sizes: Indices, weights: Indices, blocks: Indices, strands: Indices, budget: int) -> Deal:
    """Deal `blocks` to as many lanes as can be open within `budget` bytes.

    `strands` are the places among `blocks` where a strand begins.
    """
    order = shuffled(len(strands), derive("deal"))
    lengths = np.diff(strands, append=len(blocks))[order]
    row = _StrandLine(blocks[ranges(strands[order], lengths)], lengths, np.maximum(weights, 1))
    total = int(sizes[blocks].sum())
    count = MOST_LANES

    def largest(lanes: Sequence[Lane]) -> int:
        return sum(int(sizes[lane.pieces.blocks].max()) for lane in lanes)

    def fits(lanes: Sequence[Lane]) -> bool:
        return all(len(lane.strands) for lane in lanes) and min(largest(lanes), total) <= budget

    while True:
        lanes = row.cut(count)
        if count == 1 or (count * LEAST_LANE_BYTES <= total and fits(lanes)):
            break
        count //= 2
    # Nine tars in eight lanes would end each epoch with one tar alone.
    a_few_more = count < len(strands) < min(count + ENOUGH_LANES, MOST_LANES + 1)
    if lengths.max() > 1 and a_few_more and fits(row.apart()):
        lanes = row.apart()
    # Many lanes mix well with small windows, and then the first batch needs few bytes.
    window = min((budget - largest(lanes)) // len(lanes), 4 * budget // len(lanes) ** 2)
    loads = [lane.pieces.shares(weights).sum() for lane in lanes]
    return Deal(lanes, blocks, sizes, np.array(loads), max(window, 1))


class _StrandLine:
    """The strands laid end to end. A point on it is a block's place times `WHOLE`, plus a share."""

    def __init__(self, blocks: Indices, lengths: Indices, weights: Indices) -> None:
        self._blocks = blocks
        self._edges = edges_of(lengths)
        self._before = edges_of(weights[blocks])[self._edges]  # At each edge.

    def cut(self, count: int) -> list[Lane]:
        total = int(self._before[-1])
        inner = [self._point(total * lane // count) for lane in range(1, count)]
        return self._between([0, *inner, len(self._blocks) * WHOLE])

    def apart(self) -> list[Lane]:
        return self._between((self._edges * WHOLE).tolist())

    def _point(self, weight: int) -> int:
        strand = int(np.searchsorted(self._before, weight, "right")) - 1
        (start, stop), (low, high) = (
            array[strand : strand + 2].tolist() for array in (self._edges, self._before)
        )
        if stop - start == 1:
            return int(start * WHOLE - (low - weight) * WHOLE // (high - low))
        return int((start if weight - low <= high - weight else stop) * WHOLE)

    def _between(self, points: list[int]) -> list[Lane]:
        lanes = []
        for start, stop in pairwise(points):
            first = start // WHOLE
            last = -(-stop // WHOLE) if stop > start else first
            offsets = np.arange(first, last) * WHOLE
            shares = (np.clip(point - offsets, 0, WHOLE) for point in (start, stop))
            inside = slice(*np.searchsorted(self._edges, [first, last]))
            lanes.append(
                Lane(Pieces(self._blocks[first:last], *shares), self._edges[inside] - first)
            )
        return lanes
