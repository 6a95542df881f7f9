"""The source whose samples are rows of tokens, packed from another source's documents.

A block is a *unit*: a run of pages, chosen from their bytes alone, that is packed by itself. How
many rows it has is known only once it is open, as with a block of CSV. So lanes give one order on
any number of ranks, and no rank has to tokenise what it will not read.
"""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import xxhash

from forebay._errors import FormatError, UsageError
from forebay._memo import Memo
from forebay._progress import Progress
from forebay.blocks.pipeline import Pipeline
from forebay.blocks.selections.values import Readers, Values
from forebay.blocks.source import ALL_LEFT, BLOCK, EVERYTHING, Decider, Outline, Reader, Source
from forebay.blocks.text.openings import Opening, Openings
from forebay.blocks.text.pages import Pages, check_fixed, made
from forebay.blocks.text.tokenized import Tokenized
from forebay.fetch.client import Session
from forebay.formats.tokens.packing import Document, Overlong, PackedUnit, Packing
from forebay.formats.tokens.rows import COLUMNS, IGNORED, end_to_end, model_columns
from forebay.order.addresses import ROW_BITS, blocks_and_rows, by_value, known_ends, starts_of
from forebay.order.hashing import Indices, Keys, derive, hash_each
from forebay.ranks.board import find_board
from forebay.ranks.work import Team, count_parts, current_team, place_in_lanes, share_work
from forebay.samples.samples import Origin, Origins, Samples, items, joined_origins
from forebay.storage.files import encode

# A unit has about so many bytes for each token of a row. Padding its last row then wastes 0.2%.
UNIT_BYTES_A_TOKEN = 1 << 10
LEAST_UNIT_BYTES = 256 << 10
COUNTED_AT_ONCE = 16


class Units:
    """Which pages each unit has."""

    def __init__(self, outline: Outline, length: int) -> None:
        self.pages = Pages(outline)
        self._kept = np.flatnonzero(~outline["dropped"][self.pages.blocks])
        blocks = self.pages.blocks[self._kept]
        flags = outline[blocks]
        # The pages of one row group stay in one lane, so that one node fetches it.
        flags["sequential"] |= (np.diff(blocks, prepend=-1) == 0) & flags["in_lanes"]
        sizes = self.pages.sizes[self._kept]
        unit = max(UNIT_BYTES_A_TOKEN * length, LEAST_UNIT_BYTES)
        self._firsts = _unit_starts(sizes, flags["sequential"] | flags["needs_row_offset"], unit)
        self.outline = np.zeros(len(self._firsts), BLOCK)
        self.outline["size"] = np.add.reduceat(sizes, self._firsts) if len(sizes) else 0
        self.outline["rows"] = -1
        self.outline["in_lanes"] = True
        for name in "sequential", "needs_row_offset":
            self.outline[name][1:] = flags[name][self._firsts[1:]]
        self.rows = self.outline["rows"].copy()  # -1 until the unit has been packed.

    def pages_of(self, unit: int) -> Indices:
        stop = self._firsts[unit + 1] if unit + 1 < len(self._firsts) else None
        return self._kept[self._firsts[unit] : stop]

    def blocks_of(self, units: Indices) -> Indices:
        return np.unique(self.pages.blocks[np.concatenate(list(map(self.pages_of, units)))])


