"""Walk the cache's entries and its datasets' records.

Only regular files with the cache's own names are seen. A link may lead to a user's files.
"""

import math
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from forebay.cache.locks import try_lock
from forebay.storage.files import ID_BYTES

BLOCK_BYTES = 4096  # What the common file systems allot at a time.
IN_USE = math.inf
_ID = f"[0-9a-f]{{{2 * ID_BYTES}}}"
_ENTRY_NAME = re.compile(f"({_ID})-")


class DatasetRecord(NamedTuple):
    """The file in which a lease names a dataset's files. Records sort by their last use."""

    last_used: float  # `IN_USE` while a job holds its lease.
    path: str
    modified: float
    header: bytes  # A line of JSON.
    ids: bytes


def on_disk(size: int) -> int:
    """The bytes that a file of this size takes, in whole blocks."""
    return size + -size % BLOCK_BYTES


def entries(root: str) -> Iterator[tuple[bytes, str, int]]:
    """For each entry, the id of the file that it comes from, its path and its size on disk."""
    for folder in _children(f"{root}/entries", folders=True):
        for entry in _children(folder.path, folders=False):
            if (id := file_id(entry.name)) and entry.name[:2] == folder.name:
                with suppress(FileNotFoundError):
                    yield id, entry.path, on_disk(os.lstat(entry).st_size)
    for folder in _children(f"{root}/folders", folders=True):
        if named := re.fullmatch(rf"({_ID})-(\d+)", folder.name):
            yield bytes.fromhex(named[1]), folder.path, int(named[2])


def folder_path(root: str, id: str, size: int) -> str:
    """Where a real folder is kept. Its name has its size, so that a scan need not walk it."""
    return f"{root}/folders/{id}-{size}"


def file_id(path: str) -> bytes | None:
    """The id with which an entry's name begins. None if this is not an entry's path."""
    named = _ENTRY_NAME.match(path.rpartition("/")[2])
    return None if named is None else bytes.fromhex(named[1])


def records(root: str) -> Iterator[DatasetRecord]:
    for record in _children(f"{root}/datasets", folders=False):
        if re.fullmatch(_ID, record.name):
            with suppress(OSError), open(record, "r+b") as stream:
                modified = record.stat().st_mtime
                last_used = modified if try_lock(stream.fileno()) else IN_USE
                yield DatasetRecord(
                    last_used, record.path, modified, stream.readline(), stream.read()
                )


def split_ids(ids: bytes) -> list[bytes]:
    return [ids[at : at + ID_BYTES] for at in range(0, len(ids), ID_BYTES)]


def remove(path: str) -> None:
    """Delete a file or a real folder that another process may have deleted already."""
    with suppress(FileNotFoundError):
        if os.path.isdir(path) and not os.path.islink(path):
            shutil.rmtree(path, ignore_errors=True)  # It follows no link.
        else:
            os.unlink(path)


def _children(folder: str, folders: bool) -> list[os.DirEntry[str]]:
    kind = os.DirEntry.is_dir if folders else os.DirEntry.is_file
    with suppress(OSError):
        return [child for child in os.scandir(folder) if kind(child, follow_symlinks=False)]
    return []
