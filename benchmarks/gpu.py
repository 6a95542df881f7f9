"""Train ResNet-50 from the slow store, with Forebay and then a DataLoader. Print the idle share.

The idle share is the part of an epoch that the same steps do not need on a batch that is already on
the device. `--device cpu --photos 16 --batch 4` tries this program where there is no GPU.
"""

from __future__ import annotations

import argparse
import io
import os
import tempfile
import time
import urllib.request
from collections.abc import Callable, Iterable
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
EPOCH_LIMIT_S = 60  # A slow loader's epoch is cut short, so that the whole takes a few minutes.
DISTINCT_PHOTOS = 200
TIMED_STEPS = 10

Step = Callable[[Any, Any], None]


class Downloads:
    """What a user writes without Forebay: a request for each sample."""

    def __init__(self, store: str, names: list[str]) -> None:
        self.urls = [f"{store}/photos/{name}" for name in names]
        self.labels = [int(name[5:8]) for name in names]
        self.transform = compose("plain")

    def __len__(self) -> int:
        return len(self.urls)

    def __getitem__(self, index: int) -> dict[str, Any]:
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with direct.open(self.urls[index]) as reply:
            image = Image.open(io.BytesIO(reply.read())).convert("RGB")
        return {"image": self.transform(image), "label": self.labels[index]}


def training_step(device: torch.device) -> Step:
    model = torchvision.models.resnet50().to(device, memory_format=torch.channels_last)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    torch.backends.cudnn.benchmark = True

    def step(images: Any, labels: Any) -> None:
        with torch.autocast(device.type, torch.bfloat16, enabled=device.type == "cuda"):
            scores = model(images.to(device, non_blocking=True))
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
        if time.monotonic() - began > EPOCH_LIMIT_S:
            break
    torch.get_device_module(device).synchronize()
    return samples / (time.monotonic() - began)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", type=torch.device, default="cuda")
    parser.add_argument("--photos", type=int, default=20_480)
    parser.add_argument("--batch", type=int, default=256)
    options = parser.parse_args()
    device = options.device
    if device.type == "cuda" and not torch.cuda.is_available():
        parser.error("torch finds no GPU")

    step = training_step(device)
    resident = {
        "image": torch.randn(options.batch, 3, SIZE, SIZE, device=device),
        "label": torch.zeros(options.batch, dtype=torch.int64, device=device),
    }
    samples_a_second([resident] * 3, step, device)  # cuDNN chooses its algorithms.
    most = samples_a_second([resident] * TIMED_STEPS, step, device)
    lines = [["No loader", f"{most:,.0f}", ""]]
    with tempfile.TemporaryDirectory() as root, serving(Path(root), latency_ms=30) as store:
        folder = Path(root, "photos")
        folder.mkdir()
        workloads.write_classes(folder, options.photos, DISTINCT_PHOTOS, photo)
        names = [str(path.relative_to(folder)) for path in workloads.files(folder)]
        os.environ.update(OFFLINE, AWS_ENDPOINT_URL=store, FOREBAY_CACHE_DIR=f"{root}/cache")
        shared = {"batch_size": options.batch, "shuffle": True, "drop_last": True}
        dataset = fb.read_images("s3://photos", compose("plain"))
        with fb.Loader(dataset, device=device, **shared) as ours:
            rates = {"Forebay": [samples_a_second(ours, step, device) for _ in range(EPOCHS)]}
        theirs = torch.utils.data.DataLoader(
            Downloads(store, names),
            num_workers=4 * CPUS,  # Most of them are waiting for the store.
            pin_memory=device.type == "cuda",
            persistent_workers=True,
            multiprocessing_context="fork",
            **shared,
        )
        rates["DataLoader"] = [samples_a_second(theirs, step, device) for _ in range(EPOCHS)]
        del theirs  # Its workers end before the store does.
    for name, each in rates.items():
        for epoch, rate in enumerate(each, 1):
            lines.append([f"{name}, epoch {epoch}", f"{rate:,.0f}", f"{1 - rate / most:.0%}"])
    print(torch.cuda.get_device_name(device) if device.type == "cuda" else device)
    print(table(["", "Samples a second", "Idle"], lines))


if __name__ == "__main__":
    main()
