"""The reader of CSV."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, Literal, Unpack

from forebay._errors import UsageError
from forebay.dataset.dataset import Dataset
from forebay.dataset.readers.options import TableOptions, reader
from forebay.dataset.readers.tables import read_table
from forebay.dataset.readers.text_options import declared_types, text_encoding
from forebay.formats.text.csv.opener import Csv
from forebay.storage.listing.sources import SourceLike


@reader
def read_csv(
    source: SourceLike,
    columns: Sequence[str] | None = None,
    *,
    types: Mapping[str, Any] | None = None,
    encoding: str = "utf-8",
    delimiter: str | None = None,
    multiline: bool = False,
    header: int | Sequence[str] | None = None,
    decimal: str | None = None,
    quote: str | None = '"',
    escape: str | None = None,
    units: Literal["drop", "keep"] | None = None,
    totals: Literal["drop", "keep"] | None = None,
    **options: Unpack[TableOptions],
) -> Dataset:
    r"""Read CSV or TSV files, plain or compressed. A sample is a row, as a dict of its columns.

        ds = fb.read_csv("gs://logs/clicks", types={"user": str, "day": "%d/%m/%Y"})
        loader = fb.Loader(ds.stack(x=["age", "price"]), batch_size=1024, shuffle=True)

    The delimiter, the header and the types are found from a sample of the files.

    Args:
        source: A file, a folder, an archive or a pattern, or a list of them.
        columns: The columns to read. By default all, which every file must then have.
        types: For some columns, `str`, `int`, `float`, `bool`, a NumPy or Arrow type, or the
            spelling of their dates.
        encoding: The files' text encoding.
        delimiter: The text between fields, if it is not a comma, semicolon, tab or bar.
            `r"\s+"` stands for any run of spaces and tabs.
        multiline: Say that quoted fields hold line breaks, where the sample shows none.
        header: The number of lines above the header, or the columns' names if there is no header.
        decimal: The decimal mark, `"."` or `","`, where numbers such as `1,200` leave it open.
        quote: The character around fields, or None if quotes are text like any other.
        escape: The character before a quote inside a quoted field, where the sample shows none.
        units: `"drop"` or `"keep"`, for files with a row of units under the header.
        totals: `"drop"` or `"keep"`, for files whose last row holds the sums of the others.
    """
    delimiter = "\t" if delimiter == "\\t" else delimiter
    for option, value in (("quote", quote), ("escape", escape)):
        if value is not None and not (_is_ascii_line(value) and len(value) == 1):
            raise UsageError(f"{option}= must be one ASCII character, but is {value!r}.")
    if delimiter is not None:
        if not _is_ascii_line(delimiter):
            raise UsageError(f"delimiter= must be ASCII text on one line, but is {delimiter!r}.")
        if delimiter == quote:
            raise UsageError(f"delimiter= and quote= must differ, but both are {quote!r}.")
    if decimal not in (None, ".", ","):
        raise UsageError(f'decimal= must be "." or ",", but is {decimal!r}.')
    for option, value in (("units", units), ("totals", totals)):
        if value not in (None, "drop", "keep"):
            raise UsageError(f'{option}= must be "drop" or "keep", but is {value!r}.')
    opener = Csv(
        declared_types(types, json=False),
        text_encoding(encoding),
        delimiter,
        bool(multiline),
        _header(header),
        decimal,
        quote,
        totals,
        units,
        escape,
    )
    return read_table(source, opener, columns, options)


def _header(header: int | Sequence[str] | None) -> int | tuple[str, ...] | None:
    if header is None or (type(header) is int and header >= 0):
        return header
    if isinstance(header, list | tuple) and header and all(isinstance(n, str) for n in header):
        return tuple(header)
    raise UsageError(
        "header= must be the number of lines above the header, or a list of names for files "
        f"that have none, but is {header!r}."
    )


def _is_ascii_line(value: object) -> bool:
    return isinstance(value, str) and value.isascii() and bool(re.fullmatch("[^\0\r\n]+", value))
