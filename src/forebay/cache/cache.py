"""Immutable entries that every process of one user shares, with no daemon.

    forebay-cache-UID/v1/
        entries/XX/NAME   the payload, then a trailer: a mark, the length and a checksum;
                          or a pack of small entries, each with such a trailer
        folders/ID-SIZE/  a real folder for `local_path`, which takes SIZE bytes
        datasets/DIGEST   which files a dataset uses; locked while it is in use
        tmp/              entries being written
        usage, claims     the bytes in use; the locks of entries being filled

An entry appears by a rename and is verified at every read, so there is no fsync, and deleting any
of this at any time is safe.
"""

import errno
import functools
import itertools
import os
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from typing import IO, TYPE_CHECKING, Any, NamedTuple, TypeVar

from forebay._kept import Kept
from forebay._progress import log
from forebay._settings import Settings
from forebay.cache.entries import (
    FORMAT,
    TRAILER,
    Part,
    Parts,
    copied_payload,
    mapped_payload,
    trailer_of,
    writable_payload,
    write_with_trailer,
)
from forebay.cache.locks import CLAIMED_AT_ONCE, Claims, try_lock
from forebay.cache.packs import LARGEST_PACKED, append_to_pack, read_pack
from forebay.cache.space import Lease, Space
from forebay.storage.patterns import CACHE_FOLDER

if TYPE_CHECKING:
    from forebay._mapping import Buffer

T = TypeVar("T")
Waiting = Callable[[], AbstractContextManager[None]]  # Is entered to wait for another process.


_temporaries = itertools.count()


class EntryKey(NamedTuple):
    """An entry's name, and the pack that it shares with its neighbours if it is small."""

    name: str
    pack: str | None  # Like the name, it begins with the id of the entry's file.


