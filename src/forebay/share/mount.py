"""Show a source as a read-only folder."""

import errno
import itertools
import os
import shutil
import stat
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from forebay._errors import ForebayError, UsageError
from forebay._extras import require
from forebay._progress import log
from forebay._settings import absolute_path
from forebay.fetch.client import Session
from forebay.fetch.listings import list_files
from forebay.share.reading import CachingReader
from forebay.storage.listing.listing import Listing
from forebay.storage.listing.sources import absolute, describe
from forebay.storage.redaction import redact_path

FOR_EVER = 10**8  # Seconds for which the kernel may trust an answer: the listing is frozen.
INSTALL = "Install FUSE: `apt-get install fuse3` on Debian and Ubuntu, or macFUSE on macOS."
INSTEAD = "fb.open and fb.local_path work without it."


def mount(
    source: str, folder: str, options: Mapping[str, Any], on_ready: Callable[[int], None]
) -> None:
    """Serve the folder until it is unmounted or interrupted. `on_ready` gets the file count."""
    try:
        fuse = require("mfusepy", "mount", "forebay mount")
    except OSError:
        raise ForebayError(f"cannot mount: libfuse was not found. {INSTALL} {INSTEAD}") from None
    if sys.platform == "linux" and not os.access("/dev/fuse", os.R_OK | os.W_OK):
        raise ForebayError(
            "cannot mount: FUSE's device, /dev/fuse, is missing or closed to this user. Start a "
            f"container with `--device /dev/fuse --cap-add SYS_ADMIN`. {INSTEAD}"
        )
    sources = absolute(source)
    folder = absolute_path(folder)
    if redact_path(folder) != folder:
        raise UsageError(f"cannot mount on {redact_path(folder)}. Give the source, then a folder.")
    with Session() as session:
        listing = list_files(sources, None, options, session)
        session.use(listing, describe(sources))
        shown = MountedFolder(listing, session, on_ready)
        _prepare(folder)
        with suppress(RuntimeError):  # mfusepy also raises this when a signal ends the mount.
            fuse.FUSE(
                shown,
                folder,
                fsname="forebay",
                foreground=True,
                ro=True,
                kernel_cache=True,
                entry_timeout=FOR_EVER,
                attr_timeout=FOR_EVER,
                **({"auto_unmount": True} if sys.platform == "linux" else {}),  # Even if killed.
            )
    if not shown.was_mounted:
        raise ForebayError(f"FUSE could not mount {folder}: see above. {INSTALL} {INSTEAD}")


def _release_if_dead(folder: str) -> None:
    """Unmount what a killed mount left, which FUSE now and then fails to do."""
    try:
        os.listdir(folder)
    except OSError as error:
        if error.errno == errno.ENOTCONN and shutil.which("fusermount3"):
            subprocess.run(["fusermount3", "-u", "-z", "-q", folder], check=False)


def _prepare(folder: str) -> None:
    _release_if_dead(folder)
    try:
        os.makedirs(folder, exist_ok=True)
        if os.listdir(folder):
            raise UsageError(f"{folder} is not empty, and a mount would hide it. Choose another.")
    except OSError as error:
        raise UsageError(f"cannot mount on {folder}: {error.strerror}. Choose another.") from None


class MountedFolder:
    """A listing as a tree of folders. FUSE calls its public methods, from several threads."""

    use_ns = True
    was_mounted = False

    def __init__(self, listing: Listing, session: Session, on_ready: Callable[[int], None]) -> None:
        self._listing = listing
        self._session = session
        self._on_ready = on_ready
        self._folders: dict[str, dict[str, int | None]] = {"": {}}  # None stands for a folder.
        self._open: dict[int, CachingReader] = {}
        self._handles = itertools.count(1)
        self._status = dict.fromkeys(("st_atime", "st_mtime", "st_ctime"), time.time_ns())
        self._status |= {"st_uid": os.getuid(), "st_gid": os.getgid(), "st_nlink": 1}
        for number, name in enumerate(listing.names):
            if not self._add(name, number):
                raise ForebayError(
                    f"cannot mount {listing.file(number).url}: no folder can hold that name beside "
                    f"the others. Mount a folder or pattern without it. {INSTEAD}"
                )

    def init(self, path: str) -> None:
        self.was_mounted = True
        self._on_ready(len(self._listing))

    def getattr(self, path: str, handle: int | None = None) -> dict[str, int]:
        if path.rstrip("/") in self._folders:
            return self._status | {"st_mode": stat.S_IFDIR | 0o555}
        size = int(self._listing.sizes[self._number(path)])
        sizes = {"st_size": size, "st_blocks": -(-size // 512)}
        return self._status | sizes | {"st_mode": stat.S_IFREG | 0o444}

    def readdir(self, path: str, handle: int) -> list[tuple[str, dict[str, int], int]]:
        """Each name with its kind, so that `os.scandir` need not ask about every file."""
        inside = {".": None, "..": None} | self._folders[path.rstrip("/")]
        return [
            (name, {"st_mode": stat.S_IFDIR if number is None else stat.S_IFREG}, 0)
            for name, number in inside.items()
        ]

    def open(self, path: str, flags: int) -> int:
        handle = next(self._handles)
        self._open[handle] = CachingReader(self._session, self._listing.file(self._number(path)))
        return handle

    def read(self, path: str, size: int, offset: int, handle: int) -> bytes:
        try:
            return self._open[handle].read(offset, offset + size).tobytes()
        except ForebayError as error:
            log.error("%s", error)  # The reading program gets only an errno.
            raise OSError(errno.EIO, path) from None

    def release(self, path: str, handle: int) -> None:
        self._open.pop(handle).close()

    def _number(self, path: str) -> int:
        folder, _, name = path.rpartition("/")
        if (number := self._folders.get(folder, {}).get(name)) is None:
            raise OSError(errno.ENOENT, path)
        return number

    def _add(self, name: str, number: int) -> bool:
        """Add a file. False for a name that no disk allows, such as `a` beside `a/b`."""
        parts = [part for part in name.split("/") if part not in ("", ".")]  # As in a path.
        if not parts or ".." in parts:
            return False
        *above, last = parts
        folder = ""
        for part in above:
            if self._folders[folder].setdefault(part, None) is not None:
                return False
            folder = f"{folder}/{part}"
            self._folders.setdefault(folder, {})
        return self._folders[folder].setdefault(last, number) == number
