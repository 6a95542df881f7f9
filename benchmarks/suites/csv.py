"""CSV shards in a bucket: shuffled batches of 1,024 rows, the 30 floats as one matrix.

The step sleeps, as a loop that waits for a GPU does. Forebay has its default settings, but for the
cache's limit where a scenario is about that. The peer downloads and parses every epoch anew.
"""

from __future__ import annotations

import io
import os
import shutil
import statistics
import time
import urllib.request
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import workloads
from benchmarks.job import Job, measure
from benchmarks.model import CPUS, Figures, Row, Scenario, Suite, Target
from benchmarks.workloads import csv

BATCH = 1024
FEATURES = [f"x{i}" for i in range(30)]
PLACES = ("start", "middle", "end")


def csv_by_label(out: Path, scale: float) -> None:
    """The same shards, renamed so that each label's are neighbours."""
    for shard, file in enumerate(workloads.files(workloads.ensure(out.parent, csv, scale))):
        (out / f"label{shard % 8}-{file.name}").hardlink_to(file)


def csv_joined(out: Path, scale: float) -> None:
    """The same rows in one file, sorted by label."""
    with (out / "all.csv").open("wb") as joined:
        for file in workloads.files(workloads.ensure(out.parent, csv_by_label, scale)):
            with file.open("rb") as shard:
                header = shard.readline()
                joined.write(b"" if joined.tell() else header)
                shutil.copyfileobj(shard, joined)


