"""JSON values as Python reads them: their Arrow type, and their arrays.

The schema is settled here, from a sample. Blocks come here only when Arrow's parser cannot be
trusted with them: for NaN, very long integers, irregular values, and to explain what is wrong.
"""

import json
from collections.abc import Mapping, Sequence
from itertools import chain
from types import NoneType
from typing import Any

import numpy as np
import pyarrow as pa

from forebay.formats.text.cells import (
    EXACT_FLOAT,
    ColumnKind,
    Misfit,
    convert,
    from_buffers,
    offsets,
    strings,
)

_WHOLE = {pa.int64(): range(-(2**63), 2**63), pa.uint64(): range(2**64)}


def common_type(values: Sequence[Any]) -> pa.DataType | None:
    """The type that holds all these unchanged, if there is one."""
    present = [value for value in values if value is not None]
    types = set(map(type, present))
    if types <= {str}:
        return pa.string()
    if types == {bool}:
        return pa.bool_()
    if types == {int}:
        ends = min(present), max(present)
        return next((t for t, span in _WHOLE.items() if all(end in span for end in ends)), None)
    if types <= {int, float}:
        return pa.float64() if int not in types or _inexact(present) is None else None
    if types == {list}:
        item = common_type(list(chain.from_iterable(present)))
        return None if item is None else pa.list_(item)
    if types == {dict} and all(value.keys() == present[0].keys() for value in present):
        fields = {key: common_type([value[key] for value in present]) for key in present[0]}
        return None if any(field is None for field in fields.values()) else pa.struct(fields)
    return None


def build(values: Sequence[Any], kind: ColumnKind) -> pa.Array:
    """The values as an array of this kind. Raises `Misfit` for one that does not fit."""
    if kind.json:
        return strings([None if value is None else json.dumps(value) for value in values])
    valid = np.array([value is not None for value in values], bool)
    if pa.types.is_struct(kind.type):
        _expect(values, dict)
        keys = set(kind.type.names)
        if odd := next((value for value in values if value and not value.keys() <= keys), None):
            raise Misfit(_text(odd), "object")
        children = [
            _build_inner(
                [value.get(field.name) if value else None for value in values], kind, field
            )
            for field in kind.type
        ]
        return from_buffers(kind.type, valid, children=children)
    if pa.types.is_nested(kind.type):
        _expect(values, list)
        lists = [value or () for value in values]
        items = _build_inner(list(chain.from_iterable(lists)), kind, kind.type.field(0))
        edges = offsets(list(map(len, lists)))
        try:
            return from_buffers(pa.list_(items.type), valid, edges, children=[items]).cast(
                kind.type
            )
        except pa.ArrowException:
            size = getattr(kind.type, "list_size", None)
            raise Misfit(
                _text(next(v for v in values if v is not None and len(v) != size)), "object"
            ) from None
    return _build_scalars(values, valid, kind)


def build_sparse(values: Mapping[int, Any], rows: int, kind: ColumnKind) -> pa.Array:
    """Like `build`, given the values by row. The other rows are nulls."""
    if not values:
        return pa.nulls(rows, kind.type)
    present = build(list(values.values()), kind)
    if len(values) == rows:
        return present
    valid = np.zeros(rows, bool)
    valid[list(values)] = True
    return present.take(from_buffers(pa.int64(), valid, np.cumsum(valid) - valid))


def _build_inner(values: Sequence[Any], outer: ColumnKind, field: pa.Field) -> pa.Array:
    try:
        return build(values, ColumnKind(field.type, outer.declared))
    except Misfit as misfit:
        raise Misfit(misfit.value, "object") from None


def _build_scalars(values: Sequence[Any], valid: Any, kind: ColumnKind) -> pa.Array:
    if not kind.declared:
        numbers = pa.types.is_integer(kind.type) or kind.type == pa.float64()
        _expect(
            values, *((int, float) if numbers else (bool,) if kind.type == pa.bool_() else (str,))
        )
        if kind.type == pa.float64():
            if (inexact := _inexact(values)) is not None:
                raise Misfit(str(inexact))
            return from_buffers(kind.type, valid, np.array(values, np.float64))
    try:
        return convert(strings([None if value is None else _text(value) for value in values]), kind)
    except UnicodeEncodeError as error:  # Half of a surrogate pair, which UTF-8 cannot hold.
        raise Misfit(ascii(error.object[error.start :])[1:-1], "object") from None


def _expect(values: Sequence[Any], *types: type) -> None:
    if others := set(map(type, values)) - {NoneType, *types}:
        odd = next(value for value in values if type(value) in others)
        mend = "str" if {list, dict}.isdisjoint([type(odd), *types]) else "object"
        raise Misfit(json.dumps(odd, ensure_ascii=False), mend)


def _inexact(values: Sequence[Any]) -> int | None:
    return next((v for v in values if type(v) is int and abs(v) > EXACT_FLOAT), None)


def _text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
