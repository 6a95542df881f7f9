"""Each way to get shuffled batches of 8 rows of 2,048 tokens, as int64 tensors."""

from __future__ import annotations

import os
import sys
import time
from collections.abc import Callable, Iterable
from functools import partial
from itertools import islice
from typing import Any

from benchmarks import workloads
from benchmarks.job import Job, imported_forebay, touch
from benchmarks.model import PROJECT, Figures
from benchmarks.suites.text.corpus import EOS, LENGTH, Bare, texts_by_file, tokenizer_file

BATCH = 8


def rates(build: Callable[[], Iterable[Any]], epochs: int, steps: int | None = None) -> Figures:
    """Millions of tokens a second. The clock starts before the dataset is built."""
    edges, counts, first_batch = [time.monotonic()], [], None
    loader = build()
    for _ in range(epochs):
        counts.append(0)
        for batch in islice(loader, steps):
            first_batch = first_batch or time.monotonic() - edges[0]
            for values in batch.values():
                touch(values)
            counts[-1] += batch["input_ids"].numel()
        edges.append(time.monotonic())
    figures = {"first_batch": first_batch, "edge_0": edges[0], "edge_1": edges[-1]}
    figures |= {"tokens": counts[0] / 1e6, "cold": counts[0] / 1e6 / (edges[1] - edges[0])}
    if epochs > 1:
        figures["warm"] = sum(counts[1:]) / 1e6 / (edges[-1] - edges[1])
    return figures


def bare(job: Job, *, at_once: int) -> Figures:
    """The least that the work could cost: the text is in memory, and the tokens are dropped."""
    encode = Bare(job.folder)
    tokens = seconds = 0.0
    for texts in texts_by_file(job.folder):
        began = time.monotonic()
        for at in range(0, len(texts), at_once):
            tokens += sum(len(ids) + 1 for ids in encode(texts[at : at + at_once]))
        seconds += time.monotonic() - began
    return {"tokens": tokens / 1e6, "cold": tokens / 1e6 / seconds}


def _forebay() -> Any:
    sys.path.append(str(PROJECT / "src"))  # A peer's environment does not see the installed one.
    import pyarrow.json  # noqa: F401
    import tokenizers  # noqa: F401

    return imported_forebay()


def _tokenized(fb: Any, job: Job) -> Any:
    return fb.read_jsonl(job.source("s3")).tokenize(tokenizer_file(job.folder))


def forebay(job: Job, *, epochs: int = 1, steps: int | None = None) -> Figures:
    fb = _forebay()

    def build() -> Iterable[Any]:
        rows = _tokenized(fb, job).pack(LENGTH)
        return fb.Loader(rows, BATCH, shuffle=True, batches_per_epoch=steps)

    return rates(build, epochs)


def read_tokens(job: Job) -> Figures:
    fb = _forebay()
    rows = fb.read_tokens(job.source("s3"), LENGTH, eos=EOS)
    return rates(lambda: fb.Loader(rows, BATCH, shuffle=True), 3)


