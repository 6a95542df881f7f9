"""Which files are archives, and which of an archive's members belong to a source."""

import os
import posixpath
import re
from array import array
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from forebay._errors import FormatError, SourceError
from forebay.storage.compression import MAX_EXPANSION, SUFFIXES, with_compressed
from forebay.storage.files import DEFLATED, MEMBER_NUMBERS, WEB, File, Place, decode
from forebay.storage.patterns import GLOB, PathFilter, expand_braces

_SHORT_SUFFIXES = (".tgz", ".tbz2", ".txz", ".tzst")
TARS = (*with_compressed([".tar"]), *_SHORT_SUFFIXES)
ARCHIVES = (".zip", *TARS)

# Kinds of member that cannot be read. They matter only to a source that takes them.
LINK, ENCRYPTED, OTHER_METHOD, TOO_DENSE = range(DEFLATED + 1, DEFLATED + 5)
_REFUSALS = {
    LINK: "is a link to nothing in the archive. Make the archive again with the files that its "
    "links point to (`tar -h`, or `zip` without `-y`), or name a folder or pattern without it.",
    ENCRYPTED: "is encrypted. Make the archive again without a password.",
    OTHER_METHOD: "is neither stored nor deflated. Make the archive again with `zip -r`.",
    TOO_DENSE: f"expands to more than {MAX_EXPANSION} times its size, which is the limit for "
    "compressed files. If you trust it, unpack the archive first.",
}
_LEADING = re.compile(rb"(\.{0,2}/)*")


class ArchiveMembers(NamedTuple):
    """An archive's members."""

    names: list[bytes]
    table: NDArray[np.int64]  # For each, its size and then the numbers of its `Member`.
    # The names that stand for a link in a zip, or for a file in a folder that a link leads to.
    linked: frozenset[bytes] = frozenset()


def tabulate(members: Iterable[tuple[bytes, tuple[int, ...]]]) -> ArchiveMembers:
    """Make the table of members. Of several with one name the last counts, as in unpacking."""
    rows = {}
    numbers = array("q")
    for at, (name, row) in enumerate(members):
        rows[name] = at
        numbers.extend(row)
    table = np.frombuffer(numbers, np.int64).reshape(-1, 1 + MEMBER_NUMBERS)
    return ArchiveMembers(list(rows), table[list(rows.values())])


def without_links(contents: ArchiveMembers, followed: bool) -> ArchiveMembers:
    """Drop the links that lead to nothing in the archive, and with `followed` the `linked` too."""
    kept = contents.table[:, 1] != LINK
    if followed and contents.linked:
        kept &= [name not in contents.linked for name in contents.names]
    rows = np.flatnonzero(kept)
    return ArchiveMembers([contents.names[at] for at in rows.tolist()], contents.table[rows])


def tidy(name: bytes) -> bytes:
    """A member's name without the `./` or `/` that some tools put first."""
    return _LEADING.sub(b"", name, 1) if name.startswith((b".", b"/")) else name


def bare(place: Place, key: str) -> str:
    """A key without its query."""
    return key.partition("?")[0] if place.scheme in WEB else key


def suffix(place: Place, key: str) -> str | None:
    """The ending that makes this the name of an archive."""
    name = bare(place, key).lower()
    return next((ending for ending in ARCHIVES if name.endswith(ending)), None)


def is_named_as_compressed(tar: File) -> bool:
    """Whether a tar's name says that it is compressed. Only its first bytes tell for certain."""
    return bare(tar.place, tar.key).lower().endswith((*SUFFIXES, *_SHORT_SUFFIXES))


def common_folder(names: Iterable[str]) -> str:
    """The folder that all of these files lie under: "" or ending in "/"."""
    shared = os.path.commonpath(
        list({f"/{name}".rpartition("/")[0] or "/" for name in names}) or ["/"]
    )
    return f"{shared}/".lstrip("/")


def archives_above(place: Place, key: str) -> Iterator[tuple[str, str]]:
    """Each way to read a key such as `data.zip/train` as an archive's key and a path in it."""
    path = bare(place, key)
    parts = path.split("/")
    for at in range(1, len(parts)):
        if suffix(place, parts[at - 1]):
            yield "/".join(parts[:at]) + key[len(path) :], "/".join(parts[at:])


def select(
    url: str, contents: ArchiveMembers, inner: str, wanted: tuple[str, ...] | None
) -> tuple[list[int], str]:
    """The members that `inner` stands for: a file, a folder or a pattern, as outside an archive.

    Gives their numbers, and the folder that their names are relative to: "" or ending in "/".
    """
    names = list(map(decode, contents.names))
    parts = inner.split("/") if inner else []

    def refusal(at: int) -> FormatError:
        return FormatError(f"{url}/{names[at]} {_REFUSALS[contents.table[at, 1]]}")

    def under(folder: str, takes: PathFilter) -> list[int]:
        skip = len(folder)
        # A link out of the archive whose name has no ending may stand for a folder of samples.
        for at in np.flatnonzero(contents.table[:, 1] == LINK).tolist():
            last = posixpath.basename(names[at])
            may_be_folder = "." not in last and not last.isupper()  # LICENSE is no folder.
            if may_be_folder and names[at].startswith(folder) and takes(names[at][skip:], True):
                raise refusal(at)
        return [
            at for at, name in enumerate(names) if name.startswith(folder) and takes(name[skip:])
        ]

    fixed = len(parts)
    while fixed and _is_pattern(parts[:fixed], names):
        fixed -= 1
    base = "".join(f"{part}/" for part in parts[:fixed])
    if inner and inner in names:
        rows = [names.index(inner)]
        base = inner[: inner.rfind("/") + 1]
    elif fixed == len(parts):
        rows = under(base, PathFilter(wanted))
    else:
        rows = []
        numbers = {name: at for at, name in enumerate(names)}
        first_pattern: dict[int, str] = {}  # Of those that give a member.
        for rest in expand_braces("/".join(parts[fixed:])):
            if base + rest in numbers:
                found = [numbers[base + rest]]
            elif GLOB.search(rest):
                found = under(base, PathFilter(wanted, tuple(rest.split("/"))))
            elif not (found := under(f"{base}{rest}/", PathFilter(wanted))):
                message = f"found no file at {url}/{base}{rest}. Check its spelling."
                raise SourceError(message, out_of_reach=True)
            rows += [at for at in found if first_pattern.setdefault(at, rest) == rest]
    for at in np.array(rows, np.int64)[contents.table[rows, 1] > DEFLATED].tolist():
        raise refusal(at)
    return rows, base


def wrapper(names: list[str]) -> str:
    """The folders that hold everything, such as `pets/` in `pets/cat/1.jpg` and `pets/dog/2.jpg`.

    The last folder above the files is never one of them: it may be an only class.
    """
    folders = [folder.split("/")[:-1] for folder in {n[: n.rfind("/") + 1] for n in names}]
    common = posixpath.commonprefix(folders)
    return "".join(f"{part}/" for part in common[: max(map(len, folders)) - 1])


def _is_pattern(parts: list[str], names: list[str]) -> bool:
    """Whether a path is a pattern. The name of a real folder, such as `[a]`, is not one."""
    path = "/".join(parts) + "/"
    odd = GLOB.search(path) or "{" in path
    return bool(odd) and not any(name.startswith(path) for name in names)
