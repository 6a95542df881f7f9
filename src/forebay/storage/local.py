"""List and read local files, in place."""

import os
import stat
from collections.abc import Callable, Iterator
from itertools import islice
from operator import eq
from weakref import WeakValueDictionary

from forebay import _bus_errors
from forebay._errors import SourceError
from forebay._mapping import Buffer, map_file
from forebay.storage.files import DETAIL, File, Page, Span, pack
from forebay.storage.redaction import redact_path

PAGE_FILES = 5000

_maps: WeakValueDictionary[tuple[str, bool], Buffer] = WeakValueDictionary()


def find_local(path: str, wanted: Callable[[str, bool], bool]) -> Iterator[tuple[bool, Page]]:
    """Yield (whether `path` names a file, page). `wanted(relative path, is folder)` prunes."""
    try:
        status = os.stat(path or "/")
    except (FileNotFoundError, NotADirectoryError):
        return
    except OSError as error:
        raise _unreadable(path, error) from None
    if stat.S_ISDIR(status.st_mode):
        entries = _walk(path, "", wanted, ((status.st_dev, status.st_ino),))
        while page := pack(islice(entries, PAGE_FILES), str):
            yield False, page
    elif stat.S_ISREG(status.st_mode):
        yield True, pack([(path, status.st_size, local_version(status))], str)
    else:
        raise SourceError(f"{path} is a pipe or a device. Save its contents to a file first.")


def read_local(span: Span) -> bytes:
    try:
        with open(span.file.key, "rb") as stream:
            if span.start:
                stream.seek(span.start)
            data = stream.read(span.size)
            check_unchanged(span.file, os.fstat(stream.fileno()))
    except OSError as error:
        raise _unreadable(span.file.key, error) from None
    return data


def map_local(file: File, sparse: bool) -> Buffer:
    """Map the whole file. Call `check_unchanged` around each use: a map shows later changes."""
    if (mapped := _maps.get((file.id, sparse))) is None:
        try:
            with open(file.key, "rb", buffering=0) as stream:
                check_unchanged(file, os.fstat(stream.fileno()))
                mapped = map_file(stream.fileno(), file.size, sparse=sparse)
        except OSError as error:
            raise _unreadable(file.key, error) from None
        _maps[file.id, sparse] = mapped
        _bus_errors.watch(mapped, file.id)
    return mapped


def check_unchanged(file: File, status: os.stat_result | None = None) -> None:
    try:
        status = status or os.stat(file.key)
    except OSError as error:
        raise _unreadable(file.key, error) from None
    same = status.st_size == file.size and is_same_version(local_version(status), file.version)
    if not same or file.id in _bus_errors.lost:
        raise SourceError(
            f"{file.url} has changed since it was listed. Make the dataset again to read it."
        )


def local_version(status: os.stat_result) -> str:
    """A file's version: its modification time, with its inode and change time as the detail.

    Tools can set the modification time, but a new or rewritten file gets a new change time.
    """
    return f"{status.st_mtime_ns:x}{DETAIL}{status.st_ino:x}-{status.st_ctime_ns:x}"


def is_same_version(one: str, other: str) -> bool:
    """Whether two versions of a file on a disk, here or in a share, show it unchanged."""
    return one == other or any(map(eq, lasting_versions(one), lasting_versions(other)))


def lasting_versions(version: str) -> tuple[str, str]:
    """Two texts, of which one stays the same in every listing of an unchanged file.

    On a disk, chmod and a new hard link move a file's change time, and some mounts renumber their
    inodes. Only the two together show that another file has taken its place.
    """
    stated, _, detail = version.partition("~")
    inode, dash, changed = detail.partition("-")
    return (stated + inode, stated + changed) if dash else (stated, stated)


def _walk(
    root: str, folder: str, wanted: Callable[[str, bool], bool], above: tuple[tuple[int, int], ...]
) -> Iterator[tuple[str, int, str]]:
    try:
        with os.scandir(f"{root}/{folder}") as scan:
            entries = [(entry.name, entry.is_dir()) for entry in scan]
        for name, is_folder in entries:
            if not wanted(folder + name, is_folder):
                continue
            path = f"{root}/{folder}{name}"
            status = os.stat(path)
            if stat.S_ISREG(status.st_mode):
                yield path, status.st_size, local_version(status)
            elif is_folder and (inode := (status.st_dev, status.st_ino)) not in above:  # No loop.
                yield from _walk(root, f"{folder}{name}/", wanted, (*above, inode))
    except OSError as error:
        raise _unreadable(error.filename, error) from None


def _unreadable(path: str, error: OSError) -> SourceError:
    return SourceError(
        f"cannot read {redact_path(path)}: {error.strerror}. Check that it exists and that you "
        "may read it.",
        out_of_reach=isinstance(error, PermissionError),
    )
