"""Local photos, resized to 256 pixels once by `cache()`, then cropped at random every epoch.

FFCV does the same from a file that it must first convert the photos to. That is not timed, while
Forebay's first epoch, which fills the cache, is shown.
"""

from __future__ import annotations

import os
import subprocess
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from PIL import Image

from benchmarks import peers, workloads
from benchmarks.job import Job
from benchmarks.model import CPUS, PROJECT, Figures, Row, Scenario, Suite, Target
from benchmarks.suites.photos import IMAGEFOLDER
from benchmarks.suites.photos.contenders import BATCH, SIZE, imagefolder, number, train
from benchmarks.workloads import photos

KEPT = 256


def unpack(batch: Any) -> tuple[Any, Any]:
    return batch["image"], [number(path) for path in batch["path"]]


def forebay(job: Job, *, epochs: int) -> Figures:
    import torch  # noqa: F401  (Forebay imports it late, which would be after the clock starts)

    import forebay as fb

    def build() -> Iterable[Any]:
        resized = fb.read_images(job.source(None), transform=fb.Resize(KEPT)).cache()
        dataset = resized.decode(image=fb.RandomResizedCrop(SIZE, flip=True))
        return fb.Loader(dataset, BATCH, shuffle=True, seed=job.index)

    return train(job, build, unpack, epochs=epochs)


def counted(job: Job) -> Figures:
    """All jobs want the same photos at the same time. A function leaves a byte for each decode."""
    import forebay as fb

    tally = job.scratch / "decodes"

    def note(sample: Any) -> Any:
        with tally.open("ab") as stream:
            stream.write(b".")
        return sample

    def build() -> Iterable[Any]:
        resized = fb.read_images(job.source(None), transform=fb.Resize(KEPT)).map(note)
        dataset = resized.cache("v1").decode(image=fb.RandomResizedCrop(SIZE, flip=True))
        return fb.Loader(dataset, BATCH, shuffle=True, output="numpy")

    figures = train(job, build, unpack, epochs=1)
    return figures | {"decodes": tally.stat().st_size / len(workloads.files(job.folder))}


class Resized:
    """What FFCV converts: the pixels that Forebay caches, and each photo's number."""

    def __init__(self, folder: str) -> None:
        self.paths = workloads.files(Path(folder))

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> tuple[Any, int]:
        from torchvision.transforms.functional import resize

        with Image.open(self.paths[index]) as photo:
            return resize(photo.convert("RGB"), KEPT), number(self.paths[index].name)


def convert(source: str, target: str, mode: str) -> None:
    from ffcv.fields import IntField, RGBImageField
    from ffcv.writer import DatasetWriter

    fields = {"image": RGBImageField(mode, jpeg_quality=90), "number": IntField()}
    DatasetWriter(target, fields, num_workers=CPUS).from_indexed_dataset(Resized(source))


def write_beton(out: Path, scale: float, mode: str) -> None:
    source = workloads.ensure(out.parent, photos, scale)
    command = [peers.python("ffcv"), "-m", __name__, source, out / "photos.beton", mode]
    environment = os.environ | {"PYTHONPATH": str(PROJECT)}
    subprocess.run(command, env=environment, stdout=sys.stderr, check=True)


def photos_256_raw_beton(out: Path, scale: float) -> None:
    write_beton(out, scale, "raw")


def photos_256_jpeg_beton(out: Path, scale: float) -> None:
    write_beton(out, scale, "jpg")


def ffcv(job: Job, *, epochs: int, workers: int, field: str = "number") -> Figures:
    """Its first epoch includes compiling the pipeline."""
    from ffcv.fields.decoders import IntDecoder, RandomResizedCropRGBImageDecoder
    from ffcv.loader import Loader, OrderOption
    from ffcv.transforms import RandomHorizontalFlip, ToTensor

    def build() -> Iterable[Any]:
        crop = RandomResizedCropRGBImageDecoder((SIZE, SIZE))
        return Loader(
            str(job.folder / "photos.beton"),
            BATCH,
            num_workers=workers,
            order=OrderOption.RANDOM,
            drop_last=False,
            pipelines={
                "image": [crop, RandomHorizontalFlip(), ToTensor()],
                field: [IntDecoder(), ToTensor()],
            },
        )

    return train(job, build, epochs=epochs)


FFCV = {"epochs": 3, "workers": CPUS}
SCENARIOS = {
    "local": Scenario("From local files", ["first_batch", "first", "later", "cached", "private"]),
    "four": Scenario(
        "Four jobs fill the cache at once, in one order (a quarter of the photos)",
        ["seconds", "decodes"],
    ),
}
HEADINGS = {"decodes": "Decodes of each photo"}
ROWS = [
    Row("local/forebay", forebay, photos, {"epochs": 3}),
    Row("local/imagefolder", imagefolder, photos, IMAGEFOLDER | {"epochs": 2}),
    Row("local/ffcv-raw", ffcv, photos_256_raw_beton, FFCV, peer="ffcv"),
    Row("local/ffcv-jpeg", ffcv, photos_256_jpeg_beton, FFCV, peer="ffcv"),
    Row("four/forebay", counted, photos, scale=0.25, jobs=4),
]
TARGETS = [
    Target("Later, over ImageFolder", "local/forebay:later", "local/imagefolder:later", at_least=8),
    Target("Four jobs: decodes of each photo", "four/forebay:decodes", at_most=1.1),
]

SUITE = Suite(SCENARIOS, ROWS, TARGETS, HEADINGS)

if __name__ == "__main__":  # in FFCV's environment
    convert(*sys.argv[1:])
