"""What `on_error="skip"` does: fill the places of bad samples, count them, and give up."""

import numpy as np

from forebay._errors import SampleError
from forebay._progress import log
from forebay.order.hashing import Indices

MOST_RATE = 0.1  # With more bad samples, the program is likelier to be at fault than the files.
LEAST_TO_GIVE_UP = 50  # The loader goes on while fewer different samples than this are bad.
MOST_WARNINGS = 10
MOST_LISTED = 10_000


def fillers(good: Indices, size: int, group: int) -> Indices:
    """For each of a batch's places, the number among `good` of the sample that stands there."""
    places = np.arange(size)
    if group == 1:
        return np.searchsorted(good, places) % len(good)
    labels = np.unique(good // group)  # The next label replaces one that has no good sample.
    starts = labels[np.searchsorted(labels, places // group) % len(labels)] * group
    found = np.searchsorted(good, starts + places % group)
    past = found >= np.searchsorted(good, starts + group)
    return np.where(past, np.searchsorted(good, starts), found)


class Skipped:
    """Counts and lists a loader's bad samples, and raises when there are too many."""

    def __init__(self) -> None:
        self.count = 0
        self.reasons: dict[str, str] = {}  # By the sample's name.
        self._seen = 0

    def add(self, bad: list[tuple[str, str]], seen: int) -> None:
        self.count += len(bad)
        self._seen += seen
        for name, reason in bad:
            if name not in self.reasons and len(self.reasons) < MOST_LISTED:
                self.reasons[name] = reason
                if len(self.reasons) <= MOST_WARNINGS:
                    last = len(self.reasons) == MOST_WARNINGS
                    more = " Any more are only listed, in loader.stats()." * last
                    log.warning("Skipped a bad sample: %s%s", reason, more)
        if bad and len(self.reasons) >= LEAST_TO_GIVE_UP and self.count > MOST_RATE * self._seen:
            raise self.give_up(f"{self.count:,} of {self._seen:,} samples are bad")

    def give_up(self, why: str) -> SampleError:
        return SampleError(
            f'{why}, and on_error="skip" goes on only up to {MOST_RATE:.0%}. Mend them, or leave '
            f"them out with filter. The last one: {next(reversed(self.reasons.values()))}"
        )
