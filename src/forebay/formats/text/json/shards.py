"""Tell the `.json` files that are shards of JSON Lines from those that describe the data."""

import re
from collections import defaultdict

import numpy as np

from forebay._errors import FormatError
from forebay.fetch.access import Access
from forebay.formats.text.json.options import JSON, JSON_LINES, JsonlOptions
from forebay.formats.text.json.records import Opening, read_opening
from forebay.storage.compression import codec_of_name
from forebay.storage.listing.listing import Listing

_ENDINGS = re.compile(r"\.(jsonl?|ndjson|jsonlines)(\.\w+)?$", re.IGNORECASE)


def without_notes(listing: Listing, options: JsonlOptions, access: Access) -> Listing:
    """In a source with `.jsonl` files, a `.json` file is kept only if its records are like theirs.

    `a.json` beside `a.jsonl` is a copy or a note. Of names that differ only in their digits the
    largest file speaks for all, since there may be one beside each of thousands of shards.
    """
    names = [name.lower() for name in listing.names]
    lines = [number for number, name in enumerate(names) if name.endswith(JSON_LINES)]
    notes = np.isin(listing.origins, listing.origins[lines])
    notes &= [name.endswith(JSON) for name in names]
    if not notes.any():
        return listing
    stems = [_ENDINGS.sub("", name) for name in listing.names]
    taken = {stems[number] for number in lines}
    series = defaultdict(list)
    for number in np.flatnonzero(notes).tolist():
        if options.json_shards and stems[number] not in taken:
            series[re.sub(r"\d+", "0", stems[number])].append(number)

    def opening(numbers: list[int]) -> Opening | None:
        largest = numbers[listing.sizes[numbers].argmax()]
        try:
            return read_opening(listing.file(largest), options.encoding, access)
        except FormatError:
            if codec_of_name(names[largest]):  # It is a damaged shard: notes are not compressed.
                raise
            return None

    if series:
        model, *openings = access.each(opening, [lines, *series.values()])
        for numbers, found in zip(series.values(), openings, strict=True):
            notes[numbers] = not (model and found and _is_like(found, model))
    return listing.subset(np.flatnonzero(~notes)) if notes.any() else listing


def _is_like(found: Opening, model: Opening) -> bool:
    if found.is_alone:  # A schema has the same keys as a row, but other values.
        return found.is_line and _shape(found) == _shape(model)
    return 2 * len(found.record.keys() & model.record.keys()) >= min(
        len(found.record), len(model.record)
    )


def _shape(opening: Opening) -> dict[str, type]:
    return {key: type(value) for key, value in opening.record.items()}
