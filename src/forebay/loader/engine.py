"""What a loader holds open from one epoch to the next: its session, its reader and its workers."""

import os
import time
from collections import Counter
from collections.abc import Sized
from contextlib import ExitStack, suppress
from functools import cached_property

from forebay._clock import spent
from forebay._errors import UsageError
from forebay._extras import require
from forebay._machine import ranks_here, usable_cpus
from forebay.blocks.routes import Route, exact_route, file_route
from forebay.blocks.source import Reader
from forebay.dataset.dataset import Dataset
from forebay.fetch.client import Session
from forebay.loader.options import LoaderOptions
from forebay.loader.sampling import UsersSampler
from forebay.loader.workers.pool import Pool, workers_that_fit
from forebay.loader.workers.program import Program
from forebay.order.orders import Exact, Given, Order
from forebay.order.schedule import Schedule
from forebay.order.shares import RankShare
from forebay.plan.plan import Plan
from forebay.plan.samplers import PerLabel, Sampler
from forebay.ranks.world import Ranks, find_ranks_here
from forebay.steps.decode.convert import for_batches
from forebay.steps.decode.fusing import Fusion
from forebay.steps.lookup import Lookup
from forebay.steps.step import all_within
from forebay.usercode.pickling import dump
from forebay.usercode.seeding import Seeded
from forebay.usercode.snapshot import Snapshot

MOST_DEFAULT_WORKERS = 32


