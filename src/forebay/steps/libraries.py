"""Read many rows at once from Hugging Face, Lance and Deep Lake, without importing them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from forebay._errors import SourceError
from forebay.formats.base import Columns
from forebay.samples.gather import merge
from forebay.samples.samples import Loose, items

# The formats in which a Hugging Face dataset gives the same rows one by one as together. The
# others are frames, or a user's transform, whose random draws must be seeded for each sample.
_ROW_FORMATS = (None, "python", "numpy", "torch")


@dataclass(frozen=True, eq=False)
class Batched:
    """A dataset whose library reads a list of rows much faster than one row at a time."""

    dataset: Any
    columns: list[str] | None  # The columns to read, where the library can leave others out.

    def only(self, columns: Sequence[str]) -> "Batched":
        if self.columns is None:
            return self
        return replace(self, columns=[name for name in self.columns if name in columns])

    def read(self, indices: list[int]) -> Columns | Loose:
        raise NotImplementedError

    def __getitem__(self, index: int) -> Any:
        found = self.read([index])
        if isinstance(found, Loose):
            return found[0]
        return {name: items(column)[0] for name, column in found.items()}


class _HuggingFace(Batched):
    """A `datasets.Dataset`."""

    stored_name = "_HuggingFace"

    def read(self, indices: list[int]) -> Loose:
        return Loose(self.dataset.__getitems__(indices))


class _Lance(Batched):
    """A Lance dataset. Its columns get the types that they would have in a Parquet file."""

    stored_name = "_Lance"

    def read(self, indices: list[int]) -> Columns:
        import pyarrow as pa

        from forebay.formats.columns.packed import PackedRows, pack

        table = self.dataset.take(indices, self.columns)
        rows = np.arange(len(indices))
        for at, name in enumerate(table.column_names):
            if _is_blob(self.dataset.schema.field(name)):  # `take` gives only a blob's place.
                blobs = self.dataset.read_blobs(name, indices=indices, preserve_order=True)
                values = pa.array([data for _, data in blobs], pa.large_binary())
                table = table.set_column(at, name, values)
        found = PackedRows(np.frombuffer(b"".join(pack(table)), np.uint8)).take(rows)
        columns = merge([(rows, found)], len(rows))
        return {name: columns[name] for name in table.column_names}


def _is_blob(field: Any) -> bool:
    marked = (field.metadata or {}).get(b"lance-encoding:blob") == b"true"
    return marked or getattr(field.type, "extension_name", "").startswith("lance.blob")


@dataclass(frozen=True, eq=False)
class _DeepLake(Batched):
    """A Deep Lake dataset or query, which must stay as it was when it was given."""

    state: tuple[int, object]  # Its length and version. A worker would open the newest version.
    stored_name = "_DeepLake"

    def read(self, indices: list[int]) -> Loose:
        if _state(self.dataset) != self.state:
            raise SourceError(
                "the Deep Lake dataset has changed since from_sequence was called, or has changes "
                "that are not committed. Commit them, open it again, and make the dataset again."
            )
        names = self.columns or []
        columns = [_plain(self.dataset[name][indices]) for name in names]
        return Loose(dict(zip(names, row, strict=True)) for row in zip(*columns, strict=True))


def _state(dataset: Any) -> tuple[int, object]:
    return len(dataset), getattr(dataset, "version", None)  # A query's result has none.


def _plain(column: Any) -> Sequence[Any]:
    if isinstance(column, np.ndarray):
        return items(column)
    return [value.to_dict() if hasattr(value, "to_dict") else value for value in column]


def batched(dataset: Any) -> Batched | None:
    """The quick way to read a library's dataset. None for other objects, and for subclasses."""
    library = type(dataset).__module__.partition(".")[0]
    name = type(dataset).__name__
    if (library, name) == ("datasets", "Dataset") and dataset.format["type"] in _ROW_FORMATS:
        return _HuggingFace(dataset, None)
    if (library, name) == ("lance", "LanceDataset"):
        return _Lance(dataset, dataset.schema.names)
    if library == "deeplake" and hasattr(type(dataset), "schema"):
        return _DeepLake(
            dataset, [column.name for column in dataset.schema.columns], _state(dataset)
        )
    return None
