"""Large TIFFs: exact crops in every layout, from the tiles that they need."""

import time

import numpy as np
import pytest
import tifffile

import forebay as fb
from tests.decoders.pictures import batches, decode, encode, images, last, photo, psnr
from tests.servers import write
from tests.storage.archives.packing import pack

LAYOUTS = {
    "tiles": {"tile": (64, 96)},
    "big-endian BigTIFF": {"tile": (64, 64), "bigtiff": True, "byteorder": ">"},
    "deflated tiles": {"tile": (128, 64), "compression": "zlib", "predictor": True},
    "planes of tiles": {"tile": (64, 64), "planarconfig": "separate", "compression": "zstd"},
    "one strip": {},
    "a strip a plane": {"planarconfig": "separate"},
    "thin strips": {"rowsperstrip": 3},
    "LZW strips": {"rowsperstrip": 7, "compression": "lzw"},
}


def noise(*shape, dtype=np.uint8):
    return np.random.default_rng(0).integers(0, np.iinfo(dtype).max, shape, dtype)


def save(path, pixels, **layout):
    path.parent.mkdir(exist_ok=True)
    if layout.setdefault("planarconfig", "contig") == "separate":
        pixels = pixels.transpose(2, 0, 1)
    tifffile.imwrite(path, pixels, photometric="minisblack", **layout)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(("bands", "dtype"), [(3, np.uint8), (7, np.uint16)])
def test_crops_are_exact_in_every_layout(tmp_path, layout, bands, dtype):
    pixels = noise(601, 703, bands, dtype=dtype)
    save(tmp_path / "a.tif", pixels, **LAYOUTS[layout])
    for transform in (None, fb.CenterCrop(130), fb.RandomCrop((70, 150), flip=True, crops=12)):
        (ours,) = images(fb.read_images(tmp_path, transform, mode=None))
        assert ours.dtype == dtype
        assert np.array_equal(ours, decode(pixels.transpose(2, 0, 1), transform))


def test_a_jpeg_compressed_slide_matches_tifffile(tmp_path):
    tifffile.imwrite(tmp_path / "a.svs", photo(500, 400), tile=(128, 128), compression="jpeg")
    (ours,) = images(fb.read_images(tmp_path, fb.CenterCrop(200)))
    assert np.array_equal(ours, tifffile.imread(tmp_path / "a.svs")[100:300, 150:350])


@pytest.mark.parametrize(
    ("layout", "share"),
    [("tiles", 0.02), ("deflated tiles", 0.02), ("one strip", 0.11), ("LZW strips", 0.11)],
)
def test_a_crop_fetches_little_of_a_remote_file_and_nothing_twice(store, layout, share):
    pixels = noise(2048, 2048, 3)
    save(file := store.root / "slides" / "a.tif", pixels, **LAYOUTS[layout])
    dataset = fb.read_images("s3://slides", fb.CenterCrop(100))
    assert np.array_equal(images(dataset)[0], pixels[974:1074, 974:1074])
    assert 0 < store.count("bytes") < share * file.stat().st_size
    store.reset()
    assert np.array_equal(images(dataset)[0], pixels[974:1074, 974:1074])
    assert store.count("bytes") == 0


def test_workers_read_the_tiles_that_were_fetched_ahead(store):
    for number in range(4):
        save(store.root / "slides" / f"{number}.tif", noise(1024, 1024, 3) + number, tile=(32, 32))
    transform = fb.RandomCrop(32, flip=True, crops=2)
    local = batches(fb.read_images(store.root / "slides", transform), 2, shuffle=True)
    remote = batches(fb.read_images("s3://slides", transform), 2, shuffle=True, num_workers=1)
    for ours, theirs in zip(remote, local, strict=True):
        assert np.array_equal(ours["image"], theirs["image"])
    assert store.count("bytes") < 0.1 * 4 * 1024 * 1024 * 3


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["stored.zip", "deflated.zip", "pax.tar"])
def test_a_slide_in_a_remote_archive_is_cropped_in_place(tmp_path, store, kind):
    save(tmp_path / "a.tif", pixels := noise(2800, 2800, 3), tile=(64, 64))
    archive = pack(store.root / "slides" / kind, {"a.tif": (tmp_path / "a.tif").read_bytes()})
    (ours,) = images(fb.read_images(f"s3://slides/{kind}", fb.CenterCrop(100)))
    assert np.array_equal(ours, pixels[1350:1450, 1350:1450])
    assert store.count("bytes") < archive.stat().st_size * (1.05 if "deflated" in kind else 0.2)


