"""Settle the kinds of CSV columns from a sample. Where it could mean two things, say so."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from forebay._errors import FormatError
from forebay.formats.columns.categories import as_indices
from forebay.formats.text.cells import (
    SPELLED,
    ColumnKind,
    attempt,
    first_match,
    is_number,
    matches,
    spelled_time,
    tidy,
    ungroup,
)
from forebay.formats.text.csv.options import CsvOptions
from forebay.formats.text.lines import shown
from forebay.storage.files import File

PROBE = 16  # So many values are tried first, since a cast that fails is slow.
FEW = 0.05  # Up to this share of odd values are likely mistakes. With more, the column is text.
LEAST_VALUES = 10  # Among fewer, a word with no digit in it is no sign of a mistake.
_GOLDEN_RATIO = (1 + 5**0.5) / 2
_ANY_FLOAT = ColumnKind(pa.float64(), declared=True)  # Codes such as `007` fit it too.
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
_DASH = r"^(\p{Pd}+|\.)$"  # A dash may stand for no value, or for zero.
_BOOLEAN = r"^(?i:true|false)$"
_CODE = r"^[-+]?0[0-9xX][0-9a-fA-F.]*$|^[-+]?\d{16,}$|^\+\d{7,}$"


@dataclass(eq=False)
class Doubt(Exception):
    """A value that lets its column be read in two ways. `says` how, and what the user can do."""

    column: str
    value: str
    says: str

    def error(self, pieces: Sequence[tuple[File, pa.Array]]) -> FormatError:
        """The error to raise, given the column's sampled cells by file."""
        holders = (f for f, text in pieces if pc.match_substring(tidy(text), self.value).true_count)
        url = next(holders, pieces[0][0]).url
        return FormatError(f"column {self.column!r} of {url} has {shown(self.value)}, {self.says}")


def guess_kinds(
    columns: dict[str, pa.Array], wanted: Sequence[str], options: CsvOptions, semicolons: bool
) -> dict[str, ColumnKind]:
    """The kinds of the wanted columns, judging by the sampled text of all. Raises `Doubt`.

    `semicolons` says that they separate the fields of every file, as beside decimal commas.
    """
    declared = dict(options.types)
    values = {
        name: tidy(text).drop_null()
        for name, text in columns.items()
        if name not in declared or is_number(declared[name].type)
    }
    marks = {name: _marks(text) for name, text in values.items()}
    # A column that can be read with only one decimal mark speaks for those that allow both.
    shown_marks = set(".," if semicolons else ".") & set(marks.values())
    proven = {options.decimal} if options.decimal else shown_marks

    def decimal_mark(name: str, text: pa.Array) -> str | None:
        """None if the column's numbers, if it has any, are spelled as a program would."""
        own = marks[name]
        if own == "," and not ("," in proven or semicolons or name in declared):
            value = first_match(text, ",") or text[0].as_py()
            raise _mark_doubt(name, value, "a number with a decimal comma")
        if own == ".," and len(proven) != 1 and ((comma := first_match(text, ",")) or proven):
            raise _mark_doubt(name, comma or first_match(text, r"\."), "read in two ways")
        if own == "," or (proven == {","} and own != "."):
            return ","
        return "." if own and attempt(text, _ANY_FLOAT) is None else None

    def kind_of(name: str) -> ColumnKind:
        if (text := values.get(name)) is None:
            return declared[name]
        mark = decimal_mark(name, text)
        if name in declared:
            return declared[name]._replace(decimal=mark)
        kind = _guess(name, text, mark) if len(text) else None
        if kind and kind.decimal and not options.decimal:
            _refuse_lists(name, text, mark)
        return kind or ColumnKind(pa.string())

    return {name: kind_of(name) for name in wanted}


def _marks(text: pa.Array) -> str:
    """The decimal marks with which all of these are numbers: none if they hold no mark at all."""
    stored = bytes(text.buffers()[2] or b"")  # Searching it spares a look at each value.
    letters = {letter for letter in ".,' \u00a0\u202f" if letter.encode() in stored}
    if letters.isdisjoint(".,"):  # Digits that are grouped by spaces prove no mark.
        return " " if letters and _all(text, SPELLED["."]) else ""
    if letters == {"."} and not _all(text, SPELLED[","]):  # The usual case, and a cast is quick.
        return "." if _fits(text, _ANY_FLOAT) else ""
    return "".join(mark for mark in ".," if _all(text, SPELLED[mark]))


