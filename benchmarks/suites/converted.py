"""The photos as MDS, LitData and beton files, read by Forebay and by each format's own loader.

The crops are those of the `photos` suite. Each library converts the photos itself, shuffled and
with its default shard size, which is not timed. MDS and LitData keep the JPEGs as they are. FFCV
encodes them again, at its default quality of 90.
"""

from __future__ import annotations

import os
import random
import subprocess
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from benchmarks import peers, workloads
from benchmarks.job import Job
from benchmarks.model import CPUS, PROJECT, Figures, Row, Scenario, Suite, Target
from benchmarks.suites.decoded import ffcv
from benchmarks.suites.photos.contenders import (
    BATCH,
    SIZE,
    data_loader,
    number,
    tensor_transform,
    train,
)

EPOCHS = 2


def convert(peer: str, out: Path, scale: float) -> None:
    from benchmarks.runner import OFFLINE

    photos = workloads.ensure(out.parent, workloads.photos, scale)
    command = [peers.python(peer), "-m", __name__, peer, photos, out]
    subprocess.run(command, env=os.environ | OFFLINE, cwd=PROJECT, stdout=sys.stderr, check=True)


def photos_mds(out: Path, scale: float) -> None:
    convert("mosaicml", out, scale)


def photos_litdata(out: Path, scale: float) -> None:
    convert("litdata", out, scale)


def photos_beton(out: Path, scale: float) -> None:
    convert("ffcv", out, scale)


def write_mds(paths: list[Path], out: Path) -> None:
    from streaming import MDSWriter

    # As "jpeg" it would decode with Pillow, which is slower than torchvision is on bytes.
    with MDSWriter(out=str(out), columns={"image": "bytes", "label": "int"}) as writer:
        for path in paths:
            writer.write({"image": path.read_bytes(), "label": number(path.name)})


def write_litdata(paths: list[Path], out: Path) -> None:
    from litdata.streaming.writer import BinaryWriter
    from litdata.types import Jpeg

    writer = BinaryWriter(str(out), chunk_bytes="64MB")
    for at, path in enumerate(paths):
        writer[at] = {"image": Jpeg(path=str(path)), "label": number(path.name)}
    writer.done()
    writer.merge()


def write_beton(paths: list[Path], out: Path) -> None:
    from ffcv.fields import IntField, RGBImageField
    from ffcv.writer import DatasetWriter
    from PIL import Image

    class Photos:
        def __len__(self) -> int:
            return len(paths)

        def __getitem__(self, at: int) -> tuple[Any, int]:
            return Image.open(paths[at]).convert("RGB"), number(paths[at].name)

    fields = {"image": RGBImageField(write_mode="jpg"), "label": IntField()}
    # With several workers and NumPy 2 it writes a file that it cannot read.
    DatasetWriter(str(out / "photos.beton"), fields, num_workers=1).from_indexed_dataset(Photos())


def forebay(job: Job, *, reader: str, scheme: str | None) -> Figures:
    import torch  # noqa: F401  (Forebay imports it late, which would be after the clock starts)

    import forebay as fb

    def build() -> Iterable[Any]:
        dataset = getattr(fb, reader)(job.source(scheme))
        crops = dataset.decode(image=fb.RandomResizedCrop(SIZE, flip=True))
        return fb.Loader(crops, BATCH, shuffle=True)

    return train(job, build, lambda batch: (batch["image"], batch["label"]), epochs=EPOCHS)


def mosaicml(job: Job, *, workers: int, prefetch: int, shuffle_block: int | None) -> Figures:
    import boto3  # noqa: F401  (it imports this late)
    from streaming import StreamingDataset

    os.environ["S3_ENDPOINT_URL"], transform = job.store, tensor_transform()

    class Photos(StreamingDataset):
        def get_item(self, sample_id: int, retry: int = 7) -> tuple[Any, int]:
            sample = super().get_item(sample_id, retry)
            return transform(sample["image"]), sample["label"]

    def build() -> Iterable[Any]:
        dataset = Photos(
            remote=job.source("s3"),
            local=str(job.cache / "mosaicml"),
            shuffle=True,
            shuffle_block_size=shuffle_block,
            batch_size=BATCH,
        )
        # Forked workers would share its connection to the store, and stall for a minute.
        dataset.streams[0]._downloader.clean_up()
        return data_loader(dataset, workers, prefetch)

    return train(job, build, epochs=EPOCHS)


