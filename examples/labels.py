"""Learn an embedding from batches of 16 labels x 32 images, with a folder of Arrow for each label.

python examples/labels.py                 on a small made-up dataset
python examples/labels.py s3://faces      on yours: LABEL/*.arrow, with an `image` column
"""

import argparse
import io
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import torch
from PIL import Image
from torch import nn

import forebay as fb

LABELS, IMAGES = 16, 32


def train(source: str, epochs: int) -> None:
    ds = fb.read_arrow(source, columns=["image"], labels="folder")
    ds = ds.decode(image=fb.Resize((112, 112)))
    device = "cuda" if torch.cuda.is_available() else "cpu"
    loader = fb.Loader(ds, LABELS, shuffle=True, sampler=fb.PerLabel(IMAGES), device=device)
    print(f"{len(ds.classes)} labels, {len(loader)} batches an epoch")

    torch.manual_seed(0)
    model = nn.Sequential(nn.AvgPool2d(16), nn.Flatten(), nn.Linear(3 * 7 * 7, 32)).to(device)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    for epoch in range(epochs):
        for step, batch in enumerate(loader):
            images = batch["image"]
            if epoch == step == 0:
                print(f"images are shaped {tuple(images.shape)}")
            embedded = model(images.flatten(0, 1) / 255).unflatten(0, images.shape[:2])
            loss = prototype_loss(embedded)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        print(f"epoch {epoch}: loss {loss.item():.3f}")


def prototype_loss(embedded: torch.Tensor) -> torch.Tensor:
    """Half of each label's images give its centre, and the others should be nearest to it."""
    support, queries = embedded.chunk(2, dim=1)
    distances = torch.cdist(queries.flatten(0, 1), support.mean(1))
    labels = torch.arange(len(queries), device=queries.device).repeat_interleave(queries.shape[1])
    return nn.functional.cross_entropy(-distances, labels)


def make_data(folder: Path) -> None:
    """Each label is a pattern, and its images are that pattern with noise."""
    rng = np.random.default_rng(0)
    for label in range(LABELS):
        pattern, images = rng.integers(0, 128, (8, 8, 3), np.uint8), []
        for noise in rng.integers(0, 128, (2 * IMAGES, 8, 8, 3), np.uint8):
            Image.fromarray(pattern + noise).resize((64, 64)).save(file := io.BytesIO(), "JPEG")
            images.append(file.getvalue())
        table = pa.table({"image": images})
        (folder / f"label{label}").mkdir()
        with pa.ipc.new_stream(folder / f"label{label}" / "data.arrow", table.schema) as writer:
            writer.write_table(table)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("source", nargs="?", help="a path or URL with a folder for each label")
    parser.add_argument("--epochs", type=int, default=3)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if options.source is None:
            make_data(Path(folder))
        train(options.source or folder, options.epochs)
