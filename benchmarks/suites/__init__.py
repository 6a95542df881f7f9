"""The suites. To add one, put a module here that defines `SUITE`.

A suite's module is imported by the harness and by every run, in any peer's environment. So it
imports torch, Forebay and the peers inside the functions that use them, before the clock starts.
"""

from __future__ import annotations

import importlib
import pkgutil

from benchmarks.model import Suite


def names() -> list[str]:
    return [module.name for module in pkgutil.iter_modules(__path__)]


def load(name: str) -> Suite:
    return importlib.import_module(f"{__name__}.{name}").SUITE
