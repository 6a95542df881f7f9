"""What holds for every table, tried on the columnar formats."""

import json
import pickle
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pytest

import forebay as fb
from tests.formats.columnar.helpers import FORMS, batches, columns, python, reader, save

linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
PRELUDE = """
import json, re, sys, time, forebay as fb
def private():
    return 1024 * int(re.search(r"RssAnon:\\s+(\\d+)", open("/proc/self/status").read())[1])
"""


def run(script, *arguments):
    command = [sys.executable, "-c", PRELUDE + script, *map(str, arguments)]
    return json.loads(subprocess.check_output(command))


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(10))
def test_every_way_of_reading_gives_each_row_once(tmp_path, seed):
    rng, form, count = np.random.default_rng(seed), FORMS[seed % len(FORMS)], 0
    for part, rows in enumerate([*rng.choice([0, 1, 7, 900, 3000], rng.integers(1, 6)), 2]):
        ids = np.arange(count, count := count + int(rows))
        table = {"id": ids, "half": ids / 2, "text": pa.array(map(str, ids), pa.string())}
        save(tmp_path / f"part{part}", table, form, int(rng.integers(20, 1000)))
    dataset, size = reader(form)(tmp_path), int(rng.integers(50, 500))
    assert [row["id"] for row in dataset] == columns(dataset, size)["id"] == list(range(count))
    assert len(dataset) == dataset.count() == count
    assert pickle.loads(pickle.dumps(dataset))[-1]["id"] == count - 1
    for shuffle in True, "global":
        ranks = [{"rank": rank, "world_size": 2, "uneven": True} for rank in range(2)]
        found = [columns(dataset, size, shuffle=shuffle, **each) for each in ranks]
        assert sorted(id for each in found for id in each["id"]) == list(range(count))
        for each in found:
            assert each["text"] == [str(round(2 * half)) for half in each["half"]]
            assert each["text"] == list(map(str, each["id"]))


def test_a_global_shuffle_is_the_same_however_the_rows_are_stored(tmp_path):
    ids, orders = np.arange(3000), []
    for number, form in enumerate(FORMS):
        for part, some in enumerate(np.array_split(ids, number + 1)):
            save(tmp_path / form / f"part{part}", {"id": some}, form, 100 + number)
        orders.append(columns(reader(form)(tmp_path / form), 500, shuffle="global")["id"])
    with fb.Loader(ids, 3000, shuffle=True, output="numpy", num_workers=0) as loader:
        assert orders == [next(iter(loader)).tolist()] * len(FORMS)


@pytest.mark.parametrize("form", FORMS[:2])
def test_hive_folders_become_columns(tmp_path, form):
    for id, folder in enumerate(["year=2023/shop=007", "year=2024/shop=a%2Fb", "year=2024/shop=c"]):
        save(tmp_path / folder / "part", {"id": [2 * id, 2 * id + 1]}, form)
    dataset = reader(form)(tmp_path)
    assert dataset.columns == ["id", "year", "shop"]
    assert dataset[2] == {"id": 2, "year": 2024, "shop": "a/b"}
    assert columns(reader(form)(tmp_path, ["shop"])) == {
        "shop": ["007"] * 2 + ["a/b"] * 2 + ["c"] * 2
    }
    found = columns(dataset, shuffle=True)
    assert found["year"] == [2023 if id < 2 else 2024 for id in found["id"]]
    (batch,) = batches(dataset, 3, sampler=fb.PerLabel(2, by="shop"))
    assert batch["id"].tolist() == [[0, 1], [2, 3], [4, 5]]


def test_a_filter_on_a_hive_column_reads_only_the_rows_that_pass(tmp_path):
    for year in 2023, 2024:
        path = save(tmp_path / f"year={year}" / "part", {"id": [year] * 100}, "parquet")
        if year == 2023:
            data = path.read_bytes()
            path.write_bytes(data[:4] + bytes(40) + data[44:])
    dataset = fb.read_parquet(tmp_path)
    recent = dataset.filter(lambda row: row["year"] > 2023, columns=["year"])
    assert columns(recent, shuffle=True)["id"] == [2024] * 100
    with pytest.raises(fb.FormatError, match="year=2023"):
        columns(dataset)


