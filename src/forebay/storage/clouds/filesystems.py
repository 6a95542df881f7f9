"""Read every other scheme through fsspec."""

from __future__ import annotations

import threading
import time
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

import xxhash

from forebay._extras import require
from forebay.storage.clouds.common.base import (
    FileVersion,
    check_version,
    timed_version,
    unknown_version,
)
from forebay.storage.clouds.common.blocking import BlockingCloud
from forebay.storage.clouds.common.logins import summary
from forebay.storage.faults import CHECK_THE_HOST, Fault, FaultKind
from forebay.storage.files import DETAIL

# What file systems call the things that change with a file's contents. The first found is used.
HASHES = ("etag", "blob_id", "xet_hash", "content_hash", "sha", "md5", "md5checksum", "crc")
TIMES = (
    *("mtime", "modify", "modified", "lastmodified", "last_modified", "modificationtime"),
    *("updated", "created"),
)
THREADS = 8  # Each may hold a connection, and an SSH server refuses over ten that start at once.
MILLISECONDS_FROM = 10**11  # A larger time is in milliseconds, as HDFS gives it.


class FileSystem(BlockingCloud):
    """An fsspec file system.

    It cannot be asked for one version of a file, so the version is checked after each read.
    """

    how_to_sign_in = "Pass the credentials in storage_options, as fsspec takes them."
    how_to_connect = CHECK_THE_HOST

    def __init__(self, scheme: str, bucket: str, options: Mapping[str, Any]) -> None:
        self._fsspec = require("fsspec", "fsspec", f"{scheme}://")
        if scheme == "memory":
            fix = "Write its files to a folder, or use from_sequence."
            raise Fault("other processes cannot see this one's memory", fix)
        try:
            self._fsspec.get_filesystem_class(scheme)
        except ImportError as error:
            raise Fault("fsspec lacks a package for it", f"{summary(error)}.") from None
        except ValueError:
            fix = "Use a local path, s3://, gs://, az://, https://, hf:// or a scheme of fsspec's."
            raise Fault(f"{scheme}:// is no known scheme", fix) from None
        self._root = f"{scheme}://{bucket}"
        self._options = dict(options)
        self.endpoint = f"{scheme}://{bucket.rpartition('@')[2]}"
        # Any option may choose the server. Options may be secret, so only their hash is used.
        self._choice = xxhash.xxh3_128_hexdigest(repr((bucket, sorted(options.items()))).encode())
        self._pool = ThreadPoolExecutor(THREADS, "forebay-fsspec")
        self._local = threading.local()

    def identity(self, key: str) -> str:
        return f"{self.endpoint}/{self._choice}/{key}"

    def _diagnose(self, error: Exception) -> Fault:
        fault = super()._diagnose(error)
        if fault.kind is not FaultKind.MISSING:
            self._local.system = None  # Its connection may be broken.
        return fault

    def _locate(self, key: str) -> tuple[Any, str]:
        """A file system that has forgotten its listings, and the key's path in it."""
        url = f"{self._root}/{key}"
        if getattr(self._local, "system", None) is None:  # Each thread has its own, for safety.
            options = {**self._options, "skip_instance_cache": True}
            self._local.system = self._fsspec.url_to_fs(url, **options)[0]
        self._local.system.invalidate_cache()
        return self._local.system, self._local.system._strip_protocol(url)

    def _head(self, key: str) -> FileVersion:
        system, path = self._locate(key)
        if (info := system.info(path))["type"] == "directory":
            raise FileNotFoundError
        return _entry(key, info)

    def _find(self, prefix: str) -> list[FileVersion]:
        system, path = self._locate(prefix)
        try:
            found = system.find(path, detail=True)
        except (FileNotFoundError, NotADirectoryError):
            return []
        folder = f"{path.strip('/')}/".lstrip("/")
        return [
            _entry(f"{prefix}/{name.lstrip('/').removeprefix(folder)}".lstrip("/"), info)
            for name, info in found.items()
            if name.lstrip("/").startswith(folder) and info["type"] != "directory"
        ]

    def _read(self, entry: FileVersion, start: int, stop: int) -> bytes:
        system, path = self._locate(entry.key)
        data: bytes = system.cat_file(path, start=start, end=stop)
        check_version(entry, self._head(entry.key))
        return data


def _entry(key: str, info: Mapping[str, Any]) -> FileVersion:
    """A file's version, from fsspec's description of it."""
    if info.get("size") is None:
        raise Fault("its file system does not tell sizes", "Copy the files elsewhere.")
    known = {name.lower(): value for name, value in info.items() if value is not None}
    return FileVersion(key, int(info["size"]), _version(known))


def _version(known: Mapping[str, Any]) -> str:
    name = next((name for name in (*HASHES, *TIMES) if name in known), None)
    if name is None:
        return unknown_version()
    stated = str(known[name]).strip('"')
    if name in HASHES:
        return stated
    if "ino" in known:  # On a disk, where `created` is the change time.
        return f"{stated}{DETAIL}{known['ino']}-{known.get('created')}"
    return timed_version(stated, _seconds(known[name]), time.time())


def _seconds(moment: object) -> float:
    """A time as a file system gives it, in seconds since 1970. 0 if it is finer than a second."""
    with suppress(ValueError):
        if isinstance(moment, str) and moment.isdigit():  # FTP's form.
            moment = datetime.strptime(moment, "%Y%m%d%H%M%S")
        elif isinstance(moment, str):
            moment = datetime.fromisoformat(moment)
    if isinstance(moment, datetime):
        moment = moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
    if isinstance(moment, int | float) and moment % 1 == 0 and moment < MILLISECONDS_FROM:
        return moment
    return 0
