"""The source that keeps some of another's samples, chosen a block at a time.

Its blocks and addresses are those of the source under it, with smaller counts. So it is read in the
same lanes, and a block is judged when a lane reaches it. The verdicts take one bit a row.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import xxhash

from forebay._errors import UsageError
from forebay._memo import Memo
from forebay._progress import Progress
from forebay.blocks.routes import UNSHUFFLED_WINDOW, strand_starts
from forebay.blocks.selections.rule import Rule
from forebay.blocks.selections.values import Readers
from forebay.blocks.source import EVERYTHING, JoinedParts, Outline, Reader, Source
from forebay.fetch.client import Session
from forebay.formats.columns.recoding import Numbering, Scaling
from forebay.order.addresses import ROW_BITS, blocks_and_rows, known_ends
from forebay.order.hashing import NO_INDICES, Indices, Keys, derive, hash_each
from forebay.samples.samples import Samples
from forebay.steps.step import Step

SAMPLED_BLOCKS = 8  # Of a large table. A saved state holds a digest of these blocks' verdicts.


class Verdicts:
    """Which rows of each block are kept, as far as the blocks have been judged."""

    def __init__(self, dropped: Any) -> None:
        self.counts: Indices = np.where(dropped, 0, -1)  # -1 until the block is judged.
        self.addresses = NO_INDICES  # Of the first samples, once they have been asked for by index.
        self._bits: dict[int, tuple[Any, int]] = {}  # Each block's bits, and how many are set.

    def add(self, blocks: Indices, kept: Indices) -> None:
        """`kept` has the addresses that are kept of these blocks. Both rise."""
        each = np.split(blocks_and_rows(kept)[1], np.searchsorted(kept, blocks[1:] << ROW_BITS))
        for block, rows in zip(blocks.tolist(), each, strict=True):
            mask = np.zeros(rows.max(initial=-1) + 1, bool)
            mask[rows] = True
            # If another thread has judged the block meanwhile, its verdicts stand.
            _, self.counts[block] = self._bits.setdefault(block, (np.packbits(mask), len(rows)))

    def members(self, blocks: Indices, counts: Indices) -> Indices:
        found = [
            np.unpackbits(self._bits[block][0]).view(bool).nonzero()[0][:count]
            + (block << ROW_BITS)
            for block, count in zip(blocks.tolist(), counts.tolist(), strict=True)
            if count
        ]
        return np.concatenate([NO_INDICES, *found])

    def unjudged(self, blocks: Indices) -> Indices:
        return np.unique(blocks[self.counts[blocks] < 0])


@dataclass(frozen=True, eq=False)
class Selection(Source):
    """The samples of `whole` that `rule` keeps."""

    whole: Source  # With only the columns that are used. The rule has its own view of it.
    rule: Rule
    memo: Memo = field(default_factory=Memo)

    def __repr__(self) -> str:
        return f"{self.rule.whole!r}.{self.rule!r}"

    @property
    def weighted(self) -> bool:  # type: ignore[override]
        return self.whole.weighted

    @property
    def parts(self) -> JoinedParts | None:  # type: ignore[override]
        return self.whole.parts

    @property
    def steps(self) -> tuple[Step, ...]:
        return self.whole.steps

    @property
    def verdicts(self) -> Verdicts:
        return self.memo.get("verdicts", lambda: Verdicts(self.outline()["dropped"]))

    def columns(self) -> list[str] | None:
        return self.rule.whole.columns()

    def categories(self) -> dict[str, Sequence[Any]]:
        return self.whole.categories()

    def outline(self) -> Outline:
        def mark() -> Outline:
            outline = self.whole.outline().copy()
            outline["selected"] = True
            self.rule.mark(outline)
            return outline

        return self.memo.get("outline", mark)

    def count(self, quick: bool = False) -> int:
        if quick and not self.is_counted():
            self.rule.check_quick()
        return self.count_up_to(EVERYTHING)

    def is_counted(self) -> bool:
        return "verdicts" in self.memo.values and bool((self.verdicts.counts >= 0).all())

    def starts_quickly(self) -> bool:
        return self.is_counted() or self.rule.starts_quickly()

    def ends(self, most: int) -> Indices:
        counts = self.verdicts.counts
        while True:
            ends = known_ends(counts)
            judged = len(ends)
            if judged == len(counts):
                self.check_not_empty()
                return ends
            if ends.max(initial=0) >= most:
                return ends
            stop = len(counts) if most > EVERYTHING // 2 else min(2 * judged + 1, len(counts))
            self._judge(np.arange(judged, stop))

    def addresses(self, indices: Indices) -> Indices:
        verdicts = self.verdicts
        known = verdicts.addresses
        if (most := int(indices.max(initial=0)) + 1) > len(known):
            blocks = np.arange(len(ends := self.ends(most)))[: np.searchsorted(ends, 2 * most) + 1]
            known = verdicts.addresses = verdicts.members(blocks, verdicts.counts[blocks])
        return known[indices]

    def members(self, blocks: Indices, counts: Indices) -> Indices:
        return self.verdicts.members(blocks, counts)

    def identities(self, addresses: Indices, seed: int) -> Keys:
        found = self.whole.identities(addresses, seed)
        return hash_each(found, derive("again")) if self.rule.went_by(None, seed) else found

    def splits_by(self, column: str, seed: int) -> int:
        return self.whole.splits_by(column, seed) + self.rule.went_by(column, seed)

    def fingerprint(self, shuffle_bytes: int) -> str:
        whole = self.whole.fingerprint(shuffle_bytes)
        outline = self.outline()
        blocks = np.flatnonzero(~outline["dropped"])
        large = self.bytes_in_lanes() > shuffle_bytes
        if large and self.rule.view() is None:
            return f"{self.rule!r} of {whole}"
        if large:
            blocks = blocks[strand_starts(outline[blocks], by_file=True)]
            blocks = blocks[:: -(-len(blocks) // SAMPLED_BLOCKS)]
        self._judge(blocks)
        kept = self.members(blocks, self.verdicts.counts[blocks])
        digest = xxhash.xxh3_64_hexdigest(kept.astype("<i8").data)
        return f"{len(kept):,} samples{f' in {len(blocks)} blocks' * large} ({digest}) of {whole}"

    def tables(self) -> list[Any]:
        return self.whole.tables()

    def only(self, columns: Sequence[str]) -> Source:
        return replace(self, whole=self.whole.only(columns))

    def recoded(self, column: str, change: Numbering | Scaling) -> Source | None:
        whole = self.whole.recoded(column, change)
        return whole and replace(self, whole=whole)

    def pruned(self) -> Source:
        return replace(self, whole=self.whole.pruned())

    def reader(self, session: Session) -> Reader:
        return _SelectionReader(self, session)

    def check_not_empty(self) -> None:
        if not self.verdicts.counts.any():
            raise UsageError(f"{self!r} leaves no samples.")

    def _judge(self, blocks: Indices) -> None:
        if len(self.verdicts.unjudged(blocks)):
            with Session() as session, self.reader(session) as reader:
                reader.total(blocks)


class _SelectionReader(Reader):
    """Judges a block when its count is asked for, and leaves all else to the whole's reader."""

    def __init__(self, selection: Selection, session: Session) -> None:
        self._selection = selection
        self._rule = selection.rule
        self._verdicts = selection.verdicts
        self._whole = selection.whole.reader(session)
        self._readers = Readers(session)

    def follow(self, lanes: Sequence[Indices]) -> None:
        self._whole.follow(lanes)
        if self._rule.runs_functions():  # They seed the global generators, so no thread runs them.
            self.total(np.concatenate(lanes))

    def rows(self, blocks: Indices) -> Indices:
        if len(new := self._verdicts.unjudged(blocks)):
            self._judge(new, self._rule.counts(self._whole, new))
        counts = self._verdicts.counts[blocks]
        if not counts.any():
            self._selection.check_not_empty()
        return counts

    def known(self, blocks: Indices) -> bool:
        return bool((self._verdicts.counts[blocks] >= 0).all())

    def total(self, blocks: Indices) -> int:
        if len(new := self._verdicts.unjudged(blocks)):
            reader = self._rule.counting_reader(self._whole, self._readers, new)
            windows = np.cumsum(self._selection.outline()["size"][new]) // UNSHUFFLED_WINDOW
            groups = np.split(new, np.flatnonzero(np.diff(windows)) + 1)
            held = [self._readers.open(groups[0], True)]
            with Progress(
                f"Choosing the samples of {self._rule!r}", "blocks", len(new)
            ) as progress:
                for group, following in zip(groups, [*groups[1:], NO_INDICES], strict=True):
                    held = [held[-1], self._readers.open(following, False)]
                    self._judge(group, self._rule.counts(reader, group))
                    progress.add(len(group))
        return int(self.rows(blocks).sum())

    def open(self, blocks: Indices, soon: bool) -> object:
        wanted = blocks[self._verdicts.counts[blocks] != 0]
        unjudged = self._verdicts.unjudged(blocks)
        return self._whole.open(wanted, soon), self._readers.open(unjudged, soon)

    def hold(self, addresses: Indices) -> object:
        return self._whole.hold(addresses)

    def take(self, addresses: Indices, keys: Keys, held: Any = None) -> Samples:
        return self._whole.take(addresses, keys, held)

    def hits(self) -> int:
        return self._whole.hits()

    def close(self) -> None:
        self._readers.close()
        self._whole.close()

    def _judge(self, blocks: Indices, counts: Indices) -> None:
        candidates = self._selection.whole.members(blocks, counts)
        kept = self._rule.keep(candidates, self._readers) if len(candidates) else candidates
        self._verdicts.add(blocks, kept)
