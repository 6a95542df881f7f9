"""An object's outline, as polygons or as runs of pixels: packed into bytes, and drawn as a mask."""

import json
import math
from array import array
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from forebay.order.addresses import ranges

_POLYGONS = b"poly"  # Then pairs of float32, with a pair of NaN after each polygon.
_RUNS = b"runs"  # Then COCO's JSON.
_END = (math.nan, math.nan)


def pack_shape(segmentation: Any) -> bytes:
    """Empty for an outline that is absent or unreadable, which matters only if it is drawn."""
    if isinstance(segmentation, dict):
        return _RUNS + json.dumps(segmentation).encode()
    with suppress(TypeError, OverflowError):
        points = array("f")
        is_flat = isinstance(next(iter(segmentation), None), int | float)
        for polygon in [segmentation] if is_flat else segmentation:
            points.fromlist(polygon)
            points.extend(_END)
            if len(points) % 2:
                return b""
        return _POLYGONS + points.tobytes() if points else b""
    return b""


def draw_shape(shape: bytes, mask: NDArray[np.uint8]) -> None:
    """Set the object's pixels to 1 in a mask of zeros. A bad outline is a `ValueError`."""
    if shape.startswith(_POLYGONS):
        points = np.frombuffer(shape, np.float32, offset=len(_POLYGONS)).reshape(-1, 2)
        for polygon in np.split(points, np.flatnonzero(np.isnan(points[:, 0])) + 1):
            if len(polygon) > 3:
                _draw_polygon(polygon[:-1].astype(np.float64), mask)
    elif shape:
        _draw_runs(json.loads(shape[len(_RUNS) :]), mask)
    else:
        raise ValueError("it has no segmentation, or one that is neither polygons nor runs")


def _draw_polygon(points: NDArray[np.float64], mask: NDArray[np.uint8]) -> None:
    """A pixel is inside if an odd number of edges pass above its centre."""
    height, width = mask.shape
    ends = np.roll(points, -1, 0)
    columns = np.ceil(np.sort([points[:, 0], ends[:, 0]], 0) - 0.5).clip(0, width).astype(np.intp)
    counts = columns[1] - columns[0]
    if not counts.any():
        return
    edges = np.repeat(np.arange(len(points)), counts)
    across = ranges(columns[0], counts)
    starts = points[edges]
    steps = ends[edges] - starts
    crossings = starts[:, 1] + (across + 0.5 - starts[:, 0]) * steps[:, 1] / steps[:, 0]
    down = np.ceil(crossings - 0.5).clip(0, height).astype(np.intp)
    left = across.min()
    top = down.min()
    changes = np.zeros((down.max() - top + 1, across.max() - left + 1), np.uint8)
    np.add.at(changes, (down - top, across - left), 1)
    inside = changes[:-1].cumsum(0, np.uint8) & 1
    mask[top : top + inside.shape[0], left : left + inside.shape[1]] |= inside


def _draw_runs(encoded: Any, mask: NDArray[np.uint8]) -> None:
    """Runs of zeros and of ones take turns, down one column after another."""
    counts = encoded.get("counts")
    lengths = np.array(_unpacked(counts) if isinstance(counts, str) else counts or [], np.int64)
    size = tuple(encoded.get("size") or ())
    if size != mask.shape or lengths.sum() != mask.size or (lengths < 0).any():
        raise ValueError(f"its runs do not fill the height and width {list(mask.shape)}")
    values = (np.arange(len(lengths)) % 2).astype(np.uint8)
    mask[...] = values.repeat(lengths).reshape(mask.shape[::-1]).T


def _unpacked(text: str) -> list[int]:
    """Each length is signed, in groups of five bits, and from the fourth on is a difference."""
    lengths: list[int] = []
    value = bits = 0
    for code in (ord(letter) - 48 for letter in text):
        value |= (code & 31) << bits
        bits += 5
        if not code & 32:
            value -= (1 << bits) if code & 16 else 0
            lengths.append(value + (lengths[-2] if len(lengths) > 2 else 0))
            value = bits = 0
    return lengths
