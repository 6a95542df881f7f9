"""The source for a table that is in memory: a pandas or Polars frame, or an Arrow table."""

import copy
from collections.abc import Sequence
from typing import Any

import numpy as np
import xxhash

from forebay._errors import UsageError
from forebay._memo import Memo
from forebay.blocks.sequences import SequenceSource
from forebay.blocks.source import CountedReader, Reader, Source
from forebay.fetch.client import Session
from forebay.order.hashing import Indices, Keys, derive, hash_each
from forebay.samples.gather import unpacked
from forebay.samples.samples import Loose, Origin, Origins, Samples, take
from forebay.usercode.copies import own_copy

_KINDS = {
    ("pandas", "DataFrame"),
    ("polars", "DataFrame"),
    ("pyarrow", "Table"),
    ("pyarrow", "RecordBatch"),
}


def source_of_object(obj: Any) -> Source:
    kinds = ((kind.__module__.partition(".")[0], kind.__name__) for kind in type(obj).__mro__)
    return FrameSource(obj) if _KINDS.intersection(kinds) else SequenceSource(obj)


class FrameSource(Source):
    """Rows are gathered in the training process, so workers get only their batches' rows."""

    def __init__(self, frame: Any) -> None:
        import pyarrow as pa

        self._kind = type(frame).__name__
        self._length = len(frame)
        self._objects: dict[str, Loose] = {}  # The columns that Arrow has no type for.
        if hasattr(frame, "iloc"):
            named = [name for name in frame.index.names if name is not None]
            frame = frame.reset_index([name for name in named if name not in frame.columns])
            self._names = _checked(list(map(str, frame.columns)))
            self._table = pa.table(self._from_pandas(frame))
        else:
            self._table = frame.to_arrow() if hasattr(frame, "to_arrow") else pa.table(frame)
            self._names = _checked(self._table.column_names)
        self._wanted = self._names
        self._memo = Memo()

    def _from_pandas(self, frame: Any) -> dict[str, Any]:
        import pyarrow as pa

        arrays = {}
        for name, (_, series) in zip(self._names, frame.items(), strict=True):
            try:
                if series.dtype == object and getattr(next(iter(series), None), "ndim", 0):
                    raise TypeError  # Arrays are to be stacked, and Arrow would make them lists.
                arrays[name] = pa.array(series, from_pandas=True)
            except (pa.ArrowException, TypeError, OverflowError):
                self._objects[name] = Loose(series)
        return arrays

    def __repr__(self) -> str:
        return f"frame({self._kind})"

    def columns(self) -> list[str]:
        return self._names

    def count(self, quick: bool = False) -> int:
        return self._length

    def identities(self, addresses: Indices, seed: int) -> Keys:
        return hash_each(addresses, derive("sequence"))

    def fingerprint(self, shuffle_bytes: int) -> str:
        return f"a frame of {self._length:,} rows"

    def only(self, columns: Sequence[str]) -> Source:
        narrow = copy.copy(self)
        narrow._wanted = [name for name in self._names if name in columns]
        return narrow

    def reader(self, session: Session) -> Reader:
        return _FrameReader(self)

    def rows(self, numbers: Indices, keys: Keys) -> Samples:
        from forebay.formats.columns.rows import TableRows

        typed = [name for name in self._wanted if name not in self._objects]
        rows = self._memo.get(repr(typed), lambda: TableRows(self._table.select(typed)))
        found = unpacked(rows.take(numbers))
        for name in self._objects.keys() & self._wanted:
            found[name] = own_copy(take(self._objects[name], numbers))
        # Cache entries that are made from these rows also hash their values.
        entry = xxhash.xxh3_128_hexdigest(ascii((self._names, self._length)).encode())
        origins = Origins([Origin(f"the {self._kind}", entry)], np.zeros_like(numbers), numbers)
        values = {name: found[name] for name in self._wanted}
        return Samples(values, keys, np.arange(len(keys)), origins)


class _FrameReader(CountedReader):
    """Copies rows out of the frame."""

    def __init__(self, source: FrameSource) -> None:
        super().__init__(source)
        self._source = source

    def take(self, addresses: Indices, keys: Keys, held: Any = None) -> Samples:
        return self._source.rows(addresses, keys)


def _checked(names: list[str]) -> list[str]:
    if len(set(names)) < len(names):
        twice = next(name for name in names if names.count(name) > 1)
        raise UsageError(f"the frame has two columns called {twice!r}. Rename or drop one.")
    return names
