"""The photos of the `photos` suite, packed: as WebDataset's tar shards, and as one zip.

Every run is one cold epoch from the slow store, of the same crops in the same batches of 64.
"""

from __future__ import annotations

import zipfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from benchmarks import workloads
from benchmarks.job import Job, imported_forebay
from benchmarks.model import Figures, Row, Scenario, Suite, Target
from benchmarks.suites.photos import WEBDATASET
from benchmarks.suites.photos.contenders import BATCH, SIZE, number, photo_tars, train, webdataset
from benchmarks.workloads import photos


def write_zip(out: Path, scale: float, method: int) -> None:
    source = workloads.ensure(out.parent, photos, scale)
    with zipfile.ZipFile(out / "photos.zip", "w", method) as archive:
        for file in workloads.files(source):
            archive.write(file, file.relative_to(source))


def photos_stored_zip(out: Path, scale: float) -> None:
    write_zip(out, scale, zipfile.ZIP_STORED)


def photos_deflated_zip(out: Path, scale: float) -> None:
    """As `zip -r` makes it, though JPEGs hardly shrink."""
    write_zip(out, scale, zipfile.ZIP_DEFLATED)


def shards(job: Job) -> Figures:
    fb = imported_forebay()

    def build() -> Iterable[Any]:
        dataset = fb.read_webdataset(job.source("s3"))
        dataset = dataset.decode(jpg=fb.RandomResizedCrop(SIZE, flip=True))
        return fb.Loader(dataset, BATCH, shuffle=True)

    def unpack(batch: Any) -> tuple[Any, Any]:
        return batch["jpg"], [number(key) for key in batch["__key__"]]

    return train(job, build, unpack, epochs=1)


def images(job: Job, *, inside: str = "") -> Figures:
    fb = imported_forebay()

    fetched = []

    def build() -> Iterator[Any]:
        transform = fb.RandomResizedCrop(SIZE, flip=True)
        dataset = fb.read_images(f"{job.source('s3')}/{inside}", transform=transform)
        for batch in fb.Loader(dataset, BATCH, shuffle=True):
            if not fetched:
                fetched.append(job.fetched())
            yield batch

    def unpack(batch: Any) -> tuple[Any, Any]:
        return batch["image"], [number(path) for path in batch["path"]]

    figures = train(job, build, unpack, epochs=1)
    return figures | {"by_first_batch": 100 * fetched[0] / workloads.size(job.folder)}


SCENARIOS = {
    "tars": Scenario(
        "48 tar shards from S3 at 30 ms, with an empty cache",
        ["first_batch", "first", "fetched", "memory"],
    ),
    "zip": Scenario(
        "One zip from S3 at 30 ms, with an empty cache",
        ["first_batch", "by_first_batch", "first", "fetched", "memory"],
    ),
}
HEADINGS = {"by_first_batch": "Fetched by the first batch, % of the data"}
ZIP = {"inside": "photos.zip"}
ROWS = [
    Row("tars/forebay", shards, photo_tars),
    Row("tars/webdataset", webdataset, photo_tars, WEBDATASET, peer="webdataset"),
    Row("zip/stored", images, photos_stored_zip, ZIP),
    Row("zip/loose-files", images, photos),
    Row("zip/deflated", images, photos_deflated_zip, ZIP),
]
TARGETS = [
    Target("Tars, over WebDataset", "tars/forebay:first", "tars/webdataset:first", at_least=1.6),
    Target(
        "Their first batch", "tars/forebay:first_batch", "tars/webdataset:first_batch", at_most=1
    ),
    Target("Zip: fetched by the first batch, %", "zip/stored:by_first_batch", at_most=25),
    Target("Stored zip, over loose files", "zip/stored:first", "zip/loose-files:first", at_least=1),
    Target(
        "Deflated zip, over loose files", "zip/deflated:first", "zip/loose-files:first", at_least=1
    ),
]

SUITE = Suite(SCENARIOS, ROWS, TARGETS, HEADINGS)
