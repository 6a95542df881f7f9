"""Read a zip's directory, and unpack a member's bytes."""

import re
import stat
import struct
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from zlib_ng import zlib_ng as zlib  # Inflates twice as fast as zlib, and sums ten times.

from forebay._errors import FormatError, SampleError
from forebay.storage.archives import contents as archives
from forebay.storage.archives.links import follow_links, link_target
from forebay.storage.compression import FREE_EXPANSION, MAX_EXPANSION
from forebay.storage.files import DEFLATED, STORED, File, Member, encode
from forebay.storage.ranges import DirectReader, Range, SeekableFile

HEADER = struct.Struct("<4s22xHH")  # A member's own: a mark, and the lengths of what follows it.
LONGEST_HEADER = HEADER.size + 2 * 0xFFFF
TAIL_BYTES = 1 << 17  # Holds the end records whatever the comment, and a small directory too.
LONGEST_PATH = 4096
_ENCRYPTED_FLAG = 1
_UTF8_FLAG = 1 << 11
_BACKSLASH_AFTER_ASCII = re.compile(rb"(?<![\x80-\xff])\\")
_SHIFT_JIS_PAIR = re.compile(rb"[\x81-\x9f\xe0-\xfc].")


class DamagedMember(FormatError, SampleError):
    """The other members may be sound, so one that is a whole sample can be skipped."""


def read_directory(
    file: File, read: Callable[[Sequence[Range]], list[bytes]]
) -> archives.ArchiveMembers:
    import zipfile

    reader = DirectReader(file.size, read)
    reader.hold([(max(0, file.size - TAIL_BYTES), file.size)])  # zipfile reads it in many parts.
    try:
        with zipfile.ZipFile(SeekableFile(reader)) as archive:
            infos = archive.infolist()
            contents = archives.tabulate(_members(file, infos, archive.start_dir))
    except (zipfile.BadZipFile, NotImplementedError, OverflowError, ValueError) as error:
        raise FormatError(
            f"{file.url} is cut short, damaged or not a zip archive ({error}). Replace the file."
        ) from None
    links = {info.header_offset for info in infos if stat.S_ISLNK(info.external_attr >> 16)}
    return _with_links_followed(file, contents, links, reader) if links else contents


def _with_links_followed(
    file: File, contents: archives.ArchiveMembers, starts: set[int], reader: DirectReader
) -> archives.ArchiveMembers:
    """In a zip, a link is a member whose data is the path that it points to."""
    links = {}
    for at in np.flatnonzero(np.isin(contents.table[:, 2], list(starts))).tolist():
        size, *numbers = contents.table[at].tolist()
        member = Member(file, *numbers)
        contents.table[at, 1] = archives.LINK
        if member.kind in (STORED, DEFLATED) and max(size, member.packed) <= LONGEST_PATH:
            links[contents.names[at]] = file._replace(size=size), member
    records = reader.fetch([(member.start, member.stop) for _, member in links.values()])
    targets = {
        name: link_target(name, bytes(unpack(*link, record)))
        for (name, link), record in zip(links.items(), records, strict=True)
    }
    return follow_links(file.url, contents, targets)


def header_size(file: File, member: Member, record: bytes | memoryview) -> int:
    """Where a member's data begins, given the bytes from its header on."""
    mark, name, extra = HEADER.unpack_from(record)
    size: int = HEADER.size + name + extra
    if mark != b"PK\3\4" or member.start + size + member.packed > member.stop:
        raise damaged(file, "its header is not where the directory says")
    return size


def unpack(file: File, member: Member, record: bytes | memoryview) -> bytes | memoryview:
    """A whole member, checked, given the bytes from its header on."""
    start = header_size(file, member, record)
    data: bytes | memoryview = memoryview(record)[start : start + member.packed]
    if member.kind == DEFLATED:
        try:
            data = zlib.decompressobj(-zlib.MAX_WBITS).decompress(data, file.size + 1)
        except zlib.error as error:
            raise damaged(file, str(error)) from None
    if len(data) != file.size:
        raise wrong_size(file)
    if zlib.crc32(data) != member.crc:
        raise damaged(file, "its checksum does not match")
    return data


def wrong_size(file: File) -> FormatError:
    return damaged(file, f"it does not expand to the {file.size:,} bytes that the archive states")


def damaged(file: File, why: str) -> FormatError:
    error = FormatError if file.member is None else DamagedMember
    return error(f"{file.url} is damaged: {why}. Replace the archive.")


def _members(file: File, infos: list[Any], end: int) -> Iterator[tuple[bytes, tuple[int, ...]]]:
    starts = sorted(info.header_offset for info in infos)
    following = dict(zip(starts, [*starts[1:], end], strict=False))
    if len(following) < len(infos) or min(starts, default=0) < 0:
        raise damaged(file, "its members overlap")
    names = _with_slashes(list(map(_stored_name, infos)))
    for info, name in zip(infos, map(archives.tidy, names), strict=True):
        start = info.header_offset
        packed = info.compress_size
        if start + HEADER.size + packed > following[start]:
            raise damaged(file, "its members overlap")
        if name and not name.endswith(b"/"):
            stop = min(following[start], start + LONGEST_HEADER + packed)
            yield name, (info.file_size, _kind(file, info), start, stop, packed, info.CRC)


def is_text(name: bytes, encoding: str) -> bool:
    try:
        name.decode(encoding)
    except UnicodeError:
        return False
    return True


def _stored_name(info: Any) -> bytes:
    """Many tools write UTF-8 without saying so. As on a disk, a name is just its bytes."""
    text: str = info.orig_filename.partition("\0")[0]
    return encode(text) if info.flag_bits & _UTF8_FLAG else text.encode("cp437")


def _with_slashes(names: list[bytes]) -> list[bytes]:
    """Some Windows tools put a backslash after a folder's name.

    But in Shift JIS, GBK and Big5 the same byte can be the second half of a character.
    """
    plain = [name.replace(b"\\", b"/") for name in names]
    if plain == names:
        return names
    if any(b"/" in name for name in names):
        careful = [_BACKSLASH_AFTER_ASCII.sub(b"/", name) for name in names]
    elif _is_shift_jis([name for name in names if b"\\" in name]):
        careful = [_shift_jis_with_slashes(name) for name in names]
    else:
        return plain
    return [plain[at] if is_text(name, "utf-8") else careful[at] for at, name in enumerate(names)]


def _is_shift_jis(names: list[bytes]) -> bool:
    """Whether these are Japanese names that, read as such, are all in folders or all in none."""
    joined = b"\n".join(names)
    in_folders = {b"/" in _shift_jis_with_slashes(name) for name in names}
    only_pairs = _SHIFT_JIS_PAIR.sub(b"", joined).isascii()
    return only_pairs and is_text(joined, "cp932") and len(in_folders) == 1


def _shift_jis_with_slashes(name: bytes) -> bytes:
    characters = re.findall(_SHIFT_JIS_PAIR.pattern + b"|.", name, re.DOTALL)
    return b"".join(b"/" if each == b"\\" else each for each in characters)


def _kind(file: File, info: Any) -> int:
    if info.flag_bits & _ENCRYPTED_FLAG:
        return archives.ENCRYPTED
    if info.compress_type == 0:
        if info.file_size != info.compress_size:
            raise damaged(file, f"it gives two sizes for {info.filename}")
        return STORED
    if info.compress_type != zlib.DEFLATED:
        return archives.OTHER_METHOD
    dense = info.file_size > FREE_EXPANSION + MAX_EXPANSION * info.compress_size
    return archives.TOO_DENSE if dense else DEFLATED
