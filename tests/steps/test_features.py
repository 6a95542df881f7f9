import json

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import torch
from pyarrow import parquet

import forebay as fb
from tests.data import flat
from tests.decoders.pictures import batches
from tests.servers import write

CITIES = ["Oslo", "Lima", None, "Oslo", "Bern", "Lima"]
TABLE = pa.table({"id": range(6), "city": CITIES, "age": [10, 20, 30, 40, None, 50.0]})


def values(dataset, name, **options):
    return np.concatenate([batch[name] for batch in batches(dataset, 4, **options)]).tolist()


@pytest.fixture(params=["csv", "parquet", "jsonl", "arrow", "frame", "dicts"])
def table(request, tmp_path):
    frame = TABLE.to_pandas()
    if request.param in ("frame", "dicts"):
        return fb.from_sequence(frame if request.param == "frame" else TABLE.to_pylist())
    path = tmp_path / f"a.{request.param}"
    writers = {
        "csv": lambda: frame.to_csv(path, index=False),
        "jsonl": lambda: frame.to_json(path, orient="records", lines=True),
        "parquet": lambda: frame.to_parquet(path),
        "arrow": lambda: frame.to_feather(path),
    }
    writers[request.param]()
    return fb.read(path)


def test_categories_are_sorted_and_a_null_gets_the_next_number(table):
    numbered = table.categorize(label="city")
    assert numbered.classes == numbered.categories["label"] == ["Bern", "Lima", "Oslo"]
    expected = [2, 1, 3, 2, 0, 1]
    replaced = table.categorize(city="city")
    assert values(numbered, "label") == values(numbered.select("label"), "label") == expected
    assert values(replaced, "city") == values(replaced.cache("v1"), "city") == expected
    assert values(fb.concat([replaced, replaced]), "city") == 2 * expected
    assert values(replaced.filter(lambda row: row["city"] == 1), "id") == [1, 5]
    assert numbered[1]["city"] == "Lima" and replaced.classes is None


def test_a_fill_counts_as_a_category(tmp_path):
    parquet.write_table(TABLE, tmp_path / "a.parquet")
    dataset = fb.read_parquet(tmp_path, fill_null={"city": "?"}).categorize(city="city")
    assert values(dataset, "city") == [3, 2, 0, 3, 1, 2] and dataset.categories["city"][0] == "?"


def test_another_vocabulary_never_gets_the_cached_numbers_of_the_first(tmp_path):
    parquet.write_table(TABLE, tmp_path / "a.parquet")
    for cities, expected in (["Oslo"], [0, 1, 1, 0, 1, 1]), (["Lima"], [1, 0, 1, 1, 1, 0]):
        dataset = fb.read_parquet(tmp_path).categorize(city="city", like={"city": cities})
        assert values(dataset, "city") == values(dataset.cache(), "city") == expected


def test_a_test_set_gets_the_training_sets_numbers_also_through_json(table):
    train = table.categorize(city="city").standardize("age")
    saved = json.loads(json.dumps({"categories": train.categories, "scales": train.scales}))
    test = fb.from_sequence(pd.DataFrame({"city": ["Oslo", "Rome"], "age": [30, 44.142136]}))
    for ready in (
        test.categorize(city="city", like=train).standardize("age", like=train),
        test.categorize(city="city", like=saved["categories"]).standardize(like=saved["scales"]),
    ):
        assert values(ready, "city") == [2, 3] and ready.categories == train.categories
        assert values(ready, "age") == pytest.approx([0, 1], abs=1e-6)
    with pytest.raises(fb.UsageError, match="like= has nothing for 'town'"):
        test.categorize(town="city", like=train)


def test_numbers_in_one_file_match_their_text_in_another():
    train = fb.from_sequence(pa.table({"zone": ["10", "7", "x"]})).categorize(zone="zone")
    test = fb.from_sequence(pa.table({"zone": [7, 10, 8]}))
    assert values(test.categorize(zone="zone", like=train), "zone") == [1, 0, 3]


def test_lists_and_lists_of_columns_give_multi_hot_vectors():
    rows = {
        "tags": [["b", "a"], [], None, ["c"]],
        "one": list("abab"),
        "two": ["c", None, "a", "c"],
    }
    dataset = fb.from_sequence(pa.table(rows)).categorize(tags="tags", both=["one", "two"])
    assert values(dataset, "tags") == [[1, 1, 0], [0, 0, 0], [0, 0, 0], [0, 0, 1]]
    assert values(dataset, "both") == [[1, 0, 1], [0, 1, 0], [1, 0, 0], [0, 1, 1]]
    words = fb.from_sequence(["a b", "b"]).map(lambda text: {"tags": text.split()})
    assert values(words.categorize(tags="tags"), "tags") == [[1, 1], [0, 1]]


