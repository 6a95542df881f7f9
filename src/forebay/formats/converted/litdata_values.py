"""LitData's values: the leaves of a sample, and the dicts, lists and tuples that hold them."""

import json
import math
import pickle
import struct
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from forebay.formats.converted import shard_values as values
from forebay.formats.converted.shard_values import Encoding

GROUP_ROWS = 256  # The rows in an Arrow batch and, unless the index says otherwise, in a frame.

_REALS = dict(enumerate(("i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", "f4", "f8")))
# Most of torch's types have two codes. 10 is bfloat16, which LitData cannot write.
TORCH_TYPES = {
    **dict(enumerate(("f4", "f4", "f8", "f8", "c8", "c8", "c16", "c16", "f2", "f2"))),
    **dict(enumerate(("u1", "i1", "i2", "i2", "i4", "i4", "i8", "i8", "?", "u2"), 11)),
}
# Whole files, which stay bytes. A name may go on with ":" and the file's extension.
MEDIA = {"bytes", "file", "jpeg", "image", "tiff", "tifffile", "video", "audio"}
MEDIA |= {"nifti", "mesh", "pdf", "graph"}
DICTS = ("builtins.dict", "collections.OrderedDict", "collections.defaultdict")
SEQUENCES = {"builtins.list": list, "collections.deque": list}  # The others are tuples.


def _array(types: dict[int, str], orders: str, data: bytes) -> NDArray[Any]:
    """Decode an array. Its type's code, rank and shape come first, in any of these byte orders."""
    for order in orders:
        code, rank = struct.unpack_from(f"{order}II", data)
        if code in types and rank <= 64:
            dtype = np.dtype(types[code])
            shape = struct.unpack_from(f"{order}{rank}I", data, 8)
            if 8 + 4 * rank + dtype.itemsize * math.prod(shape) == len(data):
                return values.array(dtype, shape, data, 8 + 4 * rank)
    raise ValueError("its type is unknown, or its shape does not fit its size")


class _TaggedJson:
    """LitData's compact form of JSON: each value is a byte that tells its kind, and then itself."""

    def __init__(self, data: bytes) -> None:
        self._data = data
        self._at = 0

    def value(self) -> Any:
        match self._number("B"):
            case 0:
                return json.loads(self._text())
            case 1:
                return [self._text() for _ in self._counted()]
            case 2 | 3 | 4 as tag:
                return list(self._numbers(f"{len(self._counted())}{'qd?'[tag - 2]}"))
            case 5:
                return {self._text(): self.value() for _ in self._counted()}
            case 6:  # A list of dicts with the same keys.
                rows = self._counted()
                keys = [self._text() for _ in self._counted()]
                return [{key: self.value() for key in keys} for _ in rows]
            case 7 | 17:
                return self._text()
            case 8 | 9 | 10 | 18 | 19 | 20 as tag:
                return self._number("qd?"[(tag - 8) % 10])
            case 11 | 16:
                return None
            case tag:
                raise ValueError(f"it has the unknown tag {tag}")

    def _numbers(self, layout: str) -> tuple[Any, ...]:
        found = struct.unpack_from(f"<{layout}", self._data, self._at)
        self._at += struct.calcsize(f"<{layout}")
        return found

    def _number(self, layout: str) -> Any:
        return self._numbers(layout)[0]

    def _counted(self) -> range:
        if (count := self._number("I")) > len(self._data):
            raise ValueError("it is cut short")
        return range(count)

    def _text(self) -> str:
        return bytes.decode(self._number(f"{self._number('I')}s"))


def _json(data: bytes) -> Any:
    return values.json_text(data) if data[0] > 0x20 else _TaggedJson(data).value()


LEAVES = {
    encoding.name: encoding
    for encoding in [
        Encoding("int", dtype=np.dtype("i8")),
        Encoding("float", dtype=np.dtype("f8")),
        Encoding("bool", dtype=np.dtype("?")),
        Encoding("str", bytes.decode),
        Encoding("text", bytes.decode),
        Encoding("json", _json),
        Encoding("jpeg_array", partial(values.several, bytes, 0)),
        Encoding("pickle", pickle.loads, late=True),
        Encoding("pil", values.pixels, late=True),
        Encoding("tensor", partial(_array, TORCH_TYPES, "><"), late=True),  # "<" before 0.2.57.
    ]
}


def numpy_types(config: Any) -> dict[int, str]:
    """NumPy's types by their codes, which changed in 0.2.17, the release that added this key."""
    if "encryption" in config:
        return _REALS | {11: "c8", 12: "c16", 13: "?"}
    return _REALS | {12: "c8", 13: "c16", 15: "?"}


def bare_type(name: str, numpy: dict[int, str]) -> np.dtype[Any] | None:
    """The type of a one-dimensional array that is stored as its values alone."""
    kind, _, code = name.partition(":")
    types = {"no_header_numpy": numpy, "no_header_tensor": TORCH_TYPES}.get(kind, {})
    found = types.get(int(code)) if code.isdigit() else None
    return None if found is None else np.dtype(found)


def leaf(name: str, numpy: dict[int, str]) -> Encoding | None:
    if (dtype := bare_type(name, numpy)) is not None:
        return Encoding(f"{dtype}[]", partial(values.array, dtype, (-1,)), late=True)
    if name == "numpy":
        return Encoding(name, partial(_array, numpy, "<"), late=True)
    if (kind := name.partition(":")[0]) in MEDIA:
        return Encoding(kind)
    return LEAVES.get(name)


class Node(NamedTuple):
    """A sample's structure, or a part of it."""

    kind: str | None  # None for a leaf.
    keys: tuple[Any, ...] | None  # The keys, for a dict.
    children: tuple["Node", ...]

    @classmethod
    def parse(cls, spec: Any) -> "Node":
        kind = spec["type"]
        keys = None
        if kind in DICTS:
            context = spec["context"]
            keys = json.loads(context) if isinstance(context, str) else context["dict_context"]
            keys = tuple(keys)
        return cls(kind, keys, tuple(map(cls.parse, spec["children_spec"])))

    @property
    def leaves(self) -> int:
        return 1 if self.kind is None else sum(child.leaves for child in self.children)

    def build(self, leaves: Iterator[Any]) -> Any:
        if self.kind is None:
            return next(leaves)
        children = [child.build(leaves) for child in self.children]
        if self.keys is not None:
            return dict(zip(self.keys, children, strict=True))
        return SEQUENCES.get(self.kind, tuple)(children)


def nested(node: Node, encodings: list[Encoding]) -> Encoding:
    """The encoding of a column with this structure and these leaves."""
    if node.kind is None:
        return encodings[0]
    name = repr(node.build(encoding.name for encoding in encodings))
    return Encoding(name, partial(_build, node, encodings), any(each.late for each in encodings))


def _build(node: Node, encodings: list[Encoding], stored: Any) -> Any:
    parts = (stored,) if len(encodings) == 1 else stored
    return node.build(map(Encoding.value, encodings, parts))
