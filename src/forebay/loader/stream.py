"""Batches from one position on: tasks are run ahead, and their results handed out in order."""

import copy
import resource
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from typing import Any, NamedTuple

from forebay._errors import ForebayError
from forebay._machine import usable_cpus
from forebay._progress import log
from forebay.kernel.jobs import kernel_advice
from forebay.loader.ahead import Ahead
from forebay.loader.device import Device
from forebay.loader.engine import Engine
from forebay.loader.stats.advice import Setup
from forebay.loader.stats.meter import Meter
from forebay.loader.tasks import Task, Tasks
from forebay.loader.workers.batches import as_output
from forebay.loader.workers.program import Result
from forebay.order.orders import Cursor
from forebay.order.schedule import Position, Schedule
from forebay.steps.decode.decode import Decode
from forebay.steps.step import all_within

FIRST_MESSAGE_S = 10.0  # Each later message about a wait comes after twice as long.
READY_TASKS = 4  # With no workers, this many finished tasks may wait for training.
ON_DEVICE_TASKS = 2


class StartedTask(NamedTuple):
    """A task whose batches are being made, or have been made."""

    task: Task
    future: Future[Result] | None  # None at an epoch's end.
    gathered: float  # When its samples were at hand, by `perf_counter`.
    sent: tuple[float, float] | None = None  # When its copy to the device began and ended.


class Delivery(NamedTuple):
    """One batch, and the loader's position after it."""

    batch: Any
    size: int
    position: Position
    cursor: Cursor | None


_BAD = object()  # It stands for a batch in which every sample was bad.


