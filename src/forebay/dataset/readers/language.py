"""The readers of plain text and of token files."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal, Unpack

import numpy as np

from forebay._errors import UsageError, whole_number
from forebay.dataset.dataset import Dataset
from forebay.dataset.readers.options import FileOptions, reader
from forebay.dataset.readers.tables import read_table
from forebay.dataset.readers.text_options import text_encoding
from forebay.fetch.access import Access
from forebay.formats.base import Format, Opener
from forebay.formats.tokens.format import TokenFiles
from forebay.storage.compression import with_compressed
from forebay.storage.listing.listing import Listing
from forebay.storage.listing.sources import SourceLike


@dataclass(frozen=True)
class PlainText(Opener):
    """The options of `read_text`. pyarrow is imported only when files are opened."""

    by: str
    encoding: str

    name = "read_text"
    extensions = with_compressed((".txt", ".text", ".md"))

    def open(self, listing: Listing, columns: Sequence[str] | None, access: Access) -> Format:
        from forebay.formats.text.plain import PlainFormat

        return PlainFormat(self.by, self.encoding, listing, access)


@reader
def read_text(
    source: SourceLike,
    by: Literal["line", "paragraph", "file"] = "line",
    *,
    encoding: str = "utf-8",
    **options: Unpack[FileOptions],
) -> Dataset:
    """Read text files, plain or compressed, into a column `text`. Empty lines end paragraphs.

    ds = fb.read_text("s3://corpus/books", by="file")
    """
    if by not in ("line", "paragraph", "file"):
        raise UsageError(f"by is {by!r}. Give 'line', 'paragraph' or 'file'.")
    return read_table(source, PlainText(by, text_encoding(encoding)), None, options)


@reader
def read_tokens(
    source: SourceLike,
    length: int,
    dtype: Any = None,
    eos: int | None = None,
    **options: Unpack[FileOptions],
) -> Dataset:
    """Read token files in place, as rows of `length` with the columns that `pack` gives.

        ds = fb.read_tokens("s3://corpus/fineweb", 2048, eos=50256)

    It takes Megatron's .bin and .idx, the .bin files of nanoGPT and llm.c, and .npy.

    Args:
        dtype: The type of a file that does not state its own. The default is uint16.
        eos: The token that ends a document, where no .idx file tells the documents.
    """
    eos = None if eos is None else whole_number(eos, "eos", 0)
    opener = TokenFiles(whole_number(length, "length"), _integer_type(dtype), eos)
    return read_table(source, opener, None, options)


def _integer_type(dtype: Any) -> str | None:
    if dtype is None:
        return None
    with suppress(TypeError, ValueError):
        if (known := np.dtype(dtype)).kind in "iu":
            return str(known.str)
    raise UsageError(f'dtype is {dtype!r}. Give a type of integers, such as "uint16".')