class Engine:
    """A loader's session, route, program and workers."""

    def __init__(self, dataset: Dataset, options: LoaderOptions, sampler: UsersSampler) -> None:
        self.options = options
        self.pid = os.getpid()
        if options.world_size != 1:
            find_ranks_here()
        self.session = Session()
        self.pool: Pool | None = None
        self.workers = 0  # The pool's size.
        self.fusions: list[Fusion] = []  # Those that the program was made with.
        self._dataset = dataset
        self._refused = self.session.cache.refused
        self._route: Route | None = None
        self._program: Program | None = None
        self._sampler = sampler
        self._sent: Snapshot | None = None  # The program as the workers have it.
        self._lengths: list[int] = []  # Of the sequences, when the route was found.
        self._old_readers: list[Reader] = []
        self._shares: dict[Ranks, RankShare] = {}  # The latest, for `shard="blocks"`.

    @cached_property
    def _sequences(self) -> list[Sized]:
        """The user's sequences. Finding them may list the files, so the workers start first."""
        steps = all_within(self._dataset._source.steps)
        indexed = (step.sequence for step in steps if isinstance(step, Lookup))
        return [sequence for sequence in indexed if hasattr(sequence, "__len__")]

    @property
    def route(self) -> Route:
        if self._route is None:
            self._lengths = list(map(len, self._sequences))
            self._route = self._find_route()
            self._shares = {}
        return self._route

    def follow_lengths(self) -> None:
        """Find the route again if one of the user's sequences has grown or shrunk."""
        if self._route is not None and self._lengths != list(map(len, self._sequences)):
            self._old_readers.append(self._route.reader)  # A running loop may still use it.
            self._route = None

    def refresh(self) -> bool:
        """Take up what the user has changed since the last loop. True if there was something."""
        self.follow_lengths()
        for rule in self._dataset._source.rules() if self._route else ():
            rule.check_fixed(self.session)
        changed = bool(self._old_readers)
        self._close_old_readers()
        if self.fusions and (plan := self._dataset._plan()).fusions != self.fusions:
            self._program = self._make_program(plan)
            changed = True
        if self._program is None or self._sent is None:
            return changed
        with ExitStack() as stack:
            snapshot = Snapshot(self._program)
            if not snapshot.picklable:
                stack.enter_context(self._sent.without_new_handles())
                snapshot = Snapshot(self._program)
            if snapshot.digest == self._sent.digest:
                return changed
            self._send(snapshot)
        return True

    def program(self) -> Program:
        """The first call starts the workers, if there is work for them."""
        if self._program is None:
            options = self.options
            if options.collate_fn is not None or not all(s.bulk for s in self._dataset._steps):
                self._start_early()
            plan = self._dataset._plan()
            listed = time.perf_counter()
            program = self._make_program(plan)
            if not program.bulk and self._start_pool():
                self._send(Snapshot(program))
            if options.output == "torch" and options.collate_fn is None:
                require("torch", "torch", 'A loader without output="numpy"')
            spent.starting += time.perf_counter() - listed
            self._program = program
        return self._program

    def schedule(self, ranks: Ranks) -> Schedule:
        """With a torch sampler, this draws an epoch's indices."""
        options = self.options
        order = self.route.order
        steps = options.batches_per_epoch
        if options.foreign_sampler:
            order = Given(self._dataset._source.addresses(self._sampler.draw(order.length())))
            steps = None
        elif options.shard == "blocks":
            if ranks not in self._shares:
                self._shares = {ranks: RankShare(order, ranks.rank, ranks.world_size)}
            order = self._shares[ranks]
        elif isinstance(options.sampler, PerLabel):
            _check_labels(order, options.batch_size, ranks.world_size)
        return Schedule(
            order,
            options.seed,
            options.batch_size,
            ranks.rank,
            ranks.world_size,
            options.drop_last,
            options.uneven,
            steps,
        )

    def fetches_anew(self, schedule: Schedule) -> bool:
        """Whether each epoch deals remote files to other nodes, which then fetch them again."""
        options = self.options
        is_dealt_anew = options.shuffle is True and options.sampler is None
        if not is_dealt_anew or schedule.world_size <= ranks_here():
            return False
        return not self._dataset._source.outline()["in_lanes"].all()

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
        self._close_old_readers()
        self.session.close()

    def _make_program(self, plan: Plan) -> Program:
        options = self.options
        self.fusions = plan.fusions
        k = options.sampler.k if isinstance(options.sampler, PerLabel) else None
        skip = options.on_error == "skip"
        fill = not options.in_file_order
        if options.collate_fn is not None:
            seeded = Seeded(options.collate_fn)
            return Program(plan.steps, self.session, seeded, options.output, k, skip, fill)
        steps = for_batches(
            plan.steps, options.device is not None and not str(options.device).startswith("cpu")
        )
        flattens = any(packing.flash for packing in plan.source.packings)
        program = Program(
            steps, self.session, None, options.output, k, skip, fill, options.pad, flattens
        )
        if options.output == "numpy" and any(step.is_bfloat16 for step in program.conversions):
            raise UsageError('NumPy has no bfloat16. Leave output="numpy" out, or use float16.')
        return program

    def _close_old_readers(self) -> None:
        while self._old_readers:
            self._old_readers.pop().close()

    def _send(self, snapshot: Snapshot) -> None:
        assert self.pool is not None
        self.pool.load(*snapshot.dump())
        self._sent = snapshot

    def _start_early(self) -> None:
        """Have the workers' parent start, and import the user's libraries, during the listing."""
        if (pool := self._start_pool()) is not None:
            with suppress(Exception):  # Sending the whole program will say what is wrong.
                functions = [step.functions() for step in all_within(self._dataset._steps)]
                pool.prepare(dump([self.options.collate_fn, functions])[1])

    def _start_pool(self) -> Pool | None:
        if self.pool is None and self.options.num_workers != 0:
            cpus = usable_cpus()  # On a large machine, one is left for the training loop.
            default = min(cpus - (cpus > 4), MOST_DEFAULT_WORKERS)
            self.workers = workers_that_fit(self.options.num_workers or default)
            self.pool = Pool(self.workers, self.session.settings)
        return self.pool

    def _find_route(self) -> Route:
        options = self.options
        source = self._dataset._plan().source
        if options.sampler is not None and source.weighted:
            raise UsageError(
                "a sampler and a mix's weights would both decide what is drawn. Leave sampler= "
                "out, or join the datasets with fb.concat."
            )
        if options.shard == "blocks":
            if source.weighted:
                raise UsageError(
                    'shard="blocks" reads each sample once, and a mix draws by its weights. Join '
                    "the datasets with fb.concat."
                )
            return file_route(source, self.session, 0)
        if isinstance(sampler := options.sampler, Sampler):
            values = self._dataset._values(type(sampler).__name__)
            return sampler._route(source, values, self.session, options.seed, bool(options.shuffle))
        if options.foreign_sampler:
            return exact_route(source, self.session, Exact(source.count(), None))
        return self._dataset._route(
            self.session, options.shuffle, options.seed, options.shuffle_bytes
        )


def _check_labels(order: Order, batch_size: int, world_size: int) -> None:
    if batch_size * world_size > order.length():
        ranks = f" on each of {world_size} ranks" if world_size > 1 else ""
        raise UsageError(
            f"PerLabel is asked for {batch_size} labels a batch{ranks}, and there are only "
            f"{order.length()}. Lower batch_size."
        )
