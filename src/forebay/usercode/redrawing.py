"""Record the generators that a user's sampler uses, so that a resumed epoch draws the same."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

from forebay.usercode.generators import global_generators, is_generator, set_state_text, state_text
from forebay.usercode.reach import attributes_of

_GLOBAL_NAMES = ("random", "numpy", "torch")  # Saved states call `global_generators` by these.


@contextmanager
def recording(sampler: object, saved: Mapping[str, str]) -> Iterator[dict[str, str]]:
    """Run the block from the `saved` states. The result gets the first states of those it used."""
    generators = _generators(sampler)
    first = {name: state_text(generator) for name, generator in generators.items()}
    used: dict[str, str] = {}
    with ExitStack() as undo:
        for name in saved.keys() & generators.keys():
            if name in _GLOBAL_NAMES:  # Training draws from these too.
                undo.callback(set_state_text, generators[name], first[name])
            first[name] = saved[name]
            set_state_text(generators[name], saved[name])
        yield used
        for name, state in first.items():
            if state_text(generators[name]) != state:
                used[name] = state


def _generators(sampler: object) -> dict[str, Any]:
    """The global generators and those among the sampler's attributes, by their names in a state."""
    shared = global_generators()
    found = dict(zip(_GLOBAL_NAMES, shared, strict=False))
    for name, value in attributes_of(sampler).items():
        if is_generator(value) and value not in shared:
            found[f"sampler.{name}"] = getattr(value, "bit_generator", value)
    return found
