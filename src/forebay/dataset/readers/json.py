"""The readers of JSON."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, Unpack

from forebay._errors import UsageError
from forebay.dataset.dataset import Dataset
from forebay.dataset.readers.options import TableOptions, reader
from forebay.dataset.readers.tables import read_table
from forebay.dataset.readers.text_options import declared_types, text_encoding
from forebay.formats.text.json.openers import Json, Jsonl
from forebay.storage.listing.sources import SourceLike


@reader
def read_jsonl(
    source: SourceLike,
    columns: Sequence[str] | None = None,
    *,
    types: Mapping[str, Any] | None = None,
    encoding: str = "utf-8",
    **options: Unpack[TableOptions],
) -> Dataset:
    """Read files of one JSON object a line, plain or compressed. A sample is such an object.

        ds = fb.read_jsonl("s3://corpus/chats", columns=["messages"], types={"messages": object})

    The options are those of `read_csv`. In `types`, `object` keeps whatever JSON value each row
    has, and Arrow's lists and structs are allowed. A key that a row lacks is a missing value.
    """
    return read_table(
        source, Jsonl(declared_types(types, json=True), text_encoding(encoding)), columns, options
    )


@reader
def read_json(
    source: SourceLike,
    columns: Sequence[str] | None = None,
    *,
    records: str | Literal[False] | None = None,
    types: Mapping[str, Any] | None = None,
    encoding: str = "utf-8",
    **options: Unpack[TableOptions],
) -> Dataset:
    """Read JSON files, plain or compressed, of up to 256 MiB each. A sample is a record.

        ds = fb.read_json("s3://corpus/questions.json", records="data")

    The records are the items of an array, or of the list of objects in a document. In a folder of
    objects, each file is one. The types and the other options are those of `read_jsonl`.

    Args:
        records: The key of the list that holds the records, such as `"annotations"` or
            `"response.items"`. False makes one sample of a whole object.
    """
    if not (records is None or records is False or isinstance(records, str)):
        raise UsageError(f"records= must be the key of a list, or False, but is {records!r}.")
    return read_table(
        source,
        Json(declared_types(types, json=True), text_encoding(encoding), records),
        columns,
        options,
    )
