"""Seed `random`, NumPy and torch for each call of a user's function."""

import importlib.abc
import importlib.util
import random
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

_latest = 0


def seed_all(key: int) -> None:
    global _latest
    _latest = key
    random.seed(key)
    np.random.seed(key >> 32)
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(key)  # torch.manual_seed also visits every device.


@contextmanager
def borrowed_generators() -> Iterator[None]:
    """Leave the generators as they were: in the user's own process, training draws from them."""
    torch = sys.modules.get("torch")
    python, numpy, tensor = (
        random.getstate(),
        np.random.get_state(),
        torch and torch.get_rng_state(),
    )
    hook = _SeedOnImport()
    if torch is None:
        sys.meta_path.insert(0, hook)
    try:
        yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
        if torch is not None:
            torch.set_rng_state(tensor)
        elif hook in sys.meta_path:
            sys.meta_path.remove(hook)


class _SeedOnImport(importlib.abc.MetaPathFinder):
    """A function that imports torch itself would otherwise make its first draws unseeded."""

    def find_spec(self, name: str, path: Any, target: Any = None) -> Any:
        if name != "torch":
            return None
        sys.meta_path.remove(self)
        spec: Any = importlib.util.find_spec(name)
        if spec is not None:
            run = spec.loader.exec_module

            def run_and_seed(module: Any) -> None:
                run(module)
                module.default_generator.manual_seed(_latest)

            spec.loader.exec_module = run_and_seed
        return spec
