"""Helper processes, and messages to and from them.

A helper is a fresh interpreter, never a fork: obstore, Ray and CUDA all hang in a forked child.
It runs none of the user's script, and ends when its parent does, however that ends. It outlives
the signals that ask a job to stop, so that a job which handles one can finish its work.
"""

import errno
import importlib
import os
import pickle
import signal
import socket
import stat
import struct
import subprocess
import sys
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

HEADER = struct.Struct("<QI")  # The message's length, and how many descriptors follow it.

IN_TRANSIT_S = 10.0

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

child_groups: set[int] = set()  # Process groups that this helper ends when it leaves.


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
                send_descriptor(self.socket, descriptor)
        except ConnectionError as error:
            raise EOFError from error

    def receive(self) -> tuple[Any, list[int]]:
        length, count = HEADER.unpack(self.read(HEADER.size))
        body = self.read(length)
        descriptors = [receive_descriptor(self.socket) for _ in range(count)]
        return pickle.loads(body), descriptors

    def shut_down(self) -> None:
        """Give EOFError to the threads and the process that read it, whichever forks hold it."""
        with suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)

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


def send_descriptor(connection: socket.socket, descriptor: int) -> None:
    """The caller may close it at once."""
    while True:
        try:
            socket.send_fds(connection, [b"d"], [descriptor])
            break
        except OSError as error:
            if error.errno != errno.EMSGSIZE:  # That is how macOS says that the buffer is full.
                raise
            time.sleep(0.001)
    if sys.platform == "darwin" and stat.S_ISSOCK(os.fstat(descriptor).st_mode):
        # macOS may collect a socket that only a message refers to, so keep it until it is taken.
        closing = threading.Timer(IN_TRANSIT_S, os.close, [os.dup(descriptor)])
        closing.daemon = True
        closing.start()


def receive_descriptor(connection: socket.socket) -> int:
    try:
        descriptors = socket.recv_fds(connection, 1, 1)[1]
    except ConnectionError as error:
        raise EOFError from error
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


def helper_environment() -> dict[str, str]:
    """This process's environment as it is now, with the changes that every helper needs."""
    one_thread = dict.fromkeys(_ONE_THREAD, "1")
    return _KEEP_HEAP | dict(os.environ) | one_thread | {_RAY_NODE: ray_node()}


def import_paths() -> list[str]:
    return [os.path.abspath(path) for path in sys.path]


def spawn(module: str, own_group: bool = False) -> tuple["subprocess.Popen[bytes]", socket.socket]:
    """Start `module.main(connection)` in a new interpreter, and return our end of the socket.

    With `own_group` the helper leads a process group, and all that it starts ends when it does.
    """
    ours, theirs = socket.socketpair()
    ours.setblocking(True)
    arguments = [module, str(theirs.fileno()), str(os.getpid()), *import_paths()]
    # The helper inherits this mask, and keeps it until it has set its handlers.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, _JOB_SIGNALS)
    try:
        with theirs:
            process = subprocess.Popen(
                [sys.executable, "-c", _BOOT, *arguments],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                env=helper_environment(),
                process_group=0 if own_group else None,
            )
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    return process, ours


def boot() -> None:
    """Set a new helper's signals, and run its module's `main`."""
    module = sys.argv[1]
    descriptor = int(sys.argv[2])
    parent = int(sys.argv[3])
    del sys.argv[1:]
    for number in _JOB_SIGNALS:
        # Not SIG_IGN: programs that the helper starts would inherit that, and be hard to stop.
        signal.signal(number, lambda *_: None)
        signal.siginterrupt(number, False)
    if os.getpgrp() == os.getpid():  # A terminal stops a background group that uses it.
        signal.signal(signal.SIGTTIN, signal.SIG_IGN)
        signal.signal(signal.SIGTTOU, signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, _JOB_SIGNALS)
    os.set_inheritable(descriptor, False)
    threading.Thread(target=follow, args=[parent], daemon=True).start()
    importlib.import_module(module).main(socket.socket(fileno=descriptor))
    leave()


def restore_signals() -> None:
    """Let the job's signals end this process. It is for forks that a user's function makes."""
    for number in _JOB_SIGNALS:
        signal.signal(number, signal.SIG_DFL)


def follow(parent: int) -> None:
    """End with the parent. A closed socket is not enough: a fork of the user's may hold it open."""
    while os.getppid() == parent:
        time.sleep(0.5)
    leave()


def kill_group(leader: int) -> None:
    """End the process group that this process leads, if there is one."""
    with suppress(ProcessLookupError, PermissionError):  # macOS refuses if only zombies are left.
        os.killpg(leader, signal.SIGKILL)


def leave() -> None:
    """End this helper, and the programs that it has started."""
    for leader in [*child_groups, os.getpid()]:
        kill_group(leader)
    os._exit(0)
