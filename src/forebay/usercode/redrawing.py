"""Record the generators that a user's sampler uses, so that a resumed epoch draws the same."""

import base64
import json
import random
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np


class _Generator(NamedTuple):
    """Reads and sets one generator's state, as text."""

    get: Callable[[], str]
    set: Callable[[str], object]
    shared: bool  # Whether training draws from it too.


@contextmanager
def recording(sampler: object, saved: Mapping[str, str]) -> Iterator[dict[str, str]]:
    """Run the block from the `saved` states. The result gets the first states of those it used."""
    generators = _generators(sampler)
    outside = {name: generator.get() for name, generator in generators.items()}
    replayed = {name: state for name, state in saved.items() if name in generators}
    first = outside | replayed
    used: dict[str, str] = {}
    try:
        for name, state in replayed.items():
            generators[name].set(state)
        yield used
        used.update({name: first[name] for name in first if generators[name].get() != first[name]})
    finally:
        for name in replayed:
            if generators[name].shared:
                generators[name].set(outside[name])


def _generators(sampler: object) -> dict[str, _Generator]:
    shared = {"random": random, "numpy": np.random}
    if "torch" in sys.modules:
        shared["torch"] = sys.modules["torch"].default_generator
    found = {name: _wrap(value, shared=True) for name, value in shared.items()}
    for name, value in getattr(sampler, "__dict__", {}).items():
        if all(value is not other for other in shared.values()):
            found[f"sampler.{name}"] = _wrap(value, shared=False)
    return {name: generator for name, generator in found.items() if generator is not None}


def _wrap(value: Any, shared: bool) -> _Generator | None:
    """None if the value is no generator."""
    torch = sys.modules.get("torch")
    if value is random or type(value) is random.Random:

        def set_python(text: str) -> None:
            version, words, gauss = json.loads(text)
            value.setstate((version, tuple(words), gauss))

        return _Generator(lambda: _text(value.getstate()), set_python, shared)
    if value is np.random or isinstance(value, np.random.RandomState):
        return _Generator(
            lambda: _text(value.get_state(legacy=False)),
            lambda text: value.set_state(json.loads(text)),
            shared,
        )
    if isinstance(value, np.random.Generator):
        return _Generator(
            lambda: _text(value.bit_generator.state),
            lambda text: setattr(value.bit_generator, "state", json.loads(text)),
            shared,
        )
    if torch is not None and isinstance(value, torch.Generator):
        return _Generator(
            lambda: base64.b64encode(value.get_state().numpy()).decode(),
            lambda text: value.set_state(torch.ByteTensor(list(base64.b64decode(text)))),
            shared,
        )
    return None


def _text(state: object) -> str:
    return json.dumps(state, default=np.ndarray.tolist)
