"""What every dataset begins with: stored samples in numbered blocks, taken by their addresses."""

import sys
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from forebay._memo import Memo
from forebay.fetch.client import Session
from forebay.formats.base import Bounds
from forebay.formats.columns.recoding import Numbering, Scaling
from forebay.formats.tokens.packing import Packing
from forebay.order.addresses import BLOCK_ROWS, ROW_BITS, locate, ranges
from forebay.order.draws import Groups
from forebay.order.hashing import Indices, Keys
from forebay.samples.samples import Samples
from forebay.steps.step import Step

EVERYTHING = sys.maxsize  # More samples, or bytes, than any source has.
ALL_LEFT = EVERYTHING // 2  # A join takes its earlier parts off `EVERYTHING`, which leaves more.

# What an order may know of a block. It comes from listings and footers, and never from the cache.
BLOCK = np.dtype(
    [
        ("size", np.int64),  # About how many bytes it takes when open. 0 unless it is `in_lanes`.
        ("rows", np.int64),  # Its stored rows where a footer tells, or else -1.
        ("in_lanes", bool),  # It is quickest to read whole, as a table's or a tar's block is.
        ("same_file", bool),  # It is of the same file as the block before it.
        ("sequential", bool),  # It can be found only by reading the block before it.
        ("needs_row_offset", bool),  # A split needs to know how many rows its file has before it.
        ("selected", bool),  # A selection keeps only some of its rows.
        ("dropped", bool),  # A selection keeps none of them.
    ]
)
Outline: TypeAlias = NDArray[np.void]  # One `BLOCK` for each of a source's blocks.


class Reader:
    """One session's access to a source's samples. It is also the `Counts` that lanes ask."""

    def follow(self, lanes: Sequence[Indices]) -> None:
        """Each of these lists of blocks will be read in turn. Other blocks are read at random."""

    def count_stored(self, lanes: Sequence[Indices]) -> None:
        """Count the stored rows of the tables in these lanes, each rank those of its own."""

    def rows(self, blocks: Indices) -> Indices:
        """How many samples these blocks have. It opens those that it has to."""
        raise NotImplementedError

    def known(self, blocks: Indices) -> bool:
        """Whether `rows` can answer without opening any of these blocks."""
        return True

    def total(self, blocks: Indices) -> int:
        """How many samples these blocks have together. It holds few of them open at a time."""
        return int(self.rows(blocks).sum())

    def open(self, blocks: Indices, soon: bool) -> object:
        """Begin to open these blocks, and keep them open for as long as the result lives."""
        return None

    def hold(self, addresses: Indices) -> object:
        """These samples will be taken soon: keep what they need at hand while the result lives."""
        return None

    def take(self, addresses: Indices, keys: Keys, held: Any = None) -> Samples:
        """`held` is from `hold`. Bytes that can be read by range may be left in their files."""
        raise NotImplementedError

    def hits(self) -> int:
        """How many decoded blocks it has found in the cache."""
        return 0

    def __enter__(self) -> "Reader":
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def close(self) -> None:
        pass


class Decider:
    """What decides the samples in a source's blocks: a selection's rule, or a packed source."""

    memo: Memo

    @property
    def left_out_by_block(self) -> dict[int, int]:
        """How many empty or overlong documents it has left out in this process so far."""
        return self.memo.get("left out", dict)

    def own_packing(self) -> Packing | None:
        """Its options, if it packs."""
        return None

    def check_fixed(self, session: Session) -> None:
        """Raise if the user's functions no longer give the documents that it has counted."""


class JoinedParts(NamedTuple):
    """The sources whose blocks lie end to end in a concat or a mix."""

    sources: Sequence["Source"]
    weights: Sequence[float] | None

    def edges(self) -> Indices:
        """Each part's first block, and then the number of blocks."""
        return np.cumsum([0, *(len(source.outline()) for source in self.sources)])


