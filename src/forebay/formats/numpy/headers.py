"""Which arrays an npy or npz file holds, and where."""

import io
import json
import math
import pickle
import struct
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from tokenize import TokenError
from typing import IO, Any, NamedTuple

import numpy as np
from numpy.lib import format as npy

from forebay._errors import FormatError
from forebay.fetch.access import Access
from forebay.formats.expansion import check_expansion
from forebay.storage.files import File
from forebay.storage.ranges import SeekableFile

HEADER_BYTES = 4 << 10  # This much is read at once when looking for a header.
MOST_HEADER_BYTES = 1 << 20
_FAULTS = (
    *(ValueError, SyntaxError, TokenError, EOFError, OSError, NotImplementedError, RuntimeError),
    *(struct.error, zlib.error, zipfile.BadZipFile, pickle.UnpicklingError),
)


class StoredArray(NamedTuple):
    """One array of an npy or npz file: what its header says, and where its values are."""

    member: str | None  # The array's name in the zip, for an npz.
    start: int | None  # Where the values begin in the file, unless they are compressed.
    header: int  # The header's size.
    shape: tuple[int, ...]
    fortran: bool
    dtype: np.dtype[Any]
    size: int  # The bytes of the header and the values, once they are decompressed.

    @property
    def row_bytes(self) -> int:
        return math.prod(self.shape[1:]) * self.dtype.itemsize

    @property
    def in_place(self) -> bool:
        """Whether the values can be used as they are stored: neither compressed nor pickled."""
        return self.start is not None and not self.dtype.hasobject

    @property
    def whole(self) -> bool:
        """Whether the array must be read whole, since a run of its rows is not a run of bytes."""
        return self.dtype.hasobject or (self.fortran and math.prod(self.shape[1:]) > 1)


@contextmanager
def numpy_errors(file: File) -> Iterator[None]:
    try:
        yield
    except _FAULTS as error:
        raise FormatError(
            f"cannot read {file.url} as npy or npz: {str(error).rstrip('.') or 'it ends early'}. "
            "Check that it is in that format and was copied whole, or leave it out of the source."
        ) from None


def arrays(file: File, access: Access) -> dict[str, StoredArray]:
    def find() -> bytes:
        return json.dumps(list(_find(file, access))).encode()

    found = {}
    with numpy_errors(file):
        known = access.remember_remote(file, "numpy-headers-1", find)
        for member, start, size, text in json.loads(known):
            header = bytes.fromhex(text)
            start = None if start is None else start + len(header)
            array = StoredArray(member, start, len(header), *_parse(header), size)
            surplus = size - len(header) - math.prod(array.shape) * array.dtype.itemsize
            if min(array.shape, default=0) < 0:
                raise ValueError("its header is damaged")
            if surplus and not array.dtype.hasobject:  # Two calls of np.save on a file leave one.
                raise ValueError("it goes on after its array" if surplus > 0 else "it ends early")
            found["data" if member is None else member.removesuffix(".npy")] = array
    return found


def open_array(file: File, member: str | None, access: Access, buffer: int) -> IO[bytes]:
    """The array's header and values as a stream, decompressed if need be."""
    stream = io.BufferedReader(SeekableFile(access.reader(file)), buffer)
    return stream if member is None else zipfile.ZipFile(stream).open(member)


def _find(file: File, access: Access) -> Iterator[tuple[str | None, int | None, int, str]]:
    """Each array's member, its start if it is not compressed, its size and its header."""
    stream = open_array(file, None, access, HEADER_BYTES)
    is_zip = stream.read(2) == b"PK"
    stream.seek(0)
    if not is_zip:
        yield None, 0, file.size, _header(stream).hex()
        return
    archive = zipfile.ZipFile(stream)
    if not (members := [each for each in archive.infolist() if each.filename.endswith(".npy")]):
        raise ValueError("it holds no array")
    for member in members:
        start = None
        if member.compress_type == zipfile.ZIP_STORED:
            stream.seek(member.header_offset)
            start = member.header_offset + 30 + sum(struct.unpack("<26x2H", stream.read(30)))
            if start + member.file_size > file.size:
                raise EOFError
        elif member.compress_type != zipfile.ZIP_DEFLATED:  # Reading its header expands all of it.
            check_expansion(file.url, file.size, member.file_size)
        yield member.filename, start, member.file_size, _header(archive.open(member)).hex()


def _header(stream: IO[bytes]) -> bytes:
    version = npy.read_magic(stream)
    length = stream.read(2 if version[0] == 1 else 4)
    size = min(int.from_bytes(length, "little"), MOST_HEADER_BYTES)
    return npy.magic(*version) + length + stream.read(size)


def _parse(header: bytes) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    if header[6] == 3:  # Version 2 in UTF-8, for which NumPy has no public reader.
        text = header[12:].decode().encode("ascii", "backslashreplace")
        header = header[:8] + struct.pack("<I", len(text)) + text
    read = npy.read_array_header_1_0 if header[6] == 1 else npy.read_array_header_2_0
    return read(io.BytesIO(header[8:]), max_header_size=MOST_HEADER_BYTES)