def test_other_large_files_come_in_ranges_and_no_further_ahead_than_memory_allows(
    store, monkeypatch
):
    monkeypatch.setenv("FOREBAY_MEMORY_LIMIT", "20MB")
    data = encode(pixels := noise(1800, 1800, 3), "PPM")
    write(store.root / "large", {f"{number:02}.ppm": data for number in range(12)})
    dataset = fb.read_images("s3://large", fb.CenterCrop(8))
    with fb.Loader(dataset, 1, output="numpy", num_workers=0) as loader:
        batch = next(epoch := iter(loader))
        assert np.array_equal(last(batch["image"])[0], pixels[896:904, 896:904])
        time.sleep(0.5)
        assert store.count("bytes") <= 4 * len(data)
        assert len(list(epoch)) == 11
    assert store.count("bytes") == 12 * len(data) and store.count("gets") >= 2 * 12


@pytest.mark.parametrize("nested", [False, True])
def test_a_resize_reads_the_smallest_level_of_twice_its_size(store, nested):
    pixels = photo(256, 256).repeat(8, 0).repeat(8, 1)
    (store.root / "slides").mkdir()
    with tifffile.TiffWriter(store.root / "slides" / "a.tif") as file:
        file.write(pixels, tile=(64, 64), subifds=3 if nested else None)
        for step in (2, 4, 8):
            file.write(pixels[::step, ::step], tile=(64, 64), subfiletype=1)
    (ours,) = images(fb.read_images("s3://slides", fb.Resize(200)))
    assert psnr(ours, decode(pixels.transpose(2, 0, 1), fb.Resize(200))) > 50
    assert 512 * 512 * 3 < store.count("bytes") < 1024 * 1024 * 3 / 2


def test_a_plain_crop_makes_no_requests_for_a_pyramids_other_levels(store):
    (store.root / "slides").mkdir()
    with tifffile.TiffWriter(store.root / "slides" / "a.tif") as file:
        for level, side in enumerate((1024, 512, 256, 128)):
            file.write(noise(side, side, 3), tile=(64, 64), subfiletype=min(level, 1))
    images(fb.read_images("s3://slides", fb.CenterCrop(2)))
    assert store.count("bytes") <= 2 * 65536 + 4 * 64 * 64 * 3


def test_a_smaller_page_that_is_another_image_is_not_taken_for_a_level(tmp_path):
    with tifffile.TiffWriter(tmp_path / "a.tif") as file:
        file.write(np.full((512, 512), 9, np.uint8), tile=(64, 64))
        file.write(np.zeros((128, 128), np.uint8), tile=(64, 64))
    assert (images(fb.read_images(tmp_path, fb.Resize(16)))[0] == 9).all()


def test_a_crop_of_a_gigapixel_slide_is_within_the_limit_on_pixels(tmp_path):
    filled = {0: 1, 20 * 41 + 20: 7}  # The first tile and the middle one. The rest are left out.
    tiles = (
        np.full((1024, 1024), filled[n], np.uint8) if n in filled else None for n in range(41**2)
    )
    layout = {"shape": (41 * 1024,) * 2, "dtype": np.uint8, "tile": (1024, 1024)}
    tifffile.imwrite(tmp_path / "a.tif", tiles, compression="zlib", **layout)
    crop = last(fb.read_images(tmp_path, fb.CenterCrop(1026), mode=None)[0]["image"])[:, :, 0]
    assert np.array_equal(crop, np.pad(np.full((1024, 1024), 7), 1))
    with pytest.raises(fb.SampleError, match="max_pixels"):
        fb.read_images(tmp_path)[0]


def test_a_truncated_remote_slide_is_named(store):
    save(file := store.root / "slides" / "a.tif", noise(1024, 1024, 3), tile=(64, 64))
    file.write_bytes(file.read_bytes()[:-100_000])
    with pytest.raises(fb.SampleError, match=r"s3://slides/a.tif: the TIFF ends early"):
        images(fb.read_images("s3://slides", fb.CenterCrop(64)))
