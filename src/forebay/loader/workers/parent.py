"""The process that forks workers, as the training process sees it. Loaders share one."""

import os
import socket
import subprocess
import threading
from collections.abc import Sequence
from contextlib import suppress

from forebay._process import Channel, kill_group, spawn

# These variables are read as a process starts or imports torch, so a fork cannot change them.
_READ_AT_START = ("PYTHON", "PYTORCH_", "TORCH_", "LD_", "DYLD_", "LANG", "LC_", "TZ", "TMPDIR")

_running: list["WorkersParent"] = []
os.register_at_fork(after_in_child=_running.clear)


class WorkersParent:
    """Imports the heavy libraries once for all loaders. It ends when the last one leaves it."""

    def __init__(self, variables: dict[str, str]) -> None:
        self._variables = variables
        self._users: set[object] = set()
        self._lock = threading.Lock()  # Keeps the messages of different threads apart.
        self._process, connection = spawn("forebay.loader.workers.worker", own_group=True)
        self._channel = Channel(connection)

    @classmethod
    def join(cls, user: object) -> "WorkersParent":
        """The running parent that a new one would be the same as, or else a new one."""
        variables = {k: v for k, v in os.environ.items() if k.startswith(_READ_AT_START)}
        fitting = (each for each in list(_running) if each._variables == variables and each.alive)
        parent = next(fitting, None)
        if parent is None:
            parent = cls(variables)
            _running.append(parent)
        parent._users.add(user)
        return parent

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    def leave(self, user: object) -> None:
        self._users.discard(user)
        if not self._users:
            with suppress(ValueError):
                _running.remove(self)
            self._stop()
            self._channel.close()

    def send(self, message: tuple[object, ...], descriptors: Sequence[int] = ()) -> None:
        with self._lock, suppress(EOFError, OSError):  # A dead parent shows as a lost worker.
            self._channel.send(message, descriptors)

    def end_worker(self, number: int, wait: bool) -> int | None:
        """End a worker. With `wait`, return its exit code, or None if the parent has died."""
        ours, theirs = socket.socketpair()
        with ours:
            with theirs:
                self.send(("end", number), [theirs.fileno()])
            try:
                return Channel(ours).receive()[0] if wait else None
            except EOFError:
                self._stop()  # It may not have finished dying, and must not pass for alive.
                return None

    def _stop(self) -> None:
        self._channel.shut_down()
        try:
            self._process.wait(0.2)  # It ends its workers first, unless it is still importing.
        except subprocess.TimeoutExpired:
            kill_group(self._process.pid)
            self._process.wait()
