"""A table as one session sees it, and how rows of its blocks become samples."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from forebay._errors import FormatError
from forebay._memo import Memo
from forebay.blocks.table.counting import RowCounter
from forebay.blocks.table.opening import BlockOpener
from forebay.fetch.access import Access
from forebay.formats.base import Columns, Format, Rows
from forebay.formats.columns.recoding import Recoding
from forebay.formats.layout import BlockLayout
from forebay.order.addresses import by_value
from forebay.order.hashing import Indices, Keys
from forebay.samples.gather import merge, unpacked
from forebay.samples.nulls import fill_nulls
from forebay.samples.samples import Origins, Samples
from forebay.storage.files import File


class OpenRows(NamedTuple):
    """An open block or file."""

    rows: Rows
    file: File


@dataclass(eq=False)
class Table:
    """The layout is found only when a block is needed: rows that come by range need none."""

    format: Format
    cut: Callable[[], BlockLayout]
    access: Access
    source: str
    columns: list[str]
    constants: dict[str, NDArray[Any]]  # Columns with one value a file.
    fill_null: Any
    closed: bool  # Whether columns besides `columns` are left out.
    recoding: Recoding | None

    def __post_init__(self) -> None:
        session = self.access.session
        self.kept = session.kept
        self.stored = any(name not in self.constants for name in self.columns)
        self._memo = Memo()

    @cached_property
    def layout(self) -> BlockLayout:
        return self.cut()

    @property
    def blocks(self) -> BlockOpener:
        return self._memo.get("blocks", self._shared_opener)

    @property
    def counter(self) -> RowCounter:
        return RowCounter(self.blocks, self.source)

    @property
    def has_blocks(self) -> bool:
        return "blocks" in self._memo.values

    @cached_property
    def fits(self) -> bool:
        """Whether all its blocks may be open at once."""
        return bool(self.layout.sizes.sum() <= self.access.session.budget.kept)

    def gather(self, parts: list[OpenRows], which: Indices, rows: Indices) -> Columns:
        """`which` is the number of the part at each place, and `rows` the row in that part."""
        first = parts[0].rows
        if first.kind is not None and all(part.rows.kind is first.kind for part in parts):
            files = {part.file.id: part.file for part in parts}.values()
            with self.access.unchanged(*chain.from_iterable(map(self.format.files_behind, files))):
                found = first.gather([part.rows for part in parts], which, rows)
            if found is not None:
                return unpacked(found)
        each = (self.take(parts[at], places, rows) for at, places in by_value(which))
        return merge(each, len(rows))

    def take(self, part: OpenRows, places: Indices, rows: Indices) -> tuple[Indices, Columns]:
        with self.access.unchanged(*self.format.files_behind(part.file)):
            try:
                return places, part.rows.take(rows[places])
            except FormatError as error:
                if part.file.url in str(error):
                    raise
                raise FormatError(f"cannot read {part.file.url}: {error}") from None

    def samples(
        self, found: Columns, files: Callable[[], Indices], keys: Keys, origins: Origins
    ) -> Samples:
        """With the files' constants added, the columns in order, and nulls filled."""
        for name, values in self.constants.items():
            found[name] = values[files()].tolist() if values.dtype == object else values[files()]
        whole = {
            name: found.pop(name) if name in found else [None] * len(keys) for name in self.columns
        }
        if not self.closed:
            whole |= found
        filled = whole if self.fill_null is None else fill_nulls(whole, self.fill_null)
        return Samples(filled, keys, np.arange(len(keys)), origins)

    def _shared_opener(self) -> BlockOpener:
        """The session's opener of this table's blocks with at least its columns.

        So a filter looks at the blocks that are opened for training, and fetches nothing itself.
        """
        columns = frozenset(self.format.columns) if self.closed else None  # None means all.
        openers = self.access.session.memo.get("openers", list[BlockOpener])
        for opener in openers:
            enough = opener.columns is None or (columns is not None and columns <= opener.columns)
            alike = opener.layout is self.layout and opener.recoding == self.recoding
            if alike and opener.users and enough:
                break
        else:
            openers[:] = [opener for opener in openers if opener.users]
            opener = BlockOpener(self.format, self.layout, self.access, columns, self.recoding)
            openers.append(opener)
        opener.users.add(id(self))
        return opener
