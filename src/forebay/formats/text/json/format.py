"""JSON Lines: one schema from a sample, and each block parsed into it."""

import difflib
import json
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from itertools import chain
from typing import Any

import pyarrow as pa
import pyarrow.json as arrow_json

from forebay._errors import FormatError
from forebay.fetch.access import Access
from forebay.formats.columns.declared import inner_types
from forebay.formats.text.blocks import TextFormat
from forebay.formats.text.cells import ColumnKind, Misfit, convert, has_huge_floats
from forebay.formats.text.json.options import JSON, JsonlOptions, JsonOptions
from forebay.formats.text.json.records import Record, may_be_shards, record_lists
from forebay.formats.text.json.shards import without_notes
from forebay.formats.text.json.values import build, build_sparse, common_type
from forebay.formats.text.lines import BOM, Lines, TextDialect, shown
from forebay.formats.text.sample import Excerpt, read_sample
from forebay.formats.text.stream import to_utf8
from forebay.storage.archives.contents import bare
from forebay.storage.files import File
from forebay.storage.listing.listing import Listing

MAX_COLUMNS = 4096  # Keys that are really data would make a column each, as long as the sample.
MAX_DEPTH = 64  # Lists and objects may be nested so deeply in one value.


def open_lines(
    options: JsonlOptions, listing: Listing, columns: Sequence[str] | None, access: Access
) -> "JsonlFormat":
    listing = without_notes(listing, options, access)
    sample = read_sample(listing, options.encoding, 0, access)
    _refuse_documents(sample, options.encoding, is_only_file=len(listing) == 1)
    return JsonlFormat(options, options.encoding, listing, columns, sample)


class JsonlFormat(TextFormat):
    """Files of one JSON object a line. The keys in a sample of them are the columns."""

    stored_name = "JsonlFormat"
    usual = TextDialect()

    def __init__(
        self,
        options: JsonlOptions | JsonOptions,
        encoding: str,
        listing: Listing,
        columns: Sequence[str] | None,
        sample: Sequence[Excerpt],
    ) -> None:
        super().__init__(listing, encoding, sample)
        pieces = [
            (excerpt.file, _load(to_utf8(text, self.encoding, excerpt.file.url), excerpt.file))
            for excerpt in sample
            for text in (excerpt.start, *excerpt.others)
        ]
        records = [record for _, some in pieces for record in some]
        if not records:
            raise FormatError(f"{listing.file(0).url} is empty: it has no rows.")
        names = dict.fromkeys(chain.from_iterable(records))
        declared = dict(options.types)
        whole = sum(excerpt.file.size for excerpt in sample if excerpt.whole) == listing.total_size
        for name in declared.keys() - names.keys():
            # A key that the sample lacks may still come, so only a likely slip is refused.
            if close := difflib.get_close_matches(name, names, 1, 0 if whole else 0.85):
                raise FormatError(
                    f"types= names {name!r}, but {pieces[0][0].url} has no such key. The nearest "
                    f"is {close[0]!r}."
                )
        self._names = names | dict.fromkeys(declared)
        self._chosen = columns is not None
        wanted = [name for name in columns or self._names if name in self._names]
        if len(wanted) > MAX_COLUMNS:
            raise FormatError(
                f"{pieces[0][0].url} has more than {MAX_COLUMNS:,} different keys, which is the "
                "limit. Choose some with columns=."
            )
        by_key = [(file, _values_by_key(some)) for file, some in pieces]
        kinds = {name: declared.get(name) or _guess(name, by_key) for name in wanted}
        self.settle(kinds, (options.describe(), self._chosen))
        self.parser = {name: json.loads for name, kind in kinds.items() if kind.json}.get

    def parse(self, text: Lines, file: File) -> pa.Table:
        data, rows = text.rows(file.url)
        data = to_utf8(data, self.encoding, file.url)
        if rows and not any(kind.json for kind in self.kinds.values()):
            with suppress(pa.ArrowException, Misfit):
                if (table := self._parse_quickly(data, rows)) is not None:
                    return table
        records = _load(data, file)
        if len(records) != rows:
            raise FormatError(f"{file.url} has a line with only a byte-order mark. Remove it.")
        if not self._chosen and (new := set(chain.from_iterable(records)) - self._names.keys()):
            name = min(new)
            raise FormatError(
                f"{file.url} has the key {name!r}, which was not in the sample that settled the "
                f"dataset's columns. Add it with types={{{name!r}: object}} or its type, or choose "
                "others with columns=."
            )
        by_key = _values_by_key(records)
        arrays = []
        for name, kind in self.kinds.items():
            present = by_key.get(name, {})
            _check_depth(list(present.values()), name, file)
            try:
                arrays.append(build_sparse(present, rows, kind))
            except Misfit as misfit:
                raise misfit.error(file.url, name, kind) from None
        return self.table(arrays, rows)

    def _parse_quickly(self, data: bytes, rows: int) -> pa.Table | None:
        """The block by pyarrow's parser, or None where that may have got a value wrong."""
        # Where other columns are passed over, so are new keys inside objects: those must be seen.
        skips = self._chosen or len(self.kinds) < len(self._names)
        if skips and any(_has_struct(kind.type) for kind in self.kinds.values()):
            unexpected = "infer"
        else:
            unexpected = "ignore" if skips else "error"
        types = {name: _parsed_as(kind.type) for name, kind in self.kinds.items()}
        table = arrow_json.read_json(
            pa.BufferReader(data),
            arrow_json.ReadOptions(use_threads=False, block_size=len(data) + 1),
            arrow_json.ParseOptions(pa.schema(types), unexpected_field_behavior=unexpected),
        ).combine_chunks()
        if table.num_rows != rows:
            return None
        arrays = []
        for name, kind in self.kinds.items():
            values = table[name].chunk(0)
            if values.type != types[name] or (not kind.declared and _may_be_rounded(values)):
                return None
            values.validate()
            text = values.type == pa.string()
            arrays.append(convert(values, kind) if text else values.cast(kind.type))
        return self.table(arrays, rows)


