"""Read a CSV file's head: the lines around its header, and its columns' names.

A line is left out only where the file allows no other reading. Where it allows two, the error
names the option that decides.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise, zip_longest
from statistics import median_high
from typing import NamedTuple

from forebay._errors import FormatError
from forebay.formats.text.cells import MISSING, is_number, spells_number
from forebay.formats.text.csv import delimiters
from forebay.formats.text.csv.options import CsvOptions
from forebay.formats.text.csv.parsing import split_row
from forebay.formats.text.lines import BOM, UNIT, Lines, TextDialect, shown
from forebay.formats.text.sample import Excerpt
from forebay.formats.text.stream import to_utf8
from forebay.storage.files import File

ROWS = 64  # So many of a file's first rows are looked at.
WINDOW = 8  # So many rows show whether a column holds numbers.
MANY_NAMES = 100  # So many whole numbers in a row of data would not all differ.
_DIGITS = re.compile(r"\d+")
_NUMBERED_NAME = re.compile(r"[A-Za-z]+\d")  # Such as `x1` or `col0`.
_NO_VALUE = {"-", *map(str.lower, MISSING)}
_EXCEL_HINT = re.compile(rb'"?sep=([^\r\n])"?[,;]*(\r\n|\r|\n)', re.IGNORECASE)


class HeadRow(NamedTuple):
    """One row of a file's head."""

    text: bytes
    line: int  # How many lines of the file are above it.
    stop: int  # Where the next row starts.
    cells: list[str]
    extent: int  # How many cells there are up to the last that is filled.


def read_dialect(head: bytes, file: File, options: CsvOptions) -> TextDialect:
    """How a file is written, judging by its head. A file with nothing in it has no names."""
    start = len(BOM) if head.startswith(BOM) else 0
    delimiter = options.delimiter
    if isinstance(options.header, int):
        start += sum(map(len, head[start:].splitlines(keepends=True)[: options.header]))
    if hint := _EXCEL_HINT.match(head, start):
        start = hint.end()
        delimiter = delimiter or (hint[1].decode() if hint[1].isascii() else None)
    body = head[start:]
    delimiter = delimiter or delimiters.sniff(body, file, options)
    dialect = TextDialect(head[:start], (), delimiter, options.quote, escape=options.escape)
    if len(delimiter) > 1:
        dialect = replace(dialect, delimiter=UNIT, separator=delimiter)
    if not (head_rows := _head_rows(body, dialect, file, options)):
        return dialect
    filled = [row for row in head_rows if row.extent]
    if isinstance(options.header, tuple):
        return replace(dialect, names=options.header, padded=_padded(filled[0], dialect))
    header = filled[0] if options.header is not None else _below_titles(head_rows, file)
    rows = [row for row in filled if row.stop > header.stop]
    # A line that repeats one name may be a value. One that repeats several is no row.
    several = header.extent > 1 and any(map(_is_word, header.cells))
    repeats = several or _names_numbers(header, rows)
    rows = [row for row in rows if not repeats or row.text.removeprefix(BOM) != header.text]
    if not options.delimiter and rows:
        delimiters.check([row.text for row in (header, *rows)], delimiter, file)
    if options.header is None and _is_data(header, rows):
        raise FormatError(
            f"{file.url} seems to have no header: it starts with {shown(header.text)}, which is "
            'like the rows below or repeated there. Name its columns with header=["a", "b", ...], '
            f"or pass header={header.line} if those are their names."
        )
    names = _names(header, rows, delimiter)
    last = rows[0] if rows and _drops_units(names, rows, file, options) else header
    return replace(
        dialect,
        top=head[: start + last.stop],
        names=names,
        padded=_padded(header, dialect),
        repeat=header.text if repeats else b"",
    )


def check_later_units(shards: Sequence[Excerpt], usual: TextDialect, options: CsvOptions) -> None:
    """Raise for a row of units in one of the shards that have the first file's header.

    This is for tiny datasets. In others such a row is a rare word among numbers, which is refused.
    """
    if isinstance(options.header, tuple):
        return
    heads = [_head_rows(each.head[len(usual.top) :], usual, each.file, options) for each in shards]
    numbers = [row for at, rows in enumerate(heads) for row in rows[bool(at) :] if row.extent]
    for shard, rows in zip(shards[1:], heads[1:], strict=True):
        if rows and rows[0].text != usual.repeat:
            _drops_units(usual.names, [rows[0], *numbers], shard.file, options)


