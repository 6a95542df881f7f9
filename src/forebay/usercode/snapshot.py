"""What workers are sent of the user's code and data, and a digest that tells when it changes."""

import copy
import os
import pickle
import sys
from collections.abc import Iterator, Sized
from contextlib import ExitStack, contextmanager, suppress
from types import CodeType, FunctionType, ModuleType, SimpleNamespace
from typing import Any

import cloudpickle
import numpy as np
import xxhash

from forebay._errors import UsageError
from forebay.samples.collate import is_tensor
from forebay.usercode.pickling import by_value, dump, dump_code, load, number_classes
from forebay.usercode.reach import is_dataset, is_users, parts_of_dataset
from forebay.usercode.variables import (
    Variable,
    code_within,
    pickled_by_name,
    variables_of,
)

MOST_OBJECTS = 1000  # Only this many objects are watched for files that they open later.
LEAST_LONG = 1024  # A container with this many items is worth hashing with `_hash_plain`.
MOST_ITEM_BYTES = 1024  # A larger average suggests that the items share something large.


class Snapshot:
    """A program, with the variables that its code reads, as they are at one moment."""

    def __init__(self, program: object) -> None:
        self._program = program
        self._seen = _Encountered()
        self._variables: list[Variable] = []
        digest = _hash(program, self._seen)
        self.picklable = digest is not None
        digests = [digest or os.urandom(16), *self._hash_variables()]
        self.digest = xxhash.xxh3_128_digest(repr(digests).encode())

    @contextmanager
    def without_new_handles(self) -> Iterator[None]:
        """Hide the files and connections that the user's objects have opened since this moment.

        A dataset often opens its file on first use, and each worker then opens one for itself.
        """
        with ExitStack() as undo:
            for attributes, names, blanks in self._seen.objects:
                for name, value in list(attributes.items()):
                    was_blank = name in blanks or name not in names
                    if was_blank and _hash(value, _Encountered()) is None:
                        undo.callback(attributes.__setitem__, name, value)
                        if name in blanks:
                            attributes[name] = copy.copy(blanks[name])
                        else:
                            del attributes[name]
            yield

    def dump(self) -> tuple[list[memoryview], set[str]]:
        """The pickle, and the modules that it names.

        Loading it assigns the variables, and gives those assignments, the program and the numbers
        of its classes.
        """
        assignments = []
        for variable in self._variables:
            with suppress(Exception):
                assignments.append(_Assignment(variable))
        classes = [code for code in self._seen.code if isinstance(code, type) and is_users(code)]
        numbers = number_classes(each for each in classes if not pickled_by_name(each))
        try:
            return dump_code((assignments, self._program, numbers))
        except Exception as error:
            raise UsageError(
                f"the dataset's functions cannot be sent to worker processes: {error}. Open files "
                "and connections inside the function, or pass num_workers=0."
            ) from error

    def _hash_variables(self) -> list[tuple[str, bytes | None]]:
        digests: dict[tuple[int, str], bytes | None] = {}
        found: list[Variable] = []
        seen: set[int] = set()
        for code in self._seen.code:  # It grows, as variables and classes lead to more code.
            if id(code) in seen:
                continue
            seen.add(id(code))
            if not is_users(code):
                continue
            self._seen.code.extend(code_within(code))
            for variable in variables_of(code):
                found.append(variable)
                if _key(variable) not in digests:
                    digests[_key(variable)] = _hash(variable.value, self._seen)
        # A worker makes its own of what cannot be pickled. Where a function opens that on first
        # use, the worker must also keep the globals with which the function keeps track of it.
        unsent = {key for key, digest in digests.items() if digest is None}
        lazy = {id(each.owner) for each in found if each.assigned and _key(each) in unsent}
        unsent |= {_key(each) for each in found if each.assigned and id(each.owner) in lazy}
        sent = {_key(each): each for each in found if _key(each) not in unsent}
        self._variables = list(sent.values())
        return [(variable.name, digests[key]) for key, variable in sent.items()]


def _key(variable: Variable) -> tuple[int, str]:
    return id(variable.owner), variable.name


class _Assignment:
    """Unpickling it gives a variable the value that it had in the training process."""

    def __init__(self, variable: Variable) -> None:
        parts = [np.frombuffer(part, np.uint8) for part in dump_code(variable.value)[0]]
        self._arguments = (variable.owner, variable.name, parts)

    def __reduce__(self) -> tuple[Any, ...]:
        return _assign, self._arguments


