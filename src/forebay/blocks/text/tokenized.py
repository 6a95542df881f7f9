"""The source that adds tokens to another's samples. It has the same blocks and addresses."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import xxhash

from forebay._errors import FormatError
from forebay._memo import Memo
from forebay.blocks.pipeline import Pipeline
from forebay.blocks.selections.selection import Selection
from forebay.blocks.selections.values import Readers
from forebay.blocks.source import Decider, Outline, Reader, Source
from forebay.blocks.text import tokens
from forebay.blocks.text.documents import HasText
from forebay.blocks.text.openings import Opening, Openings
from forebay.blocks.text.pages import Pages
from forebay.cache.cache import is_mapped
from forebay.cache.entries import Parts
from forebay.encoders.documents import BadDocument, DocumentEncoder
from forebay.fetch.client import Session
from forebay.formats.base import Bounds
from forebay.formats.tokens.rows import IGNORED
from forebay.order.addresses import blocks_and_rows, by_value
from forebay.order.hashing import NO_INDICES, Indices, Keys
from forebay.samples.samples import Origin, Origins, Ragged, Samples, placed_origins
from forebay.steps.columns import AddNotes, Select
from forebay.steps.step import Step, chain
from forebay.storage.files import ID_BYTES

SLOWNESS = 20  # Tokenising takes so many times as long as the other work that fills the cache.


@dataclass(frozen=True, eq=False)
class Tokenized(Source):
    """The samples that have a text, with `input_ids`, `length` and, for chats, `labels`."""

    kept: Selection  # Its rule knows the columns of text, and the steps that make them.
    others: Pipeline | None  # What gives the samples' other columns, if any is used.
    encoder: DocumentEncoder
    narrowed: tuple[str, ...] | None = None
    memo: Memo = field(default_factory=Memo)

    def __repr__(self) -> str:
        before = ".".join(map(repr, (self.rule.whole, *self.rule.steps)))
        return f"{before}.tokenize({self.encoder.encoder.name!r})"

    @property
    def rule(self) -> HasText:
        assert isinstance(self.kept.rule, HasText)
        return self.kept.rule

    @property
    def tokenizes(self) -> bool:
        return self.narrowed is None or bool(self.token_columns)

    @property
    def is_plain(self) -> bool:
        """Whether the documents are single texts, and not chats or pairs."""
        return self.memo.get("is plain", self._find_is_plain)

    @property
    def template(self) -> str | None:
        """The chat template, if the documents go through one."""
        return None if self.is_plain else self.encoder.template

    @property
    def token_columns(self) -> list[str]:
        names = ["input_ids", "length"] if self.is_plain else ["input_ids", "length", "labels"]
        return [name for name in names if self.narrowed is None or name in self.narrowed]

    @property
    def steps(self) -> tuple[Step, ...]:
        if self.others is None:
            return ()
        return (*self._other_steps, self.adding)

    @property
    def adding(self) -> AddNotes:
        """The step that puts the tokens beside the other columns, once those have been made."""
        signature = self.encoder.signature(self.is_plain)
        described = f"{signature} {self.rule.columns} {len(self._other_steps)}"
        return AddNotes(tuple(self.token_columns), xxhash.xxh3_128_hexdigest(described.encode()))

    @property
    def pages(self) -> Pages:
        return self.memo.get("pages", lambda: Pages(self.outline()))

    def columns(self) -> list[str] | None:
        before = Pipeline(self.kept, self.rule.steps).columns()
        added = replace(self, narrowed=None).token_columns
        return None if before is None else list(dict.fromkeys([*before, *added]))

    def categories(self) -> dict[str, Sequence[Any]]:
        return Pipeline(self.kept, self.rule.steps).categories()

    def outline(self) -> Outline:
        return self.kept.outline()

    def count(self, quick: bool = False) -> int:
        return self.kept.count(quick)

    def is_counted(self) -> bool:
        return self.kept.is_counted()

    def starts_quickly(self) -> bool:
        return self.rule.whole.starts_quickly()

    def ends(self, most: int) -> Indices:
        return self.kept.ends(most)

    def addresses(self, indices: Indices) -> Indices:
        return self.kept.addresses(indices)

    def members(self, blocks: Indices, counts: Indices) -> Indices:
        return self.kept.members(blocks, counts)

    def identities(self, addresses: Indices, seed: int) -> Keys:
        return self.kept.identities(addresses, seed)

    def splits_by(self, column: str, seed: int) -> int:
        return self.kept.splits_by(column, seed)

    def fingerprint(self, shuffle_bytes: int) -> str:
        return f"{self._described} of {self.rule.whole.fingerprint(shuffle_bytes)}"

    def stored_fingerprint(self) -> str:
        return f"{self._described} of {self.kept.stored_fingerprint()}"

    def bounds(self, column: str) -> Bounds | None:
        is_changed = any(step.touches(column) for step in self.rule.steps)
        return None if is_changed or column in self.token_columns else self.kept.bounds(column)

    def rules(self) -> list[Decider]:
        return self.kept.rules()

    def tables(self) -> list[Any]:
        return self.kept.tables()

    def only(self, columns: Sequence[str]) -> Source:
        narrow = replace(self, narrowed=tuple(columns))
        rest = tuple(name for name in columns if name not in narrow.token_columns)
        others = Pipeline(self.kept, (*self.rule.steps, Select(rest))).pruned() if rest else None
        return replace(narrow, others=others)

    def reader(self, session: Session) -> Reader:
        self.rule.check_fixed(session)
        return _TokenReader(self, session)

    @property
    def _other_steps(self) -> tuple[Step, ...]:
        return () if self.others is None else chain(self.others.source.steps, self.others.steps)

    @property
    def _described(self) -> str:
        template = self.template
        chats = f", template {xxhash.xxh3_64_hexdigest(template.encode())}" if template else ""
        return f"tokens ({self.encoder.encoder.behaviour}{chats}) of {list(self.rule.columns)}"

    def _find_is_plain(self) -> bool:
        column, *second = self.rule.columns
        view = self.rule.view()
        if second:
            return False
        if not view.all_steps and (bounds := view.source.bounds(column)) is not None:
            return "list" not in str(bounds.type)
        with Session() as session:
            readers = Readers(session)
            try:
                first = self.kept.addresses(np.zeros(1, np.int64))
                ((value,),) = self.rule.texts(first, readers).documents
            finally:
                readers.close()
        return not isinstance(value, list | np.ndarray)


class _Page(NamedTuple):
    """A page's samples that have a text, and their tokens."""

    addresses: Indices
    tokens: tokens.PageTokens
    origins: Origins
    private: int  # Its bytes that are not a map of the cache.


