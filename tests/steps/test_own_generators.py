"""Generators that a function holds draw afresh for each sample and epoch, on any workers."""

import functools
import random

import albumentations
import numpy as np
import pytest
import torch

import forebay as fb
from tests.decoders.pictures import encode, photo
from tests.servers import write

SHARED = np.random.default_rng(0)


def epochs(dataset, workers=0, **options):
    with fb.Loader(dataset, 4, num_workers=workers, output="numpy", **options) as loader:
        return [np.concatenate(list(loader)) for _ in range(2)]


class Slotted:
    __slots__ = ("deep",)

    def __init__(self):
        self.deep = {"a": [(*range(100), random.Random(0))]}

    def draw(self, _):
        return self.deep["a"][0][-1].random()


class Lazy:
    generator = None

    def __call__(self, _):
        if self.generator is None:
            self.generator = np.random.default_rng(0)
        return self.generator.random()


def from_a_global():
    return SHARED.random()


def holders():
    legacy = np.random.RandomState(0)
    tensors = torch.Generator().manual_seed(0)
    uniform = np.random.Generator(np.random.Philox()).uniform
    unseeded = random.Random()
    return [
        lambda _: legacy.normal(),
        lambda _: torch.rand((), generator=tensors, dtype=torch.float64).item(),
        lambda _: uniform(),
        lambda _, generator=unseeded: generator.random(),
        lambda _: from_a_global(),
        functools.partial(lambda generator, _: generator.random(), np.random.default_rng(1)),
        Slotted().draw,
        Lazy(),
    ]


def test_every_way_to_hold_a_generator_draws_afresh_and_alike_on_any_workers():
    def dataset():
        functions = holders()
        return fb.from_sequence(range(16)).map(lambda n: np.array([f(n) for f in functions]))

    inline = epochs(dataset())
    assert len(np.unique(inline)) == 2 * 16 * len(holders())
    assert np.array_equal(epochs(dataset(), workers=2), inline)
    assert not np.intersect1d(epochs(dataset(), seed=1), inline).size


class Noisy:
    def __init__(self):
        self.generator = np.random.default_rng(0)

    def __len__(self):
        return 8

    def __getitem__(self, index):
        return self.generator.random()

    def batch(self, values):
        return self.generator.random(len(values))


@pytest.mark.parametrize("place", ["__getitem__", "map_batches", "collate_fn"])
def test_generators_are_seeded_wherever_a_function_runs_and_left_as_they_were(place):
    noisy = Noisy()
    dataset = fb.from_sequence(noisy if place == "__getitem__" else range(8))
    if place == "map_batches":
        dataset = dataset.map_batches(noisy.batch)
    options = {"collate_fn": noisy.batch} if place == "collate_fn" else {}
    inline = epochs(dataset, **options)
    assert len(np.unique(inline)) == 16
    assert np.array_equal(epochs(dataset, workers=2, **options), inline)
    assert noisy.generator.random() == np.random.default_rng(0).random()


def test_albumentations_draws_afresh_and_alike_on_any_workers(tmp_path):
    write(tmp_path, {f"{n}.png": encode(photo(64, 64)) for n in range(8)})

    def dataset():
        augment = albumentations.Compose(
            [
                albumentations.RandomCrop(16, 16),
                albumentations.OneOf([albumentations.GaussNoise(), albumentations.ISONoise()], p=1),
            ]
        )
        pictures = fb.read_images(tmp_path, lambda image: augment(image=np.array(image))["image"])
        return pictures.map(lambda sample: sample["image"])

    inline = epochs(dataset())
    assert len({image.tobytes() for epoch in inline for image in epoch}) == 16
    assert np.array_equal(epochs(dataset(), workers=2), inline)


def test_generators_with_one_seed_stay_in_step_and_others_do_not():
    generators = [np.random.default_rng(seed) for seed in (1, 1, 2)]
    dataset = fb.from_sequence(range(8)).map(lambda _: np.array([g.random() for g in generators]))
    image, mask, other = np.concatenate(epochs(dataset)).T
    assert np.array_equal(image, mask)
    assert len({*image, *other}) == 32


def test_a_generator_that_is_replaced_between_epochs_is_seeded_too():
    noisy = Noisy()
    with fb.Loader(fb.from_sequence(noisy), 8, num_workers=0, output="numpy") as loader:
        drawn = []
        for _ in range(3):
            noisy.generator = np.random.default_rng(0)
            drawn += [value for batch in loader for value in batch]
    assert len(set(drawn)) == 24


def test_holding_a_global_generator_changes_none_of_its_draws():
    held = (random.random, np.random.rand)
    numbers = fb.from_sequence(range(8))
    direct = epochs(numbers.map(lambda _: random.random() + np.random.rand()))
    assert np.array_equal(epochs(numbers.map(lambda _: held[0]() + held[1]())), direct)


def test_a_method_of_a_global_generator_draws_alike_on_workers():
    uniform = random.uniform
    rand = np.random.rand
    dataset = fb.from_sequence(range(8)).map(lambda _: uniform(0, 1) + rand())
    assert np.array_equal(epochs(dataset, workers=1), epochs(dataset))
