"""Turn a column of text into values of a settled kind, or say which text does not fit."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from forebay._errors import FormatError, UsageError
from forebay.formats.columns.categories import BLOBS, is_categorical
from forebay.formats.columns.declared import parse_type
from forebay.formats.columns.views import as_numpy
from forebay.formats.text.lines import shown

# These stand for no value among numbers, booleans and times. In a column of text they are text.
MISSING = (
    *("", "NA", "N/A", "n/a", "na", "N.A.", "n.a.", "<NA>", "NaT", "\\N"),
    *("NULL", "null", "Null", "(null)", "None", "none", "NONE"),
    *("?", "..", "..."),  # A lone dash is not here: in accounts it stands for zero.
    # What a spreadsheet shows where a formula has no result.
    *("#N/A", "#NA", "#DIV/0!", "#VALUE!", "#REF!", "#NAME?", "#NUM!", "#NULL!"),
    *("#SPILL!", "#CALC!", "#ERROR!"),
)
EXACT_FLOAT = 2.0**53  # From here on, a float skips whole numbers.
# The minus sign, and the full-width digits and signs of East Asian keyboards.
_LOOKALIKES = {"\N{MINUS SIGN}": "-"} | {chr(ord(c) + 0xFEE0): c for c in "0123456789+-.,/:"}
_LOOKALIKE = "[\N{MINUS SIGN}\uff0d\uff0e\uff10-\uff19]"
_GROUPING = {".": ",' \u00a0\u202f", ",": ".' \u00a0\u202f"}  # What may group digits, by mark.
# The pattern of a number, for each decimal mark.
SPELLED = {
    mark: rf"^[-+]?((\d+|[1-9]\d?\d?([{marks}]\d{{3}})+)([{mark}]\d*)?|[{mark}]\d+)([eE][-+]?\d+)?$"
    r"|^[-+]?(?i:nan|inf|infinity)$"
    for mark, marks in _GROUPING.items()
}
_NUMBER = re.compile("|".join(SPELLED.values()))
_PLAIN_SIGNS = str.maketrans(_LOOKALIKES)


class ColumnKind(NamedTuple):
    """A column's type, and how its values are spelled."""

    type: pa.DataType
    declared: bool = False  # If the user asks for numbers, `007` is 7.
    decimal: str | None = None  # Where it is set, digits may be grouped too.
    spelling: str | None = None  # The format of the column's times, for strptime.
    json: bool = False  # Any JSON value, kept as its text until a sample is made.


@dataclass(eq=False)
class Misfit(Exception):
    """A value that its column's kind cannot hold. `mend` is the type for `types=` that can."""

    value: str
    mend: str = "str"

    def error(self, url: str, name: str, kind: ColumnKind) -> FormatError:
        origin = "as types= says" if kind.declared else "judging by a sample of the dataset"
        return FormatError(
            f"{url} has {shown(self.value)} in column {name!r}, which holds "
            f"{kind.spelling or kind.type}, {origin}. Mend the value, or pass "
            f"types={{{name!r}: {self.mend}}}."
        )


def declared_kind(name: str, given: Any, json: bool) -> ColumnKind:
    """The kind that an entry of a reader's `types=` stands for."""
    if isinstance(given, str) and "%" in given:
        return spelled_time(given)._replace(declared=True)
    if json and given in (object, "object"):
        return ColumnKind(pa.string(), declared=True, json=True)
    type = parse_type(name, given)
    if pa.types.is_nested(type) and not json:
        raise UsageError(f"types= gives column {name!r} the type {type}, which CSV cannot hold.")
    return ColumnKind(type, declared=True)


def spelled_time(spelling: str) -> ColumnKind:
    if not re.search("%[HIMSTR]", spelling):
        return ColumnKind(pa.date32(), spelling=spelling)
    return ColumnKind(pa.timestamp("us", "UTC" if "%z" in spelling else None), spelling=spelling)


def from_buffers(
    type: pa.DataType, valid: NDArray[np.bool_], *buffers: Any, children: Any = None
) -> pa.Array:
    """An array with nulls where it is not `valid`. `pa.array` would do, but it imports pandas."""
    validity = None if valid.all() else pa.py_buffer(np.packbits(valid, bitorder="little"))
    return pa.Array.from_buffers(
        type, len(valid), [validity, *map(pa.py_buffer, buffers)], children=children
    )


def offsets(lengths: Sequence[int]) -> NDArray[np.int32]:
    return np.cumsum([0, *lengths]).astype(np.int32)


def strings(values: Sequence[str | None]) -> pa.Array:
    encoded = [value.encode() if value else b"" for value in values]
    valid = np.array([value is not None for value in values], bool)
    return from_buffers(pa.string(), valid, offsets(list(map(len, encoded))), b"".join(encoded))


_MISSING = strings(MISSING)


def is_number(type: pa.DataType) -> bool:
    return bool(
        pa.types.is_integer(type) or pa.types.is_floating(type) or pa.types.is_decimal(type)
    )


