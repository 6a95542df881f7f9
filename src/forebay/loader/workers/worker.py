"""What runs in the workers, and in the process that starts them.

That process is a fresh interpreter. It imports the heavy libraries once and runs none of the
user's code, so it is safe to fork, and the workers share those libraries' memory.
"""

import ctypes
import importlib
import math
import mmap
import os
import queue
import signal
import socket
import sys
import threading
import traceback
import warnings
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from forebay._errors import ForebayError
from forebay._mapping import Buffer
from forebay._process import (
    Channel,
    child_groups,
    follow,
    helper_environment,
    import_paths,
    kill_group,
    restore_signals,
)
from forebay._settings import Settings
from forebay.fetch.link import use_relay
from forebay.loader.workers.imports import import_all
from forebay.loader.workers.program import Program
from forebay.loader.workers.slots import Extents, map_for_batch, write_parts
from forebay.samples.samples import Context
from forebay.usercode.pickling import LEAST_APART, dump, load

NOTE_BYTES = 1024  # The size of the page on which a worker says what it is working on.
NICENESS = 4  # The training loop goes first, and yet other programs cannot starve the workers.
_PR_SET_PDEATHSIG = 1


class Surroundings(NamedTuple):
    """What a worker takes from its loader, and not from the parent that all loaders share."""

    environment: dict[str, str]
    folder: str
    paths: list[str]

    @classmethod
    def here(cls, settings: Settings) -> "Surroundings":
        folder = os.curdir
        with suppress(OSError):  # The working folder has been deleted.
            folder = os.getcwd()
        return cls(helper_environment() | settings.as_environment(), folder, import_paths())

    def adopt(self) -> None:
        os.environ.clear()
        os.environ.update(self.environment)
        with suppress(OSError):
            os.chdir(self.folder)
        sys.path[:] = self.paths
        importlib.invalidate_caches()


class Failure(NamedTuple):
    """An error in a worker, in a form that reaches the training process."""

    error: BaseException
    cause: BaseException | None
    traceback: str


class _WorkerContext(Context):
    """Makes a batch's images in its slot, and tells the pool what the worker is working on."""

    def __init__(self, program: Program, note: mmap.mmap, slot: int) -> None:
        super().__init__(program.session, program.skip)
        self.maps: list[Buffer] = []  # Of the slot, each up to the end of an array in it.
        self._note = note
        self._slot = slot
        # A user's function might keep an array, which a later batch in the slot would overwrite.
        self._may_map = not program.calls_functions

    def allocate(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any]:
        size = math.prod(shape) * dtype.itemsize
        if self._may_map and size >= LEAST_APART:
            start = max(map(len, self.maps), default=0)
            start += -start % mmap.PAGESIZE
            if (mapped := map_for_batch(self._slot, start + size)) is not None:
                self.maps.append(mapped)
                return mapped[start:].view(dtype).reshape(shape)
        return super().allocate(shape, dtype)

    def working_on(self, name: str) -> None:
        """The pool reads the name after a crash or a hang."""
        text = name.encode(errors="replace")[: NOTE_BYTES - 1] + b"\0"
        self._note[: len(text)] = text


def main(connection: socket.socket) -> None:
    """Serve `WorkersParent`."""
    channel = Channel(connection)
    children = dict[int, int]()  # Each worker's process id, by its number.
    with suppress(EOFError):
        while True:
            (kind, argument), descriptors = channel.receive()
            if kind == "import":
                import_all(argument)
            elif kind == "fork":
                children[argument] = _fork(channel, descriptors)
            else:
                with socket.socket(fileno=descriptors[0]) as reply, suppress(EOFError):
                    Channel(reply).send(_end(children.pop(argument)))
    for child in children.values():
        _end(child)


def _end(child: int) -> int:
    os.kill(child, signal.SIGKILL)  # It may not have made its group yet.
    kill_group(child)
    child_groups.remove(child)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


def _fork(channel: Channel, descriptors: list[int]) -> int:
    parent = os.getpid()
    with warnings.catch_warnings(action="ignore"):  # The one other thread only sleeps.
        child = os.fork()
    if child:
        child_groups.add(child)
        for descriptor in descriptors:
            os.close(descriptor)
        return child
    try:
        child_groups.clear()
        os.setpgid(0, 0)  # The programs that it starts then end with it, and with no other worker.
        channel.close()
        if sys.platform == "linux":  # Ends even a worker that is stuck in native code.
            ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        threading.Thread(target=follow, args=[parent], daemon=True).start()
        os.register_at_fork(after_in_child=restore_signals)
        _serve(*descriptors)
    except EOFError:
        pass
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)


def _serve(ours: int, page: int, relay: int) -> None:
    channel = Channel(socket.socket(fileno=ours))
    channel.send(os.getpid())
    channel.receive()[0].adopt()
    note = mmap.mmap(page, NOTE_BYTES)
    use_relay(relay)
    tasks: queue.SimpleQueue[Any] = queue.SimpleQueue()
    threading.Thread(target=_listen, args=[channel, tasks], daemon=True).start()
    pickled: list[memoryview] = []
    program = None
    niceness = NICENESS
    while True:
        (samples, sizes, extents), (slot, *code) = tasks.get()
        if code:  # The program is new to this worker.
            pickled = _map_parts(code[0], extents)
            program = None
        try:
            if program is None:
                _, program, class_numbers = load(pickled)  # As `Snapshot.dump` made it.
            context = _WorkerContext(program, note, slot)
            parts = dump(program.run(samples, sizes, context), class_numbers)[0]
            maps = context.maps
        except Exception as error:
            parts = dump(_failure(error))[0]
            maps = []
        note[0] = 0
        for stream in filter(None, (sys.stdout, sys.stderr)):
            stream.flush()  # A worker is killed, so what it printed would be lost.
        channel.send(_hand_over(slot, parts, maps))
        del samples, parts
        if niceness:  # Training has nothing to do before the first batch.
            os.nice(niceness)
            niceness = 0


def _map_parts(descriptor: int, extents: Extents) -> list[memoryview]:
    stored = memoryview(mmap.mmap(descriptor, 0, access=mmap.ACCESS_COPY))
    os.close(descriptor)
    return [stored[start:stop] for start, stop in extents]


def _listen(channel: Channel, tasks: "queue.SimpleQueue[Any]") -> None:
    try:
        while True:
            tasks.put(channel.receive())
    except EOFError:
        pass
    except BaseException:
        traceback.print_exc()
    os._exit(1)


def _hand_over(slot: int, parts: list[memoryview], maps: list[Buffer]) -> Extents | list[bytearray]:
    try:
        if sum(map(len, parts)) >= LEAST_APART:
            with suppress(OSError):
                return write_parts(slot, parts, maps)
        return [bytearray(part) for part in parts]
    finally:
        os.close(slot)


def _failure(error: Exception) -> Failure:
    def portable(exception: BaseException | None) -> BaseException | None:
        with suppress(Exception):
            return load(dump(exception)[0])  # type: ignore[no-any-return]
        return None

    text = "".join(traceback.format_exception(error.__cause__ or error))
    sent = portable(error) or ForebayError(f"{type(error).__name__}: {error}")
    return Failure(sent, portable(error.__cause__), text)
