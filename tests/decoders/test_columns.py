"""Several columns in one decode: masks stay on their images, and other columns are left alone."""

import random

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps
from torchvision import transforms as v1
from torchvision import tv_tensors
from torchvision.transforms import v2

import forebay as fb
from tests.decoders.pictures import batches, coordinates, encode, photo

CROP = fb.RandomResizedCrop(24, flip=True)
MASK_CROP = fb.RandomResizedCrop(24, flip=True, interpolation="nearest")


def blocks(width=96, height=64):
    cells = np.random.default_rng(1).integers(0, 2, (height // 8, width // 8), np.uint8)
    return cells.repeat(8, 0).repeat(8, 1) * 255


def turned(pixels, orientation, format="JPEG"):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return encode(pixels, format, exif=exif, quality=95)


def decoded(sample, *arguments, count=24, **options):
    return batches(fb.from_sequence([sample] * count).decode(*arguments, **options))[0]


def disagreement(batch):
    """The share of pixels that differ between image and mask, in the worst sample."""
    apart = (batch["image"][..., 0, :, :] > 100) != (batch["mask"][..., 0, :, :] > 100)
    return apart.reshape(len(apart), -1).mean(1).max()


@pytest.mark.parametrize("drawn_upright", [False, True])
def test_a_masks_shape_tells_whether_it_turns_with_its_image(drawn_upright):
    mask = np.rot90(blocks(), -1) if drawn_upright else blocks()
    batch = decoded({"image": turned(blocks(), 6), "mask": encode(mask)}, image=None, mask=None)
    assert batch["mask"].shape[2:] == (96, 64) and disagreement(batch) == 0


@pytest.mark.parametrize(("orientation", "width", "turns"), [(3, 96, 2), (6, 64, -1)])
def test_where_its_shape_cannot_tell_the_user_says_how_a_mask_was_drawn(orientation, width, turns):
    stored = blocks(width)
    image = turned(stored, orientation)
    with pytest.raises(fb.SampleError, match=r"'mask'.*exif="):
        decoded({"image": image, "mask": encode(stored)}, image=None, mask=None)
    for mask, exif in (
        (stored, {"mask": "image"}),
        (stored, False),
        (np.rot90(stored, turns), {"mask": False}),
    ):
        sample = {"image": image, "mask": encode(mask)}
        assert disagreement(decoded(sample, image=None, mask=None, exif=exif)) == 0


def test_a_target_that_has_lost_its_images_exif_is_refused():
    with pytest.raises(fb.SampleError, match=r"'clean'.*exif="):
        decoded({"noisy": turned(photo(), 6), "clean": encode(photo())}, noisy=CROP, clean=CROP)


def test_unrelated_photos_are_each_decoded_as_if_alone():
    sample = {
        "a": turned(photo(), 3),
        "b": turned(photo(seed=1), 1),
        "c": encode(photo(90, 120), "JPEG"),
    }
    together = decoded(sample, a=CROP, b=CROP, c=CROP)
    for name in sample:
        assert np.array_equal(together[name], decoded(sample, {name: CROP})[name])


@pytest.mark.parametrize("zoom", [0.5, 1.5])
@pytest.mark.parametrize(
    "crop",
    [
        fb.RandomCrop(32, flip=True),
        fb.CenterCrop(32),
        fb.RandomResizedCrop(32, interpolation="nearest"),
        v1.RandomCrop(32),
        v2.Compose([v2.RandomHorizontalFlip(), v2.RandomCrop(32)]),
    ],
)
def test_a_mask_of_another_size_shows_its_images_area(crop, zoom):
    mask = Image.fromarray(blocks()).resize((int(96 * zoom), int(64 * zoom)), Image.NEAREST)
    batch = decoded({"image": encode(blocks()), "mask": encode(mask)}, image=crop, mask=crop)
    assert disagreement(batch) == 0


def test_a_mask_of_another_shape_needs_a_resize_first():
    sample = {"image": encode(blocks()), "mask": encode(blocks()[:, ::2])}
    with pytest.raises(fb.SampleError, match=r"48 x 64.*96 x 64.*fb\.Resize"):
        decoded(sample, image=CROP, mask=MASK_CROP)
    both = [fb.Resize((64, 96), interpolation="nearest"), fb.RandomCrop(32)]
    assert disagreement(decoded(sample, image=both, mask=both)) == 0


def test_an_image_and_its_enlargement_are_cut_at_exactly_one_place():
    small = coordinates(40, 30)
    sample = {"low": encode(small), "high": encode(small.repeat(3, 0).repeat(3, 1))}
    batch = decoded(sample, low=fb.RandomCrop(8, flip=True), high=fb.RandomCrop(24, flip=True))
    assert np.array_equal(batch["low"].repeat(3, 2).repeat(3, 3), batch["high"])
    assert len({crop.tobytes() for crop in batch["low"]}) > 20
    with pytest.raises(fb.SampleError, match=r"fb\.RandomCrop"):
        decoded(sample, low=v1.RandomCrop(8), high=v1.RandomCrop(24))


def flip_image(image):
    return ImageOps.mirror(image) if random.random() < 0.5 else image


def flip_mask(mask):
    return ImageOps.mirror(mask) if random.random() < 0.5 else mask


def only_draws(image):
    random.random()
    torch.rand(1)
    return image


def unchanged(image):
    return image


def lists(tv):
    """Pairs of transforms, for an image and for its mask."""
    flip = tv.RandomHorizontalFlip()
    jitter = tv.ColorJitter(0.2)
    crops = fb.RandomCrop(48, crops=2)
    crop = fb.RandomCrop(32)
    return [
        ([jitter, flip], [flip]),
        (tv.Compose([jitter, tv.RandomCrop(32), flip]), tv.Compose([tv.RandomCrop(32), flip])),
        ([tv.Compose([jitter]), tv.RandomHorizontalFlip()], tv.RandomHorizontalFlip()),
        ([tv.RandomApply([jitter]), tv.RandomApply([flip])], tv.RandomApply([flip])),
        (tv.RandomApply([jitter, flip], 0.7), tv.RandomApply([flip], 0.7)),
        ([jitter, tv.RandomChoice([flip, unchanged])], tv.RandomChoice([flip, unchanged])),
        ([jitter, crop, flip], [crop, flip]),
        ([crops, jitter, crop, flip], [crops, crop, flip]),
        ([only_draws, flip], [unchanged, flip]),
        ([only_draws, flip_image], [flip_image]),
        ([jitter, unchanged, flip_image, flip], [flip_mask, flip]),
    ]


@pytest.mark.parametrize(("image", "mask"), [*lists(v1), *lists(v2)])
def test_shared_transforms_draw_alike_whatever_comes_before_them(image, mask):
    sample = {"image": encode(blocks(), "BMP"), "mask": encode(blocks())}
    batch = decoded(sample, image=image, mask=mask, mode={"mask": None})
    assert disagreement(batch) == 0
    assert len({each.tobytes() for each in batch["mask"]}) > 1


def test_two_flips_of_one_list_still_draw_apart():
    flips = [v1.RandomHorizontalFlip(), v1.RandomVerticalFlip()]
    sample = {"image": encode(blocks(), "BMP"), "mask": encode(blocks())}
    batch = decoded(sample, image=[v1.ColorJitter(0.2), *flips], mask=flips)
    assert len({each.tobytes() for each in batch["mask"]}) == 4


def test_a_flip_that_cannot_be_lined_up_is_refused():
    flip = v1.RandomHorizontalFlip()
    with pytest.raises(ValueError, match=r"RandomHorizontalFlip.*'image' and 'mask'"):
        decoded({}, image=v1.RandomOrder([v1.ColorJitter(0.2), flip]), mask=flip)


def test_skipping_a_sample_with_a_bad_mask_keeps_the_others_in_their_rows():
    samples = [
        {name: encode(np.full((8, 8), n, np.uint8)) for name in ("image", "mask")}
        for n in range(200)
    ]
    samples[1]["mask"] = encode(np.zeros((8, 8), np.uint8), "BMP")[:-20]
    dataset = fb.from_sequence(samples).decode(image=fb.CenterCrop(4), mask=fb.CenterCrop(4))
    batch = batches(dataset, on_error="skip")[0]
    assert batch["image"][:3, 0, 0, 0].tolist() == batch["mask"][:3, 0, 0, 0].tolist() == [0, 2, 3]


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("boxes", np.ones((4, 4), np.float32)),
        ("keypoints", np.ones((2, 51))),
        ("y", np.ones((3, 4), np.uint8)),
        ("y", np.ones((2, 17, 3))),
        ("y", tv_tensors.BoundingBoxes([[0, 0, 5, 5]], format="XYXY", canvas_size=(150, 200))),
    ],
)
def test_coordinates_are_not_cropped_as_an_image(name, value):
    with pytest.raises(ValueError, match=rf"'{name}'.*map\(\)"):
        decoded({"image": encode(photo()), name: value}, {"image": CROP, name: CROP})


