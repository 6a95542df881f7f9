"""Read one tar's samples block by block, without first reading all of it where that is safe."""

import marshal
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from itertools import groupby, takewhile
from typing import Any

import xxhash

from forebay._errors import FormatError
from forebay._progress import Progress
from forebay.fetch.access import Access
from forebay.fetch.inflated import CHUNK, chunk
from forebay.fetch.tape import WALK_AHEAD, Tape, contents_file
from forebay.fetch.tar_codecs import tar_codec
from forebay.formats.webdataset.samples import (
    UNRESOLVED,
    MemberRule,
    TarSample,
    runs,
    whole_samples,
)
from forebay.storage.archives.tars import RECORD, is_header
from forebay.storage.files import File, Span, encode

FORMAT = 2  # Entries of format 1 may lack members, so they are made again.
BLOCKS_AHEAD = 2  # Each lane reads its own tar, so a few chunks ahead fill the link.
# A compressed tar's end is out of reach. One of up to so many bytes is walked whole to find its
# fields, which takes a second or two. In a larger one, so many blocks show them.
COMPRESSED_WALK = 256 << 20
COMPRESSED_HEAD = 16
_END = -1

# A block's samples, and the bytes of their wanted fields by where those start.
TarBlock = tuple[list[TarSample], dict[int, memoryview]]


