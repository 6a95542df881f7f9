"""The libraries that the workers' parent imports, so that its forks share them."""

import gc
import importlib
import importlib.util
import sys
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from forebay.usercode.pickling import imported_by

_SHARED = ("forebay.", "torch.", "torchvision.", "PIL.")
# torchvision's first transforms need only these. Its package also imports its models and torch's
# compiler, which takes longer than torch itself.
_LIGHT = ("torchvision.transforms.", "torchvision.utils.")
_HEAVY = "torchvision.transforms.v2."


def shared_imports(modules: set[str]) -> list[str]:
    """Those to import for a pickle that names these modules."""
    if sys.platform == "darwin":  # Its libraries do not survive a fork once torch has touched them.
        return []
    return [name for name in sorted(imported_by(modules)) if f"{name}.".startswith(_SHARED)]


def import_all(names: list[str]) -> None:
    gc.disable()  # Imports make many objects and little garbage. This saves a quarter of the time.
    vision = [f"{name}." for name in names if f"{name}.".startswith("torchvision.")]
    is_light = all(name.startswith(_LIGHT) and not name.startswith(_HEAVY) for name in vision)
    if vision and is_light and "torchvision" not in sys.modules:
        _import_without_package("torchvision", names)
    _import(names)
    gc.freeze()  # Or each collection in a worker would copy the pages that it shares.
    gc.enable()


def _import(names: Iterable[str]) -> None:
    for name in names:
        with suppress(Exception):  # The worker that needs it will say what is wrong.
            importlib.import_module(name)


def _import_without_package(package: str, names: list[str]) -> None:
    """Import these modules, and run the package's `__init__` only when more of it is wanted."""
    spec = importlib.util.find_spec(package)
    if spec is None or (loader := spec.loader) is None:
        return
    module = sys.modules[package] = importlib.util.module_from_spec(spec)
    _import(names)
    attributes = vars(module)
    folders = attributes.pop("__path__")  # Importing any other of its modules asks for this.

    def finish(name: str) -> Any:
        # Code that looks through all modules asks each for other special names.
        if name.startswith("__") and name not in ("__path__", "__version__", "__all__"):
            raise AttributeError(name)
        del attributes["__getattr__"]
        attributes["__path__"] = folders
        loader.exec_module(module)
        return getattr(module, name)

    attributes["__getattr__"] = finish
