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
- `shuffle=True` reads a plain table in lanes however few they are, and nothing else in lanes.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import xxhash

from forebay._memo import Memo
from forebay.blocks.files import FileSource
from forebay.blocks.joined import JoinedSource
from forebay.blocks.pipeline import Pipeline
from forebay.blocks.routes import Route
from forebay.blocks.selections.filtering import Filter
from forebay.blocks.selections.selection import Selection
from forebay.blocks.selections.splitting import LeakCheck, Split
from forebay.blocks.selections.values import Values
from forebay.blocks.source import EVERYTHING, Source
from forebay.blocks.table.source import TableSource
from forebay.catalog.files import Files
from forebay.dataset.dataset import Dataset
from forebay.dataset.readers.columnar import PARQUET_WITH_CODEC
from forebay.fetch.client import Session
from forebay.fetch.listings import list_files
from forebay.formats.text.json.openers import Jsonl
from forebay.order.hashing import Indices, Keys
from forebay.steps.cached import Cached
from forebay.steps.step import Step
from forebay.storage.listing.listing import Listing
from forebay.storage.patterns import PART_FILES


class Format1Dataset(Dataset):
    """The same files and steps, in the order that a state of format 1 is a position in."""

    def __init__(self, dataset: Dataset, has_sampler: bool) -> None:
        super().__init__(_source(dataset._source, not has_sampler), _steps(dataset._steps))

    def _values(self, user: str) -> Values:
        return Values(self._source, (), user)

    def _route(self, session: Session, shuffle: bool | str, seed: int, shuffle_bytes: int) -> Route:
        if isinstance(self._source, TableSource):
            shuffle = "lanes" if shuffle is True else shuffle
        else:
            shuffle_bytes = EVERYTHING
        return super()._route(session, shuffle, seed, shuffle_bytes)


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


class _Format1Selection(Selection):
    """A later split takes no account of it, and a state knows it by the indices that it keeps."""

    def identities(self, addresses: Indices, seed: int) -> Keys:
        return self.whole.identities(addresses, seed)

    def fingerprint(self, shuffle_bytes: int) -> str:
        kept = self.addresses(np.arange(self.count()))
        most = getattr(self.rule, "count", EVERYTHING)
        indices = self.whole.addresses(np.arange(self.whole.count_up_to(most))).searchsorted(kept)
        digest = xxhash.xxh3_64_hexdigest(indices.astype("<i8").data)
        return f"{len(kept):,} samples ({digest}) of {self.whole.fingerprint(EVERYTHING)}"


@dataclass(frozen=True, eq=False, repr=False)
class _Format1Joined(JoinedSource):
    """Its weights are in its fingerprint, but count only if it `mixes`."""

    mixes: bool = False

    @property
    def weighted(self) -> bool:  # type: ignore[override]
        return self.mixes and self.weights is not None

    def fingerprint(self, shuffle_bytes: int) -> str:
        return super().fingerprint(EVERYTHING)


def _source(source: Source, mixes: bool = False) -> Source:
    if isinstance(source, Selection):
        rule = replace(source.rule, whole=_source(source.whole))
        if isinstance(rule, Split):
            rule = replace(rule, share=replace(rule.share, earlier=0))
        if isinstance(rule, Split | Filter):
            rule = replace(rule, steps=())
        return _Format1Selection(rule.whole, rule)
    if isinstance(source, JoinedSource):
        parts = [Pipeline(_source(each), _steps(steps)) for each, steps in source.pipelines]
        return _Format1Joined(parts, source.weights, mixes=mixes)
    if isinstance(source, TableSource) and isinstance(source.opener, Jsonl):
        source = replace(source, opener=replace(source.opener, json_shards=False))
    if isinstance(source, FileSource | TableSource):
        return replace(source, files=_FilesByName(source.files), memo=Memo())
    return source


def _steps(steps: Sequence[Step]) -> tuple[Step, ...]:
    """Without the checks of splits, which would stop samples that such an epoch has left."""
    return tuple(
        step.around(_steps(step.inner)) if isinstance(step, Cached) else step
        for step in steps
        if not isinstance(step, LeakCheck)
    )
