"""The inside of a run: the one training loop that times every contender.

The clock starts after the imports and before the dataset is built, so the first epoch includes
listing the files and starting workers. It then runs without a break to the end of the last epoch,
so work done ahead for the next epoch is paid for. The loop reads a value from every page of every
batch, and fails the run unless each epoch delivered exactly the expected samples.
"""

from __future__ import annotations

import json
import mmap
import pickle
import sys
import time
import urllib.request
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from benchmarks import workloads
from benchmarks.memory import own_tree
from benchmarks.model import Figures


@dataclass(frozen=True)
class Job:
    """Where one process of a run finds its data, and which of the run's processes it is."""

    folder: Path
    store: str  # the URL of the slow store, which serves `folder` as a bucket
    scratch: Path  # empty at the start of the run, and shared by its jobs
    scale: float = 1.0  # at which `folder` was written
    index: int = 0
    jobs: int = 1

    @property
    def cache(self) -> Path:
        return self.scratch / "cache"

    def source(self, scheme: str | None) -> str:
        """The data as a bucket under this scheme, or with none as a local path."""
        return f"{scheme}://{self.folder.name}" if scheme else str(self.folder)

    def fetched(self) -> int:
        """The bytes of files that the store has sent so far."""
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with direct.open(f"{self.store}/_stats") as reply:
            return json.load(reply).get("bytes", 0)

    def wait_for_the_others(self) -> None:
        (self.scratch / f"ready-{self.index}").touch()
        while len(list(self.scratch.glob("ready-*"))) < self.jobs:
            time.sleep(0.005)


def imported_forebay() -> Any:
    """With torch and its own modules, which it would otherwise import after the clock starts."""
    import torch  # noqa: F401

    import forebay

    for name in ("Loader", "read_images", "read_webdataset", "read_arrow", "RandomCrop"):
        getattr(forebay, name)
    return forebay


def touch(values: Any) -> None:
    """Read from every page, as a copy to a GPU would, at a small part of a copy's cost."""
    if isinstance(values, list):
        for value in values:
            len(value)
    else:
        array = np.asarray(values)
        array.ravel("K")[:: mmap.PAGESIZE // array.itemsize].sum()


def fingerprint(ids: Any) -> np.ndarray:
    """Count, sum and sum of squares: they add up over batches in any order, in no memory."""
    flat = np.asarray(ids, np.int64).ravel()
    return np.array([len(flat), flat.sum(), flat @ flat])


def disk_traffic() -> np.ndarray:
    """Bytes that this process and its descendants have read from disk and written to it."""
    total = np.zeros(2)
    for process in own_tree():
        try:
            counters = process.io_counters()
        except psutil.Error:  # it has just ended
            continue
        except AttributeError:  # macOS does not count
            return np.full(2, np.nan)
        total += counters.read_bytes, counters.write_bytes
    return total


def measure(
    job: Job,
    build: Callable[[], Iterable[Any]],
    unpack: Callable[[Any], tuple[Any, Any]],
    ids: list[range] | list[np.ndarray],
    *,
    epochs: int,
    step: Callable[[Any], object] | None = None,
) -> Figures:
    """Time `epochs` loops over the loader that `build` returns. See report.HEADINGS for the result.

    `unpack` gives a batch's values and its samples' ids, which must add up to `ids` every epoch.
    `step` stands for the training step.
    """
    expected = sum(
        fingerprint(np.arange(part.start, part.stop) if isinstance(part, range) else part)
        for part in ids
    )
    data_bytes = workloads.size(job.folder)
    job.wait_for_the_others()
    traffic = disk_traffic()
    edges, first_waits, waits = [time.monotonic()], [], []
    loader = build()
    built, idle_since, steps, stepping = time.monotonic(), edges[0], 0, 0.0
    for epoch in range(epochs):
        seen = np.zeros(3, np.int64)
        waits.append(0.0)
        for batch in loader:
            waited = time.monotonic() - idle_since
            waits[-1] += waited
            if len(first_waits) == epoch:
                first_waits.append(waited)
            values, batch_ids = unpack(batch)
            touch(values)
            seen += fingerprint(batch_ids)
            step_began = time.monotonic()
            if step:
                step(batch)
            idle_since = time.monotonic()
            steps, stepping = steps + 1, stepping + idle_since - step_began
        edges.append(time.monotonic())
        if (seen != expected).any():
            raise SystemExit(
                f"Epoch {epoch + 1} did not deliver every sample once: "
                f"it had {seen[0]:,} samples, and {expected[0]:,} were expected."
            )
    read, written = (disk_traffic() - traffic) / data_bytes
    figures = {f"edge_{number}": edge for number, edge in enumerate(edges)} | {
        "first_batch": first_waits[0],
        "first_batch_once_built": first_waits[0] - (built - edges[0]),
        "first": expected[0] / (edges[1] - edges[0]),
        "step_ms": 1e3 * stepping / steps,
        "read": read,
        "written": written,
    }
    if epochs > 1:
        later = edges[-1] - edges[1]
        figures["later"] = expected[0] * (epochs - 1) / later
        figures["waiting"] = 100 * sum(waits[1:]) / later
        if step:
            figures["gap"] = max(first_waits[1:]) / (stepping / steps)
    return {name: float(value) for name, value in figures.items()}


def main() -> None:
    """Run the function that the runner pickled, and leave its figures beside it."""
    orders = Path(sys.argv[1])
    function, job, settings = pickle.loads(orders.read_bytes())
    orders.with_suffix(".json").write_text(json.dumps(function(job, **settings)))


if __name__ == "__main__":
    main()
