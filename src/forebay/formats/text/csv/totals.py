"""Tell whether the last row of a CSV file holds the sums of the rows above it."""

import csv
import math
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from forebay.formats.text.cells import SPELLED, spells_number, tidy, ungroup
from forebay.formats.text.lines import FILLER, Layout, Lines

ROW_BYTES = 16 << 10  # Only so much of the last row is searched for a label.
ROUNDING = 0.01  # A sheet adds its exact values, and saves rounded ones.
_LABEL = re.compile(
    r"\b(total\w{0,2}|totaal|sum|sums|summ[ae]|som|somme|soma|suma|gesamt\w*|insgesamt|all|overall"
    r"|razem|celkem|toplam|yhteensä|итого|всего)\b|合计|合計|总计|總計|総計|합계",
    re.IGNORECASE,
)
_LABEL_WORDS = 4


class LastRow(NamedTuple):
    """A text's last row, where it starts, and whether a word such as `Total` labels it."""

    text: bytes
    start: int
    labelled: bool


def candidate(text: Lines, encoding: str) -> LastRow | None:
    """The last row, if it has numbers, and either a label such as `Total` or no text at all."""
    end = len(text.data.rstrip(b"\r\n \t" + FILLER + text.layout.delimiter.encode()))
    after = int(text.ends.searchsorted(end))
    if not end or after == len(text.ends):
        return None
    start = int(text.ends[after - 1]) + 1 if after else 0
    row = text.data[start : text.ends[after]]
    cells = _cells(row, text.layout, encoding)
    words = [cell for cell in cells if cell and not spells_number(cell)]
    if len(words) == sum(map(bool, cells)):
        return None
    if words:
        labelled = len(words[0].split()) <= _LABEL_WORDS and _LABEL.search(words[0])
        return LastRow(row, start, True) if labelled else None
    return None if cells[0] else LastRow(row, start, False)


def adds_up(blocks: Iterable[Sequence[pa.Array]], labelled: bool) -> bool:
    """Whether a file's last row holds sums. Each block is its columns, as text.

    With a label, one sum is enough, since other columns may hold means. Without, all must be sums.
    """
    # By column and decimal mark, with the last row included.
    sums = defaultdict[tuple[int, str], float](float)
    terms = defaultdict[tuple[int, str], int](int)
    last: Sequence[pa.Array] = []
    for columns in blocks:
        if len(columns[0]):
            last = [tidy(column[-1:]) for column in columns]
            for place, column in enumerate(map(tidy, columns)):
                for mark in SPELLED:
                    numbers = _numbers(column, mark)
                    sums[place, mark] += numbers.sum()
                    terms[place, mark] += len(numbers)

    def is_sum(place: int, mark: str) -> bool:
        own = _numbers(last[place], mark)
        if not len(own) or terms[place, mark] < (2 if labelled else 3):
            return False
        tolerance = ROUNDING if labelled else 1e-9
        return math.isclose(sums[place, mark] - own[0], own[0], rel_tol=tolerance)

    places = [at for at, cell in enumerate(last) if any(len(_numbers(cell, m)) for m in SPELLED)]
    found = [any(is_sum(place, mark) for mark in SPELLED) for place in places]
    return any(found) and (labelled or all(found))


def _cells(row: bytes, layout: Layout, encoding: str) -> list[str]:
    start = row[:ROW_BYTES].decode(encoding, "replace")
    quoting: Literal[0, 3] = csv.QUOTE_MINIMAL if layout.quote else csv.QUOTE_NONE
    lines = [re.sub("[\r\n\0]", " ", start)]
    reader = csv.reader(lines, delimiter=layout.delimiter, quotechar=layout.quote, quoting=quoting)
    return [cell.strip() for cell in next(reader)]


def _numbers(text: pa.Array, mark: str) -> NDArray[np.float64]:
    """The values that are numbers with this decimal mark, less zeros and NaN."""
    bare = ungroup(text.filter(pc.match_substring_regex(text, SPELLED[mark])), mark)
    if not bare:
        return np.empty(0)
    values = np.frombuffer(bare.cast(pa.float64()).buffers()[1], np.float64, len(bare))
    return values.compress(np.isfinite(values) & (values != 0))
