"""Find remote files. Jobs that list one folder at the same moment share the listing."""

import asyncio
import marshal
import time
from collections.abc import Callable
from contextlib import suppress

import xxhash
from zlib_ng import zlib_ng

from forebay._errors import SourceError
from forebay.cache.cache import Cache
from forebay.storage.clouds.remote import FileVersion, Remote
from forebay.storage.files import WEB, Page, Place, encode, pack

KEYS_AT_ONCE = 64
HEARTBEAT_S = 1.0  # An empty page this often lets the caller show that it is still waiting.
LISTING_BYTES = 250 << 20  # Another job's listing is awaited like an entry of this size: a minute.

Send = Callable[[tuple[int, bool, Page]], None]


async def find(
    remote: Remote, place: Place, keys: list[str], asked: float, cache: Cache, send: Send
) -> None:
    """Send each key's files: the one that it names, or those in the folder that it names.

    They are as the store had them at some time after `asked`.
    """
    left = enumerate(keys)

    async def work() -> None:
        for number, key in left:
            await _find_one(remote, place, key, number, asked, cache, send)

    running = {asyncio.create_task(work()) for _ in range(min(len(keys), KEYS_AT_ONCE))}
    try:
        while running:
            done, running = await asyncio.wait(
                running, timeout=HEARTBEAT_S, return_when=asyncio.FIRST_EXCEPTION
            )
            for error in [task.exception() for task in done]:
                if error is not None:
                    raise error
            send((0, False, pack([], str)))
    finally:
        for task in running:
            task.cancel()


async def _find_one(
    remote: Remote, place: Place, key: str, number: int, asked: float, cache: Cache, send: Send
) -> None:
    async def file() -> FileVersion | None:
        return await remote.stat(key) if key else None

    listed: bool | BaseException = False
    entry: FileVersion | BaseException | None = None
    if place.scheme in WEB:
        entry = await file()
    else:
        if "." in key.rpartition("/")[2]:  # If it is a file, a listing would be a wasted request.
            with suppress(SourceError):
                entry = await file()
        if not (isinstance(entry, FileVersion) and entry.size):
            # Ask for both the file and the folder: permission for one of them is enough.
            folder = _list(remote, key, asked, cache, lambda page: send((number, False, page)))
            entry, listed = await asyncio.gather(file(), folder, return_exceptions=True)
    if listed is True:
        return
    if isinstance(entry, FileVersion):
        send((number, True, pack([entry], remote.identity)))
    elif isinstance(listed, BaseException):
        raise listed
    elif isinstance(entry, BaseException):
        raise entry


async def _list(
    remote: Remote, key: str, asked: float, cache: Cache, send: Callable[[Page], None]
) -> bool:
    """Send the folder's files, and tell whether it has any."""
    name = f"{xxhash.xxh3_128_hexdigest(encode(remote.identity(key + '/')))}-listing3"
    pages: list[bytes] = []

    def if_fresh(stored: bytes) -> list[Page]:
        begun, packed = marshal.loads(stored)
        if not asked <= begun <= time.time():  # A listing that began earlier may lack a new upload.
            return []
        return [pack(marshal.loads(zlib_ng.decompress(each)), remote.identity) for each in packed]

    def add(entries: list[FileVersion]) -> None:
        if entries:
            pages.append(zlib_ng.compress(marshal.dumps(list(map(tuple, entries))), 1))
            send(pack(entries, remote.identity))

    with cache.claims.taking({0: name}, LISTING_BYTES) as (pauses, _):
        waited = False
        for pause in pauses:
            waited = True
            await asyncio.sleep(pause)
        if waited and (shared := cache.read_as(name, if_fresh)):
            for page in shared:
                send(page)
            return True
        begun = time.time()
        await remote.list(key, add)
        if pages:
            cache.discard(name)
            cache.write(name, [marshal.dumps((begun, pages))], warn=False)
        return bool(pages)
