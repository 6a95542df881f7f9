"""What each node of a job fetches, what resuming costs, and a very long order.

A node is a process with a cache of its own. The nodes take each step together, as an all-reduce
would make them. A node's bytes are its loader's, plus an equal part of whatever else the store has
sent: footers, and the sample of a text file's rows. What is fetched ahead for an epoch counts
towards the one before it.
"""

from __future__ import annotations

import contextlib
import io
import json
import os
import time
import tracemalloc
from itertools import islice
from typing import Any

import numpy as np

from benchmarks import workloads
from benchmarks.job import Job, fingerprint
from benchmarks.model import Figures, Row, Scenario, Suite, Target
from benchmarks.suites.photos.contenders import number, photo_tars

EPOCHS, BATCH, OTHER_BATCH = 3, 1024, 1000
SAMPLES, RANKS = 10**9, 1024
DATA = {
    "parquet": workloads.parquet,
    "csv": workloads.csv,
    "tars": photo_tars,
    "photos": workloads.photos,
}


def read(source: str, kind: str, **options: Any) -> Any:
    import forebay as fb

    name = {"tars": "webdataset", "photos": "files"}.get(kind, kind)
    return getattr(fb, f"read_{name}")(source, **options)


def ids(batch: Any) -> Any:
    return batch["id"] if "id" in batch else [*map(number, batch.get("path") or batch["__key__"])]


def use_cache(job: Job, name: str) -> None:
    os.environ["FOREBAY_CACHE_DIR"] = str(job.cache / name)


def join_nodes(job: Job) -> None:
    import torch.distributed as dist

    use_cache(job, f"node-{job.index}")
    os.environ["GLOO_SOCKET_IFNAME"] = "lo" if os.uname().sysname == "Linux" else "lo0"
    address = f"file://{job.scratch}/ranks"
    dist.init_process_group("gloo", address, world_size=job.jobs, rank=job.index)


def gather(value: Any) -> list[Any]:
    import torch.distributed as dist

    dist.all_gather_object(values := [None] * dist.get_world_size(), value)
    return values


