"""Keep the cache under its limit.

A full cache stops admitting, and evicts only datasets that nobody is using. Under a shuffle,
least-recently-used would throw out each entry shortly before it is needed again.
"""

import fcntl
import io
import json
import math
import os
import re
import shutil
import sys
import threading
import time
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import xxhash

from forebay.storage.files import ID_BYTES

SCAN_EVERY_S = 10.0  # While full. A slow scan makes this longer.
EVICT_SHARE = 0.1  # Of the limit at a time, so that scans are rare.
LOCK_WAIT_S = 0.5
_ENTRY = re.compile(rf"[0-9a-f]{{{2 * ID_BYTES}}}-")


def try_lock(descriptor: int, kind: int) -> bool:
    try:
        fcntl.flock(descriptor, kind | fcntl.LOCK_NB)
    except OSError as error:
        return not isinstance(error, BlockingIOError)  # A disk without locks has no rivals.
    return True


class Lease:
    """A shared lock on a dataset's record: a line of JSON, then its files' ids."""

    def __init__(self, root: str, source: str, ids: bytes) -> None:
        self._path = path = f"{root}/datasets/{xxhash.xxh3_128_hexdigest(ids)}"
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
        with open(descriptor, "rb", buffering=0):
            _wait_for_lock(descriptor, fcntl.LOCK_SH)
            header = json.dumps({"format": 1, "source": source[-200:]}).encode().ljust(2559) + b"\n"
            if os.fstat(descriptor).st_size != len(header) + len(ids):
                os.pwrite(descriptor, header + ids, 0)  # Rivals write the same bytes there.
            self.close = weakref.finalize(self, _end_lease, path, [_keep_lock(descriptor)])

    def add(self, ids: bytes) -> None:
        """Make these files part of it, for every process that holds it."""
        with suppress(OSError), open(os.open(self._path, os.O_WRONLY | os.O_APPEND), "wb") as out:
            out.write(ids)


def _keep_lock(descriptor: int) -> object:
    """Holds the file's lock while it lives. On Linux a map does, and takes no descriptor."""
    from forebay._mapping import map_file  # The fetcher starts sooner without NumPy.

    if sys.platform == "linux":
        with suppress(OSError):
            return map_file(descriptor, 1)
    return io.FileIO(os.dup(descriptor))


def _end_lease(path: str, lock: list[object]) -> None:
    with suppress(OSError):
        os.utime(path)  # When it was last used.
    lock.clear()


class Space:
    def __init__(self, root: str, limit: int | None) -> None:
        self._root = root
        self._limit = limit
        self._next_scan = 0.0
        self._lock = threading.Lock()

    def reserve(self, size: int) -> bool:
        """Count `size` more bytes as used, if they fit or can be made to."""
        with self._lock, self._ledger() as ledger:
            if ledger is None:
                return False
            used = _read_count(ledger)
            if used is None:
                used = sum(size for _, size in self._entries())
            if self._limit is None:
                self._limit = (shutil.disk_usage(self._root).free + used) // 2
            if size <= self._limit < used + size and time.monotonic() >= self._next_scan:
                used = self._evict(self._limit, size)
            fits = used + size <= self._limit
            _write_count(ledger, used + size * fits)
            return fits

    def release(self, size: int) -> None:
        with self._lock, suppress(OSError), self._ledger() as ledger:
            if ledger is not None and (used := _read_count(ledger)) is not None:
                _write_count(ledger, max(0, used - size))

    def sweep(self) -> None:
        """Remove temporary files whose writers have died."""
        for name in os.listdir(f"{self._root}/tmp"):
            with suppress(OSError), open(f"{self._root}/tmp/{name}", "rb") as stream:
                # An empty one may be about to be locked.
                status = os.fstat(stream.fileno())
                settled = status.st_size or time.time() - status.st_mtime > 1
                if settled and try_lock(stream.fileno(), fcntl.LOCK_EX):
                    os.unlink(stream.name)
        self.look_again()

    def look_again(self) -> None:
        self._next_scan = 0.0

    @contextmanager
    def _ledger(self) -> Iterator[int | None]:
        descriptor = os.open(f"{self._root}/usage", os.O_RDWR | os.O_CREAT, 0o600)
        try:
            yield descriptor if _wait_for_lock(descriptor, fcntl.LOCK_EX) else None
        finally:
            with suppress(OSError):
                fcntl.flock(descriptor, fcntl.LOCK_UN)  # A fork may hold a copy of it.
            os.close(descriptor)

    def _evict(self, limit: int, needed: int) -> int:
        """Delete idle entries, longest unused first, and return the true bytes in use."""
        started = time.monotonic()
        last_use, idle_records = self._last_use()
        used = 0
        idle = []
        present = set()
        for path, size in self._entries():
            used += size
            when = last_use.get(bytes.fromhex(os.path.basename(path)[: 2 * ID_BYTES]), 0.0)
            if when < math.inf:
                idle.append((when, path, size))
        for when, path, size in sorted(idle):
            if used + needed <= limit * (1 - EVICT_SHARE):
                present.add(when)
                continue
            with suppress(FileNotFoundError):
                os.unlink(path)
            used -= size
        for when, path in idle_records:
            if when not in present:
                with suppress(FileNotFoundError):
                    os.unlink(path)
        if not present:  # Nothing more to evict, for now.
            now = time.monotonic()
            self._next_scan = now + max(SCAN_EVERY_S, 100 * (now - started))
        return used

    def _last_use(self) -> tuple[dict[bytes, float], list[tuple[float, str]]]:
        """When each file's datasets were last used (infinity if one is now), and the idle ones."""
        records = []
        for name in os.listdir(f"{self._root}/datasets"):
            with suppress(FileNotFoundError), open(f"{self._root}/datasets/{name}", "rb") as stream:
                idle = try_lock(stream.fileno(), fcntl.LOCK_EX)
                when = os.fstat(stream.fileno()).st_mtime if idle else math.inf
                records.append((when, stream.name, stream.read().partition(b"\n")[2]))
        last_use = {
            ids[at : at + ID_BYTES]: when
            for when, _, ids in sorted(records)
            for at in range(0, len(ids), ID_BYTES)
        }
        return last_use, [(when, path) for when, path, _ in records if when < math.inf]

    def _entries(self) -> Iterator[tuple[str, int]]:
        for folder, _, names in os.walk(f"{self._root}/entries"):
            for name in filter(_ENTRY.match, names):
                with suppress(FileNotFoundError):
                    yield f"{folder}/{name}", os.lstat(f"{folder}/{name}").st_size


def _wait_for_lock(descriptor: int, kind: int) -> bool:
    """Not for ever: its holder may be suspended."""
    deadline = time.monotonic() + LOCK_WAIT_S
    while not try_lock(descriptor, kind):
        if time.monotonic() > deadline:
            return False
        time.sleep(0.0005)
    return True


def _read_count(ledger: int) -> int | None:
    text = os.pread(ledger, 32, 0)
    return int(text) if len(text) == 20 and text.isdigit() else None


def _write_count(ledger: int, used: int) -> None:
    os.pwrite(ledger, b"%020d" % used, 0)
