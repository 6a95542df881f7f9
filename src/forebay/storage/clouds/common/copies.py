"""Keep whole files in unnamed temporary files, where a store cannot send a part of one."""

import tempfile
import threading
from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import IO

from forebay._errors import FormatError
from forebay._kept import Kept
from forebay.storage.clouds.common.base import FileVersion
from forebay.storage.compression import Codec, Inflater
from forebay.storage.faults import Fault

KEPT_COPIES = 32  # Each copy holds a file descriptor.
_NOTHING = FileVersion("", -1, "")


class WholeCopy:
    """A temporary file that holds one version of one file. Hold `lock` to fill or read it."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.held = _NOTHING

    @cached_property
    def _file(self) -> IO[bytes]:
        return tempfile.TemporaryFile()

    def fill(self, pieces: Iterable[bytes], key: str, version: str) -> None:
        self.held = _NOTHING
        try:
            self._file.seek(0)
            self._file.writelines(pieces)
            self._file.flush()
        except OSError as error:
            raise Fault(
                f"the server only sends it whole, and saving it failed ({error.strerror})",
                "Point TMPDIR at a disk with room.",
            ) from None
        except Fault:
            self._file.truncate(0)
            raise
        self.held = FileVersion(key, self._file.tell(), version)

    def read(self, start: int, stop: int) -> bytes:
        self._file.seek(start)
        return self._file.read(stop - start)


class WholeCopies(Kept):
    """The copies of the files that were used last, by their keys."""

    def __init__(self) -> None:
        super().__init__(most_items=KEPT_COPIES)
        self._lock = threading.Lock()

    def of(self, key: str) -> WholeCopy:
        """The file's copy, which may be empty or of another version."""
        with self._lock:
            copy = self.get(key) or WholeCopy()
            self.put(key, copy)
            return copy


def unpacked(pieces: Iterable[bytes], codec: Codec) -> Iterator[bytes]:
    """Undo a Content-Encoding, within the limit on expansion."""
    inflater = Inflater(codec, "its Content-Encoding")
    try:
        for piece in pieces:
            yield from inflater.feed(piece)
        inflater.finish()
    except FormatError as error:
        cause, _, fix = str(error).rpartition(". ")
        raise Fault(cause, fix) from None
