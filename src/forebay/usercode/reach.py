"""Find what a user's function or class refers to, from its bytecode and without running it."""

import dis
import functools
import gc
import importlib
import importlib.util
import inspect
import os
import sys
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from types import CodeType, FunctionType, GetSetDescriptorType, MemberDescriptorType, ModuleType
from typing import Any

import numpy as np

from forebay.samples.collate import is_tensor

ATOMS: frozenset[type] = frozenset({type(None), bool, int, float, complex, str, bytes})
_PLAIN_CONTAINERS = frozenset({list, tuple, dict})
_PLAIN_DEPTH = 6  # This and `_PLAIN_WIDTH` end the search of a container that holds itself.
_PLAIN_WIDTH = 1 << 22
_RECORDS = (int, float, list, dict, set, deque, Counter, defaultdict, OrderedDict)
_APPENDERS = ("append", "appendleft", "extend", "add")
_VARIABLE_LOADS = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_DEREF", "LOAD_CLASSDEREF")
_ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD")
_OUR_FOLDER = os.path.dirname(os.path.dirname(__file__)) + os.sep
_STANDARD_FOLDER = os.path.dirname(os.__file__) + os.sep


@dataclass
class Uses:
    """How a piece of code, with the code nested in it, uses names.

    A name is "written" where the code only stores into it, as in `n += 1` or `log.append(x)`.
    """

    # For each global or captured variable, the attributes taken from it. None stands for itself.
    variables: defaultdict[str, set[str | None]] = field(default_factory=lambda: defaultdict(set))
    variables_read: set[str] = field(default_factory=set)
    globals_assigned: set[str] = field(default_factory=set)
    attributes_read: set[str] = field(default_factory=set)
    attributes_written: set[str] = field(default_factory=set)
    imports: set[tuple[str, int]] = field(default_factory=set)  # Names, and their leading dots.
    names: set[str] = field(default_factory=set)  # Every name, attributes included.
    texts: set[str] = field(default_factory=set)  # The constants that are strings.


@functools.lru_cache(4096)
def uses_of(code: CodeType) -> Uses:
    uses = Uses()
    for part in _nested(code):
        uses.names.update(part.co_names)
        uses.texts.update(text for text in part.co_consts if isinstance(text, str))
        steps = [step for step in dis.get_instructions(part) if step.opname != "EXTENDED_ARG"]
        # What is loaded only to be stored into begins at the same place in the source as the store.
        stores = {_start(step) for step in steps if step.opname.startswith("STORE_")} - {None}
        for at, step in enumerate(steps[:-1]):
            following = steps[at + 1]
            attribute = following.argval if following.opname in _ATTRIBUTE_LOADS else None
            written = _start(step) in stores or attribute in _APPENDERS
            if step.opname in _VARIABLE_LOADS:
                uses.variables[step.argval].add(attribute)
                if not written:
                    uses.variables_read.add(step.argval)
            elif step.opname in _ATTRIBUTE_LOADS:
                (uses.attributes_written if written else uses.attributes_read).add(step.argval)
            elif step.opname == "STORE_GLOBAL":
                uses.globals_assigned.add(step.argval)
            elif step.opname == "IMPORT_NAME":
                uses.imports.add((step.argval, steps[at - 2].argval))
    return uses


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)


def _start(step: dis.Instruction) -> tuple[int | None, int] | None:
    """Where an instruction's expression begins. Stores of local variables do not count."""
    where = step.positions
    if where is None or where.col_offset is None or step.opname.startswith("STORE_FAST"):
        return None
    return where.lineno, where.col_offset


def is_library(thing: Any) -> bool:
    """Whether a function, class or module is installed, and not among the user's own files."""
    if isinstance(thing, FunctionType):
        return _is_library_file(thing.__code__.co_filename)
    name = module_name(thing)
    module = thing if isinstance(thing, ModuleType) else sys.modules.get(name)
    if name == "__main__" or module is None:
        return False
    if file := vars(module).get("__file__"):
        return _is_library_file(file) or not os.path.isabs(file)
    if name.partition(".")[0] in sys.stdlib_module_names:
        return True
    parent = sys.modules.get(name.rpartition(".")[0])  # An extension's submodules have no files.
    return parent is not None and is_library(parent)


