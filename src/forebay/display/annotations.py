"""Draw a sample's masks and boxes over its thumbnail."""

import colorsys
from collections.abc import Sequence
from typing import Any

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from forebay.display.preview import as_array, class_name

MASK_OPACITY = 0.5
FONT_SIZE = 9
_GOLDEN = 0.618034  # Steps of this much round the colour wheel keep neighbours apart.


def with_mask(picture: Image.Image, mask: Any) -> Image.Image:
    """Each value but 0 gets a colour. Of a stack of masks, each object does."""
    values = as_array(mask)
    if values.ndim == 3:
        values = ((values != 0) * np.arange(1, len(values) + 1)[:, None, None]).max(0, initial=0)
    rows = np.arange(picture.height) * values.shape[0] // picture.height
    columns = np.arange(picture.width) * values.shape[1] // picture.width
    values = values[rows][:, columns]
    pixels = np.array(picture, np.float32)
    for value in np.unique(values[values != 0]).tolist():
        pixels[values == value] += MASK_OPACITY * (_colour(value) - pixels[values == value])
    return Image.fromarray(pixels.round().astype(np.uint8))


def with_boxes(
    picture: Image.Image, scale: float, boxes: Any, labels: Any, classes: Sequence[str] | None
) -> Image.Image:
    """`boxes` are xyxy, and `scale` takes them to the picture's pixels."""
    corners = as_array(boxes).reshape(-1, 4) * scale
    names = [] if labels is None else as_array(labels).ravel().tolist()
    names = names if len(names) == len(corners) else [None] * len(corners)
    pen = ImageDraw.Draw(picture)
    font = ImageFont.load_default(FONT_SIZE)
    for (left, top, right, bottom), label in zip(corners.tolist(), names, strict=True):
        colour = _colour(label + 1 if isinstance(label, int) else 1)
        pen.rectangle((left, top, max(left, right - 1), max(top, bottom - 1)), outline=colour)
        if label is not None:
            text = "".join(filter(str.isprintable, class_name(label, classes) or str(label)))
            pen.text((left + 2, top), text, colour, font)
    return picture


def _colour(number: float) -> tuple[int, ...]:
    return tuple(round(255 * part) for part in colorsys.hsv_to_rgb(number * _GOLDEN % 1, 0.9, 1))
