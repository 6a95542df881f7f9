"""The source that joins several datasets, each with its own steps: `concat` and `mix`."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from forebay._errors import UsageError
from forebay._memo import Memo
from forebay.blocks.pipeline import Pipeline
from forebay.blocks.source import EVERYTHING, JoinedParts, Outline, Reader, Source
from forebay.fetch.client import Session
from forebay.formats.base import Bounds, ValueRange
from forebay.order.addresses import ROW_BITS, by_value, parts_at
from forebay.order.hashing import Indices, Keys
from forebay.samples.samples import Samples, placed_origins
from forebay.steps.columns import Select
from forebay.steps.merge import Merge, SamplesByPart, check_same_columns
from forebay.steps.step import Step, chain

_FIRST = np.zeros(1, np.int64)


@dataclass(frozen=True, eq=False)
class JoinedSource(Source):
    """The parts' blocks end to end. With `weights`, a loader draws in those proportions."""

    pipelines: Sequence[Pipeline]
    weights: Sequence[float] | None
    memo: Memo = field(default_factory=Memo)

    def __repr__(self) -> str:
        parts = (".".join(map(repr, (source, *steps))) for source, steps in self.pipelines)
        return f"{'concat' if self.weights is None else 'mix'}([{', '.join(parts)}])"

    @property
    def weighted(self) -> bool:  # type: ignore[override]
        return self.weights is not None or any(source.weighted for source in self._sources)

    @property
    def parts(self) -> JoinedParts:  # type: ignore[override]
        return JoinedParts(self._sources, self.weights)

    @property
    def steps(self) -> tuple[Step, ...]:
        return (Merge(tuple(chain(source.steps, steps) for source, steps in self.pipelines)),)

    def columns(self) -> list[str] | None:
        found = [names for each in self.pipelines if (names := each.columns()) is not None]
        for columns in found:
            check_same_columns(found[0], columns)
        return found[0] if found else None

    def categories(self) -> dict[str, Sequence[Any]]:
        found: dict[str, Sequence[Any]] = {}
        for pipeline in self.pipelines:
            for name, values in pipeline.categories().items():
                shorter, longer = sorted([found.get(name, []), values], key=len)
                if list(shorter) != list(longer[: len(shorter)]):
                    raise UsageError(
                        f"the joined datasets give one {name} to different classes. Read each with "
                        "the same classes=, naming the folders of all. For categorize, pass like=, "
                        "or call it after joining them."
                    )
                found[name] = longer
        return {name: values for name, values in found.items() if values}

    def outline(self) -> Outline:
        return np.concatenate([source.outline() for source in self._sources])

    def count(self, quick: bool = False) -> int:
        return sum(source.count(quick) for source in self._sources)

    def is_counted(self) -> bool:
        return all(source.is_counted() for source in self._sources)

    def starts_quickly(self) -> bool:
        return self.is_counted()

    def ends(self, most: int) -> Indices:
        found = []
        before = 0
        for source in self._sources:
            if before < most:
                found.append(before + source.ends(most - before))
                before = int(found[-1].max(initial=before))
        return np.concatenate(found)

    def addresses(self, indices: Indices) -> Indices:
        ends = np.append(0, self.ends(int(indices.max(initial=0)) + 1))
        starts = np.append(ends, EVERYTHING)[np.minimum(self._edges, len(ends))]
        found = np.empty_like(indices)
        for part, places, own in _by_part(starts, indices):
            found[places] = self._sources[part].addresses(own) + (self._edges[part] << ROW_BITS)
        return found

    def members(self, blocks: Indices, counts: Indices) -> Indices:
        parts = parts_at(self._edges, blocks)
        found = np.empty(counts.sum(), np.int64)
        owners = np.repeat(parts, counts)
        for part, places, own in _by_part(self._edges, blocks):
            members = self._sources[part].members(own, counts[places])
            found[owners == part] = members + (self._edges[part] << ROW_BITS)
        return found

    def identities(self, addresses: Indices, seed: int) -> Keys:
        found = np.empty(len(addresses), np.uint64)
        for part, places, own in _by_part(self._edges << ROW_BITS, addresses):
            found[places] = self._sources[part].identities(own, seed)
        return found

    def splits_by(self, column: str, seed: int) -> int:
        return max(source.splits_by(column, seed) for source in self._sources)

    def fingerprint(self, shuffle_bytes: int) -> str:
        large = self.bytes_in_lanes() > shuffle_bytes
        own_bytes = 0 if large else shuffle_bytes  # Where the whole is large, so is every table.
        parts = " and ".join(source.fingerprint(own_bytes) for source in self._sources)
        if self.weights is None:
            return parts
        in_lanes = " in lanes" if large else ""
        return f"{parts}, mixed {list(self.weights)}{in_lanes}"

    def stored_fingerprint(self) -> str:
        return " and ".join(source.stored_fingerprint() for source in self._sources)

    def bounds(self, column: str) -> Bounds | None:
        each = [
            None if any(step.touches(column) for step in steps) else source.bounds(column)
            for source, steps in self.pipelines
        ]
        if (first := next(filter(None, each), None)) is None:
            return None
        ranges: dict[int, ValueRange] = {}
        for found, edge in zip(each, self._edges.tolist(), strict=False):
            if found is not None and found.type == first.type:
                ranges |= {edge + block: known for block, known in found.ranges.items()}
        return Bounds(first.type, ranges)

    def tables(self) -> list[Any]:
        return [table for source in self._sources for table in source.tables()]

    def only(self, columns: Sequence[str]) -> Source:
        select = Select(tuple(columns))
        narrowed = [Pipeline(source, (*steps, select)).pruned() for source, steps in self.pipelines]
        return replace(self, pipelines=[each.recoded() for each in narrowed])

    def pruned(self) -> Source:
        return replace(self, pipelines=[each.pruned().recoded() for each in self.pipelines])

    def reader(self, session: Session) -> Reader:
        self.categories()
        return _JoinedReader([source.reader(session) for source in self._sources], self._edges)

    @property
    def _sources(self) -> list[Source]:
        return [each.source for each in self.pipelines]

    @property
    def _edges(self) -> Indices:
        return self.memo.get("edges", self.parts.edges)


