"""Seeded properties of the order, with each rank a loader that is given its rank outright."""

import json
import random
import shutil
from collections import Counter

import numpy as np
import pytest

import forebay as fb
from tests.formats.converted.samples import FILES
from tests.ranks import datasets
from tests.ranks.datasets import KINDS, LABELS, ids, loader

pytestmark = pytest.mark.filterwarnings("ignore:The shuffle draws on few places")
SHUFFLES = [False, True, "global"]


def samples(batch):
    """Each sample with whatever a random step has made of it."""
    drawn = [name for name in ("image", "drawn") if name in batch]
    numbers = ids(batch)
    values = [np.reshape(batch[name], (len(numbers), -1)) for name in drawn]
    return [(i, *(v[at].tobytes() for v in values)) for at, i in enumerate(numbers)]


def epochs(dataset, size, world=1, count=1, state=None, states=None, key=samples, **options):
    """For each epoch and step, the ranks' batches. `states` gets the one after each step."""
    found, saved = [], []
    for rank in range(world):
        with loader(dataset, size, rank=rank, world_size=world, **options) as each:
            if state is not None:
                each.load_state_dict(json.loads(json.dumps(state)))
            found.append([])
            saved.append([])
            for _ in range(count):
                found[-1].append([])
                for batch in each:
                    found[-1][-1].append(key(batch))
                    if states is not None:
                        saved[-1].append(each.state_dict())
                assert state is not None or len(each) == len(found[-1][-1])
    assert all(some == saved[0] for some in saved), "the ranks' states differ"
    if states is not None:
        states += saved[0]
    return [list(zip(*ranks, strict=True)) for ranks in zip(*found, strict=True)]


def together(steps):
    return [sorted(sample for batch in step for sample in batch) for step in steps]


def numbers(steps):
    return sorted(sample[0] for step in together(steps) for sample in step)


def shape(rng, kind):
    """Rows wide enough for a table to have many lanes and windows."""
    if kind not in datasets.TABLES:
        return [rng.randint(50, 110)], 0
    counts = [rng.choice([0, 1, 3, 20, 45]) for _ in range(rng.choice([0, 2, 9]))]
    return [rng.randint(50, 110), *counts], rng.choice([8, 3000, 9000])