class BatchStream:
    """Runs tasks in workers or a thread, and copies to the device, ahead of the training loop."""

    def __init__(self, engine: Engine, schedule: Schedule, start: Position, meter: Meter) -> None:
        options = engine.options
        self._program = engine.program()
        self._conversions = self._program.conversions
        self.schedule = schedule
        self._meter = meter
        self._pool = engine.pool
        started = time.perf_counter()
        self._device = None if options.device is None else Device(options.device)
        meter.waited(started, {"startup": 1})
        self._one_epoch = options.foreign_sampler
        alone = schedule.world_size == 1 or schedule.uneven
        self._drops_bad = alone and options.in_file_order
        self._memory = engine.session.budget.ready
        self._at: Position | None = start  # The position after the last batch handed out.
        self._ready: deque[Delivery | None] = deque()  # None ends an epoch.
        self._owed: Future[Result] | None = None  # The result that is being waited for.
        inline = options.num_workers == 0
        decodes = any(isinstance(step, Decode) for step in all_within(self._program.steps))
        no_kernel = kernel_advice() if decodes else None
        meter.setup = Setup(
            engine.workers,
            inline,
            usable_cpus(),
            self._program.bulk,
            no_kernel,
            tuple(fusion.note for fusion in engine.fusions),
            engine.fetches_anew(schedule),
        )
        self._tasks = Tasks(engine, schedule, start)
        self._stages: list[Ahead[Any]] = [self._tasks.runs, self._tasks.ready]
        self._jobs = self._run(self._tasks.ready)
        if not inline:
            self._work_ahead("run", self._load)
        if self._device is not None and self._device.copies_ahead:
            self._jobs = self._transfer(self._jobs, self._device, inline)
            if not inline:
                self._work_ahead("transfer", lambda _: 1 / ON_DEVICE_TASKS)

    def goes_on_from(self, start: Position) -> bool:
        """Whether the next batch is the one after `start`. If so, move on to that epoch."""
        if (at := self._at) is None:
            return False
        if not at.finished:
            return at[:4] == start[:4]
        if self._one_epoch or self.schedule.start_of(at.epoch + 1, at)[:4] != start[:4]:
            return False
        self._tasks.next_epoch()
        self._at = start
        while self._ready or self._pull():  # The end of the last epoch may not have been read.
            if self._ready.popleft() is None:
                break
        return True

    def take(self) -> Delivery | None:
        """The next batch, or None at the epoch's end. After an error the stream is of no use."""
        at = self._at
        self._at = None
        assert at is not None
        dropped = False
        while not at.finished:
            if not self._ready:
                self._pull()
            if (delivery := self._ready[0]) is None:
                at = at._replace(finished=True)
                break
            self._ready.popleft()
            if delivery.batch is _BAD and self._drops_bad:
                dropped = dropped or at.step == 0
                at = delivery.position
                continue
            batch = self._next_good() if delivery.batch is _BAD else delivery.batch
            if self._device is not None:
                started = time.perf_counter()
                batch = self._device.hand_over(batch)
                self._meter.waited(started, {"transfer": 1})
            for conversion in self._conversions:
                conversion.finish(batch)
            self._at = delivery.position
            return delivery if batch is delivery.batch else delivery._replace(batch=batch)
        if dropped:
            raise self._meter.skipped.give_up("every sample is bad")
        self._at = at
        return None

    def close(self) -> list[threading.Thread]:
        """Stop working ahead, and return the threads that are now ending."""
        self._at = None
        for stage in self._stages:
            stage.close()
        self._tasks.close()
        self._ready.clear()
        self._jobs = iter(())
        self._owed = None
        return [stage.thread for stage in self._stages]

    def _work_ahead(self, name: str, load: Callable[[StartedTask], float]) -> None:
        """Move the latest stage into a thread of its own."""
        stage = Ahead(name, self._jobs, load)
        self._stages.append(stage)
        self._jobs = stage

    def _run(self, tasks: Iterator[Task]) -> Iterator[StartedTask]:
        for task in tasks:
            gathered = time.perf_counter()
            if task.samples is None:
                yield StartedTask(task, None, gathered)
                continue
            if self._pool is not None:
                future = self._pool.submit(task.samples, task.sizes)
            else:
                future = self._run_here(task)
                if len(task.sizes) > 1 and future.exception():  # Find the batch that raises it.
                    yield from self._run(task.split())
                    continue
            done = task._replace(samples=None)
            future.add_done_callback(lambda _, done=done: self._tasks.release(done))  # type: ignore[misc]
            yield StartedTask(done, future, gathered)

    def _run_here(self, task: Task) -> Future[Result]:
        assert task.samples is not None
        future: Future[Result] = Future()
        try:
            future.set_result(self._finished(self._program.run(task.samples, task.sizes)))
        except Exception as error:
            future.set_exception(error)
        return future

    def _finished(self, result: Result) -> Result:
        if self._program.collate_fn is not None:
            return result
        return result._replace(batches=[as_output(b, self._program.output) for b in result.batches])

    def _result(self, future: Future[Result]) -> Result:
        return future.result() if self._pool is None else self._finished(future.result())

    def _load(self, job: StartedTask) -> float:
        """The part of the look-ahead that this task takes up, by count or by memory."""
        size = job.task.fetched + job.task.gathered
        if self._pool is None:
            return max(1 / READY_TASKS, size / self._memory)
        return max(1 / self._pool.in_flight, (size + self._pool.batch_bytes) / self._memory)

    def _transfer(
        self, jobs: Iterator[StartedTask], device: Device, inline: bool
    ) -> Iterator[StartedTask]:
        if not inline:
            device.adopt_thread()
        for job in jobs:
            if job.future is not None:
                self._owed = job.future
                result = self._result(job.future)
                started = time.perf_counter()
                batches = device.send(result.batches)
                sent: Future[Result] = Future()
                sent.set_result(result._replace(batches=batches))
                job = job._replace(future=sent, sent=(started, time.perf_counter()))
            yield job

    def _pull(self) -> bool:
        """Move the next task's batches to `_ready`, and count the wait. False if there is none."""
        started = time.perf_counter()
        stage = self._stages[-1]
        reading = 0.0 if stage.wait(0) else self._await_task(stage.wait)
        if (job := next(self._jobs, None)) is None:
            if self._at is None and not self._one_epoch:
                raise ForebayError("the loader has been closed.")
            return False
        self._tasks.taken += 1
        if (gathering := job.gathered - started) > 0:
            shares = {"fetching": min(reading, gathering), "decoding": max(0, gathering - reading)}
            self._meter.waited(started, shares, job.gathered)
            started = job.gathered
        if (future := job.future) is None:
            self._ready.append(None)
            return True
        if not future.done():
            self._owed = future
            self._await(lambda seconds: wait([future], seconds).done)
        result = future.result() if job.sent else self._result(future)
        self._owed = None
        self._meter.received(started, result, job.sent)
        task = job.task
        self._meter.skipped.add(result.skipped, sum(task.sizes))
        each = zip(result.batches or [_BAD], task.sizes, task.positions, strict=True)
        self._ready.extend(Delivery(*values, task.cursor) for values in each)
        return True

    def _await_task(self, ready: Callable[[float], bool]) -> float:
        """Return how much of the wait the CPUs were idle while files were being read."""
        session = self._program.session
        started = time.perf_counter()
        reading = session.read_seconds
        before = resource.getrusage(resource.RUSAGE_SELF)
        self._await(ready)
        after = resource.getrusage(resource.RUSAGE_SELF)
        busy = after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime
        waited = time.perf_counter() - started
        reading = session.read_seconds - reading
        # Mapped files are read by page faults.
        faults = waited - busy if after.ru_majflt > before.ru_majflt else 0.0
        return max(0.0, faults, min(reading, waited - busy / self._meter.setup.cpus))

    def _await(self, ready: Callable[[float], object]) -> None:
        started = time.monotonic()
        seconds = FIRST_MESSAGE_S
        while not ready(seconds):
            log.warning("Waited %.0f s for %s.", time.monotonic() - started, self._holdup())
            seconds *= 2

    def _holdup(self) -> str:
        """Say what the training loop is waiting for."""
        if self._pool is not None and (future := self._owed) is not None and not future.done():
            doing = self._pool.doing(future)
            return f"a worker, which is busy with {doing}" if doing else "a worker to start or read"
        counters = self._program.session.counters()
        return (
            f"the next batch's files to be read ({counters['bytes_fetched']:,} bytes fetched so "
            f"far, with {counters['retries']:,} retries)"
        )

    def _next_good(self) -> Any:
        """A copy of the next batch that is not all bad, from the next epoch if need be."""
        at = 0
        ends = 0
        while ends < 2 and (at < len(self._ready) or self._pull()):
            if (delivery := self._ready[at]) is None:
                ends += 1
            elif delivery.batch is not _BAD:
                return copy.deepcopy(delivery.batch)
            at += 1
        raise self._meter.skipped.give_up("no good sample is left to fill a batch")
