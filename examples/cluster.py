"""Train on a Ray cluster from a zip that only one node has.

    python examples/cluster.py [pets.zip]

The zip, or folder, has a folder of images for each class. With none given, a small one is made.
"""

import io
import sys
import tempfile
import zipfile
from pathlib import Path

import numpy as np
import ray.train
import ray.train.torch
import torch
from PIL import Image

import forebay as fb
import forebay.ray


def train(config):
    loader = config["loader"]  # It finds this worker's rank, and reads that rank's part.
    layers = (
        torch.nn.AdaptiveAvgPool2d(4),
        torch.nn.Flatten(),
        torch.nn.Linear(48, config["classes"]),
    )
    model = ray.train.torch.prepare_model(torch.nn.Sequential(*layers))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
    for epoch in range(3):
        losses = []
        for batch in loader:
            loss = torch.nn.functional.cross_entropy(model(batch["image"] / 255), batch["label"])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
        print(f"epoch {epoch}: {len(losses)} steps, loss {np.mean(losses):.3f}")


def main(path):
    url = forebay.ray.share(path)
    images = fb.read_images(url, transform=fb.RandomResizedCrop(64, flip=True))
    config = {
        "loader": fb.Loader(images, batch_size=16, shuffle=True),
        "classes": len(images.classes),
    }
    scaling = ray.train.ScalingConfig(num_workers=2)
    ray.train.torch.TorchTrainer(train, train_loop_config=config, scaling_config=scaling).fit()
    print(f"Trained on {len(images)} images of {len(images.classes)} classes.")


def make_sample(path):
    rng = np.random.default_rng(0)
    with zipfile.ZipFile(path, "w") as archive:
        for number in range(192):
            pixels = rng.integers(0, 128, (96, 96, 3), np.uint8)
            pixels[..., number % 3] += 127
            Image.fromarray(pixels).save(jpeg := io.BytesIO(), "JPEG")
            name = ("red", "green", "blue")[number % 3]
            archive.writestr(f"{name}/{number}.jpg", jpeg.getvalue())
    return path


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(sys.argv[1] if len(sys.argv) > 1 else make_sample(Path(folder, "colours.zip")))
