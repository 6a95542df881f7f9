"""Change a block's columns as it is decoded, so that the cache keeps them ready for every epoch."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

import xxhash

from forebay.formats.base import Decoded

if TYPE_CHECKING:
    import pyarrow as pa


class Numbering(NamedTuple):
    """Text becomes its place in a vocabulary. Rows with no text are gathered many times faster."""

    vocabulary: Sequence[str]
    fill: str | None = None  # What a null stands for.

    def __call__(self, column: "pa.ChunkedArray") -> "pa.ChunkedArray":
        import pyarrow as pa
        import pyarrow.compute as pc

        texts = column.cast(pa.large_string())
        texts = texts if self.fill is None else texts.fill_null(self.fill)
        places = pc.index_in(texts, pa.array(self.vocabulary, pa.large_string()))
        return places.fill_null(len(self.vocabulary)).cast(pa.int64())


class Scaling(NamedTuple):
    """Numbers become float32, by the arithmetic of `standardize`."""

    mean: float
    factor: float

    def __call__(self, column: "pa.ChunkedArray") -> "pa.ChunkedArray":
        import pyarrow as pa
        import pyarrow.compute as pc

        centred = pc.subtract(column.cast(pa.float64(), safe=False), self.mean)
        return pc.multiply(centred, self.factor).cast(pa.float32(), safe=False)


@dataclass(frozen=True)
class Recoding:
    """The change to each of some columns."""

    changes: Mapping[str, Numbering | Scaling]

    @cached_property
    def suffix(self) -> str:
        """For the names of the blocks in the cache."""
        described = ascii([(name, *change) for name, change in self.changes.items()])
        return f"-recoded1-{xxhash.xxh3_128_hexdigest(described.encode())}"

    def __call__(self, decoded: Decoded) -> "pa.Table":
        from forebay.formats.columns.rows import as_table

        table = as_table(decoded)
        for name, change in self.changes.items():
            table = table.set_column(table.column_names.index(name), name, change(table[name]))
        return table
