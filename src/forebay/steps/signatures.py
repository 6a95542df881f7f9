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

_ADDRESS = re.compile(r" at 0x[0-9a-f]+")
_RANDOM_TRANSFORM = re.compile(r"\b(Random[A-Z]\w*|ColorJitter|\w*Augment\w*|AugMix)\(")


class Digest(pickle.Pickler):
    """A running hash of values. Equal values hash alike, whichever objects they share."""

    def __init__(self) -> None:
        self.hash = xxhash.xxh3_128()
        super().__init__(types.SimpleNamespace(write=self.hash.update), 4)
        self.fast = True

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, type | types.FunctionType) and value is not str:
            return str, (f"{value.__module__}.{value.__qualname__}",)
        if is_tensor(value):  # Its own pickle holds its address.
            exact = value.float() if "bfloat" in str(value.dtype) else value
            return str, (str(value.dtype), np.ascontiguousarray(exact.numpy(force=True)))
        return NotImplemented


def describe(thing: Any) -> object:
    """A step, or a part of one, as plain values.

    Users' functions and sequences are left out: a `Fingerprint` follows those as they change.
    """
    if isinstance(thing, Lookup):
        return "a sequence"
    if isinstance(thing, Step) and hasattr(thing, "signature"):
        return type(thing).__name__, thing.signature
    if isinstance(thing, Step) and dataclasses.is_dataclass(thing):
        fields = dataclasses.fields(thing)
        return type(thing).__name__, [describe(getattr(thing, field.name)) for field in fields]
    if isinstance(thing, Mapping):
        return [(name, describe(value)) for name, value in thing.items()]
    if isinstance(thing, list | tuple):
        return [describe(value) for value in thing]
    if callable(thing) and not isinstance(thing, Step):
        return "a function"
    return _ADDRESS.sub("", repr(thing))


def looks_random(function: object) -> bool:
    """Whether it is, or holds, one of torchvision's random transforms."""
    ours = type(function).__module__.startswith("torchvision.")
    return ours and _RANDOM_TRANSFORM.search(repr(function)) is not None
