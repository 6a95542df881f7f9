"""Find the records in a JSON file: an array's items, a list in an object, or the object itself."""

import json
import re
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple, TypeAlias

from forebay._errors import FormatError
from forebay.fetch.access import Access
from forebay.formats.text.stream import TextUnpacker
from forebay.storage.files import File, Span

Record: TypeAlias = dict[str, Any]
# The name of the list that holds the records, or False if a whole object is one.
Where: TypeAlias = str | Literal[False]

FIRST_READ = 16 << 10
LONGEST_OPENING = 8 << 20  # A file's first object is looked for in so much text.
MOST_LEVELS = 8  # So many objects may be around a list of records.
# A list with such a name may be a page of a table, even where each file has fields of its own.
TABLE_NAMES = ("data", "records", "rows", "items", "results", "examples", "samples", "value")
_BEFORE_AN_OBJECT = re.compile(r"\ufeff?\s*(\[?)\s*(?=\{|\Z)")


class Opening(NamedTuple):
    """How a JSON file starts."""

    record: Record  # Its first object.
    is_line: bool  # Whether that has one line to itself, as in JSON Lines.
    is_alone: bool  # Whether it is all that the file holds.


def read_opening(file: File, encoding: str, access: Access) -> Opening | None:
    """How the file starts, or None if not with an object, or with an array of them."""
    unpacker = TextUnpacker(file, encoding)
    data = b""
    while unpacker.taken < file.size and len(data) < LONGEST_OPENING:
        span = Span(file, unpacker.taken, min(4 * unpacker.taken + FIRST_READ, file.size))
        data += unpacker.feed(access.read([span])[0])
        text = data.decode(json.detect_encoding(data), errors="replace")
        if not (before := _BEFORE_AN_OBJECT.match(text)):
            return None
        try:
            record, end = json.JSONDecoder().raw_decode(text, before.end())
        except (ValueError, RecursionError):
            continue
        is_alone = not text[end:].strip()
        if not is_alone or unpacker.taken == file.size:
            is_spread = re.search("[\r\n]", text[before.end() : end])
            ends_line = re.match(r"[ \t]*([\r\n]|\Z)", text[end:])
            return Opening(record, bool(ends_line) and not is_spread and not before[1], is_alone)
    return None


def record_lists(document: Record, levels: int = MOST_LEVELS) -> list[str]:
    """The names of the lists of objects in a document. Dots join the keys that lead to one."""
    names = []
    for key, value in document.items():
        if type(value) is list and any(type(item) is dict for item in value):
            names.append(key)
        elif type(value) is dict and levels > 1:
            names += [f"{key}.{inner}" for inner in record_lists(value, levels - 1)]
    return names


def choose_list(documents: Mapping[str, Record], is_only_file: bool) -> Where:
    """Where the records are, judging by some files that each hold one object, by their URLs."""
    for url, document in documents.items():
        names = record_lists(document)
        if is_only_file and len(names) == 1:
            return names[0]
        if names and (is_only_file or may_be_shards(list(documents.values()), names)):
            raise FormatError(
                f"{url} is one object with a list of objects in {_listed(names)}. Pass "
                f"records={names[0]!r} to make a sample of each item of that list, or "
                "records=False to make one sample of each file."
            )
        if is_only_file and all(type(value) in (list, dict) for value in document.values()):
            raise FormatError(
                f"{url} is one object with no list of records, so it may be a table saved by "
                "column or by key. Save it as an array of objects (in pandas, with "
                'orient="records"), or pass records=False to read it as one sample.'
            )
    return False


def records_of(values: list[Any], where: Where, url: str) -> list[Record]:
    """The records in a file's top-level values."""
    records = []
    for value in values:
        items: list[Any] | None = value if type(value) is list else [value]
        if type(value) is dict and where is not False:
            items = _find_list(value, where)
        if items is None:
            names = record_lists(value)
            found = f"Its lists of objects are {_listed(names)}." if names else "It has none."
            raise FormatError(f"{url} has no list {where!r}, which records= names. {found}")
        for number, item in enumerate(items, 1):
            if type(item) is not dict:
                raise FormatError(
                    f"item {number:,} of {url} is {json.dumps(item)[:80]}, which is not an object. "
                    'Save each sample with names for its values, as in {"text": "hello"}.'
                )
        records += items
    return records


def _find_list(document: Record, name: str) -> list[Any] | None:
    for key, value in document.items():
        if key == name and type(value) is list:
            return value
        if type(value) is not dict or not name.startswith(f"{key}."):
            continue
        if (found := _find_list(value, name.removeprefix(f"{key}."))) is not None:
            return found
    return None


def may_be_shards(documents: list[Record], names: list[str]) -> bool:
    """Files that are samples differ in more than their lists: each has its id or its image."""
    if any(name.rpartition(".")[2].lower() in TABLE_NAMES for name in names):
        return True
    rests = ({key: each[key] for key in each if key not in names} for each in documents)
    first = next(rests)
    return all(rest == first for rest in rests)


def _listed(names: list[str]) -> str:
    return ", ".join(map(repr, names[:8])) + (" and more" if len(names) > 8 else "")
