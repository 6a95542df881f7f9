"""One schema for all the files of a dataset: columns matched by name, and types widened."""

import json
import re
from collections import Counter
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
import xxhash
from pyarrow import types as kinds

from forebay._errors import ForebayError, FormatError
from forebay.formats.columns import categories
from forebay.formats.columns.declared import inner_types, parse_type
from forebay.storage.files import File

VERSION = 1  # The version of `conform`'s results, which the cache keeps.
TEXT = pa.large_string()
BYTES = pa.large_binary()
_PANDAS_INDEX = re.compile(r"__index_level_\d+__")  # pandas stores it unless it is a range.
_NO_PYTHON_VALUE = ("month_interval", "day_time_interval")


@dataclass(frozen=True)
class Schema:
    """A dataset's columns and their types, to which every file is converted."""

    types: dict[str, pa.DataType]
    forced: frozenset[str]  # The columns that `types=` names. A file may lack them.
    complete: bool  # Whether no `columns=` was given, so that any other column would be lost.
    classes: dict[str, list[str]]  # The names of the values of Hugging Face's class columns.

    @property
    def signature(self) -> str:
        described = [(name, str(kind), name in self.forced) for name, kind in self.types.items()]
        return xxhash.xxh3_64_hexdigest(
            repr((VERSION, described, self.complete, self.classes)).encode()
        )

    @property
    def label_names(self) -> list[str] | None:
        if len(self.classes) == 1:
            return next(iter(self.classes.values()))
        return self.classes.get("label")

    def only(self, columns: Sequence[str]) -> "Schema":
        wanted = set(columns)
        types = {name: kind for name, kind in self.types.items() if name in wanted}
        return self if len(types) == len(self.types) else replace(self, types=types, complete=False)

    def check(self, file: File, stored: pa.Schema) -> None:
        """Raise unless every value that this file can hold fits."""
        found = _types(file, stored, None if self.complete else self.types, self.forced)
        for name in found:
            if name not in self.types and not _PANDAS_INDEX.fullmatch(name):
                raise _uneven(
                    f"{file.url} has a column {name!r} that others lack", name, found[name]
                )
        for name, kind in self.types.items():
            if name in self.forced:
                continue
            if name not in found:
                raise _uneven(f"{file.url} has no column {name!r}, which others have", name, kind)
            if (wide := widest([kind, found[name]])) != kind:
                raise _drift(name, file, found[name], "other files", kind, wide)
        for name, classes in _classes(stored).items():
            if name in self.types and name not in self.forced and self.classes.get(name) != classes:
                raise FormatError(
                    f"{file.url} names the classes of column {name!r} differently from other "
                    "files, so the same number would mean two things. Leave the column out with "
                    f'columns=, or pass types={{"{name}": "int64"}} to read the bare numbers.'
                )

    def conform(self, file: File, table: pa.Table) -> pa.Table:
        """The table with this schema's columns. Those that need no cast are not copied."""
        if not self.types:
            return table.select([])  # Keeps the number of rows.
        stored = table.schema
        columns = []
        for name, kind in self.types.items():
            if (at := stored.get_field_index(name)) < 0:
                columns.append(pa.nulls(len(table), kind))
                continue
            try:
                chunks = _convert_chunks(table.column(at), kind)
            except (pa.ArrowInvalid, pa.ArrowTypeError, pa.ArrowNotImplementedError) as error:
                raise FormatError(
                    f"column {name!r} of {file.url} cannot be read as {spell(kind)}: {error}. "
                    f'Give it another type, as in types={{"{name}": "string"}}, or leave it out '
                    "with columns=."
                ) from None
            columns.append(pa.chunked_array(chunks, None if chunks else kind))
        return pa.Table.from_arrays(columns, list(self.types))


