"""What one rank could do on a larger machine, projected from the CPU time that a photo takes here.

Workers scale with the cores, and nothing else does. So the busiest thread outside the workers
bounds a rank's rate. The threads of one process also share a GIL, so the report gives the bound
that would hold if a process could use only one core, too. Listing and starting the fetcher are left
out, since a job pays for them once.
"""

from __future__ import annotations

import asyncio
import os
import time
from collections import Counter

import psutil

from benchmarks import workloads
from benchmarks.job import Job
from benchmarks.memory import own_tree
from benchmarks.model import CPUS, Figures, Row, Scenario, Suite, Target
from benchmarks.suites.photos.contenders import BATCH, SIZE
from benchmarks.workloads import photos

ROLES = ("trainer", "fetcher", "workers")
EPOCHS = ("cold", "warm")
Seconds = Counter[tuple[str, int | None]]  # By role and thread. None stands for all the threads.


def role_of(process: psutil.Process) -> str:
    if process.pid == os.getpid():
        return "trainer"
    return "fetcher" if "forebay.fetch.fetcher.server" in process.cmdline() else "workers"


def cpu_seconds() -> Seconds:
    seconds = Seconds()
    for process in own_tree():
        role = role_of(process)
        seconds[role, None] += sum(process.cpu_times()[:2])
        for thread in process.threads() if role != "workers" else ():
            seconds[role, thread.id] = thread.user_time + thread.system_time
    return seconds


def projected(seconds: Seconds, samples: int) -> Figures:
    micros = {key: 1e6 * spent / samples for key, spent in seconds.items()}
    figures = {role: micros.get((role, None), 0.0) for role in ROLES}
    thread = max(spent for (_, number), spent in micros.items() if number is not None)
    return figures | {
        "thread": thread,
        "highest": 1e6 / thread,
        "cores": sum(figures.values()) / thread,
        "one_core_each": 1e6 / max(figures["trainer"], figures["fetcher"]),
    }


def forebay(job: Job) -> Figures:
    import torch  # noqa: F401

    import forebay as fb

    dataset = fb.read_images(job.source("s3"), transform=fb.RandomResizedCrop(SIZE, flip=True))
    count = len(dataset)
    figures = {}
    with fb.Loader(dataset, BATCH, shuffle=True) as loader:
        for epoch in EPOCHS:
            before = cpu_seconds()
            if sum(len(batch["path"]) for batch in loader) != count:
                raise SystemExit("An epoch did not deliver every sample.")
            found = projected(cpu_seconds() - before, count)
            figures |= {f"{name}_{epoch}": value for name, value in found.items()}
    return figures | {"fetching": figures["fetcher_cold"]}


def bare_obstore(job: Job, *, at_once: int) -> Figures:
    """The least that fetching can cost: signed requests, whose bytes are dropped."""
    os.environ["TOKIO_WORKER_THREADS"] = str(max(1, CPUS // 2))
    from obstore.store import S3Store

    store = S3Store(job.folder.name, endpoint=job.store, client_options={"allow_http": True})
    keys = [str(file.relative_to(job.folder)) for file in workloads.files(job.folder)]
    left = iter(keys)

    async def work() -> None:
        for key in left:
            await (await store.get_async(key)).buffer_async()

    async def fetch_all() -> None:
        await asyncio.gather(*(work() for _ in range(at_once)))

    before = time.process_time()
    asyncio.run(fetch_all())
    return {"fetching": 1e6 * (time.process_time() - before) / len(keys)}


TITLES = {
    **{role: f"{role.title()}, us" for role in ROLES},
    "thread": "Busiest thread outside the workers, us",
    "highest": "Highest rate, samples/s",
    "cores": "Cores that it would take",
    "one_core_each": "With one core for each of trainer and fetcher, samples/s",
}
HEADINGS = {f"{name}_{epoch}": title for name, title in TITLES.items() for epoch in EPOCHS}
HEADINGS["fetching"] = "Fetching, us"

SUITE = Suite(
    scenarios={
        "photos": Scenario("CPU time a photo, cold from S3", [f"{name}_cold" for name in TITLES]),
        "photos warm": Scenario("The same from the cache", [f"{name}_warm" for name in TITLES]),
        "bare": Scenario("CPU time a photo of a bare obstore loop", ["fetching"]),
    },
    rows=[
        Row("photos/forebay", forebay, photos),
        Row("bare/obstore", bare_obstore, photos, {"at_once": 64}),
    ],
    targets=[
        Target(
            "CPU in fetching, over a bare loop",
            "photos/forebay:fetching",
            "bare/obstore:fetching",
            at_most=1.4,
        ),
        Target("Highest cold rate, samples/s", "photos/forebay:highest_cold", at_least=8000),
    ],
    headings=HEADINGS,
)
