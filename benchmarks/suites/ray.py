"""Ray: Tune trials on one machine, and files shared from a head node that has no CPUs.

The clock starts once Ray is up, and memory is that of every process, Ray's own included. A cluster
is several Ray nodes on this machine, each with a cache of its own, so its network is loopback.
"""

from __future__ import annotations

import asyncio
import json
import os
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import workloads
from benchmarks.job import Job, fingerprint, touch
from benchmarks.model import CPUS, Figures, Row, Scenario, Suite, Target
from benchmarks.suites.archives import photos_stored_zip
from benchmarks.workloads import parquet

BATCH, TRIALS, EPOCHS = 1024, 4, 2
FILE_BYTES = 110_000


def small_files(out: Path, scale: float) -> None:
    rng = np.random.default_rng(0)
    for number in workloads.scaled(10_000, scale):
        (out / f"{number:05}.bin").write_bytes(rng.bytes(FILE_BYTES))


@contextmanager
def cluster(job: Job, **cpus: int) -> Iterator[Any]:
    """A node for each name. The first is the head."""
    import ray
    from ray.cluster_utils import Cluster

    with tempfile.TemporaryDirectory() as short:  # The path of a socket has at most 107 bytes.
        os.environ["RAY_TMPDIR"] = short
        nodes = Cluster()
        try:
            for name, count in cpus.items():
                nodes.add_node(
                    num_cpus=count,
                    resources={name: 1},
                    object_store_memory=(7 if len(cpus) == 1 else 1) * 10**9,
                    include_dashboard=False,
                    env_vars={"FOREBAY_CACHE_DIR": str(job.cache / name)},
                )
            ray.init(address=nodes.address)
            yield ray
        finally:
            ray.shutdown()
            nodes.shutdown()


def search(job: Job, trials: int, cpus: float, epoch: Callable[..., Any], data: Any, ids: range):
    """Run the trials at once. `epoch(data, seed)` gives a function that yields an epoch's ids."""
    from ray import tune

    expected = fingerprint(np.arange(ids.start, ids.stop))

    def trial(config: dict[str, int], data: Any) -> None:
        batches = epoch(data, config["seed"])
        for _ in range(EPOCHS):
            assert (sum(map(fingerprint, batches())) == expected).all(), "samples were lost"

    results = tune.Tuner(
        tune.with_resources(tune.with_parameters(trial, data=data), {"cpu": cpus}),
        param_space={"seed": tune.grid_search(list(range(trials)))},
        run_config=tune.RunConfig(storage_path=str(job.scratch), verbose=0),
    ).fit()
    if results.errors:
        raise results.errors[0]


def tune_parquet(job: Job, cpus: float, build: Callable[[], Any], epoch: Any) -> Figures:
    from ray import data, tune  # noqa: F401

    ids = range(len(workloads.files(job.folder)) * workloads.PARQUET_ROWS)
    with cluster(job, head=max(CPUS, TRIALS)):
        started = time.monotonic()
        search(job, TRIALS, cpus, epoch, build(), ids)
        return {"edge_0": started, "edge_1": time.monotonic()}


def tune_forebay(job: Job) -> Figures:
    import forebay as fb

    def epoch(dataset: Any, seed: int) -> Callable[[], Iterable[Any]]:
        loader = fb.Loader(dataset, BATCH, shuffle=True, seed=seed, output="numpy")
        return lambda: (touch(batch["x"]) or batch["id"] for batch in loader)

    return tune_parquet(job, 1, lambda: fb.read_parquet(job.folder), epoch)


def tune_ray_data(job: Job, *, materialise: bool, buffer: int) -> Figures:
    """The trials leave half of the CPUs to Ray Data's tasks, which would otherwise never run."""
    import ray

    def build() -> Any:
        if materialise:
            return ray.data.read_parquet(str(job.folder)).materialize()
        return ray.data.read_parquet(str(job.folder), shuffle="files")

    def epoch(dataset: Any, seed: int) -> Callable[[], Iterable[Any]]:
        def batches() -> Iterator[Any]:
            mixed = dataset.randomize_block_order() if materialise else dataset
            # As NumPy, Ray would make an array for each row of `x`.
            options = {"batch_format": "pyarrow", "local_shuffle_buffer_size": buffer}
            for table in mixed.iter_batches(batch_size=BATCH, **options):
                touch(table["x"].combine_chunks().flatten().to_numpy())
                yield table["id"].to_numpy()

        return batches

    return tune_parquet(job, 0.5, build, epoch)


def photo_loader(url: str, seed: int) -> Any:
    import forebay as fb

    images = fb.read_images(url, transform=fb.RandomResizedCrop(224, flip=True))
    return fb.Loader(images, 64, shuffle=True, seed=seed, output="numpy")


def reach(url: str) -> tuple[str, dict[str, str]]:
    """The HTTP address of a share, and the headers that it wants."""
    login, _, server = url.split("/")[2].rpartition("@")
    return f"http://{server}/v1", {"Authorization": f"Bearer {login.rpartition(':')[2]}"}


def shared_zip(job: Job) -> Figures:
    import forebay.ray

    def epoch(url: str, seed: int) -> Callable[[], Iterable[Any]]:
        loader = photo_loader(url, seed)
        return lambda: ([int(Path(path).stem) for path in batch["path"]] for batch in loader)

    (archive,) = workloads.files(job.folder)
    with cluster(job, head=0, one=TRIALS, two=TRIALS):
        url = forebay.ray.share(archive)
        search(job, 2 * TRIALS, 1, epoch, url, workloads.scaled(workloads.PHOTOS, job.scale))
        address, headers = reach(url)
        with urllib.request.urlopen(
            urllib.request.Request(f"{address}/sent", None, headers)
        ) as sent:
            return {"sent": json.load(sent)["bytes"] / archive.stat().st_size}


