"""Forebay with threads in the place of its worker processes, to check the choice between them."""

from __future__ import annotations

from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from benchmarks.job import Job
from benchmarks.model import Figures
from benchmarks.suites.photos import contenders


class ThreadPool:
    """What a loader asks of its pool of workers."""

    def __init__(self, size: int, settings: object) -> None:
        self.threads, self.in_flight, self.batch_bytes = ThreadPoolExecutor(size), 2 * size + 2, 0

    def load(self, parts: list[memoryview], modules: set[str]) -> None:
        from forebay.usercode.pickling import load

        _, self.program, _ = load(parts)

    def submit(self, samples: Any, sizes: list[int]) -> Future[Any]:
        return self.threads.submit(self.program.run, samples, sizes)

    def doing(self, future: Future[Any]) -> str:
        return ""

    def close(self) -> None:
        self.threads.shutdown(cancel_futures=True)


def forebay_in_threads(job: Job, **settings: Any) -> Figures:
    from forebay.loader import engine

    engine.Pool = ThreadPool
    return contenders.forebay(job, **settings)
