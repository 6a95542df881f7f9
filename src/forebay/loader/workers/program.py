"""Turn stored samples into batches. The same code runs in a thread, in a worker or inline."""

import os
import time
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np

from forebay._clock import blocked_seconds, in_function, spent
from forebay.fetch.client import Session
from forebay.formats.tokens.rows import flattened
from forebay.loader.workers.batches import each_value, grouped, without_tensors
from forebay.loader.workers.skipping import fillers
from forebay.order.hashing import derive
from forebay.samples.collate import collate
from forebay.samples.padding import Padding, padded
from forebay.samples.samples import Context, Samples, take
from forebay.steps.decode.convert import Convert
from forebay.steps.step import Step, run_steps
from forebay.usercode.copies import own_copy, with_own_items
from forebay.usercode.seeding import Seeded

_COLLATE_KEY = derive("collate")


class Result(NamedTuple):
    """The batches of one task, and what it took to make them."""

    batches: list[Any]  # Empty if every sample was bad.
    skipped: list[tuple[str, str]]
    seconds: dict[str, float]  # Spent on fetching, on decoding and in the user's functions.
    started: float  # By `perf_counter`, which is one clock for all processes.
    pid: int
    blocked: float  # The seconds for which the user's functions waited, as for the network.


@dataclass(frozen=True)
class Program:
    """A dataset's steps and a loader's options for collating: all that a worker is sent."""

    steps: tuple[Step, ...]
    session: Session
    collate_fn: Seeded | None
    output: str
    k: int | None  # The samples of each label, under `PerLabel`.
    skip: bool
    fill: bool  # Whether a skipped sample's place is filled.
    pad: Padding | None = None
    flattens: bool = False  # Whether packed rows become one, for flash attention.

    @property
    def bulk(self) -> bool:
        """Whether a thread can make many batches in one call."""
        return self.collate_fn is None and all(step.bulk for step in self.steps)

    @property
    def calls_functions(self) -> bool:
        """Whether any of the user's code sees the samples."""
        return self.collate_fn is not None or any(step.stage == "function" for step in self.steps)

    @property
    def conversions(self) -> list[Convert]:
        """The steps that the training process has to finish."""
        return [step for step in self.steps if isinstance(step, Convert) and step.for_batch]

    def run(self, samples: Samples, sizes: list[int], context: Context | None = None) -> Result:
        context = context or Context(self.session, self.skip)
        started = time.perf_counter()
        fetching = spent.fetching
        function = spent.function
        blocked = blocked_seconds() if self.calls_functions else 0.0
        samples = run_steps(self.steps, replace(samples, places=np.arange(len(samples))), context)
        samples = samples.loaded(context)
        if self.fill and 0 < len(samples) < sum(sizes):
            samples = samples.take(fillers(samples.places, sum(sizes), self.k or 1))
            samples = samples.holding(own_copy(samples.values))  # A filler is there twice.
        batches = self._batches(samples, sizes, context) if len(samples) else []
        fetching = spent.fetching - fetching
        function = spent.function - function
        decoding = max(0.0, time.perf_counter() - started - fetching - function)
        seconds = {"fetching": fetching, "decoding": decoding, "function": function}
        blocked = function and min(max(blocked_seconds() - blocked - fetching, 0.0), function)
        return Result(batches, context.skipped, seconds, started, os.getpid(), blocked)

    def _batches(self, samples: Samples, sizes: list[int], context: Context) -> list[Any]:
        if self.collate_fn is not None:
            return [self._users_collate(self.collate_fn, samples, context)]
        edges = [slice(*ends) for ends in pairwise(accumulate(sizes, initial=0))]
        if self.pad is not None and len(sizes) > 1:  # Each batch is padded to its own longest.
            parts = map(samples.take, edges)
            return [self._batches(part, [len(part)], context)[0] for part in parts]
        whole = collate(samples if self.pad is None else padded(samples, self.pad))
        if self.output == "numpy":
            whole = without_tensors(whole)
        batches = [whole]
        if len(sizes) > 1:
            batches = [each_value(whole, partial(take, index=index)) for index in edges]
        if self.flattens:
            batches = list(map(flattened, batches))
        return batches if self.k is None else [grouped(batch, self.k) for batch in batches]

    @staticmethod
    def _users_collate(function: Seeded, samples: Samples, context: Context) -> Any:
        context.working_on(name := f"the batch that begins with {samples.origins.name(0)}")
        given = list(with_own_items(samples))
        try:
            with in_function(), function.session():
                return function(given, int(samples.keys[0]) ^ _COLLATE_KEY)
        except Exception as error:
            error.add_note(f"collate_fn failed on {name}.")
            raise
