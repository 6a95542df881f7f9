"""Group a tar's members into samples."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from forebay._errors import FormatError
from forebay.fetch.tape import Tape
from forebay.formats.webdataset.values import LONGEST_INTEGER, integer, is_integer
from forebay.storage.archives.tars import RECORD, TarEntry, follow_links, walk
from forebay.storage.files import decode
from forebay.storage.patterns import is_junk

# Where a member's data starts, its size, and its value if it is an integer field that holds one.
Extent: TypeAlias = tuple[int, int, int | None]
UNRESOLVED: Extent = (-1, 0, None)  # A link, which only a walk through the whole tar can follow.


class TarSample(NamedTuple):
    """A sample's key, and where in the tar its members are."""

    key: bytes
    block: int
    header: int  # Where the header of its first member is.
    fields: dict[str, Extent]


@dataclass(frozen=True)
class MemberRule:
    """Which members count, and where their keys end."""

    last_dot: bool = False
    fields: tuple[str, ...] | None = None

    def __repr__(self) -> str:
        """This text is in the names of cache entries, so changing it makes them all again."""
        return f"Rule(last_dot={self.last_dot!r}, fields={self.fields!r})"

    def split(self, name: bytes) -> tuple[bytes, str] | None:
        """A member's key and field, or None if it belongs to no sample."""
        dot = (name.rfind if self.last_dot else name.find)(b".", name.rfind(b"/") + 1)
        top = name.partition(b"/")[0]
        if dot < 0 or is_junk(decode(name)) or (top.startswith(b"__") and top.endswith(b"__")):
            return None
        field = decode(name[dot + 1 :]).lower()
        return (name[:dot], field) if self.fields is None or field in self.fields else None


class _FieldMember(NamedTuple):
    """A member of a tar that is one field of a sample."""

    key: bytes
    field: str
    block: int
    header: int
    extent: Extent


def runs(
    tape: Tape,
    rule: MemberRule,
    at: int = 0,
    wanted: Iterable[str] = (),
    data: dict[int, memoryview] | None = None,
) -> Iterator[TarSample]:
    """Each run of neighbours with one key, which may be only a part of a sample.

    The bytes of the `wanted` fields are put in `data`, by their starts, as the tape passes them.
    """

    def members() -> Iterator[_FieldMember]:
        for entry in walk(tape.read, tape.file.url, at):
            if named := rule.split(entry.name):
                block = tape.chunk_of(entry.start - RECORD)
                extent = _extent(tape, entry, named[1])
                if data is not None and named[1] in wanted:
                    data[entry.start] = tape.read(entry.start, entry.start + entry.size)
                yield _FieldMember(*named, block, entry.header, extent)

    return _runs(members(), tape.file.url)


def whole_samples(tape: Tape, rule: MemberRule, passed: Callable[[int], object]) -> list[TarSample]:
    """All of a tar's samples, however far apart their members are, in the order that they begin."""
    url = tape.file.url
    entries = []
    blocks = []
    extents = {}
    for entry in walk(tape.read, url):
        passed(1)
        entries.append(entry)
        blocks.append(tape.chunk_of(entry.start - RECORD))
        extents[entry.start] = _extent(tape, entry, decode(entry.name).lower())

    def members() -> Iterator[_FieldMember]:
        for entry, block in zip(follow_links(entries), blocks, strict=True):
            if named := rule.split(entry.name):
                if entry.link is not None:
                    raise FormatError(
                        f"{url}/{decode(entry.name)} is a link to a file outside the tar. "
                        "Make the tar again with `tar -h`."
                    )
                yield _FieldMember(*named, block, entry.header, extents[entry.start])

    samples: list[TarSample] = []
    latest: dict[bytes, TarSample] = {}
    for run in _runs(members(), url):
        earlier = latest.get(run.key)
        if earlier is not None and earlier.fields.keys().isdisjoint(run.fields):
            earlier.fields.update(run.fields)
        else:  # A key may come again, as it does in tars that were joined.
            samples.append(run)
            latest[run.key] = run
    return samples


def _extent(tape: Tape, entry: TarEntry, field: str) -> Extent:
    if entry.link is not None:
        return UNRESOLVED
    if entry.size <= LONGEST_INTEGER and is_integer(field):
        return entry.start, entry.size, integer(tape.read(entry.start, entry.start + entry.size))
    return entry.start, entry.size, None


def _runs(members: Iterable[_FieldMember], url: str) -> Iterator[TarSample]:
    run = None
    for key, field, block, header, extent in members:
        if run is None or key != run.key:
            if run is not None:
                yield run
            run = TarSample(key, block, header, {})
        if field in run.fields:
            raise FormatError(
                f"{url} holds {decode(key)}.{field} twice in one sample. Rename or remove one."
            )
        run.fields[field] = extent
    if run is not None:
        yield run
