"""Copy an array's offsets out of a mapped file, and leave its values there.

pyarrow trusts offsets once they are validated. If the file were saved over while pyarrow followed
them, it would read outside its buffers and crash. Values that change are caught afterwards.
"""

import pyarrow as pa
from pyarrow import types as kinds

from forebay.formats.columns.categories import BLOBS

_Copies = dict[tuple[int, int], pa.Buffer]  # By address and size, since batches share dictionaries.
# Text and bytes, whose buffers are the nulls, the offsets or views, and then the values.
_BLOBS = {each.id for each in (*BLOBS, pa.string_view(), pa.binary_view())}


def detached(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """The column, with its offsets copied. Validate it fully afterwards."""
    if kinds.is_primitive(column.type):
        return column
    column.validate()
    copies: _Copies = {}
    return pa.chunked_array([_detached(chunk, copies) for chunk in column.chunks], column.type)


def _detached(array: pa.Array, copies: _Copies) -> pa.Array:
    kind = array.type
    if kind.id in _BLOBS:  # The usual case, so it is settled first.
        nulls, offsets, *values = array.buffers()
        own = [_copy(nulls, copies), _copy(offsets, copies), *values]
        return pa.Array.from_buffers(kind, len(array), own, array.null_count, array.offset)
    if array.offset or not len(array):
        return array  # Arrays that come straight from a file have no offset.
    if isinstance(kind, pa.BaseExtensionType):
        return pa.ExtensionArray.from_storage(kind, _detached(array.storage, copies))
    if not (kind.num_fields or kinds.is_dictionary(kind)):
        return array  # Its values have a fixed width.
    # All its own buffers only say where its children's or its dictionary's values are.
    own = [_copy(buffer, copies) for buffer in array.buffers()[: kind.num_buffers]]
    if kinds.is_dictionary(kind):
        values = _detached(array.dictionary, copies)
        return pa.DictionaryArray.from_buffers(kind, len(array), own, values, array.null_count)
    if kinds.is_struct(kind) or kinds.is_union(kind):
        children = [_detached(array.field(at), copies) for at in range(kind.num_fields)]
    elif kinds.is_run_end_encoded(kind):
        ends = array.run_ends
        ends = pa.Array.from_buffers(ends.type, len(ends), [None, _copy(ends.buffers()[1], copies)])
        children = [ends, _detached(array.values, copies)]
    else:
        children = [_detached(array.values, copies)]
    return pa.Array.from_buffers(kind, len(array), own, array.null_count, children=children)


def _copy(buffer: pa.Buffer | None, copies: _Copies) -> pa.Buffer | None:
    if buffer is None:
        return None
    key = (buffer.address, buffer.size)
    if key not in copies:
        copies[key] = pa.py_buffer(buffer.to_pybytes())
    return copies[key]
