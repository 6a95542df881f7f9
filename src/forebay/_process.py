"""Helper processes, and messages to and from them.

A helper is a fresh interpreter, never a fork: obstore, Ray and CUDA all hang in a forked child.
It runs none of the user's script, and ends when its parent does, however that ends. It outlives
the signals that ask a job to stop, so that a job which handles one can finish its work.
"""

import importlib
import os
import pickle
import signal
import socket
import struct
import subprocess
import sys
import threading
import time
from collections.abc import Mapping, Sequence
from typing import Any

HEADER = struct.Struct("<QI")  # The message's length, and how many descriptors follow it.

_BOOT = "import sys; sys.path[:] = sys.argv[4:]; from forebay._process import boot; boot()"
_RAY_NODE = "_FOREBAY_RAY_NODE"
_ONE_THREAD = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")
# glibc otherwise returns each image-sized block to the kernel, and faults it in again next time.
_KEEP_HEAP = {"MALLOC_MMAP_THRESHOLD_": str(32 << 20), "MALLOC_TRIM_THRESHOLD_": str(256 << 20)}
# Terminals, Slurm, torchrun and Kubernetes send these to all of a job's processes at once.
_JOB_SIGNALS = (
    signal.SIGINT,
    signal.SIGTERM,
    signal.SIGHUP,
    signal.SIGQUIT,
    signal.SIGUSR1,
    signal.SIGUSR2,
    signal.SIGALRM,
    signal.SIGXCPU,
)


class Channel:
    """Pickled messages over a socket. Both directions raise EOFError once the other end is gone."""

    def __init__(self, connection: socket.socket) -> None:
        connection.setblocking(True)  # Whatever socket.setdefaulttimeout says.
        self.socket = connection

    def send(self, message: object, descriptors: Sequence[int] = ()) -> None:
        body = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
        try:
            header = HEADER.pack(len(body), len(descriptors))
            for part in [header + body] if len(body) < 1 << 16 else [header, body]:
                self.socket.sendall(part)
            for descriptor in descriptors:
                socket.send_fds(self.socket, [b"d"], [descriptor])
        except ConnectionError as error:
            raise EOFError from error

    def receive(self) -> tuple[Any, list[int]]:
        try:
            length, count = HEADER.unpack(self.read(HEADER.size))
            body = self.read(length)
            descriptors = [receive_descriptor(self.socket) for _ in range(count)]
        except ConnectionError as error:
            raise EOFError from error
        return pickle.loads(body), descriptors

    def close(self) -> None:
        self.socket.close()

    def read(self, size: int) -> bytes:
        parts = []
        while size:
            try:
                parts.append(self.socket.recv(size, socket.MSG_WAITALL))
            except ConnectionError as error:
                raise EOFError from error
            if not parts[-1]:
                raise EOFError
            size -= len(parts[-1])
        return b"".join(parts)


def receive_descriptor(connection: socket.socket) -> int:
    _, descriptors, _, _ = socket.recv_fds(connection, 1, 1)
    if not descriptors:
        raise EOFError
    os.set_inheritable(descriptors[0], False)
    return descriptors[0]


def ray_node() -> str:
    """The id of the Ray node that this process belongs to, or "". A helper's is its parent's."""
    ray = sys.modules.get("ray")
    if ray is None or not ray.is_initialized() or ray.util.client.ray.is_connected():
        return os.environ.get(_RAY_NODE, "")
    return str(ray.get_runtime_context().get_node_id())


def spawn(
    module: str, variables: Mapping[str, str] | None = None, own_group: bool = False
) -> tuple["subprocess.Popen[bytes]", socket.socket]:
    """Start `module.main(connection)` in a new interpreter, and return our end of the socket.

    With `own_group` the helper leads a process group, and all that it starts ends when it does.
    """
    ours, theirs = socket.socketpair()
    ours.setblocking(True)
    paths = [os.path.abspath(path) for path in sys.path]
    command = [sys.executable, "-c", _BOOT, module, str(theirs.fileno()), str(os.getpid()), *paths]
    environment = _KEEP_HEAP | dict(os.environ) | dict.fromkeys(_ONE_THREAD, "1")
    environment.update(variables or {})
    environment[_RAY_NODE] = ray_node()
    # The helper inherits this mask, and keeps it until it has set its handlers.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, _JOB_SIGNALS)
    try:
        with theirs:
            process = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                env=environment,
                process_group=0 if own_group else None,
            )
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    return process, ours


def boot() -> None:
    """What a helper runs first."""
    module = sys.argv[1]
    descriptor = int(sys.argv[2])
    parent = int(sys.argv[3])
    del sys.argv[1:]
    for number in _JOB_SIGNALS:
        # Not SIG_IGN: programs that the helper starts would inherit that, and be hard to stop.
        signal.signal(number, lambda *_: None)
        signal.siginterrupt(number, False)
    if _leads_group():  # A terminal would stop the whole group when one of them used it.
        signal.signal(signal.SIGTTIN, signal.SIG_IGN)
        signal.signal(signal.SIGTTOU, signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, _JOB_SIGNALS)
    os.set_inheritable(descriptor, False)
    threading.Thread(target=follow, args=[parent], daemon=True).start()
    importlib.import_module(module).main(socket.socket(fileno=descriptor))
    _leave()


def restore_signals() -> None:
    """Let the job's signals end this process. It is for forks that a user's function makes."""
    for number in _JOB_SIGNALS:
        signal.signal(number, signal.SIG_DFL)


def follow(parent: int) -> None:
    """End with the parent. A closed socket is not enough: a fork of the user's may hold it open."""
    while os.getppid() == parent:
        time.sleep(0.5)
    _leave()


def _leads_group() -> bool:
    return os.getpgrp() == os.getpid()


def _leave() -> None:
    if _leads_group():
        os.killpg(os.getpid(), signal.SIGKILL)
    os._exit(0)
