"""Plain web servers.

obstore is the fast path, for simple URLs on servers that behave like an object store. urllib3, in
threads, takes the rest: signed URLs, and servers that lack HEAD, ranges or sizes, or that compress.
"""

from __future__ import annotations

import base64
import re
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from email.utils import parsedate_to_datetime
from typing import TYPE_CHECKING, Any
from urllib.parse import parse_qsl, unquote

import obstore
import xxhash
from obstore.store import HTTPStore

from forebay.storage.clouds.common.base import (
    SETTLED_SECONDS,
    Cloud,
    FileVersion,
    check_version,
    entry_of,
    in_pool,
    timed_version,
    version_of,
)
from forebay.storage.clouds.common.copies import WholeCopies, WholeCopy, unpacked
from forebay.storage.clouds.common.http import THREADS, HttpClient
from forebay.storage.clouds.common.logins import NO_RETRIES, Login
from forebay.storage.clouds.common.options import (
    checked_endpoint,
    normalize,
    take_client_options,
)
from forebay.storage.compression import (
    ENCODINGS,
    FREE_EXPANSION,
    MAX_EXPANSION,
    PIECE,
    codec_of_encoding,
    is_named_as_packed,
)
from forebay.storage.faults import (
    CHECK_THE_HOST,
    PASSING,
    Fault,
    FaultKind,
    changed,
    diagnose,
    from_reply,
)
from forebay.storage.files import stated_version

if TYPE_CHECKING:
    from urllib3 import BaseHTTPResponse


MOST_CLOCK_ERROR = timedelta(days=1)
SIMPLE = re.compile(r"[\w~-][\w.~-]*(/[\w~-][\w.~-]*)*", re.ASCII)  # obstore respells other keys.
SIGNATURE = re.compile(  # The query fields of S3, CloudFront, GCS and Azure signatures.
    r"(?i)x-(amz|goog)-.*|signature|expires|awsaccesskeyid|googleaccessid|key-pair-id|policy"
    r"|sig|s[etpvr]|spr|srt|ss|si|sip|sdd|sk(oid|tid|t|e|s|v)"
)


class WebServer(Cloud):
    """One HTTP or HTTPS host, whose keys are paths that may end in a query."""

    how_to_sign_in = (
        'Check that the link is still valid, or pass storage_options={"headers": {...}}.'
    )
    how_to_connect = CHECK_THE_HOST

    def __init__(self, scheme: str, host: str, given: Mapping[str, Any]) -> None:
        user, _, host = host.rpartition("@")
        self.endpoint = checked_endpoint(f"{scheme}://{host}")
        options: Any = take_client_options(normalize(given, (), {}))
        headers = options["default_headers"] = dict(options.get("default_headers", {}))
        if user:
            headers["Authorization"] = "Basic " + base64.b64encode(unquote(user).encode()).decode()
        store = HTTPStore(self.endpoint, client_options=options, retry_config=NO_RETRIES)
        self.logins = [Login("", store)]
        self._client = HttpClient(self.endpoint, options)
        self._threads = ThreadPoolExecutor(THREADS, "forebay-http")
        self._copies = WholeCopies()
        self._awkward = False  # Set once this server has done something that obstore cannot take.

    def identity(self, key: str) -> str:
        path, _, query = key.partition("#")[0].partition("?")
        fields = parse_qsl(query, keep_blank_values=True, encoding="latin-1")
        if any(name.lower().endswith(("signature", "sig")) for name, _ in fields):
            fields = [field for field in fields if not SIGNATURE.fullmatch(field[0])]
        # The other fields may choose the file. They may be secret, so only their hash is used.
        rest = "?" + xxhash.xxh3_128_hexdigest(repr(fields).encode()) if fields else ""
        return f"{self.endpoint}/{path}{rest}"

    async def head(self, login: Login, key: str) -> FileVersion:
        if not self._awkward and SIMPLE.fullmatch(key):
            with self._noticing_quirks():
                reply = await obstore.get_async(login.store, key, options={"head": True})
                meta = reply.meta
                if "Content-Encoding" in reply.attributes:
                    self._awkward = bool(meta["size"])
                elif meta["size"] and not _may_be_unsettled(meta["e_tag"], meta["last_modified"]):
                    return entry_of(meta)._replace(key=key)
        return await in_pool(self._threads, self._probe, key)

    async def find(self, prefix: str) -> list[FileVersion]:
        fix = "Give a list of URLs, or a brace pattern such as https://host/data/{000..099}.jpg."
        raise Fault("a web server has no listing", fix, FaultKind.MISSING)

    async def read(self, login: Login, entry: FileVersion, start: int, stop: int) -> memoryview:
        if not self._awkward and SIMPLE.fullmatch(entry.key):
            with self._noticing_quirks():
                return await super().read(login, entry, start, stop)
        return memoryview(await in_pool(self._threads, self._read, entry, start, stop))

    @contextmanager
    def _noticing_quirks(self) -> Iterator[None]:
        """Swallow a failure that the slow path may not share."""
        try:
            yield
        except Exception as error:
            if diagnose(error).kind in PASSING:
                raise
            self._awkward = True

    @contextmanager
    def _get(self, key: str, start: int, stop: int | None) -> Iterator[BaseHTTPResponse]:
        headers = {} if stop is None else {"Range": f"bytes={start}-{stop - 1}"}
        with self._client.open("GET", f"{self.endpoint}/{key}", headers) as reply:
            if reply.status not in (200, 206, 416):
                raise from_reply(reply.status, reply.read(4096).decode(errors="replace"))
            yield reply

    def _probe(self, key: str) -> FileVersion:
        """Ask for one byte, since a signed URL is good for GET alone."""
        with self._get(key, 0, 1) as reply:
            if (found := _described(key, reply)) is not None:
                if reply.status == 206:
                    reply.drain_conn()
                return found
            copy = self._copies.of(key)
            with copy.lock:
                self._fill(copy, key, reply)
                return copy.held

    def _read(self, entry: FileVersion, start: int, stop: int) -> bytes:
        key = entry.key
        whole = stop - start == entry.size
        copy: WholeCopy | None = self._copies.get(key)
        if copy is None or copy.held != entry:
            with self._get(key, start, None if whole else stop) as reply:
                if reply.status == 416:
                    raise changed()
                found = _described(key, reply)
                exact = reply.headers.get("Content-Range", "").startswith(
                    f"bytes {start}-{stop - 1}/"
                )
                if found and (exact or (whole and reply.status == 200)):
                    check_version(entry, found)
                    return reply.read(decode_content=False)
                copy = self._copies.of(key)
                with copy.lock:  # The other ranges of this file wait here for the one download.
                    if copy.held != entry:
                        self._fill(copy, key, reply)
                        check_version(entry, copy.held)
                        copy.held = entry  # The two may differ in the version's detail.
        with copy.lock:
            check_version(entry, copy.held)
            return copy.read(start, stop)

    def _fill(self, copy: WholeCopy, key: str, reply: BaseHTTPResponse) -> None:
        if reply.status == 200:
            return copy.fill(_body(key, reply), key, _version(reply))
        with self._get(key, 0, None) as whole:
            if whole.status != 200:
                raise from_reply(whole.status)
            copy.fill(_body(key, whole), key, _version(whole))