def first_batch(job: Job) -> Figures:
    import forebay.ray

    class Trainer:
        def first(self, url: str | None) -> None:
            from forebay import Loader, read_images  # noqa: F401

            if url is not None:
                self.loader = photo_loader(url, 0)
                touch(next(iter(self.loader))["image"])

    with cluster(job, head=0, one=CPUS) as ray:
        trainer = ray.remote(num_cpus=CPUS)(Trainer).remote()
        ray.get(trainer.first.remote(None))
        started = time.monotonic()
        url = forebay.ray.share(*workloads.files(job.folder))
        shared = time.monotonic()
        ray.get(trainer.first.remote(url))
        return {"share": shared - started, "first_batch": time.monotonic() - started}


async def get_all(get: Callable[[str], Any], names: list[str], in_flight: int) -> Figures:
    """After a few requests that are not timed."""
    errors = 0

    async def client(waiting: Iterator[str]) -> None:
        nonlocal errors
        for name in waiting:
            try:
                whole = len(await get(name)) == FILE_BYTES
            except Exception:
                whole = False
            errors += not whole

    for some in (names[:64], names):
        started, waiting = time.monotonic(), iter(some)
        await asyncio.gather(*(client(waiting) for _ in range(in_flight)))
    return {"rate": len(names) * FILE_BYTES / (time.monotonic() - started) / 1e6, "errors": errors}


@contextmanager
def served(job: Job) -> Iterator[str]:
    command = [sys.executable, "-m", "forebay.cli.main", "serve", job.folder, "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            yield server.stdout.readline().strip()
        finally:
            server.terminate()


def through_http(job: Job, *, in_flight: int) -> Figures:
    """With the library that Forebay fetches with, a connection for each request, and no retries."""
    from obstore.store import HTTPStore

    async def get(name: str) -> Any:
        return await (await store.get_async(f"file/{job.folder.name}/{name}")).buffer_async()

    with served(job) as url:
        address, headers = reach(url)
        options = {"allow_http": True, "default_headers": headers}
        store = HTTPStore(address, client_options=options, retry_config={"max_retries": 0})
        return asyncio.run(get_all(get, os.listdir(job.folder), in_flight))


def through_loader(job: Job) -> Figures:
    """From the listing to the end of a first epoch, which also writes every file to the cache."""
    from forebay import Loader, read_files

    with served(job) as url:
        started = time.monotonic()
        loader = Loader(read_files(url), 64, shuffle=True, output="numpy")
        sizes = [len(data) for batch in loader for data in batch["bytes"]]
        rate = sum(sizes) / (time.monotonic() - started) / 1e6
        return {"rate": rate, "errors": len(os.listdir(job.folder)) - sizes.count(FILE_BYTES)}


def through_actor(job: Job, *, in_flight: int) -> Figures:
    class Files:
        def read(self, name: str) -> bytes:
            return (job.folder / name).read_bytes()

    def fetch(files: Any) -> Figures:
        return asyncio.run(get_all(files.read.remote, os.listdir(job.folder), in_flight))

    with cluster(job, head=0, one=1) as ray:
        files = ray.remote(num_cpus=0, resources={"head": 1})(Files).remote()
        return ray.get(ray.remote(fetch).remote(files))


RAY_DATA = {"buffer": 25_000}  # Rows shuffled together: a row group, far fewer than Forebay's.

SUITE = Suite(
    scenarios={
        "tune": Scenario("Four Tune trials of two epochs on `parquet`", ["seconds", "private"]),
        "zip": Scenario("Four trials on each of two nodes, a quarter of the photos", ["sent"]),
        "start": Scenario("From `share` of a zip to a batch on a node", ["share", "first_batch"]),
        "serve": Scenario("Files of 110 KB, one a request", ["rate", "errors"]),
    },
    rows=[
        Row("tune/forebay", tune_forebay, parquet),
        Row("tune/materialised", tune_ray_data, parquet, RAY_DATA | {"materialise": True}),
        Row("tune/lazy", tune_ray_data, parquet, RAY_DATA | {"materialise": False}),
        Row("zip/forebay", shared_zip, photos_stored_zip, scale=0.25),
        Row("start/tenth", first_batch, photos_stored_zip, scale=0.1),
        Row("start/whole", first_batch, photos_stored_zip),
        Row("serve/http", through_http, small_files, {"in_flight": 32}),
        Row("serve/256-clients", through_http, small_files, {"in_flight": 256}),
        Row("serve/loader", through_loader, small_files),
        Row("serve/actor", through_actor, small_files, {"in_flight": 32}, scale=0.1),
    ],
    targets=[
        *(
            Target(
                f"{claim}, over Ray Data's, {peer}",
                f"tune/forebay:{figure}",
                f"tune/{peer}:{figure}",
                at_most=most,
            )
            for claim, figure, most in [
                ("Private memory", "private", 0.333),
                ("Time", "seconds", 0.5),
            ]
            for peer in ("materialised", "lazy")
        ),
        Target("Sent by the head, x the data", "zip/forebay:sent", at_most=2.1),
        Target(
            "First batch, ten times the bytes over once",
            "start/whole:first_batch",
            "start/tenth:first_batch",
            at_most=1.2,
        ),
        Target("`serve`, over a Ray actor", "serve/http:rate", "serve/actor:rate", at_least=10),
        Target("Errors with 256 clients", "serve/256-clients:errors", at_most=0),
    ],
    headings={
        "sent": "Sent by the head, x the data",
        "share": "`share` returns, s",
        "rate": "MB/s",
        "errors": "Errors",
    },
)
