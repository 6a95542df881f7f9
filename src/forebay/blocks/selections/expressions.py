"""The rule of `filter` for a pyarrow expression. It judges by column, and skips blocks unread."""

import re
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from forebay._errors import UsageError
from forebay.blocks.selections.rule import Rule
from forebay.blocks.selections.values import Readers, Stages, Values
from forebay.blocks.source import Outline
from forebay.formats.base import Bounds, Column, ValueRange
from forebay.order.hashing import Indices
from forebay.samples.samples import items
from forebay.steps.step import Step

if TYPE_CHECKING:
    import pyarrow as pa

_PLACES = "\0places"
_QUOTED = re.compile(r'"(?:[^"\\]|\\.)*"')


def is_expression(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("pyarrow.compute"), "Expression", ()))


@dataclass(frozen=True, eq=False)
class ExpressionFilter(Rule):
    """Keeps the samples for which `expression` is true, as `steps` give them."""

    expression: Any
    steps: tuple[Step, ...]

    def __repr__(self) -> str:
        return f"filter({self.expression})"

    def view(self) -> Values:
        return self.memo.get("view", lambda: self._values.behind(self._columns))

    def keep(self, addresses: Indices, readers: Readers) -> Indices:
        return addresses.compress(self.view().judged(self._verdicts, addresses, readers, skip=True))

    def mark(self, outline: Outline) -> None:
        if self.view().steps:
            return
        found = {name: self.whole.bounds(name) for name in self._columns}
        is_known = any(bounds and bounds.ranges for bounds in found.values())
        if is_known and not self._asks_for_nan:  # Statistics leave NaN out.
            outline["dropped"] |= ~_may_hold(self.expression, found, len(outline))

    @property
    def _asks_for_nan(self) -> bool:
        return "is_nan" in str(self.expression)

    @property
    def _values(self) -> Values:
        return Values(self.whole, self.steps, "filter")

    @property
    def _columns(self) -> list[str]:
        return self.memo.get("columns", self._find_columns)

    def _find_columns(self) -> list[str]:
        """pyarrow does not tell an expression's fields, so they are looked for in its text."""
        present = self.whole.columns() or []
        if any(step.writes is None for step in self.steps) or not present:
            made = self._values.first()
            present = [*present, *made] if isinstance(made, dict) else present
        written = [name for step in self.steps for name in step.writes or ()]
        names = [name for name in dict.fromkeys([*present, *written]) if isinstance(name, str)]
        text = str(self.expression)
        bare = _QUOTED.sub("", text) if '"' not in "".join(names) else text
        found = [name for name in names if re.search(rf"(?<!\w){re.escape(name)}(?![\w(])", bare)]
        if not found:
            raise UsageError(f"{self!r} names none of the columns, which are {names}.")
        return found

    def _verdicts(self, stages: Stages) -> NDArray[np.bool_]:
        import pyarrow as pa

        made = stages.made
        found = np.ones(stages.length, bool)  # For a bad sample, the loader's on_error decides.
        if len(made):
            columns = made.columns("filter", self._columns)
            try:
                arrays = {name: _array(columns[name], self._asks_for_nan) for name in self._columns}
                kept = _filtered(pa.table(arrays | {_PLACES: made.places}), self.expression)
            except (pa.ArrowException, TypeError) as error:
                raise UsageError(
                    f"{self!r} cannot be worked out for {made.origins.name(0)}: "
                    f"{str(error).partition(' in ')[0].splitlines()[0]}. Check its columns' names "
                    "and types, or give filter a function."
                ) from None
            found[made.places] = False
            found[kept[_PLACES].to_numpy()] = True
        return found


def _array(column: Column, keeps_nan: bool) -> "pa.Array":
    """A batch has NaN for a null float, so NaN counts as null unless the expression asks for it."""
    import pyarrow as pa

    values = column if isinstance(column, np.ndarray) and column.ndim == 1 else list(items(column))
    return pa.array(values, from_pandas=not keeps_nan)


def _filtered(table: "pa.Table", expression: Any) -> "pa.Table":
    import pyarrow as pa

    try:
        return table.filter(expression)
    except (pa.ArrowInvalid, pa.ArrowTypeError, pa.ArrowNotImplementedError) as error:
        if "timezone" not in str(error):
            raise
    zoned = [  # NumPy's times have lost their zone, and are in UTC.
        field.with_type(pa.timestamp(field.type.unit, "UTC"))
        if pa.types.is_timestamp(field.type)
        else field
        for field in table.schema
    ]
    return table.cast(pa.schema(zoned)).filter(expression)


def _may_hold(
    expression: Any, bounds: Mapping[str, Bounds | None], count: int
) -> NDArray[np.bool_]:
    """For each block, whether a row within its bounds could pass. No file is opened for this."""
    import pyarrow as pa
    from pyarrow import compute, dataset, fs

    known = [compute.scalar(True)] * count
    for name, column in bounds.items():
        for block, found in column.ranges.items() if column else ():
            known[block] &= _within(compute.field(name), found)
    schema = pa.schema({name: each.type if each else pa.null() for name, each in bounds.items()})
    names = list(map(str, range(count)))
    blocks = dataset.FileSystemDataset.from_paths(
        names, schema, dataset.IpcFileFormat(), fs.LocalFileSystem(), known
    )
    possible = np.zeros(count, bool)
    try:
        possible[[int(each.path) for each in blocks.get_fragments(expression)]] = True
    except pa.ArrowException:  # Judging the rows will say what is wrong, if anything is.
        return ~possible
    return possible


def _within(field: Any, found: ValueRange) -> Any:
    """What is true of all a block's values, in the forms that pyarrow reasons with."""
    low, high, has_nulls = found
    if has_nulls:
        return ((field >= low) | field.is_null()) & ((field <= high) | field.is_null())
    return field == low if low == high else (field >= low) & (field <= high)