def spells_number(cell: str) -> bool:
    """Whether one cell is a number, with either decimal mark."""
    return bool(_NUMBER.match(cell.translate(_PLAIN_SIGNS)))


def matches(text: pa.Array, pattern: str) -> int:
    return int(pc.match_substring_regex(text, pattern).true_count)


def first_match(text: pa.Array, pattern: str) -> str:
    """The first value in which the pattern is found, or ""."""
    chosen = text.filter(pc.match_substring_regex(text, pattern))
    return str(chosen[0]) if len(chosen) else ""


def tidy(text: pa.Array) -> pa.Array:
    """The text without spaces around values, and with nulls for the ways of writing "no value"."""
    text = pc.utf8_trim_whitespace(text)
    if pc.string_is_ascii(text).false_count and matches(text, _LOOKALIKE):
        for typed, plain in _LOOKALIKES.items():
            text = pc.replace_substring(text, typed, plain)
    missing = pc.is_in(text, _MISSING)
    return pc.if_else(missing, pa.nulls(len(text), text.type), text) if missing.true_count else text


def convert(text: pa.Array, kind: ColumnKind) -> pa.Array:
    """The text's values. Raises `Misfit` for the first that does not fit, or would be changed."""
    if kind.type in BLOBS or is_categorical(kind.type):
        return text.cast(kind.type)
    if (values := attempt(text, kind)) is not None:
        return values
    text = tidy(text)
    if (values := _lenient(text, kind)) is not None:
        return values
    while len(text) > 1:
        half = text[: len(text) // 2]
        text = half if _lenient(half, kind) is None else text[len(half) :]
    numeric = is_number(kind.type)
    mend, wider = ("float", pa.float64()) if numeric else ('"timestamp[us]"', pa.timestamp("us"))
    fits = attempt(text, ColumnKind(wider, decimal=kind.decimal)) is not None
    raise Misfit(text[0].as_py(), mend if fits and kind.type != pa.bool_() else "str")


def attempt(text: pa.Array, kind: ColumnKind) -> pa.Array | None:
    """The values, if all fit as they are written."""
    try:
        if kind.spelling:
            times = pc.strptime(text, format=kind.spelling, unit="s")
            # strptime takes "24" for a year of the first century.
            if "%Y" in kind.spelling and matches(text, r"\d{4}") < len(text) - text.null_count:
                return None
            return times.cast(kind.type)
        if kind.decimal and (text := ungroup(text, kind.decimal)) is None:
            return None
        values = text.cast(kind.type)
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError):
        return None
    if is_number(kind.type) and not kind.declared and _has_codes(text, values):
        return None
    return values


def ungroup(text: pa.Array, decimal: str) -> pa.Array | None:
    """Numbers with this decimal mark, spelled as a program would. None if some are not numbers."""
    if matches(text, SPELLED[decimal]) < len(text) - text.null_count:
        return None
    bare = pc.replace_substring_regex(text, f"[{_GROUPING[decimal]}]", "")
    return pc.replace_substring(bare, decimal, ".")


def _lenient(text: pa.Array, kind: ColumnKind) -> pa.Array | None:
    """`+1` and `1.0` are whole numbers too, and NaN is no value among those."""
    if (values := attempt(text, kind)) is not None or not pa.types.is_integer(kind.type):
        return values
    if kind.decimal and (text := ungroup(text, kind.decimal)) is None:
        return None
    text = pc.replace_substring_regex(text, r"^\+(\d{1,6})$|^(-?\d+)\.0*$|^(?i:nan)$", r"\1\2")
    return attempt(tidy(text), kind._replace(decimal=None))


def _has_codes(text: pa.Array, values: pa.Array) -> bool:
    """Whether there is a `007`, a `0x1f`, a telephone number, or an id too long for a float."""
    _, edges, data = text.buffers()
    if not len(text) or not data or not data.size:
        return False
    bounds = np.frombuffer(edges, np.int32, len(text) + 1, 4 * text.offset)
    codes = np.frombuffer(data, np.uint8)
    starts = bounds[:-1].astype(np.intp)
    sign = codes.take(starts, mode="clip")
    starts += (sign == ord("-")) | (plus := sign == ord("+"))
    second = codes.take(starts + 1, mode="clip")
    padded = (codes.take(starts, mode="clip") == ord("0")) & (starts + 1 < bounds[1:])
    if (padded & (second != ord(".")) & (second | 32 != ord("e"))).any():
        return True
    if plus.any() and matches(text, r"^\+\d{7,}$"):
        return True
    return has_huge_floats(values) and matches(text, r"^[-+]?\d{16,}$") > 0


def has_huge_floats(*arrays: pa.Array) -> bool:
    """Whether a whole number may have been rounded on its way into one of these."""
    parts = [
        as_numpy(array, np.float64)
        for array in arrays
        if pa.types.is_float64(array.type) and len(array)
    ]
    if not parts:
        return False
    floats = np.concatenate(parts)
    return bool(np.fmax.reduce(np.abs(floats, out=floats)) >= EXACT_FLOAT)