def is_users(code: type | FunctionType | ModuleType) -> bool:
    """Whether it belongs to one of the user's modules, even if a library's decorator made it."""
    module = code if isinstance(code, ModuleType) else sys.modules.get(code.__module__)
    return module is not None and not is_library(module)


def module_name(code: type | FunctionType | ModuleType) -> str:
    return str(code.__name__ if isinstance(code, ModuleType) else code.__module__)


def _is_library_file(path: str) -> bool:
    installed = "site-packages" in path or "dist-packages" in path
    return installed or path.startswith((_OUR_FOLDER, _STANDARD_FOLDER, "<frozen "))


def read_by(function: FunctionType) -> Iterator[tuple[str, Any]]:
    """The values that a function's results can depend on, each with a name.

    A library's function gives only what it was made with, such as the function that it wraps.
    """
    yield "defaults", function.__defaults__
    yield "keyword defaults", function.__kwdefaults__
    captured = captured_by(function)
    if is_library(function):
        yield from captured.items()
        return
    uses = uses_of(function.__code__)
    for name, value in sorted(vars(function).items()):
        if not _only_written(name, value, uses):
            yield f".{name}", value
    for name, attributes in sorted(uses.variables.items()):
        scope = captured if name in function.__code__.co_freevars else function.__globals__
        if name in scope and (name in uses.variables_read or type(scope[name]) not in _RECORDS):
            yield from _narrowed(name, scope[name], attributes, uses)
    if "__class__" in captured:  # `super()` reads it without naming it.
        yield "__class__", captured["__class__"]
    for names in imports_of(function):
        for module in _users_modules(*names):
            yield from _read_in(module, uses)
    if uses.names & {"environ", "getenv"}:
        yield "environment", [(key, os.environ.get(key)) for key in sorted(uses.texts)]


def captured_by(function: FunctionType) -> dict[str, Any]:
    """The variables that a function takes from the functions around it."""
    captured = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # It has no value yet.
            captured[name] = cell.cell_contents
    return captured


def imports_of(function: FunctionType) -> Iterator[tuple[str, str]]:
    """The full name of each module that a function imports when it runs, and its top package."""
    for name, dots in sorted(uses_of(function.__code__).imports):
        with suppress(Exception):  # If the function needs it, the function will raise the same.
            package = function.__globals__.get("__package__")
            name = importlib.util.resolve_name("." * dots + name, package)
            yield name, name.partition(".")[0]


def _narrowed(
    name: str, value: Any, attributes: set[str | None], uses: Uses
) -> Iterator[tuple[str, Any]]:
    """Only the attributes that are used, so that `args.size` does not depend on `args.rank`."""
    named = sorted(each for each in attributes if each is not None)
    if None in attributes or isinstance(value, type):
        yield name, value
    elif isinstance(value, ModuleType):
        yield from [(name, value)] if is_library(value) else _read_in(value, uses)
    elif all(_is_stored_on(value, each) for each in named):
        for each in named:
            if not _only_written(each, vars(value)[each], uses):
                yield f"{name}.{each}", vars(value)[each]
    else:
        yield name, value


def _is_stored_on(value: Any, name: str) -> bool:
    stored = attributes_of(value)
    return name in stored and inspect.getattr_static(value, name) is stored[name]


def _only_written(name: str, value: Any, uses: Uses) -> bool:
    written = name in uses.attributes_written and name not in uses.attributes_read
    return written and type(value) in _RECORDS


def named_in(module: ModuleType, uses: Uses, seen: set[str]) -> Iterator[tuple[ModuleType, str]]:
    """The variables that code may reach through a user's module, as in `package.config.SIZE`."""
    seen.add(module.__name__)
    for name in sorted(uses.names & vars(module).keys()):
        value = vars(module)[name]
        if not isinstance(value, ModuleType) or is_library(value):
            yield module, name
        elif value.__name__ not in seen:
            yield from named_in(value, uses, seen)


