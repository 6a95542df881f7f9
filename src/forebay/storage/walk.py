"""List a big folder with many requests at once.

A store gives 1,000 keys a request, each page after the last. But a listing may start in any
sub-folder or after any key, so the first pages are used to guess where the others start. A bad
guess costs a request, never a key: the spans always cover the folder exactly once.
"""

from __future__ import annotations

import asyncio
import string
from collections import defaultdict
from collections.abc import Awaitable, Callable, Container, Coroutine
from functools import partial
from itertools import pairwise
from typing import Any

import obstore

from forebay.storage.clouds.base import Entry, entry_of
from forebay.storage.clouds.bucket import Bucket

PAGE = 1000
AT_ONCE = 32  # Parsing this many pages keeps a core busy for longer than a round trip takes.
GUESSES = 8  # New spans that one page may start.
FEW = 8  # Up to this many empty files in a folder are checked one by one.

Request = Callable[[Any], Awaitable[Any]]


class Walk:
    """One listing. `call(request)` runs `request(store)` with retries."""

    def __init__(
        self,
        call: Callable[[Request], Awaitable[Any]],
        exists: Callable[[str], Awaitable[bool]],
        on_page: Callable[[list[Entry]], None],
        seeks: bool,
    ) -> None:
        self._call, self._exists, self._on_page, self._seeks = call, exists, on_page, seeks
        self._slots = asyncio.Semaphore(AT_ONCE)
        self._running = self._kept = self._wasted = 0
        self._folders: set[str] = set()
        self._empty: dict[str, dict[str, Entry]] = defaultdict(dict)

    async def run(self, prefix: str) -> None:
        try:
            async with asyncio.TaskGroup() as self._tasks:
                self._start(self._scan, prefix)
            for folder in list(self._folders):
                while (folder := folder.rpartition("/")[0]) not in self._folders:
                    self._folders.add(folder)
            async with asyncio.TaskGroup() as self._tasks:
                for folder, entries in self._empty.items():
                    unsure = [entry for key, entry in entries.items() if key not in self._folders]
                    self._start(self._sift, folder, unsure)
        except ExceptionGroup as errors:
            first = errors.exceptions[0]
            raise first from first.__cause__  # The cause tells the kind of fault.

    def _start(self, job: Callable[..., Coroutine[Any, Any, None]], *arguments: Any) -> None:
        async def run() -> None:
            async with self._slots:
                await job(*arguments)
            self._running -= 1

        self._running += 1
        self._tasks.create_task(run())

    async def _scan(
        self, folder: str, after: str = "", until: str | None = None, span: bool = False
    ) -> None:
        """List the keys in `folder` that sort after `after`, up to and including `until`.

        `span` says that the folder has been split up already.
        """
        inside = f"{folder}/" if folder else ""
        pages = _Pages(folder, after, self._seeks)
        first, count = "", 0
        while page := await self._call(pages.next):
            wanted = [
                entry
                for entry in page
                if entry.key > after
                and (until is None or entry.key <= until)
                and entry.key.startswith(inside)
            ]
            self._emit(wanted)
            self._wasted += len(page) - len(wanted)
            if len(page) < PAGE or (until is not None and pages.last >= until):
                return
            keys = [entry.key for entry in wanted if entry.size]  # Markers arrive out of order.
            if len(keys) < 2 or not pages.in_order:
                continue
            after = pages.last  # A store that ignores offsets repeats itself after a retry.
            first, count = first or keys[0], count + len(wanted)
            if not span and count == len(wanted):
                if await self._split_by_folder(folder, keys, pages.last):
                    return
            elif self._seeks and self._wasted < self._kept / 2 + GUESSES * PAGE:
                room = min(GUESSES, AT_ONCE - self._running)
                stride = min(8, 2 + self._kept // (16 * PAGE)) * 0.97 * PAGE / count
                cuts = _extrapolate(first, keys, stride, room, len(inside))
                cuts = [cut for cut in cuts if cut > pages.last and (until is None or cut < until)]
                for start, stop in pairwise([*cuts, until]):
                    self._start(self._scan, folder, start, stop, True)
                until = cuts[0] if cuts else until

    async def _split_by_folder(self, folder: str, keys: list[str], last: str) -> bool:
        """Hand out what follows the first page by sub-folder, if that pays."""
        depth = len(folder) + 1 if folder else 0
        nested = [key[:end] for key in keys if (end := key.find("/", depth)) > 0]
        in_a_page = len(set(nested))
        if len(nested) < len(keys) / 2 or in_a_page > 100:
            return False
        level = await self._level(folder)
        # "a/" sorts after "a.b/", though "a" sorts before "a.b".
        rest = sorted(f"{name}/" for name in level["common_prefixes"])
        rest = [name for name in rest if name > last or last.startswith(name)]
        self._folders.update(level["common_prefixes"])
        if self._seeks and in_a_page > 2 and len(rest) > 1:  # Small folders share requests.
            step = max(in_a_page - 1, len(rest) // (4 * AT_ONCE))
            cuts = sorted({name[:-1] for name in rest[step::step] if name[:-1] > last})
            for start, stop in pairwise([last, *cuts, None]):
                self._start(self._scan, folder, start, stop, True)
            return True
        files = map(entry_of, level["objects"])
        self._emit([entry for entry in files if entry.key > last and len(entry.key) > depth])
        for name in rest:
            start = name[:-1] if self._seeks else ""
            self._start(self._scan, name[:-1], last if last.startswith(name) else start)
        return True

    async def _level(self, folder: str) -> Any:
        return await self._call(lambda store: obstore.list_with_delimiter_async(store, folder))

    def _emit(self, entries: list[Entry]) -> None:
        self._kept += len(entries)
        self._folders.update({entry.key.rpartition("/")[0] for entry in entries})
        files = [entry for entry in entries if entry.size]
        if len(files) < len(entries):
            for entry in entries:
                if not entry.size:
                    self._empty[entry.key.rpartition("/")[0]][entry.key] = entry
        if files:
            self._on_page(files)

    async def _sift(self, folder: str, unsure: list[Entry]) -> None:
        """Tell empty files from the markers of empty folders, whose final slash obstore drops."""
        if len(unsure) > FEW:
            markers = set((await self._level(folder))["common_prefixes"])
            files = [entry for entry in unsure if entry.key not in markers]
        else:
            files = [entry for entry in unsure if await self._exists(entry.key)]
        if files:
            self._on_page(files)


async def walk_directly(
    call: Callable[[Request], Awaitable[Any]],
    bucket: Bucket,
    folder: str,
    passed: Container[int],
    on_page: Callable[[list[Entry]], None],
) -> None:
    """List page by page a folder with a key that obstore refuses.

    `passed` has the hashes of the keys that a `Walk` gave before it met that key.
    """
    prefix = f"{folder}/" if folder else ""
    marker = ""
    empty: list[Entry] = []
    folders: set[str] = set()
    while True:
        entries, marker = await call(partial(bucket.list_directly, prefix=prefix, marker=marker))
        for entry in entries:
            parent = entry.key
            while (parent := parent.rpartition("/")[0]) and parent not in folders:
                folders.add(parent)
        new = [entry for entry in entries if hash(entry.key) not in passed]
        empty += [entry for entry in new if not entry.size and not entry.key.endswith("/")]
        on_page([entry for entry in new if entry.size])
        if not marker:
            break
    on_page([entry for entry in empty if entry.key not in folders])  # The others mark folders.


class _Pages:
    """The pages of one listing, which goes on from where it was after a failed request."""

    def __init__(self, folder: str, after: str, seeks: bool) -> None:
        self._folder, self._after, self._seeks = folder, after, seeks
        self._stream: Any = None
        self._given = 0
        self.last, self.in_order = after, True

    async def next(self, store: Any) -> list[Entry]:
        stream, self._stream = self._stream, None
        if stream is None:
            seeks = self._seeks and self.in_order
            offset = self.last if seeks else ""
            stream = obstore.list(store, self._folder, offset=offset or None, chunk_size=PAGE)
            for _ in range(0 if seeks else self._given):
                await anext(stream, None)
        page = [entry_of(meta) for meta in await anext(stream, [])]
        keys = [entry.key for entry in page if entry.size]
        self.in_order &= keys == sorted(keys)
        self.last = max(self.last, *(entry.key for entry in page), "")
        self._stream, self._given = stream, self._given + 1
        return page


def _extrapolate(first: str, keys: list[str], stride: float, count: int, fixed: int) -> list[str]:
    """Guess `count` later keys, each `stride` times as far on as `keys[-1]` is from `first`.

    Keys are read as numbers, in the alphabet of the places where they differ.
    """
    last = keys[-1]
    varies = next(
        (at for at, (a, b) in enumerate(zip(keys[0], last, strict=False)) if a != b), fixed
    )
    seen = {char for key in keys for char in key[varies : varies + 2] if char.isalnum()}
    alphabet = sorted(seen | set(string.digits) if seen & set(string.digits) else seen)
    places = [at for at in range(fixed, min(varies + 4, len(last))) if last[at] in alphabet]
    if len(alphabet) < 2 or not places:
        return []

    def number(key: str) -> int:
        value = 0
        for at in places:
            value = value * len(alphabet) + sum(char < key[at : at + 1] for char in alphabet)
        return value

    step = int((number(last) - number(first)) * stride)
    guesses = []
    for index in range(1, count + 1 if step > 0 else 0):
        value, chars = number(last) + index * step, list(last[: places[-1] + 1])
        for at in reversed(places):
            value, digit = divmod(value, len(alphabet))
            chars[at] = alphabet[digit]
        if not value:
            guesses.append("".join(chars))
    return guesses
