"""Tiled TIFFs of 104 MB on S3: one 512-pixel crop from each an epoch, or each file whole."""

from __future__ import annotations

import io
import random
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import workloads
from benchmarks.job import Job, imported_forebay, measure
from benchmarks.jpegs import picture
from benchmarks.model import CPUS, Figures, Row, Scenario, Suite, Target

SLIDES, SIDE, TILE, CROP, BATCH = 24, 5888, 256, 512, 4
LINK_MB_S = 1250  # the slow store's, over all connections


def slides(out: Path, scale: float) -> None:
    import tifffile

    quarter = picture(np.random.default_rng(0), SIDE // 4, SIDE // 4)
    pixels = np.tile(np.asarray(quarter), (4, 4, 1))
    for i in workloads.scaled(SLIDES, scale):
        folder = out / f"class{i % 2}"
        folder.mkdir(exist_ok=True)
        tifffile.imwrite(folder / f"{i:04d}.tif", np.roll(pixels, 97 * i, 0), tile=(TILE, TILE))


def number(path: str) -> int:
    return int(path[-8:-4])


def ids(job: Job) -> list[range]:
    return [workloads.scaled(SLIDES, job.scale)]


def forebay(job: Job, *, epochs: int) -> Figures:
    fb = imported_forebay()

    def build() -> Iterable[Any]:
        dataset = fb.read_images(job.source("s3"), transform=fb.RandomCrop(CROP))
        return fb.Loader(dataset, BATCH, shuffle=True)

    def unpack(batch: Any) -> tuple[Any, Any]:
        return batch["image"], [number(path) for path in batch["path"]]

    figures = measure(job, build, unpack, ids(job), epochs=epochs)
    seconds = figures[f"edge_{epochs}"] - figures["edge_0"]
    return figures | {
        "overall": epochs * len(ids(job)[0]) / seconds,
        "share": 100 * job.fetched() / workloads.size(job.folder) / epochs,
    }


def boto3_tifffile(job: Job, *, workers: int) -> Figures:
    """The usual hand-written dataset. It keeps nothing, so its every epoch is like its first."""
    import boto3
    import tifffile
    import torch

    class Slides(torch.utils.data.Dataset):
        def __init__(self) -> None:
            listed = boto3.client("s3").list_objects_v2(Bucket=job.folder.name)
            self.keys, self.client = [entry["Key"] for entry in listed["Contents"]], None

        def __len__(self) -> int:
            return len(self.keys)

        def __getitem__(self, index: int) -> tuple[Any, int]:
            self.client = self.client or boto3.client("s3")  # one for each worker
            self.client.download_fileobj(job.folder.name, self.keys[index], data := io.BytesIO())
            data.seek(0)
            top, left = (random.randrange(SIDE - CROP + 1) for _ in range(2))
            crop = tifffile.imread(data)[top : top + CROP, left : left + CROP].copy()
            return torch.from_numpy(crop).permute(2, 0, 1), number(self.keys[index])

    def build() -> Iterable[Any]:
        return torch.utils.data.DataLoader(
            Slides(), BATCH, shuffle=True, num_workers=workers, multiprocessing_context="fork"
        )

    figures = measure(job, build, tuple, ids(job), epochs=1)
    share = 100 * job.fetched() / workloads.size(job.folder)
    return figures | {"overall": figures["first"], "share": share}


def whole(job: Job) -> Figures:
    fb = imported_forebay()

    def build() -> Iterable[Any]:
        return fb.Loader(fb.read_files(job.source("s3")), 1, shuffle=True)

    def unpack(batch: Any) -> tuple[Any, Any]:
        return batch["bytes"], [number(path) for path in batch["path"]]

    return with_link(job, measure(job, build, unpack, ids(job), epochs=2))


def warm(job: Job) -> Figures:
    """Into the cache only, as `forebay warm` does it."""
    from forebay.cli.main import app

    def build() -> Iterator[tuple[Any, Any]]:
        app(["warm", job.source("s3"), "--format", "files"], standalone_mode=False)
        yield [], ids(job)[0]

    figures = with_link(job, measure(job, build, tuple, ids(job), epochs=1))
    if workloads.size(job.cache) < workloads.size(job.folder):
        raise SystemExit("The cache does not hold every file.")
    return figures


def obstore_to_disk(job: Job, *, threads: int) -> Figures:
    """One stream a file. It neither verifies the files nor reads them back."""
    import obstore
    from obstore.store import S3Store

    store = S3Store(job.folder.name, endpoint=job.store, client_options={"allow_http": True})

    def download(key: str) -> tuple[Any, Any]:
        with (job.cache / Path(key).name).open("wb") as file:
            file.writelines(obstore.get(store, key).stream(1 << 20))
        return [], [number(key)]

    def build() -> Iterable[Any]:
        keys = [entry["path"] for entry in obstore.list(store).collect()]
        return ThreadPoolExecutor(threads).map(download, keys)

    return with_link(job, measure(job, build, tuple, ids(job), epochs=1))


def with_link(job: Job, figures: Figures) -> Figures:
    megabytes = workloads.size(job.folder) / 1e6 / len(ids(job)[0])
    return figures | {"link": 100 * figures["first"] * megabytes / LINK_MB_S}


SCENARIOS = {
    "crops": Scenario(
        "One 512-pixel crop from each, from S3 at 30 ms",
        ["first_batch", "first", "later", "overall", "share", "memory"],
    ),
    "whole": Scenario(
        "Whole files: two epochs of `read_files`, or one download",
        ["first_batch", "first", "later", "link", "fetched", "memory"],
    ),
}
HEADINGS = {
    "overall": "All epochs, samples/s",
    "share": "Fetched an epoch, % of the data",
    "link": "First epoch, % of the link",
}
ROWS = [
    # An epoch is only six batches, so one alone would measure little but the start.
    Row("crops/forebay", forebay, slides, {"epochs": 10}),
    Row("crops/boto3", boto3_tifffile, slides, {"workers": CPUS + 1}),
    Row("whole/forebay", whole, slides),
    Row("whole/warm", warm, slides),
    Row("whole/obstore", obstore_to_disk, slides, {"threads": SLIDES}),
]
TARGETS = [
    Target("Crops: fetched an epoch, %", "crops/forebay:share", at_most=4),
    Target("Crops, over boto3", "crops/forebay:overall", "crops/boto3:overall", at_least=20),
    Target("The same, first epoch", "crops/forebay:first", "crops/boto3:first", at_least=20),
    Target("Crops: peak memory, GB", "crops/forebay:memory", at_most=1),
    Target("Whole files, over obstore", "whole/forebay:first", "whole/obstore:first", at_least=0.9),
    Target("The same, only cached", "whole/warm:first", "whole/obstore:first", at_least=0.9),
    Target("Whole files: fetched in two epochs, x the data", "whole/forebay:fetched", at_most=1.05),
]

SUITE = Suite(SCENARIOS, ROWS, TARGETS, HEADINGS)
