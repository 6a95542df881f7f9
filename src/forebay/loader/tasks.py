"""Walk the order ahead of training: plan runs of steps, gather their samples, start to fetch."""

import itertools
import threading
from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

from forebay.loader.ahead import Ahead
from forebay.loader.engine import Engine
from forebay.order.orders import Cursor
from forebay.order.schedule import Position, Run, Schedule
from forebay.samples.samples import Context, Samples
from forebay.steps.step import located, spans_needed
from forebay.storage.files import Span, total_size

# A run is long enough that Python's cost for each one vanishes, and small enough to stay in cache.
RUN_STEPS = 64
RUN_SAMPLES = 65536
RUN_BYTES = 16 << 20
RUNS_AHEAD = 4
HEADS_AHEAD = 8  # Runs.
PLANNING_S = 0.005  # A run that is not planned by then is not waited for, to fetch its heads.
GATHERED_BYTES = 32 << 20
MOST_TASKS = 512
# Fetched ahead. It covers a stall of seconds, and keeps a fast link full.
LEAST_FETCHED_BYTES = 128 << 20
FETCHED_BYTES_A_WORKER = 64 << 20
LEAST_FETCHED_TASKS = 4  # However large, if the budget allows.


class Task(NamedTuple):
    """One batch, or a run of them. With no `samples`, it marks an epoch's end."""

    samples: Samples | None
    sizes: list[int]
    positions: list[Position]
    cursor: Cursor | None = None
    ticket: int | None = None
    fetched: int = 0  # The bytes that are still in files.
    gathered: int = 0  # And those in memory.

    def split(self) -> Iterator["Task"]:
        assert self.samples is not None
        edges = itertools.pairwise(itertools.accumulate(self.sizes, initial=0))
        for (start, stop), position in zip(edges, self.positions, strict=True):
            samples = self.samples.take(slice(start, stop))
            share = self.gathered * (stop - start) // len(self.samples)
            yield Task(samples, [stop - start], [position], self.cursor, gathered=share)


class Tasks:
    """The tasks from a position on, to the end of the epoch after the one that is being read."""

    def __init__(self, engine: Engine, schedule: Schedule, start: Position) -> None:
        self._schedule = schedule
        self._reader = engine.route.reader
        self._program = engine.program()
        self._session = engine.session
        self._context = Context(engine.session)
        self._workers = engine.workers
        wanted = max(LEAST_FETCHED_BYTES, FETCHED_BYTES_A_WORKER * self._workers)
        self._most_fetched = min(wanted, self._session.budget.fetched)
        self._most_gathered = max(1, min(GATHERED_BYTES, self._most_fetched // 2))
        self._step_bytes: int | None = None
        self._tickets: set[int] = set()
        self._epochs = threading.Semaphore(1)
        self._closed = False
        self.taken = 0  # By training. The look-ahead grows with it, so that a peek costs little.
        runs = self._plan(start, engine.options.foreign_sampler)
        self.runs = Ahead("plan", runs, lambda _: 1 / RUNS_AHEAD)
        self.ready = Ahead("gather", self._gather(), self._load)

    def next_epoch(self) -> None:
        self._epochs.release()

    def release(self, task: Task) -> None:
        """Its bytes have been read."""
        if task.ticket is not None and not self._closed:
            self._tickets.discard(task.ticket)
            self._session.release([task.ticket])

    def close(self) -> None:
        """Call this after closing `runs` and `ready`."""
        self._closed = True
        self._epochs.release()
        self._session.release(list(self._tickets))

    def _plan(self, start: Position, one_epoch: bool) -> Iterator[tuple[Run | None, object]]:
        while not self._closed:
            for run in self._schedule.runs(start, self._most_steps):
                yield run, self._reader.hold(run.addresses)
            yield None, None
            if one_epoch:
                return
            self._epochs.acquire()
            start = self._schedule.start_of(start.epoch + 1, start)

    def _most_steps(self) -> int:
        if self._step_bytes is None:
            return 1
        samples = self._schedule.batch_size * self._schedule.order.group
        room = min(RUN_BYTES, self._most_gathered) // max(1, self._step_bytes)
        return max(1, min(RUN_STEPS, RUN_SAMPLES // samples, room))

    def _gather(self) -> Iterator[Task]:
        """Where steps need files' heads to tell what to fetch, later runs' heads come meanwhile."""
        waiting = deque[Task]()
        while True:
            try:
                run, held = next(self.runs)
                waiting.append(Task(None, [], []) if run is None else self._whole(run, held))
            except Exception as error:  # The runs before the end, or before a fault, still count.
                for whole in waiting:
                    yield from self._tasks_of(whole)
                if isinstance(error, StopIteration):
                    return
                raise
            while waiting and not self._takes_another(waiting):
                yield from self._tasks_of(waiting.popleft())

    def _takes_another(self, waiting: deque[Task]) -> bool:
        has_heads = waiting[-1].ticket is not None
        return has_heads and len(waiting) < HEADS_AHEAD and self.runs.wait(PLANNING_S)

    def _whole(self, run: Run, held: object) -> Task:
        steps = self._program.steps
        samples = located(steps, self._reader.take(run.addresses, run.keys, held), self._context)
        ticket = self._hint([head for step in steps for head in step.heads_to_fetch(samples)])
        return Task(samples, run.sizes, run.positions, run.cursor, ticket, 0, samples.nbytes())

    def _tasks_of(self, whole: Task) -> Iterator[Task]:
        if whole.samples is None:
            yield whole
            return
        program = self._program
        together = program.bulk and not spans_needed(program.steps, whole.samples, self._context)
        for task in [whole] if together else map(self._fetching, whole.split()):
            self._step_bytes = (task.fetched + task.gathered) // len(task.sizes)
            yield task
        self.release(whole)

    def _fetching(self, task: Task) -> Task:
        assert task.samples is not None
        spans = spans_needed(self._program.steps, task.samples, self._context)
        if (ticket := self._hint(spans)) is None:
            return task
        return task._replace(ticket=ticket, fetched=total_size(spans))

    def _hint(self, spans: list[Span]) -> int | None:
        if not spans or self._closed:
            return None
        self._tickets.add(ticket := self._session.hint(spans))
        if self._closed:
            self._session.release([ticket])
        return ticket

    def _load(self, task: Task) -> float:
        most = min(MOST_TASKS, 2 * self._workers + 4 + 2 * self.taken)
        few = min(LEAST_FETCHED_TASKS * task.fetched, self._session.budget.fetched)
        fetched = task.fetched / max(self._most_fetched, few)
        return max(1 / most, fetched, task.gathered / self._most_gathered)
