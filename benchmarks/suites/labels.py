"""A folder of Arrow for each label: batches of 16 labels x 32 JPEG thumbnails.

An epoch deals each label once, so it is short, and a run takes many. The check is that every label
came with its 32 samples in each. Rates are in samples a second: a batch is 512.
"""

from __future__ import annotations

import os
import resource
import warnings
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import workloads
from benchmarks.job import Job, imported_forebay, measure
from benchmarks.model import CPUS, Figures, Row, Scenario, Suite, Target
from benchmarks.workloads import labels

P, K, SIZE = 16, 32, (112, 112)


def one_label(out: Path, scale: float) -> None:
    """One stream of 2 GB, in record batches of 100 rows like the others."""
    import pyarrow as pa

    images = pa.array(workloads.thumbnails())
    (out / "label0").mkdir()
    schema = pa.schema({"id": pa.int64(), "image": pa.binary()})
    with pa.ipc.new_stream(out / "label0" / "data-00000-of-00001.arrow", schema) as writer:
        for part in workloads.scaled(round(2e9 / images.nbytes), scale):
            ids = np.arange(len(images)) + len(images) * part
            writer.write_table(pa.table([ids, images], schema=schema), max_chunksize=100)


def train(job: Job, build: Callable[[], Iterable[Any]], epochs: int) -> Figures:
    dealt = [range(len(workloads.files(job.folder)))] * K
    return measure(job, build, lambda batch: (batch["image"], batch["label"]), dealt, epochs=epochs)


def forebay(
    job: Job,
    *,
    epochs: int,
    decode: bool = False,
    scheme: str | None = None,
    p: int = P,
    seed: int = 0,
) -> Figures:
    import pyarrow  # noqa: F401  (Forebay imports these late, after the clock starts)

    fb = imported_forebay()

    def build() -> Iterable[Any]:
        dataset = fb.read_arrow(job.source(scheme), labels="folder")
        len(dataset.classes)  # lists now, so that the first batch can be timed apart from that
        if decode:
            dataset = dataset.decode(image=fb.Resize(SIZE))
        return fb.Loader(dataset, p, shuffle=True, seed=seed, sampler=fb.PerLabel(K))

    return train(job, build, epochs)


def few_descriptors(job: Job) -> Figures:
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
    return forebay(job, epochs=1) | {"finished": 1}


def from_disk(job: Job) -> Figures:
    """One draw with none of the file in the page cache, the first walk and look-ahead included."""
    for file in workloads.files(job.folder):
        with file.open("rb") as stream:
            os.posix_fadvise(stream.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    return forebay(job, epochs=1, p=1)


def from_store(job: Job, *, epochs: int) -> Figures:
    """One loader finds the offsets. What a second fetches is set against the rows that it gives."""
    forebay(job, epochs=1, scheme="s3", seed=1)
    before = job.fetched()
    figures = forebay(job, epochs=epochs, scheme="s3")
    delivered = workloads.size(job.folder) * epochs * K / workloads.LABEL_ROWS
    return figures | {"overhead": (job.fetched() - before) / delivered}


def huggingface(job: Job, *, epochs: int, workers: int, decode: bool = False) -> Figures:
    import datasets
    import torch
    from torch.utils.data import DataLoader
    from torchvision.io import decode_jpeg
    from torchvision.transforms.v2.functional import resize

    warnings.filterwarnings("ignore", "The given buffer is not writable")  # it is only read

    class Draws:
        """A batch sampler over the labels' datasets, laid end to end."""

        def __init__(self, sizes: list[int]) -> None:
            self.sizes, self.starts = sizes, np.cumsum([0, *sizes])
            self.rng = np.random.default_rng(0)

        def draw(self, label: int) -> np.ndarray:
            return self.starts[label] + self.rng.choice(self.sizes[label], K, replace=False)

        def __iter__(self) -> Iterator[list[int]]:
            order = self.rng.permutation(len(self.sizes))
            for at in range(0, len(order), P):
                yield np.concatenate([self.draw(label) for label in order[at : at + P]]).tolist()

    def collate(rows: dict[str, list[Any]]) -> dict[str, Any]:
        images, label = rows["image"], np.reshape(rows["id"], (-1, K)) // workloads.LABEL_ROWS
        if decode:
            jpegs = [torch.frombuffer(image, dtype=torch.uint8) for image in images]
            pixels = [resize(image, SIZE) for image in decode_jpeg(jpegs, "RGB")]
            images = torch.utils.data.default_collate(pixels).unflatten(0, (-1, K))
        return {"image": images, "label": label}

    def build() -> Iterable[Any]:
        parts = [datasets.Dataset.from_file(str(file)) for file in workloads.files(job.folder)]
        return DataLoader(
            datasets.concatenate_datasets(parts),
            batch_size=None,  # a draw is one lookup, with no dict made for each row
            sampler=Draws([len(part) for part in parts]),
            collate_fn=collate,
            num_workers=workers,
            persistent_workers=workers > 0,
            multiprocessing_context="fork" if workers else None,
        )

    return train(job, build, epochs)


# Sending bytes back from workers costs more than looking them up, so they only pay for decoding.
HF_BYTES, HF_DECODED = {"workers": 0}, {"workers": CPUS}

BYTES, DECODED = {"epochs": 30}, {"epochs": 6, "decode": True}
RATES = ["first_batch", "first_batch_once_built", "first", "later", "cached"]

SUITE = Suite(
    scenarios={
        "bytes": Scenario("Undecoded bytes, local", RATES),
        "decoded": Scenario("Decoded to 112 pixels, local", RATES),
        "many": Scenario("Ten times the labels, with 256 file descriptors", RATES),
        "disk": Scenario("One draw from a label of 2 GB, page cache dropped", ["seconds", "read"]),
        "store": Scenario("From S3, offsets known (a fifth of the labels)", ["later", "overhead"]),
    },
    headings={"overhead": "Fetched, x the bytes delivered"},
    rows=[
        Row("bytes/forebay", forebay, labels, BYTES),
        Row("bytes/huggingface", huggingface, labels, HF_BYTES | BYTES, peer="huggingface"),
        Row("decoded/forebay", forebay, labels, DECODED),
        Row("decoded/huggingface", huggingface, labels, HF_DECODED | DECODED, peer="huggingface"),
        Row("many/forebay", few_descriptors, workloads.tenfold(labels)),
        Row("disk/forebay", from_disk, one_label, in_memory=False),
        Row("store/forebay", from_store, labels, {"epochs": 5}, scale=0.2),
    ],
    targets=[
        Target(
            "Bytes, over Hugging Face", "bytes/forebay:later", "bytes/huggingface:later", at_least=3
        ),
        Target(
            "Decoded, over Hugging Face",
            "decoded/forebay:later",
            "decoded/huggingface:later",
            at_least=2,
        ),
        Target(
            "Time to the first batch after listing, ten times the labels over once",
            "many/forebay:first_batch_once_built",
            "bytes/forebay:first_batch_once_built",
            at_most=1.1,
        ),
        Target("Left in the cache, x the data", "bytes/forebay:cached", at_most=0.01),
        Target("Read for one draw, x the file", "disk/forebay:read", at_most=0.02),
        Target("Fetched, x the bytes delivered", "store/forebay:overhead", at_most=3),
        Target("Epochs finished with 256 descriptors", "many/forebay:finished", at_least=1),
    ],
)
