"""A fused recipe draws from the distributions that torchvision draws from. All is seeded."""

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision.transforms import v2

import forebay as fb
from tests.decoders.pictures import batches, coordinates, last, photo

COUNT = 1500
# Two samples of one distribution are further apart once in 100,000 tries, by Kolmogorov-Smirnov.
MOST_DISTANCE = 2.47 * (2 / COUNT) ** 0.5
PHOTO = Image.fromarray(photo(32, 24) // 2 + np.array([90, 30, 10], np.uint8))
GRID = Image.fromarray(coordinates(32, 24) * 7 + 10)


def features(images):
    """For each image: the mean and spread of each band, its corners, its zeros and its detail."""
    images = np.asarray(images, float)
    corners = images[:, [0, 0, -1, -1], [0, -1, 0, -1]].reshape(len(images), -1)
    zeros = images[..., 0] == 0
    detail = np.abs(np.diff(images, axis=1)).mean((1, 2))
    others = [zeros.any(axis).sum(1) for axis in (1, 2)] + [zeros.any(1).argmax(1)]
    return np.column_stack([images.mean((1, 2)), images.std((1, 2)), corners, detail, *others]).T


def distance(ours, theirs):
    """The largest gap between the two distributions, less what one grey level would explain."""
    points = np.concatenate([ours, theirs])
    ours, theirs = np.sort(ours), np.sort(theirs)
    gaps = [
        np.searchsorted(one, points, "right") - np.searchsorted(other, points + 0.25, "right")
        for one, other in ((ours, theirs), (theirs, ours))
    ]
    return np.max(gaps) / COUNT


def largest_distance(image, ours, theirs):
    dataset = fb.from_sequence([{"image": image}] * COUNT).decode(image=ours)
    with fb.Loader(dataset, COUNT, num_workers=0) as loader:
        (batch,) = loader
        assert "stopped" not in str(loader.stats())
    torch.manual_seed(0)
    reference = [v2.functional.to_image(theirs(image)) for _ in range(COUNT)]
    return max(map(distance, features(last(batch["image"])), features(last(np.stack(reference)))))


@pytest.mark.parametrize(
    ("image", "steps"),
    [
        (GRID, [v2.RandomResizedCrop(16, interpolation=0), v2.RandomHorizontalFlip()]),
        (GRID, [v2.RandomCrop(24, padding=(4, 1, 2, 3)), v2.RandomVerticalFlip(0.3)]),
        (PHOTO, [v2.ColorJitter(0.4, 0.8, 0.6, 0.2)]),
        (PHOTO, [v2.RandomApply([v2.ColorJitter(0.5)], 0.7), v2.RandomGrayscale(0.2)]),
        (PHOTO, [v2.GaussianBlur(9, (0.1, 1.5)), v2.RandomSolarize(128, 0.3)]),
        (PHOTO, [v2.RandAugment()]),
        (PHOTO, [v2.TrivialAugmentWide()]),
        (GRID, [v2.PILToTensor(), v2.RandomErasing(0.7)]),
        (GRID, [v2.ToImage(), v2.ToDtype(torch.float32), v2.RandomErasing(0.7, ratio=(1, 4))]),
    ],
    ids=lambda value: (
        "+".join(type(each).__name__ for each in value) if type(value) is list else ""
    ),
)
def test_results_are_distributed_as_torchvisions(image, steps):
    assert largest_distance(image, v2.Compose(steps), v2.Compose(steps)) < MOST_DISTANCE


def test_the_comparison_tells_nearby_parameters_apart():
    assert largest_distance(PHOTO, v2.ColorJitter(0.4), v2.ColorJitter(0.25)) > MOST_DISTANCE


def test_each_crop_and_epoch_draws_afresh_and_workers_change_nothing():
    steps = [fb.RandomCrop((24, 32), crops=2), fb.ColorJitter(0.5, 0.5), fb.Normalize(0, 1)]
    dataset = fb.from_sequence([{"image": PHOTO}] * 6).decode(image=steps)
    with fb.Loader(dataset, 6, output="numpy", num_workers=1) as loader:
        epochs = np.stack([batch["image"] for _ in range(2) for batch in loader])
    assert len(np.unique(epochs.reshape(24, -1), axis=0)) == 24
    assert np.array_equal(
        epochs[0], np.concatenate([each["image"] for each in batches(dataset, 4)])
    )
