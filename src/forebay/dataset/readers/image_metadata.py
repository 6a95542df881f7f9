"""Give images the columns of a `metadata.csv`, `.jsonl` or `.parquet`, as Hugging Face does."""

import posixpath
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from forebay._errors import FormatError
from forebay.blocks.files import FileSource
from forebay.blocks.source import CountedReader, Reader, Source
from forebay.catalog.class_folders import folder_paths
from forebay.catalog.files import Files
from forebay.catalog.labels import Labelling, Labels
from forebay.catalog.left_out import check_passed_over
from forebay.catalog.some_files import SomeFiles, is_snapshot
from forebay.fetch.client import Session
from forebay.order.hashing import NO_INDICES, Indices, Keys
from forebay.samples.samples import Samples, items
from forebay.steps.step import Step
from forebay.storage.files import Place
from forebay.storage.listing.listing import Listing

if TYPE_CHECKING:
    from forebay.blocks.table.source import TableSource

KEY = "file_name"  # The column with each image's path, relative to the table's folder.
NAMES = ("metadata.csv", "metadata.jsonl", "metadata.parquet")
_ADVICE = "or pass metadata=False to read the images alone."


class ImageFiles(Files):
    """A source's images. The listing that finds them also finds the tables that describe them."""

    def __init__(self, source: Any, extensions: tuple[str, ...], **options: Any) -> None:
        super().__init__(source, extensions, **options)
        self.with_tables = Files(self.sources, (*extensions, *NAMES), self.options)

    def _list(self) -> Listing:
        if is_snapshot(self):
            return super()._list()
        listing = self.with_tables.listing
        if len(tables := _tables(listing)):
            images = listing.without(tables)
            if len(np.unique(images.origins)) < len(images.places):
                return super()._list()  # It says which source has no images.
            listing = images
        index = self.indexed
        return listing if index is None else index.checked(listing, str(self), self.extensions)


class _Metadata(NamedTuple):
    """The tables as one source, and the address of each image's row in it."""

    table: "TableSource"
    rows: Indices


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class DescribedImages(FileSource):
    """Image files, each with the columns of its row where the source has metadata."""

    with_tables: Files  # The images and the tables.
    narrowed: tuple[str, ...] | None = None  # The only columns that anything asks for.

    @property
    def metadata(self) -> _Metadata | None:
        return self.memo.get("metadata", self._match)

    @property
    def labels(self) -> Labels | None:
        return self.memo.get("chosen labels", self._choose_labels)

    @property
    def steps(self) -> tuple[Step, ...]:
        return () if self.metadata is None else self.metadata.table.steps

    def columns(self) -> list[str]:
        own = super().columns()
        stored = [] if self.metadata is None else self.metadata.table.columns()
        return [*own, *(name for name in stored if name not in (KEY, *own))]

    def only(self, columns: Sequence[str]) -> Source:
        return replace(self, contents=self.column in columns, narrowed=tuple(columns))

    def reader(self, session: Session) -> Reader:
        images = super().reader(session)
        added = self.columns()[len(super().columns()) :]
        wanted = [name for name in added if self.narrowed is None or name in self.narrowed]
        if self.metadata is None or not wanted:
            return images
        table, rows = self.metadata
        return _DescribedReader(self, images, table.only(wanted).reader(session), rows)

    def _choose_labels(self) -> Labels | None:
        """Folders give way to a stored `label`, unless it only repeats their names."""
        if self.labelling.labels != "auto" or self.metadata is None:
            return super().labels
        if not all(folder_paths(self.files.listing)):  # Some are in no folder.
            check_passed_over(self.files.listing, self.files)
            return None
        labels = super().labels
        if labels is None:
            return None
        table, rows = self.metadata
        if "label" not in table.columns():
            return labels if len(labels.classes) > 1 else None
        stored = _column(table, "label", rows)
        return labels if stored == [labels.classes[at] for at in labels.of_files] else None

    def _match(self) -> _Metadata | None:
        if is_snapshot(self.files) or (table := _open_tables(self.with_tables)) is None:
            return None
        numbers = table.addresses(np.arange(table.count()))
        tables = table.files.listing.files(table.layout.in_files(numbers)[0])
        images = _paths(self.files.listing)
        present = set(images)
        rows: dict[tuple[Place, str], int] = {}
        for row, (file, name) in enumerate(zip(tables, _column(table, KEY, numbers), strict=True)):
            relative = str(name).replace("\\", "/")
            path = _path(file.place, posixpath.join(posixpath.dirname(file.key), relative))
            if path not in present:
                raise FormatError(
                    f"{file.url} has a row for {name!r}, which is not among the images of "
                    f"{self.files}. Add the image, remove the row, {_ADVICE}"
                )
            if rows.setdefault(path, row) != row:
                raise FormatError(
                    f"{file.url} has a second row for {name!r}. Keep one for each image, {_ADVICE}"
                )
        found = np.array([rows.get(path, -1) for path in images])
        if len(missing := np.flatnonzero(found < 0)):
            raise FormatError(
                f"{self.files.listing.file(int(missing[0])).url} has no row in "
                f"{', '.join(list(table.files.listing.names)[:3])} ({len(missing):,} of "
                f"{len(found):,} images have none). Add the rows, {_ADVICE}"
            )
        return _Metadata(table, numbers[found])


