"""What a file's values mean survives decoding: a palette's indices, and channels kept as pages."""

import numpy as np
import pytest
import tifffile
from PIL import Image

import forebay as fb
from tests.decoders.pictures import encode, photo
from tests.storage.archives.packing import pack

INDICES = np.random.default_rng(0).choice(np.array([0, 7, 200], np.uint8), (24, 24))
STACK = np.random.default_rng(1).integers(0, 65536, (2, 5, 40, 48), np.uint16)  # Z, C, Y, X.


def unchanged(image):
    return image


def shrunk(image):
    return image.resize((10, 10), Image.Resampling.BILINEAR)


@pytest.mark.parametrize("ending", ["png", "gif", "bmp", "tif"])
@pytest.mark.parametrize(
    "transform",
    [fb.Resize(10), fb.RandomResizedCrop(10), shrunk, [unchanged, fb.Resize(10)]],
    ids=["resize", "crop", "function", "after a function"],
)
def test_resizing_never_blends_a_palettes_indices(tmp_path, ending, transform):
    mask = Image.fromarray(INDICES)
    mask.putpalette([(91 * at + 5) % 256 for at in range(768)])
    mask.save(tmp_path / f"mask.{ending}", optimize=False)
    resized = fb.read_images(tmp_path, transform, mode=None)[0]["image"]
    assert resized.shape == (1, 10, 10)
    assert np.unique(resized).tolist() == [0, 7, 200]


def test_a_grey_image_is_still_blended(tmp_path):
    Image.fromarray(INDICES).save(tmp_path / "grey.png")
    assert len(np.unique(fb.read_images(tmp_path, fb.Resize(10), mode=None)[0]["image"])) > 3


@pytest.mark.parametrize(
    ("axes", "options"),
    [
        ("CYX", {"imagej": True}),
        ("ZCYX", {"imagej": True, "compression": "zlib"}),
        ("CYX", {"ome": True, "tile": (16, 16), "compression": "zlib"}),
        ("ZCYX", {"imagej": True, "truncate": True}),
        ("CZYX", {"ome": True}),
        ("ZCYX", {"ome": True}),
        ("CZYX", {"rowsperstrip": 7}),
    ],
)
def test_pages_that_are_channels_are_bands(tmp_path, axes, options):
    stored = {"CYX": STACK[0], "ZCYX": STACK, "CZYX": STACK.swapaxes(0, 1)}[axes]
    tifffile.imwrite(tmp_path / "cells.tif", stored, metadata={"axes": axes}, **options)
    assert np.array_equal(fb.read_images(tmp_path, mode=None)[0]["image"], STACK[0])
    crop = fb.read_images(tmp_path, fb.CenterCrop(20))[0]["image"]
    assert np.array_equal(crop, STACK[0, :3, 10:30, 14:34] >> 8)


def test_a_pyramid_of_channels_is_resized_from_its_small_level(tmp_path):
    with tifffile.TiffWriter(tmp_path / "cells.ome.tif") as file:
        file.write(STACK[0], subifds=1, tile=(16, 16), metadata={"axes": "CYX"})
        file.write(np.full((5, 20, 24), 9, np.uint16), subfiletype=1, tile=(16, 16))
    image = fb.read_images(tmp_path, fb.Resize(5), mode=None)[0]["image"]
    assert np.array_equal(image, np.full((5, 5, 6), 9))


@pytest.mark.parametrize("options", [{"imagej": True}, {"ome": True}, {}])
def test_of_pages_that_are_depths_the_first_is_read(tmp_path, options):
    tifffile.imwrite(tmp_path / "cells.tif", STACK[0], metadata={"axes": "ZYX"}, **options)
    assert np.array_equal(fb.read_images(tmp_path, mode=None)[0]["image"], STACK[0, :1])


def test_a_shard_of_two_formats_is_never_skipped_and_the_advice_reads_it(tmp_path):
    pack(tmp_path / "0.tar", {"0.jpg": encode(photo(8, 8)), "1.png": encode(photo(9, 9))})
    shard = fb.read_webdataset(tmp_path)
    loader = fb.Loader(shard.decode(jpg=fb.Resize(4)), 2, on_error="skip", num_workers=0)
    with loader, pytest.raises(fb.SampleError, match='"jpg;png"'):
        list(loader)
    assert [each["jpg"].shape[1] for each in shard.decode({"jpg;png": None})] == [8, 9]
