"""With its parameters fixed, each built-in transform gives what torchvision gives on PIL."""

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision import transforms as v1
from torchvision.transforms import InterpolationMode, v2
from torchvision.transforms.autoaugment import _apply_op

import forebay as fb
from tests.decoders.pictures import batches, decode, decode_all, encode, last, photo, psnr

PHOTO = photo(83, 61)
NOISE = np.random.default_rng(0).integers(0, 256, (61, 83, 3), np.uint8)
MEAN = (0.485, 0.456, 0.406)
STD = (0.229, 0.224, 0.225)


@pytest.mark.parametrize("mode", ["RGB", "L"])
@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        *(
            ("ColorJitter", {change: (factor, factor)})
            for change in ("brightness", "contrast", "saturation")
            for factor in (0, 0.37, 1.8)
        ),
        *(("ColorJitter", {"hue": (turns, turns)}) for turns in (-0.5, -0.07, 0.001, 0.3)),
        ("RandomGrayscale", {"p": 1}),
        ("RandomSolarize", {"threshold": 128, "p": 1}),
        ("RandomSolarize", {"threshold": 99.5, "p": 1}),
        ("RandomHorizontalFlip", {"p": 1}),
        ("RandomVerticalFlip", {"p": 1}),
        ("RandomVerticalFlip", {"p": 0}),
        ("GaussianBlur", {"kernel_size": 23, "sigma": 2.0}),
        ("GaussianBlur", {"kernel_size": 23, "sigma": 0.1}),
        ("GaussianBlur", {"kernel_size": (3, 9), "sigma": 5.0}),
        ("RandomCrop", {"size": (61 + 4, 83 + 8), "padding": (3, 0, 5, 4)}),
    ],
)
def test_a_step_is_within_one_grey_level(name, arguments, mode):
    for pixels in (PHOTO, NOISE):
        image = Image.fromarray(pixels).convert(mode)
        ours = decode(encode(image), getattr(fb, name)(**arguments), mode=mode).astype(int)
        for library in (v1, v2):
            theirs = np.atleast_3d(getattr(library, name)(**arguments)(image))
            assert np.abs(ours - theirs).max() <= 1


def every_result(image, levels, space, **options):
    """What torchvision's policy may make of an image with one operation."""
    found = set()
    for operation, (strengths, signed) in space.items():
        for level in levels:
            strength = float(strengths[level]) if strengths.ndim else 0.0
            for sign in (1, -1) if signed else (1,):
                found.add(_apply_op(image, operation, sign * strength, **options).tobytes())
    return found


@pytest.mark.parametrize(
    ("magnitude", "interpolation", "fill"),
    [
        (9, InterpolationMode.NEAREST, None),
        (30, InterpolationMode.BILINEAR, [124, 116, 104]),
        (17, InterpolationMode.BICUBIC, 128),
    ],
)
def test_randaugment_gives_exactly_torchvisions_results(magnitude, interpolation, fill):
    image = Image.fromarray(PHOTO)
    options = {"interpolation": interpolation, "fill": fill}
    space = v1.RandAugment()._augmentation_space(31, PHOTO.shape[:2])
    theirs = every_result(image, [magnitude], space, **options)
    ours = decode_all([image] * 300, fb.RandAugment(1, magnitude, **options))
    assert {each.tobytes() for each in ours} == theirs


def test_trivialaugment_gives_only_torchvisions_results():
    image = Image.fromarray(PHOTO)
    space = v1.TrivialAugmentWide()._augmentation_space(31)
    options = {"interpolation": InterpolationMode.NEAREST, "fill": None}
    theirs = every_result(image, range(31), space, **options)
    ours = {each.tobytes() for each in decode_all([image] * 600, fb.TrivialAugmentWide())}
    assert ours <= theirs and len(ours) > 200


