"""Resize, cut and flip pixels. This is the one resizer, for every format, type and output."""

import functools
import importlib.util
import threading
from typing import Any, TypeAlias

import numpy as np

from forebay.decoders.geometry import Box
from forebay.decoders.picture import TURNS, Pixels
from forebay.kernel.jobs import FILTERS, KernelJob, has_kernel, run_jobs

Area: TypeAlias = tuple[float, float, float, float]  # Left, top, width, height.

MIRROR_PIXELS = 1 << 16  # This many are mirrored at a time, to stay in the CPU's cache.
# Resizing across costs three times as much as down, and the resizer does it last. Under this share
# of the result's rows, it pays to do it first in a call of its own. The kernel keeps to the same
# order, since it shows in the pixels.
WIDEN_FIRST_BELOW = 0.8
_FILTERS = {"bilinear": "bilinear", "bicubic": "catmull_rom", "lanczos": "lanczos3"}

_thread = threading.local()  # The resizer and its buffers, kept while images come out at one size.


def resize(source: Pixels, area: Area, size: tuple[int, int], interpolation: str) -> Pixels:
    """Resize an area, whose edges may be within pixels. The filter sees what lies around it."""
    if interpolation == "nearest" or source.dtype == bool:
        rows = _centres(area[1], area[3], size[1])
        columns = _centres(area[0], area[2], size[0])
        return source.take(rows, 0, mode="clip").take(columns, 1, mode="clip")
    convolve = _resize_kernel if has_kernel() and source.dtype == np.uint8 else _resize_library
    if source.dtype == np.uint8 and source.shape[2] in (1, 3):
        return convolve(source, area, size, interpolation)
    # Band by band, so that a fourth band is never taken for transparency.
    working = np.uint8 if source.dtype == np.uint8 else np.float32
    bands = [source[:, :, [band]].astype(working) for band in range(source.shape[2])]
    result = np.concatenate([convolve(band, area, size, interpolation) for band in bands], 2)
    if source.dtype.kind in "iu" and working is np.float32:
        limits = np.iinfo(source.dtype)
        result = np.rint(result, dtype=np.float64).clip(
            limits.min, np.nextafter(limits.max + 1.0, 0)
        )
    return result.astype(source.dtype, copy=False)


def _centres(start: float, length: float, count: int) -> Pixels:
    """The pixel under the centre of each new one, summed as Pillow does so that ties fall alike."""
    steps = np.full(count, round(length, 9) / count)
    steps[0] = start + steps[0] / 2
    return steps.cumsum().astype(np.intp)


def copy_into(target: Pixels, pixels: Pixels, flip: bool) -> None:
    """Copy the pixels, mirrored if `flip`, into the contiguous `target`."""
    height, width, bands = pixels.shape
    if flip:
        pixels = pixels[:, ::-1]
    if pixels.strides[1:] == (-3, 1) and bands == 3 and not width % 8:
        _mirror_rgb(target.reshape(height, -1), pixels[:, ::-1].reshape(height, -1))
    elif pixels.strides[1] != bands * pixels.itemsize and bands <= 4:
        for band in range(bands):  # Four times as fast as all bands at once.
            target[:, :, band] = pixels[:, :, band]
    else:
        target[...] = pixels


def _mirror_rgb(target: Pixels, rows: Pixels) -> None:
    """Reverse each row's bytes, eight at a time, then swap red and blue back."""
    target.view("<u8")[...] = rows.view(">u8")[:, ::-1]
    flat = target.reshape(-1)
    for start in range(0, len(flat), len(reds := _reds())):
        part = flat[start : start + len(reds)]
        difference = part[:-2] ^ part[2:]
        difference &= reds[: len(difference)]
        part[:-2] ^= difference
        part[2:] ^= difference


@functools.cache
def _reds() -> Pixels:
    return np.tile(np.array([255, 0, 0], np.uint8), MIRROR_PIXELS)


def cut_padded(pixels: Pixels, box: Box, fill: int = 0) -> Pixels:
    left, top, width, height = box
    inside = pixels[max(top, 0) : max(top + height, 0), max(left, 0) : max(left + width, 0)]
    if inside.shape[:2] == (height, width):
        return inside
    padded = np.full((height, width, pixels.shape[2]), fill, pixels.dtype)
    padded[max(-top, 0) :, max(-left, 0) :][: inside.shape[0], : inside.shape[1]] = inside
    return padded


def _resize_kernel(source: Pixels, area: Area, size: tuple[int, int], interpolation: str) -> Pixels:
    out = np.empty((size[1], size[0], source.shape[2]), np.uint8)
    job = KernelJob(
        source, b"", 1, (0, 0, 0, 0), TURNS[1], area, FILTERS[interpolation], False, out
    )
    return _resize_library(source, area, size, interpolation) if None in run_jobs([job]) else out


def _resize_library(
    source: Pixels, area: Area, size: tuple[int, int], interpolation: str
) -> Pixels:
    left = max(area[0], 0.0)
    top = max(area[1], 0.0)
    area = (  # The area must not pass the edge, even by a rounding error.
        left,
        top,
        min(area[2], (source.shape[1] - left) * (1 - 1e-12)),
        min(area[3], (source.shape[0] - top) * (1 - 1e-12)),
    )
    return (_resize_simd if _simd() else _resize_pillow)(source, area, size, interpolation)


@functools.cache
def _simd() -> Any:
    """cykooz.resizer, which is four times as fast as Pillow but has no wheel for Linux on Arm."""
    if importlib.util.find_spec("cykooz_resizer") is None:
        return None
    import cykooz_resizer

    return cykooz_resizer


def _resize_simd(source: Pixels, area: Area, size: tuple[int, int], interpolation: str) -> Pixels:
    simd = _simd()
    (height, width, bands) = source.shape
    kind = simd.PixelType["F32" if source.dtype == np.float32 else "U8x3" if bands == 3 else "U8"]
    if getattr(_thread, "job", None) != (job := (kind, size, interpolation)):
        algorithm = simd.ResizeAlg.convolution(simd.FilterType[_FILTERS[interpolation]])
        options = simd.ResizeOptions(algorithm, use_alpha=False)
        _thread.job = job
        _thread.tools = (simd.Resizer(), options, simd.ImageData(*size, kind))
    resizer, options, target = _thread.tools
    image = simd.ImageData(width, height, kind, source.tobytes())
    if height < WIDEN_FIRST_BELOW * size[1]:
        options.crop_box = simd.CropBox(area[0], 0, area[2], height)
        resizer.resize(image, image := simd.ImageData(size[0], height, kind), options)
        area = (0, area[1], size[0], area[3])
    options.crop_box = simd.CropBox(*area)
    resizer.resize(image, target, options)
    return np.frombuffer(target.get_buffer(), source.dtype).reshape(size[1], size[0], bands)


def _resize_pillow(source: Pixels, area: Area, size: tuple[int, int], interpolation: str) -> Pixels:
    from PIL import Image

    image = Image.fromarray(source if source.shape[2] == 3 else source[:, :, 0])
    box = (area[0], area[1], area[0] + area[2], area[1] + area[3])
    resized = image.resize(size, Image.Resampling[interpolation.upper()], box)
    return np.asarray(resized).reshape(size[1], size[0], -1)
