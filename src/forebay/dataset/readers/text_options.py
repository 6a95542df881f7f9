"""Checks of the options that the readers of CSV and JSON share."""

import codecs
from collections.abc import Mapping
from typing import Any

from forebay._errors import UsageError
from forebay.formats.text.signatures import Types


def declared_types(types: Mapping[str, Any] | None, json: bool) -> Types:
    if types is None:
        return ()
    if not isinstance(types, Mapping):
        raise UsageError(f"types= maps columns to types, as in {{'zip': str}}, but is {types!r}.")
    from forebay.formats.text.cells import declared_kind

    return tuple((name, declared_kind(name, given, json)) for name, given in types.items())


def text_encoding(encoding: str) -> str:
    try:
        "".encode(encoding)
    except LookupError:
        raise UsageError(f'encoding={encoding!r} is not a text encoding, as "cp1252" is.') from None
    return codecs.lookup(encoding).name.removesuffix("-sig")  # A byte-order mark is always dropped.
