"""Read a CSV file's head: its delimiter, the lines above its header, and its columns' names."""

import csv
import re
from collections import Counter
from dataclasses import replace
from itertools import pairwise
from statistics import median_high
from typing import NamedTuple

import numpy as np

from forebay._errors import FormatError
from forebay.formats.text import Csv
from forebay.formats.text.cells import MISSING
from forebay.formats.text.lines import BOM, Layout, Lines, shown
from forebay.formats.text.stream import to_utf8
from forebay.storage.files import File

DELIMITERS = ",;\t|"
RARE_DELIMITERS = " :^~\x01"  # Suggested, but never chosen.
RECORDS = 64  # That are looked at.
WINDOW = 8  # Lines that must agree on a delimiter.
MANY_NAMES = 100  # So many whole numbers in a row of data would not all differ.
_NUMBER = re.compile(r"\s*[-+]?(\d+([.,]\d*)?|\.\d+)([eE][-+]?\d+)?\s*")
_NO_VALUE = {"nan", "-", *map(str.lower, MISSING)}
_EXCEL_HINT = re.compile(rb'"?sep=([^\r\n])"?[,;]*(\r\n|\r|\n)', re.IGNORECASE)


class Record(NamedTuple):
    text: bytes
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
        start, delimiter = (
            hint.end(),
            delimiter or (hint[1].decode() if hint[1].isascii() else None),
        )
    body = head[start:]
    layout = Layout(head[:start], (), delimiter or _sniff(body, file, options), options.quote)
    if not (records := _records(body, replace(layout, padded=True), file, options)):
        return layout
    filled = [record for record in records if record.extent]
    if isinstance(options.header, tuple):
        return replace(layout, names=options.header, padded=_padded(filled[0], layout))
    header = filled[0] if options.header is not None else _below_titles(records)
    rows = [record for record in filled if record.stop > header.stop]
    if options.header is None and rows and _is_data(header, rows):
        raise FormatError(
            f"{file.url} seems to have no header: it starts with {shown(header.text)}. Name its "
            'columns with header=["a", "b", ...], or pass header=0 if those are their names.'
        )
    if not delimiter and len(header.cells) == 1 and (other := _rare_delimiter(header, rows)):
        raise FormatError(
            f"{file.url} has one column, with values such as {shown(rows[0].text)}. If those are "
            f'several fields, pass delimiter={other!r}. If not, confirm with delimiter=",".'
        )
    names = [cell.strip() for cell in header.cells]
    if rows and all(len(row.cells) - 1 == len(names) >= row.extent for row in rows[:-1] or rows):
        names.append("")  # The rows end in a delimiter, and the header does not.
    return replace(
        layout,
        top=head[: start + header.stop],
        names=tuple(names),
        padded=_padded(header, layout),
        repeat=header.text if _names_numbers(header, rows) else b"",
    )