def _body(key: str, reply: BaseHTTPResponse) -> Iterator[bytes]:
    """A reply's bytes without their Content-Encoding, within the limit on expansion."""
    encoded = _encoded(key, reply)
    codec = codec_of_encoding(key, reply.headers.get("Content-Encoding"))
    if codec is not None:
        yield from unpacked(iter(lambda: reply.read(PIECE, decode_content=False), b""), codec)
        return
    size = 0
    while piece := reply.read(PIECE, decode_content=encoded):
        size += len(piece)
        if size > FREE_EXPANSION + MAX_EXPANSION * reply.tell():
            cause = f"its Content-Encoding expands to more than {MAX_EXPANSION} times its size"
            raise Fault(cause, "If you trust it, download it first.")
        yield piece


def _encoded(key: str, reply: BaseHTTPResponse) -> bool:
    """Whether the body must be unpacked. Some servers call every .gz file gzip-encoded."""
    encoding = reply.headers.get("Content-Encoding", "identity").lower()
    if encoding == "identity" or is_named_as_packed(key):
        return False
    if encoding not in (*reply.CONTENT_DECODERS, *ENCODINGS):
        fix = "Store the file without it."
        raise Fault(f"its Content-Encoding, {encoding!r}, cannot be unpacked", fix)
    return True


def _described(key: str, reply: BaseHTTPResponse) -> FileVersion | None:
    """The file's version, if the reply's head tells the size of the whole file."""
    if reply.status == 416:  # It lacks even a first byte.
        return FileVersion(key, 0, _version(reply))
    header = "Content-Range" if reply.status == 206 else "Content-Length"
    size = reply.headers.get(header, "").rpartition("/")[2]
    is_told = size.isdigit() and not _encoded(key, reply)
    return FileVersion(key, int(size), _version(reply)) if is_told else None


def _version(reply: BaseHTTPResponse) -> str:
    etag = reply.headers.get("ETag")
    modified = _time(reply, "Last-Modified")
    version = version_of(etag, modified)
    if modified is None or not _rests_on_time(etag, modified):
        return version
    now = _time(reply, "Date") or datetime.now(UTC)  # The server's clock may differ from ours.
    if etag and (now - modified).total_seconds() >= SETTLED_SECONDS:
        return version
    return timed_version(stated_version(version), modified.timestamp(), now.timestamp())


def _time(reply: BaseHTTPResponse, header: str) -> datetime | None:
    try:
        moment = parsedate_to_datetime(reply.headers.get(header, ""))
    except ValueError:
        return None
    return moment.replace(tzinfo=moment.tzinfo or UTC) if moment.year > 1970 else None


def _rests_on_time(etag: str | None, modified: datetime) -> bool:
    """Whether a reply tells versions apart only by the second. nginx puts that in its ETag."""
    seconds = int(modified.timestamp())
    return not etag or etag.startswith("W/") or f"{seconds:x}" in etag or str(seconds) in etag


def _may_be_unsettled(etag: str | None, modified: datetime) -> bool:
    """Whether the server's own clock is needed, which obstore does not pass on."""
    return datetime.now(UTC) - modified < MOST_CLOCK_ERROR and _rests_on_time(etag, modified)