def test_datasets_with_other_vocabularies_are_not_joined():
    parts = [fb.from_sequence(pa.table({"c": list(c)})).categorize(label="c") for c in ("ab", "bc")]
    with pytest.raises(fb.UsageError, match="like="):
        batches(fb.concat(parts))


@pytest.mark.parametrize("seed", range(3))
def test_standardize_equals_numpy_whatever_the_mean(tmp_path, seed):
    rng = np.random.default_rng(seed)
    stored = {
        "a": rng.normal(1e9, 2, 40_000),
        "b": rng.integers(0, 9, 40_000),
        "c": np.ones(40_000),
    }
    np.savez(tmp_path / "a.npz", v=(vectors := rng.normal(3, 2, (40_000, 2))), **stored)
    dataset = fb.read_numpy(tmp_path).standardize("a", "b", "c", "v").stack(x=["a", "b", "c", "v"])
    (batch,) = batches(dataset, 40_000)
    matrix = np.column_stack([*stored.values(), vectors])
    deviations = np.where(matrix.std(0), matrix.std(0), 1)
    assert batch["x"].dtype == np.float32
    assert np.allclose(batch["x"], (matrix - matrix.mean(0)) / deviations, atol=1e-4)


def test_scaled_values_are_the_same_wherever_they_are_worked_out(table):
    scaled = table.standardize("age", "id")
    late = table.map(dict).standardize("age", "id", like=scaled)
    for name in "age", "id":
        assert np.array_equal(values(scaled, name), values(late, name), equal_nan=True)
    assert np.isnan(scaled[4]["age"]) and scaled.filter(lambda row: row["id"] > 0).count() == 3


def test_text_cannot_be_standardized(table):
    with pytest.raises(fb.UsageError, match="cannot standardize 'city'"):
        table.standardize("city")


@pytest.mark.parametrize("dtype", ["int64", np.int64, torch.int64])
def test_stack_takes_a_type_and_loses_no_value_to_it(dtype):
    dataset = fb.from_sequence(pa.table({"a": [2**53 + 1, 1], "b": [3, 4], "c": [1, 0.5]}))
    assert values(dataset.stack(x=["a", "b"], dtype=dtype), "x") == [[2**53 + 1, 3], [1, 4]]
    with pytest.raises(fb.UsageError, match=r"'c' as int64: it is 0\.5 in row 1"):
        batches(dataset.stack(x=["a", "c"], dtype=dtype))


@pytest.mark.parametrize("seed", range(4))
def test_a_stratified_split_meets_its_fractions_and_new_files_move_few_samples(tmp_path, seed):
    sizes = dict(zip("abc", np.random.default_rng(seed).integers(10, 200, 3).tolist(), strict=True))
    write(tmp_path, {f"{c}/{n}": "" for c, size in sizes.items() for n in range(size)})

    def parts():
        dataset = fb.read_files(tmp_path, labels="folder")
        split = dataset.split(0.7, 0.2, 0.1, seed=seed, stratify="label")
        return [set(part.column("path")) for part in split]

    before = parts()
    assert sum(map(len, before)) == len(set().union(*before)) == sum(sizes.values())
    for part, fraction in zip(before, (0.7, 0.2, 0.1), strict=True):
        for name, size in sizes.items():
            assert abs(sum(path[0] == name for path in part) - fraction * size) <= 1
    write(tmp_path, {"a/new": ""})
    assert sum(len(old - new) for old, new in zip(before, parts(), strict=True)) <= 2


def test_a_stratified_split_keeps_groups_whole():
    patients = np.arange(600) // 3
    dataset = fb.from_sequence(pa.table({"patient": patients, "ill": patients % 10 == 0}))
    train, test = dataset.split(0.8, 0.2, by="patient", stratify="ill")
    assert not set(train.column("patient")) & set(test.column("patient"))
    assert (len(test), test.column("ill").sum()) == (120, 12)


