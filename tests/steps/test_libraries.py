"""`from_sequence` with the real Hugging Face, Lance and Deep Lake libraries."""

import importlib.util
import random
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from PIL import Image

import forebay as fb

ROWS = 20
# Deep Lake's binary reports its use to an address that is built in, so it runs with no network.
NO_NETWORK = ["unshare", "--map-root-user", "--net"]


def batches(dataset, **options):
    options = {"shuffle": True, "num_workers": 0, "output": "numpy"} | options
    with fb.Loader(dataset, 8, **options) as loader:
        return list(loader)


def check_epoch(dataset, **options):
    found = batches(dataset, **options)
    ids = np.concatenate([batch["id"] for batch in found]).tolist()
    assert sorted(ids) == list(range(ROWS)) != ids
    assert [text for batch in found for text in batch["text"]] == [f"row {i}" for i in ids]
    return found


def columns():
    return {"id": list(range(ROWS)), "text": [f"row {i}" for i in range(ROWS)]}


def count_calls(monkeypatch, owner, name):
    calls, real = [], getattr(owner, name)

    def counted(self, *arguments):
        calls.append(arguments)
        return real(self, *arguments)

    monkeypatch.setattr(owner, name, counted)
    return calls


@pytest.fixture
def datasets():
    return pytest.importorskip("datasets")


def test_hugging_face_rows_are_read_a_batch_at_a_time(datasets, monkeypatch):
    dataset = datasets.Dataset.from_dict(columns()).shuffle(seed=0)
    assert list(fb.from_sequence(dataset)) == list(dataset)
    calls = count_calls(monkeypatch, datasets.Dataset, "__getitem__")
    for each in (dataset, dataset.with_format("numpy")):
        calls.clear()
        check_epoch(fb.from_sequence(each))
        assert calls and all(len(indices) > 1 for indices, *_ in calls)


def test_hugging_face_images_are_decoded_in_the_workers(datasets, tmp_path):
    images = [Image.new("RGB", (9 + i, 9), (i, 2 * i, 7)) for i in range(ROWS)]
    datasets.Dataset.from_dict(columns() | {"image": images}).save_to_disk(tmp_path)
    dataset = fb.from_sequence(datasets.load_from_disk(tmp_path)).decode(image=fb.CenterCrop(8))
    for batch in check_epoch(dataset, num_workers=1):
        assert batch["image"][:, :, 0, 0].tolist() == [[i, 2 * i, 7] for i in batch["id"]]


def test_a_hugging_face_transform_draws_the_same_in_any_batch(datasets):
    def noise(rows):
        return rows | {"noise": [random.random() for _ in rows["id"]]}

    def drawn(batch_size):
        with fb.Loader(dataset, batch_size, num_workers=0, output="numpy") as loader:
            return np.concatenate([batch["noise"] for batch in loader]).tolist()

    dataset = fb.from_sequence(datasets.Dataset.from_dict(columns()).with_transform(noise))
    assert drawn(3) == drawn(8)
    assert len(set(drawn(3))) == ROWS


def test_one_bad_row_of_a_batched_read_is_named_or_skipped(datasets, tmp_path, caplog):
    Image.new("RGB", (8, 8)).save(tmp_path / "a.png")
    files = [b"junk" if i == 5 else (tmp_path / "a.png").read_bytes() for i in range(ROWS)]
    stored = datasets.Dataset.from_dict(columns() | {"image": files})
    dataset = fb.from_sequence(stored.cast_column("image", datasets.Image()))
    with pytest.raises(fb.SampleError, match="row 5 of"):
        batches(dataset)
    found = batches(dataset, shuffle=False, on_error="skip")
    assert "row 5 of" in caplog.text
    assert [i for batch in found for i in batch["id"]] == [i for i in range(ROWS) if i != 5]


