"""Immutable entries that every process of one user shares, with no daemon.

    forebay-cache-UID/v1/
        entries/XX/NAME   the payload, then a trailer: a mark, the length and a checksum
        datasets/DIGEST   which files a dataset uses; locked while it is in use
        tmp/              entries being written
        usage, claims     the bytes in use; the locks of entries being filled

An entry appears by a rename and is verified at every read, so there is no fsync, and deleting any
of this at any time is safe. Locks are the kernel's, and end with their process.
"""

import errno
import fcntl
import functools
import itertools
import os
import struct
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from typing import TYPE_CHECKING

import xxhash

from forebay._progress import log
from forebay._settings import Settings
from forebay.cache.space import Lease, Space, try_lock
from forebay.storage.patterns import CACHE_FOLDER

if TYPE_CHECKING:
    from forebay._mapping import Buffer

Parts = Sequence[bytes | memoryview]  # An entry's bytes, in pieces.

FORMAT = 1
_MARK = b"forebay%d" % FORMAT
_TRAILER = struct.Struct("<8sQQ")
# How long to wait for another process's claim. It may be suspended, and then holds many: after
# one wait in vain, the others are short for a while.
PATIENCE_S = 8.0
SHORT_PATIENCE_S = 0.25
IMPATIENT_FOR_S = 60.0
POLL_S = 0.01
MOST_REMEMBERED = 16384  # Verified entries that are read in parts.
SLOWEST_FILL = 5e6  # Bytes a second.