def nodes(job: Job, *, kind: str, batch: int, index: bool) -> Figures:
    import torch.distributed as dist

    import forebay as fb
    from forebay.cli.main import main

    file = job.scratch / "index" if index else None
    if file and job.index == 0:
        with contextlib.redirect_stdout(io.StringIO()):
            main(["index", job.source(None), "--out", str(file)])
    join_nodes(job)
    dataset = read(job.source("s3"), kind, index=file)
    loader = fb.Loader(dataset, batch // job.jobs, shuffle=True, output="numpy", num_workers=0)
    fetched = [[0] * job.jobs]
    for epoch in range(EPOCHS):
        seen = 0
        for step, each in enumerate(loader):
            seen += fingerprint(ids(each))
            if step % 16 == 0:
                dist.barrier()
        if (sum(gather(seen)) != fingerprint(np.arange(dataset.count()))).any():
            raise SystemExit(f"Epoch {epoch + 1} did not deliver every sample once.")
        fetched.append(gather(loader.stats()["bytes_fetched"]))
    loader.close()
    others = max(0, job.fetched() - sum(gather(loader.stats()["bytes_fetched"]))) / job.jobs
    first, *later = np.diff(fetched, axis=0) / (share := workloads.size(job.folder) / job.jobs)
    dist.destroy_process_group()
    return {"worst_first": first.max() + others / share, "worst_later": float(np.max(later))}


def tenth(job: Job, *, kind: str, last: bool) -> Figures:
    """A tenth of an epoch from the store, on one rank with an empty cache and no index."""
    import forebay as fb

    options = {"shuffle": True, "output": "numpy", "num_workers": 0}
    batch = BATCH if kind in ("csv", "parquet") else 64
    use_cache(job, "before")
    local = read(job.source(None), kind)
    steps = local.count() // batch // 10
    with fb.Loader(local.select(*local.columns[:1]), batch, **options) as loader:
        batches = iter(loader)
        for _ in islice(batches, 9 * steps * last):
            pass
        state, expected = loader.state_dict(), ids(next(batches))
    use_cache(job, "after")
    began = time.monotonic()
    with fb.Loader(read(job.source("s3"), kind), batch, **options) as loader:
        loader.load_state_dict(state)
        batches = iter(loader)
        first, waited = next(batches), time.monotonic() - began
        for _ in islice(batches, steps - 1):
            pass
        seconds, fetched = time.monotonic() - began, job.fetched()
    if list(ids(first)) != list(expected):
        raise SystemExit("The loader did not go on from its state.")
    share = fetched / workloads.size(job.folder)
    return {"first_batch": waited, "tenth": seconds, "for_tenth": share}


class Counted:
    """A table that has an index, and no files."""

    ROWS, BYTES = 4000, 1 << 20  # Of a block.

    def rows(self, blocks: np.ndarray) -> np.ndarray:
        return np.full(len(blocks), self.ROWS)

    def known(self, blocks: np.ndarray) -> bool:
        return True

    def total(self, blocks: np.ndarray) -> int:
        return SAMPLES

    def open(self, blocks: np.ndarray, soon: bool) -> None:
        pass


def plan(job: Job, *, lanes: bool) -> Figures:
    import forebay as fb
    from forebay.loader import state
    from forebay.order.dealing import deal
    from forebay.order.lanes import Lanes
    from forebay.order.orders import Exact
    from forebay.order.schedule import Position, Schedule

    loader = fb.Loader(range(SAMPLES), 32, shuffle=True)
    options = loader._options

    def first_step(start: Position) -> dict[str, Any]:
        order: Any = Exact(SAMPLES, 0)
        if lanes:
            sizes = np.full(SAMPLES // Counted.ROWS, Counted.BYTES)
            blocks = np.arange(len(sizes))
            dealt = deal(sizes, sizes, blocks, blocks, options.shuffle_bytes)
            order = Lanes(dealt, Counted(), 0)
        run = next(Schedule(order, 0, 32, RANKS - 1, RANKS).runs(start, lambda: 1))
        after = run.positions[0]
        marked = after._replace(bookmark=run.cursor.bookmark(after.place))
        return state.save(marked, loader._dataset, options)

    began = time.monotonic()
    first_step(Position())
    seconds = time.monotonic() - began
    tracemalloc.start()
    saved = first_step(Position(0, 27_000, 27_000 * 32 * RANKS))
    megabytes = tracemalloc.get_traced_memory()[1] / 1e6
    return {"plan_s": seconds, "plan_mb": megabytes, "state_kb": len(json.dumps(saved)) / 1e3}


def nothing(out: Any, scale: float) -> None:
    (out / "empty").write_text("\n")


SCENARIOS = {
    "nodes": Scenario(
        "Nodes with a cache each: format, nodes, global batch", ["worst_first", "worst_later"]
    ),
    "resume": Scenario(
        "The first tenth of an epoch, and the last from a state: S3 at 30 ms, empty cache",
        ["first_batch", "tenth", "for_tenth"],
    ),
    "order": Scenario("A billion samples on 1,024 ranks", ["plan_s", "plan_mb", "state_kb"]),
}
HEADINGS = {
    "worst_first": "Worst node in epoch 1, x its share",
    "worst_later": "In a later epoch, x its share",
    "tenth": "The tenth, s",
    "for_tenth": "Fetched for it and ahead, x the data",
    "plan_s": "First plan, s",
    "plan_mb": "Its memory, MB",
    "state_kb": "State, KB",
}
ROWS, TARGETS = [], []
for name in "parquet", "csv-indexed", "tars":
    kind, _, indexed = name.partition("-")
    for jobs, batch in (4, BATCH), (8, OTHER_BATCH):  # The easiest case, and the hardest.
        row, settings = f"nodes/{name}-{jobs}-{batch}", {"kind": kind, "batch": batch}
        settings["index"] = bool(indexed)
        ROWS.append(Row(row, nodes, DATA[kind], settings, jobs=jobs, latency_ms=2))
        most = 1.3 if batch == BATCH else 2
        TARGETS.append(Target(f"{row}: epoch 1", f"{row}:worst_first", at_most=most))
        TARGETS.append(Target(f"{row}: later", f"{row}:worst_later", at_most=most / 5))
for kind, data in DATA.items():
    start, late = f"resume/{kind}-start", f"resume/{kind}-late"
    ROWS += [Row(row, tenth, data, {"kind": kind, "last": row == late}) for row in (start, late)]
    for figure, claim in ("first_batch", "first batch"), ("for_tenth", "bytes"):
        ratio = f"{late}:{figure}", f"{start}:{figure}"
        TARGETS.append(Target(f"Resuming {kind} over starting: {claim}", *ratio, at_most=1.2))
for name in "exact", "lanes":
    ROWS.append(Row(f"order/{name}", plan, nothing, {"lanes": name == "lanes"}))
    for figure, most in ("plan_s", 1), ("plan_mb", 100), ("state_kb", 10):
        TARGETS.append(
            Target(f"{name}: {HEADINGS[figure]}", f"order/{name}:{figure}", at_most=most)
        )

SUITE = Suite(SCENARIOS, ROWS, TARGETS, HEADINGS)
