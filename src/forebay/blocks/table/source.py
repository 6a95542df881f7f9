"""The source whose files hold many samples each: tables, arrays, tar shards."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
from humanfriendly import format_size
from numpy.typing import NDArray

from forebay._errors import FormatError, UsageError
from forebay._memo import Memo
from forebay.blocks.source import Reader, Route, Source
from forebay.blocks.table.counting import Counter
from forebay.blocks.table.groups import FolderGroups
from forebay.blocks.table.reader import IndexReader, LaneReader, RowReader, Table
from forebay.cache.contents import Contents
from forebay.catalog.files import Files, fingerprint
from forebay.catalog.identities import file_identities
from forebay.catalog.labels import Labelling
from forebay.catalog.left_out import check_class_folders
from forebay.catalog.table_files import table_files
from forebay.fetch.access import Access
from forebay.fetch.client import Session
from forebay.formats.base import Format, Opener
from forebay.formats.hive import partitions
from forebay.formats.layout import Layout
from forebay.order.dealing import Deal, deal, one_lane
from forebay.order.draws import Groups
from forebay.order.hashing import Indices, Keys, hash_each
from forebay.order.lanes import Lanes
from forebay.samples.gather import check_fill
from forebay.samples.samples import check_columns
from forebay.steps.parse import Parse
from forebay.steps.step import Step

UNSHUFFLED_WINDOW = 32 << 20  # How far an unshuffled table is opened ahead.
MOST_UNMIXED = 0.1  # Of an epoch. Lanes that leave more unmixed give way to an exact shuffle.


class _Opened(NamedTuple):
    format: Format
    constants: dict[str, NDArray[Any]]  # Columns with one value a file.
    columns: list[str]
    classes: list[str] | None


@dataclass(frozen=True, eq=False)
class TableSource(Source):
    files: Files
    opener: Opener
    wanted: tuple[str, ...] | None
    labelling: Labelling
    fill_null: Any = None
    narrowed: tuple[str, ...] | None = None  # Unlike `wanted`, this has no say in the order.
    memo: Memo = field(default_factory=Memo)

    def __repr__(self) -> str:
        return f"{self.opener.name}({self.files.summary()})"

    @property
    def steps(self) -> tuple[Step, ...]:
        parser = self._opened.format.parser
        if parser is None or not any(map(parser, self._columns())):
            return ()
        return (Parse(parser, self._opened.format.signature),)

    def columns(self) -> list[str]:
        return self._opened.columns

    def classes(self) -> list[str] | None:
        return self._opened.classes

    def count(self, quick: bool = False) -> int:
        return self.memo.get("count", lambda: self.counter.total(quick))

    def count_up_to(self, most: int) -> int:
        return min(most, int(self.counter.ends(most).max(initial=0)))

    def identities(self, indices: Indices, seed: int) -> Keys:
        files, rows = self._index_reader.locate(indices)
        return hash_each(rows, self.memo.get("identities", self._file_identities)[files])

    def fingerprint(self) -> str:
        return fingerprint(self._opened.format.listing)

    def tables(self) -> list["TableSource"]:
        return [self]

    def only(self, columns: Sequence[str]) -> Source:
        return replace(self, narrowed=tuple(columns))

    def reader(self, session: Session) -> Reader:
        return IndexReader(self._table(session))

    def in_file_order(self, session: Session) -> Route:
        if not self._has_lanes() or self._opened.constants.keys() >= set(self._columns()):
            return super().in_file_order(session)
        reader = LaneReader(self._table(session))
        return Route(Lanes(one_lane(self._layout.sizes, UNSHUFFLED_WINDOW), reader, None), reader)

    def route(self, session: Session, seed: int | None, shuffle_bytes: int) -> Route:
        if seed is None:
            return self.in_file_order(session)
        if self._has_lanes() and self._deal(shuffle_bytes).unmixed() > MOST_UNMIXED:
            self._check_room(session)
            return self.exact_route(session, seed)
        return self.lane_route(session, seed, shuffle_bytes)

    def lane_route(self, session: Session, seed: int, shuffle_bytes: int) -> Route:
        if not self._has_lanes():
            return self.exact_route(session, seed)
        dealt = self._deal(shuffle_bytes)
        reader = LaneReader(self._table(session))
        reader.table.counter.lanes = dealt.lanes
        return Route(Lanes(dealt, reader, seed), reader)

    def groups(self, column: str, session: Session) -> tuple[Groups, Reader] | None:
        values = self._opened.constants.get(column)
        if values is None or np.ma.is_masked(values) or (values.dtype == object and None in values):
            return None
        reader = RowReader(self._table(session))
        return FolderGroups(values, reader), reader

    @property
    def counter(self) -> Counter:
        return self._index_reader.table.counter

    @property
    def _index_reader(self) -> IndexReader:
        whole = replace(self, narrowed=None)
        return self.memo.here("reader", lambda: IndexReader(whole._table(self.files.session)))

    @property
    def _opened(self) -> _Opened:
        return self.memo.get("opened", self._open)

    @property
    def _layout(self) -> Layout:
        def cut() -> Layout:
            layout = Layout(self._opened.format.cut(Access(self.files.session)))
            if (index := self.files.indexed) is not None:
                index.fill(layout, self.opener, self._opened.format)
            return layout

        return self.memo.get("layout", cut)

    def _file_identities(self) -> Keys:
        self.count()
        listing = self._opened.format.listing
        rows = np.bincount(self._layout.files, self._layout.rows, len(listing))
        return file_identities(listing, rows.astype(np.int64))

    def _deal(self, shuffle_bytes: int) -> Deal:
        layout = self._layout
        return self.memo.get(
            f"deal {shuffle_bytes}",
            lambda: deal(layout.sizes, layout.weights, layout.strands(), shuffle_bytes),
        )

    def _check_room(self, session: Session) -> None:
        """An exact shuffle of rows that must be decoded by block needs them all in the cache."""
        size = int(self._layout.sizes.sum())
        limit = Contents(session.settings).limit
        if size > limit and self._opened.format.index(0, Access(session)) is None:
            raise UsageError(
                f"{self.files} has few files or row groups, which must be read in large pieces, "
                f"so a real shuffle needs all {format_size(size)} of it in the cache, whose limit "
                f"is {format_size(limit)}. Raise FOREBAY_CACHE_LIMIT or shuffle_bytes. If the "
                'rows are stored in a random order, pass shuffle="lanes".'
            )

    def _has_lanes(self) -> bool:
        return not self._opened.format.exact and len(self._layout.sizes) > 0

    def _columns(self) -> list[str]:
        return [name for name in self.columns() if self.narrowed is None or name in self.narrowed]

    def _table(self, session: Session) -> Table:
        self.files.use(session)
        (format, constants, everything, _) = self._opened
        columns = self._columns()
        present = set(format.columns)
        stored = [name for name in columns if name in present]
        if stored and len(columns) < len(everything):
            format = format.only(stored)
        constants = {name: values for name, values in constants.items() if name in columns}
        # A format may find more columns as it reads, as in a tar, unless some were asked for.
        closed = self.wanted is not None or self.narrowed is not None
        return Table(
            format, lambda: self._layout, Access(session), str(self.files), columns, constants,
            self.fill_null, closed,
        )  # fmt: skip

    def _open(self) -> _Opened:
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
        return _Opened(format, constants, columns, classes)
