"""The source that keeps some of another's samples, chosen a block at a time.

Its blocks and addresses are those of the source under it, with smaller counts. So it is read in the
same lanes, and a block is judged when a lane reaches it. The verdicts take one bit a row.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import xxhash

from forebay._memo import Memo
from forebay.blocks.routes import strand_starts
from forebay.blocks.selections.reader import SelectionReader
from forebay.blocks.selections.rule import Rule
from forebay.blocks.selections.verdicts import Verdicts
from forebay.blocks.source import ALL_LEFT, EVERYTHING, Decider, JoinedParts, Outline, Source
from forebay.fetch.client import Session
from forebay.formats.base import Bounds
from forebay.formats.columns.recoding import Numbering, Scaling
from forebay.order.addresses import known_ends
from forebay.order.hashing import Indices, Keys, derive, hash_each
from forebay.steps.step import Step

SAMPLED_BLOCKS = 8  # Of a large table. A saved state holds a digest of these blocks' verdicts.
MOST_CARRIED_BYTES = 16 << 20  # Of the verdicts that go with a dataset's pickle.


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
    def tokenizes(self) -> bool:
        return self.whole.tokenizes or self.rule.whole.tokenizes

    @property
    def parts(self) -> JoinedParts | None:  # type: ignore[override]
        return self.whole.parts

    @property
    def steps(self) -> tuple[Step, ...]:
        return self.whole.steps

    @property
    def verdicts(self) -> Verdicts:
        def find() -> Verdicts:
            samples, carried = self.memo.values.get("carried", ("", None))
            if carried is not None and samples == self.stored_fingerprint():
                return carried  # type: ignore[no-any-return]
            return Verdicts(self.outline()["dropped"])

        return self.memo.get("verdicts", find)

    def carried(self) -> tuple[str, Verdicts] | None:
        """What spares a copy in another process, such as a DataLoader's worker, the judging."""
        if "verdicts" not in self.memo.values:
            return self.memo.values.get("carried")
        size = sum(map(len, list(self.verdicts.bits.values())))
        is_worth_it = self.is_counted() and size <= MOST_CARRIED_BYTES and self.rule.view()
        return (self.stored_fingerprint(), self.verdicts) if is_worth_it else None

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
        has_verdicts = "verdicts" in self.memo.values or "carried" in self.memo.values
        return has_verdicts and bool((self.verdicts.counts >= 0).all())

    def starts_quickly(self) -> bool:
        return self.is_counted() or self.rule.starts_quickly()

    def ends(self, most: int) -> Indices:
        counts = self.verdicts.counts
        while True:
            ends = known_ends(counts)
            judged = len(ends)
            if judged == len(counts):
                self.verdicts.check_not_empty(self)
                return ends
            if ends.max(initial=0) >= most:
                return ends
            stop = len(counts) if most > ALL_LEFT else min(2 * judged + 1, len(counts))
            self._judge(np.arange(stop))

    def addresses(self, indices: Indices) -> Indices:
        verdicts = self.verdicts
        known = verdicts.addresses
        if (most := int(indices.max(initial=0)) + 1) > len(known):
            blocks = np.arange(len(ends := self.ends(most)))[: np.searchsorted(ends, 2 * most) + 1]
            known = verdicts.addresses = self.members(blocks, verdicts.counts[blocks])
        return known[indices]

    def members(self, blocks: Indices, counts: Indices) -> Indices:
        if len(lacking := self.verdicts.without_bits(blocks)):
            with Session() as session, self.reader(session) as reader:
                reader.judge_again(lacking)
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

    def stored_fingerprint(self) -> str:
        return f"{self.whole.stored_fingerprint()}.{self.rule!r}"

    def bounds(self, column: str) -> Bounds | None:
        return self.whole.bounds(column)

    def rules(self) -> list[Decider]:
        return [self.rule, *self.whole.rules()]

    def tables(self) -> list[Any]:
        return self.whole.tables()

    def only(self, columns: Sequence[str]) -> Source:
        return replace(self, whole=self.whole.only(columns))

    def recoded(self, column: str, change: Numbering | Scaling) -> Source | None:
        whole = self.whole.recoded(column, change)
        return whole and replace(self, whole=whole)

    def pruned(self) -> Source:
        return replace(self, whole=self.whole.pruned())

    def reader(self, session: Session) -> SelectionReader:
        return SelectionReader(self, self.whole, self.rule, self.verdicts, session)

    def _judge(self, blocks: Indices) -> None:
        if len(self.verdicts.unjudged(blocks)):
            with Session() as session, self.reader(session) as reader:
                reader.total(blocks)


def selections_in(source: Source) -> list[Selection]:
    """Those whose verdicts say which samples the source has."""
    if isinstance(source, Selection):
        return [source]
    return [
        each
        for part in (source.parts.sources if source.parts else ())
        for each in selections_in(part)
    ]
