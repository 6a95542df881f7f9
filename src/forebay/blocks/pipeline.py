"""A source with the user's steps, and the work in it that can be moved or left out."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from forebay.blocks.source import Source
from forebay.steps.step import Step, categories_after, columns_after, pruned


class Pipeline(NamedTuple):
    """A source, and the steps that the user has put after its own."""

    source: Source
    steps: tuple[Step, ...]

    def columns(self) -> list[str] | None:
        """The names in a finished sample, or None if only making one can tell."""
        return columns_after(self.steps, self.source.columns())

    def next_salt(self) -> int:
        """A function's draws depend on its place among the user's steps."""
        return sum(step.stands_for for step in self.steps) + 1

    def categories(self) -> dict[str, Sequence[Any]]:
        return categories_after(self.steps, self.source.categories())

    def classes(self) -> Sequence[Any] | None:
        """The names of the values of `label`, or of `labels` where a sample has several."""
        categories = self.categories()
        return categories.get("label", categories.get("labels"))

    def recoded(self) -> "Pipeline":
        """With the table itself making the changes that it can, once for all epochs."""
        source = self.source
        steps: list[Step] = []
        for at, step in enumerate(self.steps):
            taken = []
            for column, change in step.recodings().items():
                if any(each.touches(column) for each in steps):
                    continue
                wanted_later = pruned(self.steps[at + 1 :])[1]
                is_last_use = wanted_later is not None and column not in wanted_later
                may_change = is_last_use or column in (step.writes or ())
                if may_change and (quicker := source.recoded(column, change)):
                    source = quicker
                    taken.append(column)
            steps += step.after_recoding(taken) if taken else [step]
        return Pipeline(source, tuple(steps))

    def pruned(self) -> "Pipeline":
        """Without the steps and the stored columns that no finished sample depends on."""
        self.columns()  # It raises for a step that names a column that is not there.
        steps, needed = pruned(self.steps)
        present = self.source.columns()
        if needed is not None and present:
            source = self.source.only([name for name in present if name in needed])
        else:
            source = self.source.pruned()
        if self._caches_source() and not all(step.bulk for step in source.steps):
            steps = (self.steps[0], *pruned(self.steps[1:])[0])
        # A cache's entries are named after all the stored values, and hold all the columns.
        return Pipeline(self.source if steps and steps[0].keeps_results else source, steps)

    def _caches_source(self) -> bool:
        """Whether `cache()` comes first. It writes no column, but saves the source's own work."""
        return bool(self.steps) and self.steps[0].keeps_results and self.steps[0].writes == []
