"""Read a CSV file's head: the lines around its header, and its columns' names.

A line is left out only where the file allows no other reading. Where it allows two, the error
names the option that decides.
"""

import re
from dataclasses import replace
from itertools import pairwise, zip_longest
from statistics import median_high
from typing import NamedTuple

import numpy as np

from forebay._errors import FormatError
from forebay.formats.text.cells import MISSING, is_number, spells_number
from forebay.formats.text.csv import delimiters
from forebay.formats.text.csv.opener import Csv
from forebay.formats.text.lines import BOM, FILLER, UNIT, Layout, Lines, shown
from forebay.formats.text.stream import to_utf8
from forebay.storage.files import File

RECORDS = 64  # That are looked at.
WINDOW = 8  # Rows that show whether a column holds numbers.
MANY_NAMES = 100  # So many whole numbers in a row of data would not all differ.
_DIGITS = re.compile(r"\d+")
_NO_VALUE = {"-", *map(str.lower, MISSING)}
_EXCEL_HINT = re.compile(rb'"?sep=([^\r\n])"?[,;]*(\r\n|\r|\n)', re.IGNORECASE)


class Record(NamedTuple):
    """One row of a file's head."""

    text: bytes
    line: int  # How many lines of the file are above it.
    stop: int  # Where the next one starts.
    cells: list[str]
    extent: int  # How many cells there are up to the last that is filled.


def read_layout(head: bytes, file: File, options: Csv) -> Layout:
    """A file with nothing in it has no names."""
    start = len(BOM) if head.startswith(BOM) else 0
    delimiter = options.delimiter
    if isinstance(options.header, int):
        start += sum(map(len, head[start:].splitlines(keepends=True)[: options.header]))
    if hint := _EXCEL_HINT.match(head, start):
        start = hint.end()
        delimiter = delimiter or (hint[1].decode() if hint[1].isascii() else None)
    body = head[start:]
    delimiter = delimiter or delimiters.sniff(body, file, options)
    layout = Layout(head[:start], (), delimiter, options.quote, escape=options.escape)
    if len(delimiter) > 1:
        layout = replace(layout, delimiter=UNIT, separator=delimiter)
    if not (records := _records(body, replace(layout, padded=True), file, options)):
        return layout
    filled = [record for record in records if record.extent]
    if isinstance(options.header, tuple):
        return replace(layout, names=options.header, padded=_padded(filled[0], layout))
    header = filled[0] if options.header is not None else _below_titles(records, file)
    rows = [record for record in filled if record.stop > header.stop]
    # A line that repeats one name may be a value. One that repeats several is no row.
    several = header.extent > 1 and any(map(_is_word, header.cells))
    repeats = several or _names_numbers(header, rows)
    rows = [row for row in rows if not repeats or row.text.removeprefix(BOM) != header.text]
    if not options.delimiter and rows:
        delimiters.check([record.text for record in (header, *rows)], delimiter, file)
    if options.header is None and _is_data(header, rows):
        raise FormatError(
            f"{file.url} seems to have no header: it starts with {shown(header.text)}, which is "
            'like the rows below or repeated there. Name its columns with header=["a", "b", ...], '
            f"or pass header={header.line} if those are their names."
        )
    names = _names(header, rows, delimiter)
    last = rows[0] if rows and _drops_units(names, rows, file, options) else header
    return replace(
        layout,
        top=head[: start + last.stop],
        names=names,
        padded=_padded(header, layout),
        repeat=header.text if repeats else b"",
    )


def _names(header: Record, rows: list[Record], delimiter: str) -> tuple[str, ...]:
    """The header's names, with an empty one where every row has a field more."""
    names = tuple(header.cells)
    if not rows or any(len(row.cells) != len(names) + 1 for row in rows):
        return names
    if all(row.extent <= len(names) for row in rows):
        return (*names, "")  # The rows end in a delimiter.
    # R names its rows, each differently. Among bare words, a comma too many may be in a value.
    distinct = len({row.cells[0] for row in rows}) == len(rows)
    bare = delimiter == "," and (len(rows) == 1 or any(row.text[:1].isalpha() for row in rows))
    return ("", *names) if distinct and not bare else names


def _drops_units(names: tuple[str, ...], rows: list[Record], file: File, options: Csv) -> bool:
    """Whether the first row is left out. It may hold units if it has no number above numbers."""
    first, *below = rows
    places = _number_columns(below or rows)
    cells = [cell for place, cell in enumerate(first.cells) if place in places]
    if options.units == "keep" or any(map(spells_number, cells)):
        return False
    if options.units == "drop":
        return any(cell not in MISSING for cell in cells or first.cells)
    texts = {name for name, kind in options.types if not is_number(kind.type)}
    columns = zip(names, *(row.cells for row in rows), strict=False)
    for name, cell, *values in columns:
        numbers = sum(map(spells_number, values))
        odd = not (cell in MISSING or spells_number(cell) or name in texts)
        if odd and numbers > 1 and not any(map(_is_word, values)):
            raise FormatError(
                f"{file.url} has {shown(first.text)} under its header, and numbers in column "
                f'{name!r} only below that. Pass units="drop" to leave that row out, '
                f"header={first.line} if it holds the names, or types={{{name!r}: str}} or "
                'units="keep" if it is a sample.'
            )
    return False


