"""What each of eight nodes fetches through selections, and how quickly those are read and planned.

A node is a process with a cache of its own, as in the `ranks` suite. The tables are twice as large
as `shuffle_bytes`, and nothing is counted or indexed before.
"""

from __future__ import annotations

import time
import tracemalloc
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import workloads
from benchmarks.job import Job, fingerprint, touch
from benchmarks.model import CPUS, Figures, Row, Scenario, Suite, Target
from benchmarks.suites.ranks import BATCH, DATA, RANKS, SAMPLES, gather, ids, join_nodes, read
from benchmarks.suites.ray import cluster

NODES = 8
ENDINGS = {"csv": "csv", "parquet": "parquet", "tars": "tar"}
FILE_ROWS, GROUP_ROWS = 10**6, 10**5


def halves(job: Job, kind: str) -> list[Any]:
    patterns = [f"*[{digits}].{ENDINGS[kind]}" for digits in ("02468", "13579")]
    return [read(f"{job.source('s3')}/{pattern}", kind) for pattern in patterns]


def worst_node(job: Job, *, kind: str, form: str) -> Figures:
    """`form` is "chosen" for a split, a filter and a mix, or the name of the loader's option."""
    import torch.distributed as dist

    import forebay as fb

    join_nodes(job)
    size = workloads.size(job.folder)
    dataset = read(job.source("s3"), kind)
    options: dict[str, Any] = {"shard": "blocks"}
    if form == "chosen":
        key = "__key__" if kind == "tars" else "id"
        parts = [half.split(0.9, 0.1)[0] for half in halves(job, kind)]
        dataset = fb.mix([p.filter(lambda row: str(row[key])[-1] != "0", [key]) for p in parts])
        options = {"shuffle": True, "shuffle_bytes": size // 2}
    elif form == "node":
        fb.configure(cache_limit=size // 5)
        options = {"shuffle": "node"}
    fetched = [[0] * job.jobs]
    with fb.Loader(dataset, BATCH // job.jobs, output="numpy", num_workers=0, **options) as loader:
        for _ in range(2):
            seen = 0
            for step, batch in enumerate(loader):
                seen += fingerprint(ids(batch))
                if step % 16 == 0:
                    dist.barrier()
            total, whole = sum(gather(seen)), fingerprint(np.arange(count := dataset.count()))
            if total[0] != count or (form != "chosen" and (total != whole).any()):
                raise SystemExit("An epoch did not deliver its samples.")
            fetched.append(gather(loader.stats()["bytes_fetched"]))
    others = max(0, job.fetched() - sum(fetched[-1])) / job.jobs
    first, later = np.diff(fetched, axis=0) / (share := size / job.jobs)
    dist.destroy_process_group()
    return {"worst_first": first.max() + others / share, "worst_later": later.max()}


def rate(build: Any) -> Figures:
    """One cold pass over a filtered mix of two equal halves, in rows that are kept a second."""
    began = time.monotonic()
    rows = 0
    for batch in build():
        touch(batch["x"])
        if not (np.asarray(batch["label"]) < 5).all():
            raise SystemExit("A row was not filtered out.")
        rows += len(batch["id"])
    return {"first": rows / (time.monotonic() - began), "rows": rows}


def filtered_mix(job: Job, *, expression: bool) -> Figures:
    from pyarrow.compute import field

    import forebay as fb

    def build() -> Iterable[Any]:
        keep = field("label") < 5 if expression else lambda row: row["label"] < 5
        dataset = fb.mix([half.filter(keep, ["label"]) for half in halves(job, "parquet")])
        budget = workloads.size(job.folder) // 2
        return fb.Loader(dataset, BATCH, shuffle=True, shuffle_bytes=budget, output="numpy")

    return rate(build)


def huggingface(job: Job, *, workers: int) -> Figures:
    """With the filter pushed into the Parquet reader, and whole Arrow batches in the workers."""
    import datasets
    from torch.utils.data import DataLoader

    urls = [f"{job.store}/{job.folder.name}/{file.name}" for file in workloads.files(job.folder)]

    def build() -> Iterable[Any]:
        parts = [
            datasets.IterableDataset.from_parquet(urls[at::2], filters=[("label", "<", 5)])
            for at in range(2)
        ]
        mixed = datasets.interleave_datasets(parts).shuffle(0, buffer_size=10 * BATCH)
        batches = mixed.with_format("numpy").batch(BATCH)
        return DataLoader(batches, None, num_workers=workers, multiprocessing_context="fork")

    return rate(build)


def ray_data(job: Job) -> Figures:
    from pyarrow.fs import S3FileSystem
    from ray import data
    from ray.data.expressions import col

    store = S3FileSystem(endpoint_override=job.store, region="us-east-1")
    paths = [f"{job.folder.name}/{file.name}" for file in workloads.files(job.folder)]

    def build() -> Iterable[Any]:
        first, second = (
            data.read_parquet(paths[at::2], filesystem=store).filter(expr=col("label") < 5)
            for at in range(2)
        )
        return first.mix(second).iter_batches(
            batch_size=BATCH, local_shuffle_buffer_size=10 * BATCH
        )

    with cluster(job, head=CPUS):
        return rate(build)


def one_group_in_ten(job: Job) -> Figures:
    from pyarrow.compute import field

    import forebay as fb

    kept = len(workloads.files(job.folder)) * workloads.PARQUET_ROWS // 10
    dataset = fb.read_parquet(job.source("s3")).filter(field("id") < kept)
    batches = fb.Loader(dataset, BATCH, shuffle=True, output="numpy")
    if (sum(fingerprint(batch["id"]) for batch in batches) != fingerprint(np.arange(kept))).any():
        raise SystemExit("The epoch did not deliver the kept rows once each.")
    return {}


def billion_rows(out: Path, scale: float) -> None:
    """Links to one Parquet file of zeros, which takes a few kilobytes."""
    import pyarrow as pa
    from pyarrow.parquet import write_table

    write_table(pa.table({"id": np.zeros(FILE_ROWS, np.int64)}), out / "0.parquet", GROUP_ROWS)
    for number in range(1, SAMPLES // FILE_ROWS):
        (out / f"{number}.parquet").hardlink_to(out / "0.parquet")


def first_plan(job: Job) -> Figures:
    """From read footers to one rank's first step. With `batches_per_epoch`, no rank counts all."""
    import forebay as fb
    from forebay.order.schedule import Position

    def plan(is_traced: bool) -> float:
        parts = [fb.read_parquet(f"{job.folder}/*[{digits}].parquet") for digits in ("0-4", "5-9")]
        if sum(map(len, parts)) != SAMPLES:
            raise SystemExit("The table does not have a billion rows.")
        if is_traced:
            tracemalloc.start()
        began = time.monotonic()
        dataset = fb.mix([part.split(0.9, 0.1)[0] for part in parts])
        place = {"rank": RANKS - 1, "world_size": RANKS, "batches_per_epoch": 30_000}
        with fb.Loader(dataset, 32, shuffle=True, **place) as loader:
            schedule = loader._open().engine.schedule(loader._options.ranks())
            next(schedule.runs(Position(), lambda: 1))
            return time.monotonic() - began

    seconds = plan(False)
    plan(True)
    return {"plan_s": seconds, "plan_mb": tracemalloc.get_traced_memory()[1] / 1e6}


def node_row(kind: str, form: str) -> Row:
    settings = {"kind": kind, "form": form}
    return Row(f"nodes/{kind}-{form}", worst_node, DATA[kind], settings, jobs=NODES, latency_ms=2)


TABLE_ROWS = [node_row(kind, form) for kind in ENDINGS for form in ("chosen", "blocks")]
MIX = {"data": workloads.parquet, "scale": 0.25}

SUITE = Suite(
    scenarios={
        "nodes": Scenario("Eight nodes with a cache each", ["worst_first", "worst_later"]),
        "mix": Scenario("A filtered mix of Parquet from S3, cold", ["first", "rows"]),
        "expression": Scenario("An expression that keeps one row group in ten", ["fetched"]),
        "plan": Scenario("A billion rows on 1,024 ranks, split and mixed", ["plan_s", "plan_mb"]),
    },
    rows=[
        *TABLE_ROWS,
        node_row("photos", "node"),
        Row("mix/function", filtered_mix, settings={"expression": False}, **MIX),
        Row("mix/expression", filtered_mix, settings={"expression": True}, **MIX),
        Row("mix/huggingface", huggingface, settings={"workers": CPUS}, peer="huggingface", **MIX),
        Row("mix/ray-data", ray_data, **MIX),
        Row("expression/forebay", one_group_in_ten, workloads.parquet),
        Row("plan/forebay", first_plan, billion_rows),
    ],
    targets=[
        *(Target(row.name, f"{row.name}:worst_first", at_most=1.3) for row in TABLE_ROWS),
        Target("Loose files, epoch 2", "nodes/photos-node:worst_later", at_most=0.05),
        *(
            Target(f"The mix, over {peer}", "mix/expression:first", f"mix/{peer}:first", at_least=3)
            for peer in ("huggingface", "ray-data")
        ),
        Target("Fetched for one group in ten", "expression/forebay:fetched", at_most=0.15),
        Target("First plan, s", "plan/forebay:plan_s", at_most=1),
        Target("Its memory, MB", "plan/forebay:plan_mb", at_most=100),
    ],
    headings={
        "worst_first": "Worst node in epoch 1, x its share",
        "worst_later": "In epoch 2, x its share",
        "rows": "Rows",
        "plan_s": "First plan, s",
        "plan_mb": "Its memory, MB",
    },
)
