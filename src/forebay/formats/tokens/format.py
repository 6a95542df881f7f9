"""Token files, read in place and cut into rows of one length."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from forebay._errors import FormatError
from forebay.fetch.access import Access
from forebay.fetch.listings import file_beside
from forebay.fetch.ranged import part_sizes
from forebay.formats.base import Columns, Cut, Format, Opener, Rows
from forebay.formats.tokens.files import TokenFile, describe
from forebay.formats.tokens.rows import COLUMNS, STARTS, model_columns, padded_rows
from forebay.order.addresses import ranges
from forebay.order.hashing import Indices
from forebay.storage.files import Span
from forebay.storage.listing.listing import Listing

BLOCK_BYTES = 1 << 20
MOST_LOOKED_UP = 64  # Of up to so many .bin files, an .idx that was not listed is looked for.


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
        indexes = {file.key[:-4]: file for file in listed if file.key.endswith(".idx")}
        kept = [at for at, file in enumerate(listed) if not file.key.endswith(".idx")]
        if lone := indexes.keys() - {listed[at].key[:-4] for at in kept}:
            url = indexes[min(lone)].url
            raise FormatError(
                f"{url} is an index with no tokens. Name its .bin file, or the folder."
            )
        dtype = None if self.dtype is None else np.dtype(self.dtype)

        def of_file(number: int) -> TokenFile:
            file = listed[number]
            idx = None
            if file.key.endswith(".bin") and (idx := indexes.get(stem := file.key[:-4])) is None:
                idx = file_beside(file, f"{stem}.idx") if len(kept) <= MOST_LOOKED_UP else None
            with access.unchanged(file):
                return describe(file, idx, dtype, access)

        return TokenFormat(listing.subset(np.array(kept)), list(access.each(of_file, kept)), self)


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
            starts = (found.documents.starts_within(start, stop, access) - start) // width
        yield _TokenRows(tokens, starts, self._length, self._eos)

    def _block_rows(self, found: TokenFile) -> int:
        return max(1, BLOCK_BYTES // (self._length * found.dtype.itemsize))


class _TokenRows(Rows):
    """A document starts where `starts` says, or else after each `eos`."""

    mapped = True

    def __init__(
        self, tokens: NDArray[Any], starts: Indices | None, length: int, eos: int | None
    ) -> None:
        self.nbytes = tokens.nbytes
        self._tokens = tokens
        self._starts = starts
        self._length = length
        self._eos = eos

    def __len__(self) -> int:
        return -(-len(self._tokens) // self._length)

    def take(self, rows: Indices) -> Columns:
        length = self._length
        whole = len(self._tokens) // length
        is_whole = rows < whole
        tokens = np.zeros((len(rows), length), np.int64)
        tokens[is_whole] = self._tokens[: whole * length].reshape(whole, length)[rows[is_whole]]
        marks = np.zeros(tokens.shape, np.uint8)
        if not is_whole.all():
            rest = self._tokens[whole * length :].astype(np.int64)
            unmarked = np.zeros(len(rest), np.uint8)
            tokens[~is_whole], marks[~is_whole] = padded_rows(
                rest, unmarked, length, self._eos or 0
            )
        if self._starts is not None:
            firsts, lasts = self._starts.searchsorted([rows * length, (rows + 1) * length])
            inside = self._starts[ranges(firsts, lasts - firsts)] % length
            marks[np.repeat(np.arange(len(rows)), lasts - firsts), inside] |= STARTS
        elif self._eos is not None:
            marks[:, 1:][(tokens[:, :-1] == self._eos) & (marks[:, 1:] == 0)] = STARTS
        return model_columns(tokens, marks)