def settle(
    files: Sequence[tuple[File, pa.Schema]], columns: Sequence[str] | None, types: Mapping[str, Any]
) -> Schema:
    """The schema that holds all these files' values. The first file sets the columns' order."""
    forced = {name: plain(parse_type(name, kind)) for name, kind in types.items()}
    seen: dict[str, dict[pa.DataType, File]] = {}
    classes: dict[str, list[str]] = {}
    for file, stored in files:
        for name, kind in _types(file, stored, columns, forced).items():
            seen.setdefault(name, {}).setdefault(kind, file)
        classes = _classes(stored) | classes
    known = Counter(name for _, stored in files for name in stored.names)
    if unknown := [name for name in forced if name not in known and name not in (columns or ())]:
        raise ForebayError(
            f"types= names no column of {files[0][0].url}: {unknown[0]!r}. The columns are "
            f"{', '.join(map(repr, known))}. If only other files have it, name it in columns= too."
        )
    if columns is None:  # The index that pandas stores is left out unless every file has it.
        names = [
            name
            for name in seen
            if name in forced or known[name] == len(files) or not _PANDAS_INDEX.fullmatch(name)
        ]
    else:
        names = [name for name in columns if name in seen or name in forced]
    settled = {name: forced.get(name) or _agree(name, seen[name]) for name in names}
    classes = {name: classes[name] for name in names if name in classes and name not in forced}
    schema = Schema(settled, frozenset(forced), columns is None, classes)
    for file, stored in files:
        schema.check(file, stored)
    return schema


def plain(kind: pa.DataType, decoded: bool = True) -> pa.DataType:
    """The type, less what only says how values are stored.

    Without `decoded`, encodings that it takes a copy to undo are kept.
    """
    if kinds.is_string(kind) or (decoded and kinds.is_string_view(kind)):
        return TEXT
    if kinds.is_binary(kind) or (decoded and kinds.is_binary_view(kind)):
        return BYTES
    if decoded and isinstance(kind, pa.BaseExtensionType):
        return plain(kind.storage_type)
    if decoded and _is_encoded(kind):
        return plain(kind.value_type)
    if kinds.is_map(kind):
        return pa.map_(plain(kind.key_type, decoded), plain(kind.item_type, decoded))
    if kinds.is_fixed_size_list(kind):
        return pa.list_(plain(kind.value_type, decoded), kind.list_size)
    if kinds.is_list(kind) or kinds.is_large_list(kind):
        return pa.large_list(plain(kind.value_type, decoded))
    if kinds.is_struct(kind):
        return pa.struct([(field.name, plain(field.type, decoded)) for field in kind])
    return kind


def is_media(kind: pa.DataType) -> bool:
    """Whether this is how Hugging Face stores an image, a sound or a video."""
    if not kinds.is_struct(kind):
        return False
    return {field.name: plain(field.type) for field in kind} == {"bytes": BYTES, "path": TEXT}


def widest(types: Sequence[pa.DataType]) -> pa.DataType | None:
    """The type, if any, that holds the values of all these plain types, whatever their order."""
    types = [kind for kind in dict.fromkeys(types) if not kinds.is_null(kind)]
    if len(types) < 2:
        return types[0] if types else pa.null()
    if all(kinds.is_integer(kind) or kinds.is_floating(kind) for kind in types):
        wide = pa.from_numpy_dtype(np.result_type(*map(numpy_type, types)))
        return None if all(map(kinds.is_integer, types)) and kinds.is_floating(wide) else wide
    if all(kind == BYTES or kinds.is_fixed_size_binary(kind) for kind in types):
        return BYTES
    if all(kinds.is_large_list(kind) or kinds.is_fixed_size_list(kind) for kind in types):
        if (item := widest([kind.value_type for kind in types])) is None:
            return None
        size, *others = {getattr(kind, "list_size", None) for kind in types}
        return pa.large_list(item) if size is None or others else pa.list_(item, size)
    if len({kind.id for kind in types}) > 1:
        return None
    if kinds.is_struct(types[0]):
        names = dict.fromkeys(name for kind in types for name in kind.names)
        fields = {n: widest([f.type for t in types for f in t if f.name == n]) for n in names}
        return None if any(kind is None for kind in fields.values()) else pa.struct(fields)
    with suppress(pa.ArrowException):  # Times, decimals and maps.
        schemas = [pa.schema({"": kind}) for kind in types]
        return pa.unify_schemas(schemas, promote_options="permissive").field(0).type
    return None


