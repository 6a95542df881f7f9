"""List a big folder with many requests at once.

A store gives 1,000 keys a request, each page after the last. There are two ways to go faster.

Every store lists a sub-folder by itself, so sub-folders are listed side by side, in any key order.

A folder of files or of small sub-folders is cut into spans, each listed from the cut at its start.
That needs keys in byte order and S3's reading of `start-after`, which look-alikes do not all have.
So each span reads on past its end, and must find there the name that the next span begins with.
If it does not, or a key is out of order, the folder is to be listed again without cuts.
"""

from __future__ import annotations

import asyncio
import string
from array import array
from collections import defaultdict
from collections.abc import Awaitable, Callable, Container, Coroutine, Iterable
from functools import partial
from itertools import pairwise
from typing import Any

import obstore

from forebay.storage.clouds.buckets.bucket import Bucket
from forebay.storage.clouds.common.base import FileVersion, entry_of
from forebay.storage.clouds.common.logins import Login

PAGE = 1000
AT_ONCE = 32  # Parsing this many pages keeps a core busy for longer than a round trip takes.
GUESSES = 8  # New spans that one page may start.
FEW = 8  # Up to this many empty files in a folder are checked one by one.
MANY = 4 * AT_ONCE  # More sub-folders than this are worth a request each only if they are big.
# Ends every cut, so that it is no folder's name: SeaweedFS skips a folder named by `start-after`.
CUT_END = "0~"

Call = Callable[[Callable[[Login], Awaitable[Any]]], Awaitable[Any]]  # Repeats a request.
OnPage = Callable[[list[FileVersion]], None]


class CannotSeek(Exception):
    """The store's replies show that a listing cut into spans may miss keys."""