def test_a_null_hive_value_is_a_null(tmp_path):
    for id, year in enumerate(["1", "__HIVE_DEFAULT_PARTITION__"]):
        save(tmp_path / f"year={year}" / "part", {"id": [id]}, "parquet")
    assert [row["year"] for row in fb.read_parquet(tmp_path)] == [1, None]
    assert columns(fb.read_parquet(tmp_path, fill_null=-1))["year"] == [1, -1]


@pytest.mark.parametrize("shuffle", [False, "global"])
@pytest.mark.parametrize("form", FORMS[:2])
def test_a_null_is_nan_or_none_or_an_error_that_names_the_mend(tmp_path, form, shuffle):
    table = {
        "id": [0, 1],
        "count": [5, None],
        "flag": [None, True],
        "x": [None, 0.5],
        "s": [None, "a"],
    }
    path = save(tmp_path / "a", table, form)

    def read(names=None, **options):
        found = columns(reader(form)(path, names, **options), shuffle=shuffle)
        return {
            name: [each[found["id"].index(id)] for id in (0, 1)] for name, each in found.items()
        }

    assert read(["id", "x", "s"]) == {"id": [0, 1], "x": [None, 0.5], "s": [None, "a"]}
    with pytest.raises(fb.FormatError, match=r"'count' is null in row 1 of .*/a\..*fill_null="):
        read(["id", "count"])
    assert read(fill_null=0) == table | {"count": [5, 0], "flag": [False, True], "x": [0, 0.5]}
    assert read(["id", "count", "s"], fill_null={"count": -1, "s": ""})["s"] == ["", "a"]
    with pytest.raises(fb.ForebayError, match=r"'count' cannot hold.*types=\{'count': float"):
        read(fill_null=0.5)
    with pytest.raises(fb.ForebayError, match="fill_null names no column: 'Count'"):
        read(fill_null={"Count": 0})


@pytest.mark.parametrize("form", FORMS[:2])
def test_stack_makes_one_float32_matrix(tmp_path, form):
    rng = np.random.default_rng(0)
    table = {name: rng.random(50) for name in "abcd"} | {
        "n": [None, *range(49)],
        "flag": rng.random(50) < 0.5,
        "pair": pa.FixedSizeListArray.from_arrays(np.arange(100, dtype=np.int8), 2),
        "id": range(50),
        "text": ["a"] * 50,
    }
    dataset = reader(form)(save(tmp_path / "a", table, form, 20))
    names = ["b", "c", "d", "a", "n", "pair", "flag"]
    stacked = dataset.stack(x=names)
    parts = [np.array(pa.table(table)[name].to_pylist(), np.float32) for name in names]
    assert stacked.columns == ["x", "id", "text"]
    for batch in batches(stacked, 16, shuffle=True):
        np.testing.assert_array_equal(batch["x"], np.column_stack(parts)[batch["id"]], strict=True)
        assert batch["x"].flags.c_contiguous and batch["x"].flags.writeable
    assert python(stacked[7]["x"]) == python(np.column_stack(parts)[7])
    with pytest.raises(fb.ForebayError, match="cannot stack 'text'"):
        batches(dataset.stack(x=["a", "text"]))
    with pytest.raises(fb.ForebayError, match="stack names no column: 'e'"):
        batches(dataset.stack(x=["e"]))


