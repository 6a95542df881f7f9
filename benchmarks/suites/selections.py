"""Selections and joins of data that is four times the cache, beside the plain reader.

Each run is one shuffled first epoch from the store, with nothing counted before it. The rate is of
the rows that are read: a split or a filter reads the rows that it leaves out too. The bytes include
what is fetched ahead for the next epoch.
"""

from __future__ import annotations

import os
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from benchmarks import workloads
from benchmarks.job import Job, touch
from benchmarks.model import Figures, Row, Scenario, Suite, Target
from benchmarks.suites.csv import FEATURES, csv_tenfold
from benchmarks.suites.photos.contenders import photo_tars

BATCH = 1024
# A smaller table than this share of the CSV is cut into smaller blocks, which cost more time a row
# and less memory. With the default `shuffle_bytes`, no table is streamed that is so small.
FULL_BLOCKS = 0.65
SELECTIONS = ("split", "filter", "concat", "mix")


def select(job: Job, name: str, tars: bool = False) -> Any:
    import forebay as fb

    read, ending = (fb.read_webdataset, "tar") if tars else (fb.read_csv, "csv")

    def keep_most(dataset: Any) -> Any:
        if tars:
            return dataset.filter(lambda row: row["__key__"][-1] != "0", columns=["__key__"])
        return dataset.filter(lambda row: row["id"] % 10 > 0, columns=["id"])

    whole = read(job.source("s3"))
    halves = [read(f"{job.source('s3')}/*[{digits}].{ending}") for digits in ("02468", "13579")]
    made: dict[str, Callable[[], Any]] = {
        "plain": lambda: whole,
        "split": lambda: whole.split(0.9, 0.1)[0],
        "filter": lambda: keep_most(whole),
        "concat": lambda: fb.concat(halves),
        "mix": lambda: fb.mix(halves),
        "nested": lambda: keep_most(whole.split(0.9, 0.1)[0]),
    }
    return made[name]()


def epoch(job: Job, *, name: str, tars: bool = False, copies: int = 1) -> Figures:
    import forebay as fb

    size = workloads.size(job.folder)
    os.environ["FOREBAY_CACHE_LIMIT"] = str(size // 4)
    options = {"shuffle": True, "output": "numpy", "shuffle_bytes": size // copies // 8}
    began = time.monotonic()
    dataset = select(job, name, tars) if tars else select(job, name).stack(x=FEATURES)
    labels = []
    with fb.Loader(dataset, 64 if tars else BATCH, **options) as loader:
        for batch in loader:
            touch(batch["jpg" if tars else "x"])
            if not tars:
                labels.append(np.count_nonzero(np.bincount(batch["label"])))
        ended = time.monotonic()
    figures = {"times": job.fetched() / size, "edge_0": began, "edge_1": ended}
    if tars:
        return figures
    rows = workloads.CSV_ROWS * len(list(job.folder.glob("*.csv")))
    return figures | {"rate": rows / (ended - began), "labels": float(np.mean(labels))}


HEADINGS = {
    "rate": "Rows read/s",
    "times": "Fetched, x the data",
    "labels": "Labels in a batch, of 8",
}
SCENARIOS = {
    "stream": Scenario("CSV from S3, with a cache of a quarter of it", list(HEADINGS)),
    "tars": Scenario("Tars from S3, likewise", ["times"]),
    "nested": Scenario("A filter of a split of the CSV (two thirds of it)", ["private"]),
}
NAMES = ("plain", *SELECTIONS)
ROWS = [
    *(
        Row(f"stream/{name}", epoch, workloads.csv, {"name": name}, scale=2 * FULL_BLOCKS)
        for name in NAMES
    ),
    *(Row(f"tars/{name}", epoch, photo_tars, {"name": name, "tars": True}) for name in NAMES),
    Row("nested/once", epoch, workloads.csv, {"name": "nested"}, scale=FULL_BLOCKS),
    Row("nested/tenfold", epoch, csv_tenfold, {"name": "nested", "copies": 10}, scale=FULL_BLOCKS),
]
TARGETS = [
    Target(
        f"{scenario}: {name} over plain: {HEADINGS[figure]}",
        f"{scenario}/{name}:{figure}",
        f"{scenario}/plain:{figure}",
        **bound,
    )
    for scenario, figure, bound in [
        ("stream", "rate", {"at_least": 0.8}),
        ("stream", "times", {"at_most": 1.1}),
        ("tars", "times", {"at_most": 1.1}),
    ]
    for name in SELECTIONS
]
TARGETS.append(
    Target(
        "Private memory, ten times the rows over once",
        "nested/tenfold:private",
        "nested/once:private",
        at_most=1.1,
    )
)

SUITE = Suite(SCENARIOS, ROWS, TARGETS, HEADINGS)
