"""Find where rows end, and which of them hold nothing, without a loop over the rows."""

import re
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from forebay._errors import FormatError
from forebay.order.hashing import NO_INDICES, Indices

BOM = b"\xef\xbb\xbf"
MAX_ROW = 64 << 20
SPACES = r"\s+"  # The delimiter of columns that are aligned.
# A longer delimiter becomes one UNIT byte. FILLER keeps the text's length until rows are cleaned.
UNIT = "\x1f"
FILLER = b"\x1e"
_LF, _CR, _SPACE = b"\n\r "
_SHOWN = 80  # A message shows so many characters of a row or a value.


class RowError(FormatError):
    """Text that is not whole rows. A cut inside a quoted field looks the same."""


@dataclass(frozen=True)
class TextDialect:
    """How one file is written. A JSONL file has no header, no delimiter and no quote."""

    top: bytes = b""  # All that comes before the first row.
    names: tuple[str, ...] = ()
    delimiter: str = ""
    quote: str | None = None
    padded: bool = False  # Whether a space follows each delimiter.
    repeat: bytes = b""  # The header, if a copy of it further down cannot be a row.
    separator: str | None = None  # The delimiter of several characters that UNIT stands for.
    escape: str | None = None


class Lines:
    """Text that starts where a row starts."""

    def __init__(self, data: bytes, dialect: TextDialect) -> None:
        self.data = data if data.endswith((b"\n", b"\r")) else data + b"\n"
        self.has_marks = False  # Whether the text itself holds a byte that rewriting it uses.
        if dialect.separator or dialect.escape:
            self.has_marks = FILLER in data or UNIT.encode() in data
            self.data = _standardized(self.data, dialect)
        self.dialect = dialect
        self.codes = np.frombuffer(self.data, np.uint8)
        self.multiline = False  # Whether a quoted field holds a line break.
        self.unclosed: int | None = None  # Where the field opens in which the text ends.
        self.malformed: int | None = None  # Where a field first goes on after its closing quote.
        self.stray = False  # Whether a field ends in a quote that it did not start with.
        self._runs: Indices = NO_INDICES  # Where each run of quotes starts.
        # Whether a quoted field is open before each run of quotes, and after the last.
        self._inside = np.zeros(1, bool)
        breaks = self.codes == _LF
        if b"\r" in self.data:
            breaks |= self.codes == _CR
        self.ends: Indices = np.flatnonzero(breaks)  # A CRLF ends a row, and then an empty one.
        if dialect.quote and dialect.quote.encode() in self.data:
            self._follow_quotes(ord(dialect.quote))

    @property
    def complete(self) -> int:
        """How many of the bytes are whole rows."""
        return int(self.ends[-1]) + 1 if len(self.ends) else 0

    def unquoted(self, positions: Indices) -> Indices:
        """Those of these positions that are outside quotes."""
        if not len(self._runs):
            return positions
        return positions[~self._inside[np.searchsorted(self._runs, positions)]]

    def delimiters(self) -> Indices:
        return self.unquoted(np.flatnonzero(self.codes == ord(self.dialect.delimiter)))

    def columns_at(self, positions: Indices) -> Indices:
        """In which column each of these bytes is, unless a row is ragged."""
        rows_before = self._filled()[1].searchsorted(positions)
        return (self.delimiters().searchsorted(positions) + rows_before) % len(self.dialect.names)

    def rows(self, url: str) -> tuple[bytes, int]:
        """The text without what a parser would stumble on, and the number of its rows."""
        self._check_quotes(url)
        starts, ends = self._filled()
        if not len(starts):
            return b"", 0
        if (ends - starts).max() > MAX_ROW:
            raise too_long(url)
        junk = self._blank(starts, ends) | self._repeats(starts, ends)
        rewritten = self.dialect.separator or self.dialect.escape
        if not (junk.any() or self.dialect.padded or rewritten):
            return self.data, len(starts)
        keep = self.codes != ord(FILLER) if rewritten else np.ones(len(self.codes), bool)
        keep[starts[0] :] &= np.repeat(~junk, np.diff(starts, append=len(keep)))
        if self.dialect.padded:
            after = self.delimiters() + 1
            keep[after[self.codes[after] == _SPACE]] = False
        return self.codes[keep].tobytes(), int((~junk).sum())

    def hides_rows(self) -> bool:
        """Whether quotes span lines that would all be whole rows if quotes were plain text."""
        if not self.multiline or len(self.dialect.names) < 2:
            return False
        lines = [line for line in self.data.splitlines() if line]
        widths = {line.count(self.dialect.delimiter.encode()) + 1 for line in lines}
        # Where every row starts with a digit, a line that does not is no row.
        row_starts = {self.data[start : start + 1].isdigit() for start in self._filled()[0]}
        line_starts = {line[:1].isdigit() for line in lines}
        return widths == {len(self.dialect.names)} and line_starts == row_starts

    def _filled(self) -> tuple[Indices, Indices]:
        """Where the rows that are not empty start and end."""
        starts = np.concatenate([[0], self.ends[:-1] + 1])
        filled = self.ends > starts
        return starts[filled], self.ends[filled]

    def _follow_quotes(self, quote: int) -> None:
        """A quote counts only at a field's start or inside quotes, so `5" nail` is plain text.

        An even run of quotes changes nothing. An odd one after a delimiter or a line break opens
        a field or closes one. Any other odd one closes a field or is text: we are outside after it.
        """
        codes = self.codes
        delimiter = ord(self.dialect.delimiter)
        quotes = np.flatnonzero(codes == quote)
        apart = np.diff(quotes) != 1
        starts = quotes[np.append(True, apart)]
        stops = quotes[np.append(apart, True)] + 1
        edge = _table(bytes([delimiter, _LF, _CR]) + (FILLER if self.dialect.separator else b""))
        leading = edge[codes[starts - 1]]  # Position -1 holds the last line break.
        if self.dialect.padded:
            leading |= (codes[starts - 1] == _SPACE) & (codes[starts - 2] == delimiter)
        odd = ((stops - starts) & 1).astype(bool)
        flips = np.cumsum(odd & leading)
        after = ((flips - np.maximum.accumulate(flips * (odd & ~leading))) & 1).astype(bool)
        self._runs = starts
        self._inside = np.append(False, after)
        counted = self._inside[:-1] | leading
        trailing = edge[codes[stops]]
        self.stray = bool((odd & ~counted & trailing).any())
        if len(early := stops[counted & ~after & ~trailing]):
            spaced = (codes[early] == _SPACE) & edge[codes[early + 1]]
            self.malformed = None if spaced.all() else int(early[~spaced][0])
        if after[-1]:
            self.unclosed = int(starts[~self._inside[:-1]][-1])
        ends = self.unquoted(self.ends)
        self.multiline = len(ends) < len(self.ends)
        self.ends = ends

    def _check_quotes(self, url: str) -> None:
        fix = (
            "If quotes are plain characters in this file, pass quote=None. If a backslash comes "
            'before those inside a field, pass escape="\\\\".'
        )
        if self.malformed is not None:
            near = shown(self.data[max(self.malformed - 30, 0) : self.malformed + 30])
            raise RowError(
                f"{url} has a field that goes on after its closing quote, in {near}. A quote "
                f"inside a quoted field must be doubled. {fix}"
            )
        if self.unclosed is not None:
            near = shown(self.data[self.unclosed : self.unclosed + 60])
            raise RowError(f"{url} has a quote that is not closed, at {near}. {fix}")

    def _blank(self, starts: Indices, ends: Indices) -> NDArray[np.bool_]:
        """Rows of spaces and delimiters, as a spreadsheet saves the cells that were once used."""
        filler = _table(b" \t\r\n" + FILLER + self.dialect.delimiter.encode())
        blank: NDArray[np.bool_] = filler[self.codes[starts]] & filler[self.codes[ends - 1]]
        if blank.any():
            blank &= np.logical_and.reduceat(filler[self.codes], starts)
        return blank

    def _repeats(self, starts: Indices, ends: Indices) -> NDArray[np.bool_]:
        """Copies of the header, as `cat *.csv` leaves."""
        repeats = np.zeros(len(starts), bool)
        if not self.dialect.repeat:
            return repeats
        for header in (self.dialect.repeat, BOM + self.dialect.repeat):
            alike = np.flatnonzero(
                (ends - starts == len(header)) & (self.codes[starts] == header[0])
            )
            if len(alike):
                rows = np.lib.stride_tricks.sliding_window_view(self.codes, len(header))
                repeats[alike] = (rows[starts[alike]] == np.frombuffer(header, np.uint8)).all(1)
        return repeats


