"""Carry passes out on a picture, decoding no more of it than they need."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from forebay.decoders.geometry import Box, Pass
from forebay.decoders.picture import TURNS, Picture, Pixels, upright
from forebay.decoders.resample import Area, copy_into, cut_padded, resize

OVERSAMPLING = 2  # A reduced image keeps this many pixels for each of the result's: 51 dB, not 41.
_REACH = {"nearest": 1, "bilinear": 1, "bicubic": 2, "lanczos": 3}  # A filter's radius.


class NeededAreas(NamedTuple):
    """What some crops need of a picture."""

    boxes: list[Box]  # In the stored, reduced image.
    reduction: tuple[float, float]
    areas: list[Area]  # The part to resize of each box, once that is upright.


def request(picture: Picture, plans: Sequence[Sequence[Pass]]) -> NeededAreas:
    most = math.inf
    for first, *_ in plans:
        shrinks = min(first.source[2] / first.size[0], first.source[3] / first.size[1])
        most = min(most, 1 if first.interpolation == "nearest" else shrinks / OVERSAMPLING)
    reduction = picture.reduction(most)
    transposed, mirrored, inverted = TURNS[picture.orientation]
    across, down = reduction[::-1] if transposed else reduction
    width, height = picture.upright_size
    boxes = []
    areas = []
    for first, *_ in plans:
        left, wide, x, area_wide = _along(first, 0, width, across, mirrored)
        top, tall, y, area_tall = _along(first, 1, height, down, inverted)
        boxes.append((top, left, tall, wide) if transposed else (left, top, wide, tall))
        areas.append((x, y, area_wide, area_tall))
    return NeededAreas(boxes, reduction, areas)


def render(picture: Picture, plans: Sequence[Sequence[Pass]], out: Pixels | None = None) -> Pixels:
    """An image for each plan, all of a size: (plans, height, width, bands), in `out` if it fits."""
    boxes, reduction, areas = request(picture, plans)
    for at, pixels in enumerate(picture.read(boxes, reduction)):
        step, *later = plans[at]
        if picture.orientation != 1:
            pixels = upright(pixels, picture.orientation)
        if step.resizes:
            pixels = resize(pixels, areas[at], step.window[2:], step.interpolation)
        for following in later:
            pixels = _run(pixels[:, ::-1] if step.flip else pixels, step := following)
        shape = (len(plans), *pixels.shape)
        if out is None or out.shape != shape or out.dtype != pixels.dtype:
            out = np.empty(shape, pixels.dtype)
        copy_into(out[at], pixels, step.flip)
    assert out is not None
    return out


def _run(pixels: Pixels, step: Pass) -> Pixels:
    pixels = cut_padded(pixels, step.source)
    if not step.resizes:
        return pixels
    across = step.source[2] / step.size[0]
    down = step.source[3] / step.size[1]
    left, top, width, height = step.window
    area = (left * across, top * down, width * across, height * down)
    return resize(pixels, area, (width, height), step.interpolation)


def _along(
    step: Pass, axis: int, whole: int, reduction: float, backwards: bool
) -> tuple[int, int, float, float]:
    """Along one axis: where the box starts and its length, then the same of the area within it."""
    start = step.source[axis]
    length = step.source[axis + 2]
    scale = length / step.size[axis]
    skipped = step.window[axis] * scale
    kept = step.window[axis + 2] * scale
    if backwards:
        start = whole - start - length
        skipped = length - skipped - kept
    reach = _REACH[step.interpolation] * max(scale, 1) + 1
    first = math.floor((start + max(0, skipped - reach)) / reduction + 1e-9)
    last = math.ceil((start + min(length, skipped + kept + reach)) / reduction - 1e-9)
    before = (start + skipped) / reduction - first
    if backwards:
        before = last - first - before - kept / reduction
    return first, last - first, before, kept / reduction
