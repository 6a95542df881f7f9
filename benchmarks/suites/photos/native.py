"""The peers that decode on threads of native code: TurboLoader and SPDL."""

from __future__ import annotations

import itertools
import math
import random
import tarfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from benchmarks import workloads
from benchmarks.job import Job
from benchmarks.model import Figures
from benchmarks.suites.photos.contenders import BATCH, SIZE, number, tensor_transform, train


def photo_tar(out: Path, scale: float) -> None:
    """TurboLoader's conversion, which is not timed: the same JPEGs in one tar, by number."""
    paths = workloads.files(workloads.ensure(out.parent, workloads.photos, scale))
    with tarfile.open(out / "photos.tar", "w", format=tarfile.USTAR_FORMAT) as tar:
        for path in sorted(paths, key=lambda path: path.name):
            tar.add(path, path.name)


def turboloader(job: Job, *, epochs: int, prefetch: int, antialias: bool) -> Figures:
    """It decodes only the crop, and gives only float32. It sizes its own pool of threads."""
    from turboloader import DataLoader

    class Epochs:
        def __init__(self) -> None:
            self.numbers = itertools.count()
            self.loader = DataLoader(
                str(job.folder / "photos.tar"),
                BATCH,
                shuffle=True,
                image_size=SIZE,
                output_format="pytorch",
                train_aug=True,
                antialias=antialias,
                prefetch_batches=prefetch,
            )

        def __iter__(self) -> Iterator[Any]:
            self.loader.set_epoch(next(self.numbers))
            return iter(self.loader)

    return train(job, Epochs, lambda batch: (batch[0], batch[1]["indices"]), epochs=epochs)


def random_crop_filter(width: int, height: int) -> str:
    """FFmpeg's filters for a random resized crop and a flip, drawn as torchvision draws them."""
    crop = ""
    for _ in range(10):
        area = width * height * random.uniform(0.08, 1)
        ratio = math.exp(random.uniform(math.log(3 / 4), math.log(4 / 3)))
        wide, tall = round(math.sqrt(area * ratio)), round(math.sqrt(area / ratio))
        if wide <= width and tall <= height:
            left, top = random.randint(0, width - wide), random.randint(0, height - tall)
            crop = f"crop={wide}:{tall}:{left}:{top},"
            break
    flip = "hflip," * (random.random() < 0.5)
    return f"{crop}{flip}scale={SIZE}:{SIZE}:flags=bilinear,format=rgb24"


def spdl(job: Job, *, epochs: int, threads: int, ffmpeg: bool) -> Figures:
    """One pipeline runs through all the epochs, with SPDL's own decoder or with torchvision's."""
    import spdl.io
    import torch
    from spdl.pipeline import PipelineBuilder

    torch.set_num_threads(1)
    transform = tensor_transform()

    def with_ffmpeg(path: str) -> Any:
        packets = spdl.io.demux_image(path)
        filters = random_crop_filter(packets.codec.width, packets.codec.height)
        return spdl.io.decode_packets(packets, filter_desc=filters)

    def load(paths: list[str]) -> tuple[Any, list[int]]:
        if ffmpeg:
            images = spdl.io.to_torch(spdl.io.convert_frames(list(map(with_ffmpeg, paths))))
        else:
            images = torch.stack(list(map(transform, paths)))
        return images, list(map(number, paths))

    class Epochs:
        def __init__(self) -> None:
            paths = [str(path) for path in job.folder.glob("*/*.jpg")]
            orders = (random.sample(paths, len(paths)) for _ in range(epochs))
            starts = range(0, len(paths), BATCH)
            builder = PipelineBuilder().add_source(
                o[at : at + BATCH] for o in orders for at in starts
            )
            builder.pipe(load, concurrency=threads, output_order="input").add_sink(4)
            self.pipeline = builder.build(num_threads=threads)
            self.pipeline.start()
            self.batches, self.count = iter(self.pipeline), len(starts)

        def __iter__(self) -> Iterator[Any]:
            return itertools.islice(self.batches, self.count)

    def build() -> Iterable[Any]:
        built.append(Epochs())
        return built[0]

    built: list[Epochs] = []
    try:
        return train(job, build, epochs=epochs)
    finally:
        for each in built:
            each.pipeline.stop()
