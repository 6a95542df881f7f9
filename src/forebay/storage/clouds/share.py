"""The client of `forebay serve` and `forebay.ray.share`."""

from __future__ import annotations

import asyncio
import json
from collections.abc import Mapping
from typing import Any
from urllib.parse import quote

from obstore.store import HTTPStore

from forebay.storage.clouds.common.base import Cloud, FileVersion, entry_of
from forebay.storage.clouds.common.logins import NO_RETRIES, Login
from forebay.storage.clouds.common.options import (
    CONNECT_SECONDS,
    checked_endpoint,
    normalize,
    take_client_options,
)
from forebay.storage.faults import Fault, FaultKind, from_connection, from_reply
from forebay.storage.files import encode
from forebay.storage.shares import LINK_VERSION, PROTOCOL, SCHEME, TOKEN

PAGE_SECONDS = 120  # For the server to find 5,000 files on a slow disk.


class ShareClient(Cloud):
    """One share's server, which is read over HTTP with the token in the share's URL."""

    how_to_sign_in = "Use the whole URL, token included, that the running server gave."
    how_to_connect = (
        "Check that `forebay serve`, or the job that called forebay.ray.share, is still running, "
        "and that no firewall closes its port."
    )

    def __init__(self, server: str, given: Mapping[str, Any]) -> None:
        options = normalize(given, ("token", "shared_from"), {})
        self.endpoint = checked_endpoint(server, "http")
        self._name = f"{SCHEME}://{server}"
        if not TOKEN.fullmatch(token := str(options.pop("token", ""))):
            raise Fault("the URL holds no valid token", self.how_to_sign_in, FaultKind.DENIED)
        host = server.rpartition(":")[0] or server
        # Each Ray job serves on a new port, and finds what the last one left in the nodes' caches.
        parent = options.pop("shared_from", None)
        self._identity = self._name if parent is None else f"{SCHEME}://{host}/{parent}"
        self._headers = {"Authorization": f"Bearer {token}"}
        client: Any = take_client_options(options) | {"default_headers": self._headers}
        # Naming a proxy that is never used is the one way to keep the token from HTTP_PROXY.
        client |= {"proxy_url": self.endpoint, "proxy_excludes": host.strip("[]")}
        store = HTTPStore(self.endpoint, client_options=client, retry_config=NO_RETRIES)
        self.logins = [Login("the share's token", store)]

    def identity(self, key: str) -> str:
        return f"{self._identity}/{key}"

    async def head(self, login: Login, key: str) -> FileVersion:
        return entry_of(await login.store.head_async(_path(key)))._replace(key=key)

    async def read(self, login: Login, entry: FileVersion, start: int, stop: int) -> memoryview:
        return await super().read(login, entry._replace(key=_path(entry.key)), start, stop)

    def can_block(self, entry: FileVersion) -> bool:
        return True

    def read_now(self, login: Login, entry: FileVersion, start: int, stop: int) -> memoryview:
        return super().read_now(login, entry._replace(key=_path(entry.key)), start, stop)

    async def find(self, prefix: str) -> list[FileVersion]:
        return await asyncio.to_thread(self._find, prefix)

    def _find(self, prefix: str) -> list[FileVersion]:
        import urllib3

        entries: list[FileVersion] = []
        timeout = urllib3.Timeout(CONNECT_SECONDS, PAGE_SECONDS)
        try:
            with urllib3.connection_from_url(self.endpoint, timeout=timeout, retries=False) as pool:
                path = f"/{PROTOCOL}/list/{quote(encode(prefix), safe='')}"
                reply = pool.request("GET", path, headers=self._headers, preload_content=False)
                if reply.status != 200:
                    raise from_reply(reply.status)
                for page in map(json.loads, reply):
                    if "error" in page:
                        kind = FaultKind.UNREADABLE if page.get("denied") else FaultKind.OTHER
                        raise Fault("its server failed", f"It {page['error']}", kind)
                    entries += map(FileVersion._make, page["files"])
                    entries += [FileVersion(link, 0, LINK_VERSION) for link in page["links"]]
                    for link in page.get("folder_links", ()):
                        cause = f"{link} is a link to a folder outside the share"
                        raise Fault(cause, "Share a folder that holds both.")
        except urllib3.exceptions.HTTPError as error:
            raise from_connection(repr(error)) from None
        return entries


def _path(key: str) -> str:
    """The path of a file's request. A name that obstore refuses is sent as hex."""
    plain = key.isprintable() and not {"", ".", ".."} & set(key.split("/"))
    return f"{PROTOCOL}/file/{key}" if plain else f"{PROTOCOL}/hex/{encode(key).hex()}"