class Source:
    """Stored samples. It is immutable: what it finds out is kept in a `Memo`, out of its pickle.

    The defaults suit a source that knows its count and is read a sample at a time.
    """

    weighted = False  # Whether it is a mix or holds one.
    parts: JoinedParts | None = None  # Where it joins other sources, or selects from a join.

    @property
    def tokenizes(self) -> bool:
        """Whether reading its samples may have to run a tokenizer, or pack documents."""
        return self.parts is not None and any(part.tokenizes for part in self.parts.sources)

    @property
    def packings(self) -> list[Packing]:
        """The options of each `pack` in it."""
        return [packing for rule in self.rules() if (packing := rule.own_packing())]

    @property
    def steps(self) -> tuple[Step, ...]:
        """What turns stored values into this source's samples."""
        return ()

    def columns(self) -> list[str] | None:
        """The names in a sample, or None if only reading one can tell."""
        raise NotImplementedError

    def categories(self) -> dict[str, Sequence[Any]]:
        """For columns of numbers such as `label`, the value that each number stands for."""
        return {}

    def outline(self) -> Outline:
        outline = np.zeros(self.count() // BLOCK_ROWS + 1, BLOCK)
        outline["rows"] = np.diff(self.ends(EVERYTHING), prepend=0)
        return outline

    def count(self, quick: bool = False) -> int:
        """The number of samples. With `quick`, it raises a TypeError instead of reading long."""
        raise NotImplementedError

    def is_counted(self) -> bool:
        """Whether `count` can answer without reading rows."""
        return True

    def starts_quickly(self) -> bool:
        """Whether the first few samples can be found without reading much of the data."""
        return True

    def ends(self, most: int) -> Indices:
        """The running total of the first blocks' samples: at least `most` samples, or all."""
        count = self.count()
        return np.append(np.arange(BLOCK_ROWS, count + 1, BLOCK_ROWS), count)

    def count_up_to(self, most: int) -> int:
        return min(most, int(self.ends(most).max(initial=0)))

    def addresses(self, indices: Indices) -> Indices:
        """The addresses of the samples that have these numbers in file order."""
        return locate(indices, self.ends(int(indices.max(initial=0)) + 1))

    def members(self, blocks: Indices, counts: Indices) -> Indices:
        """The addresses of the first `counts` samples of each of these counted blocks."""
        return ranges(blocks << ROW_BITS, counts)

    def identities(self, addresses: Indices, seed: int) -> Keys:
        """A hash for each of these samples, which stays the same as files are added.

        Each earlier split with this `seed` changes it, so that the next one draws afresh.
        """
        raise NotImplementedError

    def splits_by(self, column: str, seed: int) -> int:
        """How many earlier splits have gone by this column with this seed."""
        return 0

    def fingerprint(self, shuffle_bytes: int) -> str:
        """Tells a saved state whether these are the same samples. It is shown where it differs.

        It costs no pass over tables that are larger than `shuffle_bytes`.
        """
        raise NotImplementedError

    def stored_fingerprint(self) -> str:
        """Like `fingerprint`, but selections are only named, so that no sample is judged."""
        return self.fingerprint(0)

    def bounds(self, column: str) -> Bounds | None:
        """What is known of a stored column in each block without reading it."""
        return None

    def rules(self) -> list[Decider]:
        """Those of all the selections in it, and its packed sources, which ranks count together."""
        return [rule for part in self.parts.sources for rule in part.rules()] if self.parts else []

    def tables(self) -> list[Any]:
        """The `TableSource`s that it draws on."""
        return []

    def left_out(self) -> int:
        """How many empty or overlong documents this process has found in it so far."""
        # The copies are safe from the threads that are adding counts.
        return sum(sum(rule.left_out_by_block.copy().values()) for rule in self.rules())

    def bytes_in_lanes(self) -> int:
        if self.packings:  # Packed rows go in lanes however few they are: counting them is slow.
            return EVERYTHING
        return sum(int(table.outline()["size"].sum()) for table in self.tables())

    def only(self, columns: Sequence[str]) -> "Source":
        """The same samples at the same addresses. Other columns may be left out."""
        return self

    def recoded(self, column: str, change: Numbering | Scaling) -> "Source | None":
        """The same samples with this column changed. None unless that is quicker than a step."""
        return None

    def pruned(self) -> "Source":
        """The same samples, with each joined dataset reading only what its own steps use."""
        return self

    def reader(self, session: Session) -> Reader:
        raise NotImplementedError

    def groups(self, column: str, session: Session) -> tuple[Groups, Reader] | None:
        """The samples of each value of `column`, if they can be had without reading it."""
        return None


def as_categories(classes: Sequence[str] | None) -> dict[str, Sequence[Any]]:
    return {} if classes is None else {"label": classes}


class CountedReader(Reader):
    """The reader of a source that knows its count."""

    def __init__(self, source: Source) -> None:
        self._counts = source.outline()["rows"]

    def rows(self, blocks: Indices) -> Indices:
        counts: Indices = self._counts[blocks]
        return counts
