"""What a suite is made of: rows to run, the figures to show for them, and targets to judge."""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

PROJECT = Path(__file__).resolve().parent.parent
CPUS = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1

Figures = dict[str, float]
Results = dict[str, list[Figures]]  # a row's name -> the figures of each round that succeeded
Writer = Callable[[Path, float], None]  # fills a folder with a workload at a scale


@dataclass(frozen=True)
class Row:
    """One contender in one scenario, named `scenario/contender`."""

    name: str
    run: Callable[..., Figures]  # called in a fresh process as run(job, **settings)
    data: Writer
    settings: dict[str, Any] = field(default_factory=dict)
    peer: str | None = None  # whose environment it needs, from peers.RECIPES
    scale: float = 1.0  # its share of the workload
    jobs: int = 1  # unrelated processes that run it at once, sharing a cache folder
    latency_ms: float = 30.0
    in_memory: bool = True  # whether its data is held in the page cache

    @property
    def aliases(self) -> set[str]:
        """What `--only` may call it."""
        return {self.name, *self.name.split("/")}


@dataclass(frozen=True)
class Target:
    """A bound on a median, or on the ratio of two. Each is named `scenario/contender:figure`."""

    claim: str
    figure: str
    over: str | None = None
    at_least: float | None = None
    at_most: float | None = None


@dataclass(frozen=True)
class Scenario:
    """One table of the report. A second table of the same rows has a word after their key."""

    title: str
    figures: list[str]  # its columns, from report.HEADINGS or the suite's own headings


@dataclass(frozen=True)
class Suite:
    scenarios: dict[str, Scenario]
    rows: list[Row]
    targets: list[Target]
    headings: dict[str, str] = field(default_factory=dict)