def resume(job: Job) -> Figures:
    """Two ranks read 90% of the corpus. One of four then goes on, with an empty cache."""
    fb = _forebay()
    steps = int(0.9 * workloads.size(job.folder) / 5 / LENGTH / 64)

    def loader(rank: int, ranks: int) -> Any:
        options = {"shuffle": True, "batches_per_epoch": 10**9, "rank": rank, "world_size": ranks}
        return fb.Loader(_tokenized(fb, job).pack(LENGTH), 64 // ranks, **options)

    def pages(cache: Any) -> int:
        return len(list(cache.rglob("*-tokens1-*")))

    for rank in 1, 0:
        with loader(rank, 2) as before:
            sum(1 for _ in islice(before, steps))
            state = before.state_dict()
    os.environ["FOREBAY_CACHE_DIR"] = str(empty := job.scratch / "empty")
    began = time.monotonic()
    with loader(3, 4) as after:
        after.load_state_dict(state)
        next(iter(after))
        waited = time.monotonic() - began
    return {"first_batch": waited, "again": 100 * pages(empty) / pages(job.cache)}


def padding(job: Job, *, length: int) -> Figures:
    fb = _forebay()
    tokens = _tokenized(fb, job)
    lengths = tokens.column("length")

    def waste(real: int, batches: Iterable[Any]) -> float:
        return 100 - 100 * real / sum(batch["input_ids"].numel() for batch in batches)

    ended = int(lengths.sum()) + len(lengths)
    whole = tokens.pack(length, split_documents=False, overflow="split")
    short = tokens.filter(lambda row: row["length"] <= length, columns=["length"])
    alike = fb.Loader(short.select("input_ids", "length"), 32, sampler=fb.ByLength(), pad=EOS)
    return {
        "split": waste(ended, fb.Loader(tokens.pack(length), BATCH)),
        "whole": waste(ended, fb.Loader(whole, BATCH)),
        "alike": waste(int(lengths[lengths <= length].sum()), alike),
    }


def huggingface(job: Job, *, workers: int, at_once: int) -> Figures:
    """A batched `map` that returns whole batches as arrays. It shuffles files, and few batches."""
    import datasets
    from torch.utils.data import DataLoader

    urls = [f"{job.store}/{job.folder.name}/{file.name}" for file in workloads.files(job.folder)]
    if workers:
        os.environ["TOKENIZERS_PARALLELISM"] = "false"

    def build() -> Iterable[Any]:
        encode = Bare(job.folder)

        def batches(table: dict[str, list[str]]) -> dict[str, Any]:
            rows = encode.rows(table["text"]).astype("int64")
            return {"input_ids": [rows[at : at + BATCH] for at in range(0, len(rows), BATCH)]}

        texts = datasets.IterableDataset.from_json(urls)
        packed = texts.map(batches, batched=True, batch_size=at_once, remove_columns=["text"])
        forked = {"multiprocessing_context": "fork", "prefetch_factor": 16} if workers else {}
        return DataLoader(packed.shuffle(0, buffer_size=100), None, num_workers=workers, **forked)

    return rates(build, 1)


def _as_batch(rows: list[Any], labelled: bool = True) -> dict[str, Any]:
    """`labelled` adds the two columns that keep documents apart, as Forebay's batches have."""
    import numpy as np
    import torch

    tokens = np.stack(rows)
    batch = {"input_ids": tokens.astype("int64")}
    if labelled:
        begins = np.ones(tokens.shape, bool)
        begins[:, 1:] = tokens[:, :-1] == EOS
        starts = np.flatnonzero(begins)
        batch["labels"] = batch["input_ids"].copy()
        batch["labels"].ravel()[starts] = -100
        firsts = np.repeat(starts, np.diff(starts, append=tokens.size))
        batch["position_ids"] = (np.arange(tokens.size) - firsts).reshape(tokens.shape)
    return {name: torch.from_numpy(values) for name, values in batch.items()}


def _worker_options(workers: int) -> dict[str, Any]:
    more = {"prefetch_factor": 16, "multiprocessing_context": "fork"} if workers else {}
    return {"batch_size": BATCH, "num_workers": workers, **more}


def litdata(job: Job, *, workers: int, labelled: bool = True) -> Figures:
    import s3fs  # noqa: F401  (LitData imports it late)
    from litdata import StreamingDataLoader, StreamingDataset, TokensLoader
    from litdata.streaming import downloader

    downloader._OBSTORE_CLIENT_OPTIONS["allow_http"] = True  # it has no public way to say so

    def build() -> Iterable[Any]:
        options = {"cache_dir": str(job.cache), "shuffle": True, "drop_last": False}
        dataset = StreamingDataset(job.source("s3"), item_loader=TokensLoader(LENGTH), **options)
        collate = partial(_as_batch, labelled=labelled)
        return StreamingDataLoader(dataset, collate_fn=collate, **_worker_options(workers))

    return rates(build, 3)


def mosaicml(job: Job, *, workers: int) -> Figures:
    import boto3  # noqa: F401  (it imports this late)
    from streaming import StreamingDataset
    from torch.utils.data import DataLoader

    os.environ["S3_ENDPOINT_URL"] = job.store

    def collate(samples: list[Any]) -> dict[str, Any]:
        return _as_batch([sample["tokens"] for sample in samples])

    def build() -> Iterable[Any]:
        options = {"local": str(job.cache / "mosaicml"), "shuffle": True, "batch_size": BATCH}
        dataset = StreamingDataset(remote=job.source("s3"), **options)
        dataset.streams[0]._downloader.clean_up()  # Forked workers would share its connection.
        return DataLoader(dataset, collate_fn=collate, **_worker_options(workers))

    return rates(build, 2)
