"""Token files, read in place and cut into rows of one length."""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from forebay._errors import FormatError
from forebay.fetch.access import Access
from forebay.fetch.listings import files_named
from forebay.fetch.ranged import part_sizes
from forebay.formats.base import Columns, Cut, Format, Opener, Rows
from forebay.formats.tokens.files import TokenFile, describe
from forebay.formats.tokens.rows import COLUMNS, STARTS, end_to_end, model_columns, padded_rows
from forebay.order.addresses import evenly_spread
from forebay.order.hashing import Indices
from forebay.storage.archives.contents import bare
from forebay.storage.files import File, Span
from forebay.storage.listing.listing import Listing

BLOCK_BYTES = 1 << 20
PROBED = 64  # If none of so many .bin files has an .idx that was not listed, no other is asked.


@dataclass(frozen=True)
class TokenFiles(Opener):
    """The options of `read_tokens`."""

    length: int
    dtype: str | None
    eos: int | None

    name = "read_tokens"
    extensions = (".bin", ".idx", ".npy")

    def open(self, listing: Listing, columns: Sequence[str] | None, access: Access) -> Format:
        listed = listing.all_files()
        keys = [bare(file.place, file.key) for file in listed]
        indexes = {key[:-4]: listed[at] for at, key in enumerate(keys) if key.endswith(".idx")}
        kept = [at for at, key in enumerate(keys) if not key.endswith(".idx")]
        if lone := indexes.keys() - {keys[at][:-4] for at in kept}:
            url = indexes[min(lone)].url
            raise FormatError(
                f"{url} is an index with no tokens. Name its .bin file, or the folder."
            )
        bins = [file for file in listed if file.key.endswith(".bin") and file.member is None]
        indexes |= _indexes_beside([file for file in bins if file.key[:-4] not in indexes], access)
        dtype = None if self.dtype is None else np.dtype(self.dtype)

        def of_file(number: int) -> TokenFile:
            file = listed[number]
            idx = indexes.get(keys[number][:-4]) if keys[number].endswith(".bin") else None
            with access.unchanged(file):
                return describe(file, idx, dtype, access)

        return TokenFormat(listing.subset(np.array(kept)), list(access.each(of_file, kept)), self)


def _indexes_beside(bins: list[File], access: Access) -> dict[str, File]:
    """The .idx files that lie beside these files, by their keys without the ending."""

    def look_up(files: list[File]) -> dict[str, File]:
        found = access.each(lambda file: files_named(file.place, [f"{file.key[:-4]}.idx"]), files)
        return {idx.key[:-4]: idx for each in found for idx in each}

    probes = set(evenly_spread(len(bins) - 1, PROBED) if len(bins) > PROBED else range(len(bins)))
    indexes = look_up([bins[at] for at in probes])
    if indexes:
        indexes |= look_up([file for at, file in enumerate(bins) if at not in probes])
    return indexes


class TokenFormat(Format):
    """Each file's tokens end to end. Its last row is padded."""

    stored_name = "Tokens"

    def __init__(self, listing: Listing, contents: list[TokenFile], options: TokenFiles) -> None:
        self.listing = listing
        self.columns = list(COLUMNS)
        self.signature = f"{options.length} {options.dtype} {options.eos}"
        self._contents = contents
        self._length = options.length
        self._eos = options.eos

    def cut(self, access: Access) -> list[Cut]:
        cuts = []
        for found in self._contents:
            rows = part_sizes(-(-found.tokens // self._length), self._block_rows(found))
            row_bytes = self._length * found.dtype.itemsize
            cuts.append(Cut([max(1, count * row_bytes) for count in rows], rows))
        return cuts

    def blocks(self, file: int, first: int, access: Access) -> Iterator[Rows]:
        found = self._contents[file]
        stored = self.file(file)
        width = found.dtype.itemsize
        size = self._block_rows(found) * self._length * width
        start = found.start + first * size
        stop = min(start + size, stored.size)
        tokens = access.view(Span(stored, start, stop)).view(found.dtype)
        starts = None
        if found.documents is not None:
            starts = (
                (found.documents.starts_within(start, stop, access) - start) // width
            ).tolist()
        yield _TokenRows(tokens, starts, self._length, self._eos)

    def _block_rows(self, found: TokenFile) -> int:
        return max(1, BLOCK_BYTES // (self._length * found.dtype.itemsize))


class _TokenRows(Rows):
    """A document starts where `starts` says, or else after each `eos`."""

    mapped = True
    kind = "tokens"

    def __init__(
        self, tokens: NDArray[Any], starts: list[int] | None, length: int, eos: int | None
    ) -> None:
        self.nbytes = tokens.nbytes
        self._tokens = tokens
        self._starts = starts
        self._length = length
        self._eos = eos

    def __len__(self) -> int:
        return -(-len(self._tokens) // self._length)

    def take(self, rows: Indices) -> Columns:
        return self.gather([self], np.zeros_like(rows), rows)

    def gather(self, parts: Sequence[Rows], which: Indices, rows: Indices) -> Columns:
        length = self._length
        blocks = [cast(_TokenRows, parts[at]) for at in which.tolist()]
        firsts = (rows * length).tolist()
        found = [block._tokens[at : at + length] for block, at in zip(blocks, firsts, strict=True)]
        marks = np.zeros((len(rows), length), np.uint8)
        for at, (block, first) in enumerate(zip(blocks, firsts, strict=True)):
            if (size := len(found[at])) < length:
                last = found[at].astype(np.int64)
                (found[at],), (marks[at],) = padded_rows(
                    last, marks[at, :size], length, self._eos or 0
                )
            if (starts := block._starts) is not None:
                for start in starts[bisect_left(starts, first) : bisect_left(starts, first + size)]:
                    marks[at, start - first] = STARTS
        tokens = end_to_end(found, np.int64).reshape(marks.shape)
        if self._eos is not None:
            ends = np.flatnonzero(tokens == self._eos)
            has_no_index = np.array([block._starts is None for block in blocks], bool)
            after = ends[has_no_index[ends // length] & (ends % length < length - 1)] + 1
            marks.ravel()[after[marks.ravel()[after] == 0]] = STARTS
        return model_columns(tokens, marks)
