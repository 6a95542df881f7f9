"""Pickles whose large arrays travel apart, so that they can be shared instead of copied."""

import importlib
import io
import marshal
import pickle
import sys
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from types import CodeType, FunctionType, ModuleType
from typing import Any

import cloudpickle
import numpy as np

from forebay.usercode.generators import global_generators, is_generator
from forebay.usercode.reach import is_array, module_name

LEAST_APART = 1 << 16  # A smaller array is copied, so keeping labels never pins a batch's images.

_numbered_classes: weakref.WeakValueDictionary[int, type] = weakref.WeakValueDictionary()


class _SharingPickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Keeps large buffers out of the pickle, and notes the modules that the pickle names."""

    def __init__(self, class_numbers: Mapping[type, int]) -> None:
        self._class_numbers = class_numbers
        self.file = io.BytesIO()
        self.apart: list[memoryview] = []
        self.modules: set[str] = set()
        apart = self.apart  # Naming `self` in the callback would make a cycle that keeps a batch.

        def in_band(buffer: pickle.PickleBuffer) -> bool:
            if large := buffer.raw().nbytes >= LEAST_APART:
                apart.append(buffer.raw())
            return not large

        super().__init__(self.file, pickle.HIGHEST_PROTOCOL, buffer_callback=in_band)

    def reducer_override(self, value: Any) -> Any:
        if type(value) is np.ndarray:
            return _reduce_array(value)
        if is_generator(value) and value in (shared := global_generators()):
            return _global_generator, (shared.index(value),)  # A copy would never be seeded.
        if type(value) is CodeType:  # cloudpickle would drop its file's name from tracebacks.
            return marshal.loads, (marshal.dumps(value),)
        if self._class_numbers and isinstance(value, type) and value in self._class_numbers:
            return _numbered_class, (self._class_numbers[value],)
        if isinstance(value, type | FunctionType | ModuleType):
            self.modules.add(module_name(value))
        elif _is_plain_tensor(value):
            self.modules.add("torch")
            torch = sys.modules["torch"]
            halves = value.dtype == torch.bfloat16  # NumPy has no such type.
            stored = value.view(torch.int16) if halves else value
            return _tensor, (stored.numpy(force=True), halves)
        return super().reducer_override(value)


def number_classes(classes: Iterable[type]) -> dict[type, int]:
    """Numbers by which a worker can name these classes in what it sends back to this process.

    cloudpickle would send a script's class whole, and loading that overwrites the class's
    attributes here with the worker's older ones.
    """
    numbers = {each: id(each) for each in classes}
    _numbered_classes.update({number: each for each, number in numbers.items()})
    return numbers


def _global_generator(number: int) -> Any:
    if number >= len(global_generators()):
        importlib.import_module("torch")
    return global_generators()[number]


def _numbered_class(number: int) -> type:
    return _numbered_classes[number]


def dump(
    value: object, class_numbers: Mapping[type, int] | None = None
) -> tuple[list[memoryview], set[str]]:
    """The pickle and then its large buffers, and the modules that it names."""
    pickler = _SharingPickler(class_numbers or {})
    pickler.dump(value)
    return [pickler.file.getbuffer(), *pickler.apart], pickler.modules


def load(parts: Sequence[Any]) -> Any:
    return pickle.loads(parts[0], buffers=parts[1:])


def dump_code(value: object) -> tuple[list[memoryview], set[str]]:
    """`dump`, taking along the code of modules that a new interpreter could not import."""
    parts, names = dump(value)
    lost = [name for name in names - {"__main__"} if name in sys.modules and not importable(name)]
    with by_value(lost):
        return dump(value) if lost else (parts, names)


@contextmanager
def by_value(modules: Iterable[str]) -> Iterator[None]:
    """Meanwhile, have cloudpickle send these modules' code instead of their names."""
    with ExitStack() as undo:
        for name in set(modules) - cloudpickle.list_registry_pickle_by_value():
            cloudpickle.register_pickle_by_value(sys.modules[name])
            undo.callback(cloudpickle.unregister_pickle_by_value, sys.modules[name])
        yield


def imported_by(names: set[str]) -> set[str]:
    """These modules, and those whose names they have imported."""
    modules = [sys.modules[name] for name in names - {"__main__"} if name in sys.modules]
    values = [value for module in modules for value in list(vars(module).values())]
    kinds = (type, FunctionType, ModuleType)
    return names | {module_name(value) for value in values if issubclass(type(value), kinds)}


def importable(name: str) -> bool:
    """Whether a new interpreter could import this module."""
    root = name.partition(".")[0]
    specs = (finder.find_spec(root, None) for finder in sys.meta_path)
    return root in sys.stdlib_module_names or any(specs)


def _reduce_array(array: Any) -> Any:
    """Make the array writable and dense, with its axes in the same order in memory."""
    if array.flags.writeable and array.flags.c_contiguous:
        return NotImplemented
    axes = np.argsort([-stride for stride in array.strides], kind="stable")  # Keeps channels last.
    dense = np.require(array.transpose(axes.tolist()), requirements=["C", "W"])
    return np.transpose, (dense, np.argsort(axes).tolist())


def _is_plain_tensor(value: Any) -> bool:
    """Whether an array holds all that there is to know of it."""
    exact = type(value) is getattr(sys.modules.get("torch"), "Tensor", None)
    return bool(exact and is_array(value) and value.is_cpu and not value.requires_grad)


def _tensor(array: Any, halves: bool) -> Any:
    torch = importlib.import_module("torch")
    tensor = torch.from_numpy(array)
    return tensor.view(torch.bfloat16) if halves else tensor
