"""What the cache holds, by dataset, and a way to delete it. Looking creates nothing."""

import fcntl
import json
import os
import re
import shutil
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from forebay._settings import Settings
from forebay.cache.cache import Cache
from forebay.cache.space import try_lock
from forebay.storage.files import ID_BYTES
from forebay.storage.redaction import redact

_ID = re.compile(rf"[0-9a-f]{{{2 * ID_BYTES}}}")
_ENTRY = re.compile(rf"({_ID.pattern})-")


class Held(NamedTuple):
    """A source's part of the cache, over all the versions of its files."""

    ids: set[bytes]
    last_used: float
    in_use: bool
    idle_records: list[str]


class Contents:
    """One look at the cache. Only its own folder's regular files, by its own names, are seen."""

    def __init__(self, settings: Settings) -> None:
        self._cache = Cache(settings)
        self._settings = settings
        self.folder = os.path.dirname(self._cache.root)
        self._sizes: Counter[bytes] = Counter()
        for id, entry in self._entries():
            with suppress(FileNotFoundError):
                self._sizes[id] += entry.stat(follow_symlinks=False).st_size
        self.used = self._sizes.total()

    @property
    def limit(self) -> int:
        if self._settings.cache_limit is not None:
            return self._settings.cache_limit
        there = next(path for path in Path(self._cache.root).parents if os.path.exists(path))
        return (shutil.disk_usage(there).free + self.used) // 2

    def size_of(self, ids: bytes | Collection[bytes]) -> int:
        return sum(self._sizes[id] for id in (_split(ids) if isinstance(ids, bytes) else ids))

    def datasets(self) -> dict[str, Held]:
        found: dict[str, Held] = {}
        for record in _children(f"{self._cache.root}/datasets", folders=False):
            if not _ID.fullmatch(record.name):
                continue
            with suppress(OSError, ValueError, KeyError, TypeError), open(record, "rb") as stream:
                source = redact(str(json.loads(stream.readline())["source"]))
                ids = _split(stream.read())
                when = record.stat().st_mtime
                idle = try_lock(stream.fileno(), fcntl.LOCK_EX)
                old = found.get(source, Held(set(), 0.0, False, []))
                records = old.idle_records + [record.path] * idle
                found[source] = Held(
                    old.ids | ids, max(old.last_used, when), old.in_use or not idle, records
                )
        return found

    def clear(self, datasets: Collection[Held] | None = None) -> int:
        """Delete these datasets' entries, or all, and return how many bytes they took."""
        ids = None if datasets is None else set().union(*(held.ids for held in datasets))
        for id, entry in self._entries():
            if ids is None or id in ids:
                with suppress(FileNotFoundError):
                    os.unlink(entry)
        for held in self.datasets().values() if datasets is None else datasets:
            for path in held.idle_records:
                with suppress(FileNotFoundError):
                    os.unlink(path)
        if self.used:
            with suppress(FileNotFoundError):
                os.unlink(f"{self._cache.root}/usage")  # The next writer counts afresh.
        return self.used if ids is None else self.size_of(ids)

    def _entries(self) -> Iterator[tuple[bytes, os.DirEntry[str]]]:
        for folder in _children(f"{self._cache.root}/entries", folders=True):
            for entry in _children(folder.path, folders=False):
                if (named := _ENTRY.match(entry.name)) and entry.name[:2] == folder.name:
                    yield bytes.fromhex(named[1]), entry


def _children(folder: str, folders: bool) -> list[os.DirEntry[str]]:
    """Links are left out: they may lead to a user's files."""
    kind = os.DirEntry.is_dir if folders else os.DirEntry.is_file
    with suppress(FileNotFoundError, NotADirectoryError):
        return [child for child in os.scandir(folder) if kind(child, follow_symlinks=False)]
    return []


def _split(ids: bytes) -> set[bytes]:
    return {ids[at : at + ID_BYTES] for at in range(0, len(ids), ID_BYTES)}
