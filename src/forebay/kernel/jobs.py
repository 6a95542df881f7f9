"""Give the kernel its work. Where it is missing or turned off, it refuses all of it."""

import os
from collections.abc import Sequence
from typing import Any, NamedTuple

from numpy.typing import NDArray

try:
    from forebay.kernel import _native
except ImportError:
    _native = None  # type: ignore[assignment]

FILTERS = {"bilinear": 1, "bicubic": 2, "lanczos": 3}  # Each by its radius.
NO_RESIZE = 0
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
    return _native.run(tuple(jobs), os.environ.get("FOREBAY_KERNEL") == "portable")
