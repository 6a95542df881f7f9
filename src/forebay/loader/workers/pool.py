"""The workers, as the user's process sees them. A lost worker's batches are made again."""

import itertools
import os
import signal
import socket
import threading
from collections import deque
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from forebay._errors import ForebayError, SampleError
from forebay._machine import raise_descriptor_limit
from forebay._process import Channel, kill_group
from forebay._progress import log
from forebay._settings import Settings
from forebay.fetch.link import FetcherRelay
from forebay.loader.workers.imports import shared_imports
from forebay.loader.workers.parent import WorkersParent
from forebay.loader.workers.program import Result
from forebay.loader.workers.slots import AnonymousFile, Slot, Slots, end_of, write_parts
from forebay.loader.workers.worker import NOTE_BYTES, Failure, Surroundings
from forebay.samples.samples import Samples
from forebay.usercode.pickling import load

MOST_CRASHES = 3  # Deaths on one batch. Fewer may be bad luck, such as a shortage of memory.
WORKER_DESCRIPTORS = 4  # Its socket, its note and two slots.
POOL_DESCRIPTORS = 32  # The spare and the lent slots, and connections to the fetcher.


_worker_numbers = itertools.count()


@dataclass(eq=False)
class _SentTask:
    """A task that a worker has been sent, and has not yet answered."""

    task: tuple[Samples, list[int]]
    future: Future[Result]
    slot: Slot
    crashes: int = 0


class _PickledProgram(AnonymousFile):
    """A pickled program, in memory that the workers map."""

    def __init__(self, parts: list[memoryview]) -> None:
        super().__init__()
        self.extents = write_parts(self.descriptor, parts)


class _Worker:
    """One place in the pool. When its process dies, another takes over its jobs."""

    def __init__(self) -> None:
        self.page = AnonymousFile(NOTE_BYTES)
        self.jobs: deque[_SentTask] = deque()
        self.lock = threading.Lock()  # Keeps `jobs` in the order in which they were sent.
        self.channel: Channel | None = None
        self.thread: threading.Thread | None = None
        self.code: _PickledProgram | None = None  # The last program that it was sent.

    def note(self) -> str:
        """What the process last said that it was working on."""
        page = os.pread(self.page.descriptor, NOTE_BYTES, 0)
        return page.partition(b"\0")[0].decode(errors="replace")


