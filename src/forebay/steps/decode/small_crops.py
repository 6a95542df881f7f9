"""Crop and flip a whole column of small arrays at once, such as CIFAR's, with no loop in Python."""

from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from forebay.decoders.picture import Pixels
from forebay.decoders.resample import copy_into
from forebay.order.hashing import Keys, nth_draws
from forebay.steps.decode.checks import MOST_COORDINATES
from forebay.steps.decode.recipes import Recipe
from forebay.transforms.crops import RandomCrop

MOST_PIXELS = 128 * 128  # Beyond this, padding whole images costs more than Python does.


def crop_column(images: Any, recipe: Recipe, keys: Keys) -> Pixels | None:
    """What decoding each image would give. None unless the recipe is one `RandomCrop`."""
    crop = recipe.transforms[0] if len(recipe.transforms) == 1 else None
    if type(images) is not np.ndarray or type(crop) is not RandomCrop or crop.crops:
        return None
    if images.ndim != 4 or images.dtype != np.uint8 or images.shape[1] > 4:
        return None
    if images.shape[3] <= MOST_COORDINATES or images[0, 0].size > MOST_PIXELS:
        return None
    count, bands, rows, columns = images.shape
    left, top, right, bottom = crop._margins
    width, height = crop._shape
    padded = np.zeros((count, top + rows + bottom, left + columns + right, bands), np.uint8)
    padded[:, top : top + rows, left : left + columns] = images.transpose(0, 2, 3, 1)
    spare_rows = padded.shape[1] - height
    spare_columns = padded.shape[2] - width
    if min(spare_rows, spare_columns) < 0:
        return None
    lefts = (nth_draws(keys, 1) * (spare_columns + 1)).astype(np.intp)
    tops = (nth_draws(keys, 2) * (spare_rows + 1)).astype(np.intp)
    windows = sliding_window_view(
        padded.reshape(*padded.shape[:2], -1), (height, width * bands), (1, 2)
    )
    cut: Pixels = np.ascontiguousarray(windows[np.arange(count), tops, lefts * bands])
    cut = cut.reshape(count, height, width, bands)
    if crop.flip and (flips := nth_draws(keys, 3) < 0.5).any():
        stacked = cut[flips].reshape(-1, width, bands)
        mirrored = np.empty_like(stacked)
        copy_into(mirrored, stacked, flip=True)
        cut[flips] = mirrored.reshape(-1, height, width, bands)
    return cut.transpose(0, 3, 1, 2)
