"""The built-in transforms against torchvision's, and users' functions beside them."""

import random

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision import transforms as tv

import forebay as fb
from forebay.decoders import resample
from tests.decoders.pictures import (
    batches,
    coordinates,
    decode,
    decode_all,
    encode,
    images,
    last,
    photo,
    pillow,
    psnr,
)


def reference(pixels, *transforms):
    return np.asarray(tv.Compose(transforms)(Image.fromarray(pixels)))


@pytest.fixture(params=["simd", "pillow"])
def resizer(request, monkeypatch):
    if request.param == "pillow":  # As on machines that have no wheel of the faster one.
        monkeypatch.setattr(resample, "_simd", lambda: None)


@pytest.mark.parametrize("interpolation", ["bilinear", "bicubic", "lanczos"])
@pytest.mark.parametrize("size", [64, 149, 301, (40, 90), (150, 77)])
def test_resize_is_within_50_db_of_pillow(resizer, size, interpolation):
    theirs = reference(photo(), tv.Resize(size, tv.InterpolationMode(interpolation)))
    assert psnr(decode(encode(photo()), fb.Resize(size, interpolation=interpolation)), theirs) > 50


def test_any_list_of_resizes_and_centre_crops_matches_torchvision():
    rng = random.Random(0)
    for _ in range(150):
        pixels, ours, theirs = photo(rng.randint(20, 120), rng.randint(20, 120)), [], []
        for name in rng.choices(["Resize", "CenterCrop"], k=rng.randint(1, 3)):
            size = rng.choice([rng.randint(15, 100), (rng.randint(15, 100), rng.randint(15, 100))])
            ours.append(getattr(fb, name)(size))
            theirs.append(getattr(tv, name)(size))
        exact = all(isinstance(one, fb.CenterCrop) for one in ours)
        quality = psnr(decode(encode(pixels), ours), reference(pixels, *theirs))
        assert quality == np.inf if exact else quality > 48, (pixels.shape, ours)


