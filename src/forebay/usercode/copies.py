"""Copy values, so that a change in place reaches nothing that is stored or handed out elsewhere."""

import copy
from collections.abc import Iterable
from pathlib import PurePath
from typing import Any

import numpy as np

from forebay.samples.collate import is_tensor
from forebay.samples.samples import Loose, Ragged, Samples
from forebay.usercode.reach import ATOMS

# A larger map of a file is there to be sliced, so it is made read-only instead of being read.
MOST_MAPPED_BYTES = 16 << 20


def own_copy(value: Any, keep: Iterable[Any] = ()) -> Any:
    """A deep copy. The objects in `keep`, and those that cannot be copied, stay themselves."""
    kept = {id(each): each for each in keep}
    try:
        return _copy(value, kept)
    except RecursionError:  # It holds itself.
        return _copy_object(value, kept)


def with_own_items(samples: Samples) -> Samples:
    """A reader gathers arrays afresh, but its lists may share items with blocks or other rows."""
    if isinstance(samples.values, Loose):  # A step made these, and has copied them.
        return samples
    values = dict(samples.values)
    for name, column in values.items():
        if type(column) is list:
            values[name] = own_copy(column)
    return samples.holding(values)


def _copy(value: Any, kept: dict[int, Any]) -> Any:
    kind = type(value)
    if kind in ATOMS or id(value) in kept:
        return value
    if kind is dict:
        return {key: _copy(item, kept) for key, item in value.items()}
    if kind in (list, tuple, Loose, Ragged):
        plain = ATOMS.issuperset(map(type, value))
        return kind(value if plain else [_copy(item, kept) for item in value])
    if isinstance(value, np.memmap) and value.nbytes > MOST_MAPPED_BYTES:
        view = value.view()
        view.flags.writeable = False
        return view
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        return value.copy(order="K")
    if is_tensor(value):
        return value.clone()
    if hasattr(kind, "getbands"):
        return _copy_picture(value)
    if kind is object or isinstance(value, PurePath | np.number) or callable(value):
        return value
    return _copy_object(value, kept)


def _copy_picture(picture: Any) -> Any:
    """Pillow's own `copy` drops the format, the file's name and its tags."""
    pixels = picture.copy()
    copied = object.__new__(type(picture))
    vars(copied).update(vars(picture) | vars(pixels))
    return copied


def _copy_object(value: Any, kept: dict[int, Any]) -> Any:
    try:
        return copy.deepcopy(value, dict(kept))
    except Exception:  # An open file, a lock or a handle.
        return value
