"""What the user says about JSON files, and the endings by which they are found."""

from dataclasses import dataclass
from typing import Literal

from forebay.formats.text.signatures import Described, Types, describe_types
from forebay.storage.compression import with_compressed

JSON_LINES = with_compressed((".jsonl", ".ndjson", ".jsonlines"))
JSON = with_compressed((".json",))  # Also what Spark and many corpora call their shards of lines.


@dataclass(frozen=True)
class JsonlOptions:
    """The options of `read_jsonl`."""

    types: Types = ()
    encoding: str = "utf-8"
    json_shards: bool = True  # Whether .json files beside .jsonl ones may be shards too.

    def describe(self) -> Described:
        """The options that are in the name of every cached block."""
        return Described("Jsonl", types=describe_types(self.types), encoding=self.encoding)


@dataclass(frozen=True)
class JsonOptions:
    """The options of `read_json`."""

    types: Types = ()
    encoding: str = "utf-8"
    records: str | Literal[False] | None = None

    def describe(self) -> Described:
        """The options that are in the name of every cached block."""
        types = describe_types(self.types)
        return Described("Json", types=types, encoding=self.encoding, records=self.records)