def litdata(job: Job, *, workers: int, prefetch: int) -> Figures:
    import s3fs  # noqa: F401  (LitData imports it late)
    from litdata import StreamingDataLoader, StreamingDataset
    from litdata.streaming import downloader
    from litdata.streaming.item_loader import PyTreeLoader
    from torchvision.transforms import v2

    downloader._OBSTORE_CLIENT_OPTIONS["allow_http"] = True  # it has no public way to say so
    # It reads a chunk that two workers share whole, for each photo in it, which makes it ten times
    # slower here. It does so in case the chunk is deleted, and its cache has room for all of these.
    PyTreeLoader.set_mmap_allowed_chunks = lambda self, _: setattr(
        self, "_mmap_allowed_chunks", range(len(self._chunks))
    )
    crop = v2.Compose([v2.RandomResizedCrop(SIZE), v2.RandomHorizontalFlip()])

    def build() -> Iterable[Any]:
        dataset = StreamingDataset(
            job.source("s3"),
            cache_dir=str(job.cache),
            shuffle=True,
            drop_last=False,
            transform=lambda sample: (crop(sample["image"].expand(3, -1, -1)), sample["label"]),
        )
        return StreamingDataLoader(
            dataset,
            batch_size=BATCH,
            num_workers=workers,
            prefetch_factor=prefetch,
            persistent_workers=True,
            multiprocessing_context="fork",
        )

    return train(job, build, epochs=EPOCHS)


MOSAICML = {"workers": CPUS + 1, "prefetch": 4, "shuffle_block": None}
LITDATA = {"workers": CPUS + 1, "prefetch": 4}
FFCV = {"workers": CPUS, "epochs": EPOCHS, "field": "label"}

FIGURES = ["first_batch", "first", "later", "fetched", "memory"]
SCENARIOS = {
    "mds": Scenario("MDS shards from S3 at 30 ms, with an empty cache", FIGURES),
    "chunks": Scenario("LitData chunks from S3 at 30 ms, with an empty cache", FIGURES),
    "beton": Scenario("A local beton file of JPEGs", ["first_batch", "first", "later", "memory"]),
}
ROWS = [
    Row("mds/mosaicml", mosaicml, photos_mds, MOSAICML, peer="mosaicml"),
    Row("mds/forebay", forebay, photos_mds, {"reader": "read_mds", "scheme": "s3"}),
    Row("chunks/litdata", litdata, photos_litdata, LITDATA, peer="litdata"),
    Row("chunks/forebay", forebay, photos_litdata, {"reader": "read_litdata", "scheme": "s3"}),
    Row("beton/ffcv", ffcv, photos_beton, FFCV, peer="ffcv"),
    Row("beton/forebay", forebay, photos_beton, {"reader": "read_beton", "scheme": None}),
]


def against(name: str, scenario: str, peer: str) -> list[Target]:
    ours, theirs = f"{scenario}/forebay", f"{scenario}/{peer}"
    return [
        Target(f"Cold, over {name}", f"{ours}:first", f"{theirs}:first", at_least=1.4),
        Target(f"Warm, over {name}", f"{ours}:later", f"{theirs}:later", at_least=1.4),
        Target(
            f"Wait for the first batch, over {name}",
            f"{ours}:first_batch",
            f"{theirs}:first_batch",
            at_most=1,
        ),
    ]


TARGETS = [
    *against("MosaicML Streaming", "mds", "mosaicml"),
    *against("LitData", "chunks", "litdata"),
    # FFCV's first epoch includes compiling its pipeline, so only the later one is compared.
    Target("Later, over FFCV", "beton/forebay:later", "beton/ffcv:later", at_least=2.5),
]

SUITE = Suite(SCENARIOS, ROWS, TARGETS)

if __name__ == "__main__":
    library, source, target = sys.argv[1:]
    shuffled = workloads.files(Path(source))
    random.Random(0).shuffle(shuffled)
    writers = {"mosaicml": write_mds, "litdata": write_litdata, "ffcv": write_beton}
    writers[library](shuffled, Path(target))
