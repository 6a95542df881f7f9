"""List and read a bucket, a web server or another file system, repeating requests that fail."""

from __future__ import annotations

import asyncio
import random
import re
import time
from array import array
from collections.abc import Awaitable, Callable, Collection, Mapping
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

import obstore

from forebay._errors import ForebayError, SourceError
from forebay.storage.clouds.buckets.azure import Azure
from forebay.storage.clouds.buckets.bucket import Bucket, is_odd
from forebay.storage.clouds.buckets.gcs import GCS
from forebay.storage.clouds.buckets.s3 import S3
from forebay.storage.clouds.buckets.walk import CannotSeek, OnPage, ParallelListing, walk_directly
from forebay.storage.clouds.common.base import Cloud, FileVersion
from forebay.storage.clouds.common.logins import (
    ANONYMOUS,
    FixedCredentials,
    Login,
    RenewedCredentials,
    summary,
)
from forebay.storage.clouds.filesystems import FileSystem
from forebay.storage.clouds.hub.hub import Hub
from forebay.storage.clouds.share import ShareClient
from forebay.storage.clouds.web import WebServer
from forebay.storage.compression import Codec
from forebay.storage.faults import (
    OUT_OF_REACH,
    PASSING,
    PATIENCE,
    REFUSALS,
    Fault,
    FaultKind,
    diagnose,
)
from forebay.storage.files import Place
from forebay.storage.redaction import redact, redact_message, secrets_in

__all__ = ["FileVersion", "Remote"]

T = TypeVar("T")

CLOUDS: dict[str, Callable[[str, Mapping[str, Any]], Cloud]] = {
    **dict.fromkeys(("s3", "s3a"), S3),
    **dict.fromkeys(("gs", "gcs"), GCS),
    **dict.fromkeys(("az", "abfs", "abfss"), Azure),
    "http": partial(WebServer, "http"),
    "https": partial(WebServer, "https"),
    "hf": Hub,
    "forebay": ShareClient,
}
FIRST_PAUSE = 0.05  # Seconds between tries.
LONGEST_PAUSE = 3.0
# A denial is repeated only this long until some read has worked: a user may have the right to list
# but not to read.
UNPROVEN_SECONDS = 3.0


