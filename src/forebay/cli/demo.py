"""Train a small model on made-up photos in a slow store, and show what it waited for."""

import os
import random
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from PIL import Image, ImageDraw

import forebay as fb
from forebay._extras import require
from forebay.cli.scratch import scratch
from forebay.cli.slowstore import serving

SHAPES = ("circle", "cross", "square", "triangle")
SIDE = 160
CROP = 32
BATCH = 32


def demo(images: int, epochs: int, latency_ms: float, as_json: bool) -> Iterator[dict[str, Any]]:
    """Yield each epoch's figures. Everything that it writes is in a temporary folder."""

    def say(text: str) -> None:
        if not as_json:
            print(text, flush=True)

    torch = require("torch", "torch", "The demo")
    os.environ["NO_PROXY"] = os.environ["no_proxy"] = "127.0.0.1"  # No proxy could reach it.
    with scratch("demo") as folder:
        draw_photos(folder / "store/shapes", images)
        with serving(folder / "store", latency_ms=latency_ms) as url:
            say(f"Serving {images:,} JPEG files as s3://shapes, {latency_ms:g} ms away.\n")
            options = {"endpoint": url, "region": "us-east-1", "skip_signature": True}
            crop = fb.RandomResizedCrop(CROP, scale=(0.7, 1.0), flip=True)
            ds = fb.read_images("s3://shapes", transform=crop, storage_options=options)
            with fb.Loader(ds, batch_size=BATCH, shuffle=True, num_workers=1) as loader:
                say("epoch   loss  accuracy     time  waited for data  requests")
                for row in train(torch, loader, epochs):
                    say(
                        "{epoch:5}  {loss:5.3f}  {accuracy:8.0%}  {seconds:5.2f} s  "
                        "{wait_seconds:13.2f} s  {requests:8,}".format(**row)
                    )
                    yield row
                say(f"\n>>> print(loader.stats())\n{loader.stats()}")


def draw_photos(root: Path, count: int) -> None:
    draws = random.Random(0)

    def colour(low: int, high: int) -> tuple[int, ...]:
        return tuple(draws.randint(low, high) for _ in range(3))

    for number in range(count):
        shape = SHAPES[number % len(SHAPES)]
        photo = Image.new("RGB", (SIDE, SIDE), colour(0, 90))
        pen = ImageDraw.Draw(photo)
        ink = colour(150, 255)
        x = draws.randint(65, 95)
        y = draws.randint(65, 95)
        radius = draws.randint(35, 50)
        if shape == "cross":
            pen.line([x - radius, y, x + radius, y], ink, radius // 2)
            pen.line([x, y - radius, x, y + radius], ink, radius // 2)
        else:
            sides = {"circle": 64, "square": 4, "triangle": 3}[shape]
            pen.regular_polygon((x, y, radius), sides, draws.randint(-10, 10), ink)
        (root / shape).mkdir(parents=True, exist_ok=True)
        photo.save(root / shape / f"{number:05}.jpg", quality=90)


def train(torch: Any, loader: fb.Loader, epochs: int) -> Iterator[dict[str, Any]]:
    nn = torch.nn
    torch.manual_seed(0)
    torch.set_num_threads(1)  # The model is too small to gain from more.

    def block(before: int, after: int) -> Any:
        convolution = nn.Conv2d(before, after, 3, padding=1)
        return nn.Sequential(convolution, nn.BatchNorm2d(after), nn.ReLU(), nn.MaxPool2d(2))

    model = nn.Sequential(
        block(3, 16),
        block(16, 32),
        block(32, 64),
        nn.AdaptiveMaxPool2d(1),
        nn.Flatten(),
        nn.Linear(64, len(SHAPES)),
    )
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)
    for epoch in range(1, epochs + 1):
        before = loader.stats()
        started = time.perf_counter()
        total = 0.0
        right = 0.0
        for batch in loader:
            scores = model(batch["image"] / 255)
            labels = batch["label"]
            loss = nn.functional.cross_entropy(scores, labels)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            total += loss.item() * len(labels)
            right += (scores.argmax(1) == labels).sum().item()
        seconds = time.perf_counter() - started
        after = loader.stats()
        gained = {name: after[name] - before[name] for name in after}
        yield {
            "epoch": epoch,
            "loss": total / gained["samples"],
            "accuracy": right / gained["samples"],
            "seconds": seconds,
            "wait_seconds": gained["wait_seconds"],
            "requests": gained["requests"],
        }
