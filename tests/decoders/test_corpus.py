"""Public test images decode to their known answers."""

import json

import numpy as np
import pytest

import forebay as fb
from tests.corpus import CORPUS
from tests.decoders.pictures import last

ANSWERS = CORPUS / "expected.json"
EXPECTED = json.loads(ANSWERS.read_text()) if ANSWERS.exists() else {}
NAMES = [name for name in EXPECTED if name.startswith(("images/", "tiff/"))]

# Their values are far from the range of their type, and the files do not say which one is white.
NEED_A_SCALE = {
    "tiff/geo/earthlab.tif",
    "tiff/geo/geo-5b.tif",
    "tiff/image-rs/gradient-3c-64b.tiff",
    "tiff/image-rs/int16_rgb.tif",
    "tiff/image-rs/int16_zstd.tif",
    "tiff/image-rs/issue_69_packbits.tiff",
    "tiff/libtiff/caspian.tif",
    "tiff/pillow/10ct_32bit_128.tiff",
    "tiff/pillow/16bit.MM.cropped.tif",
    "tiff/pillow/16bit.deflate.tif",
}


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_a_public_image_decodes_to_its_answer(corpus, name):
    expected = EXPECTED[name]
    size = (expected["height"], expected["width"])
    mode = "RGB"
    if name in NEED_A_SCALE:
        with pytest.raises(fb.SampleError, match="mode="):
            fb.read_images(corpus / name)[0]
        mode = ("RGB", 0, 4095)
    rgb = last(fb.read_images(corpus / name, mode=mode)[0]["image"])
    assert (rgb.shape, rgb.dtype) == ((*size, 3), np.uint8)
    if "mean_rgb" in expected:
        corner = rgb[: max(1, size[0] // 2), : max(1, size[1] // 2)]
        assert rgb.mean((0, 1)) == pytest.approx(expected["mean_rgb"], abs=0.02)
        assert corner.mean((0, 1)) == pytest.approx(expected["top_left_mean_rgb"], abs=0.02)
    if array := expected.get("array"):
        stored = last(fb.read_images(corpus / name, mode=None)[0]["image"])
        assert (stored.shape[:2], stored.size) == (size, np.prod(array["shape"]))
        assert stored.dtype == array["dtype"]
        assert stored.mean(dtype=float) == pytest.approx(array["mean"], rel=1e-4)
        if "channel_means" in array:
            means = stored.mean((0, 1), dtype=float)
            assert means == pytest.approx(array["channel_means"], rel=1e-4)
