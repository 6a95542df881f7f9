"""Turn stored bands of any type into 8-bit RGB or grey, on one scale for all images."""

import numpy as np

from forebay.decoders.picture import Pixels, Scale

OVERSHOOT = 0.05  # How far floats may pass 0 or 1, as they do after sharpening or resampling.
SCALE_ADVICE = (
    'State them, as in mode=("RGB", 0, 4095) for 12 bits or mode=("RGB", 0, 65535) for 16, or '
    "keep the stored values with mode=None."
)
_LUMA = np.array([19595, 38470, 7471], np.uint32)  # ITU-R 601 in 65,536ths, as Pillow has it.


class UnknownScale(ValueError):
    """An image's values do not fit its type's range, so only the user knows which one is white."""

    def __init__(self, pixels: Pixels) -> None:
        finite = pixels[np.isfinite(pixels)]
        super().__init__(
            f"it holds {pixels.dtype} values from {finite.min():g} to {finite.max():g}, and does "
            "not say which values are black and white"
        )


def colour_bands(pixels: Pixels) -> Pixels:
    """The grey or RGB bands, without transparency and further bands."""
    return pixels[:, :, : 1 if pixels.shape[2] < 3 else 3]


def is_dim(pixels: Pixels) -> bool:
    """Whether wide integers use under a quarter of their range, and so would lose their detail.

    Cameras of 10 to 14 bits write such values to 16-bit files.
    """
    if pixels.dtype.kind not in "iu" or pixels.itemsize == 1 or is_bright(pixels):
        return False
    # Bytes that were widened, by shifting or by repeating them, come back exactly.
    shifted = 1 << 8 * (pixels.itemsize - 1)
    repeated = ((1 << 8 * pixels.itemsize) - 1) // 255
    return bool((pixels % shifted).any() and (pixels % repeated).any())


def is_bright(pixels: Pixels) -> bool:
    """Whether integers reach a quarter of their type's range."""
    return max(int(pixels.max()), -int(pixels.min())) >= 1 << 8 * pixels.itemsize - 2


def check_scale(pixels: Pixels) -> None:
    """Raise `UnknownScale` unless the type's own range suits this whole image."""
    if pixels.dtype.kind == "f":
        finite = np.isfinite(pixels)
        low = float(pixels.min(where=finite, initial=0))
        high = float(pixels.max(where=finite, initial=0))
        if low < -OVERSHOOT or high > 1 + OVERSHOOT or 0 < high < 1 / 255:
            raise UnknownScale(pixels)
    elif is_dim(pixels):
        raise UnknownScale(pixels)


def to_bytes(pixels: Pixels, bits: int = 0, scale: Scale | None = None) -> Pixels:
    """Spread the range of `bits`, or of the type, over 0 to 255. That of floats is 0 to 1.

    `scale` takes its place for values of more than 8 bits. What lies outside the range is clipped.
    """
    if pixels.dtype == bool:
        return pixels.astype(np.uint8) * np.uint8(255)
    if pixels.dtype.kind == "f" or (scale is not None and pixels.itemsize > 1):
        low, high = scale or (0, 1)
        values = pixels.astype(np.result_type(pixels, np.float32)).clip(low, high)
        return np.asarray(np.rint(np.nan_to_num((values - low) * (255 / (high - low)))), np.uint8)
    bits = bits or 8 * pixels.itemsize
    if bits < 8:
        return (pixels.astype(np.uint16) * 255 // ((1 << bits) - 1)).astype(np.uint8)
    top = (pixels >> bits - 8 if bits > 8 else pixels).astype(np.uint8, copy=False)
    return top ^ np.uint8(128) if pixels.dtype.kind == "i" else top


def to_mode(pixels: Pixels, mode: str) -> Pixels:
    """Convert 8-bit grey or RGB to `mode`. Further bands, such as transparency, are dropped."""
    pixels = colour_bands(pixels)
    if pixels.shape[2] == 1:
        return pixels if mode == "L" else pixels.repeat(3, 2)
    if mode == "L":
        return ((pixels @ _LUMA + 0x8000) >> 16).astype(np.uint8)[:, :, None]
    return pixels


def from_inks(pixels: Pixels) -> Pixels:
    """8-bit CMYK as RGB."""
    paper = 255 - pixels.astype(np.uint16)
    return ((paper[:, :, :3] * paper[:, :, 3:4] + 127) // 255).astype(np.uint8)
