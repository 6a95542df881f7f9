"""Carry passes out on a picture, decoding no more of it than they need."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from forebay.decoders.geometry import Box, Pass
from forebay.decoders.picture import TURNS, Picture, Pixels, Turn, upright
from forebay.decoders.resample import Area, copy_into, cut_padded, resize
from forebay.kernel.jobs import FILTERS, NO_RESIZE, KernelJob, run_jobs

Allocate: TypeAlias = Callable[[tuple[int, ...], np.dtype[Any]], Pixels]  # Like `np.empty`.
# The result's box, and for each crop a `KernelJob`'s fields from `scale` to `flip`.
KernelPlan: TypeAlias = tuple[Box, list[tuple[int, Box, Turn, Area, int, bool]]]

OVERSAMPLING = 2  # A reduced image keeps this many pixels for each of the result's: 51 dB, not 41.
_REACH = {"nearest": 1, **FILTERS}  # A filter's radius.
_BYTES = np.dtype(np.uint8)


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


def render(
    picture: Picture, plans: Sequence[Sequence[Pass]], allocate: Allocate = np.empty
) -> Pixels:
    """An image for each plan, all of a size: (plans, height, width, bands)."""
    if picture.kernel_bands and (plan := plan_for_kernel(picture, plans)) is not None:
        jobs: list[KernelJob] = []
        out = kernel_jobs(picture, plan, allocate, jobs)
        if picture.note_results(run_jobs(jobs)):
            return out
    if picture.kernel_bands and len(plans) == 1 and len(plans[0]) > 1:
        first, *later = plans[0]  # The kernel can still make the first pass.
        pixels = _run_all(render(picture, [[first]])[0], later)
        out = allocate((1, *pixels.shape), pixels.dtype)
        copy_into(out[0], pixels, later[-1].flip)
        return out
    return _render_in_steps(picture, plans, allocate)


def plan_for_kernel(picture: Picture, plans: Sequence[Sequence[Pass]]) -> KernelPlan | None:
    """None unless each plan is one pass, with a filter that the kernel has."""
    for plan in plans:
        if len(plan) > 1 or plan[0].interpolation not in FILTERS:
            return None
    boxes, reduction, areas = request(picture, plans)
    turn = TURNS[picture.orientation]
    crops = []
    for (step,), box, area in zip(plans, boxes, areas, strict=True):
        filter = FILTERS[step.interpolation] if step.resizes else NO_RESIZE
        crops.append((int(reduction[0]), box, turn, area, filter, step.flip))
    return step.window, crops


def kernel_jobs(
    picture: Picture, plan: KernelPlan, allocate: Allocate, jobs: list[KernelJob]
) -> Pixels:
    """Add the picture's jobs to `jobs`, and give the array that they will fill."""
    (_, _, width, height), crops = plan
    out = allocate((len(crops), height, width, picture.kernel_bands), _BYTES)
    for at, crop in enumerate(crops):
        source, entry_points = picture.kernel_source(crop[1])
        jobs.append(KernelJob(source, entry_points, *crop, out[at]))
    return out


def _render_in_steps(
    picture: Picture, plans: Sequence[Sequence[Pass]], allocate: Allocate
) -> Pixels:
    boxes, reduction, areas = request(picture, plans)
    for at, pixels in enumerate(picture.read(boxes, reduction)):
        step, *later = plans[at]
        if picture.orientation != 1:
            pixels = upright(pixels, picture.orientation)
        if step.resizes:
            pixels = resize(pixels, areas[at], step.window[2:], step.interpolation)
        if later:
            pixels = _run_all(pixels[:, ::-1] if step.flip else pixels, later)
        if not at:
            out = allocate((len(plans), *pixels.shape), pixels.dtype)
        copy_into(out[at], pixels, plans[at][-1].flip)
    return out


def _run_all(pixels: Pixels, passes: Sequence[Pass]) -> Pixels:
    """The last pass's flip is left to the copy that follows."""
    for step in passes[:-1]:
        pixels = _run(pixels, step)[:, :: -1 if step.flip else 1]
    return _run(pixels, passes[-1])


def _run(pixels: Pixels, step: Pass) -> Pixels:
    pixels = cut_padded(pixels, step.source, step.fill)
    if not step.resizes:
        return pixels[::-1] if step.invert else pixels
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
