"""What a long run meets: stalled requests, a small cache, a million files, hundreds of epochs."""

from __future__ import annotations

import gc
import itertools
import os
import time
import urllib.request
from pathlib import Path
from typing import Any

from benchmarks import workloads
from benchmarks.job import Job
from benchmarks.memory import own_tree
from benchmarks.model import Figures, Row, Scenario, Suite, Target
from benchmarks.suites.photos import contenders
from benchmarks.workloads import photos

FOLDERS, FILES_A_FOLDER = 1_000, 1_000
SAMPLED_BATCHES, BATCH = 100, 64


def tiny_files(out: Path, scale: float) -> None:
    """A million files of 100 bytes. Hard links keep them from filling the disk."""
    for folder in workloads.scaled(FOLDERS, scale):
        (first := out / f"{folder:04d}" / "0000.bin").parent.mkdir()
        first.write_bytes(bytes(100))
        for number in range(1, FILES_A_FOLDER):
            os.link(first, f"{first.parent}/{number:04d}.bin")


def stalled(job: Job, *, share: float) -> Figures:
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    direct.open(f"{job.store}/_set?straggle={share}").close()
    return contenders.forebay(job, epochs=1, scheme="s3")


def half_cache(job: Job, *, epochs: int) -> Figures:
    """The hits are what the store did not have to send, whenever the look-ahead asked for it."""
    import forebay as fb

    size = workloads.size(job.folder)
    fb.configure(cache_limit=size // 2)
    sent = []
    with fb.Loader(fb.read_files(job.source("s3")), BATCH, shuffle=True, output="numpy") as loader:
        for _ in range(epochs):
            for _ in loader:
                pass
            time.sleep(2)  # The look-ahead is then equally full at each edge.
            sent.append(job.fetched())
    return {"hits": 100 * (1 - (sent[-1] - sent[0]) / (size * (epochs - 1)))}


def listing(job: Job) -> Figures:
    import forebay as fb

    dataset, began = fb.read_files(job.source("s3")), time.monotonic()
    if len(dataset) != FILES_A_FOLDER * len(workloads.scaled(FOLDERS, job.scale)):
        raise SystemExit(f"{len(dataset):,} files were listed.")
    listed = time.monotonic()
    with fb.Loader(dataset, BATCH, shuffle=True, output="numpy") as loader:
        batches = iter(loader)
        next(batches)
        started = time.monotonic()
        count = sum(len(batch["path"]) for batch in itertools.islice(batches, SAMPLED_BATCHES))
        ended = time.monotonic()
    rate = count / (ended - started)
    return {"listing": listed - began, "rate": rate, "edge_0": began, "edge_1": ended}


def paginator(job: Job) -> Figures:
    import boto3

    pages = boto3.client("s3").get_paginator("list_objects_v2").paginate(Bucket=job.folder.name)
    began = time.monotonic()
    files = [(each["Key"], each["Size"]) for page in pages for each in page["Contents"]]
    if len(files) != FILES_A_FOLDER * len(workloads.scaled(FOLDERS, job.scale)):
        raise SystemExit(f"{len(files):,} files were listed.")
    ended = time.monotonic()
    return {"listing": ended - began, "edge_0": began, "edge_1": ended}


def repeated(job: Job, *, loaders: int, epochs: int) -> Figures:
    """What the process tree holds at the end, less what it held a quarter of the way."""
    import forebay as fb

    def make() -> Any:
        dataset = fb.read_images(job.source("s3"), transform=fb.RandomResizedCrop(64))
        return fb.Loader(dataset, 16, shuffle=True, output="numpy")

    def held() -> list[float]:
        gc.collect()
        time.sleep(1)
        each = [(p.memory_full_info().pss / 1e6, p.num_threads(), p.num_fds()) for p in own_tree()]
        return [sum(values) for values in zip(*each, strict=True)]

    done, marks = 0, []
    for _ in range(loaders):
        loader = make()
        for _ in range(epochs):
            for _ in loader:
                pass
            if (done := done + 1) in (loaders * epochs // 4, loaders * epochs):
                marks.append(held())
    growth = (last - first for first, last in zip(*marks, strict=True))
    return dict(zip(["more_mb", "more_threads", "more_descriptors"], growth, strict=True))


SCENARIOS = {
    "stalls": Scenario("Photos from S3, cold, with 2% of requests stalled for 3 s", ["first"]),
    "half": Scenario("Photos from S3 with a cache of half their size", ["hits", "cached"]),
    "million": Scenario("Small files in folders of 1,000, from S3", ["listing", "rate", "memory"]),
    "flat": Scenario("100 photos from S3", ["more_mb", "more_threads", "more_descriptors"]),
}
HEADINGS = {
    "hits": "Hits from epoch 2 on, %",
    "listing": "Listing, s",
    "rate": "Samples/s, cold",
    "more_mb": "Growth after the 50th, MB",
    "more_threads": "Threads",
    "more_descriptors": "Descriptors",
}

ROWS = [
    Row("stalls/none", stalled, photos, {"share": 0}),
    Row("stalls/some", stalled, photos, {"share": 0.02}),
    Row("half/forebay", half_cache, photos, {"epochs": 3}, scale=0.5),
    Row("million/forebay", listing, tiny_files),
    Row("million/boto3", paginator, tiny_files),
    Row("million/forebay-10000", listing, tiny_files, scale=0.01),
    Row("flat/200-epochs", repeated, photos, {"loaders": 1, "epochs": 200}, scale=0.01),
    Row("flat/200-loaders", repeated, photos, {"loaders": 200, "epochs": 1}, scale=0.01),
]

TARGETS = [
    Target("With stalls, over without", "stalls/some:first", "stalls/none:first", at_least=0.85),
    Target("Hits with half a cache, %", "half/forebay:hits", at_least=45),
    Target("Listing, over boto3", "million/forebay:listing", "million/boto3:listing", at_most=0.25),
    Target("Memory with a million files, GB", "million/forebay:memory", at_most=0.3),
    Target(
        "Rate with a million files, over 10,000",
        "million/forebay:rate",
        "million/forebay-10000:rate",
        at_least=1,
    ),
    *(
        Target(f"{HEADINGS[figure]}, {row}", f"flat/{row}:{figure}", at_most=most)
        for row in ("200-epochs", "200-loaders")
        for figure, most in [("more_mb", 10), ("more_threads", 0), ("more_descriptors", 0)]
    ),
]

SUITE = Suite(SCENARIOS, ROWS, TARGETS, HEADINGS)
