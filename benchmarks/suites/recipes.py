"""Whole torchvision recipes on local photos: the same `Compose` for Forebay and `ImageFolder`."""

from __future__ import annotations

import statistics
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from benchmarks import workloads
from benchmarks.job import Job, measure
from benchmarks.model import CPUS, Figures, Row, Scenario, Suite, Target
from benchmarks.suites.photos.contenders import BATCH, SIZE, data_loader, number, train
from benchmarks.workloads import photos

MEAN = (0.485, 0.456, 0.406)
STD = (0.229, 0.224, 0.225)
CIFAR_IMAGES = 50_000
LEARNT_CLASSES = 10
# With Pillow, a worker more than cores gained nothing.
IMAGEFOLDER = {"workers": CPUS, "prefetch": 4}


def compose(recipe: str, size: int = SIZE) -> Any:
    import torch
    from torchvision.transforms import v2

    on_pillow = {
        "plain": [],
        "randaugment": [v2.RandAugment()],
        "simclr": [
            v2.RandomApply([v2.ColorJitter(0.8, 0.8, 0.8, 0.2)], 0.8),
            v2.RandomGrayscale(0.2),
            v2.RandomApply([v2.GaussianBlur(23)], 0.5),
        ],
    }
    return v2.Compose(
        [
            v2.RandomResizedCrop(size),
            v2.RandomHorizontalFlip(),
            *on_pillow[recipe],
            v2.ToImage(),
            v2.ToDtype(torch.float32, scale=True),
            v2.Normalize(MEAN, STD),
            *([v2.RandomErasing(0.25)] if recipe == "randaugment" else []),
        ]
    )


def forebay_loader(source: str, transform: Any, **options: Any) -> Iterable[Any]:
    import forebay as fb

    return fb.Loader(fb.read_images(source, transform), BATCH, shuffle=True, **options)


def unpack(batch: Any) -> tuple[Any, Any]:
    return batch["image"], [number(path) for path in batch["path"]]


def forebay(job: Job, *, recipe: str, epochs: int) -> Figures:
    transform = compose(recipe)
    return train(job, lambda: forebay_loader(job.source(None), transform), unpack, epochs=epochs)


def folder_loader(job: Job, transform: Any, workers: int, prefetch: int) -> Iterable[Any]:
    from torchvision.datasets import ImageFolder

    dataset = ImageFolder(job.folder, transform)
    dataset.samples = [(path, number(path)) for path, _ in dataset.samples]
    return data_loader(dataset, workers, prefetch, shuffle=True)


def imagefolder(job: Job, *, recipe: str, workers: int, prefetch: int) -> Figures:
    transform = compose(recipe)
    return train(job, lambda: folder_loader(job, transform, workers, prefetch), epochs=2)


def cifar(out: Path, scale: float) -> None:
    count = len(workloads.scaled(CIFAR_IMAGES, scale))
    images = np.random.default_rng(0).integers(0, 256, (count, 32, 32, 3), np.uint8)
    np.savez(out / "train.npz", image=images, label=np.arange(count))


def small_images(job: Job, *, epochs: int, workers: int | None = None) -> Figures:
    """With `workers`, each array becomes a PIL image in a `DataLoader`, as `CIFAR10` does it."""
    from torchvision import transforms as v1

    import forebay as fb

    steps = [v1.RandomCrop(32, 4), v1.RandomHorizontalFlip(), v1.ToTensor()]
    transform = v1.Compose([*steps, v1.Normalize(MEAN, STD)])
    ids = [workloads.scaled(CIFAR_IMAGES, job.scale)]

    class Arrays:
        def __init__(self) -> None:
            self.images = np.load(job.folder / "train.npz")["image"]

        def __len__(self) -> int:
            return len(self.images)

        def __getitem__(self, index: int) -> dict[str, Any]:
            return {"image": transform(Image.fromarray(self.images[index])), "label": index}

    def build() -> Iterable[Any]:
        if workers:
            return data_loader(Arrays(), workers, 4, shuffle=True)
        dataset = fb.read_numpy(job.source(None)).decode(image=transform, layout="HWC")
        return fb.Loader(dataset, BATCH, shuffle=True)

    return measure(job, build, lambda batch: (batch["image"], batch["label"]), ids, epochs=epochs)


def ten_photos(out: Path, scale: float) -> None:
    count = len(workloads.scaled(workloads.PHOTOS, scale))
    workloads.write_classes(out, count, LEARNT_CLASSES, workloads.photo)


def learn(job: Job, *, ours: bool) -> Figures:
    """A small network learns which of ten photos a crop is from. Each run has another seed."""
    import torch
    from torch import nn

    transform = compose("randaugment", 32)
    seed = torch.seed() % 2**31
    if ours:
        loader = forebay_loader(job.source(None), transform, seed=seed)
    else:
        loader = folder_loader(job, transform, **IMAGEFOLDER)
    layers = [nn.Conv2d(3, 16, 3, 2), nn.ReLU(), nn.Conv2d(16, 32, 3, 2), nn.ReLU(), nn.Flatten()]
    model = nn.Sequential(*layers, nn.Linear(32 * 7 * 7, LEARNT_CLASSES))
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    for _ in range(3):
        losses = []
        for images, numbers in map(unpack if ours else tuple, loader):
            labels = torch.as_tensor(numbers) % LEARNT_CLASSES
            loss = nn.functional.cross_entropy(model(images), labels)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
    return {"loss": statistics.fmean(losses)}


RECIPES = {
    "plain": ("Crop, flip and normalise", 3),
    "randaugment": ("With `RandAugment` and `RandomErasing`", 2.5),
    "simclr": ("With SimCLR's colour and blur", 3),
}
SHOWN = ["first_batch", "first", "later", "memory"]
SCENARIOS = {name: Scenario(title, SHOWN) for name, (title, _) in RECIPES.items()} | {
    "cifar": Scenario("CIFAR's padded crop, flip and normalising", SHOWN),
    "learning": Scenario("A small model after three epochs", ["loss"]),
}
SCALES = {"plain": 0.3, "randaugment": 0.15, "simclr": 0.15}
ROWS = [
    *(
        Row(f"{name}/{run.__name__}", run, photos, settings | {"recipe": name}, scale=SCALES[name])
        for name in RECIPES
        for run, settings in [(forebay, {"epochs": 4}), (imagefolder, IMAGEFOLDER)]
    ),
    Row("cifar/forebay", small_images, cifar, {"epochs": 4}, scale=0.5),
    Row("cifar/torchvision", small_images, cifar, {"epochs": 2, "workers": CPUS}, scale=0.5),
    Row("learning/forebay", learn, ten_photos, {"ours": True}, scale=0.15),
    Row("learning/imagefolder", learn, ten_photos, {"ours": False}, scale=0.15),
]
TARGETS = [
    *(
        Target(title, f"{name}/forebay:later", f"{name}/imagefolder:later", at_least=goal)
        for name, (title, goal) in RECIPES.items()
    ),
    Target("A first epoch", "plain/forebay:first", "plain/imagefolder:first", at_least=1.5),
    Target("CIFAR", "cifar/forebay:later", "cifar/torchvision:later", at_least=10),
    Target("Loss", "learning/forebay:loss", "learning/imagefolder:loss", 0.9, 1.1),
]

SUITE = Suite(SCENARIOS, ROWS, TARGETS, {"loss": "Mean loss in the last epoch"})
