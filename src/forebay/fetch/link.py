"""Start the fetcher, send it requests, and replace it when it dies.

A connection is made by sending one end of a socket pair through a control socket. The training
process's control socket leads to the fetcher. A worker's leads to a relay in the training process,
so only that process ever starts a fetcher.
"""

import os
import socket
import subprocess
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from forebay._errors import SourceError
from forebay._process import Channel, receive_descriptor, send_descriptor, spawn
from forebay.storage.listing.sources import RESTARTS

KEEPS_DYING = (
    "the process that fetches files keeps dying. Look for its message above; if there is none, "
    "the machine may be out of memory, so lower FOREBAY_MEMORY_LIMIT."
)


class FetcherLink:
    """This process's connections to the fetcher."""

    def __init__(self) -> None:
        self.control_socket: socket.socket | None = None
        self._process: subprocess.Popen[bytes] | None = None
        self._lock = threading.Lock()
        self._idle: list[Channel] = []

    def connect(self) -> Channel:
        ours, theirs = socket.socketpair()
        with suppress(OSError):  # So that a block goes in one send. macOS may refuse.
            theirs.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 2 << 20)
        with theirs:
            self.admit(theirs.fileno())
        return Channel(ours)

    def admit(self, descriptor: int) -> None:
        """Give the fetcher its end of a new connection. Start one if none is running."""
        with self._lock:
            if self.control_socket is not None:
                with suppress(ConnectionError):
                    send_descriptor(self.control_socket, descriptor)
                    return
                self.control_socket.close()
            if self._process is not None:
                self._process.poll()
            self._process, self.control_socket = spawn("forebay.fetch.fetcher.server")
            send_descriptor(self.control_socket, descriptor)

    @contextmanager
    def borrow(self) -> Iterator[Channel]:
        """A connection for one exchange. An exception closes it: it may be in mid-message."""
        try:
            channel = self._idle.pop()
        except IndexError:
            channel = self.connect()
        try:
            yield channel
        except BaseException:
            channel.close()
            raise
        self._idle.append(channel)

    def call(self, *request: object) -> Any:
        for _ in range(RESTARTS + 1):
            try:
                with self.borrow() as channel:
                    channel.send(request)
                    reply = channel.receive()[0]
                    if request[0] == "read" and isinstance(reply, list):  # The bytes follow.
                        reply = [None if size is None else channel.read(size) for size in reply]
            except EOFError:
                self.forget_connections()
                continue
            if isinstance(reply, Exception):
                raise reply
            return reply
        raise SourceError(KEEPS_DYING)

    def forget_connections(self) -> None:
        idle = self._idle
        self._idle = []
        for channel in idle:
            channel.close()

    def after_fork(self) -> None:
        self._lock = threading.Lock()
        self._process = None
        self.forget_connections()


fetcher = FetcherLink()
os.register_at_fork(after_in_child=fetcher.after_fork)


class FetcherRelay:
    """A thread that passes workers' new connections on to this process's fetcher."""

    def __init__(self) -> None:
        ours, self.workers_end = socket.socketpair()
        ours.setblocking(True)  # Whatever socket.setdefaulttimeout says.
        threading.Thread(target=_relay, args=[ours], name="forebay-relay", daemon=True).start()

    def close(self) -> None:
        with self.workers_end, suppress(OSError):
            self.workers_end.shutdown(socket.SHUT_RDWR)  # A fork may hold a copy open.


def _relay(requests: socket.socket) -> None:
    with requests, suppress(EOFError):
        while True:
            descriptor = receive_descriptor(requests)
            with suppress(OSError):  # The worker finds its connection closed, and asks again.
                fetcher.admit(descriptor)
            os.close(descriptor)


def use_relay(descriptor: int) -> None:
    """In a worker: reach the fetcher through the `workers_end` of a relay."""
    fetcher.control_socket = socket.socket(fileno=descriptor)
    fetcher.control_socket.setblocking(True)
