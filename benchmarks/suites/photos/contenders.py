"""Each contender's way to shuffled batches of 64 photos, and the conversions that they need.

Peers deliver a photo's number where they would deliver its label, which costs the same and lets the
loop check the epoch. They decode with `decode_image` and transform uint8 tensors with v2, which
took a third less CPU than Pillow in trials.
"""

from __future__ import annotations

import math
import os
import random
import tarfile
import time
import warnings
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from PIL import Image

from benchmarks import workloads
from benchmarks.job import Job, imported_forebay, measure
from benchmarks.model import Figures

BATCH, SIZE, RESIZED = 64, 224, 256
SHARDS = 48  # divides evenly among 2, 3, 4, 6, 8, 12 or 16 workers, so that none ends early
STEP_LOOPS = 1_000_000  # about 50 ms of CPython 3.11 on a server's core


def number(path: str) -> int:
    return int(path.removesuffix(".jpg")[-7:])


def busy_step(batch: object = None) -> None:
    """A fixed amount of work that holds the GIL, so that whatever slows it down shows."""
    total = 0
    for i in range(STEP_LOOPS):
        total += i & 7


def train(
    job: Job,
    build: Callable[[], Iterable[Any]],
    unpack: Callable[[Any], tuple[Any, Any]] = tuple,
    *,
    epochs: int,
    busy: bool = False,
) -> Figures:
    ids = [range(len(workloads.scaled(workloads.PHOTOS, job.scale)))]
    if not busy:
        return measure(job, build, unpack, ids, epochs=epochs)
    began = time.monotonic()
    for _ in range(10):
        busy_step()
    alone = {"step_alone_ms": 1e3 * (time.monotonic() - began) / 10}
    return alone | measure(job, build, unpack, ids, epochs=epochs, step=busy_step)


def users_transform() -> Callable[[Image.Image], Any]:
    """The pipeline of torchvision's ImageNet example, from a PIL image to normalised floats."""
    from torchvision import transforms

    return transforms.Compose(
        [
            transforms.RandomResizedCrop(SIZE),
            transforms.RandomHorizontalFlip(),
            transforms.ToTensor(),
            transforms.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225]),
        ]
    )


def tensor_transform(centre: bool = False) -> Callable[[bytes | str], Any]:
    """From a JPEG's bytes or path to its uint8 crop."""
    import torch
    from torchvision.io import decode_image
    from torchvision.transforms import v2

    warnings.filterwarnings("ignore", "The given buffer is not writable")  # it is only read
    first, second = v2.RandomResizedCrop(SIZE), v2.RandomHorizontalFlip()
    if centre:
        first, second = v2.Resize(RESIZED), v2.CenterCrop(SIZE)

    def transform(jpeg: bytes | str) -> Any:
        source = jpeg if isinstance(jpeg, str) else torch.frombuffer(jpeg, dtype=torch.uint8)
        return second(first(decode_image(source, "RGB")))

    return transform


def data_loader(dataset: Any, workers: int, prefetch: int, **options: Any) -> Iterable[Any]:
    from torch.utils.data import DataLoader

    return DataLoader(
        dataset,
        BATCH,
        num_workers=workers,
        prefetch_factor=prefetch,
        persistent_workers=True,
        multiprocessing_context="fork",  # the quickest start, and the least memory
        **options,
    )


def forebay(
    job: Job,
    *,
    epochs: int,
    scheme: str | None = None,
    busy: bool = False,
    pil: bool = False,
    centre: bool = False,
    kernel: str = "1",
) -> Figures:
    fb = imported_forebay()

    transform = users_transform() if pil else fb.RandomResizedCrop(SIZE, flip=True)
    if centre:
        transform = [fb.Resize(RESIZED), fb.CenterCrop(SIZE)]
    os.environ["FOREBAY_KERNEL"] = kernel

    def build() -> Iterable[Any]:
        dataset = fb.read_images(job.source(scheme), transform=transform, fuse=False)
        return fb.Loader(dataset, BATCH, shuffle=True, seed=job.index)

    def unpack(batch: Any) -> tuple[Any, Any]:
        return batch["image"], [number(path) for path in batch["path"]]

    return train(job, build, unpack, epochs=epochs, busy=busy)


def imagefolder(
    job: Job,
    *,
    epochs: int,
    workers: int,
    prefetch: int,
    busy: bool = False,
    pil: bool = False,
    centre: bool = False,
) -> Figures:
    from torchvision.datasets import ImageFolder

    reading = {"transform": users_transform()} if pil else {"loader": tensor_transform(centre)}

    def build() -> Iterable[Any]:
        dataset = ImageFolder(job.folder, **reading)
        dataset.samples = [(path, number(path)) for path, _ in dataset.samples]
        return data_loader(dataset, workers, prefetch, shuffle=True)

    return train(job, build, epochs=epochs, busy=busy)


