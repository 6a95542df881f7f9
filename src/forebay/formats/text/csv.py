"""CSV and TSV: one schema from a sample, and each block parsed into it."""

import re
import warnings
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.csv as arrow_csv

from forebay._errors import FormatError
from forebay.formats.access import Access
from forebay.formats.text import Csv, header
from forebay.formats.text.blocks import TextFormat
from forebay.formats.text.cells import MISSING, Kind, Misfit, convert, has_huge_floats, matches
from forebay.formats.text.guess import guess_kinds, holds
from forebay.formats.text.lines import BOM, Layout, Lines, RowError, after_last_break, shown
from forebay.formats.text.sample import Excerpt, read_sample
from forebay.formats.text.stream import to_utf8
from forebay.storage.files import File
from forebay.storage.listing import Listing

_TOTAL = re.compile(r'["\s,;|]*(grand )?(totals?|sum):?["\s]*[,;|\t]', re.IGNORECASE)
_NAMES_SHOWN = 12


class CsvFormat(TextFormat):
    def __init__(
        self, options: Csv, listing: Listing, columns: Sequence[str] | None, access: Access
    ) -> None:
        self.above = options.header if isinstance(options.header, int) else 0
        sample = read_sample(listing, options.encoding, self.above, access)
        super().__init__(listing, options.encoding, sample)
        self._csv, self._chosen, self.multiline = options, columns is not None, options.multiline
        layouts = (self.read_layout(excerpt.head, excerpt.file) for excerpt in sample)
        self.usual = next((layout for layout in layouts if layout.names), Layout())
        if not self.usual.names:
            raise FormatError(f"{listing.file(0).url} is empty: it has no header and no rows.")
        pieces = self._parse_sample(sample)
        self._names = self._name_columns(pieces)
        if unknown := [name for name, _ in options.types if name not in self._names]:
            raise FormatError(
                f"types= names {unknown[0]!r}, but the columns of {pieces[0][0].url} are "
                f"{_listed(self._names)}."
            )
        wanted = [name for name in columns if name in self._names] if columns is not None else None
        self.settle(self._settle_kinds(pieces, wanted), (options, self._chosen))

    def read_layout(self, head: bytes, file: File) -> Layout:
        return header.read_layout(head, file, self._csv)

    def parse(self, text: Lines, file: File) -> pa.Table:
        data, rows = text.rows(file.url)
        if not rows:
            return self.table([pa.nulls(0, kind.type) for kind in self.kinds.values()], 0)
        data = to_utf8(data, self.encoding, file.url)
        places = self._places(text.layout, file, self.columns)
        extras = self._extras(text.layout)
        texts = dict.fromkeys([*places.values(), *extras] or [0], pa.string())
        arrays = self._parse_numbers(data, text, places, texts) or _split(data, text, file, texts)
        _check_empty(extras, arrays, text.layout, file)
        converted = []
        for name, kind in self.kinds.items():
            values = arrays[places[name]]
            try:
                converted.append(values if values.type == kind.type else convert(values, kind))
            except Misfit as misfit:
                raise misfit.error(file.url, name, kind) from None
        return self.table(converted, rows)

    def _parse_numbers(
        self, data: bytes, text: Lines, places: dict[str, int], texts: dict[int, pa.DataType]
    ) -> dict[int, pa.Array] | None:
        """The quick way: the parser makes the numbers itself, if it cannot get any wrong."""
        numbers = {
            places[name]: kind
            for name, kind in self.kinds.items()
            if pa.types.is_integer(kind.type) or kind.type in (pa.float32(), pa.float64())
        }
        marks = {kind.decimal or "." for kind in numbers.values()}
        if len(marks) != 1 or text.layout.delimiter in marks or _may_have_codes(data, *marks):
            return None
        types = texts | {place: kind.type for place, kind in numbers.items()}
        # Looking for missing values takes a tenth of the time, so it is done only where needed.
        missing = list(MISSING) if self._gaps else []
        try:
            arrays = _read(data, text, types, null_values=missing, decimal_point=marks.pop())
        except pa.ArrowInvalid:
            self._gaps = True
            return None
        return None if any(has_huge_floats(arrays[place]) for place in numbers) else arrays

    _gaps = False

    def _parse_sample(self, sample: Sequence[Excerpt]) -> list["_Piece"]:
        starts, others = [], []
        for excerpt in sample:
            file, layout = excerpt.file, self.layout(excerpt.head, excerpt.file)
            if not layout.names:
                continue
            every = dict.fromkeys(range(len(layout.names)), pa.string())
            text = Lines(excerpt.start[len(layout.top) :], layout)
            self.multiline |= text.multiline
            if not excerpt.whole:
                text = Lines(text.data[: text.complete], layout)
            starts.append((file, layout, self._strings(text, file, every)))
            if excerpt.whole:
                _warn_of_totals(text, file)
            for other in () if self.multiline else excerpt.others:
                text = Lines(other, layout)
                try:
                    others.append((file, layout, self._strings(text, file, every)))
                except RowError:  # It may start inside a quoted field. If not, its block will tell.
                    self.multiline |= bool(layout.quote and layout.quote.encode() in other)
                self.multiline |= text.multiline
        return starts if self.multiline else starts + others

    def _strings(
        self, text: Lines, file: File, types: dict[int, pa.DataType]
    ) -> dict[int, pa.Array]:
        data, rows = text.rows(file.url)
        if not rows:
            return dict.fromkeys(types, pa.nulls(0, pa.string()))
        return _split(to_utf8(data, self.encoding, file.url), text, file, types)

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
                _check_empty(self._extras(layout), arrays, layout, file)
                for place, name in enumerate(self._matched(layout)):
                    if name in found:
                        found[name].append((file, arrays[place]))
        texts = {name: pa.concat_arrays([text for _, text in found[name]]) for name in found}
        guesses = guess_kinds(texts, dict(self._csv.types), self._csv.decimal, self.usual.delimiter)
        for name in wanted:
            if doubt := guesses[name].doubt:
                files = (file for file, text in found[name] if holds(text, doubt.value))
                url = next(files, found[name][0][0]).url
                message = f"column {name!r} of {url} has {shown(doubt.value)}, {doubt.says}"
                if doubt.fatal:
                    raise FormatError(message)
                warnings.warn(message, stacklevel=2)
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
        counts, places = Counter(names), {name: place for place, name in enumerate(names)}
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