class ParallelListing:
    """One listing of one folder.

    `call(request)` runs `request(login)` with retries. `seeks` allows cuts. `passed` has the hashes
    of the keys that `on_page` has been given already.
    """

    def __init__(
        self,
        call: Call,
        exists: Callable[[str], Awaitable[object]],
        on_page: OnPage,
        seeks: bool,
        passed: set[int],
    ) -> None:
        self._call = call
        self._exists = exists
        self._on_page = on_page
        self._seeks = seeks
        self._passed = passed
        self._name_after: dict[str, str | None] = {}  # For each cut, the name that follows it.
        self._slots = asyncio.Semaphore(AT_ONCE)
        self._running = 0
        self._kept = 0  # Keys that were in their span.
        self._wasted = 0  # Keys that were read past the end of their span.
        self._folders: set[str] = set()
        self._empty: dict[str, dict[str, FileVersion]] = defaultdict(dict)

    async def run(self, prefix: str) -> None:
        try:
            async with asyncio.TaskGroup() as self._tasks:
                self._start(self._scan, prefix)
            _add_parents(self._folders, list(self._folders))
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

    async def _scan(self, folder: str, after: str = "", until: str | None = None) -> None:
        """List the keys in `folder` that lie between two cuts, by default all of them."""
        inside = f"{folder}/" if folder else ""
        pages = _Pages(folder, after)
        given = array("q")  # The hashes of this scan's keys, for when they are listed again.
        first = ""
        may_split = True
        while True:
            page = await self._call(pages.next)
            if pages.is_new:
                self._passed.update(given)  # There are some if a failed request made it start anew.
                if pages.start:
                    self._check_cut(inside, pages.start, (entry.key for entry in page))
            if not pages.in_order and (pages.start or until):
                raise CannotSeek
            wanted = [entry for entry in page if _within(entry.key, inside, after, until)]
            self._emit(wanted)
            self._wasted += len(page) - len(wanted)
            if pages.ended or (until and pages.last > until):
                if until:
                    self._check_cut(inside, until, (entry.key for entry in page))
                return
            is_first_page = not after and not given
            given.extend(hash(entry.key) for entry in wanted)
            names = [_name(entry.key, inside) for entry in wanted]
            nested = [name for name, entry in zip(names, wanted, strict=True) if name != entry.key]
            in_a_page = len(set(nested))
            seeks = self._seeks and pages.in_order and len(names) > 1
            cuts: list[str] = []
            by_folder = in_a_page <= 100 if is_first_page else in_a_page == 1
            if may_split and by_folder and len(nested) > len(page) / 2:
                level = await self._level(folder)
                folders = [
                    name
                    for name in sorted(level["common_prefixes"])
                    if _within(f"{name}/", inside, after, until)
                ]
                if seeks and in_a_page > 2:  # Small folders share requests.
                    step = max(in_a_page - 1, len(folders) // MANY)
                    cuts = [name for name in folders if name >= names[-1]][step::step]
                    cuts = _unambiguous(cuts, set(folders))
                elif "" not in folders and (is_first_page or len(folders) <= MANY):
                    # "" is obstore's name for the folder "/", which it cannot list.
                    self._passed.update(given)
                    return self._split_by_folder(inside, after, until, level, folders)
                else:
                    may_split = False
            elif seeks and not is_first_page and self._wasted < self._kept / 2 + GUESSES * PAGE:
                room = min(GUESSES, AT_ONCE - self._running)
                stride = min(8, 2 + self._kept // (16 * PAGE)) * 0.97 * PAGE / len(given)
                cuts = _extrapolate(first or names[0], names, stride, room, len(inside))
            if not seeks:
                continue
            first = first or names[0]
            cuts = sorted({cut + CUT_END for cut in cuts})
            cuts = [cut for cut in cuts if _within(cut, inside, pages.last, until) and cut != until]
            for start, stop in pairwise([*cuts, until]):
                self._start(self._scan, folder, start, stop)
            until = cuts[0] if cuts else until
            late_cuts = (name + CUT_END for name in reversed(names[-PAGE:]))
            restart = next((cut for cut in late_cuts if cut < names[-1]), "")
            if restart > after:
                pages.restart_from(restart)
                following = next(entry.key for entry in wanted if entry.key > restart)
                self._name_after.setdefault(restart, _name(following, inside))

    def _split_by_folder(
        self, inside: str, after: str, until: str | None, level: Any, folders: list[str]
    ) -> None:
        """Give the files of `level` that lie between the cuts, and scan each of `folders`."""
        files = [entry_of(meta) for meta in level["objects"]]
        if until:
            keys = [entry.key for entry in files] + [f"{at}/" for at in level["common_prefixes"]]
            self._check_cut(inside, until, sorted(keys))
        self._folders.update(folders)
        self._emit([entry for entry in files if _within(entry.key, inside, after, until)])
        for name in folders:
            self._start(self._scan, name)

    def _check_cut(self, inside: str, cut: str, keys: Iterable[str]) -> None:
        """Raise unless the spans on both sides of `cut` find the same name right after it."""
        name = next((_name(key, inside) for key in keys if key > cut), None)
        if self._name_after.setdefault(cut, name) != name:
            raise CannotSeek
        if name is not None and name < cut:  # "a/" follows "a-b" only where "/" sorts as a byte.
            raise CannotSeek

    async def _level(self, folder: str) -> Any:
        return await self._call(lambda login: login.store.list_with_delimiter_async(folder))

    def _emit(self, entries: list[FileVersion]) -> None:
        self._kept += len(entries)
        self._folders.update({entry.key.rpartition("/")[0] for entry in entries})
        if self._passed:
            entries = [entry for entry in entries if hash(entry.key) not in self._passed]
        for entry in entries:
            if not entry.size:
                self._empty[entry.key.rpartition("/")[0]][entry.key] = entry
        self._on_page([entry for entry in entries if entry.size])

    async def _sift(self, folder: str, unsure: list[FileVersion]) -> None:
        """Tell empty files from the markers of empty folders, whose final slash obstore drops."""
        if len(unsure) > FEW:
            markers = set((await self._level(folder))["common_prefixes"])
            files = [entry for entry in unsure if entry.key not in markers]
        else:
            files = [entry for entry in unsure if await self._exists(entry.key)]
        self._on_page(files)


async def walk_directly(
    call: Call,
    bucket: Bucket,
    folder: str,
    passed: Container[int],
    on_page: OnPage,
) -> None:
    """List page by page a folder with a key that obstore refuses.

    `passed` has the hashes of the keys that a `ParallelListing` gave before it met that key.
    """
    prefix = f"{folder}/" if folder else ""
    marker = ""
    empty: list[FileVersion] = []
    folders: set[str] = set()
    while True:
        entries, marker = await call(partial(bucket.list_directly, prefix=prefix, marker=marker))
        _add_parents(folders, (entry.key for entry in entries))
        new = [entry for entry in entries if hash(entry.key) not in passed]
        empty += [entry for entry in new if not entry.size and not entry.key.endswith("/")]
        on_page([entry for entry in new if entry.size])
        if not marker:
            break
    on_page([entry for entry in empty if entry.key not in folders])  # The others mark folders.


class _Pages:
    """The pages of one listing. After a failed request it starts anew, from a recent cut.

    It then reads as far as it had come before it answers, so that a page which always fails
    outlasts the caller's patience.
    """

    def __init__(self, folder: str, start: str) -> None:
        self._folder = folder
        self._stream: Any = None
        self._pages = 0  # Given since `_restart` was set.
        self._restart = start
        self.start = start
        self.is_new = True  # Whether the last call began at `start`.
        self.last = start
        self.in_order = True
        self.ended = False

    def restart_from(self, cut: str) -> None:
        """`cut` lies among the last `PAGE` keys that were given."""
        self._restart = cut
        self._pages = 0

    async def next(self, login: Login) -> list[FileVersion]:
        stream = self._stream
        self._stream = None
        self.is_new = stream is None
        count = self._pages + 1 if self.is_new else 1
        if stream is None:
            self.start = self._restart
            self.last = self._restart
            stream = obstore.list(
                login.store, self._folder, offset=self.start or None, chunk_size=PAGE
            )
        page = [entry_of(meta) for _ in range(count) for meta in await anext(stream, [])]
        self.ended = len(page) < count * PAGE
        for key, size, _ in page:
            if key > self.last:
                self.last = key
            elif size or f"{key}/" < self.last:  # obstore drops a folder marker's final slash.
                self.in_order = False
        self._stream = stream
        self._pages += 1
        return page


def _add_parents(folders: set[str], keys: Iterable[str]) -> None:
    for key in keys:
        while (key := key.rpartition("/")[0]) not in folders:
            folders.add(key)


def _within(key: str, inside: str, after: str, until: str | None) -> bool:
    return (key > after or not after) and (until is None or key <= until) and key.startswith(inside)


def _name(key: str, inside: str) -> str:
    """The file or the sub-folder, directly in the folder `inside`, that `key` belongs to."""
    end = key.find("/", len(inside))
    return key if end < 0 else key[:end]


def _unambiguous(cuts: list[str], folders: set[str]) -> list[str]:
    """Leave out a cut such as "a-b" beside the folder "a", which stores put on either side."""
    return [
        cut
        for cut in cuts
        if not any(char < "/" and cut[:at] in folders for at, char in enumerate(cut))
    ]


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
        value = number(last) + index * step
        chars = list(last[: places[-1] + 1])
        for at in reversed(places):
            value, digit = divmod(value, len(alphabet))
            chars[at] = alphabet[digit]
        if not value:
            guesses.append("".join(chars))
    return guesses
