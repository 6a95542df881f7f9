"""The source that joins several datasets, each with its own steps."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from forebay._errors import UsageError
from forebay.blocks.source import Reader, Source, by_value
from forebay.fetch.client import Session
from forebay.formats.base import Columns
from forebay.order.draws import Chained, Mixed
from forebay.order.hashing import Indices, Keys, derive
from forebay.order.orders import Exact, IndexedOrder
from forebay.samples.gather import merge
from forebay.samples.samples import Context, Loose, Origin, Origins, Samples, items
from forebay.steps.columns import Select
from forebay.steps.step import Step, chain, run_steps, spans_needed, steps_behind
from forebay.storage.files import Span


class Part(NamedTuple):
    source: Source
    steps: tuple[Step, ...]  # The user's, after the source's own.


class Joined(Source):
    """The parts end to end. With `weights`, a loader draws from them in those proportions."""

    def __init__(self, parts: Sequence[Part], weights: Sequence[float] | None) -> None:
        self._parts = list(parts)
        self._weights = weights
        self.weighted = weights is not None or any(part.source.weighted for part in parts)

    def __repr__(self) -> str:
        parts = (".".join(map(repr, (source, *steps))) for source, steps in self._parts)
        return f"{'concat' if self._weights is None else 'mix'}([{', '.join(parts)}])"

    @property
    def steps(self) -> tuple[Step, ...]:
        return (Merge(tuple(chain(source.steps, steps) for source, steps in self._parts)),)

    def columns(self) -> list[str] | None:
        found = []
        for source, steps in self._parts:
            columns = source.columns()
            for step in steps:
                columns = None if columns is None else step.columns(columns)
            if columns is not None:
                found.append(columns)
        for columns in found:
            _check_same(found[0], columns)
        return found[0] if found else None

    def classes(self) -> list[str] | None:
        named = [classes for source, _ in self._parts if (classes := source.classes())]
        longest = max(named, key=len, default=None)
        for classes in named:
            if longest and list(classes) != list(longest[: len(classes)]):
                raise UsageError(
                    "the joined datasets give one label to different classes. Read each with "
                    "the same classes=, naming the folders of all."
                )
        return longest

    def count(self, quick: bool = False) -> int:
        return sum(source.count(quick) for source, _ in self._parts)

    def identities(self, indices: Indices, seed: int) -> Keys:
        found = np.empty(len(indices), np.uint64)
        for part, places, own in _split(self._starts(), indices):
            found[places] = self._parts[part].source.identities(own, seed)
        return found

    def splits_by(self, column: str, seed: int) -> int:
        return max(source.splits_by(column, seed) for source, _ in self._parts)

    def fingerprint(self) -> str:
        parts = " and ".join(source.fingerprint() for source, _ in self._parts)
        return parts if self._weights is None else f"{parts}, mixed {list(self._weights)}"

    def tables(self) -> list[Any]:
        return [table for source, _ in self._parts for table in source.tables()]

    def only(self, columns: Sequence[str]) -> Source:
        narrowed = copy.copy(self)
        narrowed._parts = [_narrowed(part, columns) for part in self._parts]
        return narrowed

    def reader(self, session: Session) -> Reader:
        self.classes()
        return _JoinedReader([source.reader(session) for source, _ in self._parts], self._starts())

    def drawn_order(self, seed: int | None, kept: Indices | None = None) -> IndexedOrder:
        if not self.weighted:
            return super().drawn_order(seed, kept)
        starts = self._starts()
        edges = starts if kept is None else np.searchsorted(kept, starts)
        sizes = np.diff(edges).tolist()

        def order_of(part: int) -> IndexedOrder:
            own = None if kept is None else kept[edges[part] : edges[part + 1]] - starts[part]
            own_seed = None if seed is None else derive("inner", seed, part)
            return self._parts[part].source.drawn_order(own_seed, own)

        parts = range(len(sizes))
        if self._weights is None:
            return Chained([order_of(n) if sizes[n] else Exact(0, None) for n in parts], seed)
        # A part that a selection has left empty gives its share to the others.
        weights = [self._weights[n] if sizes[n] else 0.0 for n in parts]
        if kept is None and weights != list(self._weights):
            raise UsageError(f"a dataset in {self!r} has a weight but no samples.")
        if not any(weights):
            raise UsageError(f"the samples that are kept of {self!r} all have the weight 0.")
        inner = {n: order_of(n) for n in parts if weights[n] and self._parts[n].source.weighted}
        return Mixed(sizes, weights, seed, inner)

    def _starts(self) -> Indices:
        return np.cumsum([0, *(source.count() for source, _ in self._parts)])


def _narrowed(part: Part, columns: Sequence[str]) -> Part:
    """Without the last steps if they touch other columns, so that labels come without decoding."""
    steps = steps_behind(part.steps, columns)
    return Part(
        part.source if steps else part.source.only(columns), (*steps, Select(tuple(columns)))
    )


def _split(starts: Indices, indices: Indices) -> list[tuple[int, Indices, Indices]]:
    parts = by_value(np.searchsorted(starts, indices, "right") - 1)
    return [(part, places, indices[places] - starts[part]) for part, places in parts]


@dataclass(frozen=True, eq=False)
class _JoinedReader(Reader):
    readers: list[Reader]
    starts: Indices

    def take(self, ids: Indices, keys: Keys, held: Any = None) -> Samples:
        parts = [
            (part, replace(self.readers[part].take(own, keys[places]), places=places))
            for part, places, own in _split(self.starts, ids)
        ]
        which = np.empty_like(ids)
        rows = np.full_like(ids, -1)
        names: list[Origin] = []
        for _, samples in parts:
            which[samples.places] = samples.origins.which + len(names)
            if samples.origins.rows is not None:
                rows[samples.places] = samples.origins.rows
            names += samples.origins.all
        return _Apart({}, keys, np.arange(len(ids)), Origins(names, which, rows), parts)

    def hits(self) -> int:
        return sum(reader.hits() for reader in self.readers)

    def close(self) -> None:
        for reader in self.readers:
            reader.close()


@dataclass(frozen=True)
class _Apart(Samples):
    """Samples of several parts, whose own `places` say where each stands among these."""

    parts: list[tuple[int, Samples]]

    def take(self, index: Indices | slice) -> Samples:
        picked = np.arange(len(self))[index]
        moved = np.full(len(self), -1)
        moved[picked] = np.arange(len(picked))
        parts = []
        for part, samples in self.parts:
            if len(kept := np.flatnonzero(moved[samples.places] >= 0)):
                parts.append(
                    (part, replace(samples.take(kept), places=moved[samples.places[kept]]))
                )
        return _Apart({}, self.keys[index], self.places[index], self.origins.take(index), parts)

    def nbytes(self) -> int:
        return sum(samples.nbytes() for _, samples in self.parts)


@dataclass(frozen=True, eq=False)
class Merge(Step):
    parts: tuple[tuple[Step, ...], ...]

    def __post_init__(self) -> None:
        steps = [step for part in self.parts for step in part]
        object.__setattr__(self, "bulk", all(step.bulk for step in steps))
        object.__setattr__(self, "random", any(step.random for step in steps))
        if any(step.stage == "function" for step in steps):
            object.__setattr__(self, "stage", "function")

    def needs(self, samples: Samples, context: Context) -> list[Span]:
        assert isinstance(samples, _Apart)
        return [s for n, part in samples.parts for s in spans_needed(self.parts[n], part, context)]

    def __call__(self, samples: Samples, context: Context) -> Samples:
        assert isinstance(samples, _Apart)
        done = [
            run_steps(self.parts[number], replace(part, keys=samples.keys[part.places]), context)
            for number, part in samples.parts
        ]
        done = [part.loaded(context) for part in done if len(part)]
        kept = np.sort(np.concatenate([np.empty(0, np.int64), *(part.places for part in done)]))
        places = [np.searchsorted(kept, part.places) for part in done]
        values: Columns | Loose
        if any(isinstance(part.values, Loose) for part in done):
            whole: list[Columns] = [{"": Loose(part)} for part in done]
            values = Loose(merge(zip(places, whole, strict=True), len(kept))[""])
        else:
            alike = _alike([dict(part.columns("concat")) for part in done])
            values = merge(zip(places, alike, strict=True), len(kept))
        return Samples(values, samples.keys[kept], samples.places[kept], samples.origins.take(kept))


def _alike(parts: list[Columns]) -> list[Columns]:
    """Where the parts hold a column in different types or shapes, leave it to collation."""
    for part in parts:
        _check_same(list(parts[0]), list(part))
    for name in parts[0] if parts else ():
        columns = [part[name] for part in parts]
        kinds = {type(c) if isinstance(c, list) else (c.dtype, c.shape[1:]) for c in columns}
        if len(kinds) > 1:
            for part in parts:
                part[name] = Loose(items(part[name]))
    return parts


def _check_same(first: list[str], other: list[str]) -> None:
    if odd := set(first) ^ set(other):
        raise UsageError(
            f"only some of the joined datasets have a column {min(odd)!r}. Use select or map to "
            "give all the same columns."
        )