def train(
    job: Job,
    build: Callable[[], Iterable[Any]],
    *,
    epochs: int,
    step_ms: float = 0,
    count_labels: bool = False,
    copies: int = 1,
) -> Figures:
    labels: list[int] = []

    def step(batch: Any) -> None:
        if count_labels:
            labels.append(len(np.unique(np.asarray(batch["label"]))))
        if step_ms:
            time.sleep(step_ms / 1e3)

    def unpack(batch: Any) -> tuple[Any, Any]:
        return batch["x"], batch["id"]

    ids = range(len(workloads.scaled(workloads.CSV_SHARDS, job.scale)) * workloads.CSV_ROWS)
    figures = measure(job, build, unpack, [ids] * copies, epochs=epochs, step=step)
    if labels:
        width, half = max(1, len(labels) // 50), len(labels) // 2
        windows = labels[:width], labels[half : half + width], labels[-width:]
        figures |= zip(PLACES, map(statistics.fmean, windows), strict=True)
    return figures


def forebay(job: Job, *, scheme: str = "s3", cache_share: float = 0, **loop: Any) -> Figures:
    if cache_share:
        os.environ["FOREBAY_CACHE_LIMIT"] = str(round(cache_share * workloads.size(job.folder)))
    import torch  # noqa: F401

    import forebay.formats.text.csv.format  # noqa: F401  (it would be imported after the clock starts)
    from forebay import Loader, read_csv

    def build() -> Iterable[Any]:
        return Loader(read_csv(job.source(scheme)).stack(x=FEATURES), BATCH, shuffle=True)

    return train(job, build, **loop)


def pandas(job: Job, *, workers: int, engine: str, mix: int, whole: bool, **loop: Any) -> Figures:
    """Each worker shuffles the rows of `mix` shards together, and cuts them into batches.

    With `whole` it hands them over uncut and the training process cuts them, which saves a message
    for each batch. Shards are listed with boto3 and fetched by plain, unsigned HTTP.
    """
    import boto3
    import pandas as pd
    import pyarrow.csv  # noqa: F401
    import torch
    from torch.utils.data import DataLoader, IterableDataset, get_worker_info

    def read(key: str) -> Any:
        with urllib.request.urlopen(f"{job.store}/{job.folder.name}/{key}") as reply:
            return pd.read_csv(io.BytesIO(reply.read()), engine=engine)

    def cut(rows: dict[str, Any]) -> Iterator[dict[str, Any]]:
        for at in range(0, len(rows["id"]), BATCH):
            yield {name: column[at : at + BATCH] for name, column in rows.items()}

    class Shards(IterableDataset):
        def __init__(self, keys: list[str]) -> None:
            self.keys, self.rng = keys, np.random.default_rng(0)  # the same in every worker

        def __iter__(self) -> Iterator[dict[str, Any]]:
            mine = self.rng.permutation(self.keys)[get_worker_info().id :: workers]
            for at in range(0, len(mine), mix):
                frame = pd.concat(map(read, mine[at : at + mix]))
                order = torch.randperm(len(frame)).numpy()
                rows = {name: frame[name].to_numpy()[order] for name in ("id", "label")}
                rows["x"] = frame[FEATURES].to_numpy(np.float32)[order]  # quicker than dtype=
                yield from [rows] if whole else cut(rows)

    class Batches:
        def __init__(self) -> None:
            pages = boto3.client("s3").get_paginator("list_objects_v2")
            keys = list(pages.paginate(Bucket=job.folder.name).search("Contents[].Key"))
            self.loader = DataLoader(
                Shards(keys),
                batch_size=None,
                collate_fn=None if whole else dict,  # a small array is quicker piped than shared
                num_workers=workers,
                prefetch_factor=2 if whole else 64,
                persistent_workers=True,
                multiprocessing_context="fork",
            )

        def __iter__(self) -> Iterator[dict[str, Any]]:
            for rows in self.loader:
                yield from cut(rows) if whole else [rows]

    return train(job, Batches, **loop)


PANDAS = {"workers": 2 * CPUS, "engine": "c", "mix": 1, "whole": True}

csv_tenfold = workloads.tenfold(csv)
STEP, IDLE = {"epochs": 2, "step_ms": 5}, {"epochs": 3}
SMALL = {"epochs": 2, "step_ms": 10, "cache_share": 0.25}
MIX, TENFOLD = {"epochs": 1, "count_labels": True}, {"epochs": 1, "copies": 10}
WAITS = ["first", "later", "gap", "waiting", "fetched"]
RATES = ["first_batch", "first", "later", "private"]

SUITE = Suite(
    scenarios={
        "step": Scenario("With a step of 5 ms", WAITS),
        "small": Scenario("With a cache a quarter of the data's size and a step of 10 ms", WAITS),
        "idle": Scenario("With no step", RATES),
        "tenfold": Scenario("With no step and ten times the shards", RATES),
        "mix": Scenario("Labels in a batch, of 8, when each shard holds one", list(PLACES)),
    },
    headings={place: f"At the {place} (2% of the epoch)" for place in PLACES},
    rows=[
        Row("step/forebay", forebay, csv, STEP),
        Row("step/forebay-gs", forebay, csv, STEP | {"scheme": "gs"}),
        Row("step/pandas", pandas, csv, PANDAS | STEP),
        Row("small/forebay", forebay, csv, SMALL),
        Row("idle/forebay", forebay, csv, IDLE),
        Row("idle/pandas", pandas, csv, PANDAS | IDLE),
        Row("tenfold/forebay", forebay, csv_tenfold, TENFOLD),
        Row("tenfold/pandas", pandas, csv_tenfold, PANDAS | TENFOLD),
        Row("mix/forebay", forebay, csv, MIX),
        Row("mix/forebay-sorted", forebay, csv_by_label, MIX),
        Row("mix/forebay-one-file", forebay, csv_joined, MIX),
        Row("mix/pandas", pandas, csv, PANDAS | MIX),
    ],
    targets=[
        Target("Wait between epochs from s3://, steps", "step/forebay:gap", at_most=2),
        Target("Wait between epochs from gs://, steps", "step/forebay-gs:gap", at_most=2),
        Target("Waiting in later epochs from s3://, %", "step/forebay:waiting", at_most=2),
        Target("Waiting in later epochs from gs://, %", "step/forebay-gs:waiting", at_most=2),
        Target("Wait between epochs with a small cache, steps", "small/forebay:gap", at_most=2),
        Target("Cold, over pandas", "idle/forebay:first", "idle/pandas:first", at_least=1.2),
        Target("Later, over pandas", "idle/forebay:later", "idle/pandas:later", at_least=10),
        *(
            Target(claim, f"{key}/forebay:first_batch", f"{key}/pandas:first_batch", at_most=1)
            for key, claim in [
                ("idle", "Time to the first batch, over pandas"),
                ("tenfold", "The same, with ten times the shards"),
            ]
        ),
        *(
            Target(f"Labels at the {place}, {layout}", f"mix/{row}:{place}", at_least=7.8)
            for row, layout in [
                ("forebay", "shards in turn"),
                ("forebay-sorted", "sorted shards"),
                ("forebay-one-file", "one sorted file"),
            ]
            for place in PLACES
        ),
        Target(
            "Private memory, ten times the rows over once",
            "tenfold/forebay:private",
            "idle/forebay:private",
            at_most=1.1,
        ),
        Target(
            "Cold rows a second, ten times the rows over once",
            "tenfold/forebay:first",
            "idle/forebay:first",
            at_least=0.9,
        ),
    ],
)
