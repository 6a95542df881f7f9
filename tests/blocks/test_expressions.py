"""A pyarrow expression keeps what pyarrow keeps, and the blocks that it rules out are not read."""

import datetime as dt
import pickle
import random

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyarrow.compute import field
from pyarrow.csv import write_csv

import forebay as fb
from tests.data import epoch, flat, loader, photos

DAY = dt.datetime(2026, 1, 1, tzinfo=dt.UTC)


def table(rng, ids):
    def some(values):
        return [
            None if rng.random() < 0.1 and i % 200 < 100 else v
            for i, v in zip(ids, values, strict=True)
        ]

    return pa.table(
        {
            "id": ids,
            "n": pa.array(some([i // 30 for i in ids]), pa.int32()),
            "x": pa.array(some([i / 100 + rng.random() for i in ids]), pa.float64()),
            "lang": pa.array(some(["de", "en", "fr", "id"][i // 70 % 4] for i in ids), pa.string()),
            "at": pa.array(
                some([DAY + dt.timedelta(hours=i) for i in ids]), pa.timestamp("us", "UTC")
            ),
            "a b": [i % 2 == 0 for i in ids],
        }
    )


def term(rng):
    return rng.choice(
        [
            field("id") < rng.randrange(600),
            field("n") == rng.randrange(20),
            field("n") != rng.randrange(20),
            field("n").isin([2, 11]),
            field("n") * 2 > field("x"),
            field("x") >= rng.uniform(0, 6),
            field("lang") == rng.choice(["en", "id"]),
            field("lang").isin(["de", "fr"]),
            field(rng.choice(["n", "x", "lang"])).is_null(),
            field("at") > DAY + dt.timedelta(hours=rng.randrange(600)),
            field("a b"),
            field("part") == rng.randrange(3),
        ]
    )


def expression(rng, depth=2):
    if not depth or rng.random() < 0.3:
        return term(rng)
    left, right = expression(rng, depth - 1), expression(rng, depth - 1)
    return rng.choice([left & right, left | right, ~left])


@pytest.mark.slow
def test_any_expression_keeps_the_rows_that_pyarrow_keeps(tmp_path):
    rng = random.Random(0)
    parts = []
    for part in range(3):
        rows = table(rng, list(range(200 * part, 200 * part + 200)))
        (tmp_path / f"part={part}").mkdir()
        pq.write_table(rows, tmp_path / f"part={part}" / "a.parquet", row_group_size=25)
        parts.append(rows.append_column("part", pa.array([part] * 200)))
    whole = pa.concat_tables(parts)
    dataset = fb.read_parquet(tmp_path)
    for number in range(150):
        chosen = expression(rng)
        if not (expected := whole.filter(chosen)["id"].to_pylist()):
            with pytest.raises(fb.UsageError, match="leaves no samples"):
                dataset.filter(chosen).count()
            continue
        options = {"shuffle": True, "shuffle_bytes": 5000} if number % 5 == 0 else {}
        found = flat(epoch(loader(dataset.filter(chosen).select("id"), 64, **options), "id"))
        assert sorted(found) == expected, chosen


@pytest.mark.parametrize("joined", [False, True])
def test_row_groups_that_cannot_pass_are_not_fetched(store, joined):
    (store.root / "b").mkdir()
    ids = np.arange(20_000)
    rows = pa.table({"id": ids, "day": ids // 500 % 10, "x": [random.randbytes(500) for _ in ids]})
    pq.write_table(rows, store.root / "b" / "a.parquet", row_group_size=500)
    dataset = fb.read_parquet("s3://b")
    dataset = fb.concat([dataset]) if joined else dataset
    kept = flat(epoch(loader(dataset.filter(field("day") == 3), 100, shuffle=True), "id"))
    assert sorted(kept) == ids[ids // 500 % 10 == 3].tolist()
    assert store.count("bytes") < 0.12 * (store.root / "b" / "a.parquet").stat().st_size
    assert store.count("gets") < 20


def test_hive_folders_that_cannot_pass_are_not_parsed(tmp_path, monkeypatch):
    monkeypatch.setattr("forebay.formats.text.sample.SMALL_BYTES", 0)
    for year in 2024, 2025:
        (folder := tmp_path / f"year={year}").mkdir()
        write_csv(pa.table({"id": np.arange(100_000)}), folder / "a.csv")
    damaged = tmp_path / "year=2025" / "a.csv"
    damaged.write_text(damaged.read_text().replace("\n50000\n", "\nfifty\n"))
    dataset = fb.read_csv(tmp_path)
    assert dataset.filter((field("year") == 2024) & (field("id") < 7)).count() == 7
    with pytest.raises(fb.FormatError, match="fifty"):
        dataset.filter(field("id") < 7).count()


def test_statistics_are_not_used_for_a_column_that_is_changed_or_filled(tmp_path):
    rows = pa.table({"id": range(6), "n": [1, None, 1, 5, 5, 5], "x": [1, np.nan, 1, 2, 2, 2]})
    pq.write_table(rows, tmp_path / "a.parquet", row_group_size=3)
    filled = fb.read_parquet(tmp_path, fill_null={"n": 5})
    assert filled.filter(field("n") == 5).column("id").tolist() == [1, 3, 4, 5]
    shifted = filled.map(lambda row: {**row, "n": row["n"] + 10})
    assert shifted.filter(field("n") == 11).column("id").tolist() == [0, 2]
    as_text = fb.read_parquet(tmp_path, types={"id": str})
    assert as_text.filter(field("id") == "4").column("id") == ["4"]
    assert filled.filter(field("x").is_nan()).column("id").tolist() == [1]


def test_it_filters_files_and_survives_a_pickle(tmp_path):
    dataset = fb.read_images(photos(tmp_path)).filter(field("label") == 1)
    assert {sample["path"][0] for sample in pickle.loads(pickle.dumps(dataset))} == {"b"}


@pytest.mark.parametrize(
    "wrong", [field("age") > 1, (field("id") > 1) & (field("age") > 1), field("id") == "a"]
)
def test_an_unknown_column_or_a_wrong_type_is_named(tmp_path, wrong):
    pq.write_table(pa.table({"id": range(6)}), tmp_path / "a.parquet")
    with pytest.raises(fb.UsageError, match=r"filter\(.*columns"):
        fb.read_parquet(tmp_path).filter(wrong).count()


def test_a_pickled_filter_is_not_judged_again(tmp_path):
    log = tmp_path / "log"

    def is_even(number):
        with log.open("a") as lines:
            lines.write(".")
        return number % 2 == 0

    dataset = fb.from_sequence(range(1000)).filter(is_even)
    assert len(dataset) == 500
    judged = log.stat().st_size
    copy = pickle.loads(pickle.dumps(pickle.loads(pickle.dumps(dataset))))
    assert (len(copy), copy[499]) == (500, 998)
    assert log.stat().st_size == judged
