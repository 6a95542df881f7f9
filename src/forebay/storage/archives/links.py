"""Follow the links among an archive's members, as a disk would if the archive were unpacked."""

import itertools
import posixpath
from collections.abc import Iterator, Mapping

from forebay._errors import FormatError
from forebay.storage.archives.contents import ArchiveMembers

MOST_HOPS = 40  # The most hops from a link to its file, as on Linux.
DEEPEST = 256  # The most levels of folders within folders.
MOST_ADDED = 10_000_000  # Links to folders of links can multiply a few members without bound.


def link_target(name: bytes, path: bytes) -> bytes:
    """The member that a symbolic link called `name` points to. The top folder is `.`."""
    return posixpath.normpath(posixpath.join(posixpath.dirname(name), path))


def follow_links(
    url: str, contents: ArchiveMembers, targets: Mapping[bytes, bytes]
) -> ArchiveMembers:
    """Replace each link by the file or files that it leads to. One that leads nowhere stays."""
    rows = {name: at for at, name in enumerate(contents.names)}
    children: dict[bytes, dict[bytes, None]] = {}  # Each folder's names, in order.
    for name in contents.names:
        while name:
            name, _, last = name.rpartition(b"/")
            children.setdefault(name, {})[last] = None

    steps = itertools.count()

    def resolve(path: bytes) -> bytes:
        """The path with no link in it. A circle of links gives back one of them."""
        for _ in range(MOST_HOPS):
            parts = path.split(b"/")
            starts = (b"/".join(parts[: at + 1]) for at in range(len(parts)))
            if (link := next((start for start in starts if start in targets), None)) is None:
                break
            path = posixpath.normpath(targets[link] + path[len(link) :])
        return b"" if path == b"." else path

    def files(name: bytes, member: bytes, above: frozenset[bytes]) -> Iterator[tuple[bytes, int]]:
        """The names and rows of what `member` stands for, when it is reached as `name`."""
        if next(steps) > MOST_ADDED:
            raise FormatError(
                f"{url} has links to folders that stand for over {MOST_ADDED:,} names, which is "
                "the limit. If you trust it, unpack the archive first."
            )
        real = resolve(member) if member in targets else member
        if real in children and real not in rows:
            if real not in above and len(above) < DEEPEST:  # Otherwise it is a loop.
                for child in children[real]:
                    inner = posixpath.join(real, child)
                    yield from files(name + b"/" + child, inner, above | {real})
        else:
            yield name, rows.get(real, rows[member])

    found: dict[bytes, int] = {}
    for name, at in rows.items():
        if name not in targets:
            found[name] = at
            continue
        parts = name.split(b"/")
        above = frozenset(b"/".join(parts[:depth]) for depth in range(len(parts)))
        for reached, row in files(name, name, above):
            found.setdefault(reached, row)
    linked = frozenset(name for name in found if name in targets or name not in rows)
    return ArchiveMembers(list(found), contents.table[list(found.values())], linked)
