"""Figures as Markdown: a table for each scenario, the targets, then the versions and hardware."""

from __future__ import annotations

import contextlib
import math
import platform
import re
import statistics
import time
from importlib import metadata
from pathlib import Path

import psutil

from benchmarks import peers
from benchmarks.model import CPUS, Results, Suite, Target

HEADINGS = {
    "first_batch": "First batch, s",
    "first_batch_once_built": "First batch after listing, s",
    "first": "First epoch, samples/s",
    "later": "Later epochs, samples/s",
    "seconds": "Whole run, s",
    "step_ms": "Step, ms",
    "gap": "Longest wait between epochs, steps",
    "waiting": "Waiting in later epochs, %",
    "fetched": "Fetched, x the data",
    "cached": "Left in the cache, x the data",
    "read": "Read from disk, x the data",
    "written": "Written to disk, x the data",
    "memory": "Peak memory, GB",
    "private": "Peak private memory, GB",
    **{f"memory_{epoch}": f"Memory in epoch {epoch}, GB" for epoch in (1, 2, 3)},
}
PACKAGES = ("forebay", "torch", "torchvision", "numpy", "pillow", "obstore", "pyarrow", "pandas")


def suite(name: str, described: Suite, results: Results, rounds: int) -> str:
    headings = HEADINGS | described.headings
    parts = [f"## {name}"]
    for key, scenario in described.scenarios.items():
        lines = [
            [
                row if len(runs) == rounds else f"{row} ({rounds - len(runs)} of {rounds} failed)",
                *(spread(values(results, f"{row}:{figure}")) for figure in scenario.figures),
            ]
            for row, runs in results.items()
            if row.partition("/")[0] == key.partition(" ")[0]
        ]
        if lines:
            header = ["", *(headings[figure] for figure in scenario.figures)]
            parts += [f"### {scenario.title}", table(header, lines)]
    judged = [judge(target, results) for target in described.targets if ran(target, results)]
    if judged:
        parts += ["### Targets", table(["", "Measured", "Goal", ""], judged)]
    return "\n\n".join(parts) + "\n"


def values(results: Results, name: str) -> list[float]:
    row, _, figure = name.rpartition(":")
    return [run[figure] for run in results[row] if not math.isnan(run.get(figure, math.nan))]


def ran(target: Target, results: Results) -> bool:
    return all(name.rpartition(":")[0] in results for name in (target.figure, target.over) if name)


def judge(target: Target, results: Results) -> list[str]:
    unit = "x" if target.over else ""
    bounds = {"at least": target.at_least, "at most": target.at_most}
    goal = ", ".join(f"{word} {n:g}{unit}" for word, n in bounds.items() if n is not None)
    top, bottom = values(results, target.figure), [1.0]
    if target.over:
        bottom = values(results, target.over)
    if not top or not bottom:
        return [target.claim, "", goal, "not measured"]
    measured = statistics.median(top) / statistics.median(bottom)
    low = target.at_least is not None and measured < target.at_least
    high = target.at_most is not None and measured > target.at_most
    return [target.claim, number(measured) + unit, goal, "**missed**" if low or high else "met"]


def spread(figures: list[float]) -> str:
    if not figures:
        return ""
    median, low, high = map(number, (statistics.median(figures), min(figures), max(figures)))
    return median if low == high else f"{median} ({low}-{high})"


def number(value: float) -> str:
    """Three significant digits, or the whole number."""
    if value == 0 or value >= 100:
        return f"{value:,.0f}"
    return f"{value:.{2 - math.floor(math.log10(abs(value)))}f}"


def table(header: list[str], lines: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(line)} |" for line in [header, ["---"] * len(header), *lines])


def conditions(used_peers: list[str], rounds: int, scale: float) -> str:
    versions = [f"Python {platform.python_version()}"]
    for package in PACKAGES:
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions.append(f"{package} {metadata.version(package)}")
    versions += map(peers.version, used_peers)
    cpu = platform.machine()
    with contextlib.suppress(OSError, IndexError):
        cpu = re.findall(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text())[0]
    memory = psutil.virtual_memory().total / 2**30
    return (
        "## Conditions\n\n"
        f"- Measured on {time.strftime('%Y-%m-%d')} at scale {scale:g}. Rounds: {rounds}. "
        "A cell is their median, with the lowest and highest in brackets.\n"
        f"- Hardware: {CPUS} cores of {cpu}, {memory:.0f} GiB of memory, "
        f"{platform.system()} {platform.release()}. The store runs on the same cores.\n"
        f"- Versions: {', '.join(versions)}."
    )