def _all(text: pa.Array, pattern: str) -> bool:
    return all(matches(part, pattern) == len(part) for part in (text[:PROBE], text))


def _fits(text: pa.Array, kind: ColumnKind) -> bool:
    return all(attempt(part, kind) is not None for part in (text[:PROBE], text))


def _guess(name: str, text: pa.Array, mark: str | None) -> ColumnKind | None:
    """The kind of a column that has values, or None if it is text."""
    bare = ungroup(text, mark) if mark else text
    for type in () if bare is None else _NUMBERS:
        if _fits(bare, ColumnKind(type)):
            signed = type == pa.float64() and _all(bare, r"^(-?\d{1,18}|\+\d{1,6})$")
            return ColumnKind(pa.int64() if signed else type, decimal=mark)
    for kind in map(ColumnKind, _OTHERS):
        if _fits(text, kind):
            return kind
    if _all(text, _DATE):
        return _guess_time(name, text)
    _refuse_odd_values(name, text)
    return None


def _guess_time(name: str, text: pa.Array) -> ColumnKind | None:
    kinds = [spelled_time(day + hour) for day in _DAYS for hour in _HOURS]
    fitting = [kind for kind in kinds if _fits(text, kind)]
    if len(fitting) > 1:
        options = " or ".join(f"types={{{name!r}: {kind.spelling!r}}}" for kind in fitting)
        says = f"and no date in it tells whether the day or the month comes first. Pass {options}."
        raise Doubt(name, text[0].as_py(), says)
    if fitting:
        return fitting[0]
    days = pc.replace_substring_regex(text, r"[ T]\d\d?:\d\d.*", "")
    for spelling in _DAYS:
        times = pc.strptime(days, format=spelling, unit="s", error_is_null=True)
        odd = text.filter(times.is_null())
        if _are_few(odd, text):
            raise _odd_value(name, odd, "dates")
    return None


def _refuse_lists(name: str, text: pa.Array, mark: str | None) -> None:
    """`101,205` may be two ids, unless some value starts with a shorter group or has a fraction."""
    ids = r"^\d{3}( \d{3})+$" if mark == "," else r"^\d{3}([, ]\d{3})+$"
    if (value := first_match(text, ids)) and _all(text, rf"{ids}|^\d+$"):
        says = (
            "which could be one number or a list of several. "
            f"Pass types={{{name!r}: int}} or types={{{name!r}: str}}."
        )
        raise Doubt(name, value, says)


def _refuse_odd_values(name: str, text: pa.Array) -> None:
    """Raise for a few values that would turn a column of numbers, dates or booleans into text."""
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
        too_short = len(text) < LEAST_VALUES and not matches(odd, r"\d")
        if not measured and (too_short or matches(text, _CODE)):
            return
        # However often it occurs, one word among measurements stands for "no value".
        one_word = measured and len(odd.unique()) == 1
        if one_word or _are_few(odd, text) or (len(odd) and _all(odd, _DASH)):
            raise _odd_value(name, odd, what)


def _are_few(odd: pa.Array, text: pa.Array) -> bool:
    return 0 < len(odd) <= max(1, FEW * len(text)) and 2 * len(odd) < len(text)


def _mark_doubt(name: str, value: str, what: str) -> Doubt:
    says = (
        f'which could be {what}. Pass decimal="," or decimal=".", or types={{{name!r}: str}} to '
        "keep the text. Read files that differ in this separately."
    )
    return Doubt(name, value, says)


def _odd_value(name: str, odd: pa.Array, what: str) -> Doubt:
    says = (
        f"where most of its other values are {what}. Mend the value or leave its cell empty, "
        f"or pass types={{{name!r}: str}} to read the column as text."
    )
    return Doubt(name, odd[0].as_py(), says)
