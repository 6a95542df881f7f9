"""Draw images side by side, each with a caption."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from forebay._errors import UsageError
from forebay.display.annotations import with_boxes, with_mask
from forebay.display.preview import as_array, cell, class_name, thumbnail
from forebay.samples.collate import is_tensor

SIDE = 128
GAP = 6
LINE = 15
FONT_SIZE = 12
ACROSS = 8
MOST_IMAGES = 64
_MASKS = ("masks", "mask")
PAPER, BLANK, INK = "white", "#e8e8e8", "#202020"


def grid(
    batch: Any, column: str | int | None = None, *, classes: Sequence[str] | None = None
) -> Image.Image:
    """A batch's first 64 images as one PIL image, which a notebook shows. Labels are captions.

    `batch` is a loader's batch, or just its images. `column` picks the images where it has
    several kinds. Normalised values are stretched to the range of a screen. A `PerLabel` batch
    gets a row for each label. The columns `boxes` and `mask` or `masks` are drawn over the images.

        fb.grid(next(iter(loader)), classes=ds.classes)
    """
    parts = _parts(batch)
    if column is not None and column not in parts:
        raise UsageError(f"the batch has no column {column!r}. It has {list(parts)}.")
    wanted = parts.values() if column is None else [parts[column]]
    images = next((part for part in wanted if _are_images(part, column is not None)), None)
    if images is None:
        raise UsageError(
            f"grid finds no images among {list(parts)}. They are shaped (N, C, H, W), or are the "
            "bytes of image files."
        )
    if getattr(images, "ndim", 0) == 5:  # A row for each label.
        across = min(images.shape[1], 2 * ACROSS)
        places = list(np.ndindex(min(len(images), MOST_IMAGES // across), across))
        pictures = [_picture(images[place]) for place in places]
    else:
        across = ACROSS
        pictures = list(map(_picture, images[:MOST_IMAGES]))
        places = list(np.ndindex(len(pictures), 1))
        if column not in _MASKS:
            each = enumerate(pictures)
            pictures = [_annotated(one, images[at], parts, at, classes) for at, one in each]
    labels = next((parts[name] for name in ("label", "cls", 1) if name in parts), None)
    captions = [[_caption(labels, at, k, classes)] for at, k in places]
    return sheet(pictures, captions, across)


def sheet(
    pictures: Sequence[Image.Image | None], captions: Sequence[Sequence[str]], across: int = ACROSS
) -> Image.Image:
    """Each picture fits a square of `SIDE`, and has some lines under it. None leaves a blank."""
    lines = max(len(caption) if any(caption) else 0 for caption in captions)
    width = SIDE + GAP
    height = SIDE + GAP + lines * LINE
    across = min(across, len(pictures))
    down = math.ceil(len(pictures) / across)
    page = Image.new("RGB", (across * width + GAP, down * height + GAP), PAPER)
    pen = ImageDraw.Draw(page)
    font = ImageFont.load_default(FONT_SIZE)
    for at, (picture, caption) in enumerate(zip(pictures, captions, strict=True)):
        left = GAP + at % across * width
        top = GAP + at // across * height
        page.paste(BLANK, (left, top, left + SIDE, top + SIDE))
        if picture is not None:
            corner = left + (SIDE - picture.width) // 2, top + (SIDE - picture.height) // 2
            page.paste(picture, corner)
        for number, line in enumerate(caption):
            text = "".join(c if c.isprintable() else "?" for c in line[-SIDE:])
            while pen.textlength(text, font) > SIDE:
                text = f"...{text[4:]}"  # The end of a path tells more than its start.
            pen.text((left, top + SIDE + 1 + number * LINE), text, INK, font)
    return page


def _parts(batch: Any) -> dict[Any, Any]:
    if isinstance(batch, Mapping):
        return dict(batch)
    paired = isinstance(batch, list | tuple) and batch and getattr(batch[0], "ndim", 0) > 3
    return dict(enumerate(batch)) if paired else {0: batch}


def _are_images(part: Any, chosen: bool) -> bool:
    if isinstance(part, np.ndarray) or is_tensor(part):
        flat = part.ndim == 3 and (chosen or str(part.dtype).endswith("uint8"))
        return (flat or part.ndim in (4, 5)) and 0 not in part.shape
    some = part[:ACROSS] if isinstance(part, list | tuple) else []
    return any(cell(value, SIDE).picture is not None for value in some)


def _picture(value: Any) -> Image.Image | None:
    if isinstance(value, np.ndarray) or is_tensor(value):
        return thumbnail(as_array(value), SIDE)
    return cell(value, SIDE).picture


def _annotated(
    picture: Image.Image | None,
    image: Any,
    parts: Mapping[Any, Any],
    at: int,
    classes: Sequence[str] | None,
) -> Image.Image | None:
    if picture is None or getattr(image, "ndim", 0) < 2:
        return picture
    own = {name: parts[name][at] for name in (*_MASKS, "boxes", "labels") if name in parts}
    for mask in map(own.get, _MASKS):
        if getattr(mask, "ndim", 0) > 1 and mask.shape[-2:] == image.shape[-2:]:  # type: ignore[union-attr]
            picture = with_mask(picture, mask)
            break
    if getattr(boxes := own.get("boxes"), "shape", ())[-1:] == (4,):
        scale = picture.width / image.shape[-1]
        picture = with_boxes(picture, scale, boxes, own.get("labels"), classes)
    return picture


def _caption(labels: Any, at: int, k: int, classes: Sequence[str] | None) -> str:
    if labels is None or (values := as_array(labels[at])).ndim > 1:
        return ""
    label = (values[min(k, len(values) - 1)] if values.ndim else values[()]).item()
    return class_name(label, classes) or str(label)
