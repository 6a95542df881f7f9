"""One sample's values as the bytes of a cache entry, and many samples' values as a batch again."""

import io
import pickle
import struct
from typing import Any, NamedTuple

import numpy as np

from forebay._errors import UsageError
from forebay.formats.base import Column, Columns
from forebay.samples.samples import Loose, Ragged, items

# The module and class that earlier entries name. This is stored text, and must not follow a move.
_EARLIER_LOOSE = ("forebay", "dataset", "samples", "Loose")
_ALIGNMENT = 16
_COUNT = struct.Struct("<Q")


class CachedSample(NamedTuple):
    """One sample's values, as columns of one, and the notes that steps have made of it."""

    values: Columns | Loose
    notes: dict[str, Any]


def join_values(parts: list[Columns | Loose]) -> Columns | Loose:
    """Samples' values side by side, with the types that the steps gave them."""
    tables = [part for part in parts if not isinstance(part, Loose)]
    if len(tables) == len(parts) and all(part.keys() == tables[0].keys() for part in tables):
        return {name: _join_column([part[name] for part in tables]) for name in tables[0]}
    return Loose(
        part[0] if isinstance(part, Loose) else {name: items(one)[0] for name, one in part.items()}
        for part in parts
    )


def _join_column(parts: list[Column]) -> Column:
    if all(type(part) is list for part in parts):
        return [part[0] for part in parts]
    if any(isinstance(part, Ragged) for part in parts):
        return Ragged(part[0] for part in parts)
    arrays = [part for part in parts if isinstance(part, np.ndarray)]
    if len(arrays) < len(parts) or len({(part.shape, part.dtype) for part in arrays}) > 1:
        return Loose(items(part)[0] for part in parts)
    if any(isinstance(part, np.ma.MaskedArray) for part in arrays):
        return np.ma.concatenate(arrays)  # type: ignore[no-any-return, no-untyped-call]
    order = np.argsort([-stride for stride in arrays[0].strides[1:]], kind="stable") + 1
    joined = np.concatenate([part.transpose(0, *order) for part in arrays])  # Keeps channels last.
    return joined.transpose(0, *np.argsort(order) + 1)


class _ValuePickler(pickle.Pickler):
    """Pickles a sample, with its arrays' memory out of band."""

    def reducer_override(self, value: Any) -> Any:
        """Keep an image channels-last. NumPy's own way is also five times as slow to load."""
        if type(value) is not np.ndarray or value.dtype.kind not in "biuf" or not value.size:
            return NotImplemented
        order = np.argsort([-stride for stride in value.strides], kind="stable")
        stored = value.transpose(order).copy()
        memory = stored.data
        strides = stored.transpose(np.argsort(order)).strides
        return np.ndarray, (value.shape, value.dtype.str, pickle.PickleBuffer(memory), 0, strides)


def pack_values(sample: CachedSample, name: str) -> list[memoryview]:
    """An entry: the number of parts and their sizes, then a pickle and its arrays' memory."""
    stream = io.BytesIO()
    buffers = list[pickle.PickleBuffer]()
    try:
        _ValuePickler(stream, 5, buffer_callback=buffers.append).dump(_without_our_types(sample))
    except (pickle.PicklingError, TypeError, AttributeError) as error:
        raise UsageError(
            f"cache() cannot store {name}: {error}. Return arrays and plain values before it."
        ) from error
    parts = [stream.getbuffer(), *(buffer.raw() for buffer in buffers)]
    sizes = struct.pack(f"<{len(parts) + 1}Q", len(parts), *map(len, parts))
    parts.insert(0, memoryview(sizes))
    padded = ((part, memoryview(bytes(-len(part) % _ALIGNMENT))) for part in parts)
    return [piece for pair in padded for piece in pair]


def unpack_values(memory: memoryview) -> CachedSample:
    (count,) = _COUNT.unpack_from(memory)
    parts = []
    end = _COUNT.size * (count + 1)
    for size in struct.unpack_from(f"<{count}Q", memory, _COUNT.size):
        start = end + -end % _ALIGNMENT
        end = start + size
        parts.append(memory[start:end])
    stored = _ValueUnpickler(io.BytesIO(parts[0]), buffers=parts[1:]).load()
    if not isinstance(stored, tuple):  # Earlier entries hold the values as they are.
        return CachedSample(stored, {})
    columns, one_by_one, ragged, notes = stored if len(stored) > 2 else (*stored, [], {})
    if one_by_one is None:
        return CachedSample(Loose(columns), notes)
    kinds = dict.fromkeys(one_by_one, Loose) | dict.fromkeys(ragged, Ragged)
    return CachedSample(
        columns | {name: kind(columns[name]) for name, kind in kinds.items()}, notes
    )


def _without_our_types(sample: CachedSample) -> tuple[Any, ...]:
    """Plain lists and dicts, and the names of the columns that were `Loose`, or None for all.

    The names of the `Ragged` columns and the notes follow, if there are any.
    """
    values, notes = sample
    ragged = []
    stored: tuple[Any, ...] = list(values), None
    if not isinstance(values, Loose):
        one_by_one = [name for name, column in values.items() if isinstance(column, Loose)]
        ragged = [name for name, column in values.items() if isinstance(column, Ragged)]
        stored = values | {name: list(values[name]) for name in one_by_one + ragged}, one_by_one
    return (*stored, ragged, notes) if ragged or notes else stored


class _ValueUnpickler(pickle.Unpickler):
    """Unpickles a sample. Earlier entries name `Loose` by the module that it was in then."""

    def find_class(self, module: str, name: str) -> Any:
        earlier = (*module.split("."), name) == _EARLIER_LOOSE
        return Loose if earlier else super().find_class(module, name)
