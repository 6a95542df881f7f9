"""Feed a GPU from photos, with Forebay and with a DataLoader, and print the rates and idle shares.

The idle share is the part of an epoch that the same steps do not need on a batch that is already on
the device. `--device cpu --photos 16 --batch 4 --rounds 1` tries this program without a GPU.
"""

from __future__ import annotations

import argparse
import collections
import io
import itertools
import os
import statistics
import sys
import tempfile
import time
import urllib.request
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import torchvision
from PIL import Image

import forebay as fb
from benchmarks import workloads
from benchmarks.jpegs import photo
from benchmarks.model import CPUS
from benchmarks.report import table
from benchmarks.runner import OFFLINE
from benchmarks.suites.recipes import SIZE, compose
from forebay.cli.slowstore import serving

EPOCHS = 2
DISTINCT_PHOTOS = 200
TIMED_STEPS = 30
MODELS = ("resnet50", "resnet18", "none")

Step = Callable[[Any, Any], None]


class Photos:
    """What a user writes without Forebay: a file opened, or a request sent, for each sample."""

    def __init__(self, source: str, names: list[str]) -> None:
        self.places = [f"{source}/{name}" for name in names]
        self.labels = [int(name[5:8]) for name in names]
        self.transform = compose("plain")
        self.direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def __len__(self) -> int:
        return len(self.places)

    def __getitem__(self, index: int) -> dict[str, Any]:
        file: Any = self.places[index]
        if file.startswith("http"):
            with self.direct.open(file) as reply:
                file = io.BytesIO(reply.read())
        image = Image.open(file).convert("RGB")
        return {"image": self.transform(image), "label": self.labels[index]}


def training_step(name: str, device: torch.device) -> Step:
    if name == "none":
        return lambda images, _: images.to(device, non_blocking=True)
    model = torchvision.models.get_model(name).to(device, memory_format=torch.channels_last)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    torch.backends.cudnn.benchmark = True

    def step(images: Any, labels: Any) -> None:
        images = images.to(device, non_blocking=True).contiguous(memory_format=torch.channels_last)
        with torch.autocast(device.type, torch.bfloat16, enabled=device.type == "cuda"):
            scores = model(images)
            loss = torch.nn.functional.cross_entropy(scores, labels.to(device, non_blocking=True))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

    return step


def samples_a_second(batches: Iterable[Any], step: Step, device: torch.device) -> float:
    began = time.monotonic()
    samples = 0
    for batch in batches:
        step(batch["image"], batch["label"])
        samples += len(batch["label"])
    torch.get_device_module(device).synchronize()
    return samples / (time.monotonic() - began)


def with_no_loader(step: Step, options: argparse.Namespace) -> float:
    images = torch.randn(options.batch, 3, SIZE, SIZE, device=options.device)
    resident = {
        "image": images.contiguous(memory_format=torch.channels_last),
        "label": torch.zeros(options.batch, dtype=torch.int64, device=options.device),
    }
    samples_a_second([resident] * 3, step, options.device)  # cuDNN chooses its algorithms.
    return samples_a_second([resident] * TIMED_STEPS, step, options.device)


@contextmanager
def forebay(folder: Path, store: str | None, options: argparse.Namespace) -> Iterator[Any]:
    with tempfile.TemporaryDirectory(dir=folder.parent) as cache:
        os.environ["FOREBAY_CACHE_DIR"] = cache
        dataset = fb.read_images("s3://photos" if store else folder, compose("plain"))
        with fb.Loader(
            dataset, options.batch, shuffle=True, drop_last=True, device=options.device
        ) as loader:
            yield loader
            print(loader.stats(), file=sys.stderr)


@contextmanager
def data_loader(folder: Path, store: str | None, options: argparse.Namespace) -> Iterator[Any]:
    names = [str(path.relative_to(folder)) for path in workloads.files(folder)]
    loader = torch.utils.data.DataLoader(
        Photos(f"{store}/photos" if store else str(folder), names),
        options.batch,
        shuffle=True,
        drop_last=True,
        num_workers=5 * CPUS if store else CPUS,  # With a store, most of them are waiting for it.
        pin_memory=options.device.type == "cuda",
        persistent_workers=True,
        multiprocessing_context="fork",
    )
    yield loader
    loader._iterator._shutdown_workers()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", type=torch.device, default="cuda")
    parser.add_argument("--photos", type=int, default=20_480)
    parser.add_argument("--batch", type=int, default=256)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=MODELS)
    options = parser.parse_args()
    device = options.device
    if device.type == "cuda" and not torch.cuda.is_available():
        parser.error("torch finds no GPU")

    lines = []
    with tempfile.TemporaryDirectory() as root, serving(Path(root), latency_ms=30) as store:
        folder = Path(root, "photos")
        folder.mkdir()
        workloads.write_classes(folder, options.photos, DISTINCT_PHOTOS, photo)
        os.environ.update(OFFLINE, AWS_ENDPOINT_URL=store)
        for model in options.models:
            step = training_step(model, device)
            most = None if model == "none" else with_no_loader(step, options)
            rates = collections.defaultdict(list)
            for _, source, make in itertools.product(
                range(options.rounds), (store, None), (forebay, data_loader)
            ):
                row = (make.__name__, "S3" if source else "local")
                with make(folder, source, options) as loader:
                    rates[row].append(
                        [samples_a_second(loader, step, device) for _ in range(EPOCHS)]
                    )
                print(model, *row, *map(round, rates[row][-1]), file=sys.stderr)
            if most:
                lines.append([model, "no loader", "", f"{most:,.0f}", f"{most:,.0f}"])
            for row, runs in rates.items():
                medians = map(statistics.median, zip(*runs, strict=True))
                lines.append([model, *row, *(described(rate, most) for rate in medians)])
    print(torch.cuda.get_device_name(device) if device.type == "cuda" else device, f"{CPUS} cores")
    print(table(["Model", "Loader", "Photos", "Epoch 1", "Epoch 2"], lines))


def described(rate: float, most: float | None) -> str:
    return f"{rate:,.0f}" + (f" ({max(0, 1 - rate / most):.0%} idle)" if most else "")


if __name__ == "__main__":
    main()