def test_an_array_of_an_images_size_is_cropped_with_it():
    sample = {"image": encode(blocks()), "mask": blocks().astype(np.float32)}
    assert disagreement(decoded(sample, image=MASK_CROP, mask=MASK_CROP)) == 0


@pytest.mark.parametrize("transform", [CROP, v2.RandomCrop(24), flip_image])
@pytest.mark.parametrize("copy", [bytes, bytearray])
def test_one_image_under_two_names_is_refused_with_both_ways_to_go_on(transform, copy):
    data = encode(photo())
    dataset = fb.from_sequence([{"one": data, "two": copy(data)}] * 24)
    with pytest.raises(ValueError, match="crops=2"):
        list(dataset.decode(one=transform, two=transform))
    (views,) = batches(dataset.decode(one=transform).decode(two=transform))
    assert not np.array_equal(views["one"], views["two"])
    (alike,) = batches(dataset.decode({("one", "two"): transform}))
    assert np.array_equal(alike["one"], alike["two"])


def test_an_input_and_a_target_may_come_from_one_image():
    data = encode(photo())
    sample = {"x": data, "y": data}
    batch = decoded(sample, x=[CROP, ImageOps.invert], y=CROP)
    assert np.array_equal(255 - batch["x"], batch["y"])
    batch = decoded(sample, x=unchanged, y=unchanged)
    assert np.array_equal(batch["x"], batch["y"])


def test_a_pair_that_is_equal_by_chance_is_cut_alike():
    samples = [{"x": encode(photo()), "y": encode(photo(seed=seed))} for seed in (0, 1, 0, 0, 0, 0)]
    equal = [
        np.array_equal(s["x"], s["y"]) for s in fb.from_sequence(samples).decode(x=CROP, y=CROP)
    ]
    assert equal == [True, False, True, True, True, True]