class Remote:
    """One bucket or host. Every failure is a `SourceError` that names the URL and no secret.

    obstore does not survive a fork, so use it from one process, on one event loop. Only
    `can_block` and `get_now` are for other threads.
    """

    def __init__(self, place: Place, cloud: Cloud, secrets: Collection[str]) -> None:
        self._place = place
        self._cloud = cloud
        self.identity = cloud.identity
        self._secrets = secrets
        self._login = 0  # Which of `cloud.logins` is in use.
        self._has_answered = False
        self._has_read = False
        self._requests = 0  # How many are under way.
        self.connections = 0  # The most requests at once so far: each may have left one open.

    @classmethod
    async def open(cls, scheme: str, bucket: str, options: Mapping[str, Any]) -> Remote:
        """Find the endpoint and the credentials, from `options` and the environment as it is."""
        root = redact(f"{scheme}://{bucket}")
        secrets = secrets_in(bucket, options)
        # For these schemes `bucket` is a host, which may have a login before it.
        host = scheme.startswith(("http", "forebay")) or scheme not in CLOUDS
        if not host and not re.fullmatch(r"[\w$][\w.@:-]*", bucket, re.ASCII):
            raise SourceError(f"cannot open {root}: that is no bucket's name. Check the URL.")
        try:
            cloud = CLOUDS.get(scheme, partial(FileSystem, scheme))
            return cls(
                Place(scheme, bucket), await asyncio.to_thread(cloud, bucket, options), secrets
            )
        except Fault as fault:
            problem = f"{redact_message(fault.cause, secrets)}. {fault.fix}"
        except ForebayError as error:
            problem = str(error)
        except Exception as error:
            cause = redact_message(summary(error), secrets)
            problem = f"{cause}. Check storage_options and the cloud's own settings."
        raise SourceError(f"cannot open {root}: {problem}")

    async def stat(self, key: str) -> FileVersion | None:
        """The file at `key`, or None if there is none, as when `key` is a folder."""
        if not isinstance(self._cloud, Bucket):
            return await self._head(key)
        if not key or key.endswith("/"):
            return None
        login = self._login
        try:
            entry = await self._head(key)
        except SourceError as error:
            # A user who may only list a folder is denied a HEAD of the folder's own name.
            if _kind(error) is FaultKind.DENIED and await self._is_folder(key):
                return None
            raise
        if entry is None and self._may_be_hidden():
            with suppress(SourceError):
                await self._is_folder(key)  # A listing tells whether we have to sign in.
        if entry is None and self._login != login:
            entry = await self._head(key)
        if entry and not entry.size:  # Azure shows a folder as an empty file.
            with suppress(SourceError):
                return None if await self._is_folder(key) else entry
        return entry

    async def list(self, prefix: str, on_page: OnPage) -> None:
        """Pass every file under the folder `prefix` to `on_page`, once each, in any order.

        A page may be empty.
        """
        cloud = self._cloud
        if not isinstance(cloud, Bucket):
            return on_page(await self._call("list", prefix, lambda _: cloud.find(prefix)))

        passed = array("q")  # The keys' hashes, which take less room.

        def pass_on(entries: list[FileVersion]) -> None:
            passed.extend(hash(entry.key) for entry in entries)
            on_page(entries)

        call = partial(self._call, "list", prefix)
        try:
            if not is_odd(prefix):
                with suppress(CannotSeek):
                    return await ParallelListing(call, self._head, pass_on, cloud.seeks, set()).run(
                        prefix
                    )
                return await ParallelListing(call, self._head, pass_on, False, set(passed)).run(
                    prefix
                )
        except SourceError as error:
            if _kind(error) is not FaultKind.ODD_KEY:
                raise
        await walk_directly(call, cloud, prefix, set(passed), on_page)

    async def get(
        self, entry: FileVersion, start: int, stop: int, on_retry: Callable[[], None]
    ) -> memoryview:
        """Exactly those bytes of exactly that version."""
        if start >= stop:
            return memoryview(b"")
        read = self._cloud.read_all
        data = await self._call(
            "read", entry.key, lambda login: read(login, entry, start, stop), on_retry
        )
        self._has_read = True
        return data

    def can_block(self, entry: FileVersion) -> bool:
        """Whether `get_now` is likely to work. `get` first has to find the login and the region."""
        cloud = self._cloud
        return self._has_read and cloud.can_block(entry) and cloud.logins[self._login].is_ready

    def get_now(
        self, entry: FileVersion, start: int, stop: int, on_retry: Callable[[], None]
    ) -> memoryview | None:
        """One blocking try at `get`. None means that it has failed, and `get` is to go on."""
        cloud = self._cloud
        self._requests += 1
        self.connections = max(self.connections, self._requests)
        try:
            data = cloud.read_now(cloud.logins[self._login], entry, start, stop)
        except Exception as error:
            if diagnose(error).kind in PASSING:
                on_retry()
            return None
        finally:
            self._requests -= 1
        return data if len(data) == stop - start else None

    async def encoding(self, entry: FileVersion) -> Codec | None:
        """The Content-Encoding that `get` leaves in this file's bytes, if any."""
        if not isinstance(cloud := self._cloud, Bucket):
            return None
        return await self._call("read", entry.key, lambda login: cloud.encoding(login, entry))

    async def _head(self, key: str) -> FileVersion | None:
        try:
            return await self._call("open", key, lambda login: self._cloud.head(login, key))
        except SourceError as error:
            if _kind(error) is FaultKind.MISSING:
                return None
            raise

    async def _is_folder(self, key: str) -> bool:
        async def peek(login: Login) -> bool:
            try:
                if not is_odd(key):
                    return bool(await anext(obstore.list(login.store, key, chunk_size=1), None))
            except Exception as error:
                if diagnose(error).kind is not FaultKind.ODD_KEY:
                    raise
            assert isinstance(self._cloud, Bucket)
            return bool((await self._cloud.list_directly(login, f"{key}/", ""))[0])

        return await self._call("list", key, peek)

    def _may_be_hidden(self) -> bool:
        """Whether "not found" may only mean that we have to sign in."""
        stranger = self._cloud.logins[self._login].who == ANONYMOUS
        return self._cloud.hides and stranger and not self._has_answered

    async def _call(
        self,
        verb: str,
        key: str,
        request: Callable[[Login], Awaitable[T]],
        on_retry: Callable[[], None] | None = None,
    ) -> T:
        """Run `request(login)` until it works, or has failed for as long as `PATIENCE` allows."""
        cloud = self._cloud
        pause = FIRST_PAUSE
        since: dict[FaultKind, float] = {}
        while True:
            logins = cloud.logins
            tried = self._login
            self._requests += 1
            self.connections = max(self.connections, self._requests)
            try:
                result = await request(logins[tried])
                self._has_answered = True
                return result
            except Exception as error:
                fault = diagnose(error)
            finally:
                self._requests -= 1
            if fault.kind is FaultKind.MISSING and verb != "open" and self._may_be_hidden():
                fault = Fault("it is private or does not exist", kind=FaultKind.DENIED)
            # A HEAD in the wrong region gets a bare 400.
            if fault.kind is FaultKind.REGION or (
                fault.kind is FaultKind.DENIED and not self._has_answered
            ):
                with suppress(Fault):
                    if await cloud.relocate() and cloud.logins is not logins:
                        continue
            if fault.kind in REFUSALS and logins[tried].who == ANONYMOUS:
                for index in range(tried + 1, len(logins)):
                    try:
                        result = await request(logins[index])
                    except Exception as error:
                        if diagnose(error).kind is not FaultKind.SIGN_IN:  # It did reach the store.
                            self._login = index
                            break
                    else:
                        self._login = index
                        self._has_answered = True
                        return result
            if self._login != tried:
                continue
            if fault.kind in REFUSALS and isinstance(
                provider := logins[tried].provider, RenewedCredentials
            ):
                provider.reject()
            now = time.monotonic()
            waited = now - since.setdefault(fault.kind, now)
            if waited >= self._patience(fault.kind, verb):
                fault = Fault(redact_message(fault.cause, self._secrets), fault.fix, fault.kind)
                raise self._explain(verb, key, fault, waited) from fault
            if on_retry:
                on_retry()
            await asyncio.sleep(pause * random.uniform(0.5, 1.0))
            pause = min(1.5 * pause, LONGEST_PAUSE)

    def _patience(self, kind: FaultKind, verb: str) -> float:
        """For how many seconds to repeat a request that fails in this way."""
        if kind is FaultKind.EXPIRED and isinstance(
            self._cloud.logins[self._login].provider, FixedCredentials
        ):
            kind = FaultKind.DENIED  # Nothing will renew fixed credentials.
        # A file that is read has been listed, so the store has answered, maybe to another process.
        seconds = PATIENCE.get(kind, (0.0, 0.0))[self._has_answered or verb == "read"]
        if kind is FaultKind.DENIED and not self._has_read:
            return min(seconds, UNPROVEN_SECONDS)
        return seconds

    def _explain(self, verb: str, key: str, fault: Fault, waited: float) -> SourceError:
        cloud = self._cloud
        cause = fault.cause
        fix = fault.fix
        if fault.kind is FaultKind.MISSING and verb == "read":
            cause = "the file has been deleted since it was listed"
            fix = "Restore it, or make the dataset again."
        elif fault.kind in REFUSALS:
            who = cloud.logins[self._login].who
            cause = f"{cause}, using {who}" if who else cause
            fix = cloud.how_to_sign_in
        elif fault.kind is FaultKind.NETWORK:
            usual = f"Check the network, and that {cloud.endpoint} is the right endpoint."
            fix = cloud.how_to_connect or usual
        if waited > 5:
            cause += f", and retrying for {waited:.0f} s did not help"
        message = f"cannot {verb} {self._place.url(key)}: {cause}. {fix}"
        return SourceError(message, out_of_reach=fault.kind in OUT_OF_REACH)


def _kind(error: SourceError) -> FaultKind | None:
    return error.__cause__.kind if isinstance(error.__cause__, Fault) else None
