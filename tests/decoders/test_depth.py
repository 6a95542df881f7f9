"""Images of more than 8 bits come out on one scale, or the error says how to state it."""

import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import Image

import forebay as fb
from tests.decoders.pictures import batches, decode, images
from tests.decoders.test_files import tiff
from tests.servers import write

RAMP = np.linspace(0, 1, 1024).reshape(32, 32, 1)


def netpbm(pixels, most=65535):
    kind = 5 if pixels.ndim == 2 else 6
    return f"P{kind} 32 32 {most}\n".encode() + pixels.astype(">u2").tobytes()


def jpeg2000(pixels, **options):
    return imagecodecs.jpeg2k_encode(pixels, reversible=True, **options)


@pytest.mark.parametrize("bits", [8, 12, 14])
@pytest.mark.parametrize("bands", [1, 3])
@pytest.mark.parametrize("save", [imagecodecs.png_encode, tiff, netpbm, jpeg2000])
def test_few_bits_in_a_16_bit_file_need_a_scale_and_then_keep_their_detail(save, bands, bits):
    white = 2**bits - 1
    stored = (RAMP * white).astype(np.uint16).repeat(bands, 2)
    data = bytes(save(stored.squeeze()))
    with pytest.raises(fb.SampleError, match=rf"from 0 to {white}.*mode="):
        decode(data)
    scaled = decode(data, mode=("RGB", 0, white))
    assert scaled.shape == (32, 32, 3) and np.abs(scaled - RAMP * 255).max() <= 1
    assert np.array_equal(decode(data, mode=None), stored)


def test_a_file_that_needs_a_scale_is_named_and_never_skipped(tmp_path):
    write(tmp_path, {"camera.tif": tiff((RAMP[:, :, 0] * 4095).astype(np.uint16))})
    with pytest.raises(fb.SampleError, match=r"camera\.tif.*mode="):
        batches(fb.read_images(tmp_path), on_error="skip")


def test_an_opaque_alpha_band_does_not_hide_dim_colours():
    pixels = np.dstack([RAMP * 4095, np.full_like(RAMP, 65535)]).astype(np.uint16)
    for data in (imagecodecs.png_encode(pixels), tiff(pixels, extrasamples=["unassalpha"])):
        with pytest.raises(fb.SampleError, match="mode="):
            decode(bytes(data))


def test_a_dark_image_whose_scale_is_known_is_not_refused():
    dark = (RAMP[:, :, 0] * 400).astype(np.uint16)
    for data in (netpbm(dark, 4095), jpeg2000(dark, bitspersample=12)):
        assert decode(bytes(data)).max() in (24, 25)
    assert decode(tiff(dark * 0)).max() == 0
    assert decode(tiff(dark // 10 * 257)).max() == 40


def test_a_dark_crop_of_a_bright_slide_is_not_refused(tmp_path):
    pixels = np.random.default_rng(0).integers(0, 1000, (1000, 1000), np.uint16)
    tifffile.imwrite(tmp_path / "dim.tif", pixels, tile=(128, 128))
    pixels[-1, -1] = 60000
    tifffile.imwrite(tmp_path / "bright.tif", pixels, tile=(128, 128))
    (crop,) = images(fb.read_images(tmp_path / "bright.tif", fb.CenterCrop(10), "L"))
    assert np.array_equal(crop[:, :, 0], pixels[495:505, 495:505] >> 8)
    with pytest.raises(fb.SampleError, match="mode="):
        images(fb.read_images(tmp_path / "dim.tif", fb.CenterCrop(10)))
    assert "<img" in fb.read_images(tmp_path / "dim.tif", mode=None)._repr_html_()


@pytest.mark.parametrize(
    ("dtype", "black", "white"),
    [("f4", 0, 4000), ("f8", -1, 1), ("f4", 0, 0.001), ("i2", -1024, 3071), ("u4", 0, 70000)],
)
def test_a_stated_scale_is_the_same_for_every_image(dtype, black, white):
    whole, half = (
        tiff((black + RAMP[:, :, 0] * (white - black) / n).astype(dtype)) for n in (1, 2)
    )
    with pytest.raises(fb.SampleError, match="mode="):
        decode(whole)
    assert decode(whole, mode=("L", black, white)).max() == 255
    assert decode(half, mode=("L", black, white)).max() in (127, 128)


def test_floats_that_slightly_overshoot_keep_the_scale_of_0_to_1():
    values = np.array([[-0.02, 0.2, 1.03, np.nan]], np.float32)
    assert decode(tiff(values))[0, :, 0].tolist() == [0, 51, 255, 0]


def test_a_pil_image_is_not_scaled_by_its_own_values():
    for values in (np.array([[0, 400]], np.float32), np.array([[0, 70000]], np.int32)):
        with pytest.raises(fb.SampleError, match="mode="):
            decode(Image.fromarray(values))


@pytest.mark.parametrize("mode", [("RGB", 5, 5), ("RGB", 4095), (None, 0, 1), ("L", 0, np.inf)])
def test_a_wrong_scale_is_refused(mode):
    with pytest.raises(ValueError, match="black and white"):
        decode(b"", mode=mode)


def test_each_scale_has_its_own_cache_entries(tmp_path):
    write(tmp_path, {"a.tif": tiff(np.full((4, 4), 1000, np.uint16))})
    for white, expected in ((1000, 255), (5000, 51)):
        dataset = fb.read_images(tmp_path, mode=("L", 0, white)).cache()
        assert dataset[0]["image"].max() == expected
