"""The source whose files hold many samples each: tables, arrays, tar shards."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
from humanfriendly import format_size
from numpy.typing import NDArray

from forebay._errors import FormatError, UsageError
from forebay._memo import Memo
from forebay.blocks.source import (
    ALL_LEFT,
    BLOCK,
    Outline,
    Reader,
    Source,
    as_categories,
)
from forebay.blocks.table.counting import RowCounter
from forebay.blocks.table.groups import FolderGroups
from forebay.blocks.table.reader import TableReader
from forebay.blocks.table.table import Table
from forebay.catalog.files import Files, fingerprint
from forebay.catalog.identities import SMALL_SOURCE, file_identities
from forebay.catalog.labels import Labelling
from forebay.catalog.left_out import check_class_folders
from forebay.catalog.table_files import table_files
from forebay.fetch.access import Access
from forebay.fetch.client import Session
from forebay.formats.base import Bounds, Format, Opener, ValueRange
from forebay.formats.columns.recoding import Numbering, Recoding, Scaling
from forebay.formats.hive import partitions
from forebay.formats.layout import BlockLayout
from forebay.order.addresses import blocks_among
from forebay.order.draws import Groups
from forebay.order.hashing import Indices, Keys, hash_each
from forebay.samples.nulls import check_fill, fill_nulls
from forebay.samples.samples import check_columns
from forebay.steps.parse import Parse
from forebay.steps.step import Step


class OpenedTable(NamedTuple):
    """What the listing and the files' first bytes tell of a table."""

    format: Format
    constants: dict[str, NDArray[Any]]  # Columns with one value a file.
    columns: list[str]
    classes: list[str] | None


