"""The workers, as the user's process sees them. A lost worker's batches are made again."""

import os
import signal
import socket
import subprocess
import sys
import threading
import weakref
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from forebay._errors import ForebayError, SampleError
from forebay._process import Channel, spawn
from forebay._progress import log
from forebay._settings import Settings
from forebay.decoders.ledger import LEDGER_BYTES
from forebay.fetch.link import fetcher_door
from forebay.loader.workers.program import Result
from forebay.loader.workers.slots import Slot, Slots
from forebay.loader.workers.worker import NOTE_BYTES, Failure
from forebay.samples.samples import Samples
from forebay.usercode.pickling import anonymous_file, imported_by, load, write_parts

MOST_CRASHES = 3  # On one batch. Fewer may be bad luck, such as the kernel short of memory.
_SHARED_IMPORTS = ("forebay.", "torch.", "torchvision.", "PIL.")


@dataclass(eq=False)
class _Job:
    task: tuple[Samples, list[int]]
    future: Future[Result]
    slot: Slot
    crashes: int = 0


class _Code:
    """A pickled program, in memory that the workers map."""

    def __init__(self, parts: list[memoryview]) -> None:
        self.descriptor = anonymous_file()
        weakref.finalize(self, os.close, self.descriptor).atexit = False
        self.extents = write_parts(self.descriptor, parts)


class _Worker:
    def __init__(self, number: int) -> None:
        self.number = number
        self.page = anonymous_file(NOTE_BYTES)
        self.jobs: deque[_Job] = deque()
        self.lock = threading.Lock()  # Keeps `jobs` in the order in which they were sent.
        self.channel: Channel | None = None
        self.parent: Channel | None = None
        self.thread: threading.Thread | None = None
        self.code: _Code | None = None  # The last that it was sent.

    def __del__(self, close: Callable[[int], None] = os.close) -> None:
        close(self.page)

    def note(self) -> str:
        return os.pread(self.page, NOTE_BYTES, 0).partition(b"\0")[0].decode(errors="replace")


class Pool:
    def __init__(self, size: int, settings: Settings) -> None:
        self.size = size
        self.in_flight = 2 * size + 2
        self.batch_bytes = 0  # Of the latest.
        self._workers = [_Worker(number) for number in range(size)]
        self._slots = Slots(self.in_flight + 2)
        self._lock = threading.Lock()
        self._settings = settings
        self._ledger = anonymous_file(LEDGER_BYTES)
        self._code: _Code | None = None
        self._closed = False
        self._spawn()

    def load(self, parts: list[memoryview], modules: set[str]) -> None:
        """Run this pickled program, which names these modules, on the tasks submitted from now."""
        shared = [name for name in imported_by(modules) if f"{name}.".startswith(_SHARED_IMPORTS)]
        # On macOS, the system's libraries do not survive a fork once torch has touched them.
        self._imports = [] if sys.platform == "darwin" else sorted(shared)
        self._code = _Code(parts)
        with self._lock, suppress(EOFError, OSError):
            self._parent.send(("import", self._imports))

    def submit(self, samples: Samples, sizes: list[int]) -> Future[Result]:
        job = _Job((samples, sizes), Future(), self._slots.take())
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
            if self._closed:
                return
            self._closed = True
            os.close(self._ledger)
        for channel in filter(None, [self._parent, *(w.channel for w in self._workers)]):
            with suppress(OSError):
                channel.socket.shutdown(socket.SHUT_RDWR)  # Wakes the threads that read it.
        self._stop_parent()
        for thread in filter(None, (worker.thread for worker in self._workers)):
            if thread is not threading.current_thread():
                thread.join(1)
        self._code = None
        for worker in self._workers:
            worker.code = None

    def _spawn(self) -> None:
        variables = self._settings.as_environment()
        self._process, connection = spawn(
            "forebay.loader.workers.worker", variables, own_group=True
        )
        self._parent = Channel(connection)

    def _stop_parent(self) -> None:
        self._parent.close()
        if self._process.returncode is None:  # Otherwise its id may be another process's by now.
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(0.2)  # It ends its workers first, unless it is still importing.
            self._kill_group()
            self._process.wait()

    def _kill_group(self) -> None:
        """End the workers' parent, the workers, and the programs that they have started."""
        with suppress(ProcessLookupError, PermissionError):  # Only zombies are left, on macOS.
            os.killpg(self._process.pid, signal.SIGKILL)

    def _start(self, worker: _Worker) -> None:
        with self._lock:
            if self._closed:
                raise ForebayError("the loader has been closed.")
            if self._process.returncode is None and self._process.poll() is not None:
                self._kill_group()
            if self._process.returncode is not None:
                self._parent.close()
                self._spawn()
                with suppress(EOFError):
                    self._parent.send(("import", self._imports))
            ours, theirs = socket.socketpair()
            with theirs, suppress(EOFError):  # A dead parent shows as a lost worker.
                descriptors = [theirs.fileno(), worker.page, self._ledger, *fetcher_door()]
                self._parent.send(("fork", worker.number), descriptors)
            worker.channel = Channel(ours)
            worker.parent = self._parent
            worker.code = None
        worker.thread = threading.Thread(
            target=self._receive, args=[worker, worker.channel], name="forebay-worker", daemon=True
        )
        worker.thread.start()

    def _send(self, worker: _Worker, job: _Job) -> None:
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

    def _receive(self, worker: _Worker, channel: Channel) -> None:
        with suppress(EOFError):
            while True:
                self._finish(channel.receive()[0], worker.jobs.popleft())
        with worker.lock:
            channel.close()
            worker.channel = None
            try:
                self._replace(worker)
            except Exception as error:
                while worker.jobs:
                    worker.jobs.popleft().future.set_exception(error)

    def _finish(self, reply: Any, job: _Job) -> None:
        try:
            if isinstance(reply[0], tuple):
                self.batch_bytes = reply[-1][1]
                result = self._slots.read(job.slot, reply)
            else:
                self._slots.give_back(job.slot)
                result = load(reply)
            if isinstance(result, Failure):
                if not isinstance(origin := result.cause or result.error, ForebayError):
                    origin.add_note(f"In the worker:\n{result.traceback}")
                raise result.error from result.cause
        except Exception as error:
            job.future.set_exception(error)
        else:
            job.future.set_result(result)

    def _replace(self, worker: _Worker) -> None:
        how = self._how_it_ended(worker)
        note = worker.note()
        if worker.jobs and not self._closed:
            (job := worker.jobs[0]).crashes += 1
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
            os.pwrite(worker.page, b"\0", 0)
            self._start(worker)
            for job in list(worker.jobs):
                self._send(worker, job)

    def _how_it_ended(self, worker: _Worker) -> str:
        with self._lock:
            if not self._closed and worker.parent is self._parent:
                try:
                    self._parent.send(("end", worker.number))
                    code = self._parent.receive()[0]
                except (EOFError, OSError):
                    self._stop_parent()
                else:
                    if -code in signal.Signals._value2member_map_:
                        return f"was killed by {signal.Signals(-code).name}"
                    return f"exited with status {code}"
        return "was lost"