def _names(header: HeadRow, rows: list[HeadRow], delimiter: str) -> tuple[str, ...]:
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


def _drops_units(
    names: tuple[str, ...], rows: list[HeadRow], file: File, options: CsvOptions
) -> bool:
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


def _head_rows(body: bytes, dialect: TextDialect, file: File, options: CsvOptions) -> list[HeadRow]:
    """The first rows, blank ones too, or none if all are blank."""
    lines = Lines(body, replace(dialect, padded=True))
    rows: list[HeadRow] = []
    start = 0
    # An unclosed header is still a header: the parser will report it.
    for end in lines.ends.tolist() or [len(lines.data) - 1]:
        if end >= start:
            text = lines.data[start:end]
            cells = split_row(to_utf8(text, options.encoding, file.url).decode(), dialect)
            extent = max((at for at, cell in enumerate(cells, 1) if cell), default=0)
            stop = end + (2 if body.startswith(b"\r\n", end) else 1)
            if extent or (rows and rows[-1].extent):
                line = len((dialect.top.removeprefix(BOM) + body[:start]).splitlines())
                rows.append(HeadRow(text, line, stop, cells, extent))
            start = stop
        if len(rows) == ROWS:
            break
    return rows


def _padded(row: HeadRow, dialect: TextDialect) -> bool:
    """Whether a space follows each of the row's delimiters."""
    delimiter = dialect.delimiter.encode()
    return row.text.count(delimiter + b" ") == row.text.count(delimiter) > 0 < row.extent - 1


def _below_titles(head_rows: list[HeadRow], file: File) -> HeadRow:
    """The header: the first line as wide as the table, if those above it cannot be rows."""
    filled = [row for row in head_rows if row.extent]
    width = median_high(row.extent for row in filled[len(filled) // 2 :])
    for at, row in enumerate(filled):
        below = filled[at + 1 :]
        comment = row.text.startswith(b"#") and below and _names_numbers(below[0], below[1:])
        if row.extent >= width and not comment:
            break
    above = [line for line in filled[:at] if not line.text.startswith((b"#", b"```"))]
    if not above:
        return row
    numbers = {place for place, cell in enumerate(row.cells) if spells_number(cell)}
    titles = all(line.extent == 1 for line in above)
    apart = not head_rows[head_rows.index(row) - 1].extent
    if not (titles or apart) or numbers & _number_columns(above[1:]):
        return filled[0]
    if _names_numbers(row, below) or (apart and titles and (below or len(above) == 1)):
        return row
    if apart and below:
        raise FormatError(
            f"the header of {file.url} could be {shown(above[0].text)} or {shown(row.text)}. "
            f"Pass header={above[0].line} or header={row.line}."
        )
    return filled[0]


def _number_columns(rows: list[HeadRow]) -> set[int]:
    """The columns whose first filled cells are mostly numbers."""
    columns = zip_longest(*(row.cells for row in rows[:WINDOW]), fillvalue="")
    return {
        place
        for place, cells in enumerate(columns)
        if sum(map(spells_number, cells)) > sum(map(_is_word, cells))
    }


def _names_numbers(header: HeadRow, rows: list[HeadRow]) -> bool:
    """Whether a word stands above numbers, as it does in a header and not in a row."""
    words = (at for at, cell in enumerate(header.cells) if _is_word(cell))
    return not _number_columns(rows).isdisjoint(words)


def _is_word(cell: str) -> bool:
    return cell.lower() not in _NO_VALUE and not spells_number(cell)


def _is_data(header: HeadRow, rows: list[HeadRow]) -> bool:
    """Whether the first line could be a row, since a cell of it is like those below."""
    if _names_numbers(header, rows):
        return False
    # Columns often have names such as `x1`, so a whole line of those is a row only if one repeats.
    numbered = header.extent > 1 and all(map(_NUMBERED_NAME.fullmatch, header.cells))
    form: Callable[[str], str] = str if numbered else partial(_DIGITS.sub, "0")
    for cell, *values in zip(*(row.cells for row in (header, *rows)), strict=False):
        if _is_word(cell) and form(cell) in map(form, values):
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
