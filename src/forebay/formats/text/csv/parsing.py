"""Split the rows of a CSV file into cells, with pyarrow's parser where there are many."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.csv as arrow_csv
from numpy.typing import NDArray

from forebay._errors import FormatError
from forebay.formats.text.cells import MISSING, ColumnKind, has_huge_floats
from forebay.formats.text.lines import BOM, FILLER, UNIT, Lines, RowError, TextDialect, shown
from forebay.order.hashing import NO_INDICES, Indices
from forebay.storage.files import File

_NAMES_SHOWN = 12
_FLOATS = {pa.float32().id, pa.float64().id}
_PLAIN = _FLOATS | {pa.type_for_alias(f"{u}int{n}").id for u in ("", "u") for n in (8, 16, 32, 64)}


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
        return _read(text, dict.fromkeys(places, pa.string()))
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


class NumberParser:
    """Lets pyarrow's parser make the numbers itself, in columns where it cannot get any wrong."""

    # Looking for missing values takes a tenth of the time, so it starts once a block has had one.
    _missing: Sequence[str] = ()

    def parse(
        self, text: Lines, kinds: Mapping[int, ColumnKind], places: Sequence[int]
    ) -> pa.Table | None:
        """Like `split_columns`, with numbers where `kinds` has them. None if that is unsafe."""
        numbers = {place: kind.type for place, kind in kinds.items() if kind.type.id in _PLAIN}
        marks = {k.decimal or "." for k in kinds.values() if k.type.id in _FLOATS} or {"."}
        mark = marks.pop()
        if not numbers or marks or mark == text.dialect.delimiter:
            return None
        digits = text.codes - ord("0") < 10
        if len(codes := _codes(text, digits, mark)):
            for place in np.unique(text.columns_at(codes)).tolist():
                numbers.pop(place, None)
        types = dict.fromkeys(places, pa.string()) | numbers
        try:
            table = _read(text, types, null_values=self._missing, decimal_point=mark)
        except pa.ArrowInvalid:
            self._missing = MISSING
            return None
        # A run of 16 digits covers one whole word of eight.
        long = (digits[: len(digits) // 8 * 8].view(np.uint64) == 0x0101010101010101).any()
        return None if long and has_huge_floats(*arrays_of(table)) else table


def arrays_of(table: pa.Table) -> list[pa.Array]:
    return [column.chunk(0) for column in table.columns]


def listed(names: Sequence[str]) -> str:
    """Column names, for a message."""
    first = ", ".join(map(shown, names[:_NAMES_SHOWN]))
    return f"[{first}{', ...' if len(names) > _NAMES_SHOWN else ''}]"


def _read(text: Lines, types: dict[int, pa.DataType], **conversion: Any) -> pa.Table:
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
        return NO_INDICES
    at = np.flatnonzero(hits)
    first = at - np.isin(codes[at - 1], list(b"+-"))  # Position -1 holds the last line break.
    signs: Indices = at[codes[first - 1] | 32 != ord("e")]
    return signs