class _TokenReader(Reader):
    """Tokenises a page when one of its samples is wanted, unless the cache has its tokens."""

    def __init__(self, source: Tokenized, session: Session) -> None:
        self._source = source
        self._session = session
        self._columns = source.token_columns
        self._adding = None if source.others is None else source.adding
        self._pages = source.pages
        self._texts = Readers(session)
        texts = replace(source.kept, whole=source.rule.view().source)
        self._inner = (texts if source.others is None else source.others.source).reader(session)
        self._openings = Openings(self._make, self._prepare)
        self._kept = session.kept
        # A page's entry is named by a hash of its texts, which later epochs need not read again.
        # A page of one block's rows needs only that block's origin.
        self._known: dict[int, tuple[str, Origins | Origin]] = {}

    def follow(self, lanes: Sequence[Indices]) -> None:
        self._inner.follow(lanes)

    def count_stored(self, lanes: Sequence[Indices]) -> None:
        self._inner.count_stored(lanes)

    def rows(self, blocks: Indices) -> Indices:
        return self._inner.rows(blocks)

    def known(self, blocks: Indices) -> bool:
        return self._inner.known(blocks)

    def total(self, blocks: Indices) -> int:
        return self._inner.total(blocks)

    def open(self, blocks: Indices, soon: bool) -> object:
        """A block of many pages is tokenised only as its samples are held."""
        pages = self._pages
        small = (
            blocks[pages.firsts[blocks + 1] - pages.firsts[blocks] == 1]
            if self._columns
            else NO_INDICES
        )
        stored = blocks if self._source.others else np.setdiff1d(blocks, small)
        return self._inner.open(stored, soon), [
            self._openings.open(page, soon) for page in pages.firsts[small].tolist()
        ]

    def hold(self, addresses: Indices) -> tuple[object, list[tuple[int, Indices, Opening[_Page]]]]:
        pages = by_value(self._pages.of(addresses)) if self._columns else ()
        opened = [(page, places, self._openings.open(page)) for page, places in pages]
        return self._inner.hold(addresses) if self._source.others else None, opened

    def take(self, addresses: Indices, keys: Keys, held: Any = None) -> Samples:
        inner_held, opened = held or self.hold(addresses)
        columns: dict[str, Any] = {name: Ragged([None] * len(keys)) for name in self._columns}
        lengths = np.zeros(len(keys), np.int64)
        origins = []
        for number, places, opening in opened:
            page = opening.get()
            if len(places) < len(page.addresses):  # Its other samples will be wanted too.
                self._kept.put((self, number), opening, page.private)
            at = page.addresses.searchsorted(addresses[places])
            starts = page.tokens.edges[at]
            lengths[places] = page.tokens.edges[at + 1] - starts
            if columns.keys() - {"length"}:
                _fill(columns, page.tokens, places.tolist(), starts, starts + lengths[places])
            if self._adding is None:
                rows = None if page.origins.rows is None else page.origins.rows[at]
                origins.append(Origins(page.origins.all, page.origins.which[at], rows))
        if "length" in columns:
            columns["length"] = lengths
        if self._adding is None:  # There are no other columns, whose samples would have origins.
            placed = placed_origins(origins, [places for _, places, _ in opened])
            return Samples(columns, keys, np.arange(len(keys)), placed)
        notes = {self._adding.note(name): column for name, column in columns.items()}
        return self._inner.take(addresses, keys, inner_held).noting(notes)

    def hits(self) -> int:
        return self._inner.hits()

    def close(self) -> None:
        self._openings.close()
        self._texts.close()
        self._inner.close()

    def _prepare(self, page: int, soon: bool) -> object:
        if page in self._known:
            return None
        block = self._pages.blocks[page : page + 1]
        return self._texts.of(self._source.rule.view().source, block).open(block, soon)

    def _make(self, page: int) -> _Page:
        source = self._source
        addresses = self._pages.addresses(page, source.kept, self._inner)
        cache = self._session.cache
        name, origins = self._known.get(page, ("", None))
        if origins is None or (buffer := cache.view(name)) is None:
            documents, origins = source.rule.texts(addresses, self._texts)
            try:
                name = self._entry(documents, origins)
                size = int(self._pages.sizes[page]) * SLOWNESS
                buffer = cache.get_or_fill(name, lambda: self._encode(documents), size)
            except BadDocument as bad:
                raise FormatError(f"{origins.name(bad.number)} {bad.problem}.") from None
            self._known[page] = name, _briefly(origins, addresses)
        elif isinstance(origins, Origin):
            origins = Origins([origins], np.zeros_like(addresses), blocks_and_rows(addresses)[1])
        assert buffer is not None
        private = 3 * addresses.nbytes + (0 if is_mapped(buffer) else len(buffer))
        return _Page(addresses, tokens.PageTokens(buffer), origins, private)

    def _encode(self, documents: list[tuple[Any, ...]]) -> Parts:
        encoder = self._source.encoder
        encode = encoder.texts if self._source.is_plain else encoder.turns
        return tokens.pack_tokens(encode(documents) if documents else [])

    def _entry(self, documents: list[tuple[Any, ...]], origins: Origins) -> str:
        source = self._source
        digest = xxhash.xxh3_128(source.encoder.signature(source.is_plain).encode())
        texts = [
            values[0]
            if len(values) == 1 and isinstance(values[0], str) and source.is_plain
            else json.dumps(values, ensure_ascii=False, default=repr)
            for values in documents
        ]
        digest.update(np.array([len(texts), *map(len, texts)], "<i8").data)
        data: list[bytes] = []
        try:
            data.extend(map(str.encode, texts))
        except UnicodeEncodeError as error:
            half = ascii(error.object[error.start])
            problem = f"has {half}, which is half of a character. Mend it in a map"
            raise BadDocument(len(data), problem) from None
        digest.update(b"".join(data))
        # An entry that begins with its file's id stays in the cache while the dataset is in use.
        owner = next((each.entry for each in origins.all if each.entry), digest.hexdigest())
        return f"{owner[: 2 * ID_BYTES]}-tokens{tokens.FORMAT}-{digest.hexdigest()}"


def _briefly(origins: Origins, addresses: Indices) -> Origins | Origin:
    rows = origins.rows
    is_a_block = rows is not None and np.array_equal(rows, blocks_and_rows(addresses)[1])
    return origins.all[0] if is_a_block and len(set(origins.all)) == 1 else origins


def _fill(
    columns: dict[str, Any],
    page: tokens.PageTokens,
    places: list[int],
    starts: Indices,
    stops: Indices,
) -> None:
    """Put these documents' ids and labels at their places."""
    first = int(starts.min())
    last = int(stops.max())
    if len(places) > 1 and 2 * (stops - starts).sum() < last - first:  # They are far apart.
        for at, place in enumerate(places):
            _fill(columns, page, [place], starts[at : at + 1], stops[at : at + 1])
        return
    found = {"input_ids": page.ids[first:last].astype(np.int64)}
    if "labels" in columns and page.has_loss is not None:
        found["labels"] = np.where(page.has_loss[first:last], found["input_ids"], IGNORED)
    parts = list(map(slice, (starts - first).tolist(), (stops - first).tolist()))
    for name in found.keys() & columns.keys():
        for place, part in zip(places, parts, strict=True):
            columns[name][place] = found[name][part]
