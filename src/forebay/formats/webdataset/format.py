"""The fields of a set of tars, and their samples as rows."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from forebay._errors import FormatError
from forebay._progress import Progress
from forebay.fetch.access import Access
from forebay.fetch.inflated import CHUNK, chunk
from forebay.fetch.members import in_chunks
from forebay.fetch.ranged import part_sizes
from forebay.fetch.tape import contents_file
from forebay.fetch.tar_codecs import tar_codec
from forebay.formats.base import Column, Columns, Cut, Format, Opener, Rows, Stored
from forebay.formats.webdataset import dots, values
from forebay.formats.webdataset.samples import MemberRule, TarSample
from forebay.formats.webdataset.shard import FORMAT, TarShard
from forebay.order.hashing import Indices
from forebay.storage.archives.contents import TARS, is_named_as_compressed
from forebay.storage.archives.tars import RECORD
from forebay.storage.files import File, Span, decode
from forebay.storage.listing.listing import Listing, Strings

KEY = "__key__"
SMALL_DATASET = 8 << 20  # In a dataset this small, the fields are found from every sample.
MOST_FIELDS = 256
LEAST_LEFT = 16 << 10  # A smaller member is copied in less time than a file takes to open.
EXPANSION = 2  # A guess for compressed tars: media hardly shrinks, and text much more.
SEARCH_BYTES = 1 << 30  # This much is searched for a field that the first samples lack.
_DOT_ADVICE = 'If the dots are part of the names, pass key_dot="last"'


@dataclass(frozen=True)
class WebDatasets(Opener):
    """The options of `read_webdataset`."""

    fields: tuple[str, ...] | None = None  # The only members that count.
    key_dot: Literal["first", "last"] | None = None
    allow_pickle: bool = False
    optional: frozenset[str] = field(default=frozenset(), repr=False)  # Named by `fill_null`.

    name = "read_webdataset"
    extensions = TARS

    def open(
        self, listing: Listing, columns: Sequence[str] | None, access: Access
    ) -> "WebDatasetFormat":
        rule = MemberRule(self.key_dot == "last", self.fields)
        files = listing.all_files()
        small = listing.total_size <= SMALL_DATASET
        tars = [TarShard(file, rule, access) for file in files]
        if small:
            examples = [sample for each in access.each(TarShard.samples, tars) for sample in each]
        else:
            examples = next(filter(None, map(TarShard.examples, tars)), [])
        # A plain tar of such a size is most likely cut short, which is better said before training.
        # Only one is checked, since thousands may merely be compressed.
        odd = [file for file in files if file.size % RECORD and not is_named_as_compressed(file)]
        if odd and not (shard := TarShard(odd[0], rule, access)).is_compressed():
            shard.samples()
        if self.key_dot is None:
            self._check_dots(files, examples, small, access)
        fields = self._fields(files[0].url, examples)
        if self.fields is not None:
            absent = {name for name in self.fields if name not in fields}
            if not small:
                absent = _never_found(absent - self.optional, tars)
            fields = [name for name in self.fields if name not in absent]
        integers = [
            name
            for name in filter(values.is_integer, fields)
            if all(each.fields[name][2] is not None for each in examples if name in each.fields)
        ]
        shards = WebDatasetFormat(listing, rule, fields, integers, self.allow_pickle)
        shards.skims = not odd and all(
            file.place.local and not is_named_as_compressed(file) for file in files
        )
        if columns is not None:
            shards.columns = [name for name in columns if name in shards.columns]
        return shards

    def _check_dots(
        self, files: Sequence[File], examples: list[TarSample], small: bool, access: Access
    ) -> None:
        if self.fields is None:
            found = dots.doubtful(examples)
        else:
            # A member whose name has more dots would be passed over, as if it were another field.
            found = None
            with suppress(FormatError):  # What is wrong with other members does not matter.
                shards = [
                    TarShard(file, MemberRule(), access) for file in (files if small else files[:1])
                ]
                heads = access.each(TarShard.samples if small else TarShard.head, shards)
                found = dots.doubtful([sample for head in heads for sample in head], self.fields)
        if found is not None:
            key, name = found
            raise FormatError(
                f"{files[0].url}{' or a shard after it' * (len(files) > 1)} holds {key}.{name}, "
                f"which could be the field {name!r} of the sample {key!r}, or belong to a sample "
                f'with dots in its name. {_DOT_ADVICE}; if not, pass key_dot="first".'
            )

    def _fields(self, url: str, examples: list[TarSample]) -> list[str]:
        counts = Counter(name for sample in examples for name in sample.fields)
        if not counts:
            named = f" with any of the fields {list(self.fields)}" if self.fields else ""
            raise FormatError(
                f"found no sample{named} in {url}. A sample's members are named KEY.FIELD, such as "
                "0001.jpg and 0001.cls. For other tars use read_files or read_images."
            )
        if len(counts) > MOST_FIELDS:
            raise FormatError(
                f"{url} has over {MOST_FIELDS} different fields, such as {list(counts)[-1]!r}. "
                f"{_DOT_ADVICE}; otherwise name those that you need with columns=."
            )
        return list(counts)


def _never_found(names: set[str], tars: Sequence[TarShard]) -> set[str]:
    """Those of these fields that no sample has. A misspelled one would be None in every sample."""
    searched = 0
    with Progress(f"Looking for the fields {sorted(names)}", "shards", len(tars)) as progress:
        for tar in tars:
            if not names:
                break
            searched += tar.file.size
            if searched > SEARCH_BYTES:
                name = min(names)
                raise FormatError(
                    f"columns= names {name!r}, but the first samples of {tars[0].file.url} have no "
                    f"such field. Check its spelling. If only later samples have it, pass "
                    f"fill_null={{{name!r}: None}}, or another value for those that lack it."
                )
            names = names.difference(*(each.fields for each in tar.samples()))
            progress.add(1)
    return names


class WebDatasetFormat(Format):
    """Tars whose samples have the same fields. A block is the samples that begin in one chunk."""

    stored_name = "Shards"

    def __init__(
        self,
        listing: Listing,
        rule: MemberRule,
        fields: list[str],
        integers: list[str],
        pickles: bool,
    ) -> None:
        self.listing = listing
        self.columns = [KEY, *fields]
        self.fields = set(fields)
        self.integers = integers
        self._rule = rule
        self.signature = repr((FORMAT, rule, fields, integers, pickles))
        parsers = {name: values.parser(name, pickles) for name in fields if name not in integers}
        self.parser = parsers.get if any(parsers.values()) else None

    def cut(self, access: Access) -> list[Cut]:
        cuts = []
        for file in self.listing.all_files():
            factor = EXPANSION if is_named_as_compressed(file) else 1
            cuts.append(Cut(part_sizes(factor * file.size, factor * CHUNK), sequential=True))
        return cuts

    def blocks(self, file: int, first: int, access: Access) -> Iterator[Rows]:
        tar = self.file(file)
        stored = [name for name in self.columns if name != KEY and name not in self.integers]
        shard = TarShard(tar, self._rule, access)
        for samples, data in shard.blocks(first, self.fields, stored):
            held = {start: _left(access, tar, start, view) for start, view in data.items()}
            yield _TarRows(self, tar, samples, held, access)

    def count(self, file: int, access: Access) -> Sequence[int]:
        return TarShard(self.file(file), self._rule, access).rows()

    def index(self, file: int, access: Access) -> Rows:
        tar = self.file(file)
        return _TarRows(self, tar, TarShard(tar, self._rule, access).samples(), {}, access)


class _TarRows(Rows):
    """Samples of one tar.

    `data` maps a member's start to its bytes or its span. Other members are left in the tar.
    """

    def __init__(
        self,
        shards: WebDatasetFormat,
        tar: File,
        samples: list[TarSample],
        data: dict[int, Span | memoryview],
        access: Access,
    ) -> None:
        for sample in samples:
            if not sample.fields.keys() <= shards.fields:
                raise _new_field(tar, sample, shards.fields)
        self._columns = shards.columns
        self._data = data
        self._contents = contents_file(access.session, tar)
        self._keys = Strings([sample.key for sample in samples])
        self._numbers: dict[str, Indices] = {}
        self._extents: dict[str, Indices] = {}
        for name in shards.columns:
            if name in shards.integers:
                self._numbers[name] = _integers(tar, samples, name)
            elif name != KEY:
                extents = [sample.fields.get(name, (-1, 0))[:2] for sample in samples]
                self._extents[name] = np.array(extents, np.int64).reshape(-1, 2)
        held = sum(len(each) for each in data.values() if isinstance(each, memoryview))
        self.nbytes = held + len(self._keys.buffer) + 16 * len(samples) * len(shards.columns)

    def __len__(self) -> int:
        return len(self._keys)

    def take(self, rows: Indices) -> Columns:
        return {name: self._column(name, rows) for name in self._columns}

    def _column(self, name: str, rows: Indices) -> Column:
        if name == KEY:
            return self._keys.take(rows)
        if name in self._numbers:
            return self._numbers[name][rows]
        return Stored(self._member(*extent) for extent in self._extents[name][rows].tolist())

    def _member(self, start: int, size: int) -> Any:
        if (found := self._data.get(start)) is None:
            return None if start < 0 else Span(self._contents, start, start + size)
        return found if isinstance(found, Span) else found.tobytes()


def _left(access: Access, tar: File, start: int, data: memoryview) -> Span | memoryview:
    """Where a member is, if a worker gets it from there more cheaply than it could be sent."""
    span = Span(tar, start, start + len(data))
    if span.size < LEAST_LEFT or tar_codec(access.session, tar) or tar.member is not None:
        return data
    if tar.place.local:
        return span
    if not in_chunks(access.session, span):
        return data
    if span.stop <= (first := chunk(tar, start // CHUNK)).stop:  # The walk has verified it.
        return span._replace(within=first)
    return span._replace(file=contents_file(access.session, tar))


def _integers(tar: File, samples: list[TarSample], name: str) -> Indices:
    extents = [sample.fields.get(name) for sample in samples]
    numbers = [0 if extent is None else extent[2] for extent in extents]
    if None in numbers:
        raise FormatError(
            f"{tar.url}/{decode(samples[numbers.index(None)].key)}.{name} does not hold an "
            "integer, as that field does in the first samples. Correct it, or leave the field out "
            "with columns=."
        )
    found = np.array(numbers, np.int64)
    return np.ma.array(found, mask=[e is None for e in extents]) if None in extents else found


def _new_field(tar: File, sample: TarSample, fields: set[str]) -> FormatError:
    name = next(name for name in sample.fields if name not in fields)
    advice = f" {_DOT_ADVICE}." if "." in name else ""
    return FormatError(
        f"{tar.url} holds {decode(sample.key)}.{name}, but the first samples have no field "
        f"{name!r}. Name the fields to read, as in columns={[*sorted(fields), name]}, with "
        f"fill_null={{{name!r}: None}} for the samples that lack it.{advice}"
    )
