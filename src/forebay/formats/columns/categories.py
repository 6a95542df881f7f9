"""Columns of repeated text or bytes, kept as numbers into a dictionary so that they stay small."""

from collections.abc import Sequence
from itertools import groupby
from operator import attrgetter
from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow import types as kinds

from forebay.formats.columns.views import as_arrow, as_numpy
from forebay.order.hashing import Indices

BLOBS = {pa.string(), pa.large_string(), pa.binary(), pa.large_binary()}


def is_categorical(kind: pa.DataType) -> bool:
    return bool(kinds.is_dictionary(kind) and kind.value_type in BLOBS)


def joined(chunks: Sequence[pa.Array]) -> pa.Array:
    """One array, whose dictionary has only the values that are used."""
    dictionaries: list[pa.Array] = []
    codes = []
    count = 0
    for dictionary, run in groupby(chunks, attrgetter("dictionary")):
        values, places = _used(dictionary, np.concatenate([_numbers(each.indices) for each in run]))
        dictionaries.append(values)
        codes.append(places + count)
        count += len(values)
    indices = as_indices(np.concatenate(codes)).cast(pa.int32())
    return pa.DictionaryArray.from_arrays(indices, pa.concat_arrays(dictionaries), safe=False)


def from_runs(array: pa.Array) -> pa.Array:
    """A run-end encoded array as one with a dictionary."""
    ends = _numbers(array.run_ends)
    runs = np.searchsorted(ends, array.offset + np.arange(len(array)), "right")
    return pa.DictionaryArray.from_arrays(as_indices(runs), array.values, safe=False)


def listed(array: pa.Array) -> list[Any]:
    """The values as a list, in which rows of the same category share one Python object."""
    values, places = _used(array.dictionary, _numbers(array.indices))
    return list(map(values.to_pylist().__getitem__, places.tolist()))


def as_indices(numbers: Indices) -> pa.Array:
    return as_arrow(np.asarray(numbers, np.int64))


def _numbers(array: pa.Array) -> Indices:
    """An array of integers, with -1 for a null."""
    indices = array.cast(pa.int64())
    if indices.null_count:
        indices = indices.fill_null(as_indices(np.array([-1]))[0])
    return as_numpy(indices, np.int64)


def _used(dictionary: pa.Array, codes: Indices) -> tuple[pa.Array, Indices]:
    """The values that these codes name, a null among them if need be, and each code's place."""
    if len(dictionary) > len(codes):
        used, places = np.unique(codes, return_inverse=True)
    else:  # Marking the codes is quicker than sorting so many.
        present = np.zeros(len(dictionary) + 1, bool)
        present[codes + 1] = True
        used = np.flatnonzero(present) - 1
        places = (np.cumsum(present) - 1)[codes + 1]
    values = dictionary.take(as_indices(used[used >= 0]))
    if len(values) < len(used):
        values = pa.concat_arrays([pa.nulls(1, values.type), values])
    return values, places
