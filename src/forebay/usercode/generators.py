"""Find the random generators that a user's function holds, and read and set their states."""

import base64
import functools
import itertools
import json
import pickle
import random
import sys
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from types import (
    BuiltinMethodType,
    FunctionType,
    MappingProxyType,
    MemberDescriptorType,
    MethodType,
    MethodWrapperType,
    ModuleType,
)
from typing import Any

import numpy as np
import xxhash

from forebay.samples.collate import is_tensor
from forebay.usercode.reach import ATOMS, attributes_of, is_library, is_plain, members_of, read_by

LONG = 64  # A container with more items is searched once, and what it holds is remembered.
_CHUNK = 1024
_CONTAINERS = (list, tuple, dict, set, frozenset, deque, MappingProxyType)
_LEAVES: frozenset[type] = ATOMS | {np.ndarray, *np.sctypeDict.values()}
# These packages' objects lead to the whole process, and to nothing that a function draws from.
_PLUMBING = ("logging", "threading", "asyncio", "concurrent", "multiprocessing")

Found = list[tuple[str, Any]]  # Generators, each with the path by which it was reached.


def is_generator(value: Any) -> bool:
    kind = type(value)
    if issubclass(kind, random.Random):
        return not issubclass(kind, random.SystemRandom)
    numpys = (np.random.Generator, np.random.RandomState, np.random.BitGenerator)
    return issubclass(kind, numpys) or issubclass(kind, _torch("Generator", ()))


def _torch(name: str, default: Any) -> Any:
    return getattr(sys.modules.get("torch"), name, default)


def global_generators() -> list[Any]:
    """The generators of `random`, of `np.random` and, once it is imported, of torch."""
    found = [random._inst, np.random.mtrand._rand, _torch("default_generator", None)]
    return [generator for generator in found if generator is not None]


def state_of(generator: Any) -> Any:
    if isinstance(generator, random.Random):
        return generator.getstate()
    if isinstance(generator, np.random.BitGenerator):
        return generator.state
    if isinstance(generator, np.random.RandomState):
        return generator.get_state(legacy=False)
    return generator.get_state()


def state_text(generator: Any) -> str:
    """A generator's state as a saved loader state holds it: JSON, or base64 for torch's."""
    state = state_of(generator)
    if is_tensor(state):
        return base64.b64encode(state.numpy()).decode()
    return json.dumps(state, default=np.ndarray.tolist)


def set_state_text(generator: Any, text: str) -> None:
    if isinstance(generator, _torch("Generator", ())):
        state = sys.modules["torch"].ByteTensor(list(base64.b64decode(text)))
    else:
        state = json.loads(text)
    if isinstance(generator, random.Random):
        state = (state[0], tuple(state[1]), state[2])
    set_state(generator, state)


def state_digest(generator: Any) -> int:
    state = state_of(generator)
    return xxhash.xxh3_64_intdigest(pickle.dumps(state.numpy() if is_tensor(state) else state))


def set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, random.Random):
        generator.setstate(state)
    elif isinstance(generator, np.random.BitGenerator):
        generator.state = state
    else:
        generator.set_state(state)


def seed(generator: Any, key: int) -> None:
    if isinstance(generator, random.Random):
        generator.seed(key)
    elif isinstance(generator, np.random.BitGenerator):
        generator.state = type(generator)(key).state
    elif isinstance(generator, np.random.RandomState):
        bits = generator._bit_generator
        if isinstance(bits, np.random.MT19937):
            generator.seed([key >> 32, key & 0xFFFFFFFF])
        else:
            generator.set_state(dict(type(bits)(key).state))
    else:
        generator.manual_seed(key)