@pytest.mark.slow
def test_lance_is_read_a_batch_at_a_time_at_the_version_that_was_opened(tmp_path, monkeypatch):
    lance = pytest.importorskip("lance")
    vectors = pa.FixedSizeListArray.from_arrays(np.arange(2 * ROWS, dtype=np.float32), 2)
    table = pa.table(columns() | {"x": vectors, "tags": [["a"] * (i % 3) for i in range(ROWS)]})
    dataset = fb.from_sequence(lance.write_dataset(table, tmp_path / "data", max_rows_per_file=7))
    lance.dataset(tmp_path / "data").delete("id = 0")
    assert list(dataset[4]) == ["id", "text", "x", "tags"]
    assert (dataset[4]["id"], dataset[4]["tags"]) == (4, ["a"])
    for batch in check_epoch(dataset, num_workers=1):
        assert batch["x"].dtype == np.float32
        assert batch["x"].tolist() == [[2 * i, 2 * i + 1] for i in batch["id"]]
    calls = count_calls(monkeypatch, lance.LanceDataset, "take")
    check_epoch(dataset)
    assert calls and all(len(indices) > 1 for indices, *_ in calls)


def test_lance_reads_only_the_columns_that_are_used(tmp_path, monkeypatch):
    lance = pytest.importorskip("lance")
    dataset = fb.from_sequence(lance.write_dataset(pa.table(columns()), tmp_path / "data"))
    calls = count_calls(monkeypatch, lance.LanceDataset, "take")
    chosen = dataset.filter(lambda sample: sample["id"] > 17, columns=["id"])
    assert list(chosen.select("text")) == [{"text": "row 18"}, {"text": "row 19"}]
    assert {tuple(names) for _, names in calls} == {("id",), ("text",)}


@pytest.mark.parametrize("marked", [False, True])
def test_lance_blobs_are_their_bytes(tmp_path, marked):
    lance = pytest.importorskip("lance")
    blobs = [b"a", b"bb", b"ccc"]
    field = pa.field("blob", pa.large_binary(), metadata={"lance-encoding:blob": "true"})
    table = pa.table([blobs], pa.schema([field]))
    table = table if marked else pa.table({"blob": lance.blob_array(blobs)})
    dataset = fb.from_sequence(lance.write_dataset(table, tmp_path / "data"))
    (batch,) = batches(dataset, shuffle=False, sampler=[2, 0, 2, 1])
    assert batch["blob"] == [b"ccc", b"a", b"ccc", b"bb"]


@pytest.mark.slow
def test_deep_lake_is_read_at_one_version(tmp_path):
    if importlib.util.find_spec("deeplake") is None:
        pytest.skip("deeplake is not installed")
    if not shutil.which("unshare") or subprocess.run([*NO_NETWORK, "true"]).returncode:
        pytest.skip("Deep Lake runs only in a network namespace, and none can be made here")
    code = f"from tests.steps.test_libraries import deep_lake; deep_lake({str(tmp_path)!r})"
    project = Path(__file__).parents[2]
    subprocess.run([*NO_NETWORK, sys.executable, "-c", code], cwd=project, check=True)


def deep_lake(folder):
    import deeplake
    from deeplake import types

    lake = deeplake.create(folder)
    kinds = {"id": "int64", "text": "text", "image": types.Image(), "meta": types.Dict()}
    for name, kind in kinds.items():
        lake.add_column(name, kind)
    images = [np.full((4, 6, 3), i, np.uint8) for i in range(ROWS)]
    lake.append(columns() | {"image": images, "meta": [{"n": i} for i in range(ROWS)]})
    lake.commit()

    dataset = fb.from_sequence(deeplake.open_read_only(folder))
    assert (type(dataset[3]["id"]), dataset[3]["meta"]) == (int, {"n": 3})
    for batch in check_epoch(dataset, num_workers=1):
        np.testing.assert_array_equal(batch["image"], [images[i] for i in batch["id"]])
    assert dataset.select("text")[2] == {"text": "row 2"}
    chosen = fb.from_sequence(lake.query("SELECT id WHERE id >= 17"))
    assert list(chosen) == [{"id": i} for i in (17, 18, 19)]

    lake[0]["text"] = "changed"
    lake.commit()
    with pytest.raises(fb.SourceError, match="has changed"):
        batches(dataset, num_workers=1)


def test_a_cache_that_a_select_has_filled_has_every_column(cache_dir):
    cached = fb.from_sequence(pa.table({"id": range(4), "twice": range(0, 8, 2)})).cache("v1")
    assert list(cached.select("id")) == [{"id": n} for n in range(4)]
    assert list(cached) == [{"id": n, "twice": 2 * n} for n in range(4)]
