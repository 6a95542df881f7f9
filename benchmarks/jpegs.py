"""Synthetic JPEGs with the sizes and encodings of 1,000 real ImageNet-like photos.

Those have a mean of 110 KB and 0.2 megapixels, and their 10th, 50th, 90th and 99th percentiles are
25, 107, 188 and 374 KB. None is progressive or has restart markers, and one has an EXIF turn.
"""

from __future__ import annotations

import io
from typing import Any

import numpy as np
from PIL import Image, ImageFile

# Each kind's share, Pillow's subsampling (None for grey), and its lowest and highest quality.
ENCODINGS = [
    (0.65, 0, 96, 96),
    (0.11, 0, 85, 95),
    (0.205, 2, 75, 85),
    (0.023, None, 90, 96),
    (0.012, 1, 85, 95),
]
# Each size's share, and its shortest and longest longer side.
SIZES = [(0.70, 500, 500), (0.11, 120, 399), (0.182, 400, 700), (0.008, 1200, 1800)]
DETAIL = 1.1  # It gives the files their real sizes.
NOTES_BYTES = 2000  # The mean of the colour profiles and the like in a header.


def picture(rng: np.random.Generator, width: int, height: int, detail: float = 1) -> Image.Image:
    """Noise with detail at every scale, so that it compresses about as a photograph does."""
    total = np.zeros((height, width, 3), np.float32)
    for cell, weight in ((96, 0.9), (24, 0.5), (6, 0.3 * detail), (2, 0.12 * detail)):
        coarse = rng.integers(0, 256, (height // cell + 2, width // cell + 2, 3), np.uint8)
        smooth = Image.fromarray(coarse).resize((width, height), Image.Resampling.BILINEAR)
        total += weight * (np.asarray(smooth, np.float32) - 128)
    return Image.fromarray(np.clip(total + 128, 0, 255).astype(np.uint8))


def jpeg(image: Image.Image, quality: int, subsampling: int, **options: Any) -> bytes:
    ImageFile.MAXBLOCK = 16 << 20  # An optimised file must fit this buffer.
    buffer = io.BytesIO()
    image.save(buffer, "JPEG", quality=quality, subsampling=subsampling, **options)
    return buffer.getvalue()


def turned() -> Image.Exif:
    """As a phone that is held upright writes it."""
    exif = Image.Exif()
    exif[0x0112] = 6
    return exif


def draw(rng: np.random.Generator, kinds: list[Any]) -> Any:
    return kinds[rng.choice(len(kinds), p=[kind[0] for kind in kinds])][1:]


def photo(number: int) -> bytes:
    """One of 1,000."""
    rng = np.random.default_rng(number)
    shortest, longest = draw(rng, SIZES)
    longer = int(rng.integers(shortest, longest + 1))
    size = [longer, round(longer * rng.choice([3 / 4, 3 / 4, 2 / 3]))]
    width, height = size[::-1] if rng.random() < 0.25 else size
    image = picture(rng, width, height, DETAIL * rng.lognormal(0, 0.45))
    subsampling, lowest, highest = draw(rng, ENCODINGS)
    return jpeg(
        image.convert("L") if subsampling is None else image,
        int(rng.integers(lowest, highest + 1)),
        subsampling or 0,
        optimize=rng.random() < 0.96,
        comment=bytes(int(rng.exponential(NOTES_BYTES))),
        exif=turned() if number == 999 else b"",
    )


def large_photo(number: int) -> bytes:
    """12 megapixels in about 3.6 MB, as from a phone. One in four is turned."""
    image = picture(np.random.default_rng(number), 4000, 3000)
    return jpeg(image, 92, 2, exif=turned() if number % 4 == 3 else b"")
