"""The outside of a run: fresh processes, an empty cache and a store of its own.

Every run finds its data in the page cache, whether it reads the files or the store does. The store
shares the machine's cores with the run, which costs every contender that reads from it.
"""

from __future__ import annotations

import contextlib
import ctypes
import itertools
import json
import mmap
import os
import pickle
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

import psutil

from benchmarks import workloads
from benchmarks.job import Job
from benchmarks.memory import Watcher
from benchmarks.model import PROJECT, Figures, Row
from forebay._mapping import Buffer, map_file
from forebay.cli.slowstore import serving

TIME_LIMIT_S = 3600
POLL_S = 0.25

# Cloud clients with no keys ask a metadata address for some, and several peers report their use or
# look for a newer version. These settings keep all of them on loopback.
OFFLINE = {
    "AWS_ACCESS_KEY_ID": "test",
    "AWS_SECRET_ACCESS_KEY": "test",
    "AWS_REGION": "us-east-1",
    "AWS_EC2_METADATA_DISABLED": "true",
    "NO_GCE_CHECK": "true",
    "GCE_METADATA_HOST": "127.0.0.1:9",
    "GCE_METADATA_IP": "127.0.0.1:9",
    "GCE_METADATA_ROOT": "127.0.0.1:9",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "HF_DATASETS_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "DO_NOT_TRACK": "1",
    "BUGGER_OFF": "true",
    "LIGHTNING_DISABLE_VERSION_CHECK": "1",
}
# Nothing else is inherited: not the user's credentials, proxies or settings.
INHERITED = ("PATH", "LANG", "LC_ALL", "LD_LIBRARY_PATH", "TMPDIR")


class RunError(Exception):
    """A run crashed, hung or lost samples."""


def run(row: Row, python: Path, folder: Path, scale: float) -> Figures:
    """Run a row once on the workload in `folder`. Rates and waits are means over its jobs."""
    # The scratch folder is beside the data, because the temporary folder may be in memory.
    with (
        tempfile.TemporaryDirectory(prefix=".run-", dir=folder.parent) as scratch,
        serving(folder.parent, latency_ms=row.latency_ms) as store,
    ):
        held = hold_in_memory(folder) if row.in_memory else []
        jobs = [Job(folder, store, Path(scratch), scale, i, row.jobs) for i in range(row.jobs)]
        watcher = supervise([start(row, python, job) for job in jobs], Path(scratch) / "log")
        held.clear()
        reports = [json.loads(orders(job).with_suffix(".json").read_text()) for job in jobs]
        figures = {name: statistics.fmean(each[name] for each in reports) for name in reports[0]}
        figures |= {name: figures[name] * row.jobs for name in figures.keys() & {"read", "written"}}
        data_bytes = workloads.size(folder)
        figures["fetched"] = jobs[0].fetched() / data_bytes
        figures["cached"] = workloads.size(jobs[0].cache) / data_bytes

    # The monotonic clock is the machine's, so the jobs' times and the watcher's can be compared.
    if edges := [name for name in figures if name.startswith("edge_")]:
        began = min(each[edges[0]] for each in reports)
        ended = max(each[edges[-1]] for each in reports)
        figures |= {"seconds": ended - began, **watcher.peaks(began, ended)}
        for epoch, (opens, closes) in enumerate(itertools.pairwise(edges), 1):
            figures |= watcher.peaks(figures[opens], figures[closes], f"_{epoch}")
    return figures


def hold_in_memory(folder: Path) -> list[Buffer]:
    """For as long as the result lives, if `ulimit -l` allows. Some machines evict idle pages."""
    held, lock = [], ctypes.CDLL(None).mlock
    for file in {file.stat().st_ino: file for file in workloads.files(folder)}.values():
        with file.open("rb") as stream:
            held.append(pages := map_file(stream.fileno(), file.stat().st_size))
        if lock(ctypes.c_void_p(pages.ctypes.data), ctypes.c_size_t(len(pages))):
            pages[:: mmap.PAGESIZE].sum()
    return held


def orders(job: Job) -> Path:
    return job.scratch / f"job-{job.index}.pickle"


def start(row: Row, python: Path, job: Job) -> subprocess.Popen[bytes]:
    home = job.scratch / "home"
    home.mkdir(exist_ok=True)
    (home / "ray_bootstrap_config.yaml").write_text("{}")  # or Ray asks which cloud it is on
    job.cache.mkdir(exist_ok=True)
    environment = {name: os.environ[name] for name in INHERITED if name in os.environ} | OFFLINE
    environment |= {
        "HOME": str(home),
        "PYTHONPATH": str(PROJECT),
        "FOREBAY_CACHE_DIR": str(job.cache),
        "AWS_ENDPOINT_URL": job.store,
        "STORAGE_EMULATOR_HOST": job.store,
    }
    orders(job).write_bytes(pickle.dumps((row.run, job, row.settings)))
    command = [python, "-m", "benchmarks.job", orders(job)]
    with (job.scratch / "log").open("ab") as log:
        return subprocess.Popen(command, env=environment, cwd=home, stdout=log, stderr=log)


def supervise(jobs: list[subprocess.Popen[bytes]], log: Path) -> Watcher:
    """Watch the jobs' memory until all end or one fails, and leave none of their processes."""
    watcher, deadline = Watcher(), time.monotonic() + TIME_LIMIT_S
    tree = {psutil.Process(job.pid) for job in jobs}
    try:
        while None in (codes := [job.poll() for job in jobs]) and not any(codes):
            if time.monotonic() > deadline:
                raise RunError(f"still running after {TIME_LIMIT_S} s")
            for job in jobs:
                if job.returncode is None:
                    with contextlib.suppress(psutil.NoSuchProcess):
                        tree.update(psutil.Process(job.pid).children(recursive=True))
            tree = {process for process in tree if process.is_running()}
            watcher.look(list(tree))
            time.sleep(POLL_S)
    finally:
        for process in tree:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        for job in jobs:
            job.wait()
    if any(codes):
        raise RunError(f"exit status {codes}\n{log.read_text(errors='replace')[-3000:]}")
    return watcher
