"""Operations on contiguous grey or RGB bytes, with the results of Pillow's. Most work in place."""

import math
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from forebay.decoders.colour import to_mode
from forebay.decoders.picture import Pixels
from forebay.kernel import jobs as kernel

if TYPE_CHECKING:
    from PIL.Image import Image

LEVELS = np.arange(256, dtype=np.float32)
_BELL_SUM = 1 << 15
_FINE_BITS = 7  # Between a blur's passes, a value keeps so many more bits.


def by_pillow(pixels: Pixels, change: Callable[["Image"], "Image"]) -> Pixels:
    from forebay.decoders.pillow import to_pillow

    return np.array(change(to_pillow(pixels))).reshape(pixels.shape)


def brighten(pixels: Pixels, factor: float) -> Pixels:
    return _spread_from(0, pixels, factor)


def stretch_contrast(pixels: Pixels, factor: float) -> Pixels:
    total = kernel.adjust(pixels, kernel.SUM_GREYS) if pixels.shape[2] == 3 else None
    if total is None:
        total = int(to_mode(pixels, "L").sum())
    return _spread_from(int(total / (pixels.shape[0] * pixels.shape[1]) + 0.5), pixels, factor)


def saturate(pixels: Pixels, factor: float) -> Pixels:
    """A factor of 0 makes them grey."""
    if pixels.shape[2] == 1 or kernel.adjust(pixels, kernel.SATURATE, factor) is not None:
        return pixels
    from PIL.ImageEnhance import Color

    return by_pillow(pixels, lambda image: Color(image).enhance(factor))


def turn_hue(pixels: Pixels, turns: float) -> Pixels:
    steps = int(turns * 255) % 256
    if pixels.shape[2] == 1 or kernel.adjust(pixels, kernel.TURN_HUE, steps) is not None:
        return pixels
    table = [*np.roll(LEVELS, -steps), *LEVELS, *LEVELS]
    return by_pillow(pixels, lambda image: image.convert("HSV").point(table).convert("RGB"))


def sharpen(pixels: Pixels, factor: float) -> Pixels:
    from PIL.ImageEnhance import Sharpness

    return by_pillow(pixels, lambda image: Sharpness(image).enhance(factor))


def solarize(pixels: Pixels, threshold: float) -> Pixels:
    return _mapped(pixels, np.where(math.ceil(threshold) > LEVELS, LEVELS, 255 - LEVELS))


def posterize(pixels: Pixels, bits: float) -> Pixels:
    pixels &= 255 << 8 - int(bits) & 255
    return pixels


def blur(pixels: Pixels, kernel_size: tuple[int, int], sigma: float) -> Pixels:
    """A Gaussian blur with mirrored edges, in whole numbers so that every machine agrees."""
    height, width, _ = pixels.shape
    if kernel_size[0] // 2 >= width or kernel_size[1] // 2 >= height:
        raise ValueError(
            f"at {width} x {height} pixels it is too small for a blur of {kernel_size} pixels"
        )
    across, down = (_bell(size // 2, sigma) for size in kernel_size)
    if (blurred := kernel.blur(pixels, across, down)) is not None:
        return blurred
    fine = _blur_rows(pixels, down) * (1 << _FINE_BITS) // _BELL_SUM
    sums = _blur_rows(fine.swapaxes(0, 1), across).swapaxes(0, 1)
    whole = _BELL_SUM << _FINE_BITS
    return np.ascontiguousarray((sums + whole // 2) // whole, np.uint8)


def _bell(radius: int, sigma: float) -> NDArray[np.uint16]:
    """The weights from the middle outwards, as far as they are not zero."""
    sides = [math.exp(-((distance / sigma) ** 2) / 2) for distance in range(1, radius + 1)]
    scale = _BELL_SUM / (1 + 2 * sum(sides))
    weights = [weight for side in sides if (weight := round(side * scale))]
    return np.array([_BELL_SUM - 2 * sum(weights), *weights], np.uint16)


def _blur_rows(pixels: Pixels, bell: NDArray[np.uint16]) -> Pixels:
    radius = len(bell) - 1
    padded = np.pad(pixels, [(radius, radius), (0, 0), (0, 0)], "reflect").astype(np.uint32)
    sums = np.zeros(pixels.shape, np.uint32)
    for top in range(2 * radius + 1):
        sums += padded[top : top + len(pixels)] * bell[abs(top - radius)]
    return sums


def _spread_from(level: int, pixels: Pixels, factor: float) -> Pixels:
    return _mapped(pixels, (level + np.float32(factor) * (LEVELS - level)).clip(0, 255))


def _mapped(pixels: Pixels, table: NDArray[np.float32]) -> Pixels:
    values = pixels.reshape(1, -1, 1)
    kernel.look_up(values, table.astype(np.uint8)[None], values)
    return pixels