def numpy_type(number: pa.DataType) -> np.dtype[Any]:
    scalar: type[np.generic] = number.to_pandas_dtype()  # This does not import pandas.
    return np.dtype(scalar)


def spell(kind: pa.DataType) -> str:
    text = str(kind).replace("large_", "").replace("halffloat", "float16")
    return {"float": "float32", "double": "float64"}.get(text, text)


@contextmanager
def reading(file: File, kind: str) -> Iterator[None]:
    """Turn pyarrow's complaints into an error that names the file."""
    try:
        yield
    except MemoryError:
        raise
    except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
        raise damaged(file, kind, str(error).strip().partition("\n")[0].rstrip(".")) from None


def damaged(file: File, kind: str, problem: str) -> FormatError:
    return FormatError(
        f"cannot read {file.url} as {kind}: {problem}. "
        "Check that it is in that format and was copied whole, or leave it out of the source."
    )


def _types(
    file: File, stored: pa.Schema, columns: Iterable[str] | None, forced: Container[str]
) -> dict[str, pa.DataType]:
    """The type of the values in each of these columns of one file."""
    found = {}
    counts = Counter(stored.names)
    features = _features(stored)
    wanted = counts if columns is None else set(columns)
    for field in stored:
        if (name := field.name) not in wanted:
            continue
        if counts[name] > 1:
            raise FormatError(
                f"{file.url} has {counts[name]} columns named {name!r}. "
                "Give them different names, or leave them out with columns=."
            )
        if name not in forced and _valueless(field.type):
            raise FormatError(
                f"column {name!r} of {file.url} has the type {field.type}, which has no Python "
                "value. Leave it out with columns=."
            )
        found[name] = _value_type(field.type, features.get(name, {}))
    return found


def _is_encoded(kind: pa.DataType) -> bool:
    return isinstance(kind, pa.DictionaryType | pa.RunEndEncodedType)


def _valueless(kind: pa.DataType) -> bool:
    if kinds.is_struct(kind) and len(set(kind.names)) < kind.num_fields:
        return True
    return str(kind) in _NO_PYTHON_VALUE or any(map(_valueless, inner_types(kind)))


def _value_type(kind: pa.DataType, feature: Mapping[str, Any]) -> pa.DataType:
    if is_media(kind):
        return BYTES
    shape = []
    if isinstance(kind, pa.FixedShapeTensorType):
        if kind.permutation and kind.permutation != sorted(kind.permutation):
            return kind
        shape = kind.shape
        kind = kind.value_type
    elif str(feature.get("_type")).startswith("Array") and all(feature.get("shape", [None])):
        shape = feature["shape"]
        kind = plain(kind)
        for _ in shape:
            kind = kind.value_type
    for size in reversed(shape):
        kind = pa.list_(kind, size)
    return plain(kind)


def _features(stored: pa.Schema) -> dict[str, dict[str, Any]]:
    """Hugging Face's description of the columns."""
    with suppress(KeyError, TypeError, ValueError, AttributeError):
        features = json.loads(stored.metadata[b"huggingface"])["info"]["features"]
        return {name: each for name, each in features.items() if isinstance(each, dict)}
    return {}


def _classes(stored: pa.Schema) -> dict[str, list[str]]:
    return {
        name: feature["names"]
        for name, feature in _features(stored).items()
        if feature.get("_type") == "ClassLabel" and feature.get("names")
    }


