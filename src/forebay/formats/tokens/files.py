"""Where the tokens are in the little-endian files of Megatron, llm.c, nanoGPT and NumPy."""

import bisect
import math
import struct
from typing import Any, NamedTuple

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from forebay._errors import FormatError
from forebay.fetch.access import Access
from forebay.formats.numpy.headers import arrays
from forebay.order.addresses import by_value
from forebay.order.hashing import NO_INDICES, Indices
from forebay.storage.files import File, Span

HEAD_BYTES = 16 << 10
MOST_IDS = 1 << 22  # No vocabulary is larger.
MOST_UPPER_HALF = 4  # Of a 32-bit id, in vocabularies of up to 327,680.
LEAST_JUDGED = 32  # So many tokens are needed to tell that a type is wrong.
PAGE_NUMBERS = 8192  # An .idx file is read so many numbers at a time.
_MEGATRON = struct.Struct("<9sQBQQ")  # Its mark, version, type, sequences, and documents plus one.
_MEGATRON_TYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
_LLM_C_TYPES = {20240520: "<u2", 20240801: "<u4"}  # By the first number of its header.
_LLM_C_HEADER = 1024


class _Numbers(NamedTuple):
    """An array of int64 in a file, of which only the pages that are used are read."""

    file: File
    start: int
    length: int

    def take(self, index: Indices, access: Access) -> Indices:
        found = np.empty_like(index)
        for page, places in by_value(index // PAGE_NUMBERS):
            first = page * PAGE_NUMBERS
            last = min(first + PAGE_NUMBERS, self.length)
            (data,) = access.read([Span(self.file, self.start + 8 * first, self.start + 8 * last)])
            found[places] = np.frombuffer(data, "<i8")[index[places] - first]
        return found


class MegatronIndex(NamedTuple):
    """The arrays of an .idx file."""

    offsets: _Numbers  # Of each sequence in the .bin file, in bytes.
    firsts: _Numbers  # Each document's first sequence, and then their number.

    def starts_within(self, start: int, stop: int, access: Access) -> Indices:
        """Where documents start among these bytes of the .bin file."""

        def starts(documents: Indices) -> Indices:
            sequences = self.firsts.take(documents, access)
            if ((sequences < 0) | (sequences >= self.offsets.length)).any():
                raise _damaged(self.offsets.file, "a document names no sequence")
            return self.offsets.take(sequences, access)

        documents = range(self.firsts.length - 1)
        first, last = (
            bisect.bisect_left(documents, at, key=lambda n: int(starts(np.array([n]))[0]))
            for at in (start, stop)
        )
        found = starts(np.arange(first, last)) if first < last else NO_INDICES
        if ((found < start) | (found >= stop)).any():
            raise _damaged(self.offsets.file, "its offsets do not rise")
        return found


class TokenFile(NamedTuple):
    """One file's tokens."""

    start: int  # In bytes.
    tokens: int
    dtype: np.dtype[Any]
    documents: MegatronIndex | None = None


def describe(
    file: File, idx: File | None, dtype: np.dtype[Any] | None, access: Access
) -> TokenFile:
    (head,) = access.read([Span(file, 0, min(HEAD_BYTES, file.size))])
    if idx is not None:
        found = _megatron(idx, access)
    elif head.startswith(npy.MAGIC_PREFIX):
        found = _numpy(file, access)
    elif len(head) >= 12 and (stated := _LLM_C_TYPES.get(int.from_bytes(head[:4], "little"))):
        found = TokenFile(_LLM_C_HEADER, int.from_bytes(head[8:12], "little"), np.dtype(stated))
    else:
        bare = dtype or np.dtype("<u2")
        found = TokenFile(0, -(-file.size // bare.itemsize), bare)
        _check_bare_type(file, head, bare)
    if dtype is not None and dtype != found.dtype:
        raise FormatError(
            f"{(idx or file).url} says that its tokens are {found.dtype}, and dtype= says {dtype}. "
            "Leave dtype= out."
        )
    if (expected := found.start + found.tokens * found.dtype.itemsize) != file.size:
        raise FormatError(
            f"{file.url} has {file.size:,} bytes, where {found.tokens:,} tokens of {found.dtype} "
            f"would take {expected:,}. It was cut short or is of another type: copy it again, or "
            "check dtype=."
        )
    return found


def _check_bare_type(file: File, head: bytes, dtype: np.dtype[Any]) -> None:
    """Nothing records the type. Wider ids that are read as narrower ones alternate with zeros."""
    ids = np.frombuffer(head, dtype, len(head) // dtype.itemsize)
    if ((ids < 0) | (ids.astype(np.int64) >= MOST_IDS)).any():
        problem = f"has ids such as {ids[np.abs(ids.astype(float)).argmax()]:,} if it is read"
    elif len(ids) >= LEAST_JUDGED and _alternates(ids):
        problem = "has next to nothing in every second token if it is read"
    else:
        return
    raise FormatError(
        f'{file.url} {problem} as {dtype}. Pass the type that it has, as in dtype="uint32".'
    )


def _alternates(ids: NDArray[Any]) -> bool:
    """Whether every second number is as small as the upper half of an id, and the others not."""
    return bool(ids[1::2].max() <= MOST_UPPER_HALF < ids[::2].max())


def _numpy(file: File, access: Access) -> TokenFile:
    (array,) = arrays(file, access).values()
    if array.dtype.kind not in "iu" or array.whole or array.start is None:
        raise FormatError(
            f"{file.url} holds {array.dtype}{' in Fortran order' * array.fortran}. Save tokens as "
            "an array of integers in C order, such as uint16."
        )
    return TokenFile(array.start, math.prod(array.shape), array.dtype)


def _megatron(idx: File, access: Access) -> TokenFile:
    (head,) = access.read([Span(idx, 0, min(_MEGATRON.size, idx.size))])
    mark, version, kind, sequences, documents = _MEGATRON.unpack(head.ljust(_MEGATRON.size, b"\0"))
    if (mark, version) != (b"MMIDIDX\0\0", 1):
        raise _damaged(idx, "it does not begin as Megatron's index of version 1 does")
    if kind not in _MEGATRON_TYPES:
        raise _damaged(idx, f"its type, number {kind}, is not one of integers")
    offsets = _Numbers(idx, _MEGATRON.size + 4 * sequences, sequences)
    firsts = _Numbers(idx, offsets.start + 8 * sequences, documents)
    if idx.size < firsts.start + 8 * documents:
        raise _damaged(idx, "it ends early")
    dtype = np.dtype(_MEGATRON_TYPES[kind])
    tokens = 0
    if sequences:
        (last,) = access.read([Span(idx, offsets.start - 4, offsets.start)])
        before = int(offsets.take(np.array([sequences - 1]), access)[0]) // dtype.itemsize
        tokens = before + int.from_bytes(last, "little")
    return TokenFile(0, tokens, dtype, MegatronIndex(offsets, firsts))


def _damaged(idx: File, cause: str) -> FormatError:
    return FormatError(f"cannot read {idx.url}: {cause}. Copy it again, or write it again.")
