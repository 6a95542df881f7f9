"""Find the global and class variables that a user's code reads, where pickling leaves them out.

A function or class from a module is pickled as its name. A worker imports that module afresh, so
it would miss what the training process has assigned since, such as `config.SIZE = 224`.
"""

import sys
from collections.abc import Iterator
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

from forebay.usercode.pickling import importable
from forebay.usercode.reach import captured_by, function_of, imports_of, is_users, named_in, uses_of


class Variable(NamedTuple):
    """A name in a module, a class or a function's attributes."""

    owner: Any
    name: str
    assigned: bool = False  # Whether the function that uses it also sets it, with `global`.

    @property
    def value(self) -> Any:
        return vars(self.owner)[self.name]


def pickled_by_name(code: type | FunctionType | ModuleType) -> bool:
    """Whether a worker gets it by importing its module, and not from the pickle."""
    if isinstance(code, ModuleType):
        return code.__name__ != "__main__" and importable(code.__name__)
    module = sys.modules.get(code.__module__)
    return module is not None and "<" not in code.__qualname__ and pickled_by_name(module)


def variables_of(code: type | FunctionType) -> Iterator[Variable]:
    """The variables that this class or function reads directly, and that its pickle lacks."""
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
    for member in map(function_of, members):
        if isinstance(member, FunctionType):
            yield member


def _globals_of(function: FunctionType, by_name: bool) -> Iterator[Variable]:
    uses = uses_of(function.__code__)
    scope = function.__globals__
    home = sys.modules.get(scope.get("__name__", ""))
    captured = captured_by(function)
    loaded = sorted(uses.variables.keys() & scope.keys() - captured.keys())
    found = []
    if by_name and home and vars(home) is scope and is_users(home):
        found = [Variable(home, name, name in uses.globals_assigned) for name in loaded]
    imported = [sys.modules.get(name) for names in imports_of(function) for name in names]
    for value in (*map(scope.get, loaded), *imported, *captured.values()):
        if isinstance(value, ModuleType) and is_users(value):
            reached = named_in(value, uses, set())
            found += [Variable(owner, name) for owner, name in reached if pickled_by_name(owner)]
    for variable in found:
        if not variable.name.startswith("__") and not isinstance(variable.value, ModuleType):
            yield variable