@dataclass(frozen=True, eq=False)
class TableSource(Source):
    """Files of one format. `wanted` is the reader's `columns=`."""

    files: Files
    opener: Opener
    wanted: tuple[str, ...] | None
    labelling: Labelling
    fill_null: Any = None
    narrowed: tuple[str, ...] | None = None  # Unlike `wanted`, this has no say in the order.
    memo: Memo = field(default_factory=Memo)
    recoding: Recoding | None = None

    def __repr__(self) -> str:
        return f"{self.opener.name}({self.files.summary()})"

    @property
    def steps(self) -> tuple[Step, ...]:
        parser = self.opened.format.parser
        if parser is None or not any(map(parser, self._columns())):
            return ()
        return (Parse(parser, self.opened.format.signature),)

    def columns(self) -> list[str]:
        return self.opened.columns

    def categories(self) -> dict[str, Sequence[Any]]:
        return as_categories(self.opened.classes) | dict(self.opened.format.categories)

    def outline(self) -> Outline:
        return self.memo.get("outline", self._outline)

    def count(self, quick: bool = False) -> int:
        return self.memo.get("count", lambda: self.counter.total(quick))

    def is_counted(self) -> bool:
        return bool((self.layout.rows >= 0).all())

    def ends(self, most: int) -> Indices:
        if "count" not in self.memo.values and most < ALL_LEFT:
            return self.counter.ends(most)
        self.count()
        return self.memo.get("ends", lambda: np.cumsum(self.layout.rows))

    def identities(self, addresses: Indices, seed: int) -> Keys:
        layout = self.layout
        for block in blocks_among(addresses).tolist():
            earlier = np.arange(layout.firsts[layout.files[block]], block)
            if (layout.rows[earlier] < 0).any():
                self.counter.of_blocks(earlier)
        files, rows = layout.in_files(addresses)
        return hash_each(rows, self.memo.get("identities", self._file_identities)[files])

    def fingerprint(self, shuffle_bytes: int) -> str:
        return fingerprint(self.opened.format.listing)

    def stored_fingerprint(self) -> str:
        return f"{self.fingerprint(0)} {self.opened.format.signature} {self.fill_null!r}"

    def bounds(self, column: str) -> Bounds | None:
        format, constants, *_ = self.opened
        found: Bounds | None
        if column in constants:
            found = _constant_bounds(constants[column], self.layout.files)
        elif column in format.columns:
            found = format.bounds(column, Access(self.files.session))
        else:
            return None
        if found is None or self.fill_null is None:
            return found
        unfilled = {block: each for block, each in found.ranges.items() if not each.has_nulls}
        return Bounds(found.type, unfilled)

    def tables(self) -> list["TableSource"]:
        return [self]

    def only(self, columns: Sequence[str]) -> "TableSource":
        return replace(self, narrowed=tuple(columns))

    def recoded(self, column: str, change: Numbering | Scaling) -> "TableSource | None":
        format = self.opened.format
        before = self.recoding.changes if self.recoding else {}
        if not format.always_decodes or column not in format.columns or column in before:
            return None
        if self.fill_null is not None:
            (fill,) = fill_nulls({column: [None]}, self.fill_null)[column]
            if isinstance(change, Scaling) or not isinstance(fill, str | None):
                return None
            change = change._replace(fill=fill)
        return replace(self, recoding=Recoding({**before, column: change}))

    def reader(self, session: Session) -> TableReader:
        return TableReader(self._table(session))

    def groups(self, column: str, session: Session) -> tuple[Groups, Reader] | None:
        values = self.opened.constants.get(column)
        if values is None or np.ma.is_masked(values) or (values.dtype == object and None in values):
            return None
        reader = TableReader(self._table(session), whole_files=True)
        return FolderGroups(values, reader), reader

    def check_room(self, session: Session) -> None:
        """An exact shuffle of rows that must be decoded by block needs them all in the cache."""
        size = int(self.layout.sizes.sum())
        limit = session.cache.limit
        if size > limit and self.opened.format.index(0, Access(session)) is None:
            raise UsageError(
                f"{self.files} has few files or row groups, which must be read in large pieces, "
                f"so a real shuffle needs all {format_size(size)} of it in the cache, whose limit "
                f"is {format_size(limit)}. Raise FOREBAY_CACHE_LIMIT or shuffle_bytes. If the "
                'rows are stored in a random order, pass shuffle="lanes".'
            )

    @property
    def counter(self) -> RowCounter:
        whole = replace(self, narrowed=None, recoding=None)
        return self.memo.here("table", lambda: whole._table(self.files.session)).counter

    @property
    def opened(self) -> OpenedTable:
        return self.memo.get("opened", self._open)

    @property
    def layout(self) -> BlockLayout:
        def cut() -> BlockLayout:
            layout = BlockLayout(self.opened.format.cut(Access(self.files.session)))
            if (index := self.files.indexed) is not None:
                index.fill(layout, self.opener, self.opened.format)
            return layout

        return self.memo.get("layout", cut)

    @property
    def stores_a_column(self) -> bool:
        """Whether any column that is read comes from inside the files, and not from their names."""
        return not self.opened.constants.keys() >= set(self._columns())

    def _outline(self) -> Outline:
        layout = self.layout
        outline = np.zeros(len(layout.sizes), BLOCK)
        outline["in_lanes"] = not self.opened.format.random_access
        outline["size"] = layout.sizes * outline["in_lanes"]
        outline["rows"] = layout.stated_rows
        outline["same_file"] = layout.same_file
        outline["sequential"] = layout.same_file & layout.sequential[layout.files]
        return outline

    def _file_identities(self) -> Keys:
        """Of several sources, each is counted only as far as it takes to tell that it is large."""
        layout = self.layout
        listing = self.opened.format.listing
        sources = listing.origins[layout.files]
        while True:
            known = np.maximum(layout.rows, 0)
            small = np.bincount(sources, known)[sources] < SMALL_SOURCE
            unsure = np.flatnonzero(small & (layout.rows < 0))
            if not (len(unsure) and any(listing.bases)):
                rows = np.bincount(layout.files, known, len(listing))
                return file_identities(listing, rows.astype(np.int64))
            self.counter.of_blocks(unsure[np.unique(sources[unsure], return_index=True)[1]])

    def _columns(self) -> list[str]:
        return [name for name in self.columns() if self.narrowed is None or name in self.narrowed]

    def _table(self, session: Session) -> Table:
        self.files.use(session)
        (format, constants, everything, _) = self.opened
        columns = self._columns()
        present = set(format.columns)
        stored = [name for name in columns if name in present]
        if stored and len(columns) < len(everything):
            format = format.only(stored)
        constants = {name: values for name, values in constants.items() if name in columns}
        # A format may find more columns as it reads, as in a tar, unless some were asked for.
        closed = self.wanted is not None or self.narrowed is not None
        return Table(
            format, lambda: self.layout, Access(session), str(self.files), columns, constants,
            self.fill_null, closed, self.recoding,
        )  # fmt: skip

    def _open(self) -> OpenedTable:
        self.files.use(self.files.session)
        access = Access(self.files.session)
        listing = table_files(self.files, self.opener.name, access)
        format = self.opener.open(listing, self.wanted, access)
        if self.wanted and not format.columns:  # Its rows have to be counted all the same.
            format = self.opener.open(listing, None, access)
        found = partitions(format.listing)
        constants = {name: values for name, values in found.items() if name not in format.columns}
        columns = [*format.columns, *constants]
        classes = format.classes
        if (labels := self.labelling.find(format.listing, self.files)) is not None:
            if "label" in columns:
                raise FormatError(
                    f"{self.files} has a column 'label' already. Leave out labels=, or leave "
                    "that column out with columns=."
                )
            constants["label"], classes = labels
            if self.labelling.classes is None:
                check_class_folders(format.listing, *labels)
        if self.wanted is not None:
            if missing := [name for name in self.wanted if name not in [*columns, *constants]]:
                whole = self.opener.open(listing, None, access).columns
                check_columns(f"columns= for {self.files}", missing, [*whole, *constants])
            columns = list(self.wanted)
        if labels is not None and "label" not in columns:
            columns.append("label")
        check_fill(self.fill_null, columns)
        return OpenedTable(format, constants, columns, classes)


def _constant_bounds(values: NDArray[Any], files: Indices) -> Bounds:
    import pyarrow as pa

    array = pa.array(values)
    known = {
        file: ValueRange(each, each, False) for file, each in enumerate(array) if each.is_valid
    }
    by_block = {block: known[file] for block, file in enumerate(files.tolist()) if file in known}
    return Bounds(array.type, by_block)
