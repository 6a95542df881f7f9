"""Match the columns of each CSV file with the dataset's, by name."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import pyarrow as pa

from forebay._errors import FormatError
from forebay.formats.text.cells import matches
from forebay.formats.text.csv.parsing import listed
from forebay.formats.text.lines import TextDialect
from forebay.storage.files import File


class SampledRows(NamedTuple):
    """Some of a file's rows, as columns of text."""

    file: File
    dialect: TextDialect
    arrays: list[pa.Array]


class ColumnNames:
    """The first file's columns. Those at its end with no name and no value are not columns."""

    def __init__(self, usual: TextDialect, sample: Sequence[SampledRows], chosen: bool) -> None:
        """`chosen` says that `columns=` was given, so that files may have other columns too."""
        names = list(usual.names)
        alike = [arrays for _, dialect, arrays in sample if dialect.names == usual.names]
        while len(names) > 1 and not names[-1]:
            if any(matches(arrays[len(names) - 1], r"\S") for arrays in alike):
                break
            names.pop()
        self.names = dict.fromkeys(names)
        self._width = len(names)
        self._usual = usual
        self._chosen = chosen

    def matched(self, dialect: TextDialect) -> Sequence[str]:
        """A file's names as the dataset spells them."""
        if dialect is self._usual:
            return dialect.names
        own = set(dialect.names)
        absent = {name.casefold(): name for name in self.names if name not in own}
        return [n if n in self.names else absent.get(n.casefold(), n) for n in dialect.names]

    def places(self, dialect: TextDialect, file: File, wanted: Sequence[str]) -> list[int]:
        """Where a file has the wanted columns. It must have each of them once."""
        names = list(self.matched(dialect))
        while len(names) > self._width and not names[-1]:
            names.pop()
        counts = Counter(names)
        for name in wanted:
            if counts[name] > 1:
                raise FormatError(
                    f"{file.url} has {counts[name]} columns named {name!r}, so a name is repeated "
                    f"or left out in its header, {listed(names)}. Rename them, or choose others "
                    "with columns=. If the header is further down, header= counts the lines above."
                )
            if not counts[name]:
                raise FormatError(
                    f"{file.url} has no column {name!r}, unlike the dataset's first file. Its "
                    f"columns are {listed(names)}. Choose those that all files have with columns=."
                )
        places = {name: place for place, name in enumerate(names)}
        return [places[name] for name in wanted]

    def extras(self, dialect: TextDialect) -> list[int]:
        """Where a file has columns that the dataset lacks. They must pass `check_empty`."""
        return [
            place
            for place, name in enumerate(() if self._chosen else self.matched(dialect))
            if name not in self.names or (not name and place >= self._width)
        ]

    def check_empty(
        self, dialect: TextDialect, file: File, columns: Mapping[int, pa.Array]
    ) -> None:
        """Raise if one of a file's `extras` has a value. `columns` holds them by their places."""
        for place in self.extras(dialect):
            if matches(columns[place], r"\S"):
                raise FormatError(
                    f"{file.url} has values in column {place + 1}, {dialect.names[place]!r}, which "
                    "the dataset's first file lacks. Choose the columns that all files have with "
                    "columns=."
                )