def dali(job: Job, *, epochs: int, threads: int, prefetch: int) -> Figures:
    from nvidia.dali import fn, pipeline_def
    from nvidia.dali.plugin.pytorch import DALIGenericIterator, LastBatchPolicy

    @pipeline_def(
        batch_size=BATCH, num_threads=threads, device_id=None, prefetch_queue_depth=prefetch
    )
    def pipeline(paths: list[str]) -> tuple[Any, Any]:
        jpegs, numbers = fn.readers.file(
            files=paths,
            labels=[number(path) for path in paths],
            shuffle_after_epoch=True,
            pad_last_batch=True,
            name="files",
        )
        # This decodes only the crop. Its default area and ratio are torchvision's.
        crops = fn.decoders.image_random_crop(jpegs, device="cpu")
        resized = fn.resize(crops, size=[SIZE, SIZE])
        return fn.flip(resized, horizontal=fn.random.coin_flip()), numbers

    def build() -> Iterable[Any]:
        return DALIGenericIterator(
            pipeline([str(path) for path in job.folder.glob("*/*.jpg")]),
            ["image", "number"],
            reader_name="files",
            last_batch_policy=LastBatchPolicy.PARTIAL,
            auto_reset=True,
        )

    return train(job, build, lambda batch: (batch[0]["image"], batch[0]["number"]), epochs=epochs)


def photo_tars(out: Path, scale: float) -> None:
    """WebDataset's conversion, which is not timed: the same JPEGs, shuffled into tar shards."""
    paths = workloads.files(workloads.ensure(out.parent, workloads.photos, scale))
    random.Random(0).shuffle(paths)
    for shard in range(min(SHARDS, len(paths))):
        # The default format adds a second header to each file, which is slow to parse.
        with tarfile.open(out / f"{shard:03d}.tar", "w", format=tarfile.USTAR_FORMAT) as tar:
            for path in paths[shard::SHARDS]:
                tar.add(path, path.name)


def webdataset(job: Job, *, workers: int, prefetch: int) -> Figures:
    """It reads over plain HTTP from known names, so it neither lists nor signs its requests."""
    import webdataset as wds

    shards, transform = workloads.files(job.folder), tensor_transform()

    def build() -> Iterable[Any]:
        urls = [f"{job.store}/{job.folder.name}/{shard.name}" for shard in shards]
        dataset = wds.WebDataset(urls, shardshuffle=SHARDS, empty_check=False).shuffle(1000)
        dataset = dataset.map(lambda sample: (transform(sample["jpg"]), number(sample["__key__"])))
        return data_loader(dataset, workers, prefetch)

    return train(job, build, epochs=1)


def litdata(job: Job, *, workers: int, prefetch: int, downloads: int | None, keep: bool) -> Figures:
    import s3fs  # noqa: F401  (LitData imports these late)
    import uvloop  # noqa: F401
    from litdata import StreamingRawDataset
    from litdata.raw.indexer import FileIndexer
    from litdata.streaming import downloader

    downloader._OBSTORE_CLIENT_OPTIONS["allow_http"] = True  # it has no public way to say so
    transform = tensor_transform()

    class ReadOnlyIndexer(FileIndexer):
        def _upload_to_cloud(self, *arguments: object) -> None:
            """The store takes no writes, and the attempt would only cost LitData time."""

    class Photos(StreamingRawDataset):
        def __getitems__(self, indices: list[int]) -> list[tuple[Any, int]]:
            jpegs = super().__getitems__(indices)
            numbers = [number(self.items[index].path) for index in indices]
            return list(zip(map(transform, jpegs), numbers, strict=True))

    def build() -> Iterable[Any]:
        dataset = Photos(
            job.source("s3"),
            cache_dir=str(job.cache),
            indexer=ReadOnlyIndexer(max_depth=None),
            recompute_index=True,  # rather than look in the bucket for an index first
            cache_files=keep,
            max_concurrent_downloads=downloads,
        )
        return data_loader(dataset, workers, prefetch, shuffle=True)

    return train(job, build, epochs=1)


def quality(job: Job) -> Figures:
    """The PSNR of Forebay's worst photo against torchvision's transforms on Pillow's pixels."""
    from torchvision import transforms

    fb = imported_forebay()

    def worst(ours: Any, theirs: list[Any]) -> float:
        reference, errors = transforms.Compose([*theirs, transforms.PILToTensor()]), []
        with fb.Loader(fb.read_images(job.source(None), transform=ours), BATCH) as loader:
            for batch in loader:
                for image, path in zip(batch["image"], batch["path"], strict=True):
                    with Image.open(job.folder / path) as photo:
                        errors.append(
                            float((reference(photo.convert("RGB")).float() - image).square().mean())
                        )
        return 10 * math.log10(255**2 / max(errors)) if max(errors) else math.inf

    return {
        "resize_db": worst(fb.Resize((SIZE, SIZE)), [transforms.Resize((SIZE, SIZE))]),
        "crop_db": worst(
            [fb.Resize(256), fb.CenterCrop(SIZE)],
            [transforms.Resize(256), transforms.CenterCrop(SIZE)],
        ),
    }
