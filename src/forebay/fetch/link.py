"""Start the fetcher, send it requests, and replace it when it dies."""

import os
import socket
import subprocess
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from forebay._errors import SourceError
from forebay._process import Channel, spawn
from forebay.storage.listing.sources import RESTARTS

KEEPS_DYING = (
    "the process that fetches files keeps dying. Look for its message above; if there is none, "
    "the machine may be out of memory, so lower FOREBAY_MEMORY_LIMIT."
)


class FetcherLink:
    """The way to the fetcher. A connection is made by sending it one end of a socket pair."""

    def __init__(self) -> None:
        self.door: socket.socket | None = None
        self._process: subprocess.Popen[bytes] | None = None
        self._lock = threading.Lock()
        self._idle: list[Channel] = []

    def connect(self) -> Channel:
        ours, theirs = socket.socketpair()
        with suppress(OSError):  # So that a block goes in one send. macOS may refuse.
            theirs.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 2 << 20)
        with self._lock, theirs:
            if self.door is not None:
                with suppress(ConnectionError):
                    socket.send_fds(self.door, [b"c"], [theirs.fileno()])
                    return Channel(ours)
                self.door.close()
            if self._process is not None:
                self._process.poll()
            self._process, self.door = spawn("forebay.fetch.fetcher.server")
            socket.send_fds(self.door, [b"c"], [theirs.fileno()])
        return Channel(ours)

    @contextmanager
    def borrow(self) -> Iterator[Channel]:
        """A connection for one exchange. After an exception it may be in mid-message: drop it."""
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
                    if request[0] == "read" and isinstance(reply, list):  # Sizes; the bytes follow.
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


def fetcher_door() -> list[int]:
    """The descriptor, if any, with which a worker can use this process's fetcher."""
    return [] if fetcher.door is None else [fetcher.door.fileno()]


def use_fetcher(door: int) -> None:
    fetcher.door = socket.socket(fileno=door)
    fetcher.door.setblocking(True)
