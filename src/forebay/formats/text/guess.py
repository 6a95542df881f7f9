"""Settle the kinds of CSV columns from a sample. Where it could mean two things, say so."""

from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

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
# What a person would call a number, though it has brackets, a currency, a unit or other digits.
_NUMERIC = (
    r"^[-+(]?\p{Sc}?-?(\p{Nd}+([,.' \x{a0}\x{202f}]\d{3})*([.,\x{ff0e}]\p{Nd}*)?|\.\d+)"
    r"([eE][-+]?\d+)?([-)%]|[ \x{a0}]?\p{Sc}|[ \x{a0}][\pL%°/]{1,4})?$"
)
_CODE = r"^[-+]?0[0-9xX][0-9a-fA-F.]*$|^[-+]?\d{16,}$|^\+\d{7,}$"


class Doubt(NamedTuple):
    """Something to tell the user about a value of a column, and what they can do."""

    value: str
    says: str
    fatal: bool = False


class Guess(NamedTuple):
    kind: Kind
    doubt: Doubt | None = None


def guess_kinds(
    columns: dict[str, pa.Array], declared: dict[str, Kind], decimal: str | None, delimiter: str
) -> dict[str, Guess]:
    values = {name: tidy(text).drop_null() for name, text in columns.items()}
    marks = {name: _marks(text) for name, text in values.items()}
    # A column that can be read with only one decimal mark speaks for those that allow both.
    proven = {decimal} if decimal else {".", ","}.intersection(marks.values())
    usual = next(iter(proven)) if len(proven) == 1 else None
    guesses = {}
    for name, text in values.items():
        kind = declared.get(name)
        if kind is not None and not is_number(kind.type):
            guesses[name] = Guess(kind)
            continue
        mark: str | None = "," if usual == "," and marks[name] != "." else None
        comma = first_match(text, ",") if marks[name] and "," in _letters(text) else None
        doubt = None
        if marks[name] == "," and not (decimal == "," or delimiter == ";" or kind):
            doubt = _mark_doubt(name, comma or text[0].as_py(), "a number with a decimal comma")
        elif marks[name] == ".," and usual is None and (comma or "," in proven):
            doubt = _mark_doubt(name, comma or first_match(text, r"\.") or "", "read in two ways")
        elif marks[name] == ",":
            mark = ","
        elif mark is None and marks[name] and attempt(text, Kind(pa.float64(), True)) is None:
            mark = "."
        if doubt or kind:
            guesses[name] = Guess((kind or Kind(pa.string()))._replace(decimal=mark), doubt)
        else:
            guesses[name] = _guess(name, text, mark)
    return guesses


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
    return Doubt(value, f"which could be {what}. {fix}", fatal=True)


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
        return Guess(Kind(pa.string()), Doubt(text[0].as_py(), says, fatal=True))
    says = (
        "and is read as text, since no known spelling fits all its dates. Give theirs, as in "
        f"types={{{name!r}: '%d/%m/%y'}}, or confirm with types={{{name!r}: str}}."
    )
    return Guess(Kind(pa.string()), Doubt(text[0].as_py(), says))


def _text_doubt(name: str, text: pa.Array) -> Doubt | None:
    """Text is kept as it is, so no value is wrong. But the user may be expecting numbers."""
    spread = text[: PROBE**2]
    for pattern, what in ((_NUMERIC, "number"), (_DATE, "date")):
        if 2 * matches(spread, pattern) <= len(spread) or matches(text, _CODE):
            continue
        plain = SPELLED["."] if what == "number" else r"^\d{4}-\d\d-\d\d"
        odd = first_match(text, pattern, invert=True) or first_match(text, plain, invert=True)
        says = (
            f"which is not a plain {what}, so the whole column is read as text. Mend the value "
            f"or remove its row, or confirm with types={{{name!r}: str}}."
        )
        return Doubt(odd or text[0].as_py(), says)
    return None


def holds(text: pa.Array, value: str) -> bool:
    return bool(pc.match_substring(tidy(text), value).true_count)
