"""Masks as pictures whose values are never blended: reading them, and moving them by index."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from forebay.decoders.geometry import Pass
from forebay.decoders.opening import open_picture
from forebay.decoders.picture import MASK_OPTIONS, Decoded, ImageOptions, Picture, Pixels, upright
from forebay.decoders.render import render
from forebay.decoders.stored import open_stored
from forebay.order.hashing import Indices
from forebay.storage.files import Span
from forebay.storage.ranges import ReadSpans
from forebay.transforms.annotations import Mask

PADDING = -1  # In the place of a row's or a column's number.
MOST_BANDS = 4
_IN_COLOUR = ImageOptions(resizes=False)


def open_mask(value: Any, kind: Mask, instances: bool, read: ReadSpans) -> Picture:
    """Of a stack of `instances`, each is a band. A bad mask is a `ValueError`."""

    def opened(options: ImageOptions) -> Picture:
        is_stored = isinstance(value, Span)
        return open_stored(value, read, options) if is_stored else open_picture(value, options)

    if not isinstance(value, list) and getattr(value, "ndim", 0) <= 1:
        mask = opened(MASK_OPTIONS)
        return opened(_IN_COLOUR) if mask.indexed and kind.colors is not None else mask
    array = np.asarray(value)
    if array.dtype.kind not in "biuf" or array.ndim not in (2, 3) or 0 in array.shape[-2:]:
        raise ValueError(f"it is an array of {array.dtype}, shaped {array.shape}, not (H, W)")
    bands_last = array.ndim == 3 and not instances and array.shape[0] > MOST_BANDS >= array.shape[2]
    return Decoded(
        np.atleast_3d(array) if array.ndim == 2 or bands_last else array.transpose(1, 2, 0)
    )


def moved(mask: Picture, size: tuple[int, int], passes: Sequence[Pass], kind: Mask) -> Pixels:
    """(bands, H, W), after the passes of an image whose upright size is `size`."""
    columns = _nearest(np.arange(mask.upright_size[0]), size[0])
    rows = _nearest(np.arange(mask.upright_size[1]), size[1])
    for step in passes:
        columns = _along(columns, step, 0)[:: -1 if step.flip else 1]
        rows = _along(rows, step, 1)[:: -1 if step.invert else 1]
    left = top = 0
    if isinstance(mask, Decoded):
        pixels = upright(mask.pixels, mask.orientation)
    else:  # Only the part that is used is decoded, and of a large TIFF only that is fetched.
        left, width = _extent(columns)
        top, height = _extent(rows)
        pixels = render(mask, [[Pass.over((left, top, width, height))]])[0]
    bands = pixels.transpose(2, 0, 1)
    result = bands.take(rows - top, 1, mode="clip").take(columns - left, 2, mode="clip")
    if kind.colors is not None and len(result) in (3, 4):
        result = _numbered(result, kind.colors)
    fill = kind.fill
    if fill and not np.can_cast(np.min_scalar_type(fill), result.dtype):
        result = result.astype(np.result_type(result, np.int64))
    result[:, rows == PADDING] = fill
    result[:, :, columns == PADDING] = fill
    return result


def one_band(bands: Pixels, is_file: bool) -> Pixels:
    """The mask's values. A file may repeat them in three colours, and may have transparency."""
    colours = bands[: len(bands) - 1] if is_file and len(bands) in (2, 4) else bands
    if not len(colours) or any((band != colours[0]).any() for band in colours[1:]):
        raise ValueError(
            f"it has {len(bands)} bands that differ, and a mask has one. List each value's colour "
            "in colors=, or pass instances=True if each band is an object"
        )
    mask: Pixels = colours[0]
    if mask.dtype.kind == "f" and (mask != np.rint(mask)).any():
        raise ValueError(
            "it has values that are not whole numbers. Decode a depth map as an image: give it the "
            "image's transform and mode=None"
        )
    return mask


def _numbered(bands: Pixels, colours: Sequence[Sequence[int]]) -> Pixels:
    """One band, with each pixel's place among the colours."""
    weights = np.array([1 << 16, 1 << 8, 1])
    known = np.array(colours) @ weights
    order = known.argsort(stable=True)
    codes = np.tensordot(weights, bands[:3], 1)
    places: Pixels = order.take(known.searchsorted(codes, sorter=order), mode="clip")
    if (unknown := known[places] != codes).any():
        colour = tuple(bands[:3, unknown][:, 0].tolist())
        raise ValueError(f"it has the colour {colour}, which is not in colors=. Add it there")
    return places[None]


def _along(places: Indices, step: Pass, axis: int) -> Indices:
    """For each place along one axis of a pass's result, its place in the mask."""
    wanted = step.source[axis] + np.arange(step.source[axis + 2])
    inside = (wanted >= 0) & (wanted < len(places))
    resized = _nearest(np.where(inside, places.take(wanted, mode="clip"), PADDING), step.size[axis])
    return resized[step.window[axis] :][: step.window[axis + 2]]


def _nearest(places: Indices, count: int) -> Indices:
    """The pixels that torchvision keeps of a mask, which it works out in single precision."""
    if count == len(places):
        return places
    scale = np.float32(len(places)) / np.float32(count)
    return places.take((np.arange(count, dtype=np.float32) * scale).astype(np.intp), mode="clip")


def _extent(places: Indices) -> tuple[int, int]:
    used = places[places != PADDING]
    return (int(used.min()), int(used.max() - used.min()) + 1) if len(used) else (0, 1)
