"""An image whose size is known and whose pixels are decoded on demand, and its orientation."""

import math
import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from numbers import Real
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from forebay._errors import ForebayError, UsageError
from forebay.decoders.geometry import Box
from forebay.kernel.jobs import has_kernel

Pixels: TypeAlias = NDArray[Any]  # Height, width, bands.
Scale: TypeAlias = tuple[float, float]  # The stored values that become 0 and 255.
Turn: TypeAlias = tuple[bool, bool, bool]  # One of `TURNS`.

MODES = ("RGB", "L", None)
MAX_PIXELS = 500_000_000  # 1.5 GB as RGB: above any camera, below what a worker can survive.
_ORIENTATION_TAG = 0x0112
# For each EXIF orientation, what stands the stored pixels upright: transpose, then mirror
# left to right, then mirror top to bottom.
TURNS = {
    1: (False, False, False),
    2: (False, True, False),
    3: (False, True, True),
    4: (False, False, True),
    5: (True, False, False),
    6: (True, True, False),
    7: (True, True, True),
    8: (True, False, True),
}


@dataclass(frozen=True)
class ImageOptions:
    """How a column's images are to be decoded."""

    mode: str | None = "RGB"
    exif: bool = True
    max_pixels: int = MAX_PIXELS
    resizes: bool = True  # If not, a pyramid's levels are not worth the requests to find them.
    scale: Scale | None = None  # For images of more than 8 bits, where the user has stated it.
    stored_name = "ImageOptions"

    @classmethod
    def parse(cls, mode: Any, exif: bool, max_pixels: int) -> "ImageOptions":
        """From a user's `mode`: one of `MODES`, or a tuple such as ("RGB", 0, 4095)."""
        if not isinstance(mode, list | tuple):
            if mode in MODES:
                return cls(mode, exif, max_pixels)
        elif len(mode) == 3 and mode[0] in ("RGB", "L"):
            name, black, white = mode
            finite = all(isinstance(end, Real) and math.isfinite(end) for end in (black, white))
            if finite and black < white:
                return cls(name, exif, max_pixels, scale=(float(black), float(white)))
        raise UsageError(
            f"mode is {mode!r}. Choose one of {MODES}, or add the stored values of black and "
            'white, as in ("RGB", 0, 4095).'
        )

    @property
    def signature(self) -> str:
        """This text is in the names of cache entries, so changing it makes them all again."""
        scale = "" if self.scale is None else f", scale={self.scale}"
        return (
            f"Options(mode={self.mode!r}, exif={self.exif!r}, max_pixels={self.max_pixels!r}, "
            f"resizes={self.resizes!r}{scale})"
        )

    def check(self, width: int, height: int, bands: int = 1) -> None:
        """Call this before making room for that many pixels. Four bands count as one pixel."""
        if width * height * -(-bands // 4) > self.max_pixels:
            raise ValueError(
                f"{width} x {height} pixels{f' of {bands} bands' * (bands > 4)} are more than the "
                f"limit of {self.max_pixels:,} (raise max_pixels= if the image is genuine)"
            )


AS_STORED = ImageOptions(mode=None, exif=False)
MASK_OPTIONS = ImageOptions(mode=None, resizes=False)


class Picture:
    """An opened image. Its sizes and boxes are as stored, before it is turned upright.

    A damaged image raises a `ValueError`.
    """

    width: int
    height: int
    orientation = 1
    has_exif = False  # If so, an orientation of 1 is the camera's word, not just a lack of one.
    indexed = False  # Whether `read` gives a palette's indices, which must never be blended.
    kernel_bands = 0  # The bands of its result, if the kernel can make that from `kernel_source`.

    @property
    def upright_size(self) -> tuple[int, int]:
        return (self.height, self.width) if self.orientation > 4 else (self.width, self.height)

    def reduction(self, most: float) -> tuple[float, float]:
        """The greatest cheap reduction that is at most `most`, across and down."""
        return 1, 1

    def read(self, boxes: Sequence[Box], reduction: tuple[float, float]) -> list[Pixels]:
        """These parts of the reduced image. They may be overwritten by the thread's next read."""
        raise NotImplementedError

    def kernel_source(self, box: Box) -> tuple[bytes | Pixels, bytes]:
        """A `KernelJob`'s source and entry points."""
        raise NotImplementedError

    def note_results(self, results: Sequence[bytes | None]) -> bool:
        """Take what its jobs gave, and say whether all were done. If not, it gives no more jobs."""
        if None in results:
            self.kernel_bands = 0
        return None not in results


class Decoded(Picture):
    """A picture whose pixels are already in memory."""

    def __init__(self, pixels: Pixels) -> None:
        self.pixels = pixels
        self.height, self.width = pixels.shape[:2]
        if pixels.dtype == np.uint8 and pixels.shape[2] in (1, 3) and has_kernel():
            self.kernel_bands = pixels.shape[2]

    def read(self, boxes: Sequence[Box], reduction: tuple[float, float]) -> list[Pixels]:
        return cut(self.pixels, boxes)

    def kernel_source(self, box: Box) -> tuple[Pixels, bytes]:
        return cut(self.pixels, [box])[0], b""


def cut(pixels: Pixels, boxes: Sequence[Box]) -> list[Pixels]:
    return [pixels[top : top + height, left : left + width] for left, top, width, height in boxes]


def upright(pixels: Pixels, orientation: int) -> Pixels:
    transposed, mirrored, inverted = TURNS[orientation]
    turned = pixels.swapaxes(0, 1) if transposed else pixels
    return turned[:: -1 if inverted else 1, :: -1 if mirrored else 1]


def exif_orientation(exif: bytes) -> int:
    """1 where there is none, or the EXIF data are garbage."""
    exif = exif.removeprefix(b"Exif\0\0")
    order = "<" if exif.startswith(b"II") else ">"
    try:
        (start,) = struct.unpack_from(order + "I", exif, 4)
        (tags,) = struct.unpack_from(order + "H", exif, start)
        for at in range(start + 2, start + 2 + 12 * tags, 12):
            tag, kind = struct.unpack_from(order + "HH", exif, at)
            if tag == _ORIENTATION_TAG:
                (value,) = struct.unpack_from(order + ("I" if kind == 4 else "H"), exif, at + 8)
                return int(value) if value in TURNS else 1
    except struct.error:
        pass
    return 1


@contextmanager
def decoding() -> Iterator[None]:
    """For calls into decoders, which meet a damaged file with exceptions of every type."""
    try:
        yield
    except (ForebayError, MemoryError, ValueError):
        raise
    except Exception as error:
        raise ValueError(str(error) or f"it is damaged ({type(error).__name__})") from error
