"""Tell whether the last row of a CSV file holds the sums of the rows above it."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from forebay.formats.columns.views import as_numpy
from forebay.formats.text.cells import SPELLED, spells_number, tidy, ungroup
from forebay.formats.text.csv.parsing import split_row
from forebay.formats.text.lines import FILLER, Lines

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
    end = len(text.data.rstrip(b"\r\n \t" + FILLER + text.dialect.delimiter.encode()))
    after = int(text.ends.searchsorted(end))
    if not end or after == len(text.ends):
        return None
    start = int(text.ends[after - 1]) + 1 if after else 0
    row = text.data[start : text.ends[after]]
    cells = split_row(row[:ROW_BYTES].decode(encoding, "replace"), text.dialect)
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
    # Both are by column and decimal mark, with the last row included.
    sums: dict[tuple[int, str], float] = defaultdict(float)
    terms: dict[tuple[int, str], int] = defaultdict(int)
    for columns in blocks:
        if len(columns[0]):
            last = columns
            for place, column in enumerate(map(tidy, columns)):
                for mark in SPELLED:
                    numbers = _numbers(column, mark)
                    sums[place, mark] += numbers.sum()
                    terms[place, mark] += len(numbers)
    fewest, tolerance = (2, ROUNDING) if labelled else (3, 1e-9)
    is_sum: dict[int, bool] = defaultdict(bool)  # For the columns whose last cell is a number.
    for (place, mark), total in sums.items():
        for own in _numbers(tidy(last[place][-1:]), mark):
            close = math.isclose(total - own, own, rel_tol=tolerance)
            is_sum[place] |= close and terms[place, mark] >= fewest
    return any(is_sum.values()) and (labelled or all(is_sum.values()))


def _numbers(text: pa.Array, mark: str) -> NDArray[np.float64]:
    """The values that are numbers with this decimal mark, less zeros and NaN."""
    bare = ungroup(text.filter(pc.match_substring_regex(text, SPELLED[mark])), mark)
    values = as_numpy(bare.cast(pa.float64()), np.float64) if bare else np.empty(0)
    return values.compress(np.isfinite(values) & (values != 0))
