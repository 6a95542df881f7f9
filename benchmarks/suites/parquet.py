"""Local Parquet files of vectors: two shuffled epochs in NumPy batches of 1,024 rows.

Four unrelated processes run at once, each in its own order, as the trials of a search do. That a
row group is decoded once is judged from the outside, by what the jobs write to their cache: the
floats are random, so a decoded row group is as large as a stored one.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from benchmarks import workloads
from benchmarks.job import Job, measure
from benchmarks.model import Figures, Row, Scenario, Suite, Target
from benchmarks.workloads import parquet

BATCH, JOBS = 1024, 4


def train(job: Job, build: Callable[[], Iterable[Any]], copies: int = 1) -> Figures:
    ids = range(len(workloads.files(job.folder)) // copies * workloads.PARQUET_ROWS)
    return measure(job, build, lambda batch: (batch["x"], batch["id"]), [ids] * copies, epochs=2)


def forebay(job: Job, *, copies: int = 1) -> Figures:
    import pyarrow.parquet  # noqa: F401  (Forebay imports it late, after the clock starts)

    import forebay as fb

    def build() -> Iterable[Any]:
        dataset = fb.read_parquet(job.source(None))
        return fb.Loader(dataset, BATCH, shuffle=True, seed=job.index, output="numpy")

    return train(job, build, copies)


def in_memory(job: Job, *, threads: bool) -> Figures:
    """Fill arrays a row group at a time, so that a process holds the data once and no more."""
    from pyarrow.parquet import ParquetFile

    class Arrays:
        def __init__(self) -> None:
            files = [ParquetFile(path, pre_buffer=False) for path in workloads.files(job.folder)]
            self.rows, self.rng = sum(f.metadata.num_rows for f in files), np.random.default_rng()
            self.columns = {name: np.empty(self.rows, np.int64) for name in ("id", "label")}
            self.columns["x"] = np.empty((self.rows, 256), np.float32)
            at = 0
            for file in files:
                for group in range(file.num_row_groups):
                    table = file.read_row_group(group, use_threads=threads)
                    for name, column in self.columns.items():
                        (chunk,) = table[name].chunks
                        values = chunk.flatten() if name == "x" else chunk
                        column[at : at + len(table)].reshape(-1)[:] = values.to_numpy()
                    at += len(table)

        def __iter__(self) -> Iterator[dict[str, np.ndarray]]:
            order = self.rng.permutation(self.rows)
            for at in range(0, self.rows, BATCH):
                picked = order[at : at + BATCH]
                yield {name: column.take(picked, 0) for name, column in self.columns.items()}

    return train(job, Arrays)


# Four processes already fill the cores, and pyarrow's own threads only made loading slower.
IN_MEMORY = {"threads": False}

FIGURES = ["seconds", "first_batch", "first", "later", "private", "written"]

SUITE = Suite(
    scenarios={
        "four": Scenario("Four processes, two epochs each (rates are for one)", FIGURES),
        "growth": Scenario("One process: a quarter of the files, then ten times that", FIGURES),
    },
    rows=[
        Row("four/forebay", forebay, parquet, jobs=JOBS),
        Row("four/in-memory", in_memory, parquet, IN_MEMORY, jobs=JOBS),
        Row("growth/forebay", forebay, parquet, scale=0.25),
        Row("growth/tenfold", forebay, workloads.tenfold(parquet), {"copies": 10}, scale=0.25),
    ],
    targets=[
        Target("Private memory of all four, GB", "four/forebay:private", at_most=1.2),
        Target(
            "Speed, over loading it in each",
            "four/in-memory:seconds",
            "four/forebay:seconds",
            at_least=1.5,
        ),
        Target("Decoded and written by all four, x the data", "four/forebay:written", at_most=1.05),
        Target(
            "Private memory, ten times the rows over once",
            "growth/tenfold:private",
            "growth/forebay:private",
            at_most=1.1,
        ),
        Target(
            "Time, ten times the rows over once",
            "growth/tenfold:seconds",
            "growth/forebay:seconds",
            at_most=11,
        ),
    ],
)
