"""What every kind of store has in common: single requests, and credentials that renew."""

from __future__ import annotations

import asyncio
import math
import re
import time
import uuid
from collections.abc import Callable, Mapping
from datetime import UTC, datetime, timedelta
from typing import TYPE_CHECKING, Any, NamedTuple

import obstore

from forebay.storage.faults import Fault, FaultKind, changed
from forebay.storage.files import DETAIL, stated_version
from forebay.storage.redaction import redact_message

if TYPE_CHECKING:
    from obstore import GetOptions, ObjectMeta
    from obstore.store import RetryConfig

# `Remote` repeats requests itself, so that it can count them and tell a typo from an outage.
NO_RETRIES: RetryConfig = {"max_retries": 0}
SETTLED_SECONDS = 2  # FAT keeps times to two seconds, and most servers to one.


class FileVersion(NamedTuple):
    """One version of one file."""

    key: str
    size: int
    version: str


def version_of(etag: str | None, modified: datetime | None) -> str:
    """The ETag; failing that "@" and the time; failing that "?" and a value never used before."""
    if etag:
        return etag.strip('"')  # Azure quotes it in a reply's head, but not in a listing.
    seconds = int(modified.timestamp()) if modified else 0
    return timed_version(f"@{seconds}", seconds, time.time()) if seconds else unknown_version()


def unknown_version() -> str:
    return f"?{DETAIL}{uuid.uuid4().hex}"


def timed_version(stated: str, modified: float, now: float) -> str:
    """A version that rests on a time in whole seconds.

    A file may be written again within its second, so what is fetched that soon gets a name that
    no later dataset uses.
    """
    settled = now - modified >= SETTLED_SECONDS
    return f"{stated}{DETAIL}{'settled' if settled else uuid.uuid4().hex}"


def entry_of(meta: ObjectMeta) -> FileVersion:
    return FileVersion(meta["path"], meta["size"], version_of(meta["e_tag"], meta["last_modified"]))


def check_version(entry: FileVersion, size: int, version: str) -> None:
    """Raise unless a reply is of the listed version. Not every server honours If-Match."""
    if size != entry.size:
        raise changed()
    if stated_version(version) != stated_version(entry.version):
        marks = {version[:1], entry.version[:1]}
        if marks == {"@"} or not marks & {"@", "?"}:  # Two times, or two ETags.
            raise changed()


class RenewedCredentials:
    """An obstore credential provider around a blocking credential library.

    obstore cannot be told to forget credentials, so it borrows them for a moment at a time.
    `fetch(rejected)` returns them in obstore's form; `rejected` tells it not to trust its cache.
    """

    refresh_threshold = timedelta(0)  # obstore reads this.
    LOAN = timedelta(seconds=0.25)
    ASK_EVERY = 30.0  # The libraries renew minutes ahead of the expiry, but only when asked.
    ASK_AT_MOST_EVERY = 1.0  # All the requests in flight are rejected together.

    def __init__(self, fetch: Callable[[bool], dict[str, Any]]) -> None:
        self._fetch = fetch
        self._credentials: dict[str, Any] = {}
        self._failure = ""
        self._asked_at = -math.inf
        self._rejected = False

    def reject(self) -> None:
        self._rejected |= time.monotonic() - self._asked_at > self.ASK_AT_MOST_EVERY

    async def __call__(self) -> Any:
        if self._rejected or time.monotonic() - self._asked_at > self.ASK_EVERY:
            try:
                self._credentials = await asyncio.to_thread(self._fetch, self._rejected)
            except Exception as error:
                self._failure = summary(error)
                if self._rejected:  # Otherwise the old ones may well outlast the trouble.
                    self._credentials = {}
            self._asked_at = time.monotonic()
            self._rejected = False
        if not self._credentials:
            raise Fault(FaultKind.SIGN_IN, f"signing in failed ({self._failure})")
        return {**self._credentials, "expires_at": datetime.now(UTC) + self.LOAN}


def summary(error: Exception) -> str:
    """A library's message, cut to one line and rid of anything that could be a token."""
    line = redact_message(str(error).strip().partition("\n")[0])
    line = re.sub(r"\?\S+|[\w+=%-]{32,}|(?<![\w/.])[\w+][\w+/=]{39,}", "...", line)
    return line[:200].rstrip(". ") or type(error).__name__


class FixedCredentials:
    """A provider of plain keys. Given as settings, obstore would mix the environment's in."""

    def __init__(self, **credentials: str | None) -> None:
        self._credentials = {name: text and text.strip() for name, text in credentials.items()}

    def __call__(self) -> Any:
        return {**self._credentials, "expires_at": None}


class Login(NamedTuple):
    """One way to sign in. Errors say that they came "using `who`"."""

    who: str
    store: Any
    provider: object = None

    @classmethod
    def of(cls, who: str, store: Any, bucket: str, settings: Mapping[str, Any]) -> Login:
        return cls(who, store(bucket, **settings), settings.get("credential_provider"))


ANONYMOUS = "no credentials"
GIVEN = "the credentials in storage_options"


class Cloud:
    """A bucket. Constructors may block and read the environment; nothing else does either."""

    endpoint: str
    bucket: str
    logins: list[Login]  # Each is tried when the one before it is refused.
    how_to_sign_in: str
    seeks = True  # Whether a listing is sorted and can start after any key.
    hides = False  # Whether a stranger is told that a private bucket is not there.

    def identity(self, key: str) -> str:
        return f"{self.endpoint}/{self.bucket}/{key}"

    async def relocate(self) -> bool:
        """Point `logins` at the bucket's true region, and say whether that is a known move."""
        return False

    async def head(self, store: Any, key: str) -> FileVersion:
        return entry_of(await obstore.head_async(store, key))._replace(key=key)

    async def read(self, store: Any, entry: FileVersion, start: int, stop: int) -> memoryview:
        options: GetOptions = {}
        if not entry.version.startswith(("@", "?", "W/")):
            options["if_match"] = f'"{stated_version(entry.version)}"'
        if stop - start != entry.size:
            options["range"] = (start, stop)
        reply = await obstore.get_async(store, entry.key, options=options)
        meta = reply.meta
        check_version(entry, meta["size"], version_of(meta["e_tag"], meta["last_modified"]))
        data = memoryview(await reply.buffer_async())
        if len(data) != stop - start:
            raise Fault(FaultKind.NETWORK, "the reply was cut short")
        return data
