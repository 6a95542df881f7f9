"""Replace text columns by their places in vocabularies, as a block is decoded."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

import xxhash

if TYPE_CHECKING:
    import pyarrow as pa


@dataclass(frozen=True)
class Coding:
    """Rows of numbers alone are gathered many times faster than rows with text."""

    vocabularies: Mapping[str, Sequence[str]]
    fills: Mapping[str, str | None]  # What a null stands for in each column.

    @cached_property
    def suffix(self) -> str:
        """For the names of the blocks in the cache."""
        described = ascii((self.vocabularies, self.fills))
        return f"-codes1-{xxhash.xxh3_128_hexdigest(described.encode())}"

    def __call__(self, table: "pa.Table") -> "pa.Table":
        import pyarrow as pa
        import pyarrow.compute as pc

        for name, vocabulary in self.vocabularies.items():
            texts = table[name].cast(pa.large_string())
            if self.fills[name] is not None:
                texts = texts.fill_null(self.fills[name])
            places = pc.index_in(texts, pa.array(vocabulary, pa.large_string()))
            codes = places.fill_null(len(vocabulary)).cast(pa.int64())
            table = table.set_column(table.column_names.index(name), name, codes)
        return table