def _read_in(module: ModuleType, uses: Uses) -> Iterator[tuple[str, Any]]:
    for owner, name in named_in(module, uses, set()):
        value = vars(owner)[name]
        if not _only_written(name, value, uses):
            yield f"{owner.__name__}.{name}", value


def _users_modules(name: str, top: str) -> list[ModuleType]:
    """Import a module and its top package, if they are the user's own."""
    with suppress(Exception):  # If the function needs it, the function will raise the same error.
        if top not in sys.modules:
            spec: Any = importlib.util.find_spec(top)
            where = spec.origin or next(iter(spec.submodule_search_locations))
            if top in sys.stdlib_module_names or _is_library_file(where):
                return []
        if not is_library(importlib.import_module(top)):
            return [importlib.import_module(each) for each in dict.fromkeys((name, top))]
    return []


def members_of(owner: type | ModuleType) -> Iterator[tuple[str, Any]]:
    """The methods and values in a user's class or module, without Python's own bookkeeping."""
    if isinstance(owner, type):
        yield "bases", owner.__bases__
    skipped = counters_of(owner) if isinstance(owner, type) else set()
    for name, value in sorted(vars(owner).items()):
        value = function_of(value)
        if isinstance(value, GetSetDescriptorType | MemberDescriptorType) or name == "_abc_impl":
            continue
        if name.startswith("_") and name.endswith("_"):
            if isinstance(value, FunctionType) or name in ("__call__", "__getitem__"):
                yield name, value
        elif not is_counter(name, value, skipped):
            yield name, value


def function_of(member: Any) -> Any:
    """The function behind a property or a static or class method. Anything else is returned."""
    if isinstance(member, staticmethod | classmethod):
        return member.__func__
    if isinstance(member, property):
        return member.fget
    return member.func if isinstance(member, functools.cached_property) else member


def counters_of(kind: type) -> set[str]:
    """The attributes that each call of an object writes to, and that none of its methods reads."""
    written: set[str] = set()
    read: set[str] = set()
    for base in kind.__mro__[:-1]:
        if is_library(base):
            continue
        for name, member in vars(base).items():
            method = function_of(member)
            if isinstance(method, FunctionType):
                uses = uses_of(getattr(inspect.unwrap(method), "__code__", method.__code__))
                read |= uses.attributes_read | uses.texts
                if name in ("__call__", "__getitem__"):
                    written |= uses.attributes_written
    return written - read


def is_counter(name: str, value: Any, counters: set[str]) -> bool:
    return name in counters and type(value) in _RECORDS


def attributes_of(value: Any) -> dict[str, Any]:
    """An object's `__dict__`, without calling any `__getattr__` of its own."""
    try:
        found = object.__getattribute__(value, "__dict__")
    except (AttributeError, TypeError):
        return {}
    return found if isinstance(found, dict) else {}


def is_array(value: Any) -> bool:
    """Whether it is a NumPy array or a dense tensor."""
    if not is_tensor(value):
        return type(value) in (np.ndarray, np.memmap)
    unusual = value.is_quantized or value.is_nested or value.is_meta
    return value.layout == sys.modules["torch"].strided and not unusual


def is_dataset(value: Any) -> bool:
    """Whether it is a `Dataset`, whose own pickle is opaque bytes that hide its functions."""
    return type(value).__module__ == "forebay.dataset.dataset"


def parts_of_dataset(dataset: Any) -> tuple[Any, ...]:
    return dataset._source, dataset._steps


def is_plain(values: Iterable[Any], atoms: frozenset[type] = ATOMS) -> bool:
    """Whether these are only atoms, and lists, tuples and dicts of them. It runs at C's speed."""
    level = list(values)
    for _ in range(_PLAIN_DEPTH):
        kinds = set(map(type, level)) - atoms
        if not kinds:
            return True
        if not kinds <= _PLAIN_CONTAINERS:
            return False
        containers = [value for value in level if type(value) in _PLAIN_CONTAINERS]
        if sum(map(len, containers)) > _PLAIN_WIDTH:
            return False
        level = gc.get_referents(*containers)
    return False
