"""With shuffle="node" and shard="blocks", a rank keeps to one share of the files."""

import random

import numpy as np
import pytest

import forebay as fb
from tests.data import blobs
from tests.ranks import datasets
from tests.ranks.datasets import KINDS, ids, loader
from tests.ranks.launch import flat
from tests.ranks.test_order import check_any_world, epochs, numbers, shape


def of_rank(steps, rank):
    return flat([step[rank] for step in steps])


def values(batch):
    return batch.tolist()


@pytest.mark.parametrize("kind", ["files", "images", "zip", "sequence", "csv", "tar"])
def test_node_gives_each_sample_once_and_resumes_on_any_ranks(tmp_path, kind):
    for seed in range(2):
        rng = random.Random(f"{kind} {seed}")
        counts, width = shape(rng, kind)
        dataset = datasets.write(tmp_path / str(seed), kind, counts, width)
        first, second = check_any_world(
            rng, dataset, list(range(sum(counts))), shuffle="node", seed=seed
        )
        assert numbers(first[:2]) != numbers(second[:2])


@pytest.mark.parametrize("count", [1, 2, 3, 5, 127, 128, 129, 1000])
def test_node_takes_any_number_of_samples(count):
    (steps,) = epochs(range(count), 7, key=values, shuffle="node")
    assert sorted(of_rank(steps, 0)) == list(range(count))


def test_node_keeps_the_promises_through_selections_and_joins(tmp_path):
    files = datasets.write(tmp_path / "files", "files", [120])
    odd = files.filter(lambda row: row["label"] % 2, columns=["label"])
    rng = random.Random(0)
    kept = [i for i in range(120) if i % datasets.LABELS % 2]
    check_any_world(rng, odd, kept, shuffle="node")
    check_any_world(rng, fb.concat([odd, files]), sorted([*kept, *range(120)]), shuffle="node")
    check_any_world(rng, fb.mix([odd, files], [0.3, 0.7]), shuffle="node")


@pytest.mark.parametrize(("world", "size"), [(8, 32), (8, 125), (2, 16)])
@pytest.mark.parametrize("form", ["plain", "mix", "endless"])
def test_a_node_keeps_to_a_well_mixed_share_whatever_the_epoch_and_the_seed(world, size, form):
    count = 500 * world * 4
    dataset = (
        fb.mix([range(count // 2), range(count // 2, count)]) if form == "mix" else range(count)
    )
    steps = {"batches_per_epoch": count // size // world} if form == "endless" else {}
    options = {"key": values, "shuffle": "node", **steps}
    first, second = epochs(dataset, size, world, 2, **options)
    (other_seed,) = epochs(dataset, size, world, seed=1, **options)
    for rank in range(world):
        share = of_rank(first, rank)
        assert of_rank(second, rank) != share
        for later in second, other_seed:
            assert len(set(of_rank(later, rank)) - set(share)) < 0.05 * len(share)
        assert np.bincount(np.array(share) * 10 // count).min() > len(share) / 15


def test_a_nodes_later_epochs_come_from_a_cache_that_could_not_hold_all(store, monkeypatch):
    blobs(store.root / "b", 512, 4000)
    monkeypatch.setenv("FOREBAY_CACHE_LIMIT", str(512 * 4096 // 5))
    with loader(fb.read_files("s3://b"), 8, shuffle="node", rank=3, world_size=8) as batches:
        for _ in range(3):
            assert sum(len(batch["path"]) for batch in batches) == 64
        assert 'shuffle="node"' not in str(batches.stats())
    assert store.count("gets") == 64


@pytest.mark.parametrize(("local", "advised"), [("1", True), ("8", False)])
def test_stats_advise_it_where_other_nodes_share_the_files(store, monkeypatch, local, advised):
    blobs(store.root / "b", 64)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", local)
    with loader(fb.read_files("s3://b"), 2, shuffle=True, rank=0, world_size=8) as batches:
        list(batches)
        assert ('shuffle="node"' in str(batches.stats())) == advised


@pytest.mark.parametrize("kind", KINDS)
def test_blocks_gives_each_rank_a_stretch_of_the_files_in_equal_steps(tmp_path, kind):
    for seed in range(2):
        rng = random.Random(f"blocks {kind} {seed}")
        counts, width = shape(rng, kind)
        dataset = datasets.write(tmp_path / str(seed), kind, counts, width)
        if seed:
            dataset = dataset.filter(lambda row: ids({k: [row[k]] for k in row})[0] % 5 > 0)
        (whole,) = epochs(dataset, 16, key=ids)
        world, size, states = rng.randint(2, 7), rng.randint(2, 6), []
        first, second = epochs(dataset, size, world, 2, states=states, key=ids, shard="blocks")
        assert flat([of_rank(first, rank) for rank in range(world)]) == of_rank(whole, 0)
        assert second == first and all(batch for step in first for batch in step)
        at = rng.randrange(max(1, len(first) - 2))
        (rest,) = epochs(dataset, size + 1, world, 1, states[at], key=ids, shard="blocks")
        for rank in range(world):
            assert of_rank(rest, rank) == of_rank(first[at + 1 :], rank)


def test_blocks_with_fewer_samples_than_ranks_and_with_drop_last():
    shares = [
        [batch.tolist() for batch in loader(range(count), 2, rank=rank, world_size=3, **options)]
        for count, options in [(2, {"uneven": True}), (11, {"drop_last": True})]
        for options in [options | {"shard": "blocks"}]
        for rank in range(3)
    ]
    assert shares == [[[0]], [[1]], [], [[0, 1]], [[4, 5]], [[8, 9]]]


def test_a_rank_fetches_only_its_own_blocks(store):
    datasets.write(store.root / "b", "parquet", [340] * 4, 20_000)
    dataset = fb.read_parquet("s3://b")
    with loader(dataset, 10, shard="blocks", rank=2, world_size=8) as batches:
        assert flat([ids(batch) for batch in batches]) == list(range(340, 510))
    assert store.count("bytes") < 1.1 * 170 * 20_000


def test_blocks_refuses_a_state_from_another_world_size_until_the_epoch_has_ended():
    states = []
    epochs(range(40), 5, 2, states=states, key=values, shard="blocks")
    three = loader(range(40), 5, shard="blocks", rank=0, world_size=3)
    with pytest.raises(fb.StateError, match="from 2 ranks, and there are now 3"):
        three.load_state_dict(states[1])
    alone = loader(range(40), 5, shard="blocks")
    alone.load_state_dict(states[1])
    with pytest.raises(fb.StateError, match="from 2 ranks, and there are now 1"):
        list(alone)
    with pytest.raises(fb.StateError, match="shard was 'blocks'"):
        loader(range(40), 5).load_state_dict(states[1])
    three.load_state_dict(states[-1])
    assert flat([batch.tolist() for batch in three]) == list(range(14))


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"shard": "blocks", "shuffle": True}, "file order"),
        ({"shard": "blocks", "batches_per_epoch": 2}, "batches_per_epoch"),
        ({"shard": "rows"}, "'batches' or 'blocks'"),
        ({"shuffle": "node", "sampler": fb.Balanced()}, "shuffle=True"),
        ({"group": "dp"}, "process group"),
    ],
)
def test_options_that_contradict_each_other_are_refused(options, words):
    with pytest.raises(fb.UsageError, match=words):
        loader(range(4), 2, **options)
