"""A dataset as states of format 1 know it, so that their epoch ends with the samples it had left.

Such a state is a position in an order with other rules than today's:

- files go by name and come once, however they were listed;
- links in zips, and links to folders in tars, are left out;
- a folder gives every file with one of the endings of that time, leftovers and copies too;
- `.json` files beside `.jsonl` ones are left out;
- `split` knows a file by its name under the folder that all sources have in common;
- a split of a split draws the same numbers again;
- selections and samplers see stored columns only;
- weights count only for a mix that is the whole dataset;
- `shuffle=True` uses lanes however few they are.
"""

from collections.abc import Sequence
from dataclasses import fields, replace
from typing import Any

from forebay._memo import Memo
from forebay.blocks.files import FileSource
from forebay.blocks.joined import Joined, Part
from forebay.blocks.selections.filtering import Passing
from forebay.blocks.selections.source import LeakCheck, Share, Subset
from forebay.blocks.selections.values import Values
from forebay.blocks.source import Route, Source
from forebay.blocks.table.source import TableSource
from forebay.catalog.files import Files
from forebay.dataset.dataset import Dataset
from forebay.dataset.readers.columnar import PARQUET_WITH_CODEC
from forebay.fetch.client import Session
from forebay.fetch.listings import list_files
from forebay.formats.text.json.openers import Jsonl
from forebay.steps.cached import Cached
from forebay.steps.step import Step
from forebay.storage.listing.listing import Listing
from forebay.storage.patterns import PART_FILES


class Format1Dataset(Dataset):
    """The same files and steps, in the order that a state of format 1 is a position in."""

    def __init__(self, dataset: Dataset) -> None:
        super().__init__(_source(dataset._source, mixes=True), _steps(dataset._steps))

    def __reduce__(self) -> tuple[Any, ...]:
        return _restored, (Dataset(self._source, self._steps),)

    def _values(self, user: str) -> Values:
        return Values(self._source, (), user)


class _FilesByName(Files):
    """Another dataset's files, each once and by name, and all as if from one source."""

    def __init__(self, files: Files) -> None:
        vars(self).update(vars(files), _memo=Memo())
        self._files = files

    def _list(self) -> Listing:
        listing = self._files.listing
        later = (PART_FILES, *PARQUET_WITH_CODEC)
        endings = self.extensions and tuple(each for each in self.extensions if each not in later)
        has_others = endings and not all(name.lower().endswith(endings) for name in listing.names)
        if listing.archives or has_others:
            listing = list_files(self.sources, endings, self.options, self.session, "skip")
        listing = listing.in_name_order()
        return replace(listing, bases=("",) * len(listing.bases), searches=())


class _AlwaysInLanes(TableSource):
    """A table whose shuffle never gives way to an exact one."""

    def route(self, session: Session, seed: int | None, shuffle_bytes: int) -> Route:
        if seed is None:
            return self.in_file_order(session)
        return self.lane_route(session, seed, shuffle_bytes)


class _SameDraws(Subset):
    """A selection that a later split does not take account of."""

    def _went_by(self, column: str | None, seed: int) -> bool:
        return False


def _source(source: Source, mixes: bool = False) -> Source:
    if isinstance(source, Subset):
        rule = source._rule
        stored = replace(rule, steps=()) if isinstance(rule, Share | Passing) else rule
        stored = replace(stored, earlier=0) if isinstance(stored, Share) else stored
        return _SameDraws(_source(source._whole), stored)
    if isinstance(source, Joined):
        parts = [Part(_source(each), _steps(steps)) for each, steps in source._parts]
        return _Format1Joined(parts, source._weights, mixes)
    if isinstance(source, FileSource):
        return replace(source, files=_FilesByName(source.files), memo=Memo())
    if isinstance(source, TableSource):
        given = {field.name: getattr(source, field.name) for field in fields(source)}
        if isinstance(source.opener, Jsonl):
            given["opener"] = replace(source.opener, json_shards=False)
        return replace(_AlwaysInLanes(**given), files=_FilesByName(source.files), memo=Memo())
    return source


class _Format1Joined(Joined):
    """Its weights are in its fingerprint, but count only if it `mixes`, and without a sampler."""

    def __init__(self, parts: Sequence[Part], weights: Sequence[float] | None, mixes: bool) -> None:
        super().__init__(parts, weights)
        self.weighted = False
        self._mix = Joined(parts, weights) if mixes else None

    def exact_route(self, session: Session, seed: int | None) -> Route:
        order = (self._mix or self).drawn_order(seed)
        return Route(order, self.reader(session))


def _steps(steps: Sequence[Step]) -> tuple[Step, ...]:
    """Without the checks of splits, which would stop samples that such an epoch has left."""
    return tuple(
        Cached(_steps(step._steps), step._name) if isinstance(step, Cached) else step
        for step in steps
        if not isinstance(step, LeakCheck)
    )


def _restored(dataset: Dataset) -> Format1Dataset:
    restored = Format1Dataset.__new__(Format1Dataset)
    vars(restored).update(vars(dataset))
    return restored
