"""Walk a tar's headers. `tarfile` takes ten times as long, and cannot start in the middle."""

import zlib
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple, TypeAlias

from forebay._errors import FormatError
from forebay.storage.archives.contents import tidy
from forebay.storage.archives.links import link_target

RECORD = 512
LONGEST_NOTE = 16 << 20  # A long name, or the extended header of one member.
LONGEST_BLOCK = 1 << 20  # A tar is written in blocks, of 10 KB unless `tar -b` says otherwise.
MOST_LINKS = 8  # The most hops from a link to its file.

Read: TypeAlias = Callable[[int, int], memoryview]  # Gives fewer bytes where the tar ends.

_ZEROS = bytes(RECORD)
_FILES = (ord("0"), ord("7"), 0)  # A file, a contiguous one, and a file in the oldest format.
_HARD_LINK = ord("1")
_SOFT_LINK = ord("2")
_WITHOUT_DATA = b"123456"
_LONG_NAMES = {ord("L"): b"path", ord("K"): b"linkpath"}
_EXTENDED = b"xX"
_SPARSE = ord("S")


class TarEntry(NamedTuple):
    """A file or a link in a tar, and where its data is."""

    name: bytes
    header: int  # The offset of its first header, from which `walk` can start.
    start: int
    size: int
    link: bytes | None = None  # The name that it points to.
    is_hard_link: bool = False


def walk(read: Read, url: str, at: int = 0) -> Iterator[TarEntry]:
    """The files and links from the header at `at` on. Tars that were joined are read through."""
    first = at
    zeros = 0  # How many records of zeros came in a row. Two are the end mark.
    notes: dict[bytes, bytes] = {}
    while len(header := bytes(read(at, at + RECORD))) == RECORD:
        start = at + RECORD
        if header == _ZEROS:
            zeros += 1
            at = first = start
            continue
        if not is_header(header):
            if first > zeros * RECORD and zeros >= 2 and _is_padding(read, at):
                return
            raise _not_a_header(url, at)
        zeros = 0
        kind = header[156]
        try:
            size = int(notes[b"size"]) if b"size" in notes else _number(header[124:136])
            if size < 0:
                raise ValueError
            if kind in _EXTENDED or kind in _LONG_NAMES:
                size = _number(header[124:136])
                notes |= _notes(kind, bytes(read(start, start + min(size, LONGEST_NOTE))))
                at = start + size + -size % RECORD
                continue
        except ValueError:
            raise _not_a_header(url, at) from None
        name = notes.get(b"path") or _name(header)
        if kind == _SPARSE or b"GNU.sparse.size" in notes or b"GNU.sparse.major" in notes:
            raise FormatError(f"{url} holds a sparse file. Make it again without `tar --sparse`.")
        if kind in _FILES and not name.endswith(b"/"):
            yield TarEntry(tidy(name), first, start, size)
        elif kind in (_HARD_LINK, _SOFT_LINK):
            target = notes.get(b"linkpath") or header[157:257].partition(b"\0")[0]
            target = link_target(tidy(name), target) if kind == _SOFT_LINK else tidy(target)
            yield TarEntry(tidy(name), first, start, 0, target, kind == _HARD_LINK)
        at = first = start if kind in _WITHOUT_DATA else start + size + -size % RECORD
        if notes:
            notes = {}
    if not zeros:
        raise _not_a_header(url, at) if at == 0 and header else cut_short(url)


def follow_links(entries: Iterable[TarEntry]) -> list[TarEntry]:
    """Give each link the data of its file. One that leads to no file in the tar stays a link."""
    found = list(entries)
    links = [at for at, entry in enumerate(found) if entry.link is not None]
    if not links:
        return found
    named: dict[bytes | None, TarEntry] = {}
    for at, entry in enumerate(found):
        # As in unpacking, a later member of the same name does not change a hard link's data.
        if entry.is_hard_link and entry.link in named:
            found[at] = _with_data_of(named[entry.link], entry)
        named[entry.name] = found[at]
    for at in links:
        target = found[at]
        for _ in range(MOST_LINKS):
            target = target if target.link is None else named.get(target.link, target)
        found[at] = _with_data_of(target, found[at])
    return found


def _with_data_of(target: TarEntry, link: TarEntry) -> TarEntry:
    return link._replace(start=target.start, size=target.size, link=target.link)


def is_header(record: bytes) -> bool:
    # Adler-32 adds bytes up, and faster than `sum`. Half a record cannot overflow it.
    total = (zlib.adler32(record[:256]) & 0xFFFF) + (zlib.adler32(record[256:]) & 0xFFFF) - 2
    stated = record[148:156]
    try:
        return _number(stated) == total - sum(stated) + 8 * ord(" ")
    except ValueError:
        return False


def cut_short(url: str) -> FormatError:
    return FormatError(f"{url} is cut short: the tar ends early. Replace the file.")


def _is_padding(read: Read, at: int) -> bool:
    """Whether what follows an end mark only fills the last block, which any bytes may do.

    If members and another end mark follow, the zeros were a hole in a damaged tar.
    """
    rest = bytes(read(at, at + LONGEST_BLOCK))
    records = (rest[start : start + RECORD] for start in range(0, len(rest) - RECORD, RECORD))
    goes_on = rest.endswith(2 * _ZEROS) and any(map(is_header, records))
    return len(rest) < LONGEST_BLOCK and not goes_on


def _name(header: bytes) -> bytes:
    name = header[:100].partition(b"\0")[0]
    if header[345] and header[257:263] == b"ustar\0":  # GNU's format keeps times there instead.
        return header[345:500].partition(b"\0")[0] + b"/" + name
    return name


def _number(field: bytes) -> int:
    if field[0] == 0x80:  # Too large for octal.
        return int.from_bytes(field[1:])
    return int(field.partition(b"\0")[0].strip() or b"0", 8)


def _notes(kind: int, data: bytes) -> dict[bytes, bytes]:
    """What a record says about the member after it."""
    if kind in _LONG_NAMES:
        return {_LONG_NAMES[kind]: data.partition(b"\0")[0]}
    notes = {}
    at = 0
    while at < len(data) and data[at]:  # Each is "LENGTH KEY=VALUE\n".
        space = data.index(b" ", at)
        if (at := at + int(data[at:space])) <= space:
            raise ValueError
        key, _, value = data[space + 1 : at - 1].partition(b"=")
        notes[key] = value
    return notes


def _not_a_header(url: str, at: int) -> FormatError:
    return FormatError(
        f"{url} is damaged or is not a tar archive: it has no valid header at byte {at:,}. "
        "Replace the file."
    )
