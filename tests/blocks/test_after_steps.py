"""Selections and samplers choose by what the steps before them give."""

import random
from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import forebay as fb
from tests.data import epoch, flat, loader, photos
from tests.servers import write


def table(folder, **columns):
    pq.write_table(pa.table(columns), folder / "rows.parquet")
    return fb.read_parquet(folder / "rows.parquet")


def column(dataset, name):
    return [np.asarray(sample[name]).tolist() for sample in dataset]


def in_dollars(row):
    return {"price": row["price"] / 100}


@pytest.mark.parametrize("columns", [None, ["price"]])
@pytest.mark.parametrize("kind", ["map", "map_batches", "cache", "sequence"])
def test_a_filter_sees_what_a_function_before_it_gave(tmp_path, kind, columns):
    cents = table(tmp_path, price=[50, 250, 1200])
    dollars = {
        "map": lambda: cents.map(in_dollars),
        "map_batches": lambda: cents.map_batches(in_dollars),
        "cache": lambda: cents.map(in_dollars).cache("v1"),
        "sequence": lambda: fb.from_sequence(list(cents)).map(in_dollars),
    }[kind]()
    assert column(dollars.filter(lambda row: row["price"] > 2, columns), "price") == [2.5, 12.0]


def test_a_filter_sees_a_stacked_matrix(tmp_path):
    ds = table(tmp_path, a=[1, 2, 3], b=[1, 5, 1]).stack(x=["a", "b"])
    assert column(ds.filter(lambda row: row["x"].sum() > 3 and row["a"] < 3), "x") == [[2, 5]]


def test_a_filter_sees_decoded_images_and_decodes_only_if_it_asks_for_them(store):
    photos(store.root / "pets", 6)
    ds = fb.read_images("s3://pets", transform=fb.Resize((8, 8)))
    assert len(ds.filter(lambda sample: sample["label"] == 1)) == 2
    assert store.count("gets") == 0
    middle = np.median([sample["image"].mean() for sample in ds])
    assert len(ds.filter(lambda sample: sample.get("image").mean() > middle)) == 3


def test_a_column_that_a_map_drops_can_still_be_chosen_by(tmp_path):
    ds = table(tmp_path, price=[50, 250, 1200], shop=["a", "b", "b"])
    dollars = ds.map(in_dollars).filter(lambda row: row["shop"] == "b" and row["price"] < 5)
    assert list(dollars) == [{"price": 2.5}]
    pairs = ds.map(lambda row: (row["price"], 0))
    assert list(pairs.filter(lambda row: row["shop"] == "a")) == [(50, 0)]
    assert list(pairs.filter(lambda pair: pair[0] > 1000)) == [(1200, 0)]
    drawn = flat(batch[0].tolist() for batch in loader(pairs, 2, sampler=fb.PerLabel(1, "shop")))
    assert drawn == [[50], [250]]


def test_a_filter_leaves_a_bad_sample_to_the_loader(tmp_path):
    write(photos(tmp_path, 6), {"a/broken.jpg": b"no image"})
    ds = fb.read_images(tmp_path, fb.Resize((8, 8))).map(dict).filter(lambda s: s["label"] == 0)
    assert flat(epoch(loader(ds, on_error="skip"), "label")) == [0, 0]
    with pytest.raises(fb.SampleError, match=r"broken\.jpg"):
        list(loader(ds))


@pytest.mark.slow
@pytest.mark.parametrize("patients", [100, 2000])
@pytest.mark.parametrize("name", ["visit", "patient"])
def test_no_value_that_a_map_gives_is_in_two_parts(tmp_path, patients, name):
    ds = table(tmp_path, visit=[f"p{n // 4}_{n % 4}" for n in range(4 * patients)])
    named = ds.map(lambda row: {name: row["visit"].partition("_")[0]})
    train, test = (column(part, name) for part in named.split(0.8, 0.2, by=name))
    assert not set(train) & set(test)
    assert len(train) + len(test) == 4 * patients
    assert 0.1 < len(test) / (4 * patients) < 0.3


