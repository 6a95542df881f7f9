"""Tell whether the dots in members' names may be part of their keys."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence

from forebay.formats.webdataset.samples import TarSample
from forebay.storage.files import decode

_PART_OF_A_NAME = re.compile(r"^\d|\s|^(part|chunk|clip|take|segment|track)[-_]?\d")
MOST_VIEWS = 4  # A lone sample with more kinds of dotted fields is more likely many samples.


def doubtful(
    samples: Sequence[TarSample], wanted: Collection[str] | None = None
) -> tuple[str, str] | None:
    """A key and a field that could as well be a longer key and its last ending.

    `7.seg.png` beside `7.jpg` is not one, and nor are `left.png` and `right.png` in every sample.
    With `wanted` fields, only a member that ends in one of them counts.
    """
    grouped = [_endings(sample) for sample in samples]
    counts = Counter(middle for groups in grouped for middle in groups)
    for sample, groups in zip(samples, grouped, strict=True):
        plain = groups.get("", set())
        for middle, endings in groups.items():
            if not middle or not endings >= plain:
                continue  # Alone, it would lack fields that the sample has.
            if wanted is not None and endings.isdisjoint(wanted):
                continue
            numbered = any(map(str.isdigit, middle))
            varies = 2 * counts[middle] <= len(samples)
            merges = len(groups) > 1
            if len(samples) == 1:
                varies = merges and (numbered or len(groups) > MOST_VIEWS)
            if (
                varies
                or _PART_OF_A_NAME.search(middle)
                or (merges and numbered and len(endings) > 1)
            ):
                return decode(sample.key), f"{middle}.{min(endings)}"
    return None


def _endings(sample: TarSample) -> dict[str, set[str]]:
    """Its fields' last endings, by what stands between those and the key."""
    groups = defaultdict[str, set[str]](set)
    for field in sample.fields:
        middle, _, ending = field.removesuffix(".gz").rpartition(".")
        groups[middle].add(ending)
    return groups
