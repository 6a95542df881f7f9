"""Serve one root over HTTP, read-only, to whoever sends `Authorization: Bearer TOKEN`.

GET, HEAD /v1/file/KEY    the file, with Range and If-Match
GET, HEAD /v1/hex/KEY     the same, for a key written in hexadecimal
GET /v1/list/KEY          the files under a folder: a JSON object a line
GET /v1/sent              how many bytes of files have been sent, as JSON
"""

import asyncio
import errno
import hmac
import json
import logging
import os
import socket
from contextlib import suppress
from urllib.parse import unquote

from aiohttp import web

from forebay._errors import SourceError
from forebay._machine import raise_descriptor_limit
from forebay.share.root import Root
from forebay.storage.files import decode, encode
from forebay.storage.local import is_same_version, local_version
from forebay.storage.shares import PROTOCOL, join_port

PIECE = 1 << 20  # A reply holds this much memory at a time.
BACKLOG = 4096  # Each node opens up to a thousand connections at once.
DESCRIPTORS = 65536
_NO_WAIT = getattr(os, "RWF_NOWAIT", None)
_ABSENT = (None, errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.ENAMETOOLONG, errno.ENXIO)


def listen(host: str, port: int) -> socket.socket:
    """A socket for `Server.run`. Requests wait in it until then."""
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, port), family=family, backlog=BACKLOG)
    except (OSError, OverflowError) as error:
        raise SourceError(
            f"cannot listen on {join_port(host, port)}: {str(error).partition(' (')[0]}. "
            "Choose another port, or an address that this machine has."
        ) from None


class Server:
    """Answers the requests for one shared root."""

    def __init__(self, root: Root, token: str) -> None:
        self._root = root
        self._expected = encode(f"Bearer {token}")
        self._sent = 0

    async def run(self, listener: socket.socket) -> None:
        with suppress(ValueError, OSError):
            raise_descriptor_limit(DESCRIPTORS)
        # aiohttp would log the text of a malformed request, token and all.
        silent = logging.Logger("forebay.server", logging.CRITICAL + 1)
        server = web.Server(self._answer, access_log=None, logger=silent)
        await asyncio.get_running_loop().create_server(server, sock=listener, backlog=BACKLOG)
        await asyncio.Event().wait()

    async def _answer(self, request: web.BaseRequest) -> web.StreamResponse:
        given = encode(request.headers.get("Authorization", ""))
        if not hmac.compare_digest(given, self._expected):
            return web.Response(status=401, headers={"WWW-Authenticate": "Bearer"})
        if request.method not in ("GET", "HEAD"):
            return web.Response(status=405, headers={"Allow": "GET, HEAD"})
        protocol, _, rest = request.rel_url.raw_path[1:].partition("/")
        route, _, key = rest.partition("/")
        key = unquote(key, errors="surrogateescape")
        if protocol == PROTOCOL:
            if route == "hex":
                with suppress(ValueError):
                    route = "file"
                    key = decode(bytes.fromhex(key))
            if route == "file":
                return await self._file(request, key)
            if route == "list" and request.method == "GET":
                return await self._list(request, key)
            if route == "sent":
                return web.json_response({"bytes": self._sent})
        return web.Response(status=404)

    async def _list(self, request: web.BaseRequest, key: str) -> web.StreamResponse:
        pages = self._root.pages(key)
        reply = web.StreamResponse()
        await reply.prepare(request)
        while page := await asyncio.to_thread(next, pages, None):
            await reply.write(json.dumps(page).encode() + b"\n")
        return reply

    async def _file(self, request: web.BaseRequest, key: str) -> web.StreamResponse:
        try:
            descriptor = self._root.open(key)
        except PermissionError:
            return web.Response(status=403)
        except OSError as error:
            return web.Response(status=404 if error.errno in _ABSENT else 503)
        try:
            return await self._send(request, descriptor)
        finally:
            os.close(descriptor)

    async def _send(self, request: web.BaseRequest, descriptor: int) -> web.StreamResponse:
        status = os.fstat(descriptor)
        size = status.st_size
        current = self._root.tag(local_version(status))
        tag = request.headers.get("If-Match", "*").strip('"')
        if tag == "*":
            tag = current
        elif not is_same_version(tag, current):
            return web.Response(status=412)
        headers = {"ETag": f'"{tag}"', "Accept-Ranges": "bytes"}
        start = 0
        stop = size
        if ranged := "Range" in request.headers:
            try:
                start, stop, _ = request.http_range.indices(size)
            except ValueError:
                start = stop
            if start >= stop:
                return web.Response(status=416, headers={"Content-Range": f"bytes */{size}"})
            headers["Content-Range"] = f"bytes {start}-{stop - 1}/{size}"
        headers["Content-Length"] = str(stop - start)
        code = 206 if ranged else 200
        edges = range(start, stop, PIECE)
        if request.method == "HEAD" or not edges:
            return web.Response(status=code, headers=headers)
        reply = web.StreamResponse(status=code, headers=headers)
        for at in edges:
            data = await _read(descriptor, at, min(PIECE, stop - at))
            now = os.fstat(descriptor)
            if (now.st_size, now.st_mtime_ns) != (size, status.st_mtime_ns):
                raise ConnectionAbortedError  # The client asks again, and hears of the change.
            self._sent += len(data)
            if len(edges) == 1:
                return web.Response(status=code, headers=headers, body=data)
            await reply.prepare(request)
            await reply.write(data)
        return reply


async def _read(descriptor: int, start: int, size: int) -> bytes | bytearray:
    """Read from the page cache at once, or else in a thread, so that a slow disk stops nobody."""
    if _NO_WAIT is not None:
        with suppress(OSError):
            if os.preadv(descriptor, [data := bytearray(size)], start, _NO_WAIT) == size:
                return data
    return await asyncio.to_thread(os.pread, descriptor, size, start)
