"""Judge a selection's blocks: as lanes reach them, in one pass, or with the other ranks."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import xxhash

from forebay._errors import StateError
from forebay._progress import Progress
from forebay.blocks.routes import UNSHUFFLED_WINDOW
from forebay.blocks.selections.rule import Rule
from forebay.blocks.selections.values import Readers
from forebay.blocks.selections.verdicts import Bits, SharedJudging, Verdicts, as_bits
from forebay.blocks.source import Reader, Source
from forebay.fetch.client import Session
from forebay.order.hashing import NO_INDICES, Indices, Keys
from forebay.ranks.board import find_board
from forebay.ranks.work import Team, current_team, place_in_lanes
from forebay.samples.samples import Samples
from forebay.storage.files import encode

LEAST_SHARED_ROWS = 1 << 24  # Fewer are hashed for a split sooner than ranks could share that.
PROBED = 32  # Ranks share their verdicts only if they judge so many samples alike.


class SelectionReader(Reader):
    """Judges a block when its count is asked for, and leaves all else to the whole's reader."""

    def __init__(
        self, selection: Source, whole: Source, rule: Rule, verdicts: Verdicts, session: Session
    ) -> None:
        self._selection = selection
        self._members = whole.members
        self._rule = rule
        self._verdicts = verdicts
        self._whole = whole.reader(session)
        self._readers = Readers(session)
        self._lanes: list[Sequence[Indices]] = []  # Each part of a join may have its own.

    def __enter__(self) -> "SelectionReader":
        return self

    def count_stored(self, lanes: Sequence[Indices]) -> None:
        self._whole.count_stored(lanes)

    def follow(self, lanes: Sequence[Indices]) -> None:
        self._whole.follow(lanes)
        if current_team.get():
            self._lanes.append(lanes)
        if self._rule.runs_functions():  # They seed the global generators, so no thread runs them.
            self.total(np.concatenate(lanes))

    def rows(self, blocks: Indices) -> Indices:
        if len(new := self._verdicts.unjudged(blocks)):
            self._judge(new, self._rule.counts(self._whole, new))
        counts = self._verdicts.counts[blocks]
        if not counts.any():
            self._verdicts.check_not_empty(self._selection)
        return counts

    def known(self, blocks: Indices) -> bool:
        return bool((self._verdicts.counts[blocks] >= 0).all())

    def total(self, blocks: Indices) -> int:
        team = current_team.get()
        if team and self._rule in team.rules and len(self._verdicts.unjudged(blocks)):
            self._share(team, np.unique(blocks))
        if len(new := self._verdicts.unjudged(blocks)):
            self._judge_in_turn(new, self._rule.counting_reader(self._whole, self._readers, new))
        return int(self.rows(blocks).sum())

    def judge_again(self, blocks: Indices) -> None:
        """Find the verdicts of blocks of which another rank has told only the counts."""
        blocks = np.unique(blocks)
        told = self._verdicts.counts[blocks]
        self._judge(blocks, self._rule.counts(self._whole, blocks))
        if (told != self._verdicts.counts[blocks]).any():
            raise StateError(
                f"{self._rule!r} keeps other samples on another rank. Make it depend on the sample "
                "alone, or pass world_size=1 where each rank has data of its own."
            )

    def _judge_in_turn(
        self, blocks: Indices, counting: Reader, ahead: Reader | None = None
    ) -> None:
        """`ahead` has its blocks opened early, as the rule's own readers have."""
        openers: list[Reader | Readers] = (
            [self._readers] if ahead is None else [ahead, self._readers]
        )
        windows = np.cumsum(self._selection.outline()["size"][blocks]) // UNSHUFFLED_WINDOW
        groups = np.split(blocks, np.flatnonzero(np.diff(windows)) + 1)
        held = [[each.open(groups[0], True) for each in openers]]
        with Progress(f"Choosing the samples of {self._rule!r}", "blocks", len(blocks)) as progress:
            for group, following in zip(groups, [*groups[1:], NO_INDICES], strict=True):
                held = [held[-1], [each.open(following, False) for each in openers]]
                self._judge(group, self._rule.counts(counting, group))
                progress.add(len(group))

    def _share(self, team: Team, blocks: Indices) -> None:
        """Judge the blocks that this rank is going to read, and learn the rest from the others."""
        rule = self._rule
        outline = self._selection.outline()
        blocks = blocks[~outline["dropped"][blocks]]
        reads = rule.view() is not None
        if not reads:
            rule.counting_reader(self._whole, self._readers, blocks)
            if self._rule.counts(self._whole, blocks).sum() < LEAST_SHARED_ROWS:
                return
        sliced = blocks[~outline["in_lanes"][blocks]]
        tabled = blocks[outline["in_lanes"][blocks]]
        if len(sliced):
            self._whole.total(sliced)
        places = np.zeros(len(outline))
        for lanes in [[tabled] * bool(len(tabled)), *self._lanes]:
            place_in_lanes(places, outline["size"], lanes)
        places = places[tabled]
        # Ranks share only if they mean the same samples, and judge a few of them alike.
        digest = xxhash.xxh3_128(encode(self._selection.stored_fingerprint()))
        for facts in blocks, places, self._probe(blocks[:1]):
            digest.update(facts.tobytes())
        topic = f"verdicts/{team.loader}/{team.rules.index(rule)}/{digest.hexdigest()}"
        if (board := find_board(topic, team.peers)) is None:
            return
        judging = SharedJudging(board, self._verdicts, posts_bits=reads)
        owners = (places * judging.parts).astype(np.int64)

        def judge(part: int) -> dict[int, Bits]:
            if len(own := self._verdicts.unjudged(tabled[owners == part])):
                # A block that must be opened to be counted is opened as training will need it.
                is_counted = not reads or self._is_stored_count_known(own)
                self._judge_in_turn(own, self._whole, None if is_counted else self._whole)
            some = np.array_split(self._candidates(sliced), judging.parts)[part]
            return as_bits(sliced, self._kept(some))

        task = f"choose the samples of {rule!r}"
        judging.run(task, lambda part: tabled[owners == part], sliced, judge)

    def _is_stored_count_known(self, blocks: Indices) -> bool:
        return bool((self._selection.outline()["rows"][blocks] >= 0).all())

    def _probe(self, blocks: Indices) -> Indices:
        """What is kept of a few of these blocks' samples."""
        if self._rule.view() is None:
            return NO_INDICES
        candidates = self._candidates(blocks)
        return self._kept(candidates[:: len(candidates) // PROBED + 1])

    def _candidates(self, blocks: Indices) -> Indices:
        if not len(blocks):
            return NO_INDICES
        return self._members(blocks, self._rule.counts(self._whole, blocks))

    def _kept(self, candidates: Indices) -> Indices:
        return self._rule.keep(candidates, self._readers) if len(candidates) else candidates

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
        candidates = self._members(blocks, counts)
        self._verdicts.add(as_bits(blocks, self._kept(candidates)))
