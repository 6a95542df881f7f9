"""Tell the `.json` files that are shards of JSON Lines from those that describe the data."""

import re
from contextlib import suppress

import numpy as np

from forebay._errors import FormatError
from forebay.fetch.access import Access
from forebay.formats.text.json.records import Opening, read_opening
from forebay.storage.listing.listing import Listing

_ENDINGS = re.compile(r"\.(jsonl?|ndjson|jsonlines)(\.\w+)?$", re.IGNORECASE)


def shards_among(
    listing: Listing, others: list[int], lines: list[int], encoding: str, access: Access
) -> list[int]:
    """Those of the `others` whose records are like those in the files of `lines`.

    `a.json` beside `a.jsonl` is a copy or a note. Of names that differ only in their digits the
    largest file speaks for all, since there may be one beside each of thousands of shards.
    """
    stems = [_ENDINGS.sub("", name) for name in listing.names]
    taken = {stems[number] for number in lines}
    series: dict[str, list[int]] = {}
    for number in others:
        if stems[number] not in taken:
            series.setdefault(re.sub(r"\d+", "0", stems[number]), []).append(number)
    if not series:
        return []

    def opening(numbers: list[int]) -> Opening | None:
        largest = numbers[int(np.argmax(listing.sizes[numbers]))]
        with suppress(FormatError):  # A note need not be readable.
            return read_opening(listing.file(largest), encoding, access)
        return None

    model, *openings = access.each(opening, [lines, *series.values()])
    return [
        number
        for numbers, found in zip(series.values(), openings, strict=True)
        if model and found and _is_like(found, model)
        for number in numbers
    ]


def _is_like(found: Opening, model: Opening) -> bool:
    if found.is_alone:  # A schema has the same keys as a row, but other values.
        return found.is_line and _shape(found) == _shape(model)
    return 2 * len(found.record.keys() & model.record.keys()) >= min(
        len(found.record), len(model.record)
    )


def _shape(opening: Opening) -> dict[str, type]:
    return {key: type(value) for key, value in opening.record.items()}
