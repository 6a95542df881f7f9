"""Describe steps and values alike in every process, to name the cache entries made from them."""

import dataclasses
import pickle
import re
import types
from collections.abc import Mapping
from typing import Any

import numpy as np
import xxhash

from forebay.samples.collate import is_tensor
from forebay.steps.lookup import Lookup
from forebay.steps.step import Step
from forebay.transforms.base import BuiltIn
from forebay.transforms.crops import CenterCrop, Letterbox, Resize

_ADDRESS = re.compile(r" at 0x[0-9a-f]+")
_RANDOM_TRANSFORM = re.compile(r"\b(Random[A-Z]\w*|ColorJitter|\w*Augment\w*|AugMix)\(")
# This text is in the names of cache entries, so it must not follow a rename or a new field. The
# random transforms need none, since what they make is never cached.
_STORED_TRANSFORMS: dict[type, str] = {
    Resize: "Resize(size={0.size!r}, flip={0.flip!r}, interpolation={0.interpolation!r})",
    CenterCrop: "CenterCrop(size={0.size!r}, flip={0.flip!r})",
    Letterbox: "Letterbox({0.size!r}, {0.flip!r}, {0.fill!r}, {0.interpolation!r})",
}
# The text of a step that has no fields. It is stored, and must not follow a move.
_STORED_STEPS = {"NextKeys": "<forebay.steps.decode.decode.NextKeys object>"}


class Digest(pickle.Pickler):
    """A running hash of values. Equal values hash alike, whichever objects they share."""

    def __init__(self) -> None:
        self.hash = xxhash.xxh3_128()
        super().__init__(types.SimpleNamespace(write=self.hash.update), 4)
        self.fast = True

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, type | types.FunctionType) and value is not str:
            return str, (f"{value.__module__}.{value.__qualname__}",)
        if is_tensor(value):  # A tensor's own pickle holds its address.
            exact = value.float() if "bfloat" in str(value.dtype) else value
            return str, (str(value.dtype), np.ascontiguousarray(exact.numpy(force=True)))
        return NotImplemented


def describe(thing: Any) -> object:
    """A step, or a part of one, as plain values.

    A step is known by its `stored_name`, and by its `signature` or else its fields in their order.
    Users' functions and sequences are left out: a `Fingerprint` follows those as they change.
    """
    if isinstance(thing, Lookup):
        return "a sequence"
    if isinstance(thing, Step):
        name = thing.stored_name
        if hasattr(thing, "signature"):
            return name, thing.signature
        if dataclasses.is_dataclass(thing):
            fields = dataclasses.fields(thing)
            return name, [describe(getattr(thing, field.name)) for field in fields]
        return _STORED_STEPS.get(name, name)
    if type(thing) in _STORED_TRANSFORMS:
        return _STORED_TRANSFORMS[type(thing)].format(thing)
    if isinstance(thing, Mapping):
        return [(name, describe(value)) for name, value in thing.items()]
    if isinstance(thing, list | tuple):
        return [describe(value) for value in thing]
    if callable(thing) and not isinstance(thing, BuiltIn):
        return "a function"
    return _ADDRESS.sub("", repr(thing))


def looks_random(function: object) -> bool:
    """Whether a function is, or holds, a random transform: a built-in one, or torchvision's."""
    if isinstance(function, BuiltIn):
        return function._random
    from_torchvision = type(function).__module__.startswith("torchvision.")
    return from_torchvision and _RANDOM_TRANSFORM.search(repr(function)) is not None