class _DescribedReader(CountedReader):
    """Adds to each image the columns of its row."""

    def __init__(self, source: Source, images: Reader, table: Reader, rows: Indices) -> None:
        super().__init__(source)
        self._images = images
        self._table = table
        self._rows = rows

    def take(self, addresses: Indices, keys: Keys, held: Any = None) -> Samples:
        samples = self._images.take(addresses, keys)
        described = self._table.take(self._rows[addresses], keys)
        return samples.holding(samples.columns("metadata") | described.columns("metadata"))

    def close(self) -> None:
        self._table.close()


def _tables(listing: Listing) -> Indices:
    """The numbers of the files that were listed for their ending in `NAMES`."""
    if b"metadata." not in listing.names.buffer.lower():
        return NO_INDICES
    return np.flatnonzero([name.lower().endswith(NAMES) for name in listing.names])


def _open_tables(files: Files) -> "TableSource | None":
    """None where no table has a `file_name` column, as other files called metadata do not."""
    listing = files.listing.subset(_tables(files.listing)).in_name_order()
    kinds = {}
    for at in range(len(listing)):
        file = listing.file(at)
        name = posixpath.basename(file.key).lower()
        if name in NAMES and KEY.encode() in files.session.read([file.whole])[0]:
            kinds[at] = name
    if not kinds:
        return None
    kind, *others = sorted(set(kinds.values()))
    if others:
        raise FormatError(f"{files} has both {kind} and {others[0]}. Keep one kind, {_ADVICE}")
    # With no searches they count as named outright, so those of several splits are not refused.
    tables = SomeFiles(files, replace(listing.subset(np.array(list(kinds))), searches=()))
    table = _read(tables, kind)
    return table if KEY in table.columns() else None


def _read(tables: Files, name: str) -> "TableSource":
    """Most images have no metadata, so their workers are spared these imports."""
    from forebay.blocks.table.source import TableSource
    from forebay.dataset.readers.columnar import PARQUET, ColumnarOpener
    from forebay.dataset.readers.text_options import declared_types
    from forebay.formats.text.csv.opener import Csv
    from forebay.formats.text.json.openers import Jsonl

    openers = {
        "metadata.csv": Csv(declared_types({KEY: str}, json=False)),
        "metadata.jsonl": Jsonl(),
        "metadata.parquet": ColumnarOpener("read_parquet", PARQUET, {}),
    }
    return TableSource(tables, openers[name], None, Labelling(None))


def _column(table: "TableSource", name: str, rows: Indices) -> list[Any]:
    with table.only([name]).reader(table.files.session) as reader:
        return items(reader.take(rows, np.zeros(len(rows), np.uint64)).columns("metadata")[name])


def _paths(listing: Listing) -> list[tuple[Place, str]]:
    places = [listing.places[origin] for origin in listing.origins.tolist()]
    return list(map(_path, places, listing.keys))


def _path(place: Place, key: str) -> tuple[Place, str]:
    return place, unicodedata.normalize("NFC", posixpath.normpath(key))
