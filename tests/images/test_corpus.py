"""Public test images decode to their known answers."""

import json

import numpy as np
import pytest

import forebay as fb
from tests.corpus import CORPUS
from tests.images.pictures import last

ANSWERS = CORPUS / "expected.json"
EXPECTED = json.loads(ANSWERS.read_text()) if ANSWERS.exists() else {}
NAMES = [name for name in EXPECTED if name.startswith(("images/", "tiff/"))]


@pytest.mark.parametrize("name", NAMES)
def test_a_public_image_decodes_to_its_answer(corpus, name):
    expected = EXPECTED[name]
    size = (expected["height"], expected["width"])
    rgb = last(fb.read_images(corpus / name)[0]["image"])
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
