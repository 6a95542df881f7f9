"""Settle the kinds of CSV columns from a sample. Where it could mean two things, say so."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from forebay.formats.columns.categories import as_indices
from forebay.formats.text.cells import (
    SPELLED,
    Kind,
    attempt,
    first_match,
    is_number,
    matches,
    spelled_time,
    tidy,
    ungroup,
)

PROBE = 16  # Values that are tried first, since a cast that fails is slow.
FEW = 0.05  # Up to this share of odd values are likely mistakes. With more, the column is text.
LEAST_VALUES = 10  # Among fewer, a word with no digit in it is no sign of a mistake.
_GOLDEN_RATIO = (1 + 5**0.5) / 2
_NUMBERS = (pa.int64(), pa.uint64(), pa.float64())
_OTHERS = (
    pa.bool_(),
    pa.date32(),
    *(pa.timestamp(unit, zone) for zone in (None, "UTC") for unit in ("us", "ns")),
)
_DAYS = (
    *("%Y/%m/%d", "%Y.%m.%d", "%Y-%m-%d", "%d/%m/%Y", "%m/%d/%Y", "%d.%m.%Y", "%d-%m-%Y"),
    *("%m-%d-%Y", "%d %b %Y", "%d-%b-%Y", "%b %d, %Y", "%b %d %Y"),
)
_HOURS = ("", " %H:%M", " %H:%M:%S", " %I:%M %p", " %I:%M:%S %p")
_DATE = (
    r"^(\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/.]\d\d?[-/.]\d{4}|\d\d?/\d\d?/\d\d"
    r"|\d\d?[- ]\pL{3,9}[- ]\d\d(\d\d)?|\pL{3,9} \d\d?,? \d{4})([ T]\d\d?:\d\d.{0,16})?$"
)
_DASH = r"^(\p{Pd}+|\.)$"  # It may stand for no value, or for zero.
_BOOLEAN = r"^(?i:true|false)$"
_CODE = r"^[-+]?0[0-9xX][0-9a-fA-F.]*$|^[-+]?\d{16,}$|^\+\d{7,}$"


class Doubt(NamedTuple):
    """A value that lets its column be read in two ways, and what the user can do."""

    value: str
    says: str


class Guess(NamedTuple):
    kind: Kind
    doubt: Doubt | None = None


def guess_kinds(
    columns: dict[str, pa.Array], declared: dict[str, Kind], decimal: str | None, semicolons: bool
) -> dict[str, Guess]:
    """`semicolons` says that they separate the fields of every file, as beside decimal commas."""
    guesses = {name: Guess(kind) for name, kind in declared.items() if not is_number(kind.type)}
    values = {name: tidy(text).drop_null() for name, text in columns.items() if name not in guesses}
    marks = {name: _marks(text) for name, text in values.items()}
    # A column that can be read with only one decimal mark speaks for those that allow both.
    proven = {decimal} if decimal else set(".," if semicolons else ".") & set(marks.values())
    for name, text in values.items():
        kind = declared.get(name)
        mark: str | None = "," if proven == {","} and marks[name] != "." else None
        comma = first_match(text, ",") if marks[name] and "," in _letters(text) else None
        doubt = None
        if marks[name] == "," and not ("," in proven or semicolons or kind):
            doubt = _mark_doubt(name, comma or text[0].as_py(), "a number with a decimal comma")
        elif marks[name] == ".," and len(proven) != 1 and (comma or proven):
            doubt = _mark_doubt(name, comma or first_match(text, r"\.") or "", "read in two ways")
        elif marks[name] == ",":
            mark = ","
        elif mark is None and marks[name] and attempt(text, Kind(pa.float64(), True)) is None:
            mark = "."
        if doubt or kind:
            guesses[name] = Guess((kind or Kind(pa.string()))._replace(decimal=mark), doubt)
        else:
            guesses[name] = _guess(name, text, mark)
        if guesses[name].kind.decimal and not (doubt or kind or decimal):
            guesses[name] = guesses[name]._replace(doubt=_list_doubt(name, text, mark))
    return guesses


def _list_doubt(name: str, text: pa.Array, mark: str | None) -> Doubt | None:
    """`101,205` may be two ids, unless some value starts with a shorter group or has a fraction."""
    ids = r"^\d{3}( \d{3})+$" if mark == "," else r"^\d{3}([, ]\d{3})+$"
    value = first_match(text, ids)
    if value is None or not _all(text, rf"{ids}|^\d+$"):
        return None
    fix = f"Pass types={{{name!r}: int}} or types={{{name!r}: str}}."
    return Doubt(value, f"which could be one number or a list of several. {fix}")


def _letters(text: pa.Array) -> str:
    """Which of the marks that may be in a number occur, found without a look at each value."""
    data = text.buffers()[2]
    found = data.to_pybytes() if data else b""
    return "".join(mark for mark in ".,' \u00a0\u202f" if mark.encode() in found)


def _marks(text: pa.Array) -> str:
    """The decimal marks with which all of these are numbers: none if they hold no mark at all."""
    if not (letters := _letters(text)):
        return ""
    if "." not in letters and "," not in letters:
        return " " if _all(text, SPELLED["."]) else ""  # Grouped by spaces, which proves nothing.
    if letters == "." and not _all(text, SPELLED[","]):  # The usual case, and a cast is quick.
        return "." if _cast(text, Kind(pa.float64(), True)) else ""
    return "".join(mark for mark in ".," if _all(text, SPELLED[mark]))


def _all(text: pa.Array, pattern: str) -> bool:
    return all(matches(part, pattern) == len(part) for part in (text[:PROBE], text))


def _cast(text: pa.Array, kind: Kind) -> bool:
    return all(attempt(part, kind) is not None for part in (text[:PROBE], text))


def _mark_doubt(name: str, value: str, what: str) -> Doubt:
    fix = f'Pass decimal="," or decimal=".", or types={{{name!r}: str}} to keep the text.'
    return Doubt(value, f"which could be {what}. {fix} Read files that differ in this separately.")


def _guess(name: str, text: pa.Array, mark: str | None) -> Guess:
    if not len(text):
        return Guess(Kind(pa.string()))
    bare = ungroup(text, mark) if mark else text
    if bare is not None:
        for type in _NUMBERS:
            if _cast(bare, Kind(type)):
                signed = type == pa.float64() and _all(bare, r"^(-?\d{1,18}|\+\d{1,6})$")
                return Guess(Kind(pa.int64() if signed else type, decimal=mark))
    for type in _OTHERS:
        if _cast(text, Kind(type)):
            return Guess(Kind(type))
    if _all(text, _DATE):
        return _guess_time(name, text)
    return Guess(Kind(pa.string()), _text_doubt(name, text))


def _guess_time(name: str, text: pa.Array) -> Guess:
    kinds = [spelled_time(day + hour) for day in _DAYS for hour in _HOURS]
    fitting = [kind for kind in kinds if _cast(text, kind)]
    if len(fitting) == 1:
        return Guess(fitting[0])
    if fitting:
        options = " or ".join(f"types={{{name!r}: {kind.spelling!r}}}" for kind in fitting)
        says = f"and no date in it tells whether the day or the month comes first. Pass {options}."
        return Guess(Kind(pa.string()), Doubt(text[0].as_py(), says))
    days = pc.replace_substring_regex(text, r"[ T]\d\d?:\d\d.*", "")
    for spelling in _DAYS:
        times = pc.strptime(days, format=spelling, unit="s", error_is_null=True)
        odd = text.filter(times.is_null())
        if _are_few(odd, text):
            return Guess(Kind(pa.string()), _odd_value(name, odd, "dates"))
    return Guess(Kind(pa.string()))


def _text_doubt(name: str, text: pa.Array) -> Doubt | None:
    """A few values that would turn a column of numbers, dates or booleans into text."""
    spread = text
    if len(text) > PROBE**2:  # At uneven steps, so that no pattern in the rows can mislead.
        shares = np.arange(PROBE**2) * _GOLDEN_RATIO % 1
        spread = text.take(as_indices((shares * len(text)).astype(np.int64)))
    number = max(SPELLED.values(), key=lambda pattern: matches(spread, pattern))
    for pattern, what in ((number, "numbers"), (_DATE, "dates"), (_BOOLEAN, "booleans")):
        if 2 * matches(spread, pattern) <= len(spread):
            continue
        odd = text.filter(pc.invert(pc.match_substring_regex(text, pattern)))
        measured = what == "numbers" and 2 * matches(text, r"\d[.,]\d") > len(text) - len(odd)
        if not measured and matches(text, _CODE):
            return None
        if not measured and len(text) < LEAST_VALUES and not matches(odd, r"\d"):
            return None
        if len(odd) and _all(odd, _DASH):
            return _odd_value(name, odd, what)
        # However often it occurs, one word among measurements stands for "no value".
        if _are_few(odd, text) or (measured and len(odd.unique()) == 1):
            return _odd_value(name, odd, what)
    return None


def _are_few(odd: pa.Array, text: pa.Array) -> bool:
    return 0 < len(odd) <= max(1, FEW * len(text)) and 2 * len(odd) < len(text)


def _odd_value(name: str, odd: pa.Array, what: str) -> Doubt:
    says = (
        f"where most of its other values are {what}. Mend the value or leave its cell empty, "
        f"or pass types={{{name!r}: str}} to read the column as text."
    )
    return Doubt(odd[0].as_py(), says)


def holds(text: pa.Array, value: str) -> bool:
    return bool(pc.match_substring(tidy(text), value).true_count)