def count_blocks(size: int) -> int:
    """Block p holds the samples whose first member starts in the file's chunk p."""
    return max(1, -(-size // CHUNK))


class TarShard:
    """One tar of a WebDataset. What a walk through it finds is kept in the cache."""

    def __init__(self, file: File, rule: MemberRule, access: Access) -> None:
        self.file = file
        self._rule = rule
        self._access = access
        self._cache = access.session.cache

    def is_compressed(self, from_start: bool = True) -> bool:
        return tar_codec(self._access.session, self.file, from_start) is not None

    @property
    def _can_be_entered(self) -> bool:
        # What looks like a header may be in a tar within a member. That tar's members make no whole
        # samples, unless the field that holds it is passed over.
        return not self.is_compressed() and self._rule.fields is None

    def samples(self, passed: Callable[[int], object] = lambda _: None) -> list[TarSample]:
        """All the tar's samples, from a walk through its headers that is made once a machine."""

        def find() -> list[Any]:
            with self._tape(WALK_AHEAD) as tape:
                return list(map(tuple, whole_samples(tape, self._rule, passed)))

        self._access.check(self.file)
        return [TarSample(*each) for each in self._remembered("samples", find)]

    def rows(self) -> list[int]:
        """How many samples each block has."""

        def find() -> list[int]:
            counts = [0] * count_blocks(self.file.size)
            for sample in self.samples():
                counts[sample.block] += 1
            return counts

        return self._remembered("rows", find)

    def _remembered(self, what: str, find: Callable[[], list[Any]]) -> list[Any]:
        """What `find` gives, once a machine. An entry that `marshal` cannot load is made again."""
        name = self._name(what)
        known: list[Any] | None = self._cache.read_as(f"{self.file.id}-{name}", marshal.loads)
        if known is None:
            stored = self._access.remember(self.file, name, lambda: marshal.dumps(find()))
            known = marshal.loads(stored)
        return known

    def head(self, blocks: int = 1) -> list[TarSample]:
        """The runs of neighbours in the first blocks that have any."""
        with self._access.unchanged(self.file), self._tape() as tape:
            found = runs(tape, self._rule)
            if (first := next(found, None)) is None:
                return []
            return [first, *takewhile(lambda run: run.block < first.block + blocks, found)]

    def examples(self) -> list[TarSample]:
        """Whole samples that show the fields: the first few, if the tar's two ends agree."""
        last = count_blocks(self.file.size) - 1
        ends = {0, min(1, last), max(last - 1, 0), last} if self.file.size % RECORD == 0 else ()
        ticket = self._access.session.hint([chunk(self.file, number) for number in ends])
        try:
            return self._examples()
        finally:
            self._access.session.release([ticket])

    def _examples(self) -> list[TarSample]:
        file = self.file
        compressed = self.is_compressed()
        if compressed and file.size <= COMPRESSED_WALK:
            return self.samples()
        if not (head := self.head(COMPRESSED_HEAD if compressed else 1)):
            return []
        fields = head[0].fields.keys()
        # A tar that is sorted by ending begins with one field.
        if all(_is_whole(run, fields) for run in head) and (
            len(fields) > 1 if compressed else self._ends_with(fields)
        ):
            return head
        with Progress(f"Finding the fields of {file.url}", "members") as progress:
            return self.samples(progress.add)

    def blocks(self, first: int, fields: Collection[str], wanted: list[str]) -> Iterator[TarBlock]:
        """Stream the blocks while neighbours make whole samples. After that, use a full walk."""
        self._access.check(self.file)
        # The codec is found and remembered now, so that a resumed read skips the first chunk.
        self.is_compressed(from_start=first == 0)
        if not self._access.has_derived(self.file, self._name("samples")):
            for block in self._streamed(first, set(fields), wanted):
                yield block
                first += 1
        if first < count_blocks(self.file.size):
            yield from self._looked_up(first, wanted)

    def _streamed(self, first: int, fields: set[str], wanted: list[str]) -> Iterator[TarBlock]:
        """The blocks as the tar is read. They end early at a run that is not a whole sample."""
        file = self.file
        starts = f"{file.id}-{self._name('start', sorted(fields))}"
        noted = not self._can_be_entered
        known = self._cache.read(f"{starts}-{first}") if first and noted else None
        data: dict[int, memoryview] = {}
        with self._tape() as tape:
            block, at = self._enter(tape, first) if known is None else (first, int(known))
            found = iter(()) if at == _END else runs(tape, self._rule, at, wanted, data)
            self._access.check(file)
            run = next(found, None)
            for number in range(block, count_blocks(file.size)):
                samples = []
                while run is not None and run.block <= number:
                    if not _is_whole(run, fields):
                        return
                    samples.append(run)
                    run = next(found, None)
                self._access.check(file)
                kept = [sample.fields[name][0] for sample in samples for name in wanted]
                own = {start: data.pop(start) for start in kept}
                if noted and not self._cache.has(entry := f"{starts}-{number + 1}"):
                    self._cache.write(entry, [b"%d" % (_END if run is None else run.header)])
                if number >= first:
                    yield samples, own

    def _looked_up(self, first: int, wanted: list[str]) -> Iterator[TarBlock]:
        groups = {block: list(some) for block, some in groupby(self.samples(), lambda s: s.block)}
        begins = [some[0].header for some in groups.values()]
        ends = dict(zip(groups, [*begins[1:], 1 << 62], strict=False))
        contents = contents_file(self._access.session, self.file)
        with self._tape() as tape:
            for block in range(first, count_blocks(self.file.size)):
                self._access.check(self.file)
                samples = groups.pop(block, [])
                data = {}
                far = []
                extents = [
                    s.fields[name][:2] for s in samples for name in wanted if name in s.fields
                ]
                for start, size in sorted(extents):
                    if samples[0].header <= start < ends[block]:
                        data[start] = tape.read(start, start + size)
                    else:
                        far.append(Span(contents, start, start + size))
                for span, found in zip(far, self._access.read(far), strict=True):
                    data[span.start] = memoryview(found)
                yield samples, data

    def _ends_with(self, fields: Collection[str]) -> bool:
        """Whether the last members have no other fields, as they do in a tar sorted by ending."""
        file = self.file
        with self._tape() as tape, suppress(FormatError):  # What is wrong, a whole walk will say.
            if (at := _find_header(tape, max(0, file.size - CHUNK), file.size)) is not None:
                tail = runs(tape, self._rule, at)
                return all(name in fields for run in tail for name in run.fields)
        return False

    def _enter(self, tape: Tape, block: int) -> tuple[int, int]:
        """A block no later than this one and its first header, found without reading up to it."""
        back = 1
        while back < block and self._can_be_entered:
            if (at := _find_header(tape, (block - back) * CHUNK, block * CHUNK)) is not None:
                with suppress(FormatError):
                    found = runs(tape, self._rule, at)
                    # The first run may be the end of a sample.
                    if (run := next(found, None)) is not None and run.block < block:
                        return block, next((r.header for r in found if r.block >= block), _END)
            back *= 2
        return 0, 0

    def _tape(self, ahead: int = BLOCKS_AHEAD) -> Tape:
        return Tape(self._access.session, self.file, ahead)

    def _name(self, what: str, *options: object) -> str:
        digest = xxhash.xxh3_64_hexdigest(encode(repr((self._rule, options))))
        return f"webdataset{FORMAT}-{digest}-{what}"


def _find_header(tape: Tape, start: int, stop: int) -> int | None:
    places = range(start - start % RECORD, stop, RECORD)
    return next((at for at in places if is_header(bytes(tape.read(at, at + RECORD)))), None)


def _is_whole(run: TarSample, fields: Collection[str]) -> bool:
    return run.fields.keys() == fields and UNRESOLVED not in run.fields.values()
