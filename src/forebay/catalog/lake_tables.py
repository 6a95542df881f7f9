"""Refuse Delta, Iceberg and Hudi tables, whose folders also hold deleted and replaced rows."""

import re
from contextlib import suppress
from functools import cache

import numpy as np

from forebay._errors import FormatError, SourceError
from forebay.fetch.client import find_remote
from forebay.storage.files import WEB, Place
from forebay.storage.listing.listing import Listing
from forebay.storage.listing.searches import TABLE_MARK, SearchNotes
from forebay.storage.local import find_local

_CURRENT_FILES = {
    "Delta": "the deltalake package's DeltaTable(...).file_uris()",
    "Iceberg": "the pyiceberg package's table.scan().plan_files()",
    "Hudi": "the hudi package's HudiTable(...).get_file_slices()",
}
_PARTITIONS = re.compile(r"(?<![^/])([^/=]+=[^/]*/)*$")


def refuse_lake_tables(listing: Listing) -> None:
    """Raise if a folder or a pattern gave files of such a table. Files named one by one pass."""
    tables_in = cache(_tables_in)
    has_marks = any(mark in listing.names.buffer for mark in (b"_delta_log/", b".metadata.json"))
    for origin, first in listing.first_files():
        search = listing.searches[origin]
        place = listing.places[origin]
        if search.kind == "file":
            continue
        key = listing.file(first).key
        tables = dict(search.tables)
        if key.endswith(".parquet") and place.scheme not in WEB:
            logs = _logs_above(key.removesuffix(listing.under_source(listing.name(first), origin)))
            if search.kind == "pattern":  # It may list only folders deep under its base.
                logs += _logs_above(key[: key.rfind("/") + 1])
            for folder in logs:
                tables |= tables_in(place, folder)
        if tables or has_marks:
            _check_files(listing, origin, tables)


def _check_files(listing: Listing, origin: int, tables: dict[str, str]) -> None:
    """Raise if one of a source's files is a table's log, or data in a folder of `tables`."""
    files = np.flatnonzero(listing.origins == origin)
    folders = tuple(tables)
    for key, name in zip(listing.keys.take(files), listing.names.take(files), strict=True):
        below_source = listing.under_source(name, origin)
        if mark := TABLE_MARK.search(f"/{below_source}"):  # The reader takes the log for data.
            folder = key.removesuffix(below_source[mark.start() :])
            raise _refusal(listing.places[origin].url(folder), str(mark.lastgroup))
        if key.endswith(".parquet") and key.startswith(folders):
            folder = min(filter(key.startswith, folders))
            raise _refusal(listing.places[origin].url(folder), tables[folder])


def _logs_above(folder: str) -> list[str]:
    """Where the log would be if this were a table's partition or its `data` folder."""
    top = _PARTITIONS.sub("", folder, count=1)
    logs = [f"{top}_delta_log"] if top != folder else []
    if f"/{top}".endswith("/data/"):
        logs.append(f"{top.removesuffix('data/')}metadata")
    return logs


def _tables_in(place: Place, folder: str) -> dict[str, str]:
    """List a folder, and give the format of each table whose log is in it, by its folder."""
    search = SearchNotes()
    with suppress(SourceError):  # A user may be allowed to list only the source itself.
        if place.local:
            pages = [page for _, page in find_local(folder, lambda *_: True)]
        else:
            pages = [page for _, _, page in find_remote(place, [folder])]
        for page in pages:
            for key, _, _ in page.entries():
                search.note_table(key)
    return search.tables


def _refusal(url: str, format: str) -> FormatError:
    return FormatError(
        f"{url.rstrip('/')} is part of {'an' if format == 'Iceberg' else 'a'} {format} table, "
        "whose folders also hold deleted and replaced rows. Give the list of its current files "
        f"instead, from {_CURRENT_FILES[format]}, or export its rows to plain Parquet."
    )
