"""Parse a CSV block's numbers straight from its bytes, in columns where none can come out wrong."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from forebay.formats.text.cells import MISSING, ColumnKind, from_buffers, has_huge_floats
from forebay.formats.text.csv.parsing import arrays_of, read_columns
from forebay.formats.text.lines import UNIT, Lines
from forebay.kernel.jobs import FLOAT, INTEGER, NO_VALUE, parse_numbers
from forebay.order.hashing import NO_INDICES, Indices

_FLOATS = {pa.float32().id, pa.float64().id}
_PLAIN = _FLOATS | {pa.type_for_alias(f"{u}int{n}").id for u in ("", "u") for n in (8, 16, 32, 64)}
_KERNEL_KINDS = {pa.int64().id: INTEGER, pa.float64().id: FLOAT}
_KERNEL_DELIMITERS = ",;\t| " + UNIT
_KERNEL_QUOTES = (None, '"', "'")
_KERNEL_MISSING = "".join(f"{word}\n" for word in (*MISSING, "nan", "NaN")).encode()


class NumberParser:
    """Parses the columns of plain numbers with the kernel, or else with pyarrow's parser."""

    # Looking for missing values slows pyarrow by a tenth, so it starts once a block has had one.
    _missing: Sequence[str] = ()

    def __init__(self, kinds: Mapping[str, ColumnKind]) -> None:
        self._types = {
            at: kind.type for at, kind in enumerate(kinds.values()) if kind.type.id in _PLAIN
        }
        marks = {kind.decimal or "." for kind in kinds.values() if kind.type.id in _FLOATS} or {"."}
        self._mark = marks.pop() if len(marks) == 1 and self._types else None
        self._kernel_kinds = [_KERNEL_KINDS.get(type.id, 0) for type in self._types.values()]
        formats = ["i8" if kind == INTEGER else "f8" for kind in self._kernel_kinds]
        self._named = None  # The dtype of a row as one record, if every column is a number.
        if len(self._types) == len(kinds) > 1 and all(kinds):
            self._named = np.dtype({"names": list(kinds), "formats": formats}, align=True)

    def parse(
        self, text: Lines, rows: int, places: Sequence[int]
    ) -> pa.Table | NDArray[np.void] | None:
        """Like `split_columns`, with numbers for text where that is safe. None if it is nowhere.

        `places` begins with those of the columns. If it has only numbers, they may come as records.
        """
        if self._mark is None or self._mark == text.dialect.delimiter:
            return None
        found = self._with_kernel(text, rows, places, self._mark)
        return self._with_arrow(text, places, self._mark) if found is None else found

    def _with_kernel(
        self, text: Lines, rows: int, places: Sequence[int], mark: str
    ) -> pa.Table | NDArray[np.void] | None:
        dialect = text.dialect
        is_usual = dialect.delimiter in _KERNEL_DELIMITERS and dialect.quote in _KERNEL_QUOTES
        if not is_usual or 0 in self._kernel_kinds:
            return None
        fields = np.zeros((len(dialect.names), 2), np.intc)
        numeric = [places[at] for at in self._types]
        fields[numeric, 0] = self._kernel_kinds
        fields[numeric, 1] = np.arange(len(numeric))
        cells = np.empty((rows, len(numeric)), np.uint64)
        marks = dialect.delimiter, mark, dialect.quote
        if (
            lacks_integers := parse_numbers(text.data, marks, fields, _KERNEL_MISSING, cells)
        ) is None:
            return None
        if self._named is not None and len(places) == len(numeric) and not lacks_integers:
            records: NDArray[Any] = cells.view(self._named)[:, 0]
            return records
        arrays = {
            place: from_buffers(type, column != NO_VALUE, column)
            for place, type, column in zip(
                numeric, self._types.values(), cells.T.copy(), strict=True
            )
        }
        if others := [place for place in places if place not in arrays]:
            texts = read_columns(text, dict.fromkeys(others, pa.string()))
            arrays |= zip(others, arrays_of(texts), strict=True)
        return pa.Table.from_arrays([arrays[place] for place in places], list(map(str, places)))

    def _with_arrow(self, text: Lines, places: Sequence[int], mark: str) -> pa.Table | None:
        numbers = {places[at]: type for at, type in self._types.items()}
        digits = text.codes - ord("0") < 10
        if len(codes := _codes(text, digits, mark)):
            for place in np.unique(text.columns_at(codes)).tolist():
                numbers.pop(place, None)
        types = dict.fromkeys(places, pa.string()) | numbers
        try:
            table = read_columns(text, types, null_values=self._missing, decimal_point=mark)
        except pa.ArrowInvalid:
            self._missing = MISSING
            return None
        # A run of 16 digits covers one whole word of eight.
        long = (digits[: len(digits) // 8 * 8].view(np.uint64) == 0x0101010101010101).any()
        return None if long and has_huge_floats(*arrays_of(table)) else table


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