def _unit_starts(sizes: Indices, continues: Any, unit: int) -> Indices:
    """Small strands are joined, and a large one is cut evenly, so that no unit joins two lanes."""
    begins = ~continues
    begins[:1] = True
    strands = np.cumsum(begins) - 1
    before = starts_of(sizes)
    strand_start = before[begins][strands]
    strand_size = np.bincount(strands, sizes).astype(np.int64)[strands]
    parts = strand_size // unit
    part = (before - strand_start + sizes // 2) * parts // strand_size
    # Each large strand's parts get negative numbers, which no run of small ones has.
    numbers = np.where(parts > 0, -1 - strand_start - part, strand_start // unit)
    return np.flatnonzero(np.append(True, np.diff(numbers) != 0)[: len(sizes)])


@dataclass(frozen=True, eq=False)
class Packed(Source, Decider):
    """Rows of `input_ids`, `labels` and `position_ids`."""

    documents: Values
    column: str
    packing: Packing
    texts: tuple[Tokenized, ...]  # Those that the documents' tokens come from, if any.
    memo: Memo = field(default_factory=Memo)

    tokenizes = True

    def __repr__(self) -> str:
        before = ".".join(map(repr, (self.documents.source, *self.documents.steps)))
        return f"{before}.pack({self.packing.length})"

    @property
    def view(self) -> Values:
        """The documents with only their tokens, and their labels if they have any."""

        def find() -> Values:
            present = Pipeline(self.documents.source, self.documents.steps).columns()
            if present is None:
                first = self.documents.first()
                present = list(first) if isinstance(first, dict) else []
            return self.documents.behind([self.column, *{"labels"}.intersection(present)])

        return self.memo.get("view", find)

    @property
    def units(self) -> Units:
        outline = self.documents.source.outline
        return self.memo.get("units", lambda: Units(outline(), self.packing.length))

    def columns(self) -> list[str]:
        return list(COLUMNS)

    def outline(self) -> Outline:
        return self.units.outline

    def count(self, quick: bool = False) -> int:
        if quick and not self.is_counted():
            raise TypeError(
                f"len() would have to tokenise and pack all of {self!r}. Call count() first, "
                "whose tokens stay in the cache, or give the loader batches_per_epoch=."
            )
        return self.count_up_to(EVERYTHING)

    def is_counted(self) -> bool:
        return bool((self.units.rows >= 0).all())

    def starts_quickly(self) -> bool:
        return self.is_counted()

    def ends(self, most: int) -> Indices:
        rows = self.units.rows
        while len(ends := known_ends(rows)) < len(rows) and ends.max(initial=0) < most:
            stop = len(rows) if most > ALL_LEFT else min(2 * len(ends) + 1, len(rows))
            with Session() as session, self.reader(session) as reader:
                reader.total(np.arange(stop))
        return ends

    def identities(self, addresses: Indices, seed: int) -> Keys:
        return hash_each(addresses, derive("packed"))

    def fingerprint(self, shuffle_bytes: int) -> str:
        return f"{self._described} of {self.documents.source.fingerprint(0)}"

    def stored_fingerprint(self) -> str:
        return f"{self._described} of {self.documents.source.stored_fingerprint()}"

    def rules(self) -> list[Decider]:
        return [self, *self.documents.source.rules()]

    def tables(self) -> list[Any]:
        return self.documents.source.tables()

    def own_packing(self) -> Packing:
        return self.packing

    def check_fixed(self, session: Session) -> None:
        check_fixed(self.view, [self.column], session)

    def reader(self, session: Session) -> Reader:
        self.check_fixed(session)
        return _PackedReader(self, session)

    @property
    def _described(self) -> str:
        packing = self.packing
        whole = "" if packing.split_documents else f", whole, overflow {packing.overflow}"
        return f"rows of {packing.length} ({self.column}, eos {packing.eos}{whole})"


class _PackedReader(Reader):
    """Packs a unit each time that it is opened, from tokens that are in the cache."""

    def __init__(self, source: Packed, session: Session) -> None:
        self._source = source
        self._are_chats = any(each.template is not None for each in source.texts)
        self._units = source.units
        self._view = source.view
        self._readers = Readers(session)
        self._inner = self._readers.of(self._view.source, np.unique(self._units.pages.blocks))
        self._openings = Openings(self._pack, self._prepare)
        self._lanes: Sequence[Indices] = ()
        self._kept = session.kept

    def follow(self, lanes: Sequence[Indices]) -> None:
        self._lanes = lanes

    def count_stored(self, lanes: Sequence[Indices]) -> None:
        self._inner.count_stored(list(map(self._units.blocks_of, lanes)))

    def rows(self, blocks: Indices) -> Indices:
        for opening in self.open(blocks[self._units.rows[blocks] < 0], True):
            opening.get()
        return self._units.rows[blocks]

    def known(self, blocks: Indices) -> bool:
        return bool((self._units.rows[blocks] >= 0).all())

    def total(self, blocks: Indices) -> int:
        team = current_team.get()
        if team and self._source in team.rules and not self.known(blocks):
            self._share(team, blocks)
        return int(self._count(blocks).sum())

    def open(self, blocks: Indices, soon: bool) -> list[Opening[PackedUnit]]:
        return [self._openings.open(unit, soon) for unit in blocks.tolist()]

    def hold(self, addresses: Indices) -> list[tuple[int, Indices, Opening[PackedUnit]]]:
        return [(n, at, self._openings.open(n)) for n, at in by_value(addresses >> ROW_BITS)]

    def take(self, addresses: Indices, keys: Keys, held: Any = None) -> Samples:
        rows = blocks_and_rows(addresses)[1]
        tokens: list[Any] = [None] * len(rows)
        marks = tokens.copy()
        which = np.empty_like(rows)
        origins: list[Origin] = []
        for unit, places, opening in held or self.hold(addresses):
            packed = opening.get()
            if not self._lanes:  # It is read at random, and will be wanted again.
                self._kept.put((self, unit), opening, packed.tokens.nbytes + packed.marks.nbytes)
            for place, row in zip(places.tolist(), rows[places].tolist(), strict=True):
                tokens[place] = packed.tokens[row]
                marks[place] = packed.marks[row]
            which[places] = len(origins)
            origins.append(Origin(f"packed block {unit}"))
        shape = (len(rows), self._source.packing.length)
        found = model_columns(
            end_to_end(tokens, np.int64).reshape(shape), end_to_end(marks, np.uint8).reshape(shape)
        )
        return Samples(found, keys, np.arange(len(keys)), Origins(origins, which, rows))

    def hits(self) -> int:
        return self._inner.hits()

    def close(self) -> None:
        self._openings.close()
        self._readers.close()

    def _count(self, units: Indices) -> Indices:
        unknown = units[self._units.rows[units] < 0]
        with Progress(f"Packing {self._source!r}", "blocks", len(unknown)) as progress:
            opening = deque(self.open(unknown[:COUNTED_AT_ONCE], True))
            for at in range(len(unknown)):
                opening.popleft().get()
                opening += self.open(unknown[at + COUNTED_AT_ONCE :][:1], True)
                progress.add(1)
        return self._units.rows[units]

    def _share(self, team: Team, units: Indices) -> None:
        """Pack the units that this rank is going to read, and learn the others' counts."""
        places = np.zeros(len(self._units.rows))
        for lanes in [units], self._lanes:
            place_in_lanes(places, self._units.outline["size"], lanes)
        digest = xxhash.xxh3_128(encode(self._source.stored_fingerprint()))
        digest.update(units.tobytes() + places.tobytes())
        topic = f"rows/{team.loader}/{team.rules.index(self._source)}/{digest.hexdigest()}"
        if (board := find_board(topic, team.peers)) is not None:
            owners = (places[units] * count_parts(board)).astype(np.int64)
            share_work(
                board,
                f"pack {self._source!r}",
                lambda part: self._count(units[owners == part]).astype("<i8").tobytes(),
                lambda part: not self.known(units[owners == part]),
                lambda part, note: self._learn(units[owners == part], np.frombuffer(note, "<i8")),
            )

    def _learn(self, units: Indices, rows: Any) -> None:
        known = self._units.rows[units]
        if ((known >= 0) & (known != rows)).any():
            raise UsageError(
                f"{self._source!r} has given other documents than before, or than on another rank. "
                "What comes before pack must depend on the sample alone."
            )
        self._units.rows[units] = rows

    def _prepare(self, unit: int, soon: bool) -> object:
        return self._inner.open(self._units.blocks_of(np.array([unit])), soon)

    def _pack(self, unit: int) -> PackedUnit:
        pages = self._units.pages
        each = [
            pages.addresses(n, self._view.source, self._inner) for n in self._units.pages_of(unit)
        ]
        runs = [stages.made for stages in made(self._view, np.concatenate(each), self._readers)]
        origins = joined_origins([samples.origins for samples in runs])
        documents = [document for samples in runs for document in self._documents(samples)]
        filled = [number for number, document in enumerate(documents) if len(document.tokens)]
        packing = self._source.packing
        try:
            packed = packing([documents[number] for number in filled], self._are_chats)
        except Overlong as long:
            raise FormatError(
                f"{origins.name(filled[long.number])} has {long.tokens:,} tokens with its end, and "
                f'a row has {packing.length:,}. Give pack overflow="split", "truncate" or "drop".'
            ) from None
        if dropped := len(documents) - len(filled) + packed.dropped:
            self._source.left_out_by_block[unit] = dropped
        self._learn(np.array([unit]), len(packed.tokens))
        return packed

    def _documents(self, samples: Samples) -> list[Document]:
        name = self._source.column
        columns = samples.columns("pack", [name])
        labels: list[Any] = (
            items(columns["labels"]) if "labels" in columns else [None] * len(samples)
        )
        documents = []
        for at, (value, own) in enumerate(zip(items(columns[name]), labels, strict=True)):
            tokens = np.asarray(() if value is None else value)
            if tokens.ndim != 1 or (len(tokens) and tokens.dtype.kind not in "iu"):
                raise FormatError(
                    f"{name!r} is {value!r:.40} in {samples.origins.name(at)}, and pack needs a "
                    "list of token ids. Call tokenize first, or name another column=."
                )
            is_per_token = own is not None and np.shape(own) == tokens.shape
            if not is_per_token and len(tokens) and self._is_loss_mask(own):
                raise FormatError(
                    f"{samples.origins.name(at)} has {len(tokens):,} tokens and {len(own):,} "
                    "labels, so pack cannot tell which tokens have a loss. Cut both alike."
                )
            documents.append(Document(tokens, np.asarray(own) if is_per_token else None))
        return documents

    def _is_loss_mask(self, labels: Any) -> bool:
        """Whether a document's labels are meant for its tokens, and are not its classes."""
        if labels is None or np.ndim(labels) != 1:
            return False
        return self._are_chats or IGNORED in labels