def _records(body: bytes, layout: Layout, file: File, options: Csv) -> list[Record]:
    """The first rows, blank ones too, or none if all are blank."""
    lines = Lines(body, layout)
    edges = lines.delimiters()
    records: list[Record] = []
    start = 0
    # An unclosed header is still a header: the parser will report it.
    for end in lines.ends.tolist() or [len(lines.data) - 1]:
        if end >= start:
            inner = edges[slice(*np.searchsorted(edges, [start, end]))].tolist()
            fields = (
                lines.data[left + 1 : right] for left, right in pairwise([start - 1, *inner, end])
            )
            cells = [_cell(field, layout, file, options) for field in fields]
            extent = max((at for at, cell in enumerate(cells, 1) if cell), default=0)
            stop = end + (2 if body[end : end + 2] == b"\r\n" else 1)
            if extent or (records and records[-1].extent):
                line = len((layout.top.removeprefix(BOM) + body[:start]).splitlines())
                records.append(Record(lines.data[start:end], line, stop, cells, extent))
            start = stop
        if len(records) == RECORDS:
            break
    return records


def _cell(field: bytes, layout: Layout, file: File, options: Csv) -> str:
    cell = to_utf8(field.replace(FILLER, b""), options.encoding, file.url).decode()
    cell = cell.strip()
    quote = layout.quote
    if quote and len(cell) > 1 and cell[0] == cell[-1] == quote:
        return cell[1:-1].replace(2 * quote, quote).strip()
    return cell


def _padded(record: Record, layout: Layout) -> bool:
    delimiter = layout.delimiter.encode()
    return (
        record.text.count(delimiter + b" ") == record.text.count(delimiter) > 0 < record.extent - 1
    )


def _below_titles(records: list[Record], file: File) -> Record:
    """The header: the first line as wide as the table, if those above it cannot be rows."""
    filled = [record for record in records if record.extent]
    width = median_high(record.extent for record in filled[len(filled) // 2 :])
    for at, record in enumerate(filled):
        below = filled[at + 1 :]
        comment = record.text.startswith(b"#") and below and _names_numbers(below[0], below[1:])
        if record.extent >= width and not comment:
            break
    above = [line for line in filled[:at] if not line.text.startswith((b"#", b"```"))]
    if not above:
        return record
    numbers = {place for place, cell in enumerate(record.cells) if spells_number(cell)}
    titles = all(line.extent == 1 for line in above)
    apart = not records[records.index(record) - 1].extent
    if not (titles or apart) or numbers & _number_columns(above[1:]):
        return filled[0]
    if _names_numbers(record, below) or (apart and titles and (below or len(above) == 1)):
        return record
    if apart and below:
        raise FormatError(
            f"the header of {file.url} could be {shown(above[0].text)} or {shown(record.text)}. "
            f"Pass header={above[0].line} or header={record.line}."
        )
    return filled[0]


def _number_columns(rows: list[Record]) -> set[int]:
    """The columns whose first filled cells are mostly numbers."""
    columns = zip_longest(*(row.cells for row in rows[:WINDOW]), fillvalue="")
    return {
        place
        for place, cells in enumerate(columns)
        if sum(map(spells_number, cells)) > sum(map(_is_word, cells))
    }


def _names_numbers(header: Record, rows: list[Record]) -> bool:
    """Whether a word stands above numbers, as it does in a header and not in a row."""
    words = (at for at, cell in enumerate(header.cells) if _is_word(cell))
    return not _number_columns(rows).isdisjoint(words)


def _is_word(cell: str) -> bool:
    return cell.lower() not in _NO_VALUE and not spells_number(cell)


def _is_data(header: Record, rows: list[Record]) -> bool:
    """Whether the first line could be a row, since a cell of it is like those below."""
    if _names_numbers(header, rows):
        return False
    for cell, *values in zip(*(row.cells for row in (header, *rows)), strict=False):
        if _is_word(cell) and _DIGITS.sub("0", cell) in (_DIGITS.sub("0", v) for v in values):
            return True
    numbers = [cell for cell in header.cells if spells_number(cell)]
    if not numbers or not _number_columns(rows):
        return False
    if not all(number.isdecimal() and len(number) < 20 for number in numbers):
        return True
    # pandas numbers columns from 0, and tables of years or of genes name them by numbers too.
    values = list(map(int, numbers))
    steps = {right - left for left, right in pairwise(values)}
    counted = steps <= {1} and values[0] == 0 and not any(map(_is_word, header.cells[1:]))
    if len(values) < 3 and header.cells[0]:  # A row of labels may well be `0` or `0,1`.
        counted &= not _is_word(header.cells[0]) and any(
            "." in cell and spells_number(cell) for row in rows for cell in row.cells
        )
    years = len(steps) == 1 and 0 not in steps and all(1800 <= value <= 2200 for value in values)
    return not (counted or years or len(set(values)) == len(values) >= MANY_NAMES)