@pytest.mark.slow
@pytest.mark.parametrize("make", [pa.Table.to_pandas, pl.from_arrow, lambda table: table])
def test_a_frame_gives_its_rows_and_workers_get_no_copy_of_it(make):
    dataset = fb.from_sequence(make(TABLE))
    assert (
        dataset[1] == {"id": 1, "city": "Lima", "age": 20} and dataset.columns == TABLE.column_names
    )
    assert flat(batch["city"] for batch in batches(make(TABLE))) == CITIES
    doubled = dataset.map(lambda row: {"id": 2 * row["id"]})
    assert values(doubled, "id", num_workers=2) == [0, 2, 4, 6, 8, 10]
    assert not dataset._plan().steps  # Only steps are sent to workers.


def test_a_pandas_frame_is_read_by_position_with_its_named_index_and_its_arrays():
    frame = pd.DataFrame({0: [np.ones(2), np.zeros(2)], "any": [1, "a"]}, index=[9, 4])
    dataset = fb.from_sequence(frame.rename_axis("id"))
    (batch,) = batches(dataset)
    assert (
        batch["id"].tolist() == [9, 4] and batch["0"].shape == (2, 2) and batch["any"] == [1, "a"]
    )
    assert fb.from_sequence(frame).columns == ["0", "any"]


@pytest.mark.parametrize("shuffle_bytes", [1, 10**9])
def test_slices_and_indices_take_what_they_would_of_a_list(tmp_path, shuffle_bytes):
    for part in range(4):
        pd.DataFrame({"id": range(25 * part, 25 * part + 25)}).to_csv(tmp_path / f"{part}.csv")
    table, ids = fb.read_csv(tmp_path).select("id"), np.arange(100)
    rng = np.random.default_rng(0)
    for dataset in table, fb.concat([table[:30], table[30:]]):
        for index in np.s_[:7, 20:60, -5:, ::-3, 10:90:7, [5, -1, 5], rng.random(100) < 0.3]:
            part = dataset[index] if isinstance(index, slice) else dataset.take(index)
            assert part.column("id").tolist() == [row["id"] for row in part] == ids[index].tolist()
            shuffled = values(part, "id", shuffle=True, shuffle_bytes=shuffle_bytes)
            assert sorted(shuffled) == sorted(ids[index]) and len(part) == len(shuffled)
    assert list(table[5:5]) == []
    with pytest.raises(fb.UsageError, match="no sample 100 among 100"):
        table.take([100])


@pytest.mark.parametrize("remote", [False, True])
def test_npy_files_are_read_side_by_side(store, remote):
    (folder := store.root / "b").mkdir()
    np.save(folder / "X.npy", x := np.arange(3000.0).reshape(1000, 3))
    np.save(folder / "y.npy", np.arange(1000))
    np.save(folder / "short.npy", np.arange(9))
    root = "s3://b" if remote else folder
    dataset = fb.read_numpy({"x": f"{root}/X.npy", "y": f"{root}/y.npy"})
    for shuffle in False, True, "global":
        (batch,) = batches(dataset, 1000, shuffle=shuffle)
        assert np.array_equal(batch["x"], x[batch["y"]]) and len(set(batch["y"])) == 1000
    assert dataset[7]["y"] == 7 and dataset.column("y").sum() == 499_500
    with pytest.raises(fb.FormatError, match=r"short\.npy.*'x' has 1000, 'y' has 9"):
        len(fb.read_numpy({"x": f"{root}/X.npy", "y": f"{root}/short.npy"}))


def test_categorize_reads_a_column_before_it_numbers_it():
    rows = fb.from_sequence([{"genre": "a", "tags": ["b"]}, {"genre": "c", "tags": ["a"]}])
    both = rows.categorize(genre="genre", tags=["genre", "tags"])
    assert values(both, "genre") == [0, 1] and values(both, "tags") == [[1, 1, 0], [1, 0, 1]]
    with pytest.raises(fb.UsageError, match="new name"):
        rows.categorize(genre="tags", tags="genre")


def test_whole_numbers_of_64_bits_are_not_rounded():
    ids = [n % 8 + 1 + (n % 2 << 63) for n in range(64)]
    rows = fb.from_sequence([{"id": each} for each in ids])
    assert values(rows, "id") == rows.column("id").tolist() == ids
    parts = [{row["id"] for row in part} for part in rows.split(0.5, 0.5, by="id")]
    assert all(part & set(ids[1::2]) for part in parts) and not parts[0] & parts[1]
