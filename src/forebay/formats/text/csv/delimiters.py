"""Find the delimiter of a CSV file, or suggest one that is too rare to be chosen unasked."""

import csv
import re

from forebay._errors import FormatError
from forebay.formats.text.cells import spells_number
from forebay.formats.text.csv.options import CsvOptions
from forebay.formats.text.lines import SPACES, shown
from forebay.storage.files import File

DELIMITERS = ",;\t|"
RARE_DELIMITERS = (SPACES, *":^~\x01")
LINES = 64  # So many of a file's first lines are looked at.
WINDOW = 8  # So many lines must agree on a delimiter.
_LONG_DELIMITER = re.compile(r"[:|^~@$%*]{2,}")


def sniff(body: bytes, file: File, options: CsvOptions) -> str:
    """Ask `csv.Sniffer`, which is misled by quoted text and by titles, so it is shown neither."""
    text = body.decode("latin-1")
    if options.escape:
        text = re.sub(re.escape(options.escape) + ".", "x", text)
    if quote := options.quote and re.escape(options.quote):
        text = re.sub(
            f"(?<![^{DELIMITERS}\r\n ]){quote}[^{quote}]*({quote}{{2}}[^{quote}]*)*{quote}?",
            "x",
            text,
        )
    lines = [line for line in re.split("[\r\n]+", text, maxsplit=LINES)[:LINES] if line.strip()]
    lines = ["x" + re.sub(f"[^{DELIMITERS}]+", "", line) for line in lines]
    sniffer = csv.Sniffer()
    sniffer.preferred = list("\t;,|")  # Where several fit, the commas are inside the values.
    for skipped in range(len(lines) - min(WINDOW, (len(lines) + 1) // 2) + 1):
        try:
            return sniffer.sniff("\n".join(lines[skipped : skipped + WINDOW]), DELIMITERS).delimiter
        except csv.Error:
            continue
    # One column, or ragged rows, which the parser will report.
    usual = "\t" if ".tsv" in file.key.rpartition("/")[2].lower() else ","
    return max(usual + DELIMITERS, key="".join(lines[:1]).count)


def check(lines: list[bytes], chosen: str, file: File) -> None:
    """Raise if another delimiter would cut the header and the rows alike.

    Text often holds one of the rare delimiters, so those must also lay bare some numbers.
    """
    texts = [line.decode("latin-1") for line in lines]
    for other in (*_LONG_DELIMITER.findall(texts[0])[:1], *RARE_DELIMITERS):
        names, *rows = (text.split(None if other == SPACES else other) for text in texts)
        needless = chosen not in texts[0].replace(other, "")
        if needless and len(names) > 1 and all(len(row) == len(names) for row in rows):
            numbers = any(all(map(spells_number, column)) for column in zip(*rows, strict=True))
            if numbers or other not in RARE_DELIMITERS:
                raise FormatError(
                    f"{file.url} has one column or empty ones, in rows such as {shown(lines[1])}. "
                    f"Pass delimiter={other!r} if that separates the fields, or else "
                    f"delimiter={chosen!r}."
                )