@pytest.mark.parametrize("form", FORMS[:2])
def test_a_folder_label_never_replaces_a_stored_one(tmp_path, form):
    for name in "ab":
        save(tmp_path / name / "part", {"id": [1], "label": [7]}, form)
    with pytest.raises(fb.FormatError, match="has a column 'label' already"):
        _ = reader(form)(tmp_path, labels="folder").columns
    assert columns(reader(form)(tmp_path, ["id"], labels="folder")) == {
        "id": [1, 1],
        "label": [0, 1],
    }
    with pytest.raises(fb.ForebayError, match=r"names no column: 'ID'.*'id', 'label'"):
        _ = reader(form)(tmp_path, ["ID"]).columns


@pytest.mark.parametrize("form", ["parquet", "stream"])
@pytest.mark.parametrize("options", [{}, {"sampler": fb.PerLabel(2)}])
def test_a_file_that_changes_while_it_is_read_is_an_error(tmp_path, form, options):
    for name in "ab":
        save(tmp_path / name / "part", {"id": np.arange(10_000)}, form)
    dataset = reader(form)(tmp_path, labels="folder")
    with fb.Loader(dataset, 2, output="numpy", num_workers=0, **options) as loader:
        next(iter(loader))
        save(tmp_path / "a" / "part", {"id": [1]}, form)
        with pytest.raises(fb.SourceError, match=r"a/part.* has changed"):
            for _ in range(5):
                list(loader)
    assert len(reader(form)(tmp_path)) == 10_001


@pytest.mark.slow
def test_processes_that_read_one_table_at_once_fetch_each_row_group_once(store):
    values = np.random.default_rng(0).random(400_000)
    size = save(store.root / "data" / "a", {"x": values}, "parquet", 50_000).stat().st_size
    script = """
loader = fb.Loader(fb.read_parquet("s3://data"), 4096, shuffle=True, seed=int(sys.argv[1]),
                   output="numpy")
print(sum(batch["x"].sum() for _ in range(2) for batch in loader))
"""
    commands = [[sys.executable, "-c", PRELUDE + script, str(seed)] for seed in range(3)]
    jobs = [subprocess.Popen(command, stdout=subprocess.PIPE) for command in commands]
    assert [float(job.communicate()[0]) for job in jobs] == pytest.approx([2 * values.sum()] * 3)
    assert size * 0.9 < store.count("bytes") < size * 1.1


@pytest.mark.slow
@linux
@pytest.mark.parametrize("cache_limit", ["1GB", "1MB"])
def test_memory_does_not_grow_with_the_shards_that_have_been_read(tmp_path, cache_limit):
    first = save(tmp_path / "part000", {"x": [bytes(1000)] * 1000}, "parquet")
    for number in range(1, 200):
        (tmp_path / f"part{number:03d}.parquet").hardlink_to(first)
    script = """
fb.configure(memory_limit="32MB", cache_limit=sys.argv[2])
dataset = fb.read_parquet(sys.argv[1])
loader = fb.Loader(dataset, 1000, shuffle=True, shuffle_bytes="8MB", output="numpy")
used = []
for epoch in range(3):
    for batch in loader:
        used.append(private())
        time.sleep(0.2 * (len(used) % 200 == 40))  # The look-ahead runs as far as it will.
print(json.dumps(used))
"""
    used = run(script, tmp_path, cache_limit)
    print([u >> 20 for u in used[::20]])
    assert len(used) == 600  # Each is 1 MB once decoded.
    assert max(used) - max(used[:50]) < 32e6


@linux
def test_a_billion_rows_start_and_resume_with_no_array_for_them(tmp_path):
    np.lib.format.open_memmap(tmp_path / "a.npy", "w+", np.uint8, (10**9,))  # A hole on the disk.
    script = """
sizes = []
for shuffle in True, "global":
    first, second = (
        fb.Loader(fb.read_numpy(sys.argv[1]), 64, shuffle=shuffle, output="numpy") for _ in "ab"
    )
    next(iter(first))
    second.load_state_dict(first.state_dict())
    sizes += [len(next(iter(second))["data"]), len(second)]
print(json.dumps([sizes, private()]))
"""
    sizes, private = run(script, tmp_path)
    assert sizes == [64, 10**9 // 64] * 2
    assert private < 150e6