class Cache:
    """The machine's cache. An entry's name begins with the id of the file that it comes from."""

    def __init__(self, settings: Settings) -> None:
        self._owned = os.path.join(settings.cache_dir, f"{CACHE_FOLDER}{os.getuid()}")
        self.root = os.path.join(self._owned, f"v{FORMAT}")
        self.space = Space(self.root, settings.cache_limit)
        self.claims = Claims(self._claims_file)
        self._setup = threading.Lock()
        self._claims_descriptor: int | None = None
        self._complained = False
        self._writer = os.urandom(8).hex()  # Begins the names of this object's temporary files.
        self._sound = Kept()  # The versions of the verified entries that are read in parts.
        self.refused = 0  # The bytes that this process could not store.

    @property
    def limit(self) -> int:
        """The most bytes that the cache may take. Asking creates nothing."""
        return self.space.limit()

    def path(self, name: str) -> str:
        return f"{self.root}/entries/{name[:2]}/{name}"

    def has(self, name: str) -> bool:
        return os.access(self.path(name), os.F_OK)

    def get_or_fill(
        self, name: str, fill: Callable[[], Parts | None], size: int, waiting: Waiting = nullcontext
    ) -> "Buffer | None":
        """The entry, read-only. If it is missing, one process of the machine calls `fill`.

        `fill` gives the entry's parts, or None to store nothing, and then the result is None.
        `size` is how many bytes it works through, which says how long to wait for another process.
        The entry is mapped, unless the cache has no room for it: `is_mapped` tells which.
        """

        def make() -> "Buffer | None":
            import numpy as np

            if (parts := fill()) is None:
                return None
            if self.write(name, parts) and (mapped := self.view(name)) is not None:
                return mapped
            return np.frombuffer(b"".join(parts), np.uint8)

        return self.find_or_make(name, lambda: self.view(name), make, size, waiting)

    def find_or_make(
        self,
        name: str,
        find: Callable[[], T | None],
        make: Callable[[], T],
        size: int,
        waiting: Waiting = nullcontext,
    ) -> T:
        """Like `get_or_fill`, for a caller that reads and writes its own entries."""
        if (found := find()) is None:
            with self._claimed({0: name}, size, waiting):
                if (found := find()) is None:
                    return make()
        return found

    def get_or_fill_many(
        self,
        keys: Sequence[EntryKey],
        parse: Callable[[memoryview], T],
        fill: Callable[[list[int]], Iterable[tuple[int, T, Parts]]],
        size: Callable[[], int],
    ) -> dict[int, T]:
        """The values of these entries, by number. Processes share the work of the missing ones.

        `parse` makes a value from an entry, whose memory it may keep and change. `fill` is given
        a few numbers at a time. It yields each with its value and its entry's parts, or leaves it
        out. `size` tells how many bytes it would work through for all the keys.
        """
        found: dict[int, T] = {}

        def look_up(numbers: Sequence[int]) -> list[int]:
            for at, data in zip(numbers, self.read_many([keys[at] for at in numbers]), strict=True):
                if data is not None:
                    found[at] = parse(data)
            return [at for at in numbers if at not in found]

        missing = {at: keys[at].name for at in look_up(range(len(keys)))}
        share = size() * CLAIMED_AT_ONCE // len(keys) if missing else 0
        while missing:
            with self._claimed(missing, share) as mine:
                if still := look_up(mine):
                    made = {}
                    for at, value, parts in fill(still):
                        found[at] = value
                        made[keys[at]] = parts
                    self._write_many(made)
            for at in mine:
                del missing[at]
        return found

    def lacking(self, keys: Sequence[EntryKey]) -> list[int]:
        """The numbers of the entries that `get_or_fill_many` would be likely to fill."""
        packed = self._from_packs(keys)
        return [at for at, key in enumerate(keys) if at not in packed and not self.has(key.name)]

    def offer(self, key: EntryKey, data: bytes) -> None:
        """Store an entry that saves only a little time: with no claim, and with no warning."""
        with suppress(OSError):
            self._claims_file()
            if key.pack is None or len(data) > LARGEST_PACKED:
                self._write(key.name, len(data), [data])
            else:
                whole = data + trailer_of(key.name, [data])
                append_to_pack(self.path(key.pack), {key.name: whole}, self.space)

    def read_many(self, keys: Sequence[EntryKey]) -> list[memoryview | None]:
        """Each entry, writable, from its pack or its own file. None if it is missing or damaged."""
        packed = self._from_packs(keys)
        return [
            packed[at] if at in packed else self._read(key.name, writable_payload)
            for at, key in enumerate(keys)
        ]

    @contextmanager
    def _claimed(
        self, names: Mapping[int, str], size: int, waiting: Waiting = nullcontext
    ) -> Iterator[list[int]]:
        with self.claims.taking(names, size) as (pauses, mine):
            for pause in pauses:
                with waiting():
                    time.sleep(pause)
            yield mine

    def read(self, name: str) -> bytes | None:
        """The entry, or None if it is missing or damaged."""
        return self._read(name, copied_payload)

    def read_as(self, name: str, parse: Callable[[bytes], T]) -> T | None:
        """Like `read`, but parsed. What another Python's `marshal` wrote may count as damaged."""
        if (data := self.read(name)) is not None:
            with suppress(EOFError, ValueError, TypeError):
                return parse(data)
            self.discard(name)
        return None

    def read_part(self, name: str, start: int, size: int) -> bytes | None:
        """Like `read`. The whole entry is verified once, and again if its file has changed."""
        with suppress(OSError), open(self.path(name), "rb", buffering=0) as stream:
            status = os.fstat(stream.fileno())
            version = status.st_ino, status.st_size, status.st_ctime_ns
            if self._sound.get(name) != version:
                if self._verified(name, stream, mapped_payload) is None:
                    return None
                self._sound.put(name, version)
            if len(data := os.pread(stream.fileno(), size, start)) == size:
                return data
        return None

    def view(self, name: str) -> "Buffer | None":
        """Like `read`, but mapped, so that all processes share one copy."""
        return self._read(name, mapped_payload)

    def _read(self, name: str, load: Callable[[Any, int], T]) -> T | None:
        with suppress(OSError), open(self.path(name), "rb") as stream:
            return self._verified(name, stream, load)
        return None

    def _verified(self, name: str, stream: IO[bytes], load: Callable[[Any, int], T]) -> T | None:
        """The payload that `load` gives for the open file and a size. A damaged one is deleted."""
        status = os.fstat(stream.fileno())
        size = max(0, status.st_size - TRAILER.size)
        data = load(stream, size)
        trailer = os.pread(stream.fileno(), TRAILER.size, size)
        if trailer == trailer_of(name, [data]) and status.st_uid == os.getuid():
            return data
        self.discard(name)
        return None

    def _from_packs(self, keys: Sequence[EntryKey]) -> dict[int, memoryview]:
        """Those of these entries that are in their packs, and sound."""
        by_pack = defaultdict[str, dict[int, str]](dict)
        for at, (name, pack) in enumerate(keys):
            if pack is not None:
                by_pack[pack][at] = name
        found = {}
        for pack, names in by_pack.items():
            for at, whole in read_pack(self.path(pack), names):
                data = memoryview(whole)[: -TRAILER.size]
                if whole.endswith(trailer_of(names[at], [data])):
                    found[at] = data
        return found

    def discard(self, name: str) -> None:
        with suppress(OSError):
            size = os.stat(self.path(name)).st_size
            os.unlink(self.path(name))
            self.space.release(size)

    def write(self, name: str, parts: Parts, warn: bool = True) -> bool:
        """Store an entry if there is room. A cache that fails is no reason to stop training."""
        return self.write_from(name, sum(map(len, parts)), lambda: parts, warn)

    def write_from(
        self, name: str, size: int, parts: Callable[[], Iterable[Part]], warn: bool = True
    ) -> bool:
        """Like `write`, a part at a time. `parts` may be called twice."""
        stored = False
        try:
            self._claims_file()
            try:
                stored = self._write(name, size, parts())
            except FileNotFoundError:  # Somebody deleted the folders.
                self.prepare()
                stored = self._write(name, size, parts())
        except FileNotFoundError:
            pass
        except OSError as error:
            if warn:
                self._complain(error)
        self.refused += 0 if stored else size
        return stored

    def _write_many(self, entries: Mapping[EntryKey, Parts]) -> None:
        """Append the small entries to their packs. What a pack does not take gets its own file."""
        by_pack = defaultdict[str, dict[str, bytes]](dict)
        for (name, pack), parts in entries.items():
            if pack is None or sum(map(len, parts)) > LARGEST_PACKED:
                self.write(name, parts)
            else:
                by_pack[pack][name] = b"".join([*parts, trailer_of(name, parts)])
        for pack, small in by_pack.items():
            with suppress(OSError):  # `write` meets the same fault, and mends or reports it.
                self._claims_file()
                if append_to_pack(self.path(pack), small, self.space):
                    continue
            for name, whole in small.items():
                self.write(name, [whole[: -TRAILER.size]])

    def _write(self, name: str, size: int, parts: Iterable[Part]) -> bool:
        size += TRAILER.size
        path = self.path(name)
        if not self.space.reserve(path, size, until_written=True):
            return False
        temporary = f"{self.root}/tmp/{self._writer}-{next(_temporaries)}"
        try:
            descriptor = _open_private(temporary, os.O_WRONLY | os.O_CREAT | os.O_EXCL)
            try:
                try_lock(descriptor)  # The lock tells a sweep that the writer is alive.
                write_with_trailer(descriptor, name, parts)
                try:
                    os.rename(temporary, path)
                except FileNotFoundError:
                    with suppress(FileExistsError):
                        os.mkdir(os.path.dirname(path))
                    os.rename(temporary, path)
            finally:
                os.close(descriptor)
        except Exception:
            self.space.release(size)
            with suppress(OSError):
                os.unlink(temporary)
            raise
        finally:
            self.space.written(path)
        return True

    def lease(self, source: str, ids: bytes) -> Lease | None:
        """Keep these files' entries from eviction for as long as the lease lives."""
        try:
            self.prepare()
            return Lease(self.root, source, ids)
        except OSError as error:
            self._complain(error)
            return None

    def prepare(self) -> int:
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
            self.space.sweep()
            # Closing any descriptor of a file drops the process's locks on it, so keep this one.
            if self._claims_descriptor is None or not os.fstat(self._claims_descriptor).st_nlink:
                self._claims_descriptor = _open_private(
                    f"{self.root}/claims", os.O_RDWR | os.O_CREAT
                )
            return self._claims_descriptor

    def _claims_file(self) -> int:
        """The descriptor of `claims`. The first call prepares the cache."""
        return self.prepare() if self._claims_descriptor is None else self._claims_descriptor

    def _complain(self, error: OSError) -> None:
        if not self._complained:
            self._complained = True
            log.warning(
                "Cannot write to the cache at %s: %s. Going on without it, so files are fetched "
                "again each epoch. Point FOREBAY_CACHE_DIR at a folder with room.",
                self._owned,
                error.strerror,
            )

    def silence(self) -> None:
        """Do not warn of a cache that cannot be written: another process of this job has."""
        self._complained = True


def is_mapped(buffer: "Buffer") -> bool:
    """Whether a result of `get_or_fill` is shared with other processes, or is private memory."""
    return not isinstance(buffer.base, bytes)


@functools.cache
def open_cache(settings: Settings) -> Cache:
    return Cache(settings)


os.register_at_fork(after_in_child=open_cache.cache_clear)


def _open_private(path: str, flags: int) -> int:
    """Files are private too, since the folder may be given to another user while a job runs."""
    return os.open(path, flags, 0o600)