class GeneratorSearch:
    """Finds the generators that one function can reach. Call it again if they may have changed."""

    def __init__(self, function: Any) -> None:
        self._function = function
        self._long: dict[int, tuple[Any, Found]] = {}  # By `id`, which holding them keeps unique.

    def __call__(self) -> Found:
        """The generators, but for the global ones. Paths are the same in every process."""
        remembered = self._long
        self._long = {}
        shared = (*global_generators(), np.random.mtrand._rand._bit_generator)
        seen = {id(each): each for each in shared}
        found: dict[int, tuple[str, Any]] = {}
        for path, generator in self._search([("", self._function)], seen, remembered):
            found.setdefault(id(generator), (path, generator))
        return list(found.values())

    def _search(
        self,
        start: Iterable[tuple[str, Any]],
        seen: dict[int, Any],
        remembered: dict[int, tuple[Any, Found]] | None,
    ) -> Found:
        found: Found = []
        waiting = deque(start)
        while waiting:
            path, value = waiting.popleft()
            if id(value) in seen:
                continue
            seen[id(value)] = value
            if issubclass(type(value), np.random.Generator):
                waiting.append((path, value.bit_generator))
            elif is_generator(value):
                found.append((path, value))
            elif remembered is not None and _is_long(value):
                entry = remembered.get(id(value))
                if entry is None:
                    entry = (value, self._search(_parts(path, value), dict(seen), None))
                self._long[id(value)] = entry
                found += entry[1]
            else:
                waiting.extend(_parts(path, value))
        return found


def _is_long(value: Any) -> bool:
    if type(value) is np.ndarray:
        return value.size > LONG
    return any(issubclass(type(value), kind) and kind.__len__(value) > LONG for kind in _CONTAINERS)


def _parts(path: str, value: Any) -> Iterator[tuple[str, Any]]:
    for name, part in _references(value):
        empty = type(part) in _CONTAINERS and not part
        if type(part) not in ATOMS and not empty:
            yield xxhash.xxh3_64_hexdigest(ascii((path, name)).encode()), part


def _references(value: Any) -> Iterator[tuple[object, Any]]:
    kind: Any = type(value)
    if issubclass(kind, FunctionType | type | ModuleType):
        if kind is FunctionType:
            yield from read_by(value)
        elif not is_library(value):
            yield from members_of(value)
        if not isinstance(value, ModuleType) and is_library(value):
            yield from _at_the_top_of(str(value.__module__))
    elif kind in (MethodType, BuiltinMethodType, MethodWrapperType):
        yield "self", value.__self__
        yield "function", getattr(value, "__func__", None)
    elif str(kind.__module__).partition(".")[0] not in _PLUMBING:
        yield from _items(value)
        if kind not in _CONTAINERS:
            yield from list(attributes_of(value).items())
            for slot in _slots(kind):
                with suppress(AttributeError):  # It is not set.
                    yield slot.__name__, slot.__get__(value)
            yield "class", kind


def _items(value: Any) -> Iterator[tuple[object, Any]]:
    kind = type(value)
    if kind is np.ndarray and value.dtype == object:
        value = value.ravel().tolist()
    base: Any = next((each for each in _CONTAINERS if issubclass(type(value), each)), None)
    if base is None:
        return
    keyed = base in (dict, MappingProxyType)
    values = list(base.values(value) if keyed else base.__iter__(value))
    keys = list(base.keys(value)) if keyed else range(len(values))
    for start in range(0, len(values), _CHUNK):
        chunk = values[start : start + _CHUNK]
        if len(values) <= LONG or not is_plain(chunk, _LEAVES):
            for at, key, item in zip(itertools.count(start), keys[start : start + _CHUNK], chunk):
                yield key if type(key) in ATOMS else at, item


@functools.lru_cache(1024)
def _slots(kind: type) -> list[MemberDescriptorType]:
    """The members of `__slots__`, and the fields of built-in types such as `functools.partial`."""
    members = (member for base in kind.__mro__ for member in vars(base).values())
    slots = (member for member in members if isinstance(member, MemberDescriptorType))
    return [slot for slot in slots if not slot.__name__.startswith("__")]


def _at_the_top_of(module: str) -> Iterator[tuple[str, Any]]:
    """An installed module's own generators. Its other globals are not searched."""
    if module in sys.modules:
        for name in _generator_names(sys.modules[module]):
            yield name, getattr(sys.modules[module], name, None)


@functools.lru_cache(1024)
def _generator_names(module: ModuleType) -> list[str]:
    return [name for name, value in list(vars(module).items()) if is_generator(value)]
