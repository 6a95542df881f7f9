"""CSV and TSV: one schema from a sample, and each block parsed into it."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.csv as arrow_csv
from numpy.typing import NDArray

from forebay._errors import FormatError
from forebay.fetch.access import Access
from forebay.formats.text.blocks import TextFormat
from forebay.formats.text.cells import (
    MISSING,
    SPELLED,
    Kind,
    Misfit,
    convert,
    first_match,
    has_huge_floats,
    is_number,
    matches,
    tidy,
)
from forebay.formats.text.csv import header, totals
from forebay.formats.text.csv.guess import guess_kinds, holds
from forebay.formats.text.csv.opener import Csv
from forebay.formats.text.lines import BOM, UNIT, Layout, Lines, RowError, shown
from forebay.formats.text.sample import Excerpt, read_sample
from forebay.formats.text.stream import cuttable, to_utf8
from forebay.order.hashing import Indices
from forebay.storage.files import File
from forebay.storage.listing.listing import Listing

_NAMES_SHOWN = 12
_FLOATS = {pa.float32().id, pa.float64().id}
_PLAIN = _FLOATS | {pa.type_for_alias(f"{u}int{n}").id for u in ("", "u") for n in (8, 16, 32, 64)}


def open_csv(
    options: Csv, listing: Listing, columns: Sequence[str] | None, access: Access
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
    stored_name = "CsvFormat"
    _gaps = False  # Whether some block has had a missing number.

    def __init__(
        self, options: Csv, listing: Listing, columns: Sequence[str] | None, access: Access
    ) -> None:
        self.above = options.header if isinstance(options.header, int) else 0
        sample = read_sample(listing, options.encoding, self.above, access)
        super().__init__(listing, options.encoding, sample)
        self._csv = options
        self._chosen = columns is not None
        self.multiline = options.multiline
        layouts = (self.read_layout(excerpt.head, excerpt.file) for excerpt in sample)
        self.usual = next((layout for layout in layouts if layout.names), Layout())
        if not self.usual.names:
            raise FormatError(f"{listing.file(0).url} is empty: it has no header and no rows.")
        self._sampled_whole = {excerpt.file.id for excerpt in sample if excerpt.whole}
        self._has_totals: dict[str, bool] = {}
        pieces = self._parse_sample(sample, access)
        self._names = self._name_columns(pieces)
        if unknown := [name for name, _ in options.types if name not in self._names]:
            raise FormatError(
                f"types= names {unknown[0]!r}, but the columns of {pieces[0][0].url} are "
                f"{_listed(self._names)}."
            )
        wanted = [name for name in columns if name in self._names] if columns is not None else None
        kinds = self._settle_kinds(pieces, wanted)
        # A mark that was guessed from some files must be borne out by each of the others.
        self._shared_mark = (
            len(listing) > 1 and not options.decimal and any(k.decimal for k in kinds.values())
        )
        self._proven: set[str] = set()
        if self._shared_mark:
            self._proven = {
                file.id for file, layout, arrays in pieces if self._proves(kinds, layout, arrays)
            }
        # These end the names of blocks in the cache. Earlier rules may have misread such files.
        titled = any(
            layout != self.usual and len(layout.top.splitlines()) > 1 for _, layout, _ in pieces
        )
        unseen_tabs = self.usual.delimiter == "\t" and len(self._sampled_whole) < len(listing)
        notes = {
            "without totals": options.totals == "drop",
            "without units": options.units == "drop",
            f"escape {options.escape}": options.escape,
            "strict": self._shared_mark or titled or unseen_tabs,
        }
        self.settle(kinds, (options.describe(), self._chosen, *filter(notes.get, notes)))

    def revision(self, file: File, block: int) -> str:
        """A last block that was cached with no look for totals must not stand in for that look."""
        if self._csv.totals or file.id in self._sampled_whole:
            return ""
        return "-checked" if block == self._steps(file.key, file.size)[1] - 1 else ""

    def read_layout(self, head: bytes, file: File) -> Layout:
        return header.read_layout(head, file, self._csv)

    def _is_usual(self, start: bytes) -> bool:
        """One header may have units under it in some files and not in others."""
        return self._csv.units != "drop" and super()._is_usual(start)

    def parse(self, text: Lines, file: File) -> pa.Table:
        text, rows = self._cleaned(text, file)
        if not rows:
            return self.table([pa.nulls(0, kind.type) for kind in self.kinds.values()], 0)
        places = list(self._places(text.layout, file, self.columns).values())
        extras = self._extras(text.layout)
        rest = extras or [0] * (not places)  # Something must be read, to find ragged rows.
        table = self._parse_quickly(text, places, rest)
        table = _split(text, file, places + rest) if table is None else table
        _check_empty({place: table[str(place)].chunk(0) for place in extras}, text.layout, file)
        table = table.select(range(len(places))).rename_columns(self.columns)
        if table.schema.types == [kind.type for kind in self.kinds.values()]:
            return table if places else self.table([], rows)
        columns = [column.chunk(0) for column in table.columns]
        for at, (name, kind) in enumerate(self.kinds.items()):
            if columns[at].type != kind.type:
                if kind.decimal and self._shared_mark:
                    self._check_mark(name, columns[at], text, file)
                try:
                    columns[at] = convert(columns[at], kind)
                except Misfit as misfit:
                    raise misfit.error(file.url, name, kind) from None
        return self.table(columns, rows)

    def _check_mark(self, name: str, cells: pa.Array, text: Lines, file: File) -> None:
        """Raise for a `1.250` that only another file's decimal mark would make 1250."""
        grouping = "." if self.kinds[name].decimal == "," else ","
        if file.id in self._proven or grouping == text.layout.delimiter:
            return
        value = first_match(tidy(cells), rf"^[-+]?[1-9]\d?\d?[{grouping}]\d{{3}}$")
        if value and not self._proves(self.kinds, text.layout, self._strings(text, file)):
            raise FormatError(
                f"column {name!r} of {file.url} has {value!r}, and only other files show the "
                f"decimal mark. Pass decimal={self.kinds[name].decimal!r} if it is the same here. "
                "Read files that differ in this separately."
            )

    def _proves(self, kinds: dict[str, Kind], layout: Layout, arrays: list[pa.Array]) -> bool:
        """Whether some number can be read with only one of the decimal marks."""
        return any(
            len({matches(tidy(cells), pattern) for pattern in SPELLED.values()}) > 1
            for name, cells in zip(self._matched(layout), arrays, strict=True)
            if name in kinds and is_number(kinds[name].type)
        )

    def _parse_quickly(self, text: Lines, places: list[int], rest: list[int]) -> pa.Table | None:
        """Let the parser make the numbers itself, in the columns where it cannot get any wrong."""
        kinds = dict(zip(places, self.kinds.values(), strict=True))
        numbers = {place: kind for place, kind in kinds.items() if kind.type.id in _PLAIN}
        marks = {k.decimal or "." for k in numbers.values() if k.type.id in _FLOATS} or {"."}
        if not numbers or len(marks) > 1 or (mark := marks.pop()) == text.layout.delimiter:
            return None
        digits = text.codes - ord("0") < 10
        if len(codes := _codes(text, digits, mark)):
            for place in np.unique(text.columns_at(codes)).tolist():
                numbers.pop(place, None)
        types = {p: numbers[p].type if p in numbers else pa.string() for p in places + rest}
        # Looking for missing values takes a tenth of the time, so it is done only where needed.
        missing = list(MISSING) if self._gaps else []
        try:
            table = _read(text, types, null_values=missing, decimal_point=mark)
        except pa.ArrowInvalid:
            self._gaps = True
            return None
        # A run of 16 digits covers one whole word of eight.
        long = (digits[: len(digits) // 8 * 8].view(np.uint64) == 0x0101010101010101).any()
        return None if long and has_huge_floats(*(c.chunk(0) for c in table.columns)) else table

    def _texts(self, file: File, first: int, access: Access) -> Iterator[Lines]:
        last = self._steps(file.key, file.size)[1] - 1
        for block, text in enumerate(super()._texts(file, first, access), first):
            yield self._without_totals(text, file, access) if block == last else text

    def _without_totals(self, end: Lines, file: File, access: Access) -> Lines:
        """The text at a file's end, less a row of totals. Raises if `totals=` has not decided."""
        encoding = self.encoding if cuttable(self.encoding) else "utf-8"
        row = None if self._csv.totals == "keep" else totals.candidate(end, encoding)
        # A row with no label is seldom one of totals, and not worth reading a large file again.
        if row is None or not (row.labelled or file.id in self._sampled_whole):
            return end
        if file.id not in self._has_totals:
            layout, texts = self._from_start(file, access)
            blocks = (self._strings(Lines(text, layout), file) for text in texts)
            self._has_totals[file.id] = totals.adds_up(blocks, row.labelled)
        if not self._has_totals[file.id]:
            return end
        if self._csv.totals is None:
            raise FormatError(
                f"the last row of {file.url}, {shown(row.text)}, holds the totals of the rows "
                'above it. Pass totals="drop" to leave it out, or totals="keep" if it is a sample.'
            )
        return Lines(end.data[: row.start], end.layout)

    def _parse_sample(self, sample: Sequence[Excerpt], access: Access) -> list["_Piece"]:
        starts = []
        others = []
        for excerpt in sample:
            file = excerpt.file
            layout = self.layout(excerpt.head, excerpt.file)
            if not layout.names:
                continue
            text = Lines(excerpt.start[len(layout.top) :], layout)
            multiline = text.multiline
            if excerpt.whole:
                text = self._without_totals(text, file, access)
            else:
                text = Lines(text.data[: text.complete], layout)
            starts.append((file, layout, self._strings(text, file)))
            self.multiline |= multiline
            for other in () if self.multiline else excerpt.others:
                text = Lines(other, layout)
                try:
                    if other is excerpt.others[-1]:
                        text = self._without_totals(text, file, access)
                    others.append((file, layout, self._strings(text, file)))
                except RowError:  # It may start inside a quoted field. If not, its block will tell.
                    self.multiline |= bool(layout.quote and layout.quote.encode() in other)
                self.multiline |= text.multiline
        return starts if self.multiline else starts + others

    def _strings(self, text: Lines, file: File) -> list[pa.Array]:
        (text, rows), places = self._cleaned(text, file), range(len(text.layout.names))
        if not rows:
            return [pa.nulls(0, pa.string())] * len(places)
        return [column.chunk(0) for column in _split(text, file, places).columns]

    def _cleaned(self, text: Lines, file: File) -> tuple[Lines, int]:
        """Its rows alone, in UTF-8, and their number."""
        data, rows = text.rows(file.url)
        if not self.multiline and text.hides_rows():
            raise FormatError(
                f"{file.url} has quotes around lines that could each be a row. Pass quote=None if "
                "quotes are plain characters, or multiline=True if those lines are one field."
            )
        if (data := to_utf8(data, self.encoding, file.url)) is not text.data:
            text = Lines(data, replace(text.layout, padded=False, separator=None, escape=None))
        return text, rows

    def _name_columns(self, pieces: Sequence["_Piece"]) -> dict[str, None]:
        """The first file's names. Columns at the end with no name and no value are not columns."""
        names = list(self.usual.names)
        alike = [arrays for _, layout, arrays in pieces if layout.names == self.usual.names]
        while len(names) > 1 and not names[-1]:
            if any(matches(arrays[len(names) - 1], r"\S") for arrays in alike):
                break
            names.pop()
        self._all_names = names
        return dict.fromkeys(names)

    def _settle_kinds(
        self, pieces: Sequence["_Piece"], wanted: list[str] | None
    ) -> dict[str, Kind]:
        wanted = list(self._names) if wanted is None else wanted
        found: dict[str, list[tuple[File, pa.Array]]] = {name: [] for name in self._names}
        for file, layout, arrays in pieces:
            if len(arrays[0]) or layout is self.usual:
                self._places(layout, file, wanted)
                _check_empty({at: arrays[at] for at in self._extras(layout)}, layout, file)
                for place, name in enumerate(self._matched(layout)):
                    if name in found:
                        found[name].append((file, arrays[place]))
        texts = {name: pa.concat_arrays([text for _, text in found[name]]) for name in found}
        semicolons = all(layout.delimiter == ";" for _, layout, arrays in pieces if len(arrays[0]))
        guesses = guess_kinds(texts, dict(self._csv.types), self._csv.decimal, semicolons)
        for name in wanted:
            if doubt := guesses[name].doubt:
                files = (file for file, text in found[name] if holds(text, doubt.value))
                url = next(files, found[name][0][0]).url
                raise FormatError(
                    f"column {name!r} of {url} has {shown(doubt.value)}, {doubt.says}"
                )
        return {name: guesses[name].kind for name in wanted}

    def _matched(self, layout: Layout) -> Sequence[str]:
        """A file's names as the dataset spells them."""
        if layout is self.usual:
            return layout.names
        own = set(layout.names)
        absent = {name.casefold(): name for name in self._names if name not in own}
        return [n if n in self._names else absent.get(n.casefold(), n) for n in layout.names]

    def _places(self, layout: Layout, file: File, wanted: Sequence[str]) -> dict[str, int]:
        names = list(self._matched(layout))
        while len(names) > len(self._all_names) and not names[-1]:
            names.pop()
        counts = Counter(names)
        places = {name: place for place, name in enumerate(names)}
        for name in wanted:
            if counts[name] > 1:
                raise FormatError(
                    f"{file.url} has {counts[name]} columns named {name!r}, so a name is repeated "
                    f"or left out in its header, {_listed(names)}. Rename them, or choose others "
                    "with columns=. If the header is further down, header= counts the lines above."
                )
            if not counts[name]:
                raise FormatError(
                    f"{file.url} has no column {name!r}, unlike the dataset's first file. Its "
                    f"columns are {_listed(names)}. Choose those that all files have with columns=."
                )
        return {name: places[name] for name in wanted}

    def _extras(self, layout: Layout) -> list[int]:
        """The places of the columns that the dataset does not have. They must be empty."""
        names = () if self._chosen else self._matched(layout)
        spare = range(len(self._all_names), len(names))
        return [
            place
            for place, name in enumerate(names)
            if name not in self._names or (not name and place in spare)
        ]


_Piece = tuple[File, Layout, list[pa.Array]]  # Some of a file's rows, as text.


def _split(text: Lines, file: File, places: Sequence[int]) -> pa.Table:
    """The columns at these places, as text."""
    try:
        return _read(text, dict.fromkeys(places, pa.string()))
    except pa.ArrowInvalid as error:
        raise _ragged(text, file, error) from None


def _read(text: Lines, types: dict[int, pa.DataType], **conversion: Any) -> pa.Table:
    """Each column is named after its place, and has one chunk."""
    layout = text.layout
    names = [str(place) for place in range(len(layout.names))]
    # The parser would drop a byte-order mark from the first value.
    data = b"\n" + text.data if text.data.startswith(BOM) else text.data
    return arrow_csv.read_csv(
        pa.BufferReader(data),
        arrow_csv.ReadOptions(use_threads=False, block_size=len(data) + 1, column_names=names),
        arrow_csv.ParseOptions(
            delimiter=layout.delimiter,
            quote_char=layout.quote or False,
            newlines_in_values=text.multiline,
        ),
        arrow_csv.ConvertOptions(
            check_utf8=False,
            column_types={names[place]: type for place, type in types.items()},
            include_columns=[names[place] for place in types],
            **conversion,
        ),
    ).combine_chunks()


def _codes(text: Lines, digits: NDArray[np.bool_], decimal: str) -> Indices:
    """Where something like `007`, `0x1f` or `+49` begins. `1e+05` is not like them."""
    codes = text.codes
    hits = codes == ord("0")
    inside = codes == ord(decimal)
    inside |= digits
    np.greater(hits[1:], inside[:-1], out=hits[1:])
    if b"x" in text.data or b"X" in text.data:
        digits = digits | (codes | 32 == ord("x"))
    hits[:-1] &= digits[1:]
    if b"+" in text.data:
        hits |= codes == ord("+")
    if not hits.any():
        return np.empty(0, np.int64)
    at = np.flatnonzero(hits)
    first = at - np.isin(codes[at - 1], list(b"+-"))  # Position -1 holds the last line break.
    signs: Indices = at[codes[first - 1] | 32 != ord("e")]
    return signs


def _ragged(text: Lines, file: File, error: Exception) -> FormatError:
    found = re.search(r"Expected (\d+) columns, got (\d+): (.*)", str(error), re.DOTALL)
    if not found:
        return FormatError(f"cannot parse {file.url} as CSV: {error}")
    row = shown(found[3].replace(UNIT, " "))
    return RowError(
        f"{file.url} has ragged rows: {row} has {found[2]} fields, but the header, "
        f"{_listed(text.layout.names)}, has {found[1]}. Mend or remove the row. If that is not the "
        "header, give the number of lines above it as header=; if the delimiter is not "
        f"{text.layout.separator or text.layout.delimiter!r}, pass delimiter=."
    )


def _check_empty(columns: dict[int, pa.Array], layout: Layout, file: File) -> None:
    for place, values in columns.items():
        if matches(values, r"\S"):
            raise FormatError(
                f"{file.url} has values in column {place + 1}, {layout.names[place]!r}, which the "
                "dataset's first file lacks. Choose the columns that all files have with columns=."
            )


def _listed(names: Sequence[str] | dict[str, None]) -> str:
    first = ", ".join(map(shown, list(names)[:_NAMES_SHOWN]))
    return f"[{first}{', ...' if len(names) > _NAMES_SHOWN else ''}]"
