"""The step that scales numeric columns by their means and deviations."""

from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass
from typing import Any

import numpy as np

from forebay.formats.base import Columns
from forebay.formats.columns.recoding import Scaling
from forebay.samples.samples import Context, Samples, check_columns
from forebay.steps.columns import as_numbers, side_by_side
from forebay.steps.step import Step

ROWS_AT_ONCE = 1024  # So that the values in double precision stay in the CPU's cache.


@dataclass(frozen=True, eq=False)
class Standardize(Step):
    """Gives float32. `scales` has each column's "mean" and "std", which are lists for vectors."""

    scales: Mapping[str, Mapping[str, Any]]
    stored_name = "Standardize"
    bulk = True

    def __post_init__(self) -> None:
        vars(self).update(reads=list(self.scales), writes=list(self.scales))

    def __repr__(self) -> str:
        return f"standardize([{len(self.scales)} columns])"

    def columns(self, before: list[str]) -> list[str]:
        check_columns("standardize", list(self.scales), before)
        return before

    def narrowed_to(self, wanted: Set[str]) -> Step | None:
        scales = {name: scale for name, scale in self.scales.items() if name in wanted}
        return Standardize(scales) if scales else None

    def recodings(self) -> dict[str, Scaling]:
        return {
            name: Scaling(float(scale["mean"]), 1 / float(scale["std"]))
            for name, scale in self.scales.items()
            if not np.ndim(scale["mean"])
        }

    def after_recoding(self, columns: Sequence[str]) -> list[Step]:
        rest = self.narrowed_to(self.scales.keys() - columns)
        return [] if rest is None else [rest]

    def __call__(self, samples: Samples, context: Context) -> Samples:
        columns = samples.columns("standardize", list(self.scales))
        arrays = {name: as_numbers(name, columns[name], "standardize") for name in self.scales}
        means, deviations = (
            np.concatenate([np.ravel(scale[key]) for scale in self.scales.values()], dtype=float)
            for key in ("mean", "std")
        )
        factors = 1 / deviations
        # The columns become views of one matrix, which `stack` then copies in one go.
        matrix = np.empty((len(samples), len(means)), np.float32)
        blocks = list(side_by_side(list(arrays.values())))
        for start in range(0, len(samples), ROWS_AT_ONCE):
            rows = slice(start, start + ROWS_AT_ONCE)
            values = np.concatenate([block[rows] for block in blocks], axis=1, dtype=float)
            values -= means
            values *= factors
            matrix[rows] = values
        scaled: Columns = {}
        at = 0
        for name, array in arrays.items():
            width = array[0].size
            part = matrix[:, at] if array.ndim == 1 else matrix[:, at : at + width]
            scaled[name] = part.reshape(array.shape)
            at += width
        return samples.with_columns(scaled)
