"""What S3, Google Cloud Storage and Azure share: any key can be listed and read.

obstore makes nearly every request. It refuses a key with an empty part, a `.` or `..` part or a
control character, and any listing that holds one. It also refuses a reply with no length, which is
how some stores send an encoded object. Those requests are made directly, with urllib3.
"""

from __future__ import annotations

import asyncio
import inspect
import re
from collections.abc import Awaitable, Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cached_property, partial
from typing import Any, TypeVar
from urllib.parse import unquote_plus
from xml.etree import ElementTree

import obstore

from forebay._errors import ForebayError
from forebay.storage.clouds.buckets.signing import BucketRequest
from forebay.storage.clouds.common.base import (
    Cloud,
    FileVersion,
    check_version,
    entry_of,
    in_pool,
    version_of,
)
from forebay.storage.clouds.common.copies import WholeCopies, WholeCopy, unpacked
from forebay.storage.clouds.common.http import THREADS, HttpClient
from forebay.storage.clouds.common.logins import ANONYMOUS, Login
from forebay.storage.compression import Codec, codec_of_encoding
from forebay.storage.faults import PASSING, Fault, FaultKind, changed, diagnose, from_reply
from forebay.storage.files import DETAIL

T = TypeVar("T")

UNPACKED = f"{DETAIL}unpacked"  # Ends the version of a file that is read without its encoding.
PACKED_PIECE = 8 << 20
_ODD = re.compile(r"[\x00-\x1f\x7f]|(?:^|/)\.{0,2}(?:/|\Z)")
_CACHED = re.compile(r"(?!.*(private|no-cache|no-store)).*(public|max-?age=[1-9])", re.IGNORECASE)


def is_odd(key: str) -> bool:
    """Whether obstore refuses this key, or would read another in its place."""
    return bool(key and _ODD.search(key))


