"""Turn stored bands of any type into 8-bit RGB or grey, by scaling and never by clipping."""

import numpy as np

from forebay.images.picture import Pixels

_LUMA = np.array([19595, 38470, 7471], np.uint32)  # ITU-R 601 in 65,536ths, as Pillow has it.


def to_bytes(pixels: Pixels, bits: int = 0) -> Pixels:
    """Spread the range of `bits`, or of the type, over 0 to 255.

    Floats have no range: theirs is 0 to 1, widened to take in every finite value.
    """
    if pixels.dtype == bool:
        return pixels.astype(np.uint8) * np.uint8(255)
    if pixels.dtype.kind == "f":
        finite = np.isfinite(pixels)
        low, high = (
            float(pixels.min(where=finite, initial=0)),
            float(pixels.max(where=finite, initial=1)),
        )
        scaled = (pixels.astype(np.result_type(pixels, np.float32)) - low) * (255 / (high - low))
        return np.asarray(np.rint(np.nan_to_num(scaled, posinf=255, neginf=0)), np.uint8)
    bits = bits or 8 * pixels.itemsize
    if bits < 8:
        return (pixels.astype(np.uint16) * 255 // ((1 << bits) - 1)).astype(np.uint8)
    top = (pixels >> bits - 8 if bits > 8 else pixels).astype(np.uint8, copy=False)
    return top ^ np.uint8(128) if pixels.dtype.kind == "i" else top


def to_mode(pixels: Pixels, mode: str) -> Pixels:
    """From 8-bit grey or RGB. Further bands, such as transparency, are dropped."""
    if pixels.shape[2] < 3:
        return pixels[:, :, :1] if mode == "L" else pixels[:, :, :1].repeat(3, 2)
    if mode == "L":
        return ((pixels[:, :, :3] @ _LUMA + 0x8000) >> 16).astype(np.uint8)[:, :, None]
    return pixels[:, :, :3]


def from_inks(pixels: Pixels) -> Pixels:
    """8-bit CMYK as RGB."""
    paper = 255 - pixels.astype(np.uint16)
    return ((paper[:, :, :3] * paper[:, :, 3:4] + 127) // 255).astype(np.uint8)
