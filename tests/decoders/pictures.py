"""Images to test with, and the ways to decode them."""

import io
import math

import numpy as np
from PIL import Image

import forebay as fb


def photo(width=200, height=150, seed=0):
    """Smooth colours with some fine detail, as (H, W, 3)."""
    rng, total = np.random.default_rng(seed), np.zeros((height, width, 3))
    for cell, weight in ((40, 0.9), (10, 0.4), (3, 0.15)):
        coarse = rng.integers(0, 256, (height // cell + 2, width // cell + 2, 3), np.uint8)
        smooth = Image.fromarray(coarse).resize((width, height), Image.Resampling.BILINEAR)
        total += weight * (np.asarray(smooth) - 128.0)
    return np.clip(total + 128, 0, 255).astype(np.uint8)


def coordinates(width, height):
    """An image whose red is each pixel's column and whose green is its row."""
    rows, columns = np.indices((height, width))
    return np.dstack([columns, rows, 0 * rows]).astype(np.uint8)


def encode(image, format="PNG", **options):
    stream = io.BytesIO()
    image = Image.fromarray(image) if isinstance(image, np.ndarray) else image
    image.save(stream, format, **options)
    return stream.getvalue()


def pillow(data, mode="RGB"):
    return np.asarray(Image.open(io.BytesIO(data)).convert(mode))


def last(image):
    """(..., C, H, W) as (..., H, W, C)."""
    return np.moveaxis(np.asarray(image), -3, -1)


def batches(dataset, batch_size=64, **options):
    with fb.Loader(
        dataset, batch_size, **{"output": "numpy", "num_workers": 0} | options
    ) as loader:
        return list(iter(loader))  # Or it would ask for the length, and so count.


def images(dataset, column="image", **options):
    return [last(image) for batch in batches(dataset, 1, **options) for image in batch[column]]


def decode_all(values, transform=None, **options):
    samples = fb.from_sequence([{"image": value} for value in values])
    return images(samples.decode(image=transform, **options))


def decode(value, transform=None, **options):
    return decode_all([value], transform, **options)[0]


def psnr(ours, theirs):
    assert ours.shape == theirs.shape
    error = np.mean((ours.astype(float) - theirs) ** 2)
    return 10 * math.log10(255**2 / error) if error else math.inf