@pytest.mark.parametrize("mode", ["BILINEAR", "BICUBIC", "LANCZOS", "NEAREST", "NEAREST_EXACT"])
def test_a_resize_takes_torchvisions_interpolation_mode(mode):
    mode = InterpolationMode[mode]
    theirs = np.asarray(v1.Resize(40, mode)(Image.fromarray(PHOTO)))
    assert psnr(decode(encode(PHOTO), fb.Resize(40, interpolation=mode)), theirs) >= 45


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16", torch.bfloat16])
@pytest.mark.parametrize("workers", [0, 1])
def test_normalize_gives_torchvisions_floats_channels_last(dtype, workers):
    dataset = fb.from_sequence([{"image": encode(NOISE)}] * 4)
    dataset = dataset.decode(image=[fb.CenterCrop((61, 83)), fb.Normalize(MEAN, STD, dtype)])
    if workers:
        dataset = dataset.map(lambda sample: sample)
    (batch,) = batches(dataset, output="torch", num_workers=workers)
    kind = getattr(torch, dtype) if isinstance(dtype, str) else dtype
    theirs = v1.Normalize(MEAN, STD)(v1.ToTensor()(NOISE)).to(kind)
    torch.testing.assert_close(batch["image"], theirs.expand(4, -1, -1, -1))
    assert workers or batch["image"].is_contiguous(memory_format=torch.channels_last)


def test_what_follows_normalize_sees_normalised_values():
    plain = fb.from_sequence([{"image": encode(NOISE)}] * 2)
    steps = [fb.CenterCrop(40), fb.Normalize(0.5, 0.1)]
    dataset = plain.decode(image=steps)
    options = {"output": "torch", "device": "cpu"}
    (mapped,) = batches(dataset.map(lambda sample: sample["image"].max()), **options)
    (collated,) = batches(dataset, collate_fn=lambda samples: samples[0]["image"].max(), **options)
    assert mapped.tolist() == pytest.approx([5, 5]) and collated == pytest.approx(5)
    assert dataset[0]["image"].max() == pytest.approx(5)
    (erased,) = batches(plain.decode(image=[*steps, fb.RandomErasing(1, value=77)]), **options)
    assert erased["image"].amax((1, 2, 3)).tolist() == [77, 77]


def test_built_in_transforms_can_be_called_in_a_compose():
    image = Image.fromarray(PHOTO)
    ours = v1.Compose([fb.CenterCrop(32), fb.RandomGrayscale(1), fb.Normalize(MEAN, STD)])
    theirs = [v1.CenterCrop(32), v1.Grayscale(3), v1.ToTensor(), v1.Normalize(MEAN, STD)]
    expected = v1.Compose(theirs)(image)
    torch.testing.assert_close(ours(image), expected)
    for fuse in (True, False):
        np.testing.assert_allclose(decode(image, ours, fuse=fuse), last(expected), atol=1e-6)
    tensor = v1.PILToTensor()(image)
    assert torch.equal(fb.RandomVerticalFlip(1)(tensor), tensor.flip(1))
    assert np.array_equal(last(tensor), PHOTO)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: fb.ColorJitter(hue=0.6), "hue is"),
        (lambda: fb.ColorJitter(brightness=-1), "brightness is"),
        (lambda: fb.GaussianBlur(4), "odd"),
        (lambda: fb.RandomGrayscale(2), "probability"),
        (lambda: fb.RandAugment(magnitude=31), "magnitude"),
        (lambda: fb.RandomApply([abs]), "built-in"),
        (lambda: fb.RandomCrop(8, padding=(1, 2, 3)), "padding is"),
        (lambda: fb.Normalize(0, 0), "no zero"),
        (lambda: fb.Normalize(0, 1, "int8"), "dtype is"),
        (lambda: decode(encode(PHOTO), fb.Normalize([0, 0], 1)), "3 bands"),
        (lambda: decode(encode(PHOTO), fb.GaussianBlur(201)), "too small for a blur"),
        (lambda: decode(encode(PHOTO), [fb.Normalize(0, 1), fb.ColorJitter(1)]), "before Normal"),
    ],
)
def test_a_wrong_argument_is_named(make, message):
    with pytest.raises(fb.ForebayError, match=message):
        make()