def test_a_map_that_leaves_the_column_alone_changes_neither_the_split_nor_the_draws(tmp_path):
    ds = table(tmp_path, patient=[n // 2 for n in range(6000)])
    calls = Counter()

    def noisy(row):
        calls["map"] += 1
        return {**row, "noise": random.random()}

    after = ds.map(noisy).split(0.9, 0.1, by="patient")[1].map(noisy)
    before = ds.split(0.9, 0.1, by="patient")[1].map(noisy).map(noisy)
    assert len(after) == len(before)
    assert calls["map"] < 1100
    for name in ("patient", "noise"):
        assert epoch(loader(after, 100), name) == epoch(loader(before, 100), name)


def test_a_rare_change_that_would_leak_is_stopped(tmp_path):
    ds = table(tmp_path, patient=list(range(6000)))
    train, test = (column(part, "patient") for part in ds.split(0.5, 0.5, by="patient"))
    alias = next(n for n in train if n % 6)  # Every sixth value is tried beforehand.
    merged = ds.map(lambda row: {"patient": test[0] if row["patient"] == alias else row["patient"]})
    with pytest.raises(fb.ForebayError, match=rf"split.*a map before it.*row {alias} of"):
        list(loader(merged.split(0.5, 0.5, by="patient")[0], 500))


@pytest.mark.parametrize("by_folder", [False, True])
def test_samplers_draw_by_the_labels_that_a_map_gives(tmp_path, by_folder):
    if by_folder:
        write(tmp_path, {f"{label}/rows.csv": "n\n" + "1\n" * 30 for label in "abcd"})
        ds = fb.read_csv(tmp_path, labels="folder")
    else:
        ds = table(tmp_path, label=[n // 30 for n in range(120)])
    coarse = ds.map(lambda row: {"label": int(row["label"] == 3)})
    assert sum(flat(epoch(loader(coarse, sampler=fb.Balanced()), "label"))) == 60
    assert epoch(loader(coarse, 2, sampler=fb.PerLabel(3)), "label") == [[[0] * 3, [1] * 3]]
    assert set(flat(epoch(loader(coarse, sampler=fb.Weighted("label")), "label"))) == {1}


def test_a_map_that_keeps_the_labels_opens_no_more_of_their_files(store):
    write(store.root / "rows", {f"{label:02}/rows.csv": "n\n" + "1\n" * 30 for label in range(60)})
    ds = fb.read_csv("s3://rows", labels="folder")
    expected = next(iter(loader(ds, 2, sampler=fb.PerLabel(3))))
    seen = []

    def noted(row):
        seen.append(row["label"])
        return row

    batch = next(iter(loader(ds.map(noted), 2, sampler=fb.PerLabel(3))))
    assert batch["label"].tolist() == expected["label"].tolist()
    assert len(seen) < 100


@pytest.mark.parametrize(
    "choose",
    [
        lambda ds: len(ds.filter(lambda row: row["n"] > 50)),
        lambda ds: len(ds.split(0.5, 0.5, by="n")[0]),
        lambda ds: list(loader(ds, sampler=fb.Balanced("n"))),
    ],
)
def test_choosing_by_what_a_random_step_gives_is_refused(tmp_path, choose):
    ds = table(tmp_path, n=list(range(100))).map(lambda row: {"n": random.randrange(100)})
    with pytest.raises(fb.ForebayError, match="random step"):
        choose(ds)


def test_a_label_that_is_made_one_hot_is_drawn_and_split_by_as_it_is_stored(tmp_path):
    ds = table(tmp_path, label=[0] * 30 + [1] * 5 + [2] * 5)
    one_hot = ds.map(lambda row: {"label": np.eye(3)[row["label"]]})
    drawn = flat(epoch(loader(one_hot, sampler=fb.Balanced(), batches_per_epoch=3), "label"))
    assert np.sum(drawn, 0).tolist() == [4, 4, 4]
    parts = [each.split(0.5, 0.5, by="label", seed=1)[0] for each in (ds, one_hot)]
    assert column(parts[0], "label") == np.argmax(column(parts[1], "label"), 1).tolist()
