"""How MDS, LitData and beton files encode one value. Each function takes its bytes."""

import json
import math
import struct
from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from forebay._errors import FormatError
from forebay._mapping import Buffer
from forebay.fetch.ranged import records
from forebay.order.hashing import Indices

# What these functions raise for bytes that are damaged.
DAMAGE = (ArithmeticError, LookupError, RecursionError, ValueError, struct.error)
_NOT_RGB = ("CMYK", "YCbCr", "LAB", "HSV")  # As bare bands, these would pass for RGB or RGBA.


class Encoding(NamedTuple):
    """How one column's values are stored, and how to decode one."""

    name: str
    decode: Callable[[Any], Any] | None = None  # None for bytes that stay as they are.
    late: bool = False  # Whether decoding is left to the workers.
    # The type and shape of a number, or of an array of fixed shape. Both are gathered in bulk.
    dtype: np.dtype[Any] | None = None
    shape: tuple[int, ...] = ()
    # Which of a shard's row's fields hold the column. Unless there is one, `decode` takes a tuple.
    places: tuple[int, ...] = ()

    @property
    def size(self) -> int | None:
        return None if self.dtype is None else self.dtype.itemsize * math.prod(self.shape)

    @property
    def stays_bytes(self) -> bool:
        """Whether a value is one run of bytes until it reaches a worker."""
        return len(self.places) == 1 and self.dtype is None and (self.late or not self.decode)

    def gather(self, data: Buffer, starts: Indices) -> NDArray[Any]:
        """The numbers, or arrays of fixed shape, that begin at `starts`."""
        found = gather(data, starts, self.size or 0)
        return found.view(np.dtype(self.dtype)).reshape(len(starts), *self.shape)

    def value(self, data: bytes) -> Any:
        if self.dtype is not None:
            found = array(self.dtype, self.shape, data)
            return found if self.shape else found.item()
        return data if self.decode is None else self.decode(data)


def unknown(url: str, column: str, encoding: object) -> FormatError:
    return FormatError(
        f"{url} stores {column!r} in an unknown encoding, {encoding!r}. Leave it out with columns=."
    )


def refusal(url: str, column: str) -> FormatError:
    return FormatError(
        f"{url} stores {column!r} as pickles, and loading a pickle can run any code. Leave it out "
        "with columns=, or pass allow_pickle=True if you trust whoever wrote the files."
    )


def array(dtype: np.dtype[Any], shape: Sequence[int], data: bytes, at: int = 0) -> NDArray[Any]:
    """The array that fills `data` from `at` on."""
    return np.frombuffer(data, dtype, offset=at).reshape(shape).copy()


def gather(data: Buffer, starts: Indices, size: int) -> Buffer:
    """A copy of the `size` bytes at each of `starts`, one row each."""
    if not len(starts) or not size:
        return np.empty((len(starts), size), np.uint8)
    return records(data, size)[starts].view(np.uint8).reshape(len(starts), size)


def json_text(data: bytes) -> Any:
    return json.loads(data.decode())


def pixels(data: bytes) -> NDArray[Any]:
    """A Pillow image's size, mode and raw pixels, as (C, H, W) with the channels last in memory."""
    from PIL import Image

    width, height, length = struct.unpack_from("<3I", data)
    mode = data[12 : 12 + length].decode()
    if width * height > 8 * len(data):
        raise ValueError(f"{len(data)} bytes cannot hold {width} x {height} pixels")
    image = Image.frombytes(mode, (width, height), data[12 + length :])
    found = np.array(image.convert("RGB") if mode in _NOT_RGB else image)
    return np.atleast_3d(found).transpose(2, 0, 1)


def several(each: Callable[[bytes], Any], at: int, data: bytes) -> list[Any]:
    """Decode a list that is stored from `at` on as a count, the items' sizes, and the items."""
    (count,) = struct.unpack_from("<I", data, at)
    sizes = np.frombuffer(data, "<u4", count, at + 4).tolist()
    edges = list(accumulate(sizes, initial=at + 4 + 4 * count))
    if edges[-1] != len(data):
        raise ValueError("the sizes of its items do not add up")
    return [each(data[start:stop]) for start, stop in pairwise(edges)]