_Piece = tuple[File, Layout, dict[int, pa.Array]]  # Some of a file's rows, as text.


def _read(
    data: bytes,
    text: Lines,
    types: dict[int, pa.DataType],
    on_ragged: Any = None,
    **conversion: Any,
) -> dict[int, pa.Array]:
    """The columns at these places."""
    layout = text.layout
    names = [str(place) for place in range(len(layout.names))]
    if data.startswith(BOM):  # The parser would drop it from the first value.
        data = b"\n" + data
    table = arrow_csv.read_csv(
        pa.BufferReader(data),
        arrow_csv.ReadOptions(use_threads=False, block_size=len(data) + 1, column_names=names),
        arrow_csv.ParseOptions(
            delimiter=layout.delimiter,
            quote_char=layout.quote or False,
            newlines_in_values=text.multiline,
            invalid_row_handler=on_ragged,
        ),
        arrow_csv.ConvertOptions(
            check_utf8=False,
            column_types={names[place]: type for place, type in types.items()},
            include_columns=[names[place] for place in types],
            **conversion,
        ),
    )
    return {
        place: column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
        for place, column in zip(types, table.columns, strict=True)
    }


def _split(
    data: bytes, text: Lines, file: File, types: dict[int, pa.DataType]
) -> dict[int, pa.Array]:
    try:
        return _read(data, text, types)
    except pa.ArrowInvalid as error:
        raise _ragged(data, text, file, error) from None


def _ragged(data: bytes, text: Lines, file: File, error: Exception) -> FormatError:
    found = re.search(r"Expected (\d+) columns, got (\d+): (.*)", str(error), re.DOTALL)
    if not found:
        return FormatError(f"cannot parse {file.url} as CSV: {error}")
    return RowError(
        f"{file.url} has ragged rows: {shown(found[3])} has {found[2]} fields, but the header, "
        f"{_listed(text.layout.names)}, has {found[1]}. Mend or remove the row. If that is not the "
        "header, give the number of lines above it as header=; if the delimiter is not "
        f"{text.layout.delimiter!r}, pass delimiter=."
    )


def _may_have_codes(data: bytes, decimal: str) -> bool:
    """Whether a `007`, `0x1f` or `+49` is anywhere in the text. `1e+05` is not like them."""
    if b"+" in data and data.count(b"+") > data.count(b"e+") + data.count(b"E+"):
        return True
    codes = np.frombuffer(b"\n\n" + data, np.uint8)
    digit = codes - ord("0") < 10
    zeros = (codes[2:-1] == ord("0")) > (digit[1:-2] | (codes[1:-2] == ord(decimal)))
    hexadecimal = b"x" in data or b"X" in data
    zeros &= digit[3:] | (codes[3:] | 32 == ord("x")) if hexadecimal else digit[3:]
    at = np.flatnonzero(zeros)
    signed = (codes[at + 1] == ord("-")) | (codes[at + 1] == ord("+"))
    return not (signed & (codes[at] | 32 == ord("e"))).all()


def _warn_of_totals(text: Lines, file: File) -> None:
    end = text.data[-4096:].rstrip(b"\r\n,; \t")
    last = end[after_last_break(end) :].decode("latin-1")
    if text.layout.repeat and _TOTAL.match(last):
        warnings.warn(
            f"the last row of {file.url}, {shown(last)}, looks like a row of totals. It is read as "
            "a sample like the others, so remove it if it is not one.",
            stacklevel=2,
        )


def _check_empty(
    places: Sequence[int], arrays: dict[int, pa.Array], layout: Layout, file: File
) -> None:
    for place in places:
        if matches(arrays[place], r"\S"):
            raise FormatError(
                f"{file.url} has values in column {place + 1}, {layout.names[place]!r}, which the "
                "dataset's first file lacks. Choose the columns that all files have with columns=."
            )


def _listed(names: Sequence[str] | dict[str, None]) -> str:
    first = ", ".join(map(shown, list(names)[:_NAMES_SHOWN]))
    return f"[{first}{', ...' if len(names) > _NAMES_SHOWN else ''}]"
