"""`forebay warm` and `forebay cache`."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import tifffile

import forebay as fb
from tests.cli.data import photos, shards, snapshot, tables
from tests.servers import load, write

CONVERTED = Path(__file__).parents[1] / "formats/converted/files"


def slides(root):
    root.mkdir(parents=True)
    pixels = np.random.default_rng(0).integers(0, 255, (1024, 1024, 3), np.uint8)
    for number in range(2):
        tifffile.imwrite(root / f"{number}.tif", pixels, tile=(256, 256))
    return root


def arrays(root):
    root.mkdir(parents=True)
    np.save(root / "a.npy", np.arange(3000).reshape(-1, 3))
    return root


def zipped(root):
    shutil.make_archive(root, "zip", photos(root))
    return root.with_suffix(".zip")


def written(folder):
    return lambda root: shutil.copytree(CONVERTED / folder, root)


@pytest.mark.parametrize(
    ("make", "options"),
    [
        (written("mds/zstd"), {}),
        (written("litdata/pairs"), {}),
        (photos, {}),
        (zipped, {}),
        (slides, {"transform": fb.RandomCrop(300)}),
        (shards, {}),
        (arrays, {}),
        (lambda root: tables(root, "csv"), {}),
        (lambda root: tables(root, "parquet"), {}),
    ],
)
def test_after_warming_training_fetches_nothing(forebay, store, make, options):
    source = f"s3://b/{make(store.root / 'b/data').name}"
    report = forebay("warm", source, "--json").report
    assert report["bytes_cached"] > 0
    assert 0 < report["bytes_fetched"] <= store.count("bytes")
    dataset = fb.read(source, **options)
    store.reset()
    with fb.Loader(dataset, 4, shuffle=True, collate_fn=list, num_workers=0) as loader:
        assert list(loader)
    assert store.count("bytes") == 0


def test_warming_says_when_there_is_nothing_to_do(forebay, tmp_path):
    assert "read in place" in forebay("warm", photos(tmp_path)).out


@pytest.mark.parametrize("make", [photos, lambda root: tables(root, "csv")])
def test_warming_fails_if_the_data_does_not_fit(forebay, store, monkeypatch, make):
    make(store.root / "b")
    monkeypatch.setenv("FOREBAY_CACHE_LIMIT", "500")
    ran = forebay("warm", "s3://b")
    assert ran.status == 1
    assert "FOREBAY_CACHE_LIMIT" in ran.err


def test_looking_at_an_empty_cache_creates_nothing(forebay, cache_dir, monkeypatch):
    monkeypatch.setenv("FOREBAY_CACHE_DIR", str(cache_dir / "new"))
    assert forebay("cache", "--json").report["limit"] > 0
    assert forebay("cache", "--clear", "--json").report["bytes_freed"] == 0
    assert not list(cache_dir.iterdir())


def test_the_cache_is_listed_and_cleared_by_dataset(forebay, store, monkeypatch):
    monkeypatch.setenv("FOREBAY_CACHE_LIMIT", "3MB")
    write(store.root, {"b/train/a": bytes(10**6), "b/train2/a": bytes(10**5)})
    for name in ("train", "train2"):
        forebay("warm", f"s3://b/{name}")

    def listed():
        datasets = forebay("cache", "--json").report["datasets"]
        return [(each["source"], each["bytes"]) for each in datasets]

    assert listed() == [("s3://b/train", 245 * 4096), ("s3://b/train2", 25 * 4096)]
    assert "its limit is 3 MB" in forebay("cache").out
    assert "Freed 1 MB" in forebay("cache", "--clear", "s3://b/train/").out
    assert listed() == [("s3://b/train2", 25 * 4096)]
    write(store.root, {"c/more/a": bytes(25 * 10**5)})  # It fits only in the room that was freed.
    ran = forebay("warm", "s3://c/more")
    assert ran.status == 0, ran.err
    assert [source for source, _ in listed()] == ["s3://c/more", "s3://b/train2"]
    forebay("cache", "--clear")
    assert forebay("cache", "--json").report["bytes"] == 0


def test_clearing_under_a_running_loader_changes_none_of_its_batches(forebay, store):
    files = {f"{number:02}": os.urandom(100) for number in range(40)}
    write(store.root / "b", files)
    with fb.Loader(fb.read_files("s3://b"), 4, output="numpy", num_workers=0) as loader:
        for _ in range(2):
            batches = iter(loader)
            found = next(batches)["bytes"]
            assert forebay("cache", "--json").report["datasets"][0]["in_use"]
            forebay("cache", "--clear")
            found += [data for batch in batches for data in batch["bytes"]]
            assert found == list(files.values())


def test_clearing_never_touches_a_users_file_with_the_cache_in_the_data(
    forebay, store, tmp_path, monkeypatch
):
    entry = f"{'ab' * 16}-0-4"
    data = tables(tmp_path / "data", "csv")
    write(data, dict.fromkeys([f"entries/ab/{entry}", f"v1/entries/ab/{entry}", "usage"], "mine"))
    write(store.root / "b", {f"{number}": os.urandom(3000) for number in range(8)})
    before = snapshot(data)
    monkeypatch.setenv("FOREBAY_CACHE_DIR", str(data))
    monkeypatch.setenv("FOREBAY_CACHE_LIMIT", "12KB")
    assert len(list(fb.read_csv(data))) == 300
    assert len(load(fb.read_files(["s3://b", data]))) == 8 + len(before)
    (entries,) = data.glob("forebay-cache-*/v1/entries")
    shutil.rmtree(entries / "ab", ignore_errors=True)
    (entries / "ab").symlink_to(data / "entries/ab")
    write(entries, {"notes.txt": "mine"})
    assert forebay("cache", "--clear", data).status == 0
    assert forebay("cache", "--clear").status == 0
    assert snapshot(data).items() >= before.items()
    assert [path.name for path in snapshot(entries) if path.parent.name != "ab"] == ["notes.txt"]
