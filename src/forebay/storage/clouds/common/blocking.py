"""Stores whose libraries block, and so are called in threads."""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from forebay.storage.clouds.common.base import (
    Cloud,
    FileVersion,
    in_pool,
)
from forebay.storage.clouds.common.logins import Login, summary
from forebay.storage.faults import Fault, FaultKind, from_connection, from_reply

T = TypeVar("T")

# Network errors are known by name, since they belong to whichever HTTP library the store uses.
_NETWORK = {"ConnectionError", "TimeoutError", "EOFError", "gaierror", "Timeout", "TransportError"}
_NETWORK |= {"ClientConnectionError", "ClientPayloadError", "NoValidConnectionsError"}


class BlockingCloud(Cloud):
    """A subclass sets `_pool`, and writes `_head`, `_find` and `_read` as plain functions."""

    _pool: ThreadPoolExecutor

    async def head(self, login: Login, key: str) -> FileVersion:
        return await self._run(self._head, key)

    async def find(self, prefix: str) -> list[FileVersion]:
        return await self._run(self._find, prefix)

    async def read(self, login: Login, entry: FileVersion, start: int, stop: int) -> memoryview:
        return memoryview(await self._run(self._read, entry, start, stop))

    def _head(self, key: str) -> FileVersion:
        raise NotImplementedError

    def _find(self, prefix: str) -> list[FileVersion]:
        raise NotImplementedError

    def _read(self, entry: FileVersion, start: int, stop: int) -> bytes:
        raise NotImplementedError

    async def _run(self, function: Callable[..., T], *arguments: Any) -> T:
        def call() -> T:
            try:
                return function(*arguments)
            except Exception as error:
                raise self._diagnose(error) from None

        return await in_pool(self._pool, call)

    def _diagnose(self, error: Exception) -> Fault:
        """The fault behind a library's error. This runs in the thread that met the error."""
        if isinstance(error, Fault):
            return error
        if isinstance(error, FileNotFoundError | NotADirectoryError):
            return Fault("it was not found", "Check the URL.", FaultKind.MISSING)
        if isinstance(error, PermissionError):
            return Fault("access was denied", kind=FaultKind.DENIED)
        reply = getattr(error, "response", None)
        if isinstance(status := getattr(reply, "status_code", getattr(error, "status", None)), int):
            return from_reply(status)
        if _NETWORK & {kind.__name__ for kind in type(error).__mro__}:
            return from_connection(repr(error))
        return Fault(summary(error), "Check the URL and storage_options.")
