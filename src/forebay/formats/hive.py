"""Columns from folders named `year=2024`."""

import re
from collections import defaultdict
from typing import Any
from urllib.parse import unquote

import numpy as np
from numpy.typing import NDArray

from forebay.storage.listing.listing import Listing

NULL = "__HIVE_DEFAULT_PARTITION__"
_PART = re.compile(r"(?:^|/)([^/=]+)=([^/]*)(?=/)")
_INTEGER = re.compile(r"0|-?[1-9]\d{0,17}")  # `007` stays text.


def partitions(listing: Listing) -> dict[str, NDArray[Any]]:
    """Each such column's value for each file: integers if all are, otherwise text."""
    if b"=" not in listing.names.buffer:
        return {}
    found = defaultdict[str, list[str | None]](lambda: [None] * len(listing))
    for file, name in enumerate(listing.names):
        for key, value in _PART.findall(name):
            found[unquote(key)][file] = None if value == NULL else unquote(value)
    return {key: _typed(values) for key, values in found.items()}


def _typed(values: list[str | None]) -> NDArray[Any]:
    if not all(value is None or _INTEGER.fullmatch(value) for value in set(values)):
        return np.array(values, object)
    numbers = np.array([int(value or 0) for value in values])
    nulls = [value is None for value in values]
    return np.ma.MaskedArray(numbers, nulls) if any(nulls) else numbers
