"""The lanes as integers: random layouts of blocks, run through the loader's schedule."""

import json
from collections import Counter
from typing import NamedTuple

import numpy as np
import pytest

from forebay.order.addresses import ROW_BITS
from forebay.order.dealing import deal
from forebay.order.lanes import Lanes
from forebay.order.schedule import Position, Schedule

SEEDS = range(24)


class Layout(NamedTuple):
    rows: np.ndarray
    sizes: np.ndarray
    strands: np.ndarray
    budget: int

    def ids(self):
        return [b << ROW_BITS | row for b, count in enumerate(self.rows) for row in range(count)]

    def deal(self):
        return deal(self.sizes, self.sizes, np.arange(len(self.sizes)), self.strands, self.budget)


def random_layout(seed):
    """Blocks of any size, some of them empty, and in half of the layouts joined into strands."""
    rng = np.random.RandomState(seed)
    count = rng.choice([1, 2, 9, 70, 200])
    rows = rng.randint(1, 1 + 1200 // count, count) * (rng.rand(count) > 0.15)
    rows[rng.randint(count)] += 40
    sizes = rng.randint(1, 1 + rng.choice([10**4, 10**6]), count)
    begins = rng.rand(count) < (1 if seed % 2 else 0.3)
    begins[0] = True
    return Layout(rows, sizes, np.flatnonzero(begins), int(rng.choice([10**5, 10**7, 10**9])))


def even_layout(blocks, rows, strand=1, budget=10**9):
    sizes = np.full(blocks, 10**6)
    return Layout(np.full(blocks, rows), sizes, np.arange(0, blocks, strand), budget)


class Counts:
    """Knows a block's rows only once it has been opened, as with text."""

    def __init__(self, layout):
        self._rows, self._known, self.opened = layout.rows, np.zeros(len(layout.rows), bool), set()

    def rows(self, blocks):
        self.opened.update(blocks[~self._known[blocks]].tolist())
        self._known[blocks] = True
        return self._rows[blocks]

    def known(self, blocks):
        return self._known[blocks].all()

    def total(self, blocks):
        self._known[:] = True
        return int(self._rows.sum())

    def open(self, blocks, soon):
        self.opened.update(blocks.tolist())


def steps(layout, batch_size, start=None, seed=0, counts=None, **options):
    """Each batch of one rank, with its samples' keys and the position after it."""
    order = Lanes(layout.deal(), counts or Counts(layout), seed)
    for run in Schedule(order, seed, batch_size, **options).runs(start or Position(), lambda: 8):
        edges = np.cumsum(run.sizes)[:-1]
        batches, keys = np.split(run.addresses, edges), np.split(run.keys, edges)
        for batch, key, position in zip(batches, keys, run.positions, strict=True):
            bookmark = json.loads(json.dumps(run.cursor.bookmark(position.place)))
            yield batch.tolist(), key.tolist(), position._replace(bookmark=bookmark)


def batches(*arguments, **options):
    return [batch for batch, _, _ in steps(*arguments, **options)]


def global_steps(layout, width, ranks, **options):
    """For each step, its samples with their keys, and the position on which the ranks agree."""
    each = [
        steps(layout, width // ranks, rank=rank, world_size=ranks, **options)
        for rank in range(ranks)
    ]
    for parts in zip(*each, strict=True):
        assert all(batch and position == parts[0][2] for batch, _, position in parts)
        pairs = [pair for batch, keys, _ in parts for pair in zip(batch, keys, strict=True)]
        yield sorted(pairs), parts[0][2]


@pytest.mark.parametrize("seed", SEEDS)
def test_every_row_comes_once_and_steps_are_the_same_on_any_number_of_ranks(seed):
    layout, ranks = random_layout(seed), (2, 3, 4, 6)[seed % 4]
    alone, shared = (list(global_steps(layout, 36, count)) for count in (1, ranks))
    assert alone[:-2] == shared[:-2]
    for epoch in (alone, shared):
        ids, keys = zip(*(pair for pairs, _ in epoch for pair in pairs), strict=True)
        assert sorted(ids) == layout.ids()
        assert len(set(keys)) == len(keys)


@pytest.mark.parametrize("seed", SEEDS[:12])
def test_resuming_after_any_step_gives_the_rest_of_the_epoch(seed):
    layout = random_layout(seed)
    whole = list(steps(layout, 61, Position(epoch=3)))
    for done, (_, _, position) in enumerate(whole, 1):
        assert list(steps(layout, 61, position)) == whole[done:]


def test_a_position_from_two_ranks_resumes_on_three():
    layout = random_layout(5)
    before = list(global_steps(layout, 24, 2))
    after = list(global_steps(layout, 24, 3, start=before[4][1]))
    assert len(after) > 3
    assert after[:-2] == before[5:-2]


def test_the_first_batch_opens_few_blocks_and_a_resumed_epoch_few_that_are_done():
    layout = even_layout(6400, 4)
    next(steps(layout, 128, counts=(counts := Counts(layout))))
    assert len(counts.opened) <= 3 * 64
    position = list(steps(layout, 128))[179][2]
    list(steps(layout, 128, position, counts=(counts := Counts(layout))))
    assert len(counts.opened) <= 640 + 2 * 64


@pytest.mark.parametrize(("ranks", "batch_size", "most"), [(8, 32, 1), (4, 4, 1), (3, 50, 1.2)])
def test_a_rank_keeps_to_its_share_of_the_blocks_in_every_epoch(ranks, batch_size, most):
    layout = even_layout(256, 16)
    for rank in range(ranks):
        found = [
            batches(layout, batch_size, Position(epoch), rank=rank, world_size=ranks)[:-2]
            for epoch in (0, 1)
        ]
        blocks = {id >> ROW_BITS for epoch in found for batch in epoch for id in batch}
        assert len(blocks) <= most * 256 / ranks


def test_each_epoch_and_seed_has_an_order_of_its_own():
    layout = even_layout(256, 8)
    found = [batches(layout, 64, Position(epoch), seed) for epoch in (0, 1) for seed in (0, 1)]
    firsts = Counter(id for epoch in found for id in epoch[0])
    assert len(firsts) > 0.9 * 4 * 64


@pytest.mark.slow
def test_a_row_is_as_likely_in_one_part_of_the_epoch_as_in_another():
    layout, found = even_layout(16, 8), np.zeros((128, 4))
    for epoch in range(100):
        for quarter, batch in enumerate(batches(layout, 32, Position(epoch))):
            found[[(id >> ROW_BITS) * 8 + id % 8 for id in batch], quarter] += 1
    assert ((found - 25) ** 2 / 25).sum() < 480  # Chi-squared, with 384 degrees of freedom.


def test_a_strand_is_read_forwards():
    layout = even_layout(640, 4, strand=10)
    blocks = np.concatenate(batches(layout, 64)) >> ROW_BITS
    for strand in range(64):
        assert (np.diff(blocks[blocks // 10 == strand]) >= 0).all()


def test_a_window_too_large_to_sort_still_gives_every_row_once():
    layout = Layout(np.array([200_000, 0, 100_001]), np.full(3, 1000), np.arange(3), 10**9)
    found = np.concatenate(batches(layout, 100_000))
    assert np.array_equal(np.sort(found), layout.ids())
    assert 0.3 < np.mean(found[:1000] >> ROW_BITS == 2) < 0.37


@pytest.mark.parametrize("seed", SEEDS[:12])
def test_an_endless_stream_is_the_same_on_any_ranks_and_from_any_step(seed):
    layout = random_layout(seed)
    whole = list(global_steps(layout, 120, 1, steps_per_epoch=12))
    assert all(len(pairs) == 120 for pairs, _ in whole)
    assert list(global_steps(layout, 120, 3, steps_per_epoch=12, start=whole[6][1])) == whole[7:]


@pytest.mark.parametrize("strand", [1, 7])
def test_an_endless_stream_draws_every_row_about_equally_often(strand):
    layout = even_layout(100, 8, strand)
    found = Counter(id for batch in batches(layout, 800, steps_per_epoch=40) for id in batch)
    assert sorted(found) == layout.ids()
    assert 36 <= min(found.values()) <= max(found.values()) <= 44


@pytest.mark.parametrize(
    ("layout", "warns"),
    [
        (even_layout(2000, 1), False),
        (even_layout(2000, 1, strand=250), False),
        (even_layout(2000, 1, strand=2000), True),
        (even_layout(200, 1, strand=200), False),  # It fits one window.
        (even_layout(2000, 1, budget=2 * 10**6), True),
    ],
)
def test_a_deal_tells_when_batches_would_draw_on_too_few_places(layout, warns):
    assert (layout.deal().unmixed() > 0.1) == warns


def test_orders_never_change_since_saved_states_depend_on_them():
    def first(layout, **options):
        found = batches(layout, 6, seed=7, **options)
        return [divmod(id, 1 << ROW_BITS) for id in found[0][:4] + found[-2][:2]]

    found = first(even_layout(300, 10))
    assert found == [(158, 2), (262, 7), (69, 8), (225, 4), (38, 7), (198, 2)]
    found = first(even_layout(90, 10, strand=9), start=Position(epoch=2))
    assert found == [(77, 7), (46, 9), (84, 6), (22, 7), (89, 0), (46, 5)]
    found = first(even_layout(5, 100), rank=1, world_size=2, steps_per_epoch=90)
    assert found == [(1, 71), (0, 43), (1, 39), (3, 69), (1, 66), (0, 18)]


@pytest.mark.parametrize("strands", [63, 64, 65, 66, 67, 68])
def test_a_few_more_tars_than_the_most_lanes_give_every_row_once(strands):
    layout = even_layout(strands * 2, 3, strand=2)
    assert len(layout.deal().lanes) <= 64
    assert sorted(row for batch in batches(layout, 50) for row in batch) == layout.ids()
