import os
import struct

import numpy as np
import pytest

import forebay as fb
from tests.formats.converted import samples
from tests.formats.converted.checks import batches, copy, holds, patch, survives_damage
from tests.formats.converted.samples import ROWS

RECORDS = 24 + 2 * 1041  # Where they start in a file with two fields.


def check_pictures(dataset, **options):
    found = batches(dataset.decode(image=fb.CenterCrop((8, 10))), 1, **options)
    assert sorted(batch["label"][0] for batch in found) == list(range(ROWS))
    for batch in found:
        planes = samples.planes(batch["label"][0])
        top, left = round((planes.shape[1] - 8) / 2), round((planes.shape[2] - 10) / 2)
        expected = planes[:, top : top + 8, left : left + 10]
        assert np.abs(batch["image"][0].astype(int) - expected).max() < 8


def test_every_field_reads_back_as_it_was_written(store):
    path = copy("beton/types.beton", store.root / "data")
    holds(fb.read(path), samples.beton, ROWS)
    holds(fb.read_beton("s3://data"), samples.beton, ROWS)
    columns = ["array", "float", "json"]
    for source in (path, "s3://data"):
        batch = batches(fb.read_beton(source, columns))[0]
        assert (batch["array"].shape, batch["array"].dtype) == ((4, 2, 3), np.int16)
        assert batch["json"] == [samples.tree(i) for i in range(4)]


def test_a_jpeg_is_exactly_its_bytes(tmp_path):
    for i, sample in enumerate(fb.read_beton(copy("beton/jpeg.beton", tmp_path))):
        assert sample["image"].endswith(b"\xff\xd9")
        assert samples.opened(sample["image"]).size == samples.pixels(i).shape[1::-1]


@pytest.mark.parametrize("name", ["jpeg", "mixed"])
def test_jpeg_and_raw_images_are_decoded_from_any_store(store, name):
    path = copy(f"beton/{name}.beton", store.root / "data")
    kinds = {type(sample["image"]) for sample in fb.read_beton(path)}
    assert kinds == ({bytes} if name == "jpeg" else {bytes, np.ndarray})
    check_pictures(fb.read_beton(path))
    check_pictures(fb.read_beton("s3://data"), shuffle=True, num_workers=1)
    assert store.count("bytes") < path.stat().st_size / 20


def test_a_shuffle_is_an_exact_permutation_of_all_the_files(tmp_path):
    for name in ("jpeg", "mixed"):
        copy(f"beton/{name}.beton", tmp_path)
    dataset = fb.read_beton(tmp_path, ["label"])
    (exact,) = batches(dataset, 2 * ROWS, shuffle="global")
    (shuffled,) = batches(dataset, 2 * ROWS, shuffle=True)
    assert shuffled["label"].tolist() == exact["label"].tolist()
    assert sorted(shuffled["label"]) == sorted([*range(ROWS)] * 2)


def test_a_file_without_its_table_of_allocations_is_read(tmp_path):
    path = copy("beton/mixed.beton", tmp_path)
    os.truncate(path, struct.unpack_from("<Q", path.read_bytes(), 16)[0])
    check_pictures(fb.read_beton(path))


@pytest.mark.parametrize(
    ("at", "layout", "value", "message"),
    [
        (0, "<H", 3, "unknown version 3"),
        (8, "<Q", 2**60, "may not have finished"),
        (16, "<Q", 0, "may not have finished"),
        (24, "B", 255, "'image' in a custom or unknown encoding, 255"),
        (RECORDS, "B", 2, "unknown encoding, 'image mode 2'"),
        (RECORDS + 24 + 5, "<Q", 10**9, "'image' of row 1 points to byte 1,000,000,000"),
        (RECORDS + 5, "<Q", 2**64 - 1, "'image' of row 0 points"),
    ],
)
def test_a_bad_file_is_refused_by_name(tmp_path, at, layout, value, message):
    patch(path := copy("beton/jpeg.beton", tmp_path), at, layout, value)
    with pytest.raises(fb.FormatError, match=message) as caught:
        list(fb.read_beton(path))
    assert str(path) in str(caught.value)


@pytest.mark.parametrize("size", [0, 10, 3000, 1 << 21])
def test_a_file_that_is_cut_short_is_refused(tmp_path, size):
    os.truncate(path := copy("beton/jpeg.beton", tmp_path), size)
    with pytest.raises(fb.FormatError, match=r"jpeg\.beton is damaged"):
        list(fb.read_beton(path))


def test_damage_ends_in_a_clear_error(tmp_path):
    path = copy("beton/types.beton", tmp_path)
    survives_damage(lambda: fb.read_beton(path), path)
