"""What the cache holds, by dataset, and a way to delete it. Looking creates nothing."""

import json
import os
from collections import Counter, defaultdict
from collections.abc import Collection
from contextlib import suppress
from typing import NamedTuple

from forebay._settings import Settings
from forebay.cache import scan
from forebay.cache.cache import Cache
from forebay.storage.redaction import redact


class CachedDataset(NamedTuple):
    """A source's part of the cache, over all the versions of its files."""

    ids: set[bytes]
    last_used: float
    in_use: bool
    idle_records: list[str]


class Contents:
    """One look at every entry of the cache. Sizes are in whole disk blocks."""

    def __init__(self, settings: Settings) -> None:
        cache = Cache(settings)
        self._root = cache.root
        self.folder = os.path.dirname(cache.root)
        self.limit = cache.limit
        self._sizes: Counter[bytes] = Counter()
        for id, _, size in scan.entries(cache.root):
            self._sizes[id] += size
        self.used = self._sizes.total()

    def size_of(self, ids: bytes | Collection[bytes]) -> int:
        distinct = set(scan.split_ids(ids)) if isinstance(ids, bytes) else ids
        return sum(self._sizes[id] for id in distinct)

    def datasets(self) -> dict[str, CachedDataset]:
        by_source = defaultdict(list)
        for record in scan.records(self._root):
            with suppress(ValueError, KeyError, TypeError):
                by_source[redact(str(json.loads(record.header)["source"]))].append(record)
        return {source: _held(records) for source, records in by_source.items()}

    def clear(self, datasets: Collection[CachedDataset] | None = None) -> int:
        """Delete these datasets' entries, or all, and return how many bytes they took."""
        ids = None if datasets is None else set().union(*(held.ids for held in datasets))
        for id, path, _ in scan.entries(self._root):
            if ids is None or id in ids:
                scan.remove(path)
        for held in self.datasets().values() if datasets is None else datasets:
            for path in held.idle_records:
                scan.remove(path)
        if self.used:
            scan.remove(f"{self._root}/usage")  # The next writer counts afresh.
        return self.used if ids is None else self.size_of(ids)


def _held(records: list[scan.DatasetRecord]) -> CachedDataset:
    ids = {id for record in records for id in scan.split_ids(record.ids)}
    idle = [record.path for record in records if record.last_used < scan.IN_USE]
    return CachedDataset(
        ids, max(record.modified for record in records), len(idle) < len(records), idle
    )
