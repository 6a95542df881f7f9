"""What every kind of store has in common: versions of files, and single requests."""

from __future__ import annotations

import asyncio
import time
import uuid
from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from datetime import datetime
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import obstore

from forebay.storage.clouds.common.logins import Login
from forebay.storage.faults import Fault, FaultKind, changed
from forebay.storage.files import DETAIL, stated_version

if TYPE_CHECKING:
    from obstore import GetOptions, ObjectMeta

T = TypeVar("T")

SETTLED_SECONDS = 2  # FAT keeps times to two seconds, and most servers to one.


class FileVersion(NamedTuple):
    """One version of one file."""

    key: str
    size: int
    version: str


def version_of(etag: str | None, modified: datetime | None = None) -> str:
    """A file's version, from what its store says of it.

    It is the ETag, or else "@" and the time, or else "?" and a value that was never used before.
    """
    if etag:
        return etag.strip('"')  # Azure quotes it in a reply's head, but not in a listing.
    seconds = int(modified.timestamp()) if modified else 0
    return timed_version(f"@{seconds}", seconds, time.time()) if seconds else unknown_version()


def unknown_version() -> str:
    """A version that equals no other, so that no cache entry of the file is used again."""
    return f"?{DETAIL}{uuid.uuid4().hex}"


def timed_version(stated: str, modified: float, now: float) -> str:
    """A version that rests on a time in whole seconds.

    A file may be written again within its second, so what is fetched that soon gets a name that
    no later dataset uses.
    """
    settled = now - modified >= SETTLED_SECONDS
    return f"{stated}{DETAIL}{'settled' if settled else uuid.uuid4().hex}"


def entry_of(meta: ObjectMeta) -> FileVersion:
    """A file's version, from obstore's description of it."""
    return FileVersion(meta["path"], meta["size"], version_of(meta["e_tag"], meta["last_modified"]))


def check_version(listed: FileVersion, found: FileVersion) -> None:
    """Raise unless a reply is of the listed version. Not every server honours If-Match."""
    if found.size != listed.size:
        raise changed()
    if stated_version(found.version) != stated_version(listed.version):
        marks = {found.version[:1], listed.version[:1]}
        if marks == {"@"} or not marks & {"@", "?"}:  # Two times, or two ETags.
            raise changed()


class Cloud:
    """One bucket, host or file system. Each call makes one attempt, and `Remote` repeats it.

    A constructor may block and read the environment. Of the methods, only `read_now` blocks.
    Each request is given the login in use.
    """

    endpoint: str
    bucket: str
    logins: Sequence[Login] = (Login(""),)  # Each is tried when the one before it is refused.
    how_to_sign_in: str
    how_to_connect = ""  # The advice for a network fault, if that is not to check the endpoint.
    hides = False  # Whether a stranger is told that a private bucket is not there.

    def identity(self, key: str) -> str:
        """A name for the file that no other endpoint's file shares, and that holds no secret."""
        return f"{self.endpoint}/{self.bucket}/{key}"

    async def relocate(self) -> bool:
        """Point `logins` at the bucket's true region, and say whether the region has changed."""
        return False

    async def head(self, login: Login, key: str) -> FileVersion:
        """The file's current version."""
        raise NotImplementedError

    async def find(self, prefix: str) -> list[FileVersion]:
        """Every file under this folder. A `Bucket` is listed by `ParallelListing` instead."""
        raise NotImplementedError

    async def read(self, login: Login, entry: FileVersion, start: int, stop: int) -> memoryview:
        """Those bytes of that version. `read_all` checks that all of them came."""
        options = _options(entry, start, stop)
        reply = await obstore.get_async(login.reader or login.store, entry.key, options=options)
        check_version(entry, entry_of(reply.meta))
        return memoryview(await reply.buffer_async())

    def can_block(self, entry: FileVersion) -> bool:
        """Whether `read_now` can read this file."""
        return False

    def read_now(self, login: Login, entry: FileVersion, start: int, stop: int) -> memoryview:
        """As `read`, in any thread but the event loop's. obstore lets go of the GIL meanwhile."""
        options = _options(entry, start, stop)
        reply = obstore.get(login.reader or login.store, entry.key, options=options)
        check_version(entry, entry_of(reply.meta))
        return memoryview(reply.buffer())

    async def read_all(self, login: Login, entry: FileVersion, start: int, stop: int) -> memoryview:
        """As `read`, but a short reply is a fault, so that it is repeated."""
        data = await self.read(login, entry, start, stop)
        if len(data) != stop - start:
            raise Fault("the reply was cut short", kind=FaultKind.NETWORK)
        return data


def _options(entry: FileVersion, start: int, stop: int) -> GetOptions:
    options: GetOptions = {}
    if not entry.version.startswith(("@", "?", "W/")):
        options["if_match"] = f'"{stated_version(entry.version)}"'
    if stop - start != entry.size:
        options["range"] = (start, stop)
    return options


async def in_pool(pool: Executor, function: Callable[..., T], *arguments: Any) -> T:
    return await asyncio.get_running_loop().run_in_executor(pool, function, *arguments)
