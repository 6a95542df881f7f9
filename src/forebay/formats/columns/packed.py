"""A decoded block as the cache holds it: ready to be mapped, and laid out for gathering rows.

    8 bytes   the length of the header
    header    JSON: the rows, and each section's name, type, shape and length
    sections  each at a multiple of 64 bytes: NumPy arrays, then an Arrow stream of other columns

Narrow numeric columns are stored row by row, so that a row is one memory access, not one a column.
"""

import json
from collections.abc import Container
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from forebay._mapping import Buffer
from forebay.formats.base import BUNDLE, NULLS, Columns, Decoded
from forebay.formats.columns.pages import DenseRows
from forebay.order.hashing import Indices

FORMAT = 1  # This version is in the names of cache entries.
ALIGN = 64
ROWS_AT_ONCE = 2048  # Turning columns into rows is quick while the rows fit the CPU's cache.


def pack(table: Decoded) -> list[memoryview]:
    if isinstance(table, np.ndarray):
        bundled = BUNDLE, _described(table.dtype), table.shape
        return _laid_out(len(table), [bundled], [[table.view(np.uint8)]])
    import pyarrow as pa

    from forebay.formats.columns.rows import split_table, vector_pieces

    vectors = vector_pieces(table)  # Joining them first would double the memory that it takes.
    arrays, others = split_table(table.drop_columns(list(vectors)))
    narrow = [name for name in arrays if arrays[name].ndim == 1 and not name.startswith(NULLS)]
    described: dict[str, Any] = {}
    if len(narrow) > 1:
        narrow.sort(key=lambda name: -arrays[name].itemsize)  # Widest first needs no padding.
        columns = {name: arrays.pop(name) for name in narrow}
        described[BUNDLE] = [(name, column.dtype.str) for name, column in columns.items()]
        bundle = arrays[BUNDLE] = np.zeros(table.num_rows, _dtype(described[BUNDLE]))
        fields = [(bundle[name], column) for name, column in columns.items()]
        for start in range(0, table.num_rows, ROWS_AT_ONCE):
            some = slice(start, start + ROWS_AT_ONCE)
            for field, column in fields:
                field[some] = column[some]
    pieces = {name: [array] for name, array in arrays.items()} | vectors
    sections = [
        [np.ascontiguousarray(piece).ravel().view(np.uint8) for piece in some]
        for some in pieces.values()
    ]
    if others:
        sink = pa.BufferOutputStream()
        batch = pa.RecordBatch.from_arrays(list(others.values()), list(others))
        with pa.ipc.new_stream(sink, batch.schema) as writer:
            writer.write_batch(batch)
        sections.append([np.frombuffer(sink.getvalue(), np.uint8)])
    kinds = [
        (name, described.get(name, first.dtype.str), (table.num_rows, *first.shape[1:]))
        for name, (first, *_) in pieces.items()
    ]
    return _laid_out(table.num_rows, kinds, sections)


def _laid_out(rows: int, kinds: list[Any], sections: list[list[Buffer]]) -> list[memoryview]:
    lengths = [sum(map(len, section)) for section in sections]
    header = json.dumps({"rows": rows, "arrays": kinds, "lengths": lengths}).encode()
    parts = [memoryview(len(header).to_bytes(8, "little") + header)]
    for before, section in zip([len(parts[0]), *lengths], sections, strict=False):
        parts += [memoryview(bytes(-before % ALIGN)), *(piece.data for piece in section)]
    return parts


class PackedRows(DenseRows):
    """The rows of a block that `pack` laid out, read in place."""

    def __init__(self, buffer: Buffer, wanted: Container[str] | None = None) -> None:
        """With `wanted`, other columns of text and lists are left out."""
        at = 8 + int.from_bytes(buffer[:8].tobytes(), "little")
        header = json.loads(buffer[8:at].tobytes())
        self.length = header["rows"]
        self.nbytes = len(buffer)
        sections = []
        for length in header["lengths"]:
            at += -at % ALIGN
            sections.append(buffer[at : at + length])
            at += length
        self._arrays: dict[str, NDArray[Any]] = {
            name: np.ndarray(shape, _dtype(kind), section)
            for (name, kind, shape), section in zip(header["arrays"], sections, strict=False)
        }
        self._others: dict[str, Any] = {}
        if len(sections) > len(self._arrays):
            import pyarrow as pa

            batch = pa.ipc.open_stream(pa.py_buffer(sections[-1])).read_next_batch()
            others = zip(batch.schema.names, batch.columns, strict=True)
            self._others = {name: each for name, each in others if wanted is None or name in wanted}
        else:
            self.offer(self._arrays)

    def take(self, rows: Indices) -> Columns:
        if not self._others:
            return {name: array.take(rows, 0) for name, array in self._arrays.items()}
        from forebay.formats.columns.rows import take_rows

        return take_rows(self._arrays, self._others, rows)


@lru_cache(64)
def _described(record: np.dtype[Any]) -> list[tuple[str, str]]:
    return [(name, record[name].str) for name in record.names or ()]


def _dtype(kind: str | list[Any]) -> np.dtype[Any]:
    return np.dtype(kind) if isinstance(kind, str) else _record(*zip(*kind, strict=True))


@lru_cache(64)
def _record(names: tuple[str, ...], formats: tuple[str, ...]) -> np.dtype[Any]:
    """One object for all the blocks of a table, which is then quickly seen to be the same."""
    return np.dtype({"names": names, "formats": formats}, align=True)
