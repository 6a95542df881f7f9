"""Whole files with no trailer, for code that needs a path. Their checksums are entries."""

import errno
import hashlib
import os
import shutil
import tempfile
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from functools import lru_cache
from typing import IO

import xxhash

from forebay._errors import SourceError
from forebay._progress import log
from forebay.cache.cache import Cache
from forebay.cache.locks import try_lock
from forebay.storage.files import File, encode

FORMAT = 1
NAME_BYTES = 150  # How much of the end of a file's own name is kept. A name may have 255.
MOST_SPARE = 32

# Copies that the cache had no room for. Each is deleted when it leaves this queue, or by a sweep
# if the process is killed.
_spare: deque[tuple[str, IO[bytes]]] = deque(maxlen=MOST_SPARE)
_inherited: list[object] = []


def copy_of(
    cache: Cache,
    file: File,
    name: str,
    pieces: Callable[[], Iterable[bytes]],
    on_store: Callable[[], None],
) -> str:
    """The path, ending in `name`, of a verified copy. If there is none, `pieces` are written."""
    entry = f"{file.id}-copy{FORMAT}"
    name = encode(name)[-NAME_BYTES:].decode(errors="ignore")
    path = cache.path(f"{entry}-{name}")

    def find() -> str | None:
        if (checksum := cache.read(entry)) and checksum == checksum_of(path):
            return path
        spares = (stream.name for spare, stream in list(_spare) if spare == path)
        return next(filter(os.path.exists, spares), None)

    def make() -> str:
        try:
            written = _write(cache, entry, name, file.size, pieces)
        except OSError as error:
            raise SourceError(
                f"cannot make a local copy of {file.url}: {error.strerror}. Point "
                "FOREBAY_CACHE_DIR or TMPDIR at a folder with room."
            ) from None
        if written == path:
            on_store()
        return written

    return cache.find_or_make(entry, find, make, file.size)


def _write(
    cache: Cache, entry: str, name: str, size: int, pieces: Callable[[], Iterable[bytes]]
) -> str:
    path = cache.path(f"{entry}-{name}")
    try:
        cache.prepare()
        if shutil.disk_usage(cache.root).free < size:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        stream, checksum = write_temporary(f"{cache.root}/tmp", name, pieces())
    except OSError:  # The cache's disk is full, or closed to this user.
        stream, _ = write_temporary(None, name, pieces())
        has_room = False
    else:
        cache.discard(entry)
        has_room = cache.write(entry, [checksum])
    if has_room and (os.path.exists(path) or cache.space.reserve(path, size)):
        os.rename(stream.name, path)
        with suppress(FileNotFoundError):  # Closing tries to delete the temporary name.
            stream.close()
        return path
    if not _spare:
        log.warning(
            "The cache has no room for more files, so a path from local_path now lasts for %d "
            "more calls. Raise FOREBAY_CACHE_LIMIT to keep them.",
            MOST_SPARE,
        )
    _spare.append((path, stream))
    return stream.name


def write_temporary(
    folder: str | None, name: str, pieces: Iterable[bytes]
) -> tuple[IO[bytes], bytes]:
    """A read-only file that is deleted when it is closed, and its checksum."""
    with ExitStack() as on_failure:
        stream = on_failure.enter_context(
            tempfile.NamedTemporaryFile(dir=folder, suffix=f"-{name}")
        )
        try_lock(stream.fileno())  # The lock tells a sweep that the writer is alive.
        checksum = xxhash.xxh3_64()
        for piece in pieces:
            stream.write(piece)
            checksum.update(piece)
        stream.flush()
        os.fchmod(stream.fileno(), 0o400)
        on_failure.pop_all()
    return stream, checksum.digest()


def checksum_of(path: str) -> bytes | None:
    """None if the file cannot be read. It is read again only if it has changed."""
    try:
        status = os.stat(path)
        return _checksum(path, status.st_ino, status.st_size, status.st_ctime_ns)
    except OSError:
        return None


@lru_cache(1 << 16)
def _checksum(path: str, *version: int) -> bytes:
    """`version` is only part of the key under which the result is remembered."""
    with open(path, "rb", buffering=0) as stream:
        return hashlib.file_digest(stream, xxhash.xxh3_64).digest()


def _after_fork() -> None:
    """Keep the parent's spare copies open for ever in a fork: closing one would delete it."""
    _inherited.extend(_spare)
    _spare.clear()


os.register_at_fork(after_in_child=_after_fork)