@pytest.mark.parametrize("subsampling", [0, 2])
@pytest.mark.parametrize("size", [(1000, 750), (1203, 1601), (2405, 1999)])
def test_a_jpeg_decoded_at_a_smaller_scale_stays_close_to_pillow(size, subsampling):
    large = Image.fromarray(photo(size[0] // 3, size[1] // 3)).resize(size)
    data = encode(large, "JPEG", quality=92, subsampling=subsampling)
    theirs = reference(pillow(data), tv.Resize(120), tv.CenterCrop(100))
    assert psnr(decode(data, [fb.Resize(120), fb.CenterCrop(100)]), theirs) > 50


def test_nearest_invents_no_values_and_matches_torchvision():
    mask = np.random.default_rng(0).choice([0, 7, 200], (90, 120)).astype(np.uint8)
    ours = decode(encode(mask), fb.Resize((31, 49), interpolation="nearest"), mode=None)
    theirs = reference(mask, tv.Resize((31, 49), tv.InterpolationMode.NEAREST))
    assert np.array_equal(ours[:, :, 0], theirs)


@pytest.mark.parametrize("width", [16, 17])
def test_random_crops_are_exact_reach_every_place_and_half_are_flipped(width):
    pixels, seen, flipped = coordinates(width + 3, 12), set(), 0
    for crop in decode_all([encode(pixels)] * 300, fb.RandomCrop((10, width), flip=True)):
        if crop[0, 0, 0] > crop[0, 1, 0]:
            crop, flipped = crop[:, ::-1], flipped + 1
        left, top, _ = crop[0, 0].tolist()
        assert np.array_equal(crop, pixels[top : top + 10, left : left + width])
        seen.add((left, top))
    assert len(seen) == 4 * 3 and 120 < flipped < 180


def test_flipping_a_large_image_mirrors_every_pixel():
    pixels = photo(400, 360)
    results = decode_all([encode(pixels)] * 8, fb.CenterCrop((360, 400), flip=True))
    assert {one.tobytes() for one in results} == {pixels.tobytes(), pixels[:, ::-1].tobytes()}


@pytest.mark.parametrize("size", [(200, 150), (250, 12)])
def test_random_resized_crops_are_distributed_as_torchvisions(size):
    transform = fb.RandomResizedCrop(256, interpolation="nearest", crops=400)
    crops = decode(encode(coordinates(*size)), transform)[:, [0, -1], [0, -1], :2].astype(int)
    ours = np.hstack([crops[:, 0], crops[:, 1] - crops[:, 0] + 1])
    torch.manual_seed(0)
    blank, limits = Image.new("L", size), ([0.08, 1], [3 / 4, 4 / 3])
    drawn = [tv.RandomResizedCrop.get_params(blank, *limits) for _ in range(2000)]
    theirs = np.array(drawn)[:, [1, 0, 3, 2]]
    assert ours.mean(0) == pytest.approx(theirs.mean(0), abs=5)
    assert ours.std(0) == pytest.approx(theirs.std(0), abs=5)


def test_an_image_and_its_mask_get_the_same_geometry():
    pixels = coordinates(200, 150)
    pairs = fb.from_sequence([{"image": encode(pixels), "mask": encode(pixels[:, :, 0])}] * 20)
    dataset = pairs.decode(
        image=fb.RandomResizedCrop(64, flip=True),
        mask=fb.RandomResizedCrop(64, flip=True, interpolation="nearest"),
        mode={"mask": None},
    )
    (batch,) = batches(dataset)
    assert batch["mask"].shape == (20, 1, 64, 64)
    assert np.abs(batch["image"][:, :1].astype(int) - batch["mask"]).max() <= 1
    assert len({mask.tobytes() for mask in batch["mask"]}) == 20


def test_two_decode_steps_draw_apart():
    flip = fb.CenterCrop(8, flip=True)
    samples = fb.from_sequence([{"image": encode(coordinates(8, 8))}] * 40)
    corners = {one[0, 0, 0] for one in images(samples.decode(image=flip).decode(image=flip))}
    assert corners == {0, 7}


def test_steps_inside_a_join_and_after_it_draw_apart():
    flip = fb.CenterCrop(8, flip=True)
    samples = fb.from_sequence([{"image": encode(coordinates(8, 8))}] * 40)
    twice = fb.concat([samples.decode(image=flip)]).decode(image=flip)
    assert {one[0, 0, 0] for one in images(twice)} == {0, 7}


def maybe_mirrored(image):
    return image.transpose(Image.Transpose.FLIP_LEFT_RIGHT) if random.random() < 0.5 else image


class MaybeMirrored:
    def __len__(self):
        return 40

    def __getitem__(self, index):
        return {"image": maybe_mirrored(Image.fromarray(coordinates(8, 8)))}


def test_a_sequence_a_map_and_a_transform_draw_apart():
    plain = fb.from_sequence([{"image": Image.fromarray(coordinates(8, 8))}] * 40)
    later = [lambda image: image, fb.CenterCrop(8), maybe_mirrored]
    for twice in (
        fb.from_sequence(MaybeMirrored()).decode(image=maybe_mirrored),
        plain.map(dict).map(lambda s: {"image": maybe_mirrored(s["image"])}).decode(image=later),
    ):
        assert {one[0, 0, 0] for one in images(twice)} == {0, 7}


def test_a_batch_is_one_writable_channels_last_array():
    samples = fb.from_sequence([{"image": encode(photo(50 + n, 40))} for n in range(3)])
    (batch,) = batches(samples.decode(image=fb.CenterCrop((20, 30))))
    assert batch["image"].shape == (3, 3, 20, 30)
    assert last(batch["image"]).flags.c_contiguous and batch["image"].flags.writeable


def test_crops_gives_several_different_crops_of_each_image():
    pixels = coordinates(200, 150)
    samples = fb.from_sequence([{"image": encode(pixels)}] * 2)
    (batch,) = batches(samples.decode(image=fb.RandomCrop(32, crops=5)))
    assert batch["image"].shape == (2, 5, 3, 32, 32)
    crops = last(batch["image"]).reshape(10, 32, 32, 3)
    assert len({crop.tobytes() for crop in crops}) == 10
    for crop in crops:
        left, top, _ = crop[0, 0].tolist()
        assert np.array_equal(crop, pixels[top : top + 32, left : left + 32])


def test_a_function_gets_a_pil_image_among_built_in_transforms():
    def rotate(image):
        assert (image.mode, image.size) == ("RGB", (60, 40))
        return image.transpose(Image.Transpose.ROTATE_90)

    ours = decode(encode(photo()), [fb.CenterCrop((40, 60)), rotate, fb.CenterCrop(20)])
    theirs = reference(photo(), tv.CenterCrop((40, 60)), rotate, tv.CenterCrop(20))
    assert np.array_equal(ours, theirs)


def test_torchvisions_random_transforms_follow_the_loaders_seed():
    samples = fb.from_sequence([{"image": encode(photo())}] * 4)
    dataset = samples.decode(image=tv.Compose([tv.RandomCrop(16), tv.ToTensor()]))
    first, again, other = (np.array(images(dataset, seed=seed)) for seed in (1, 1, 2))
    assert first.dtype == np.float32 and len({crop.tobytes() for crop in first}) == 4
    assert np.array_equal(first, again) and not np.array_equal(first, other)


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16, np.int16, np.float32])
def test_every_band_of_any_type_is_resized_alike(dtype):
    bands = np.dstack([photo(), photo(seed=1)[:, :, :1]])
    ours = decode(bands.astype(dtype).transpose(2, 0, 1), fb.Resize(50))
    theirs = np.dstack([reference(bands[:, :, n], tv.Resize(50)) for n in range(4)])
    assert ours.dtype == dtype and psnr(ours, theirs) > 50


def test_an_image_too_small_for_a_random_crop_is_an_error_with_the_fix():
    with pytest.raises(fb.SampleError, match=r"200 x 150.*fb\.Resize"):
        decode(encode(photo()), fb.RandomCrop(160))


@pytest.mark.parametrize(
    "make",
    [
        lambda: fb.Resize(0),
        lambda: fb.Resize(22.5),
        lambda: fb.CenterCrop((1, 2, 3)),
        lambda: fb.Resize(8, interpolation="cubic"),
        lambda: fb.RandomCrop(8, crops=0),
        lambda: fb.RandomResizedCrop(8, scale=(1, 0.5)),
        lambda: decode(b"", [fb.RandomCrop(8, crops=2), fb.RandomCrop(4, crops=2)]),
        lambda: decode(b"", fb.Resize),
        lambda: decode(b"", 224),
        lambda: decode(b"", mode="BGR"),
    ],
)
def test_a_wrong_option_is_refused_with_advice(make):
    with pytest.raises((ValueError, TypeError), match=r"Give|Choose|Keep"):
        make()