class Bucket(Cloud):
    """A bucket of S3, Google Cloud Storage or Azure.

    A file that is looked up by name and has a Content-Encoding is unpacked into a temporary copy,
    and read from there.
    """

    caches = False  # Whether a public file may come from a cache for as long as its max-age.
    seeks = True  # Whether a listing is sorted and can start after any key.

    def __init__(self, bucket: str, endpoint: str, client_options: Mapping[str, Any]) -> None:
        self.bucket = bucket
        self.endpoint = endpoint
        self._address = f"{endpoint}/{bucket}"  # The bucket's URL, for direct requests.
        self._client_options = client_options
        self._copies = WholeCopies()
        # Two pools, since a thread that unpacks waits for requests that may need a thread.
        self._senders = ThreadPoolExecutor(THREADS, "forebay-request")
        self._unpackers = ThreadPoolExecutor(THREADS, "forebay-unpack")

    def sign(self, request: BucketRequest, credentials: Mapping[str, Any]) -> BucketRequest:
        """Sign a direct request. `credentials` are in obstore's form, and empty for a stranger."""
        raise NotImplementedError

    def machine_provider(self) -> Any:
        """A provider of the credentials that obstore finds by itself, and does not hand out."""
        raise NotImplementedError

    async def past_caches(self, login: Login, key: str) -> dict[str, str]:
        """A query that gets the current version from a store that may answer from a cache."""
        return {}

    async def head(self, login: Login, key: str) -> FileVersion:
        stored, codec = await self._stat(login, key)
        if codec is None or not stored.size:
            return stored
        return await self._unpack(login, stored, codec, self._copies.of(key))

    async def read(self, login: Login, entry: FileVersion, start: int, stop: int) -> memoryview:
        if not entry.version.endswith(UNPACKED):
            return await self._read_stored(login, entry, start, stop)
        copy = self._copies.of(entry.key)

        def from_copy() -> bytes | None:
            with copy.lock:
                return copy.read(start, stop) if copy.held == entry else None

        if (data := await in_pool(self._unpackers, from_copy)) is None:
            stored, codec = await self._stat(login, entry.key)
            if codec is not None:
                await self._unpack(login, stored, codec, copy)
            data = await in_pool(self._unpackers, from_copy)
        if data is None:
            raise changed()
        return memoryview(data)

    def can_block(self, entry: FileVersion) -> bool:
        return not entry.version.endswith(UNPACKED) and not is_odd(entry.key)

    async def encoding(self, login: Login, entry: FileVersion) -> Codec | None:
        """The Content-Encoding that `read` leaves in this file's bytes, if any."""
        if entry.version.endswith(UNPACKED):
            return None
        stored, codec = await self._stat(login, entry.key)
        check_version(entry, stored)
        return codec

    async def list_directly(
        self, login: Login, prefix: str, marker: str
    ) -> tuple[list[FileVersion], str]:
        """One page of the keys that begin with `prefix`, and the marker of the next, if any."""
        query = {"list-type": "2", "encoding-type": "url", "prefix": prefix}
        query |= {"continuation-token": marker} if marker else {}
        page = await self._list_page(login, query)
        spell = unquote_plus if page.findtext("{*}EncodingType") == "url" else str
        entries = [
            FileVersion(
                spell(each.findtext("{*}Key", "")),
                int(each.findtext("{*}Size", "0")),
                version_of(each.findtext("{*}ETag")),
            )
            for each in page.iterfind("{*}Contents")
        ]
        return entries, page.findtext("{*}NextContinuationToken", "")

    async def request(
        self,
        login: Login,
        method: str,
        key: str,
        query: Mapping[str, str],
        headers: dict[str, str] | None = None,
    ) -> tuple[Mapping[str, str], bytes]:
        """A direct request as `login`: the reply's headers and its body."""
        plain = BucketRequest(method, self._address, key, query, headers or {})
        signed = self.sign(plain, await self._credentials(login))
        # Some stores unpack an encoded object unless gzip is accepted. Google rewrites this header
        # before it checks a signature, so it is not signed.
        sent = {**signed.headers, "Accept-Encoding": "gzip" if key else "identity"}

        def send() -> tuple[Mapping[str, str], bytes]:
            with self._http.open(method, signed.url, sent, redirect=False) as reply:
                body = reply.read(decode_content=False)
                if reply.status not in (200, 206):
                    raise from_reply(reply.status, body.decode(errors="replace"))
                return reply.headers, body

        return await in_pool(self._senders, send)

    async def _list_page(self, login: Login, query: Mapping[str, str]) -> ElementTree.Element:
        _, body = await self.request(login, "GET", "", query)
        # XML parsers turn a bare carriage return into a line feed.
        body = re.sub(rb"<(Key|Name)>[^<]*", lambda name: name[0].replace(b"\r", b"&#13;"), body)
        try:
            return ElementTree.fromstring(body)
        except ElementTree.ParseError:
            cause = "the reply was not a listing"
            raise Fault(cause, "Check the endpoint and storage_options.") from None

    @cached_property
    def _http(self) -> HttpClient:
        return HttpClient(self.endpoint, self._client_options)

    @cached_property
    def _machine(self) -> Any:
        try:
            return self.machine_provider()
        except ForebayError as error:
            cause = (
                "the store encodes it, or its name has an empty part, a . or .. part, "
                "or a control character"
            )
            raise Fault(cause, str(error)) from None

    async def _credentials(self, login: Login) -> Mapping[str, Any]:
        if login.who == ANONYMOUS:
            return {}
        found = (login.provider or self._machine)()
        return dict(await found if inspect.isawaitable(found) else found)

    async def _stat(self, login: Login, key: str) -> tuple[FileVersion, Codec | None]:
        """The file as it is stored, and its Content-Encoding."""
        directly = partial(self._stat_directly, login, key)
        if not is_odd(key):
            return await _or_directly(self._stat_with_obstore(login, key), directly)
        try:
            return await directly()
        except Fault:
            if key.startswith("/") and key[1:]:  # The URL may only have a slash too many.
                stored, codec = await self._stat(login, key[1:])
                return stored._replace(key=key), codec
            raise

    async def _stat_with_obstore(self, login: Login, key: str) -> tuple[FileVersion, Codec | None]:
        reply = await obstore.get_async(login.reader or login.store, key, options={"head": True})
        entry = entry_of(reply.meta)._replace(key=key)
        unpacked_by_store = entry.version.startswith("W/")
        cached = self.caches and _CACHED.match(reply.attributes.get("Cache-Control", ""))
        if unpacked_by_store or cached:
            try:
                return await self._stat_directly(login, key)
            except Fault as fault:
                if fault.kind is not FaultKind.OTHER:  # Such as a login that only obstore can use.
                    raise
        return entry, codec_of_encoding(key, reply.attributes.get("Content-Encoding"))

    async def _stat_directly(self, login: Login, key: str) -> tuple[FileVersion, Codec | None]:
        query = await self.past_caches(login, key)
        headers, body = await self.request(login, "HEAD", key, query)
        if "Content-Length" not in headers:
            headers, body = await self.request(login, "GET", key, query, {"Range": "bytes=0-0"})
        return _described(key, headers, body), codec_of_encoding(
            key, headers.get("Content-Encoding")
        )

    async def _read_stored(
        self, login: Login, entry: FileVersion, start: int, stop: int
    ) -> memoryview:
        """Read the bytes as they are stored.

        obstore lists `/a` as `a`, and a URL may spell `a` as `/a`, so both keys are tried.
        """
        try:
            return await self._read_key(login, entry, start, stop)
        except Exception as error:
            if diagnose(error).kind is FaultKind.MISSING or entry.key.startswith("/"):
                other = entry.key[1:] if entry.key.startswith("/") else f"/{entry.key}"
                with suppress(Exception):
                    return await self._read_key(login, entry._replace(key=other), start, stop)
            raise

    async def _read_key(
        self, login: Login, entry: FileVersion, start: int, stop: int
    ) -> memoryview:
        async def get(query: Mapping[str, str]) -> memoryview:
            wanted = {"Range": f"bytes={start}-{stop - 1}"}
            headers, body = await self.request(login, "GET", entry.key, query, wanted)
            check_version(entry, _described(entry.key, headers, body))
            return memoryview(body) if "Content-Range" in headers else memoryview(body)[start:stop]

        async def directly() -> memoryview:
            try:
                return await get({})
            except Fault as fault:
                if fault.kind is not FaultKind.CHANGED or not self.caches:
                    raise
            return await get(await self.past_caches(login, entry.key))

        if is_odd(entry.key):
            return await directly()
        return await _or_directly(super().read(login, entry, start, stop), directly)

    async def _unpack(
        self, login: Login, stored: FileVersion, codec: Codec, copy: WholeCopy
    ) -> FileVersion:
        """Make `copy` hold this version without its encoding, and describe what it then holds."""
        loop = asyncio.get_running_loop()
        version = stored.version + UNPACKED

        def pieces() -> Iterator[bytes]:
            for start in range(0, stored.size, PACKED_PIECE):
                read = self.read_all(login, stored, start, min(start + PACKED_PIECE, stored.size))
                try:
                    yield bytes(asyncio.run_coroutine_threadsafe(read, loop).result())
                except Exception as error:  # obstore raises OSErrors, which are not the disk's.
                    raise diagnose(error) from None

        def fill() -> FileVersion:
            with copy.lock:
                if copy.held.version != version:
                    copy.fill(unpacked(pieces(), codec), stored.key, version)
                return copy.held

        return await in_pool(self._unpackers, fill)


async def _or_directly(with_obstore: Awaitable[T], directly: Callable[[], Awaitable[T]]) -> T:
    """Try obstore, then a direct request if obstore finds the reply unsized or changed.

    A reply that the store has unpacked, or taken from its cache, looks like another version.
    """
    try:
        return await with_obstore
    except Exception as error:
        first = diagnose(error)
        if first.kind not in (FaultKind.UNSIZED, FaultKind.CHANGED):
            raise
    try:
        return await directly()
    except Fault as fault:
        if first.kind is FaultKind.CHANGED and fault.kind not in PASSING:
            raise first from None
        raise


def _described(key: str, headers: Mapping[str, str], body: bytes) -> FileVersion:
    """The version of the file in a reply, which may hold all of it, a range or nothing."""
    size = headers.get("Content-Range", "").rpartition("/")[2] or headers.get("Content-Length")
    return FileVersion(key, int(size or len(body)), version_of(headers.get("ETag")))
