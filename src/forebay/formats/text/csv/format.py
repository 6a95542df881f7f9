"""CSV and TSV: one schema from a sample, and each block parsed into it."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

import pyarrow as pa

from forebay._errors import FormatError
from forebay.fetch.access import Access
from forebay.formats.base import Decoded
from forebay.formats.text.blocks import TextFormat
from forebay.formats.text.cells import (
    SPELLED,
    ColumnKind,
    Misfit,
    convert,
    first_match,
    is_number,
    matches,
    tidy,
)
from forebay.formats.text.csv import header, totals
from forebay.formats.text.csv.columns import ColumnNames, SampledRows
from forebay.formats.text.csv.guess import Doubt, guess_kinds
from forebay.formats.text.csv.numbers import NumberParser
from forebay.formats.text.csv.options import CsvOptions
from forebay.formats.text.csv.parsing import arrays_of, listed, split_columns
from forebay.formats.text.lines import Lines, RowError, TextDialect, shown
from forebay.formats.text.sample import Excerpt, read_sample
from forebay.formats.text.stream import cuttable, to_utf8
from forebay.storage.files import File
from forebay.storage.listing.listing import Listing


def open_csv(
    options: CsvOptions, listing: Listing, columns: Sequence[str] | None, access: Access
) -> "CsvFormat":
    """Backslashes escape quotes only if the sample cannot be parsed in the standard way."""
    try:
        return CsvFormat(options, listing, columns, access)
    except RowError:
        with suppress(RowError):
            return CsvFormat(
                replace(options, escape=options.escape or "\\"), listing, columns, access
            )
        raise


class CsvFormat(TextFormat):
    """CSV files, each in a dialect of its own, whose columns are matched by name."""

    stored_name = "CsvFormat"

    def __init__(
        self, options: CsvOptions, listing: Listing, columns: Sequence[str] | None, access: Access
    ) -> None:
        self.above = options.header if isinstance(options.header, int) else 0
        sample = read_sample(listing, options.encoding, self.above, access)
        super().__init__(listing, options.encoding, sample)
        self._csv = options
        self.multiline = options.multiline
        dialects = (self.read_dialect(excerpt.head, excerpt.file) for excerpt in sample)
        self.usual = next((dialect for dialect in dialects if dialect.names), TextDialect())
        if not self.usual.names:
            raise FormatError(f"{listing.file(0).url} is empty: it has no header and no rows.")
        self._sampled_whole = {excerpt.file.id for excerpt in sample if excerpt.whole}
        self._has_totals: dict[str, bool] = {}
        pieces = self._parse_sample(sample, access)
        chosen = columns is not None
        self._header = ColumnNames(self.usual, pieces, chosen)
        kinds = self._settle_kinds(pieces, columns)
        if options.units is None and sum(len(piece.arrays[0]) for piece in pieces) < header.ROWS:
            alike = [excerpt for excerpt in sample if self._is_usual(excerpt.head)]
            header.check_later_units(alike, self.usual, options)
        # A decimal mark that was guessed from some files must be borne out by each of the others.
        self._shared_mark = (
            len(listing) > 1 and not options.decimal and any(k.decimal for k in kinds.values())
        )
        self._mark_shown_by = {
            piece.file.id
            for piece in pieces
            if self._shared_mark and self._shows_mark(piece, kinds)
        }
        titled = any(
            dialect != self.usual and len(dialect.top.splitlines()) > 1 for _, dialect, _ in pieces
        )
        unseen_tabs = self.usual.delimiter == "\t" and len(self._sampled_whole) < len(listing)
        # The notes that apply go into the names of cached blocks. "strict" is for the files that
        # the first release may have misread, so that its blocks of them are not used.
        notes = {
            "without any totals": options.totals == "drop",
            "without units": options.units == "drop",
            f"escape {options.escape}": options.escape,
            "strict": self._shared_mark or titled or unseen_tabs,
        }
        self.settle(kinds, (options.describe(), chosen, *filter(notes.get, notes)))

    def settle(self, kinds: dict[str, ColumnKind], options: object) -> None:
        super().settle(kinds, options)
        self._numbers = NumberParser(kinds)

    def revision(self, file: File, block: int) -> str:
        """A last block has its own name, since one cached without it was not checked for totals."""
        if self._csv.totals or file.id in self._sampled_whole:
            return ""
        return "-checked" if self._is_last(file, block) else ""

    def read_dialect(self, head: bytes, file: File) -> TextDialect:
        return header.read_dialect(head, file, self._csv)

    def parse(self, text: Lines, file: File) -> Decoded:
        text, rows = self._cleaned(text, file)
        if not rows:
            return self.table([pa.nulls(0, kind.type) for kind in self.kinds.values()], 0)
        places = self._header.places(text.dialect, file, self.columns)
        # Something must be read, to find ragged rows.
        read = places + self._header.extras(text.dialect) or [0]
        if (table := self._numbers.parse(text, rows, read)) is None:
            table = split_columns(text, file, read)
        if not isinstance(table, pa.Table):
            return table
        if table.schema.types == [kind.type for kind in self.kinds.values()]:
            return table.rename_columns(self.columns)
        arrays = arrays_of(table)
        self._header.check_empty(text.dialect, file, dict(zip(read, arrays, strict=True)))
        converted = (
            cells if cells.type == kind.type else self._converted(name, cells, text, file)
            for (name, kind), cells in zip(self.kinds.items(), arrays, strict=False)
        )
        return self.table(list(converted), rows)

    def _is_usual(self, start: bytes) -> bool:
        """One header may have units under it in some files and not in others."""
        return self._csv.units != "drop" and super()._is_usual(start)

    def _converted(self, name: str, cells: pa.Array, text: Lines, file: File) -> pa.Array:
        """A column's values. `1.250` is 1250 only if its own file shows the decimal comma."""
        kind = self.kinds[name]
        grouping = "." if kind.decimal == "," else ","
        unproven = kind.decimal and self._shared_mark and file.id not in self._mark_shown_by
        if unproven and grouping != text.dialect.delimiter:
            value = first_match(tidy(cells), rf"^[-+]?[1-9]\d?\d?[{grouping}]\d{{3}}$")
            if value and not self._shows_mark(self._as_text(text, file), self.kinds):
                raise FormatError(
                    f"column {name!r} of {file.url} has {value!r}, and only other files show the "
                    f"decimal mark. Pass decimal={kind.decimal!r} if it is the same here. "
                    "Read files that differ in this separately."
                )
        try:
            return convert(cells, kind)
        except Misfit as misfit:
            raise misfit.error(file.url, name, kind) from None

    def _shows_mark(self, piece: SampledRows, kinds: dict[str, ColumnKind]) -> bool:
        """Whether some number in these rows can be read with only one of the decimal marks."""
        return any(
            len({matches(tidy(cells), pattern) for pattern in SPELLED.values()}) > 1
            for name, cells in zip(self._header.matched(piece.dialect), piece.arrays, strict=True)
            if name in kinds and is_number(kinds[name].type)
        )

    def _texts(self, file: File, first: int, access: Access) -> Iterator[Lines]:
        for block, text in enumerate(super()._texts(file, first, access), first):
            yield self._without_totals(text, file, access) if self._is_last(file, block) else text

    def _is_last(self, file: File, block: int) -> bool:
        return block == self._cut_of(file).blocks - 1

    def _without_totals(self, end: Lines, file: File, access: Access) -> Lines:
        """The text at a file's end, less a row of totals. Raises if `totals=` has not decided."""
        encoding = self.encoding if cuttable(self.encoding) else "utf-8"
        row = None if self._csv.totals == "keep" else totals.candidate(end, encoding)
        # A row with no label is seldom one of totals, and not worth reading a large file again.
        is_worth_reading = self._csv.totals == "drop" or file.id in self._sampled_whole
        if row is None or not (row.labelled or is_worth_reading):
            return end
        if file.id not in self._has_totals:
            texts = self._texts_in_turn(file, 0, access)
            blocks = (self._as_text(text, file).arrays for text in texts)
            self._has_totals[file.id] = totals.adds_up(blocks, row.labelled)
        if not self._has_totals[file.id]:
            return end
        if self._csv.totals is None:
            raise FormatError(
                f"the last row of {file.url}, {shown(row.text)}, holds the totals of the rows "
                'above it. Pass totals="drop" to leave it out, or totals="keep" if it is a sample.'
            )
        return Lines(end.data[: row.start], end.dialect)

    def _parse_sample(self, sample: Sequence[Excerpt], access: Access) -> list[SampledRows]:
        """The sample's rows. This also finds out whether quoted fields hold line breaks."""
        starts = []
        others = []
        for excerpt in sample:
            file = excerpt.file
            dialect = self.dialect(excerpt.head, file)
            if not dialect.names:
                continue
            start = Lines(excerpt.start[len(dialect.top) :], dialect)
            if excerpt.whole:
                text = self._without_totals(start, file, access)
            else:
                text = Lines(start.data[: start.complete], dialect)
            starts.append(self._as_text(text, file))
            self.multiline |= start.multiline
            for other in () if self.multiline else excerpt.others:
                text = Lines(other, dialect)
                try:
                    if other is excerpt.others[-1]:
                        text = self._without_totals(text, file, access)
                    others.append(self._as_text(text, file))
                except RowError:  # It may start inside a quoted field. If not, its block will tell.
                    self.multiline |= bool(dialect.quote and dialect.quote.encode() in other)
                self.multiline |= text.multiline
        return starts if self.multiline else starts + others

    def _as_text(self, text: Lines, file: File) -> SampledRows:
        cleaned, rows = self._cleaned(text, file)
        width = len(text.dialect.names)
        if rows:
            arrays = arrays_of(split_columns(cleaned, file, range(width)))
        else:
            arrays = [pa.nulls(0, pa.string())] * width
        return SampledRows(file, text.dialect, arrays)

    def _cleaned(self, text: Lines, file: File) -> tuple[Lines, int]:
        """The text's rows alone, in UTF-8, and their number."""
        data, rows = text.rows(file.url)
        if not self.multiline and text.hides_rows():
            raise FormatError(
                f"{file.url} has quotes around lines that could each be a row. Pass quote=None if "
                "quotes are plain characters, or multiline=True if those lines are one field."
            )
        if (data := to_utf8(data, self.encoding, file.url)) is not text.data:
            text = Lines(data, replace(text.dialect, padded=False, separator=None, escape=None))
        return text, rows

    def _settle_kinds(
        self, pieces: Sequence[SampledRows], columns: Sequence[str] | None
    ) -> dict[str, ColumnKind]:
        names = self._header.names
        for name, _ in self._csv.types:
            if name not in names:
                raise FormatError(
                    f"types= names {name!r}, but the columns of {pieces[0].file.url} are "
                    f"{listed(list(names))}."
                )
        wanted = [name for name in columns or names if name in names]
        found = defaultdict(list)
        for file, dialect, arrays in pieces:
            if len(arrays[0]) or dialect == self.usual:
                self._header.places(dialect, file, wanted)
                self._header.check_empty(dialect, file, dict(enumerate(arrays)))
                for name, cells in zip(self._header.matched(dialect), arrays, strict=True):
                    found[name].append((file, cells))
        texts = {name: pa.concat_arrays([cells for _, cells in found[name]]) for name in names}
        semicolons = all(
            dialect.delimiter == ";" for _, dialect, arrays in pieces if len(arrays[0])
        )
        try:
            return guess_kinds(texts, wanted, self._csv, semicolons)
        except Doubt as doubt:
            raise doubt.error(found[doubt.column]) from None
