"""Give the kernel its work. Where it is missing or turned off, it refuses all of it."""

import os
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

try:
    from forebay.kernel import _native
except ImportError:
    _native = None  # type: ignore[assignment]

FILTERS = {"bilinear": 1, "bicubic": 2, "lanczos": 3}  # Each by its radius.
NO_RESIZE = 0
SUM_GREYS, SATURATE, TURN_HUE = range(3)  # What `adjust` can do.
INTEGER = 1  # The kinds of field that `parse_numbers` reads. It passes over those of kind 0.
FLOAT = 2
NO_VALUE = 0x7FF8000000000000  # The bits that it gives a missing value, which are NaN's.
_LOSS = "so JPEGs are decoded whole, which takes two to three times the CPU"


class KernelJob(NamedTuple):
    """One crop to make. The fields are applied in this order."""

    source: bytes | NDArray[Any]  # A JPEG, or all of an array of bytes with one or three bands.
    entry_points: bytes  # A JPEG's, or none if they are yet to be found.
    scale: int  # A JPEG is decoded at 1/scale,
    box: tuple[int, int, int, int]  # and only this left, top, width and height of that.
    turn: tuple[bool, bool, bool]  # Whether to transpose, mirror and invert.
    area: tuple[float, float, float, float]  # What is resized, if anything is.
    filter: int  # One of `FILTERS`, or `NO_RESIZE`.
    flip: bool
    out: NDArray[Any]  # Contiguous bytes: height, width, and one or three bands.


def has_kernel() -> bool:
    return _native is not None and os.environ.get("FOREBAY_KERNEL") != "0"


def kernel_advice() -> str | None:
    """What is being lost without the kernel, and how to get it. None if it is in use."""
    if _native is None:
        return (
            f"Forebay's C kernel was not built, {_LOSS}: install a C compiler and Python's "
            "headers, and then install Forebay again with pip's --no-cache-dir."
        )
    return None if has_kernel() else f"FOREBAY_KERNEL=0 turns the C kernel off, {_LOSS}: unset it."


def jpeg_header(data: bytes) -> tuple[int, int, int, bytes] | None:
    """The width, height, bands and EXIF of a JPEG that the kernel takes."""
    return _native.header(data) if has_kernel() else None


def run_jobs(jobs: Sequence[KernelJob]) -> Sequence[bytes | None]:
    """Run them without the GIL. Each gives None if it was refused, or any entry points it found."""
    if not has_kernel():
        return [None] * len(jobs)
    return _native.run(tuple(jobs), _is_portable())


def adjust(pixels: NDArray[np.uint8], adjustment: int, amount: float = 0) -> int | None:
    """Change contiguous RGB pixels in place, or sum their greys. None means no kernel."""
    return _native.adjust(pixels, adjustment, amount, _is_portable()) if has_kernel() else None


def look_up(pixels: NDArray[np.uint8], tables: NDArray[Any], out: NDArray[Any]) -> None:
    """Write each byte's entry in its band's table. Without the kernel, NumPy does."""
    if has_kernel():
        _native.look_up(pixels, tables.tobytes(), tables.itemsize, out)
    else:
        for band, table in enumerate(tables):
            out[:, :, band] = table.take(pixels[:, :, band])


def blur(
    pixels: NDArray[np.uint8], across: NDArray[np.uint16], down: NDArray[np.uint16]
) -> NDArray[np.uint8] | None:
    """A blurred copy of contiguous pixels, by the weights that c/adjust.h describes."""
    out = np.empty_like(pixels)
    weights = across.tobytes(), down.tobytes()
    return out if has_kernel() and _native.blur(pixels, *weights, out, _is_portable()) else None


def parse_numbers(
    text: bytes,
    marks: tuple[str, str, str | None],
    fields: NDArray[np.intc],
    missing: bytes,
    out: NDArray[np.uint64],
) -> bool | None:
    """Fill `out` from CSV rows, and tell whether an integer is missing. None means refused.

    `marks` are the delimiter, the decimal mark and the quote. `fields` has each field's kind and
    its column in `out`. c/numbers.h tells the rest.
    """
    if not has_kernel():
        return None
    delimiter, decimal, quote = (ord(mark) if mark else -1 for mark in marks)
    return _native.parse_numbers(text, delimiter, decimal, quote, fields.tobytes(), missing, out)


def gather_records(
    source: NDArray[np.uint8], offsets: NDArray[np.int64], size: int
) -> NDArray[np.void] | None:
    """The `size` bytes at each of these offsets. None means no kernel, or one out of bounds."""
    if not has_kernel():
        return None
    out = np.empty(len(offsets), f"V{size}")
    return out if _native.gather(source, np.ascontiguousarray(offsets, np.int64), out) else None


def copy_ranges(
    source: NDArray[np.uint8], starts: NDArray[np.int64], stops: NDArray[np.int64]
) -> list[bytes]:
    """A copy of each range. Without the kernel, Python makes them."""
    if has_kernel():
        return _native.copies(source, np.array([starts, stops], np.int64).tobytes())
    view = source.data
    return [view[a:b].tobytes() for a, b in zip(starts.tolist(), stops.tolist(), strict=True)]


def _is_portable() -> bool:
    return os.environ.get("FOREBAY_KERNEL") == "portable"