def _sniff(body: bytes, file: File, options: Csv) -> str:
    """Ask `csv.Sniffer`, which is misled by quoted text and by titles, so it is shown neither."""
    text = body.decode("latin-1")
    if quote := options.quote and re.escape(options.quote):
        text = re.sub(
            f"(?<![^{DELIMITERS}\r\n ]){quote}[^{quote}]*({quote}{{2}}[^{quote}]*)*{quote}?",
            "x",
            text,
        )
    lines = [line for line in re.split("[\r\n]+", text, maxsplit=RECORDS)[:RECORDS] if line.strip()]
    lines = ["x" + re.sub(f"[^{DELIMITERS}]+", "", line) for line in lines]
    sniffer = csv.Sniffer()
    sniffer.preferred = list("\t;,|")  # Where several fit, the commas are inside the values.
    for skipped in range(len(lines) - min(WINDOW, (len(lines) + 1) // 2) + 1):
        try:
            return sniffer.sniff("\n".join(lines[skipped : skipped + WINDOW]), DELIMITERS).delimiter
        except csv.Error:
            continue
    # One column, or ragged rows, which the parser will report.
    usual = "\t" if ".tsv" in file.key.rpartition("/")[2].lower() else ","
    return max(usual + DELIMITERS, key="".join(lines[:1]).count)


def _rare_delimiter(header: Record, rows: list[Record]) -> str | None:
    """One that would cut every line alike and lay bare some numbers. Text often holds these."""
    for delimiter in RARE_DELIMITERS:
        cut = [row.cells[0].split(delimiter.strip(" ") or None) for row in (header, *rows)]
        if rows and len(cut[0]) > 1 and all(len(cells) == len(cut[0]) for cells in cut):
            columns = zip(*cut[1:], strict=True)
            if any(all(map(_NUMBER.fullmatch, column)) for column in columns):
                return delimiter
    return None


def _records(body: bytes, layout: Layout, file: File, options: Csv) -> list[Record]:
    """The first rows, blank ones too, or none if all are blank."""
    lines = Lines(body, layout)
    delimiters, records, start = lines.delimiters(), list[Record](), 0
    # An unclosed header is still a header: the parser will report it.
    for end in lines.ends.tolist() or [len(lines.data) - 1]:
        if end >= start:
            inner = delimiters[slice(*np.searchsorted(delimiters, [start, end]))].tolist()
            cells = [
                _unquote(
                    to_utf8(body[left + 1 : right], options.encoding, file.url).decode(), layout
                )
                for left, right in pairwise([start - 1, *inner, end])
            ]
            extent = max((at for at, cell in enumerate(cells, 1) if cell.strip()), default=0)
            stop = end + (2 if body[end : end + 2] == b"\r\n" else 1)
            if extent or (records and records[-1].extent):
                records.append(Record(body[start:end], stop, cells, extent))
            start = stop
        if len(records) == RECORDS:
            break
    return records


def _unquote(cell: str, layout: Layout) -> str:
    quote, bare = layout.quote, cell.strip(" ")
    if quote and len(bare) > 1 and bare[0] == bare[-1] == quote:
        return bare[1:-1].replace(2 * quote, quote)
    return cell


def _padded(record: Record, layout: Layout) -> bool:
    delimiter = layout.delimiter.encode()
    return (
        record.text.count(delimiter + b" ") == record.text.count(delimiter) > 0 < record.extent - 1
    )


def _below_titles(records: list[Record]) -> Record:
    """The header. Lines are passed over only where they are plainly no part of the table."""
    filled = [record for record in records if record.extent]
    width = median_high(record.extent for record in filled[len(filled) // 2 :])
    for at, record in enumerate(records):
        above, below = records[:at], [row for row in records[at + 1 :] if row.extent]
        comment = record.text.startswith(b"#") and below and _names_numbers(below[0], below[1:])
        if record.extent < width or comment:
            continue
        remarks = all(line.text.startswith((b"#", b"```")) or not line.extent for line in above)
        titles = all(line.extent <= 1 or line.text.startswith(b"#") for line in above)
        if remarks or not above[-1].extent or (titles and _names_numbers(record, below)):
            return record
        break
    return filled[0]


def _number_columns(rows: list[Record]) -> set[int]:
    """The columns whose first cells are numbers or empty, but not all empty."""
    cells = [
        (at, cell) for row in rows[:WINDOW] for at, cell in enumerate(row.cells) if cell.strip()
    ]
    numbers = Counter(at for at, cell in cells if _NUMBER.fullmatch(cell))
    filled = Counter(at for at, _ in cells)
    return {at for at, count in numbers.items() if 2 * count > filled[at]}


def _names_numbers(header: Record, rows: list[Record]) -> bool:
    """Whether a word stands above numbers, as it does in a header and not in a row."""
    words = (at for at, cell in enumerate(header.cells) if _is_word(cell))
    return not _number_columns(rows).isdisjoint(words)


def _is_word(cell: str) -> bool:
    return cell.strip().lower() not in _NO_VALUE and not _NUMBER.fullmatch(cell)


def _is_data(header: Record, rows: list[Record]) -> bool:
    numbers = [cell.strip() for cell in header.cells if _NUMBER.fullmatch(cell)]
    if not numbers or _names_numbers(header, rows) or not _number_columns(rows):
        return False
    if not all(number.isdecimal() and len(number) < 20 for number in numbers):
        return True
    # pandas numbers columns from 0, and tables of years or of genes name them by numbers too.
    values = list(map(int, numbers))
    steps = {right - left for left, right in pairwise(values)}
    counted = steps <= {1} and values[0] == 0 and not any(map(_is_word, header.cells[1:]))
    years = len(steps) == 1 and 0 not in steps and all(1800 <= value <= 2200 for value in values)
    return not (counted or years or len(set(values)) == len(values) >= MANY_NAMES)
