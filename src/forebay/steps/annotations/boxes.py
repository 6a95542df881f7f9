"""Boxes as arrays of xyxy corners: reading them, and moving them as their image moves."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from forebay.decoders.geometry import Pass
from forebay.decoders.picture import TURNS
from forebay.steps.decode.moves import Move

Corners: TypeAlias = NDArray[np.float64]  # A row for each box: left, top, right, bottom.

MOST_FRACTION = 1.5  # Tools let a box hang over the edge, but not by this much.


def as_corners(value: Any, format: str, normalized: bool) -> Corners:
    """A `ValueError` says what is wrong with the value."""
    stated = getattr(getattr(value, "format", None), "value", format)  # As torchvision's have it.
    if stated.lower() != format:
        raise ValueError(f"it says that it is {stated}, not {format}. Pass that as format=")
    try:
        boxes = np.array([] if value is None else _plain(value), np.float64)
    except (TypeError, ValueError):
        raise ValueError(f"it is {value!r:.80}, not four numbers for each box{_MEND}") from None
    if boxes.shape in ((0,), (4,)):
        boxes = boxes.reshape(-1, 4)
    if boxes.ndim != 2 or boxes.shape[1] != 4:
        raise ValueError(f"it is shaped {boxes.shape}, not (N, 4){_MEND}")
    if not np.isfinite(boxes).all():
        raise ValueError("it has a null or NaN. Give an image with no object an empty list")
    if normalized and boxes.max(initial=0) > MOST_FRACTION:
        raise ValueError(f"it has {boxes.max():g}, which is no fraction of the image's side")
    given = boxes.copy()
    if format == "cxcywh":
        boxes[:, :2] -= boxes[:, 2:] / 2
    if format != "xyxy":
        boxes[:, 2:] += boxes[:, :2]
    if (backwards := (boxes[:, 2:] < boxes[:, :2]).any(1)).any():
        raise ValueError(
            f"as {format}, the box {given[backwards][0].tolist()} has a negative size. Check "
            'format=, which may be "xyxy", "xywh" or "cxcywh"'
        )
    return boxes


_MEND = ". Give each sample a list of boxes, with a map() if need be"


def _plain(value: Any) -> Any:
    return value.numpy(force=True) if hasattr(value, "numpy") else value


def scaled(boxes: Corners, size: Sequence[float], to: Sequence[float]) -> Corners:
    across = to[0] / size[0]
    down = to[1] / size[1]
    return boxes * (across, down, across, down)


def turned(boxes: Corners, move: Move) -> Corners:
    """From the stored pixels to the upright ones."""
    transposed, mirrored, inverted = TURNS[move.orientation]
    return _flipped(
        boxes[:, [1, 0, 3, 2]] if transposed else boxes, move.upright_size, mirrored, inverted
    )


def moved(boxes: Corners, passes: Sequence[Pass]) -> Corners:
    """Each cut clips them. Those that it leaves outside have no area."""
    for step in passes:
        boxes = scaled(_cut(boxes, step.source), step.source[2:], step.size)
        boxes = _flipped(_cut(boxes, step.window), step.window[2:], step.flip, step.invert)
    return boxes


def have_area(boxes: NDArray[Any]) -> NDArray[np.bool_]:
    return (boxes[:, 2] > boxes[:, 0]) & (boxes[:, 3] > boxes[:, 1])


def entries_kept(value: Any, kept: NDArray[Any], count: int) -> Any:
    """A sample's entries in a column that has one for each of `count` boxes. `kept` picks them."""
    if isinstance(value, np.ndarray) or hasattr(value, "numpy"):
        entries: Any = np.atleast_1d(_plain(value))
    else:
        entries = [] if value is None else value if isinstance(value, list | tuple) else [value]
        if all(isinstance(each, int | float | np.number) for each in entries):
            entries = np.array(entries) if entries else np.zeros(0, np.int64)
    if len(entries) != count:
        raise ValueError(f"it has {len(entries)} entries for {count} boxes. Give each box one")
    if isinstance(entries, np.ndarray):
        return entries[kept]
    return [entries[at] for at in np.arange(count)[kept]]


def _cut(boxes: Corners, area: Sequence[int]) -> Corners:
    left, top, width, height = area
    return np.minimum(np.maximum(boxes - (left, top, left, top), 0), (width, height, width, height))


def _flipped(boxes: Corners, size: Sequence[int], mirrored: bool, inverted: bool) -> Corners:
    if mirrored:
        boxes = boxes[:, [2, 1, 0, 3]] * (-1, 1, -1, 1) + (size[0], 0, size[0], 0)
    if inverted:
        boxes = boxes[:, [0, 3, 2, 1]] * (1, -1, 1, -1) + (0, size[1], 0, size[1])
    return boxes
