from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import forebay as fb
from tests.data import epoch, flat, loader, photos


def labelled(sizes):
    labels = np.repeat(np.arange(len(sizes)), sizes).tolist()
    return [{"id": n, "label": label, "name": f"n{label}"} for n, label in enumerate(labels)]


@pytest.mark.slow
@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.lists(st.integers(1, 30), min_size=4, max_size=7), st.integers(1, 5), st.integers(1, 2))
def test_per_label_deals_each_label_once_and_repeats_no_sample_early(sizes, k, ranks):
    rows, drawn = labelled(sizes), {label: [] for label in range(len(sizes))}
    loaders = [
        loader(rows, 2, shuffle=True, sampler=fb.PerLabel(k), rank=rank, world_size=ranks)
        for rank in range(ranks)
    ]
    for _ in range(8):
        steps = [list(each) for each in loaders]
        assert {len(each) for each in steps} == {len(loaders[0])}
        dealt = []
        for batch in flat(steps):
            assert batch["id"].shape[1:] == (k,)
            for ids, labels in zip(batch["id"].tolist(), batch["label"].tolist(), strict=True):
                assert labels == [rows[n]["label"] for n in ids] == [labels[0]] * k
                assert len(set(ids)) == min(k, sizes[labels[0]])
                dealt.append(labels[0])
                drawn[labels[0]] += ids
        assert sorted(dealt) == list(drawn)
    for label, ids in drawn.items():
        laps = [ids[at : at + sizes[label]] for at in range(0, len(ids), sizes[label])]
        assert all(len(set(lap)) == len(lap) for lap in laps)


def test_labels_of_1_3_and_100_samples_are_used_evenly_on_two_ranks():
    rows, options = labelled([1, 3, 100, 100]), {"shuffle": True, "world_size": 2}
    ranks = [loader(rows, 2, sampler=fb.PerLabel(4), rank=rank, **options) for rank in range(2)]
    ids = np.array([epoch(rank, "id") for _ in range(25) for rank in ranks])
    assert ids.shape == (50, 1, 2, 4)
    used = Counter(ids.ravel().tolist())
    assert used[0] == 100 and {used[1], used[2], used[3]} == {33, 34}
    assert [used[n] for n in range(4, 204)] == [1] * 200


def test_per_label_by_folder_shapes_every_value(store):
    photos(store.root / "pets")
    ds = fb.read_images("s3://pets", transform=fb.Resize((8, 12)))
    batch = next(iter(loader(ds, 2, shuffle=True, sampler=fb.PerLabel(5), num_workers=1)))
    assert batch["image"].shape == (2, 5, 3, 8, 12) and batch["label"].shape == (2, 5)
    by_path = {sample["path"]: sample["image"] for sample in ds}
    assert np.array_equal(batch["image"], [[by_path[path] for path in k] for k in batch["path"]])


def test_per_label_takes_any_column_and_never_has_a_label_twice_in_a_batch():
    sampler = fb.PerLabel(2, by="name")
    batches = loader(labelled([5] * 7), 3, shuffle=True, sampler=sampler, batches_per_epoch=40)
    names = epoch(batches, "name")
    assert all(len({a for a, b in batch if a == b}) == 3 for batch in names) and len(names) == 40


def test_balanced_draws_every_label_equally_often():
    batches = loader(labelled([2, 10, 78]), 9, sampler=fb.Balanced())
    assert Counter(flat(epoch(batches, "label"))) == {0: 30, 1: 30, 2: 30}
    assert epoch(batches, "id") != epoch(batches, "id")


@pytest.mark.parametrize("weights", [[0, 1, 3] * 1000, "weight"])
def test_weighted_draws_in_proportion(weights):
    rows = [{"kind": n % 3, "weight": [0, 1, 3][n % 3]} for n in range(3000)]
    drawn = Counter(flat(epoch(loader(rows, 500, sampler=fb.Weighted(weights)), "kind")))
    assert drawn.total() == 3000 and drawn[0] == 0 and 650 < drawn[1] < 850


@pytest.mark.parametrize("sampler", [fb.PerLabel(3), fb.Balanced(), fb.Weighted(range(1, 37))])
def test_samplers_resume_on_other_ranks_with_the_same_global_batches(sampler):
    def make(ranks, rank):
        options = {"shuffle": True, "sampler": sampler, "rank": rank, "world_size": ranks}
        return loader(labelled([3] * 12), 4 // ranks, **options)

    whole = make(1, 0)
    epoch(whole, "id")
    loop = iter(whole)
    next(loop)
    state, rest = whole.state_dict(), epoch(loop, "id")
    ranks = [make(2, rank) for rank in range(2)]
    for rank in ranks:
        rank.load_state_dict(state)
    assert [a + b for a, b in zip(*(epoch(rank, "id") for rank in ranks), strict=True)] == rest


def test_a_torch_sampler_supplies_this_ranks_indices_unchanged(monkeypatch):
    from torch.utils.data import DistributedSampler

    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    ours, theirs = (DistributedSampler(range(21), 2, 1) for _ in range(2))
    batches = loader(range(100, 121), sampler=ours)
    for number in (0, 1, 5):
        batches.set_epoch(number)
        theirs.set_epoch(number)
        assert flat(epoch(batches)) == [100 + n for n in theirs]
    assert len(batches) == 3


def test_a_torch_sampler_goes_round_under_batches_per_epoch():
    batches = loader(["a", "b", "c"], 2, sampler=[2, 0, 1], batches_per_epoch=2)
    assert ["".join(flat(epoch(batches))) for _ in range(2)] == ["cabc", "abca"]


@pytest.mark.parametrize(
    ("sampler", "message"),
    [
        (lambda: fb.PerLabel(2, by="species"), "no column: 'species'.*'label'"),
        (lambda: fb.Balanced(by="species"), "no column: 'species'"),
        (lambda: fb.PerLabel(2), "4 labels a batch, and there are only 3"),
        (lambda: fb.PerLabel(0), "k is 0"),
        (lambda: fb.Weighted([1, 2]), "2 weights for 6 samples"),
        (lambda: fb.Weighted([1, -2]), "number 1 is -2"),
        (lambda: fb.Weighted([1, float("nan")]), "number 1 is nan"),
        (lambda: fb.Weighted([0, 0]), "above zero"),
        (lambda: fb.Weighted("name"), "must be numbers"),
        (lambda: [0, 6], "index 6, and there are 6"),
        (lambda: [[0, 1]], "single indices"),
    ],
)
def test_a_sampler_that_cannot_work_says_why(sampler, message):
    with pytest.raises(fb.ForebayError, match=message):
        list(loader(labelled([2, 2, 2]), sampler=sampler()))
