"""Draws by label from a folder of files for each."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest

import forebay as fb
from tests.formats.columnar.helpers import FORMS, blobs, python, reader, save

PROJECT = Path(__file__).parents[3]


def draws(dataset, labels, k, epochs=1, **options):
    options = {"shuffle": True, "output": "numpy", "num_workers": 0} | options
    with fb.Loader(dataset, labels, sampler=fb.PerLabel(k), **options) as loader:
        return [python(batch) for _ in range(epochs) for batch in loader]


@pytest.mark.parametrize("form", FORMS)
def test_labels_by_folder_draw_what_a_stored_label_draws(store, form):
    rng, count, parts = np.random.default_rng(0), 0, []
    for label, files in enumerate([[3], [0, 20, 0, 9], [40, 1], [17]]):
        for number, rows in enumerate(files):
            table = blobs(rows, 20, count).cast(pa.schema({"id": "int64", "blob": "binary"}))
            table = table.append_column("text", table["id"].cast("string"))
            table = table.append_column("x", [rng.random(rows, np.float32)])
            save(store.root / "data" / f"{label}" / f"{number}", table, form, 6)
            parts.append(table.append_column("label", [np.full(rows, label)]))
            count += rows
    stored = fb.read_parquet(save(store.root / "one", pa.concat_tables(parts), "parquet"))
    expected = draws(stored, 2, 8, epochs=3)
    for source in store.root / "data", "s3://data":
        assert draws(reader(form)(source, labels="folder"), 2, 8, epochs=3) == expected


def test_labels_whose_files_store_a_column_differently_share_a_batch(tmp_path):
    save(tmp_path / "a" / "a", {"x": pa.array([1, 2], "int8"), "s": ["a", "b"]})
    save(tmp_path / "b" / "a", {"s": pa.array(["c", ""], "large_string"), "x": [2**40, 4]})
    save(tmp_path / "c" / "a", {"x": [5, None], "s": [None, "f"]})
    dataset = fb.read_arrow(tmp_path, labels="folder", fill_null={"x": 0})
    (batch,) = draws(dataset, 3, 2, shuffle=False)
    assert batch["x"] == [[1, 2], [2**40, 4], [5, 0]]
    assert batch["s"] == [["a", "b"], ["c", ""], [None, "f"]]


def test_the_damaged_file_among_a_batchs_labels_is_named(tmp_path):
    for label in "abc":
        path = save(tmp_path / label / "a", {"text": ["first", "second"]})
        if label == "b":
            path.write_bytes(path.read_bytes().replace(b"first", b"\xffirst"))
    with pytest.raises(fb.FormatError, match=r"b/a\.arrow"):
        draws(fb.read_arrow(tmp_path, labels="folder"), 3, 2)


def test_a_label_with_no_rows_is_named(tmp_path):
    for label, rows in ("a", 2), ("b", 0):
        save(tmp_path / label / "a", {"id": np.arange(rows)})
    with pytest.raises(fb.ForebayError, match=r"b/a\.arrow has no rows"):
        draws(fb.read_arrow(tmp_path, labels="folder"), 2, 2)


@pytest.mark.parametrize("form", ["stream", "file"])
def test_the_first_batch_fetches_from_few_labels(store, form):
    for label in range(300):
        save(store.root / "data" / f"{label:03d}" / "a", {"id": [label] * 50}, form, 10)
    dataset = fb.read_arrow("s3://data", labels="folder")
    with fb.Loader(dataset, 2, sampler=fb.PerLabel(4), output="numpy", num_workers=0) as loader:
        assert next(iter(loader))["id"].tolist() == [[0] * 4, [1] * 4]
        assert store.count("gets") < 200


def test_a_streams_offsets_are_found_once_a_machine(store):
    size = save(store.root / "data" / "a" / "a", blobs(2000, 2000), rows=20).stat().st_size
    requests = []
    for seed in 0, 1:
        store.reset()
        with fb.Loader(
            fb.read_arrow("s3://data", ["id"], labels="folder"),
            1,
            seed=seed,
            shuffle=True,
            sampler=fb.PerLabel(2),
            output="numpy",
        ) as loader:
            assert len(list(loader)) == 1
        requests.append(store.count("gets"))
        assert store.count("bytes") < size / 10
    assert requests[0] > 100 and requests[1] < 15


def test_5000_labels_need_few_file_descriptors(tmp_path):
    first = save(tmp_path / "0" / "a", {"id": [1, 2]})
    for label in range(1, 5000):
        (tmp_path / str(label)).mkdir()
        (tmp_path / str(label) / "a.arrow").hardlink_to(first)
    script = """
import resource, sys, forebay as fb
resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
dataset = fb.read_arrow(sys.argv[1], labels="folder")
batches = list(fb.Loader(dataset, 16, shuffle=True, sampler=fb.PerLabel(2), output="numpy"))
print(len({label for batch in batches for label in batch["label"].ravel()}))
"""
    assert subprocess.check_output([sys.executable, "-c", script, tmp_path]).strip() == b"5000"


def test_the_example_trains_on_data_of_its_own():
    command = [sys.executable, PROJECT / "examples" / "labels.py"]
    lines = subprocess.check_output(command, text=True).splitlines()
    assert "(16, 32, 3, 112, 112)" in lines[1]
    losses = [float(line.split()[-1]) for line in lines[2:]]
    assert losses[-1] < losses[0]
