"""The one folder or file that a server may read. Every key goes through here to reach the disk."""

import errno
import os
import stat
from collections.abc import Iterator
from functools import partial
from typing import Any

import xxhash

from forebay._errors import SourceError
from forebay.storage.files import DETAIL, encode
from forebay.storage.local import find_local
from forebay.storage.redaction import redact_path
from forebay.storage.shares import is_listed, resolve_within

# Without O_NONBLOCK, opening a pipe would wait for a writer.
_FLAGS = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK


class Root:
    """What is shared. Keys begin with its name, so that an archive's URL keeps its ending."""

    def __init__(self, path: str) -> None:
        self.name = os.path.basename(path)
        self.real = os.path.realpath(path)
        if not self.name or self.real == "/":
            raise SourceError("cannot share the whole disk. Name the folder that has the data.")
        if not (os.path.isdir(path) or os.path.isfile(path)):
            raise SourceError(
                f"cannot share {redact_path(path)}: there is no such folder or file here."
            )
        # Another folder of this name, later served on this port, must not pass for this one.
        self._mark = xxhash.xxh3_64_hexdigest(encode(self.real))

    def tag(self, version: str) -> str:
        """A local file's version, as an ETag can spell it."""
        return f"{self._mark}-{version.replace(DETAIL, '~')}"

    def open(self, key: str) -> int:
        """A descriptor of a regular file inside the root."""
        parts = self._parts(key)
        try:
            descriptor = self._open_without_links(parts)
        except OSError as error:
            if error.errno != errno.ELOOP:
                raise
            inside = self._resolve(parts).removeprefix(self.real)
            descriptor = self._open_without_links(inside.split("/")[1:])
        if not stat.S_ISREG(os.fstat(descriptor).st_mode):
            os.close(descriptor)
            raise FileNotFoundError
        return descriptor

    def pages(self, key: str) -> Iterator[dict[str, Any]]:
        """A folder's files as (key, size, version), then the links left out or else an error."""
        key = key or self.name
        try:
            folder = self._resolve(self._parts(key))
        except FileNotFoundError:
            return
        if not os.path.isdir(folder):
            return
        links: list[str] = []
        try:
            for _, page in find_local(folder, partial(is_listed, self.real, folder, links)):
                files = [
                    (key + path[len(folder) :], size, self.tag(version))
                    for path, size, version in page.entries()
                ]
                yield {"files": files, "links": []}
        except SourceError as error:
            yield {"error": str(error), "denied": error.out_of_reach}
            return
        yield {
            "files": [],
            "links": [f"{key}/{link}" for link in links],
            "folder_links": [
                f"{key}/{link}" for link in links if os.path.isdir(f"{folder}/{link}")
            ],
        }

    def _parts(self, key: str) -> list[str]:
        name, *parts = key.split("/")
        if name != self.name or "\0" in key or {"", ".", ".."} & set(parts):
            raise FileNotFoundError
        return parts

    def _resolve(self, parts: list[str]) -> str:
        if (real := resolve_within(self.real, "/".join([self.real, *parts]))) is None:
            raise FileNotFoundError
        return real

    def _open_without_links(self, parts: list[str]) -> int:
        """Open a level at a time, so that a link made after any check cannot lead out."""
        descriptor = os.open(self.real, _FLAGS)
        for part in parts:
            try:
                inner = os.open(part, _FLAGS, dir_fd=descriptor)
            finally:
                os.close(descriptor)
            descriptor = inner
        return descriptor
