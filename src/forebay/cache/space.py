"""Keep the cache under its limit.

A full cache stops admitting, and evicts only datasets that nobody is using. Under a shuffle,
least-recently-used would throw out each entry shortly before it is needed again.
"""

import fcntl
import io
import json
import os
import shutil
import sys
import threading
import time
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import xxhash

from forebay._machine import counts_against_pod
from forebay.cache import scan
from forebay.cache.locks import LOCK_WAIT_S, open_locked, try_lock

SCAN_EVERY_S = 10.0  # While the cache is full. A slow scan makes this longer.
EVICT_SHARE = 0.1  # Of the limit at a time, so that scans are rare.
# A process reserves this share of the free room ahead of its writes, up to a size. The share is
# small because a scan counts only what is written, and so forgets what is reserved.
AHEAD_SHARE = 0.001
MOST_AHEAD = 64 << 20
# Kubernetes ends a pod that passes its limit on such storage, and no write fails first.
POD_LIMIT = 5 * 10**9


class Lease:
    """A shared lock on a dataset's record, which is a line of JSON and then its files' ids."""

    def __init__(self, root: str, source: str, ids: bytes) -> None:
        self._path = f"{root}/datasets/{xxhash.xxh3_128_hexdigest(ids)}"
        header = json.dumps({"format": 1, "source": source[-200:]}).encode().ljust(2559) + b"\n"
        with open_locked(self._path, fcntl.LOCK_SH) as (descriptor, _):
            if os.fstat(descriptor).st_size != len(header) + len(ids):
                os.pwrite(descriptor, header + ids, 0)  # Other jobs write the same bytes there.
            self.close = weakref.finalize(self, _end_lease, self._path, [_keep_lock(descriptor)])

    def add(self, ids: bytes) -> None:
        """Add these files to the dataset, for every process that holds its lease."""
        with suppress(OSError), open(os.open(self._path, os.O_WRONLY | os.O_APPEND), "wb") as out:
            out.write(ids)


def _keep_lock(descriptor: int) -> object:
    """An object that holds the file's lock. On Linux a map does, and takes no descriptor."""
    from forebay._mapping import map_file  # The fetcher starts sooner without NumPy.

    if sys.platform == "linux":
        with suppress(OSError):
            return map_file(descriptor, 1)
    return io.FileIO(os.dup(descriptor))


def _end_lease(path: str, lock: list[object]) -> None:
    with suppress(OSError):
        os.utime(path)  # The record's time tells when the dataset was last used.
    lock.clear()


