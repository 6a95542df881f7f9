"""Entry points are found once, take little room, and never change a pixel."""

import os
import random
import tarfile
import zipfile
from unittest import mock

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

import forebay as fb
from tests.kernel.jpegs import jpeg
from tests.kernel.ways import differences, images_of, kernel

CROP = fb.RandomResizedCrop(64, flip=True)
COUNT = 70  # More than one pack's.


@pytest.fixture(scope="module")
def photos():
    rng = random.Random(0)
    return [jpeg(rng, 400, 300, "4:4:4", 97, restart=rng.choice([0, 8])) for _ in range(COUNT)]


def loose(folder, photos):
    for number, data in enumerate(photos):
        (folder / f"{number:02}.jpg").write_bytes(data)
    return fb.read_images(folder, CROP)


def in_a_zip(folder, photos):
    with zipfile.ZipFile(folder / "all.zip", "w") as archive:
        for number, data in enumerate(photos):
            archive.writestr(f"{number:02}.jpg", data)
    return fb.read_images(folder / "all.zip", CROP)


def in_a_tar(folder, photos):
    loose(folder, photos)
    paths = sorted(folder.iterdir())
    with tarfile.open(folder / "all.tar", "w") as archive:
        for path in paths:
            archive.add(path, path.name)
    shard = fb.read_webdataset(folder / "all.tar").decode(jpg=CROP)
    return shard.map(lambda sample: {"image": sample["jpg"]})


def in_parquet(folder, photos):
    pq.write_table(pa.table({"image": photos}), folder / "all.parquet", row_group_size=30)
    return fb.read_parquet(folder / "all.parquet").decode(image=CROP)


def in_arrow(folder, photos):
    table = pa.table({"image": [{"bytes": data, "path": None} for data in photos]})
    with pa.ipc.new_stream(folder / "all.arrow", table.schema) as writer:
        writer.write_table(table)
    return fb.read_arrow(folder / "all.arrow").decode(image=CROP)


def joined(folder, photos):
    (folder / "loose").mkdir()
    halves = loose(folder / "loose", photos[::2]), in_parquet(folder, photos[1::2])
    return fb.concat([half.select("image") for half in halves])


def decoded_and_scanned(dataset):
    """An epoch's images, and for how many files the kernel had to find entry points."""
    from forebay.kernel import _native

    results, run = [], _native.run

    def noting(*arguments):
        results.extend(found := run(*arguments))
        return found

    with kernel("1", alone=True), mock.patch.object(_native, "run", noting):
        return images_of(dataset, shuffle=True), sum(map(bool, results))


def without_kernel(dataset):
    with kernel("0"):
        return images_of(dataset, shuffle=True)


def stored_points(cache_dir):
    return sorted(cache_dir.rglob("*-points1-*"))


@pytest.mark.slow
@pytest.mark.parametrize("stored", [loose, in_a_zip, in_a_tar, in_parquet, in_arrow, joined])
def test_they_are_found_once_and_give_the_same_pixels(stored, tmp_path, photos):
    dataset = stored(tmp_path, photos)
    expected = without_kernel(dataset)
    for scans in (COUNT, 0):
        found, scanned = decoded_and_scanned(dataset)
        assert (scanned, differences(found, expected)) == (scans, [])


def test_workers_find_them_for_later_jobs_and_local_files_are_not_copied(
    tmp_path, photos, cache_dir
):
    dataset = loose(tmp_path, photos)
    first = images_of(dataset, shuffle=True, num_workers=2)
    later, scanned = decoded_and_scanned(fb.read_images(tmp_path, CROP))
    assert (scanned, differences(first, later)) == (0, [])
    entries = list(cache_dir.glob("*/v1/entries/*/*"))
    assert sorted(entries) == stored_points(cache_dir)
    assert len(entries) == 2
    assert sum(path.stat().st_size for path in entries) < 0.012 * sum(map(len, photos))


def test_a_large_files_are_an_entry_of_their_own(tmp_path, cache_dir):
    noise = random.Random(0).randbytes(3 * 1000 * 700)
    Image.frombytes("RGB", (1000, 700), noise).save(tmp_path / "a.jpg", quality=100, subsampling=0)
    dataset = fb.read_images(tmp_path, CROP)
    assert [decoded_and_scanned(dataset)[1] for _ in range(2)] == [1, 0]
    assert ["pack" in path.name for path in stored_points(cache_dir)] == [False]


def test_damaged_ones_are_found_again(tmp_path, photos, cache_dir):
    dataset = loose(tmp_path, photos)
    expected, _ = decoded_and_scanned(dataset)
    rng = random.Random(0)
    for pack in stored_points(cache_dir):
        data = bytearray(pack.read_bytes())
        for _ in range(30):
            data[rng.randrange(len(data))] ^= 1 << rng.randrange(8)
        pack.write_bytes(data)
    found, scanned = decoded_and_scanned(dataset)
    assert 0 < scanned < COUNT
    assert differences(found, expected) == []


def test_other_bytes_under_the_same_name_never_get_them(tmp_path, photos):
    pq.write_table(pa.table({"number": range(COUNT)}), tmp_path / "a.parquet")
    # Files of one size have equally many entry points, so only their hash tells them apart.
    longest = max(map(len, photos))
    padded = [data.ljust(longest, b"\0") for data in photos]
    for shift in (0, 1):
        rows = fb.read_parquet(tmp_path / "a.parquet")
        files = rows.map(lambda row, shift=shift: {"image": padded[row["number"] - shift]})
        dataset = files.decode(image=CROP)
        found, scanned = decoded_and_scanned(dataset)
        assert (scanned, differences(found, without_kernel(dataset))) == (COUNT, [])


def test_a_cache_with_no_room_costs_only_time(tmp_path, photos, monkeypatch, caplog, cache_dir):
    monkeypatch.setenv("FOREBAY_CACHE_LIMIT", "0")
    dataset = loose(tmp_path, photos)
    assert [decoded_and_scanned(dataset)[1] for _ in range(2)] == [COUNT, COUNT]
    with fb.Loader(dataset, 16, num_workers=0, output="numpy") as loader:
        list(loader)
        assert loader.stats()["bytes_not_cached"] == 0
    assert (stored_points(cache_dir), caplog.text) == ([], "")
    assert len(os.listdir(tmp_path)) == COUNT