def check_any_world(rng, dataset, expected=None, key=samples, width=None, **options):
    """Give the epochs as one rank has them."""
    width = width or rng.choice([12, 14, 16, 20, 24])
    worlds = [world for world in range(2, 9) if width % world == 0 and width > world]
    alone = epochs(dataset, width, count=2, key=key, **options)
    world, states = rng.choice(worlds), []
    shared = epochs(dataset, width // world, world, 2, states=states, key=key, **options)
    for one, many in zip(alone, shared, strict=True):
        assert together(one)[:-2] == together(many)[:-2]
        assert sorted(sum(together(one), [])) == sorted(sum(together(many), []))  # noqa: RUF017
        assert all(len(batch) for step in many for batch in step)
        assert expected is None or numbers(many) == expected
    # On another size, from the steps that every size has alike.
    at, world = rng.randrange(max(1, len(alone[0]) - 2)), rng.choice([1, *worlds])
    rest, following = epochs(dataset, width // world, world, 2, states[at], key=key, **options)
    assert together(rest)[:-2] == together(alone[0])[at + 1 : -2]
    assert numbers(rest) == numbers(shared[0][at + 1 :])
    assert together(following)[:-2] == together(alone[1])[:-2]
    return alone


@pytest.mark.parametrize("shuffle", SHUFFLES)
@pytest.mark.parametrize("kind", KINDS)
def test_every_reader_gives_each_sample_once_in_the_same_steps_on_any_ranks(
    tmp_path, kind, shuffle
):
    for seed in range(3 if shuffle is True and kind in datasets.TABLES else 1):
        rng = random.Random(f"{kind} {shuffle} {seed}")
        counts, width = shape(rng, kind)
        dataset = datasets.write(tmp_path / str(seed), kind, counts, width)
        options = {"shuffle": shuffle, "seed": seed, "shuffle_bytes": rng.choice(["3MB", "1GB"])}
        first, second = check_any_world(rng, dataset, list(range(sum(counts))), **options)
        assert (list(map(numbers, zip(first))) != list(map(numbers, zip(second)))) == bool(shuffle)


@pytest.mark.parametrize(
    ("read", "name"), [(fb.read_litdata, "litdata/arrow"), (fb.read_beton, "beton/jpeg.beton.gz")]
)
def test_converted_files_are_shared_among_ranks_too(tmp_path, monkeypatch, read, name):
    import gzip

    source = FILES / name
    if source.is_file():
        (source := tmp_path / "a.beton").write_bytes(gzip.decompress((FILES / name).read_bytes()))

    def key(batch):
        return [(repr(row),) for row in zip(*batch.values(), strict=True)]

    dataset = read(source)
    (alone,) = epochs(dataset, 4, shuffle=True, key=key)
    assert len(set(numbers(alone))) == len(dataset)
    (shared,) = epochs(dataset, 2, 2, shuffle=True, key=key)
    assert numbers(shared) == numbers(alone)
    assert together(shared)[:-2] == together(alone)[:-2]


def draw(sample):
    return {**sample, "drawn": random.random() + np.random.random()}


STEPS = {
    "take": lambda ds, other: (ds.take(61), range(61)),
    "filter": lambda ds, other: (ds.filter(lambda row: row["id"] % 2), range(1, 150, 2)),
    "split": lambda ds, other: (part := ds.split(0.7, 0.3)[0], [row["id"] for row in part]),
    "concat": lambda ds, other: (fb.concat([ds, other]), [*range(150), *range(40)]),
    "mix": lambda ds, other: (fb.mix([ds, other], weights=[1, 2]), None),
    "select": lambda ds, other: (ds.select("id"), range(150)),
    "stack": lambda ds, other: (ds.stack(drawn=["label"]), range(150)),
    "map": lambda ds, other: (ds.map(draw), range(150)),
    "map_batches": lambda ds, other: (
        ds.map_batches(lambda b: {**b, "drawn": -b["id"]}),
        range(150),
    ),
    "cache": lambda ds, other: (ds.select("id").cache().map(draw), range(150)),
}


@pytest.mark.parametrize("step", STEPS)
def test_every_step_keeps_the_order_and_its_random_values_on_any_ranks(tmp_path, step):
    rng = random.Random(step)
    first = datasets.write(tmp_path / "a", "csv", [100, 0, 3, 47], 2000)
    dataset, expected = STEPS[step](first, datasets.write(tmp_path / "b", "parquet", [40]))
    check_any_world(rng, dataset, expected and sorted(expected), shuffle=True)


@pytest.mark.parametrize("kind", ["images", "arrow", "csv"])
@pytest.mark.parametrize(
    "sampler", [fb.PerLabel(3), fb.Balanced(), fb.Weighted(np.arange(90) % 4)], ids=repr
)
def test_every_sampler_draws_the_same_steps_on_any_ranks(tmp_path, kind, sampler):
    dataset = datasets.write(tmp_path / "a", kind, [60, 30])
    rng, by_label = random.Random(f"{kind} {sampler}"), isinstance(sampler, fb.PerLabel)
    first, _ = check_any_world(
        rng, dataset, width=4 if by_label else None, sampler=sampler, shuffle=True
    )
    labels = Counter(i % LABELS for i in numbers(first))
    assert not by_label or labels == dict.fromkeys(range(LABELS), 3)


@pytest.mark.parametrize("kind", ["csv", "tar", "parquet", "images"])
def test_an_endless_stream_has_the_same_steps_on_any_ranks(tmp_path, kind):
    dataset = datasets.write(tmp_path / "a", kind, [30, 20, 25, 0, 31], 5000)
    options = {"shuffle": True, "batches_per_epoch": 5}
    states = []
    alone = list(map(together, epochs(dataset, 24, count=3, **options)))
    assert list(map(together, epochs(dataset, 8, 3, 3, states=states, **options))) == alone
    rest, last = epochs(dataset, 6, 4, 2, states[6], **options)
    assert [together(rest), together(last)] == [alone[1][2:], alone[2]]


@pytest.mark.parametrize("kind", ["sequence", "parquet"])
def test_ranks_have_equal_steps_and_no_repeats_or_are_told_before_the_first(tmp_path, kind):
    rng, refused = random.Random(kind), 0
    for trial in range(25):
        count, size, world = rng.randint(1, 30), rng.choice([1, 1, 2, 3, 5]), rng.randint(1, 8)
        dataset = datasets.write(tmp_path / str(trial), kind, [count], 20_000)
        (kept,) = epochs(dataset, size, world, shuffle=True, drop_last=True)
        assert len(set(numbers(kept))) == count - count % (size * world)
        assert all(len(batch) == size for step in kept for batch in step)
        steps = -(-count // (size * world))
        if count >= steps * world:
            (whole,) = epochs(dataset, size, world, shuffle=True)
            assert numbers(whole) == list(range(count))
            assert len(whole) == steps
            assert all(0 < len(batch) <= size for step in whole for batch in step)
            continue
        refused, seen = refused + 1, []
        for rank in range(world):
            options = {"shuffle": True, "rank": rank, "world_size": world}
            with pytest.raises(fb.ForebayError, match=r"drop_last=True.*uneven=True"):
                next(iter(loader(dataset, size, **options)))
            batches = list(each := loader(dataset, size, uneven=True, **options))
            assert len(batches) == len(each)
            seen += [i for batch in batches for i in ids(batch)]
        assert sorted(seen) == list(range(count))
    assert refused


@pytest.mark.parametrize("kind", ["images", "csv", "tar"])
def test_batches_owe_nothing_to_the_place_the_cache_or_the_workers(
    tmp_path, store, cache_dir, kind
):
    local = datasets.write(tmp_path / "a", kind, [40, 0, 25, 30], 3000).map(draw)
    shutil.copytree(tmp_path / "a", store.root / "bucket" / "b")
    remote = datasets.read("s3://bucket/b", kind).map(draw)
    expected = epochs(local, 8, 2, 2, shuffle=True)
    assert epochs(remote, 8, 2, 2, shuffle=True, num_workers=2) == expected  # A cold cache.
    assert epochs(remote, 8, 2, 2, shuffle=True) == expected
    assert epochs(local, 8, 2, 2, shuffle=True, seed=1) != expected
