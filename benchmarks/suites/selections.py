"""Selections and joins of a table that is four times the cache, beside the plain table.

Each run is one shuffled first epoch from the store, with nothing counted before it. The rate is of
the rows that are read: a split or a filter reads the rows that it leaves out too. The bytes include
what is fetched ahead for the next epoch.
"""

from __future__ import annotations

import os
import time
from typing import Any

import numpy as np

from benchmarks import workloads
from benchmarks.job import Job, touch
from benchmarks.model import Figures, Row, Scenario, Suite, Target

BATCH = 1024
SELECTIONS = ("split", "filter", "concat", "mix")


def select(job: Job, name: str) -> Any:
    import forebay as fb

    whole = fb.read_csv(job.source("s3"))
    if name == "split":
        return whole.split(0.9, 0.1)[0]
    if name == "filter":
        return whole.filter(lambda row: row["id"] % 10 > 0, columns=["id"])
    halves = [fb.read_csv(f"{job.source('s3')}/*[{digits}].csv") for digits in ("02468", "13579")]
    return whole if name == "plain" else getattr(fb, name)(halves)


def epoch(job: Job, *, name: str) -> Figures:
    import forebay as fb

    size = workloads.size(job.folder)
    os.environ["FOREBAY_CACHE_LIMIT"] = str(size // 4)
    began = time.monotonic()
    dataset = select(job, name).stack(x=[f"x{n}" for n in range(30)])
    labels = []
    with fb.Loader(dataset, BATCH, shuffle=True, output="numpy", shuffle_bytes=size // 8) as loader:
        for batch in loader:
            touch(batch["x"])
            labels.append(np.count_nonzero(np.bincount(batch["label"])))
        seconds = time.monotonic() - began
    rows = workloads.CSV_ROWS * len(list(job.folder.glob("*.csv")))
    return {"rate": rows / seconds, "times": job.fetched() / size, "labels": float(np.mean(labels))}


HEADINGS = {
    "rate": "Rows read/s",
    "times": "Fetched, x the data",
    "labels": "Labels in a batch, of 8",
}
SCENARIOS = {"stream": Scenario("CSV from S3, with a cache of a quarter of it", list(HEADINGS))}
ROWS = [
    Row(f"stream/{name}", epoch, workloads.csv, {"name": name}) for name in ("plain", *SELECTIONS)
]
TARGETS = []
for name in SELECTIONS:
    for figure, bound in ("rate", {"at_least": 0.8}), ("times", {"at_most": 1.1}):
        ratio = f"stream/{name}:{figure}", f"stream/plain:{figure}"
        TARGETS.append(Target(f"{name} over plain: {HEADINGS[figure]}", *ratio, **bound))

SUITE = Suite(SCENARIOS, ROWS, TARGETS, HEADINGS)
