"""Split the rows of a CSV file into cells, with pyarrow's parser where there are many."""

import re
from collections.abc import Iterable, Sequence
from typing import Any

import pyarrow as pa
import pyarrow.csv as arrow_csv

from forebay._errors import FormatError
from forebay.formats.text.lines import BOM, FILLER, UNIT, Lines, RowError, TextDialect, shown
from forebay.storage.files import File

_NAMES_SHOWN = 12


def split_row(row: str, dialect: TextDialect) -> list[str]:
    """One row's cells, without their quotes and the spaces around them."""
    delimiter = re.escape(dialect.delimiter)
    quote = dialect.quote
    quoted = "(?:{0}(?:[^{0}]+|{0}{0})*+)?".format(re.escape(quote)) if quote else ""
    field = f"(?:^|{delimiter}(?:(?!{delimiter}) )?)({quoted}[^{delimiter}]*)"
    return [
        cell[1:-1].replace(2 * quote, quote).strip()
        if quote and len(cell) > 1 and cell[0] == cell[-1] == quote
        else cell
        for cell in map(str.strip, re.findall(field, row.replace(FILLER.decode(), "")))
    ]


def split_columns(text: Lines, file: File, places: Iterable[int]) -> pa.Table:
    """The columns at these places, as text. Each is named after its place, and has one chunk."""
    try:
        return read_columns(text, dict.fromkeys(places, pa.string()))
    except pa.ArrowInvalid as error:
        ragged = re.search(r"Expected (\d+) columns, got (\d+): (.*)", str(error), re.DOTALL)
        if not ragged:
            raise FormatError(f"cannot parse {file.url} as CSV: {error}") from None
        dialect = text.dialect
        raise RowError(
            f"{file.url} has ragged rows: {shown(ragged[3].replace(UNIT, ' '))} has {ragged[2]} "
            f"fields, but the header, {listed(dialect.names)}, has {ragged[1]}. Mend or remove the "
            "row. If that is not the header, give the number of lines above it as header=; if the "
            f"delimiter is not {dialect.separator or dialect.delimiter!r}, pass delimiter=."
        ) from None


def arrays_of(table: pa.Table) -> list[pa.Array]:
    return [column.chunk(0) for column in table.columns]


def listed(names: Sequence[str]) -> str:
    """Column names, for a message."""
    first = ", ".join(map(shown, names[:_NAMES_SHOWN]))
    return f"[{first}{', ...' if len(names) > _NAMES_SHOWN else ''}]"


def read_columns(text: Lines, types: dict[int, pa.DataType], **conversion: Any) -> pa.Table:
    dialect = text.dialect
    names = [str(place) for place in range(len(dialect.names))]
    named = {names[place]: type for place, type in types.items()}
    # The parser would drop a byte-order mark from the first value.
    data = b"\n" + text.data if text.data.startswith(BOM) else text.data
    return arrow_csv.read_csv(
        pa.BufferReader(data),
        arrow_csv.ReadOptions(use_threads=False, block_size=len(data) + 1, column_names=names),
        arrow_csv.ParseOptions(
            delimiter=dialect.delimiter,
            quote_char=dialect.quote or False,
            newlines_in_values=text.multiline,
        ),
        arrow_csv.ConvertOptions(
            check_utf8=False, column_types=named, include_columns=list(named), **conversion
        ),
    ).combine_chunks()
