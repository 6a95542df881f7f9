"""The fetcher process: one event loop that answers the messages of `client`."""

import asyncio
import gc
import os
import pickle
import socket
from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from forebay._errors import ForebayError, SourceError
from forebay._machine import raise_descriptor_limit, usable_cpus
from forebay._process import HEADER, receive_descriptor
from forebay._settings import Settings
from forebay.cache.cache import open_cache
from forebay.fetch.fetcher.downloads import Downloads
from forebay.fetch.fetcher.finding import find
from forebay.fetch.fetcher.remotes import Remotes
from forebay.fetch.fetcher.transfer import Download
from forebay.storage.clouds.remote import FileVersion
from forebay.storage.files import File, Place, Span
from forebay.storage.redaction import redact_message


class ClientConnection:
    """One connection to the fetcher. Each public method handles the message of its name."""

    def __init__(
        self,
        remotes: Remotes,
        downloads: Downloads,
        counters: defaultdict[bytes, Counter[str]],
        writer: asyncio.StreamWriter,
    ) -> None:
        self._remotes = remotes
        self._downloads = downloads
        self._counters = counters  # By session.
        self._writer = writer
        self._tickets: dict[int, list[Download]] = {}
        self._session: bytes | None = None

    async def ping(self) -> None:
        self._send(None)

    async def silence(self, settings: Settings) -> None:
        open_cache(settings).silence()
        self._send(None)

    async def find(self, settings: Settings, place: Place, keys: list[str], asked: float) -> None:
        remote = await self._remotes.get(place)
        await find(remote, place, keys, asked, open_cache(settings), self._send)
        self._send(None)

    async def want(self, settings: Settings, name: bytes, ticket: int, spans: list[Span]) -> None:
        cache = open_cache(settings)
        counters = self._counters[name]
        if self._session is None:
            self._session = name
            cache.space.look_again()
        self._remotes.use(name, spans)
        self._tickets[ticket] = self._downloads.want(spans, cache, counters)

    async def release(self, tickets: Sequence[int]) -> None:
        for ticket in tickets:
            self._downloads.release(self._tickets.pop(ticket, []))

    async def read(self, settings: Settings, name: bytes, spans: list[Span], delivery: str) -> None:
        self._remotes.use(name, spans)
        found = await self._downloads.read(
            spans, open_cache(settings), self._counters[name], delivery
        )
        self._send([None if parts is None else sum(map(len, parts)) for parts in found])
        for parts in found:
            for part in parts or ():
                self._writer.write(part)
                await self._writer.drain()

    async def encoding(self, file: File) -> None:
        remote = await self._remotes.get(file.place)
        self._send(await remote.encoding(FileVersion(file.key, file.size, file.version)))

    async def counters(self, name: bytes) -> None:
        self._send(dict(self._counters.get(name, {})))

    async def _serve(self, reader: asyncio.StreamReader) -> None:
        try:
            while True:
                length, _ = HEADER.unpack(await reader.readexactly(HEADER.size))
                kind, *arguments = pickle.loads(await reader.readexactly(length))
                try:
                    await getattr(self, kind)(*arguments)
                except ConnectionError:
                    raise
                except ForebayError as error:
                    self._send(error)
                except Exception as error:
                    self._send(SourceError(f"cannot {kind} files: {redact_message(repr(error))}"))
        except (asyncio.IncompleteReadError, ConnectionError):
            await self.release(list(self._tickets))
            self._counters.pop(self._session or b"", None)
            self._remotes.leave(self._session or b"")
            self._writer.close()

    def _send(self, message: Any) -> None:
        if not self._writer.is_closing():
            body = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
            self._writer.write(HEADER.pack(len(body), 0) + body)


async def _accept(door: socket.socket, descriptors: int) -> None:
    """Serve each connection that is sent over `door`, until all its senders have closed it."""
    remotes = Remotes()
    downloads = Downloads(remotes, descriptors)
    counters = defaultdict[bytes, Counter[str]](Counter)
    tasks = set()  # The event loop keeps only weak references to them.
    with suppress(EOFError, ConnectionError):
        while True:
            descriptor = await asyncio.to_thread(receive_descriptor, door)
            reader, writer = await asyncio.open_unix_connection(
                sock=socket.socket(fileno=descriptor), limit=1 << 22
            )
            connection = ClientConnection(remotes, downloads, counters, writer)
            task = asyncio.create_task(connection._serve(reader))
            tasks.add(task)
            task.add_done_callback(tasks.discard)


def main(door: socket.socket) -> None:
    descriptors = raise_descriptor_limit()
    # obstore would start a thread for each CPU, which spend much of their time waking each other.
    os.environ.setdefault("TOKIO_WORKER_THREADS", str(max(1, usable_cpus() // 2)))
    gc.freeze()  # Each full collection would walk all that was imported.
    asyncio.new_event_loop().run_until_complete(_accept(door, descriptors))
