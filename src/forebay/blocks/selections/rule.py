"""What a selection asks of its rule, and the simplest rule: `take`."""

from dataclasses import dataclass, field

import numpy as np

from forebay._memo import Memo
from forebay.blocks.routes import drawn_order
from forebay.blocks.selections.values import Readers, Values
from forebay.blocks.source import Decider, Outline, Reader, Source
from forebay.order.addresses import ROW_BITS
from forebay.order.hashing import Indices

QUICKLY_TOKENIZED = 1 << 20  # Bytes of text.


@dataclass(frozen=True, eq=False)
class Rule(Decider):
    """Decides which of `whole`'s samples are kept. A block's verdict depends on no other's."""

    whole: Source
    memo: Memo = field(default_factory=Memo, init=False)

    def keep(self, addresses: Indices, readers: Readers) -> Indices:
        """Those of these samples that are kept."""
        raise NotImplementedError

    def view(self) -> Values | None:
        """The values that it goes by, or None if it reads no sample."""
        return None

    def runs_functions(self) -> bool:
        """Whether judging may run steps that call a user's function."""
        return (view := self.view()) is not None and view.runs_functions

    def mark(self, outline: Outline) -> None:
        """Note in the whole's outline what the order has to know of this rule."""

    def counts(self, reader: Reader, blocks: Indices) -> Indices:
        """How many of each block's first samples have to be judged."""
        return reader.rows(blocks)

    def counting_reader(self, whole: Reader, readers: Readers, blocks: Indices) -> Reader:
        """The reader to count these blocks with, in a pass that only judges them."""
        if (view := self.view()) is not None:
            return readers.of(view.source, blocks)
        whole.total(blocks)
        return whole

    def went_by(self, column: str | None, seed: int) -> bool:
        """Whether this is a part of a split by that column, or by sample, with that seed."""
        return False

    def check_quick(self) -> None:
        """Raise a TypeError if counting the kept samples means a long read."""
        self.whole.count(quick=True)
        is_long = self.whole.tokenizes and self.whole.bytes_in_lanes() > QUICKLY_TOKENIZED
        if is_long and (view := self.view()) is not None and view.source.tokenizes:
            raise TypeError(
                f"len() would have to tokenise all of {self.whole!r} for {self!r}. Call the "
                "dataset's count() first, whose tokens stay in the cache."
            )

    def starts_quickly(self) -> bool:
        """Whether the first few kept samples can be found without reading much of the data."""
        return False


@dataclass(frozen=True, eq=False)
class Take(Rule):
    """Keeps the first samples: in file order or, of a mix, the first that a loader would draw."""

    count: int

    def __repr__(self) -> str:
        return f"take({self.count})"

    def keep(self, addresses: Indices, readers: Readers) -> Indices:
        return addresses

    def mark(self, outline: Outline) -> None:
        outline["dropped"] = self._counts == 0
        # The kept blocks have been counted, so no split needs them read in turn.
        outline["same_file"] = False
        outline["needs_row_offset"] = False

    def counts(self, reader: Reader, blocks: Indices) -> Indices:
        return self._counts[blocks]

    def counting_reader(self, whole: Reader, readers: Readers, blocks: Indices) -> Reader:
        return whole

    def check_quick(self) -> None:
        pass

    def starts_quickly(self) -> bool:
        return self.whole.starts_quickly()

    @property
    def _counts(self) -> Indices:
        """How many of each block's first samples are kept."""
        return self.memo.get("counts", self._find_counts)

    def _find_counts(self) -> Indices:
        whole = self.whole
        blocks = len(whole.outline())
        if not whole.weighted or self.count >= whole.count():
            counts = np.diff(np.minimum(whole.ends(self.count), self.count), prepend=0)
            return np.pad(counts, (0, blocks - len(counts)))
        order = drawn_order(whole, None)
        draws = self.count
        while True:  # A small part of a mix comes again before a large one is used up.
            drawn = order.at(0, np.arange(min(draws, order.length())))
            if draws >= order.length():
                drawn = np.append(drawn, np.arange(order.length()))
            firsts = np.sort(np.unique(drawn, return_index=True)[1])
            if len(firsts) >= self.count:
                addresses = whole.addresses(drawn[firsts[: self.count]])
                return np.bincount(addresses >> ROW_BITS, minlength=blocks)
            draws *= 2
