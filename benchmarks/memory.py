"""The memory of a run's whole process tree. Linux only.

The measure is PSS, which splits each shared page among the processes that map it, so that a sum
counts it once. Reading it walks the page tables, which takes CPU from the run. So it is read on a
budget, and also whenever a count that costs nothing has risen, which catches the peaks.
"""

from __future__ import annotations

import contextlib
import re
import time
from dataclasses import dataclass, field
from pathlib import Path

import psutil

CPU_SHARE = 0.01  # of one core, for the regular samples
RISE = 1.1  # sample early when the cheap count passes its highest sampled value by this factor


@dataclass(frozen=True)
class Sample:
    time: float
    total: float  # GB
    private: float  # GB that no file backs, shared memory included: the kernel cannot drop it


@dataclass
class Watcher:
    samples: list[Sample] = field(default_factory=list)
    due: float = 0.0
    highest: int = 0

    def look(self, processes: list[psutil.Process]) -> None:
        anonymous = read(processes, "status", "RssAnon")["RssAnon"]
        now = time.monotonic()
        if not anonymous or (now < self.due and anonymous < RISE * self.highest):
            return
        cpu = time.thread_time()
        self.samples.append(take_sample(processes))
        self.due = now + (time.thread_time() - cpu) / CPU_SHARE
        self.highest = max(self.highest, anonymous)

    def peaks(self, start: float, end: float, suffix: str = "") -> dict[str, float]:
        inside = [sample for sample in self.samples if start <= sample.time <= end]
        if not inside:
            return {}
        return {
            f"memory{suffix}": max(sample.total for sample in inside),
            f"private{suffix}": max(sample.private for sample in inside),
        }


def take_sample(processes: list[psutil.Process]) -> Sample:
    now = time.monotonic()
    sizes = read(processes, "smaps_rollup", "Pss", "Pss_Anon", "Pss_Shmem")
    private = sizes["Pss_Anon"] + sizes["Pss_Shmem"]
    return Sample(now, sizes["Pss"] / 1e9, private / 1e9)


def own_tree() -> list[psutil.Process]:
    """Give this process and all that descend from it."""
    return [psutil.Process(), *psutil.Process().children(recursive=True)]


def read(processes: list[psutil.Process], file: str, *names: str) -> dict[str, int]:
    """Sum the named lines of one of /proc's files over the processes, in bytes."""
    totals = dict.fromkeys(names, 0)
    for process in processes:
        with contextlib.suppress(OSError):  # it has just ended, or there is no /proc
            text = Path(f"/proc/{process.pid}/{file}").read_text()
            for name, kilobytes in re.findall(rf"^({'|'.join(names)}):\s+(\d+)", text, re.M):
                totals[name] += 1024 * int(kilobytes)
    return totals
