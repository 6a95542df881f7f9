"""Run four Tune trials on one machine, with one copy of the data between them.

    python examples/desktop.py [folder of Parquet files]

The files have a vector `x` and a `label` of 0 or 1. With none given, a few small ones are made.
"""

import sys
import tempfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from ray import tune

import forebay as fb


def trial(config, rows):
    """Logistic regression. Each batch is scored before it is learnt from."""
    weights = np.zeros(len(rows[0]["x"]))
    with fb.Loader(rows, config["batch_size"], shuffle=True, output="numpy") as loader:
        for _ in range(2):
            right = []
            for batch in loader:
                errors = (1 + np.tanh(batch["x"] @ weights / 2)) / 2 - batch["label"]
                weights -= config["rate"] * errors @ batch["x"] / len(errors)
                right.append(np.mean(abs(errors) < 0.5))
            tune.report({"accuracy": float(np.mean(right))})


def main(source):
    rows = fb.read_parquet(source, columns=["x", "label"])
    space = {"rate": tune.grid_search([0.01, 1.0]), "batch_size": tune.grid_search([64, 512])}
    results = tune.Tuner(tune.with_parameters(trial, rows=rows), param_space=space).fit()
    best = results.get_best_result("accuracy", "max")
    finished = len(results) - results.num_errors
    print(f"Best of {finished} trials: {best.config}, accuracy {best.metrics['accuracy']:.3f}")


def make_sample(folder):
    rng = np.random.default_rng(0)
    for part in range(4):
        x = rng.normal(size=(5000, 16)).astype(np.float32)
        vectors = pa.FixedSizeListArray.from_arrays(x.ravel(), 16)
        table = pa.table({"x": vectors, "label": (x.sum(axis=1) > 0).astype(np.int64)})
        pq.write_table(table, f"{folder}/part-{part}.parquet")
    return folder


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(sys.argv[1] if len(sys.argv) > 1 else make_sample(folder))
