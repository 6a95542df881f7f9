"""Pickles whose large arrays travel apart, so that they can be shared instead of copied."""

import importlib
import io
import marshal
import pickle
import sys
import weakref
from collections.abc import Iterable, Mapping, Sequence
from types import CodeType, FunctionType, ModuleType
from typing import Any

import cloudpickle
import numpy as np

from forebay.usercode.generators import global_generators, is_generator

LEAST_APART = 1 << 16  # A smaller array is copied, so keeping labels never pins a batch's images.

_numbered_classes: weakref.WeakValueDictionary[int, type] = weakref.WeakValueDictionary()


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, class_numbers: Mapping[type, int]) -> None:
        self._class_numbers = class_numbers
        self.file = io.BytesIO()
        self.apart: list[memoryview] = []
        self.modules: set[str] = set()
        apart = self.apart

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
            self.modules.add(_module_of(value))
        elif type(value) is getattr(sys.modules.get("torch"), "Tensor", None) and _plain(value):
            self.modules.add("torch")
            halves = value.dtype == sys.modules["torch"].bfloat16
            array = (value.view(sys.modules["torch"].int16) if halves else value).numpy(force=True)
            return _tensor, (array, halves)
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
    pickler = _Pickler(class_numbers or {})
    pickler.dump(value)
    return [pickler.file.getbuffer(), *pickler.apart], pickler.modules


def load(parts: Sequence[Any]) -> Any:
    return pickle.loads(parts[0], buffers=parts[1:])


def dump_code(value: object) -> tuple[list[memoryview], set[str]]:
    """`dump`, taking along the code of modules that a new interpreter could not import."""
    parts, names = dump(value)
    known = cloudpickle.list_registry_pickle_by_value() | {"__main__"}
    lost = [sys.modules[n] for n in names - known if n in sys.modules and not importable(n)]
    for module in lost:
        cloudpickle.register_pickle_by_value(module)
    try:
        return dump(value) if lost else (parts, names)
    finally:
        for module in lost:
            cloudpickle.unregister_pickle_by_value(module)


def imported_by(names: set[str]) -> set[str]:
    """These modules, and those whose names they have imported."""
    modules = [sys.modules[name] for name in names - {"__main__"} if name in sys.modules]
    values = [value for module in modules for value in list(vars(module).values())]
    kinds = (type, FunctionType, ModuleType)
    return names | {_module_of(value) for value in values if issubclass(type(value), kinds)}


def _module_of(value: Any) -> str:
    return str(value.__name__ if isinstance(value, ModuleType) else value.__module__)


def importable(name: str) -> bool:
    """Whether a new interpreter could import this module."""
    root = name.partition(".")[0]
    specs = (finder.find_spec(root, None) for finder in sys.meta_path)
    return root in sys.stdlib_module_names or any(specs)


def _reduce_array(array: Any) -> Any:
    if array.flags.writeable and array.flags.c_contiguous:
        return NotImplemented
    axes = np.argsort([-stride for stride in array.strides], kind="stable")  # Keeps channels last.
    dense = np.require(array.transpose(axes.tolist()), requirements=["C", "W"])
    return np.transpose, (dense, np.argsort(axes).tolist())


def _plain(tensor: Any) -> bool:
    torch = sys.modules["torch"]
    usual = tensor.layout == torch.strided and not (tensor.is_quantized or tensor.is_nested)
    return bool(usual and tensor.is_cpu and not tensor.requires_grad)


def _tensor(array: Any, halves: bool) -> Any:
    torch = importlib.import_module("torch")
    return torch.from_numpy(array).view(torch.bfloat16) if halves else torch.from_numpy(array)