def _by_part(starts: Indices, numbers: Indices) -> Iterator[tuple[int, Indices, Indices]]:
    """For each part that has some of the numbers: it, their places, and them from its start."""
    if len(numbers) == 1:  # A lane mostly asks about one block, and very often.
        part = int(starts.searchsorted(numbers[0], "right")) - 1
        yield part, _FIRST, numbers - starts[part]
        return
    for part, places in by_value(parts_at(starts, numbers)):
        yield part, places, numbers[places] - starts[part]


@dataclass(frozen=True, eq=False)
class _JoinedReader(Reader):
    """Passes each call on to the readers of the parts that it is about."""

    readers: list[Reader]
    edges: Indices  # Each part's first block.

    def follow(self, lanes: Sequence[Indices]) -> None:
        for part, own in self._lanes_by_part(lanes).items():
            self.readers[part].follow(own)

    def count_stored(self, lanes: Sequence[Indices]) -> None:
        for part, own in self._lanes_by_part(lanes).items():
            self.readers[part].count_stored(own)

    def _lanes_by_part(self, lanes: Sequence[Indices]) -> dict[int, list[Indices]]:
        own: dict[int, list[Indices]] = {}
        for lane in lanes:
            for part, _, blocks in _by_part(self.edges, lane):
                own.setdefault(part, []).append(blocks)
        return own

    def rows(self, blocks: Indices) -> Indices:
        counts = np.empty_like(blocks)
        for part, places, own in _by_part(self.edges, blocks):
            counts[places] = self.readers[part].rows(own)
        return counts

    def known(self, blocks: Indices) -> bool:
        return all(self._each(blocks, lambda reader, own: reader.known(own)))

    def total(self, blocks: Indices) -> int:
        return sum(self._each(blocks, lambda reader, own: reader.total(own)))

    def open(self, blocks: Indices, soon: bool) -> object:
        return self._each(blocks, lambda reader, own: reader.open(own, soon))

    def hold(self, addresses: Indices) -> list[tuple[int, Indices, Indices, object]]:
        parts = _by_part(self.edges << ROW_BITS, addresses)
        return [(part, places, own, self.readers[part].hold(own)) for part, places, own in parts]

    def take(self, addresses: Indices, keys: Keys, held: Any = None) -> Samples:
        parts = []
        for part, places, own, own_held in held or self.hold(addresses):
            samples = self.readers[part].take(own, keys[places], own_held)
            parts.append((part, replace(samples, places=places)))
        origins = placed_origins(
            [samples.origins for _, samples in parts], [samples.places for _, samples in parts]
        )
        return SamplesByPart({}, keys, np.arange(len(keys)), origins, parts)

    def hits(self) -> int:
        return sum(reader.hits() for reader in self.readers)

    def close(self) -> None:
        for reader in self.readers:
            reader.close()

    def _each(self, blocks: Indices, call: Callable[[Reader, Indices], Any]) -> list[Any]:
        return [call(self.readers[part], own) for part, _, own in _by_part(self.edges, blocks)]
