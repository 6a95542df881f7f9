"""What a loader holds open from one epoch to the next: its session, its reader and its workers."""

import itertools
import os
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Sized
from typing import Any

import numpy as np

from forebay._clock import spent
from forebay._errors import UsageError
from forebay._extras import require
from forebay._settings import usable_cpus
from forebay.dataset.dataset import Dataset
from forebay.dataset.samplers import PerLabel, Sampler
from forebay.dataset.source import Route
from forebay.fetch.client import Session
from forebay.loader.options import Options
from forebay.loader.pool import Pool
from forebay.loader.program import Program
from forebay.loader.ranks import Ranks
from forebay.order.hashing import Indices
from forebay.order.orders import Exact, Given, Order
from forebay.order.schedule import Schedule

MOST_DEFAULT_WORKERS = 32
ENDLESS_AFTER = 10_000_000  # Indices from a sampler that has no length.


class Engine:
    def __init__(self, dataset: Dataset, options: Options) -> None:
        self.options, self.pid, self.session = options, os.getpid(), Session()
        self.pool: Pool | None = None
        self._dataset = dataset
        self._refused = self.session.cache.refused
        self._route: Route | None = None
        self._program: Program | None = None
        self._drawn: Iterator[int] | None = None

    @property
    def route(self) -> Route:
        if self._route is None:
            self._route = self._find_route()
        return self._route

    def program(self) -> Program:
        """The first call starts the workers, if there is work for them."""
        if self._program is None:
            options = self.options
            if options.collate_fn is not None or not all(s.bulk for s in self._dataset._steps):
                self._start_pool()  # It boots while the files are listed.
            k = options.sampler.k if isinstance(options.sampler, PerLabel) else None
            skip, fill = options.on_error == "skip", not options.in_file_order
            steps, listed = self._dataset._plan()[1], time.perf_counter()
            program = Program(
                steps, self.session, options.collate_fn, options.output, k, skip, fill
            )
            if not program.bulk and (pool := self._start_pool()):
                pool.load(program)
            if options.output == "torch" and options.collate_fn is None:
                require("torch", "torch", 'A loader without output="numpy"')
            spent.starting += time.perf_counter() - listed
            self._program = program
        return self._program

    def schedule(self, ranks: Ranks) -> Schedule:
        """With a torch sampler, this draws an epoch's indices."""
        options, order = self.options, self.route.order
        steps = options.batches_per_epoch
        if options.foreign_sampler:
            order, steps = Given(self._draw(options.sampler, order.length())), None  # type: ignore[arg-type]
        elif isinstance(options.sampler, PerLabel):
            _check_labels(order, options.batch_size, ranks.world_size)
        flags = options.drop_last, options.uneven
        return Schedule(order, options.seed, options.batch_size, *ranks, *flags, steps)

    def counters(self) -> Counter[str]:
        found = self.session.counters()
        found["cache_hits"] += self._route.reader.hits() if self._route else 0
        found["bytes_not_cached"] += self.session.cache.refused - self._refused
        return found

    def close(self) -> None:
        if self.pool is not None:
            self.pool.close()
        if self._route is not None:
            self._route.reader.close()
        self.session.close()

    def _start_pool(self) -> Pool | None:
        if self.pool is None and self.options.num_workers != 0:
            cpus = usable_cpus()  # On a large machine, one is left for the training loop.
            size = min(cpus - (cpus > 4), MOST_DEFAULT_WORKERS)
            self.pool = Pool(self.options.num_workers or size)
        return self.pool

    def _find_route(self) -> Route:
        options, source = self.options, self._dataset._plan()[0]
        if isinstance(options.sampler, Sampler):
            return options.sampler._route(source, self.session, options.seed, bool(options.shuffle))
        if options.foreign_sampler:
            return Route(Exact(source.count(), None), source.reader(self.session))
        if options.shuffle == "global":
            return source.exact_route(self.session, options.seed)
        seed = options.seed if options.shuffle else None
        return source.route(self.session, seed, options.shuffle_bytes)

    def _draw(self, sampler: Iterable[Any], count: int) -> Indices:
        if (steps := self.options.batches_per_epoch) is not None:
            self._drawn = self._drawn or _again_and_again(sampler)
            drawn = list(itertools.islice(self._drawn, steps * self.options.batch_size))
        else:
            most = None if isinstance(sampler, Sized) else max(ENDLESS_AFTER, 10 * count)
            if len(drawn := list(itertools.islice(sampler, most))) == most:
                raise UsageError("the sampler does not end. Pass batches_per_epoch=.")
        indices = np.array(drawn or np.empty(0, np.int64))
        if indices.ndim != 1 or indices.dtype.kind not in "iu":
            raise UsageError(f"a sampler must give single indices, and this gave {drawn[0]!r:.60}.")
        if len(bad := indices[(indices < -count) | (indices >= count)]):
            raise UsageError(f"the sampler gave index {bad[0]}, and there are {count:,} samples.")
        return indices.astype(np.int64) % max(count, 1)


def _again_and_again(sampler: Iterable[int]) -> Iterator[int]:
    while (first := next(indices := iter(sampler), None)) is not None:
        yield first
        yield from indices


def _check_labels(order: Order, batch_size: int, world_size: int) -> None:
    if batch_size * world_size > order.length():
        ranks = f" on each of {world_size} ranks" if world_size > 1 else ""
        raise UsageError(
            f"PerLabel is asked for {batch_size} labels a batch{ranks}, and there are only "
            f"{order.length()}. Lower batch_size."
        )