def workers_that_fit(wanted: int) -> int:
    """Under a low limit on open files, a pool takes half of those that are left."""
    free = raise_descriptor_limit() - len(os.listdir("/dev/fd"))
    return max(1, min(wanted, (free // 2 - POOL_DESCRIPTORS) // WORKER_DESCRIPTORS))


class Pool:
    """One loader's workers. Each is started when it is first given a task."""

    def __init__(self, size: int, settings: Settings) -> None:
        self.in_flight = 2 * size + 2
        self.batch_bytes = 0  # The size of the latest batch.
        self._workers = [_Worker() for _ in range(size)]
        self._slots = Slots(self.in_flight + 2)
        self._lock = threading.Lock()
        self._surroundings = Surroundings.here(settings)
        self._imports: list[str] = []
        self._code: _PickledProgram | None = None
        self._closed = False
        self._parent = WorkersParent.join(self)
        self._relay = FetcherRelay()

    def load(self, parts: list[memoryview], modules: set[str]) -> None:
        """Run this pickled program, which names these modules, on the tasks submitted from now."""
        self.prepare(modules)
        self._code = _PickledProgram(parts)

    def prepare(self, modules: set[str]) -> None:
        """Begin to import what code that names these modules needs."""
        self._imports = shared_imports(modules)
        self._parent.send(("import", self._imports))

    def submit(self, samples: Samples, sizes: list[int]) -> Future[Result]:
        job = _SentTask((samples, sizes), Future(), self._slots.take())
        worker = min(self._workers, key=lambda worker: len(worker.jobs))
        with worker.lock:
            if worker.channel is None:
                self._start(worker)
            worker.jobs.append(job)
            self._send(worker, job)
        return job.future

    def doing(self, future: Future[Result]) -> str:
        """What the worker that owes this result is busy with."""
        owing = (w for w in self._workers if any(job.future is future for job in list(w.jobs)))
        return next((worker.note() for worker in owing), "")

    def close(self) -> None:
        with self._lock:
            self._closed = True
        for worker in self._workers:
            if channel := worker.channel:
                channel.shut_down()  # The thread that reads it then ends the worker.
        for worker in self._workers:
            if worker.thread and worker.thread is not threading.current_thread():
                worker.thread.join(1)
            worker.code = None
        self._code = None
        self._relay.close()
        self._parent.leave(self)

    def _start(self, worker: _Worker) -> None:
        with self._lock:
            if self._closed:
                raise ForebayError("the loader has been closed.")
            if not self._parent.alive:
                self._parent.leave(self)
                self._parent = WorkersParent.join(self)
                self._parent.send(("import", self._imports))
            number = next(_worker_numbers)
            ours, theirs = socket.socketpair()
            with theirs:
                shared = [worker.page.descriptor, self._relay.workers_end.fileno()]
                self._parent.send(("fork", number), [theirs.fileno(), *shared])
            channel = Channel(ours)
            worker.channel = channel
            worker.code = None
            arguments = [worker, channel, self._parent, number]
            thread = threading.Thread(None, self._receive, "forebay-worker", arguments, daemon=True)
            thread.start()
            worker.thread = thread
        with suppress(EOFError):
            channel.send(self._surroundings)

    def _send(self, worker: _Worker, job: _SentTask) -> None:
        assert worker.channel is not None
        code = self._code
        descriptors = [job.slot.descriptor]
        extents = None
        if code is not None and code is not worker.code:
            worker.code = code
            descriptors.append(code.descriptor)
            extents = code.extents
        with suppress(EOFError):  # The thread that reads from it will notice.
            worker.channel.send((*job.task, extents), descriptors)

    def _receive(
        self, worker: _Worker, channel: Channel, parent: WorkersParent, number: int
    ) -> None:
        """Take one process's results until it ends, and then replace it."""
        with suppress(EOFError):
            pid = channel.receive()[0]
            try:
                while True:
                    self._finish(channel.receive()[0], worker.jobs.popleft())
            finally:
                kill_group(pid)  # Its parent would too, but may be dead or busy importing.
        with worker.lock:
            channel.close()
            worker.channel = None
            try:
                self._replace(worker, _how_it_ended(parent.end_worker(number, not self._closed)))
            except Exception as error:
                while worker.jobs:
                    worker.jobs.popleft().future.set_exception(error)

    def _finish(self, reply: Any, job: _SentTask) -> None:
        try:
            if isinstance(reply[0], tuple):
                self.batch_bytes = end_of(reply)
                result = self._slots.read(job.slot, reply)
            else:
                self._slots.give_back(job.slot)
                result = load(reply)
            if isinstance(result, Failure):
                origin = result.cause or result.error
                if not isinstance(origin, ForebayError):
                    origin.add_note(f"In the worker:\n{result.traceback}")
                raise result.error from result.cause
        except Exception as error:
            job.future.set_exception(error)
        else:
            job.future.set_result(result)

    def _replace(self, worker: _Worker, how: str) -> None:
        note = worker.note()
        if worker.jobs and not self._closed:
            job = worker.jobs[0]
            job.crashes += 1
            what = f"{how} while working on {note}" if note else how
            if job.crashes < MOST_CRASHES:
                log.warning("A worker %s. Its batches are being made again.", what)
            else:
                worker.jobs.popleft().future.set_exception(
                    SampleError(
                        f"a worker {what}, {MOST_CRASHES} times. SIGKILL usually means too little "
                        "memory; otherwise pass num_workers=0 to see the crash in a debugger."
                    )
                )
        if worker.jobs:
            os.pwrite(worker.page.descriptor, b"\0", 0)
            self._start(worker)
            for job in list(worker.jobs):
                self._send(worker, job)


def _how_it_ended(code: int | None) -> str:
    if code is None:
        return "was lost"
    if -code in signal.Signals._value2member_map_:
        return f"was killed by {signal.Signals(-code).name}"
    return f"exited with status {code}"
