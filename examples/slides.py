"""Train a tile classifier on huge TIFFs, reading only the tiles under each crop.

python examples/slides.py                    on a few small slides that it makes
python examples/slides.py s3://lab/slides    on yours, with a folder for each class
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import tifffile
import torch
from torch import nn

import forebay as fb

STAINS = {"normal": (210, 150, 190), "tumour": (140, 90, 180)}


def make_slides(folder: Path) -> None:
    rng = np.random.default_rng(0)
    for name, stain in STAINS.items():
        (folder / name).mkdir()
        for number in range(4):
            pixels = rng.integers(0, 40, (1024, 1024, 3), np.uint8) + np.array(stain, np.uint8)
            tifffile.imwrite(folder / name / f"{number}.tif", pixels, tile=(256, 256))


def train(source: str, size: int, epochs: int) -> None:
    slides = fb.read_images(source, fb.RandomCrop(size, flip=True, crops=4), labels="folder")
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = nn.Sequential(
        nn.Conv2d(3, 16, kernel_size=8, stride=8),
        nn.ReLU(),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(16, len(slides.classes)),
    ).to(device)
    optimiser = torch.optim.Adam(model.parameters(), lr=0.01)

    with fb.Loader(slides, batch_size=4, shuffle=True, device=device) as loader:
        for epoch in range(epochs):
            total = 0.0
            for batch in loader:
                crops = batch["image"].flatten(0, 1) / 255 - 0.5  # (slides x crops, 3, H, W)
                labels = batch["label"].repeat_interleave(batch["image"].shape[1])
                loss = nn.functional.cross_entropy(model(crops), labels)
                optimiser.zero_grad()
                loss.backward()
                optimiser.step()
                total += loss.item()
            print(f"epoch {epoch + 1}: loss {total / len(loader):.3f}")


def main() -> None:
    parser = argparse.ArgumentParser(description="Train a tile classifier on huge TIFFs.")
    parser.add_argument("source", nargs="?", help="a folder, a bucket, a zip or a tar of slides")
    parser.add_argument("--size", type=int, default=256, help="of a crop, in pixels")
    parser.add_argument("--epochs", type=int, default=8)
    options = parser.parse_args()
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as folder:
        if options.source is None:
            make_slides(Path(folder))
        train(options.source or folder, options.size, options.epochs)


if __name__ == "__main__":
    main()