class Space:
    """The room in the cache. All processes keep one count of it, in the file `usage`."""

    def __init__(self, root: str, limit: int | None) -> None:
        self._root = root
        self._usage = f"{root}/usage"
        self._limit = limit
        self._next_scan = 0.0
        self._ahead = 0  # Bytes that are in the count, and that this process has yet to write.
        self._unwritten: dict[str, int] = {}  # The room of the entries that are being written.
        self._wait_s = LOCK_WAIT_S
        self._lock = threading.Lock()

    def limit(self) -> int:
        """The limit that was set, or else half of the room on the cache's disk."""
        used = None
        with suppress(OSError), open(self._usage, "rb") as usage:
            used = _read_count(usage.fileno())
        return self._limit_given(used)

    def _limit_given(self, used: int | None) -> int:
        if self._limit is None:
            there = next(path for path in Path(self._usage).parents if os.path.exists(path))
            free = shutil.disk_usage(there).free
            limit = (free + (self._scan() if used is None else used)) // 2
            self._limit = min(limit, POD_LIMIT) if counts_against_pod(str(there)) else limit
        return self._limit

    def _scan(self) -> int:
        return sum(size for _, _, size in self._entries())

    def _entries(self) -> Iterator[tuple[bytes, str, int]]:
        """Those on the disk, and with no path those that this process has yet to put there."""
        unwritten = dict(self._unwritten)
        yield from (entry for entry in scan.entries(self._root) if entry[1] not in unwritten)
        yield b"", "", sum(unwritten.values())

    def reserve(self, path: str, size: int, before: int = 0, until_written: bool = False) -> bool:
        """Make room for an entry to grow to `size` bytes from `before`, if that can be done.

        With `until_written`, scans count the room until `written` is called.
        """
        needed = scan.on_disk(size) - scan.on_disk(before)
        with self._lock:
            if needed > self._ahead:
                self._reserve_ahead(needed, path)
            if needed > self._ahead:
                return False
            self._ahead -= needed
            if until_written:
                self._unwritten[path] = needed
            return True

    def written(self, path: str) -> None:
        self._unwritten.pop(path, None)

    def release(self, size: int) -> None:
        """A file of this size has been deleted."""
        with self._lock, suppress(OSError), self._counting() as usage:
            if usage is not None and (used := _read_count(usage)) is not None:
                _write_count(usage, used - scan.on_disk(size))

    def sweep(self) -> None:
        """Remove temporary files whose writers have died."""
        for name in os.listdir(f"{self._root}/tmp"):
            with suppress(OSError), open(f"{self._root}/tmp/{name}", "rb") as stream:
                status = os.fstat(stream.fileno())
                # The writer of a new, empty file may be about to lock it.
                settled = status.st_size or time.time() - status.st_mtime > 1
                if settled and try_lock(stream.fileno(), fcntl.LOCK_SH):
                    os.unlink(stream.name)
        self.look_again()

    def look_again(self) -> None:
        """Scan at the next write that does not fit, since a dataset may have become idle."""
        self._next_scan = 0.0

    def _reserve_ahead(self, needed: int, path: str) -> None:
        """Reserve room for this write and for later ones, which then need no lock."""
        with self._counting() as usage:
            if usage is None:
                return
            counted = _read_count(usage)
            used = self._scan() if counted is None else counted - self._ahead
            limit = self._limit_given(used)
            if needed <= limit < used + needed and time.monotonic() >= self._next_scan:
                used = self._evict(limit, needed, scan.file_id(path))
            free = limit - used - needed
            blocks = int(min(free * AHEAD_SHARE, MOST_AHEAD) / scan.BLOCK_BYTES)
            self._ahead = needed + blocks * scan.BLOCK_BYTES if free >= 0 else 0
            _write_count(usage, used + self._ahead)

    @contextmanager
    def _counting(self) -> Iterator[int | None]:
        """Lock `usage` and give its descriptor, or None if another process keeps it locked."""
        with open_locked(self._usage, wait_s=self._wait_s) as (descriptor, locked):
            self._wait_s = LOCK_WAIT_S if locked else 0.0  # Wait only once for a suspended job.
            yield descriptor if locked else None

    def _evict(self, limit: int, needed: int, writing: bytes | None) -> int:
        """Delete idle entries, longest unused first, and return the true bytes in use.

        `writing` is the id of the file that needs the room. A download may outlast the lease of its
        job, and must not evict that job's dataset.
        """
        started = time.monotonic()
        records = sorted(scan.records(self._root))
        if records and writing in scan.split_ids(records[-1].ids):
            records[-1] = records[-1]._replace(last_used=scan.IN_USE)
        last_use = {id: each.last_used for each in records for id in scan.split_ids(each.ids)}
        used = 0
        idle = []
        for id, path, size in self._entries():
            used += size
            if path and (when := last_use.get(id, 0.0)) < scan.IN_USE:
                idle.append((when, path, size))
        kept = {scan.IN_USE}  # The last uses of the datasets that still have entries.
        for when, path, size in sorted(idle):
            if used + needed <= limit * (1 - EVICT_SHARE):
                kept.add(when)
            else:
                scan.remove(path)
                used -= size
        for record in records:
            if record.last_used not in kept:
                scan.remove(record.path)
        if len(kept) == 1:  # Nothing more can be evicted, for now.
            now = time.monotonic()
            self._next_scan = now + max(SCAN_EVERY_S, 100 * (now - started))
        return used


def _read_count(usage: int) -> int | None:
    text = os.pread(usage, 32, 0)
    return int(text) if len(text) == 20 and text.isdigit() else None


def _write_count(usage: int, used: int) -> None:
    os.pwrite(usage, b"%020d" % max(0, used), 0)
