"""Real folders of files, for code that needs a path. A folder is kept and evicted as a whole.

Its files' checksums are an entry, which is written last. Until then nobody is given the path.
"""

import os
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress

from forebay._errors import SourceError
from forebay.cache import scan
from forebay.cache.cache import Cache
from forebay.cache.copies import checksum_of, write_temporary

FORMAT = 1
CHECKSUM_BYTES = 8
# Given files' numbers, it yields the pieces of each in turn.
Fetch = Callable[[list[int]], Iterable[Iterable[bytes]]]


def folder_of(
    cache: Cache, id: str, top: str, names: Sequence[str], sizes: Sequence[int], fetch: Fetch
) -> str | None:
    """The path, ending in `top`, of a verified folder. None if the cache has no room for it."""
    entry = f"{id}-folder{FORMAT}"
    size = sum(map(scan.on_disk, sizes))
    holder = scan.folder_path(cache.root, id, size)
    folder = f"{holder}/{top}"

    def checksums() -> list[bytes]:
        stored = cache.read(entry) or b""
        return [stored[at * CHECKSUM_BYTES : (at + 1) * CHECKSUM_BYTES] for at in range(len(names))]

    def unsound(known: list[bytes]) -> list[int]:
        pairs = enumerate(zip(names, known, strict=True))
        return [at for at, (n, c) in pairs if not c or checksum_of(f"{folder}/{n}") != c]

    def make() -> str | None:
        cache.prepare()
        if not os.path.isdir(holder) and not cache.space.reserve(holder, size):
            return None
        os.makedirs(folder, exist_ok=True)
        known = checksums()
        wanted = unsound(known)
        for at, pieces in zip(wanted, fetch(wanted), strict=True):
            stream, known[at] = write_temporary(f"{cache.root}/tmp", "file", pieces)
            os.makedirs(os.path.dirname(path := f"{folder}/{names[at]}"), exist_ok=True)
            os.rename(stream.name, path)
            with suppress(FileNotFoundError):  # Closing tries to delete the temporary name.
                stream.close()
        cache.discard(entry)
        cache.write(entry, known)
        return folder

    try:
        return cache.find_or_make(
            entry, lambda: None if unsound(checksums()) else folder, make, size
        )
    except OSError as error:
        if isinstance(error, SourceError):
            raise
        raise SourceError(
            f"cannot make a local folder in {cache.root}: {error.strerror}. Point "
            "FOREBAY_CACHE_DIR at a folder with room."
        ) from None
