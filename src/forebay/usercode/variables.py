"""Find the global and class variables that a user's code reads, where pickling leaves them out.

A function or class from a module is pickled as its name. A worker imports that module afresh, so
it would miss what the training process has assigned since, such as `config.SIZE = 224`.
"""

import dis
import functools
import site
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

from forebay.usercode.pickling import importable


class Variable(NamedTuple):
    """A name in a module, a class or a function's attributes."""

    owner: Any
    name: str
    assigned: bool = False  # Whether the function that uses it also sets it, with `global`.

    @property
    def value(self) -> Any:
        return vars(self.owner)[self.name]


def is_users(code: type | FunctionType | ModuleType) -> bool:
    """Whether it is from the user's own program, and not from an installed library."""
    module = code if isinstance(code, ModuleType) else sys.modules.get(code.__module__)
    if module is None:
        return False
    file = vars(module).get("__file__")
    if not isinstance(file, str):  # A notebook, a namespace package, or a part of Python.
        return module.__name__.partition(".")[0] not in sys.stdlib_module_names
    return not file.startswith(_library_folders())


def pickled_by_name(code: type | FunctionType | ModuleType) -> bool:
    if isinstance(code, ModuleType):
        return code.__name__ != "__main__" and importable(code.__name__)
    module = sys.modules.get(code.__module__)
    return module is not None and "<" not in code.__qualname__ and pickled_by_name(module)


def variables_of(code: type | FunctionType) -> Iterator[Variable]:
    """Those that this class or function reads directly and that its pickle does not hold."""
    by_name = pickled_by_name(code)
    if isinstance(code, FunctionType):
        yield from _globals_of(code, by_name)
    if by_name:
        for name, value in list(vars(code).items()):
            if not name.startswith("__") and not hasattr(type(value), "__get__"):
                yield Variable(code, name)


def code_within(code: type | FunctionType) -> Iterator[type | FunctionType]:
    """A class's bases and methods, or the functions that a decorator's wrapper calls."""
    if isinstance(code, type):
        yield from code.__bases__
        members = list(vars(code).values())
    else:
        members = [vars(code).get("__wrapped__")]
    for member in members:
        if isinstance(member, staticmethod | classmethod):
            member = member.__func__
        elif isinstance(member, property):
            member = member.fget
        if isinstance(member, FunctionType):
            yield member


def _globals_of(function: FunctionType, by_name: bool) -> Iterator[Variable]:
    names = _names_in(function.__code__)
    attributes = sorted(names.mentioned)
    module = sys.modules.get(function.__globals__.get("__name__", ""))
    own = by_name and module and vars(module) is function.__globals__ and is_users(module)
    for name in sorted(names.loaded):
        value = function.__globals__.get(name)
        if isinstance(value, ModuleType):
            yield from _attributes_of(value, attributes)
        elif own and name in function.__globals__ and not name.startswith("__"):
            yield Variable(module, name, name in names.assigned)
    package = function.__globals__.get("__package__")
    for name in sorted(names.imported):
        for spelling in (name, name.partition(".")[0], f"{package}.{name}".rstrip(".")):
            if isinstance(imported := sys.modules.get(spelling), ModuleType):
                yield from _attributes_of(imported, attributes)
    for cell in function.__closure__ or ():  # A module that an enclosing function imported.
        with suppress(ValueError):  # The cell is empty.
            if isinstance(cell.cell_contents, ModuleType):
                yield from _attributes_of(cell.cell_contents, attributes)


def _attributes_of(module: ModuleType, names: list[str]) -> Iterator[Variable]:
    """The variables that code with these attribute names may read, as in `package.config.SIZE`."""
    if not is_users(module) or not pickled_by_name(module):
        return
    for name in names:
        value = vars(module).get(name)
        if isinstance(value, ModuleType):
            yield from _attributes_of(value, [other for other in names if other != name])
        elif name in vars(module) and not name.startswith("__"):
            yield Variable(module, name)


class _Names(NamedTuple):
    """The names in a piece of code, and in the code nested in it."""

    loaded: set[str]  # Globals.
    assigned: set[str]  # Globals.
    imported: set[str]  # Modules.
    mentioned: set[str]  # All, attributes included.


@functools.lru_cache(maxsize=4096)
def _names_in(code: CodeType) -> _Names:
    names = _Names(set(), set(), set(), set(code.co_names))
    for instruction in dis.get_instructions(code):
        if instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
            names.loaded.add(instruction.argval)
        elif instruction.opname == "STORE_GLOBAL":
            names.assigned.add(instruction.argval)
        elif instruction.opname == "IMPORT_NAME":
            names.imported.add(instruction.argval)
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            for ours, theirs in zip(names, _names_in(inner), strict=True):
                ours.update(theirs)
    return names


@functools.cache
def _library_folders() -> tuple[str, ...]:
    folders = [sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()]
    folders += [path for path in sys.path if path.endswith(("site-packages", "dist-packages"))]
    folders.append(str(Path(__file__).parents[1]))
    return tuple(f"{folder}/" for folder in folders)
