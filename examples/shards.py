"""Train a classifier on CSV shards, with no pause between epochs.

    python examples/shards.py                     on a few small shards that it makes
    python examples/shards.py gs://logs/clicks    on yours

The files have a `label` column, numbered from 0. Every column of floats is a feature.
"""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from torch import nn

import forebay as fb


def make_shards(folder: Path) -> None:
    """Each shard holds one label, so training works only if the shuffle mixes them."""
    rng = np.random.default_rng(0)
    header = ",".join(["label", *(f"x{number}" for number in range(8))])
    for label in range(8):
        features = rng.normal(size=(2000, 8)) + 4 * np.eye(8)[label]
        rows = np.column_stack([np.full(2000, label), features])
        np.savetxt(folder / f"part-{label}.csv", rows, "%.5g", ",", header=header, comments="")


def train(source: str, classes: int, epochs: int) -> None:
    rows = fb.read_csv(source, types={"label": int})
    features = [name for name, value in rows[0].items() if isinstance(value, float)]
    dataset = rows.stack(x=features).select("x", "label")
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = nn.Linear(len(features), classes).to(device)
    optimiser = torch.optim.Adam(model.parameters(), lr=0.05)

    with fb.Loader(dataset, batch_size=1024, shuffle=True, device=device) as loader:
        for epoch in range(epochs):
            began, losses = time.perf_counter(), []
            for batch in loader:
                if not losses:
                    waited = 1000 * (time.perf_counter() - began)
                loss = nn.functional.cross_entropy(model(batch["x"]), batch["label"])
                optimiser.zero_grad()
                loss.backward()
                optimiser.step()
                losses.append(loss.item())
            print(f"epoch {epoch + 1}: began after {waited:.1f} ms, loss {np.mean(losses):.3f}")


def main() -> None:
    parser = argparse.ArgumentParser(description="Train a classifier on CSV shards.")
    parser.add_argument("source", nargs="?", help="a file, a folder, a bucket or a pattern")
    parser.add_argument("--classes", type=int, default=8, help="how many labels there are")
    parser.add_argument("--epochs", type=int, default=3)
    options = parser.parse_args()
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as folder:
        if options.source is None:
            make_shards(Path(folder))
        train(options.source or folder, options.classes, options.epochs)


if __name__ == "__main__":
    main()