def _assign(owner: Any, name: str, parts: list[Any]) -> None:
    """An equal value is left in place, since other code may compare with it by identity."""
    with suppress(Exception):
        if dump(vars(owner)[name])[0] == [part.data for part in parts]:
            return
    with suppress(Exception):  # What cannot be rebuilt here stays as the import made it.
        setattr(owner, name, load(parts))


class _Encountered:
    """What hashing has come across."""

    def __init__(self) -> None:
        self.pinned: list[object] = []  # Objects hashed by address. Holding them keeps it unique.
        self.code: list[type | FunctionType] = []
        # Each object's attributes, their names at the time, and those that were None or empty.
        self.objects: list[tuple[dict[str, Any], set[str], dict[str, Any]]] = []

    def add_object(self, attributes: dict[str, Any]) -> None:
        blanks = {
            name: copy.copy(value)
            for name, value in attributes.items()
            if value is None or (isinstance(value, dict | list) and not value)
        }
        self.objects.append((attributes, set(attributes), blanks))


def _hash(value: object, seen: _Encountered) -> bytes | None:
    """The digest of a value's pickle, or None if it cannot be pickled."""
    hasher = _PickleHasher(seen)
    try:
        hasher.dump(value)
    except Exception:
        return None
    return hasher.hash.digest()


class _PickleHasher(cloudpickle.Pickler):  # type: ignore[misc]
    """Hashes a pickle without keeping it. Large values that cannot change are not read."""

    def __init__(self, seen: _Encountered) -> None:
        digest = xxhash.xxh3_128()
        self.hash = digest
        self._seen = seen
        self._long: dict[int, tuple[bytes | None, object]] = {}  # Holding a value keeps its id.
        file = SimpleNamespace(write=lambda data: digest.update(pickle.PickleBuffer(data).raw()))
        super().__init__(file, pickle.HIGHEST_PROTOCOL)

    def persistent_id(self, value: Any) -> bytes | None:
        """A long container of plain values, such as a list of paths, stands as its own hash."""
        if type(value) not in (list, tuple, dict) or len(value) < LEAST_LONG:
            return None
        if id(value) not in self._long:
            self._long[id(value)] = (_hash_plain(value), value)
        return self._long[id(value)][0]

    def reducer_override(self, value: Any) -> Any:
        """The pickle is never loaded, so `str` can stand in for any constructor."""
        if value is str or type(value) is np.ndarray:
            return NotImplemented
        if isinstance(value, type | FunctionType):
            self._seen.code.append(value)
            if is_users(value) and not pickled_by_name(value):
                with by_value([value.__module__]):  # cloudpickle may think it importable.
                    return super().reducer_override(value)
        elif isinstance(value, ModuleType) and is_users(value) and not pickled_by_name(value):
            return str, (), {k: v for k, v in vars(value).items() if not k.startswith("__")}
        elif isinstance(value, ModuleType | CodeType) or _is_constant(value):
            self._seen.pinned.append(value)
            return str, (id(value),)
        elif is_dataset(value):
            return str, (), parts_of_dataset(value)
        elif is_tensor(value) and value.is_cpu:
            with suppress(TypeError, RuntimeError):  # NumPy lacks some types and layouts.
                return str, (value.numpy(force=True),)
        elif len(self._seen.objects) < MOST_OBJECTS and type(value).__dictoffset__:
            self._seen.add_object(vars(value))
        return super().reducer_override(value)


class _PlainPickler(pickle.Pickler):
    """A pickler that refuses all but built-in values."""

    def reducer_override(self, value: Any) -> Any:
        raise pickle.PicklingError


def _hash_plain(container: Sized) -> bytes | None:
    """A quick digest, or None unless the container holds only small built-in values."""
    digest = xxhash.xxh3_128()
    room = MOST_ITEM_BYTES * len(container)

    def write(data: bytes) -> None:
        nonlocal room
        room -= len(data)
        if room < 0:
            raise pickle.PicklingError
        digest.update(data)

    pickler = _PlainPickler(SimpleNamespace(write=write), pickle.HIGHEST_PROTOCOL)
    pickler.fast = True
    try:
        pickler.dump(container)
    except (pickle.PicklingError, ValueError, RecursionError):  # The last two are from cycles.
        return None
    return digest.digest()


def _is_constant(value: Any) -> bool:
    """Whether it is an Arrow table, or an array over a file that is mapped read-only."""
    if isinstance(value, np.memmap):
        return value.mode == "r"
    arrow = sys.modules.get("pyarrow")
    return arrow is not None and isinstance(value, arrow.Table | arrow.RecordBatch)
