"""What `Loader.stats()` returns: numbers for a logger, and a report for a person."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

from humanfriendly import format_size

from forebay.loader.stats.advice import BY_NODE, STAGES, Setup, advise, bottleneck
from forebay.loader.stats.trace import Event, write_trace

BAR = 30
MOST_SKIPPED_SHOWN = 5
LABELS = {"startup": "start-up", "function": "your functions"}


class Stats(dict[str, Any]):
    """A flat dict of numbers, summed since the loader was made. Printed, it is a report.

    stats = loader.stats()
    print(stats)
    wandb.log(stats)
    """

    skipped_samples: Mapping[str, str] = {}
    """What is wrong with each sample that `on_error="skip"` left out, by its name."""

    _setup = Setup()
    _events: Sequence[Event] = ()

    @property
    def bottleneck(self) -> str:
        """One word for what sets the pace, which is "training" if the loader keeps up.

        Otherwise: listing, network, retries, cache, disk, decoding, function or transfer.
        """
        return bottleneck(self)

    @property
    def advice(self) -> str:
        """The sentence that ends the report."""
        return advise(self, self._setup)

    def write_trace(self, path: str | os.PathLike[str]) -> None:
        """Write the timeline of the loader's latest steps, for https://ui.perfetto.dev."""
        write_trace(list(self._events), path)

    def __reduce__(self) -> tuple[Any, ...]:
        kept = {"skipped_samples": self.skipped_samples, "_setup": self._setup}
        return Stats, (dict(self),), kept

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(str(self))  # As a notebook cell's value.

    def __str__(self) -> str:
        waited = self["wait_seconds"]
        lines = [
            f"{self['batches']:,} batches ({self['samples']:,} samples) in "
            f"{waited + self['training_seconds']:.2f} s, of which the loop waited {waited:.2f} s "
            f"({self['wait_fraction']:.0%}):"
        ]
        for stage in ("startup", *STAGES):
            seconds = self[f"{stage}_seconds"]
            bar = "#" * round(waited and BAR * seconds / waited)
            lines.append(f"  {LABELS.get(stage, stage):<15}{seconds:8.2f} s  {bar}".rstrip())
        lines.append(
            f"Fetched {format_size(self['bytes_fetched'])} in {self['requests']:,} requests, with "
            f"{self['retries']:,} retries. The cache had {self['cache_hits']:,} hits and "
            f"{self['cache_misses']:,} misses."
        )
        if reasons := list(self.skipped_samples.values()):
            lines.append(f"Skipped {len(reasons):,} bad samples, {self['skipped']:,} times in all:")
            lines += [f"  {reason}" for reason in reasons[:MOST_SKIPPED_SHOWN]]
            if len(reasons) > MOST_SKIPPED_SHOWN:
                lines.append("  The others are in stats().skipped_samples.")
        if left_out := self.get("left_out"):
            lines.append(f"Left out {left_out:,} documents that were null, empty or too long.")
        lines += dict.fromkeys(self._setup.fusions)
        if (no_kernel := self._setup.no_kernel) and no_kernel not in self.advice:
            lines.append(no_kernel)
        if self._setup.fetches_anew and self["requests"] and BY_NODE not in self.advice:
            lines.append(BY_NODE)
        return "\n".join([*lines, self.advice])