def _standardized(data: bytes, dialect: TextDialect) -> bytes:
    """The text with one byte between fields and doubled quotes inside them. No byte moves."""
    separator = re.escape(dialect.separator or dialect.delimiter)
    edge = "(?!)"
    if dialect.separator == SPACES:
        separator = r"[ \t]+"
        edge = r"(?<![^\r\n])[ \t]+|[ \t]+(?=[\r\n])"
    quote = re.escape(dialect.quote) if dialect.quote else "(?!)"
    escape = re.escape(dialect.escape) if dialect.escape else "(?!)"
    before = " \t" if dialect.separator == SPACES else (dialect.separator or "")[-1:]
    before += dialect.delimiter + " " * dialect.padded
    starts_field = rf"(?<![^\r\n\x1e{re.escape(before)}])"
    quoted = rf"{starts_field}{quote}(?:{escape}.|{quote}{quote}|(?!{quote}).)*+(?:{quote})?"
    escaped = re.compile(f"{escape}(?:({quote})|({escape}))".encode())

    def unescape(found: re.Match[bytes]) -> bytes:
        return 2 * found[1] if found[1] else found[2] + FILLER

    def rewrite(found: re.Match[bytes]) -> bytes:
        if found["quoted"]:
            return escaped.sub(unescape, found[0])
        return (b"" if found["edge"] else dialect.delimiter.encode()).ljust(len(found[0]), FILLER)

    pattern = f"(?P<quoted>{quoted})|(?P<edge>{edge})"
    if dialect.separator:
        pattern += f"|{separator}"
    return re.sub(pattern.encode(), rewrite, data, flags=re.DOTALL)


def after_last_break(data: bytes | bytearray) -> int:
    feed = data.rfind(b"\n")
    return max(feed, data.rfind(b"\r", feed + 1)) + 1


def after_next_break(data: bytes, start: int = 0) -> int:
    """The position after the first line break from `start` on, or 0."""
    feed = data.find(b"\n", start)
    carriage = data.find(b"\r", start, len(data) if feed < 0 else feed)
    return (feed if carriage < 0 else carriage) + 1


def shown(text: bytes | str) -> str:
    """Some of a file's text, short enough for a message."""
    start = text[: 4 * _SHOWN]
    start = start.decode(errors="replace") if isinstance(start, bytes) else start
    return repr(start if len(start) <= _SHOWN else start[:_SHOWN] + "...")


def too_long(url: str) -> FormatError:
    return FormatError(
        f"{url} has a row of more than {MAX_ROW >> 20} MiB, which is the limit. Check that it is a "
        "text file of one row a line, and that its quotes are closed."
    )


def _table(members: bytes) -> NDArray[np.bool_]:
    """For each byte, whether it is among these."""
    table = np.zeros(256, bool)
    table[list(members)] = True
    return table
