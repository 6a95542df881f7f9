"""Lay documents into rows of one length: end to end, or whole and by best fit."""

import bisect
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from forebay.formats.tokens.rows import IGNORED, NO_LOSS, STARTS, Marks, end_to_end, padded_rows
from forebay.order.addresses import starts_of
from forebay.order.hashing import Indices


class Document(NamedTuple):
    """A document's tokens, and its labels if only some of them have a loss."""

    tokens: NDArray[Any]
    labels: NDArray[Any] | None


class PackedUnit(NamedTuple):
    """The rows that some documents fill."""

    tokens: NDArray[Any]
    marks: Marks
    dropped: int  # The documents that were too long for a row, and were left out.


@dataclass
class Overlong(Exception):
    """The document of this number has more tokens than a row."""

    number: int
    tokens: int


@dataclass(frozen=True)
class Packing:
    """The options of `pack`."""

    length: int
    eos: int
    split_documents: bool
    overflow: str
    flash: bool

    def __call__(self, documents: Sequence[Document], are_chats: bool) -> PackedUnit:
        """No document is empty. A chat has ended its turns, so an `eos` after it has no loss."""
        tokens, marks, sizes = self._joined(documents, not are_chats)
        if self.split_documents:
            return PackedUnit(*padded_rows(tokens, marks, self.length, self.eos), 0)
        parts = self._parts(sizes)
        rows = _best_fit([size for _, size in parts], self.length)
        packed = np.full((len(rows), self.length), self.eos, tokens.dtype)
        packed_marks: Any = np.full(packed.shape, NO_LOSS, np.uint8)
        for row, own_marks, numbers in zip(packed, packed_marks, rows, strict=True):
            at = 0
            for start, size in map(parts.__getitem__, numbers):
                row[at : at + size] = tokens[start : start + size]
                own_marks[at : at + size] = marks[start : start + size]
                own_marks[at] |= STARTS
                at += size
            own_marks[at : at + 1] |= STARTS
        dropped = int((sizes > self.length).sum()) if self.overflow == "drop" else 0
        return PackedUnit(packed, packed_marks, dropped)

    def _joined(
        self, documents: Sequence[Document], eos_has_loss: bool
    ) -> tuple[NDArray[Any], Marks, Indices]:
        """All tokens end to end, with `eos` after each document that does not end in it."""
        pieces = []
        lengths = []
        end = np.array([self.eos])
        for own, _ in documents:
            needs_end = own.item(-1) != self.eos
            pieces += [own, end] if needs_end else [own]
            lengths.append(len(own) + needs_end)
        sizes = np.array(lengths, np.int64)
        tokens = end_to_end(pieces, np.int32)
        if tokens.view(np.uint32).max(initial=self.eos) < 1 << 16:
            tokens = tokens.astype(np.uint16)
        marks = np.zeros(len(tokens), np.uint8)
        starts = starts_of(sizes)
        for start, size, (_, labels) in zip(
            starts.tolist(), sizes.tolist(), documents, strict=True
        ):
            if labels is not None:
                stop = start + len(labels)
                marks[start:stop][labels == IGNORED] = NO_LOSS
                has_loss = eos_has_loss and labels[-1] != IGNORED
                marks[stop : start + size] = 0 if has_loss else NO_LOSS
        marks[starts] |= STARTS
        return tokens, marks, sizes

    def _parts(self, sizes: Indices) -> list[tuple[int, int]]:
        """The start and the size of each run of tokens that is to stay in one row."""
        length = self.length
        parts = []
        each = zip(starts_of(sizes).tolist(), sizes.tolist(), strict=True)
        for number, (start, size) in enumerate(each):
            if size <= length or self.overflow == "truncate":
                parts.append((start, min(size, length)))
            elif self.overflow == "split":
                parts += [(start + at, min(size - at, length)) for at in range(0, size, length)]
            elif self.overflow == "error":
                raise Overlong(number, size)
        return parts


def _best_fit(sizes: list[int], length: int) -> list[list[int]]:
    """Each row's parts. The longest goes first, into the fullest row that has room for it."""
    rows: list[list[int]] = []
    rooms: list[tuple[int, int]] = []  # Each row's room and its number, rising.
    for part in sorted(range(len(sizes)), key=lambda number: -sizes[number]):
        if (at := bisect.bisect_left(rooms, (sizes[part], 0))) < len(rooms):
            room, row = rooms.pop(at)
        else:
            room = length
            row = len(rows)
            rows.append([])
        rows[row].append(part)
        bisect.insort(rooms, (room - sizes[part], row))
    return sorted(map(sorted, rows))  # So that an unshuffled loader gives no long ones first.
