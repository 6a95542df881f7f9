"""The step that runs each joined dataset's own steps, and puts their samples together."""

from dataclasses import dataclass, replace

import numpy as np

from forebay._errors import UsageError
from forebay.formats.base import Columns
from forebay.order.hashing import NO_INDICES, Indices, Keys, derive, hash_each
from forebay.samples.gather import bundled, merge
from forebay.samples.samples import Context, Loose, Samples, items
from forebay.steps.next_keys import NextKeys
from forebay.steps.step import (
    Step,
    all_within,
    any_attaches,
    file_versions,
    located,
    run_steps,
    spans_needed,
    untouched_by,
)
from forebay.storage.files import Span

_NEXT_KEYS = derive("merge")


@dataclass(frozen=True)
class SamplesByPart(Samples):
    """Samples of several datasets, whose own `places` say where each stands among these."""

    parts: list[tuple[int, Samples]]

    def take(self, index: Indices | slice) -> Samples:
        picked = np.arange(len(self))[index]
        moved = np.full(len(self), -1)
        moved[picked] = np.arange(len(picked))
        parts = []
        for part, samples in self.parts:
            if len(kept := np.flatnonzero(moved[samples.places] >= 0)):
                places = moved[samples.places[kept]]
                parts.append((part, replace(samples.take(kept), places=places)))
        origins = self.origins.take(index)
        notes = self.notes_at(index)
        return SamplesByPart({}, self.keys[index], self.places[index], origins, parts, notes=notes)

    def nbytes(self) -> int:
        return sum(samples.nbytes() for _, samples in self.parts)


@dataclass(frozen=True, eq=False)
class Merge(Step):
    """Turns `SamplesByPart` into plain samples. `parts` has each dataset's steps."""

    parts: tuple[tuple[Step, ...], ...]
    stored_name = "Merge"
    loads_all = True

    def __post_init__(self) -> None:
        steps = [step for part in self.parts for step in part]
        object.__setattr__(self, "bulk", all(step.bulk for step in steps))
        object.__setattr__(self, "random", any(step.random for step in steps))
        if any(step.stage == "function" for step in steps):
            object.__setattr__(self, "stage", "function")

    def _keys_after(self, samples: Samples) -> Keys:
        """Where a part has drawn from the samples' keys, later steps get new ones."""
        was_pruned = any(isinstance(step, NextKeys) for step in all_within(self.parts))
        has_drawn = self.random or self.stage == "function" or was_pruned
        return hash_each(samples.keys, _NEXT_KEYS) if has_drawn else samples.keys

    @property
    def attaches(self) -> bool:  # type: ignore[override]
        return any(map(any_attaches, self.parts))

    def located(self, samples: Samples, context: Context) -> Samples:
        assert isinstance(samples, SamplesByPart)
        parts = [(n, located(self.parts[n], part, context)) for n, part in samples.parts]
        return replace(samples, parts=parts)

    def file_versions(self, samples: Samples) -> list[str]:
        assert isinstance(samples, SamplesByPart)
        each = [(p.places, {"": file_versions(self.parts[n], p)}) for n, p in samples.parts]
        return list(merge(each, len(samples))[""])  # type: ignore[arg-type]

    def untouched(self, samples: Samples) -> Samples | None:
        assert isinstance(samples, SamplesByPart)
        each = []
        for number, part in samples.parts:
            if (left := untouched_by(self.parts[number], part)) is None:
                return None
            each.append((part.places, left.columns("concat")))
        shared = set.intersection(*(set(columns) for _, columns in each))
        lists = [(at, {name: items(columns[name]) for name in shared}) for at, columns in each]
        values = merge(lists, len(samples))  # type: ignore[arg-type]
        keys = self._keys_after(samples)
        return Samples(values, keys, samples.places, samples.origins, notes=samples.notes)

    def spans_to_fetch(self, samples: Samples, context: Context) -> list[Span]:
        assert isinstance(samples, SamplesByPart)
        return [s for n, part in samples.parts for s in spans_needed(self.parts[n], part, context)]

    def __call__(self, samples: Samples, context: Context) -> Samples:
        assert isinstance(samples, SamplesByPart)
        done = [
            run_steps(self.parts[number], replace(part, keys=samples.keys[part.places]), context)
            for number, part in samples.parts
        ]
        done = [part.loaded(context) for part in done if len(part)]
        places = [part.places for part in done]
        keys = self._keys_after(samples)
        merged = Samples({}, keys, samples.places, samples.origins, notes=samples.notes)
        if sum(map(len, done)) < len(samples):  # Some were skipped.
            kept = np.sort(np.concatenate([NO_INDICES, *places]))
            places = [np.searchsorted(kept, own) for own in places]
            merged = merged.take(kept)
        if any(part.notes for part in done):
            notes = [(at, dict(part.notes)) for at, part in zip(places, done, strict=True)]
            merged = merged.noting(merge(notes, len(merged)))  # type: ignore[arg-type]
        if any(isinstance(part.values, Loose) for part in done):
            whole: list[Columns] = [{"": Loose(part)} for part in done]
            return merged.holding(Loose(merge(zip(places, whole, strict=True), len(merged))[""]))
        alike = _alike([dict(part.columns("concat")) for part in done])
        columns = merge(zip(places, bundled(alike), strict=True), len(merged))
        return merged.holding({name: columns[name] for name in _order(alike)})


def _order(parts: list[Columns]) -> list[str]:
    """The columns' names, with the arrays before the lists."""
    first = parts[0] if parts else {}
    return sorted(first, key=lambda name: isinstance(first[name], list))


def _alike(parts: list[Columns]) -> list[Columns]:
    """Where the parts hold a column in different types or shapes, leave it to collation."""
    for part in parts:
        check_same_columns(list(parts[0]), list(part))
    for name in parts[0] if parts else ():
        columns = [part[name] for part in parts]
        kinds = {type(c) if isinstance(c, list) else (c.dtype, c.shape[1:]) for c in columns}
        if len(kinds) > 1:
            for part in parts:
                part[name] = Loose(items(part[name]))
    return parts


def check_same_columns(first: list[str], other: list[str]) -> None:
    if odd := set(first) ^ set(other):
        raise UsageError(
            f"only some of the joined datasets have a column {min(odd)!r}. Use select or map to "
            "give all the same columns."
        )