def _refuse_documents(sample: Sequence[Excerpt], encoding: str, is_only_file: bool) -> None:
    """A document that was saved without indents is also one valid line."""
    documents = {}
    for excerpt in sample:
        file = excerpt.file
        if not (excerpt.whole and bare(file.place, file.key).lower().endswith(JSON)):
            return
        if len(excerpt.start.strip().splitlines()) > 1:
            return
        for record in _load(to_utf8(excerpt.start, encoding, file.url), file):
            documents[file.url] = record
    for url, document in documents.items():
        names = record_lists(document)
        if names and (is_only_file or may_be_shards(list(documents.values()), names)):
            raise FormatError(
                f"{url} is one object with a list of objects in {names[0]!r}. Use read_json, with "
                f"records={names[0]!r} for a sample of each, or records=False for one a file."
            )


def _load(data: bytes, file: File) -> list[Record]:
    records = []
    for line in data.splitlines():
        if not (line := line.removeprefix(BOM).strip(b" \t")):
            continue
        try:
            record = json.loads(line.decode())
        except RecursionError:
            raise nested_too_deeply(file.url) from None
        except ValueError as error:
            raise _not_a_row(line, file, error) from None
        if type(record) is not dict:
            raise _not_a_row(line, file, None)
        records.append(record)
    return records


def _not_a_row(line: bytes, file: File, error: ValueError | None) -> FormatError:
    fix = "JSON Lines has one whole object on each line."
    if line.startswith(b"["):
        cause = "holds a JSON array"
        fix += " Use read_json for an array."
    elif line == b"{":
        cause = "has an object that is spread over several lines"
        fix += " Use read_json for indented objects."
    elif error is None:
        cause = "has a line that is not a JSON object"
    elif isinstance(error, json.JSONDecodeError):
        cause = f"has a line that is not JSON ({error.msg} at character {error.pos + 1})"
    else:
        cause = "has a number with too many digits"
    return FormatError(f"{file.url} {cause}: {shown(line)}. {fix}")


def _values_by_key(records: list[Record]) -> dict[str, dict[int, Any]]:
    """Each key's values by row. Asking every record for each of thousands of keys is slow."""
    values: dict[str, dict[int, Any]] = defaultdict(dict)
    for row, record in enumerate(records):
        for key, value in record.items():
            values[key][row] = value
    return values


def _guess(name: str, pieces: Sequence[tuple[File, dict[str, dict[int, Any]]]]) -> ColumnKind:
    columns = [(file, list(by_key[name].values())) for file, by_key in pieces if name in by_key]
    for file, values in columns:
        _check_depth(values, name, file)
    values = [value for _, some in columns for value in some if value is not None]
    if (found := common_type(values)) is not None:
        return ColumnKind(found)
    types = set(map(type, values))
    if types == {int}:  # Ids too long for any integer, which are kept digit for digit.
        return ColumnKind(pa.string(), declared=True)
    if not types.isdisjoint((list, dict)):
        return ColumnKind(pa.string(), json=True)
    first = ColumnKind(pa.float64() if type(values[0]) in (int, float) else common_type(values[:1]))
    for file, some in columns:
        try:
            build(some, first)
        except Misfit as misfit:
            raise FormatError(
                f"column {name!r} of {file.url} has {shown(misfit.value)}, and elsewhere values of "
                f"another type, such as {shown(json.dumps(values[0]))}. Pass types={{{name!r}: "
                "str}, or float, to convert them, or object to keep each as it is."
            ) from None
    return first


def _check_depth(values: Sequence[Any], name: str, file: File) -> None:
    for _ in range(MAX_DEPTH + 1):
        if {list, dict}.isdisjoint(map(type, values)):
            return
        nested = (v.values() if type(v) is dict else v for v in values if type(v) in (list, dict))
        values = list(chain.from_iterable(nested))
    raise nested_too_deeply(f"column {name!r} of {file.url}")


def nested_too_deeply(what: str) -> FormatError:
    return FormatError(f"{what} is nested more than {MAX_DEPTH} levels deep, which is the limit.")


def _parsed_as(type: pa.DataType) -> pa.DataType:
    if pa.types.is_temporal(type) or pa.types.is_dictionary(type):
        return pa.string()
    return pa.list_(type.value_type) if pa.types.is_fixed_size_list(type) else type


def _has_struct(type: pa.DataType) -> bool:
    return pa.types.is_struct(type) or any(map(_has_struct, inner_types(type)))


def _may_be_rounded(values: pa.Array) -> bool:
    if pa.types.is_struct(values.type):
        return any(map(_may_be_rounded, values.flatten()))
    return (
        _may_be_rounded(values.values) if pa.types.is_list(values.type) else has_huge_floats(values)
    )