class Cache:
    """An entry's name begins with the id of the file that it comes from."""

    def __init__(self, settings: Settings) -> None:
        self._owned = os.path.join(settings.cache_dir, f"{CACHE_FOLDER}{os.getuid()}")
        self.root = os.path.join(self._owned, f"v{FORMAT}")
        self._space = Space(self.root, settings.cache_limit)
        self._setup = threading.Lock()
        self._claims: int | None = None
        self._serial = itertools.count()
        self._writer = os.urandom(6).hex()
        self._impatient_until = 0.0
        self._complained = False
        self._sound: dict[str, tuple[int, int, int]] = {}
        self.refused = 0  # The bytes that this process could not store.

    def path(self, name: str) -> str:
        return f"{self.root}/entries/{name[:2]}/{name}"

    def has(self, name: str) -> bool:
        return os.access(self.path(name), os.F_OK)

    def read(self, name: str) -> bytes | None:
        """The entry, or None if it is missing or damaged."""
        try:
            with open(self.path(name), "rb") as stream:
                status = os.fstat(stream.fileno())
                data = stream.read(max(0, status.st_size - _TRAILER.size))
                if stream.read() == _trailer(name, [data]) and status.st_uid == os.getuid():
                    return data
        except OSError:
            return None
        self.discard(name)
        return None

    def read_part(self, name: str, start: int, size: int) -> bytes | None:
        """Like `read`. The whole entry is verified once, and again if its file has changed."""
        from forebay._mapping import map_file

        try:
            with open(self.path(name), "rb", buffering=0) as stream:
                status = os.fstat(stream.fileno())
                version = status.st_ino, status.st_size, status.st_ctime_ns
                if self._sound.get(name) != version:
                    whole = map_file(stream.fileno(), status.st_size)
                    if self._verified(name, whole, status) is None:
                        return None
                    if len(self._sound) >= MOST_REMEMBERED:
                        self._sound.clear()
                    self._sound[name] = version
                data = os.pread(stream.fileno(), size, start)
        except OSError:
            return None
        return data if len(data) == size else None

    def view(self, name: str) -> "Buffer | None":
        """Like `read`, but mapped, so that all processes share one copy."""
        from forebay._mapping import map_file  # The fetcher starts sooner without NumPy.

        try:
            with open(self.path(name), "rb", buffering=0) as stream:
                status = os.fstat(stream.fileno())
                mapped = map_file(stream.fileno(), status.st_size)
        except OSError:
            return None
        return self._verified(name, mapped, status)

    def load(self, name: str) -> "Buffer | None":
        """Like `read`, but writable."""
        import numpy as np

        try:
            with open(self.path(name), "rb", buffering=0) as stream:
                status = os.fstat(stream.fileno())
                whole = np.empty(status.st_size, np.uint8)
                filled = 0
                while filled < len(whole) and (count := stream.readinto(whole.data[filled:])):
                    filled += count
        except OSError:
            return None
        return self._verified(name, whole[:filled], status)

    def _verified(self, name: str, whole: "Buffer", status: os.stat_result) -> "Buffer | None":
        data = whole[: -_TRAILER.size]
        trailer = whole[-_TRAILER.size :]
        if trailer.tobytes() == _trailer(name, [data.data]) and status.st_uid == os.getuid():
            return data
        self.discard(name)
        return None

    def get_or_fill(
        self,
        name: str,
        fill: Callable[[], Parts | None],
        size: int,
        waiting: Callable[[], AbstractContextManager[None]] = nullcontext,
    ) -> "Buffer | None":
        """The entry, read-only. If it is missing, one process of the machine calls `fill`.

        `fill` gives the entry's parts, or None to store nothing, and then the result is None.
        `size` is how many bytes it works through, which says how long to wait for another process.
        That wait is made inside `waiting()`. The entry is mapped, unless the cache has no room
        for it: `is_mapped` tells which.
        """
        import numpy as np

        if (found := self.view(name)) is not None:
            return found
        with self.filling(name, size, waiting):
            if (found := self.view(name)) is not None:
                return found
            if (parts := fill()) is None:
                return None
            if self.write(name, parts) and (found := self.view(name)) is not None:
                return found
        return np.frombuffer(b"".join(parts), np.uint8)

    @contextmanager
    def filling(
        self,
        name: str,
        size: int,
        waiting: Callable[[], AbstractContextManager[None]] = nullcontext,
    ) -> Iterator[None]:
        """Hold the claim to an entry that is made from `size` bytes. Look for it again inside."""
        if not self.claim(name):
            with waiting():
                since = time.monotonic()
                while not self.claim(name) and not self.waited_enough(since, size):
                    time.sleep(POLL_S)
        try:
            yield
        finally:
            self.unclaim(name)

    def discard(self, name: str) -> None:
        with suppress(OSError):
            size = os.stat(self.path(name)).st_size
            os.unlink(self.path(name))
            self._space.release(size)

    def write(self, name: str, parts: Parts, warn: bool = True) -> bool:
        """Store an entry if there is room. A cache that fails is no reason to stop training."""
        stored = False
        try:
            if self._claims is None:
                self._prepare()
            try:
                stored = self._write(name, parts)
            except FileNotFoundError:  # Somebody deleted the folders.
                self._prepare()
                stored = self._write(name, parts)
        except FileNotFoundError:
            pass
        except OSError as error:
            if warn:
                self._complain(error)
        self.refused += 0 if stored else sum(map(len, parts))
        return stored

    def claim(self, name: str) -> bool:
        """Become the one process that fills this entry. False while another is at it."""
        try:
            claims = self._prepare() if self._claims is None else self._claims
            fcntl.lockf(claims, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, _offset(name))
        except BlockingIOError:
            return False
        except OSError:  # No cache, or no locks on its disk: everyone fetches for themselves.
            return True
        return True

    def unclaim(self, name: str) -> None:
        if self._claims is not None:
            with suppress(OSError):
                fcntl.lockf(self._claims, fcntl.LOCK_UN, 1, _offset(name))

    def waited_enough(self, since: float, size: int) -> bool:
        """Whether to give up on another process's claim to `size` bytes."""
        now = time.monotonic()
        patience = SHORT_PATIENCE_S if now < self._impatient_until else PATIENCE_S
        if now - since < patience + size / SLOWEST_FILL:
            return False
        self._impatient_until = now + IMPATIENT_FOR_S
        return True

    def lease(self, source: str, ids: bytes) -> Lease | None:
        """Keep these files' entries from eviction for as long as the lease lives."""
        try:
            self._prepare()
            return Lease(self.root, source, ids)
        except OSError as error:
            self._complain(error)
            return None

    def _write(self, name: str, parts: Parts) -> bool:
        size = sum(map(len, parts)) + _TRAILER.size
        if not self._space.reserve(size):
            return False
        temporary = f"{self.root}/tmp/{self._writer}-{next(self._serial)}"
        try:
            with open(temporary, "xb", opener=_open_private) as stream:
                try_lock(stream.fileno(), fcntl.LOCK_EX)  # Tells a sweep that we are alive.
                stream.writelines([*parts, _trailer(name, parts)])
                stream.flush()
                try:
                    os.rename(temporary, self.path(name))
                except FileNotFoundError:
                    with suppress(FileExistsError):
                        os.mkdir(os.path.dirname(self.path(name)))
                    os.rename(temporary, self.path(name))
        except OSError:
            self._space.release(size)
            with suppress(OSError):
                os.unlink(temporary)
            raise
        return True

    def _prepare(self) -> int:
        """Make the folders, clear away what killed writers left, and return the claims file."""
        with self._setup:
            os.makedirs(self._owned, 0o700, exist_ok=True)
            status = os.stat(self._owned)
            if status.st_uid != os.getuid():
                raise PermissionError(errno.EACCES, "it belongs to another user")
            if status.st_mode & 0o077:
                with suppress(OSError):  # Some file systems have no modes.
                    os.chmod(self._owned, status.st_mode & 0o700)
            for folder in ("entries", "datasets", "tmp"):
                os.makedirs(f"{self.root}/{folder}", exist_ok=True)
            self._space.sweep()
            # Closing any descriptor of a file drops the process's locks on it, so keep this one.
            if self._claims is None or not os.fstat(self._claims).st_nlink:
                self._claims = os.open(f"{self.root}/claims", os.O_RDWR | os.O_CREAT, 0o600)
            return self._claims

    def _complain(self, error: OSError) -> None:
        if not self._complained:
            self._complained = True
            log.warning(
                "Cannot write to the cache at %s: %s. Going on without it, so files are fetched "
                "again each epoch. Point FOREBAY_CACHE_DIR at a folder with room.",
                self._owned,
                error.strerror,
            )

    def look_for_room(self) -> None:
        """A dataset is starting, and another may have ended since the cache was found full."""
        self._space.look_again()

    def silence(self) -> None:
        """Another process of this job has warned already."""
        self._complained = True


def is_mapped(buffer: "Buffer") -> bool:
    """Whether a result of `get_or_fill` is shared with other processes, or is private memory."""
    return not isinstance(buffer.base, bytes)


@functools.cache
def open_cache(settings: Settings) -> Cache:
    return Cache(settings)


os.register_at_fork(after_in_child=open_cache.cache_clear)


def _open_private(path: str, flags: int) -> int:
    """The folder may be given to another user while a job runs."""
    return os.open(path, flags, 0o600)


def _trailer(name: str, parts: Parts) -> bytes:
    checksum = xxhash.xxh3_64(name.encode())  # With the name, so that a swapped entry fails too.
    for part in parts:
        checksum.update(part)
    return _TRAILER.pack(_MARK, sum(map(len, parts)), checksum.intdigest())


def _offset(name: str) -> int:
    return xxhash.xxh3_64_intdigest(name.encode()) >> 2