def _agree(name: str, seen: Mapping[pa.DataType, File]) -> pa.DataType:
    types = [kind for kind in seen if not kinds.is_null(kind)]
    if (wide := widest(types)) is not None:
        return wide
    odd = next(kind for at, kind in enumerate(types) if widest(types[: at + 1]) is None)
    raise _drift(name, seen[odd], odd, seen[types[0]].url, types[0], None)


def _drift(
    name: str, file: File, kind: pa.DataType, others: str, theirs: pa.DataType, wide: pa.DataType
) -> FormatError:
    if wide is None:
        numbers = all(kinds.is_integer(each) or each == pa.bool_() for each in (kind, theirs))
        wide = pa.int64() if numbers else BYTES if BYTES in (kind, theirs) else TEXT
    nested = any(map(kinds.is_nested, (kind, theirs)))
    mend = "a pyarrow type that holds both" if nested else f'"{spell(wide)}"'
    return FormatError(
        f"column {name!r} is {spell(kind)} in {file.url} but {spell(theirs)} in {others}. "
        f'Pass types={{"{name}": {mend}}} to read them alike, or leave it out with columns=.'
    )


def _uneven(problem: str, name: str, kind: pa.DataType) -> FormatError:
    mend = "its pyarrow type" if kinds.is_nested(kind) else f'"{spell(kind)}"'
    return FormatError(
        f'{problem}. Leave it out with columns=, or pass types={{"{name}": {mend}}} to read '
        "nulls where it is missing."
    )


def _convert_chunks(column: pa.ChunkedArray, kind: pa.DataType) -> list[pa.Array]:
    """Repeated text and bytes stay encoded, since spelling them out has no bound."""
    chunks = column.chunks
    if not (chunks and kind in (TEXT, BYTES) and _is_encoded(column.type)):
        return [_convert(chunk, kind) for chunk in chunks]
    if kinds.is_run_end_encoded(column.type):
        chunks = list(map(categories.from_runs, chunks))
    if not categories.is_categorical(chunks[0].type):
        chunks = [_convert_dictionary(chunk, kind) for chunk in chunks]
    return [_convert_dictionary(categories.joined(chunks), kind)]


def _convert_dictionary(array: pa.Array, kind: pa.DataType) -> pa.Array:
    values = _convert(array.dictionary, kind).cast(kind)
    return pa.DictionaryArray.from_arrays(array.indices, values, safe=False)


def _convert(array: pa.Array, kind: pa.DataType) -> pa.Array:
    if plain(array.type, decoded=False) == kind:
        return array
    if isinstance(array, pa.ExtensionArray):
        return _convert(array.storage, kind)
    if kinds.is_null(array.type):
        return pa.nulls(len(array), kind)
    if kinds.is_dictionary(array.type):
        return _convert(array.dictionary, kind).take(array.indices)
    if kinds.is_run_end_encoded(array.type):
        from pyarrow.compute import run_end_decode

        return _convert(run_end_decode(array), kind)
    if is_media(array.type) and kind in (BYTES, TEXT):
        parts = dict(zip(array.type.names, array.flatten(), strict=True))
        if kind == BYTES and parts["bytes"].null_count:
            paths = parts["path"].filter(parts["bytes"].is_null()).drop_null()
            if len(paths):
                raise pa.ArrowInvalid(f"it holds only the path of {paths[0]}, not its bytes")
        return _convert(parts["bytes" if kind == BYTES else "path"], kind)
    if kinds.is_fixed_size_list(array.type) and _depth(array.type) == 1 < _depth(kind):
        size = array.type.list_size
        inner = kind.value_type
        values = array.values.slice(array.offset * size, len(array) * size)
        rows = pa.FixedSizeListArray.from_arrays(values, size // kind.list_size)
        mask = array.is_null() if array.null_count else None
        return pa.FixedSizeListArray.from_arrays(_convert(rows, inner), kind.list_size, mask=mask)
    return array.cast(kind)


def _depth(kind: pa.DataType) -> int:
    return 1 + _depth(kind.value_type) if kinds.is_fixed_size_list(kind) else 0
