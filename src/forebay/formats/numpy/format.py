"""One schema for many npy or npz files, and their blocks."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import IO, TYPE_CHECKING, Any, NamedTuple

import numpy as np
import xxhash
from numpy.lib import format as npy
from numpy.typing import NDArray

from forebay._errors import ForebayError, FormatError
from forebay.fetch.access import Access
from forebay.formats.base import Cut, Format, Rows
from forebay.formats.expansion import check_expansion
from forebay.formats.numpy.headers import StoredArray, arrays, numpy_errors, open_array
from forebay.formats.numpy.rows import ArrayRows, RemoteRows, as_table
from forebay.storage.files import File, Span
from forebay.storage.listing.listing import Listing

if TYPE_CHECKING:
    import pyarrow as pa

BLOCK_BYTES = 4 << 20
SPARSE_ROW_BYTES = 16 << 10  # For narrower rows, a disk's read-ahead is mostly in vain.
_ALIKE = dict.fromkeys("biufc", "number")


class ChosenArrays(NamedTuple):
    """The chosen arrays of one file."""

    arrays: dict[str, StoredArray]
    rows: int
    step: int  # The rows of a block.
    files: dict[str, File]  # The file of each array.


@dataclass(eq=False)
class NumpyFormat(Format):
    """npy or npz files, whose arrays of one name together make a column."""

    stored_name = "Numpy"
    listing: Listing
    types: dict[str, np.dtype[Any]]
    contents: list[ChosenArrays]
    signature: str
    # By a file's id: it, and those that are read side by side with it.
    beside: Mapping[str, Collection[File]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.columns = list(self.types)

    def only(self, columns: Sequence[str]) -> "NumpyFormat":
        types = {name: kind for name, kind in self.types.items() if name in columns}
        if len(types) == len(self.types):
            return self
        signature = xxhash.xxh3_64_hexdigest(repr((self.signature, list(types))).encode())
        return replace(self, types=types, signature=signature)

    def cut(self, access: Access) -> list[Cut]:
        cuts = []
        for found, rows, step, _ in self.contents:
            counts = [min(step, rows - start) for start in range(0, max(rows, 1), step)]
            width = sum(array.row_bytes for array in found.values())
            compressed = any(array.start is None for array in found.values())
            cuts.append(Cut([max(1, count * width) for count in counts], counts, compressed))
        return cuts

    def index(self, file: int, access: Access) -> Rows | None:
        stored = self.file(file)
        _, rows, _, files = self.contents[file]
        chosen = self._chosen(file)
        if not all(array.in_place for array in chosen.values()):
            return None
        if all(each.place.local for each in files.values()):
            sparse = all(array.row_bytes < SPARSE_ROW_BYTES for array in chosen.values())
            views = {
                n: _view(files[n], array, 0, rows, access, sparse) for n, array in chosen.items()
            }
            return ArrayRows(stored, views, rows, self.types, sparse)
        if any(array.whole for array in chosen.values()):
            return None
        return RemoteRows(files, chosen, rows, self.types, access)

    def blocks(self, file: int, first: int, access: Access) -> Iterator["pa.Table | Rows"]:
        stored = self.file(file)
        chosen = self._chosen(file)
        _, rows, step, files = self.contents[file]
        streams: dict[str, IO[bytes]] = {}
        for start in range(first * step, max(rows, 1), step):
            stop = min(start + step, rows)
            found = {}
            with numpy_errors(stored):
                for name, array in chosen.items():
                    if array.in_place:
                        found[name] = _view(files[name], array, start, stop, access)
                        continue
                    if name not in streams:
                        streams[name] = open_array(files[name], array.member, access, BLOCK_BYTES)
                    found[name] = _decode(streams[name], array, start, stop)
            table = as_table(stored, found, self.types) if streams else None
            yield ArrayRows(stored, found, stop - start, self.types) if table is None else table

    def files_behind(self, file: File) -> Collection[File]:
        return self.beside.get(file.id) or (file,)

    def _chosen(self, file: int) -> dict[str, StoredArray]:
        found = self.contents[file].arrays
        return {name: found[name] for name in self.types if name in found}


def open_numpy(
    listing: Listing,
    columns: Sequence[str] | None,
    types: Mapping[str, Any],
    allow_pickle: bool,
    access: Access,
    named: Sequence[str] = (),
) -> NumpyFormat:
    """With `named`, each source is a column of that name, and their files are read side by side."""
    sides = _sides(listing, named)
    listing = sides[named[0]] if named else listing

    def describe(number: int) -> ChosenArrays:
        file = listing.file(number)
        files = {name: side.file(number) for name, side in sides.items()}
        found = {name: _only_array(each, access) for name, each in files.items()}
        found = found or arrays(file, access)
        chosen = {name: found[name] for name in columns or () if name in found} or found
        return _contents({name: files.get(name, file) for name in chosen}, chosen, allow_pickle)

    contents = list(access.each(describe, range(len(listing))))
    # A file with no rows is ignored when the types are settled.
    used = [number for number, each in enumerate(contents) if each.rows] or [0]
    names = list(dict.fromkeys(name for number in used for name in contents[number].arrays))
    if unknown := [name for name in types if name not in names]:
        raise ForebayError(f"types= names no array: {unknown[0]!r}. The arrays are {names}.")
    settled = {}
    for name in [name for name in columns or names if name in names]:
        seen: dict[tuple[np.dtype[Any], tuple[int, ...]], int] = {}
        for number in used:
            if (array := contents[number].arrays.get(name)) is None:
                raise FormatError(
                    f"{listing.file(number).url} has no array {name!r}, which other files have. "
                    "Leave it out with columns=."
                )
            seen.setdefault((array.dtype, array.shape[1:]), number)
        found = [(contents[number].files[name], *key) for key, number in seen.items()]
        settled[name] = _agree(name, found, types.get(name))
    signature = xxhash.xxh3_64_hexdigest(repr(("numpy-1", BLOCK_BYTES, settled)).encode())
    beside = {}
    if named:
        signature += xxhash.xxh3_64_hexdigest(b"".join(side.cache_ids for side in sides.values()))
        beside = {listing.file(n).id: each.files.values() for n, each in enumerate(contents)}
    return NumpyFormat(listing, settled, contents, signature, beside)


def _sides(listing: Listing, named: Sequence[str]) -> dict[str, Listing]:
    sides = {n: listing.subset(np.flatnonzero(listing.origins == at)) for at, n in enumerate(named)}
    if named and (len(listing.places) > len(named) or len(set(map(len, sides.values()))) > 1):
        counts = ", ".join(f"{name!r} has {len(side):,}" for name, side in sides.items())
        raise FormatError(
            f"the columns of read_numpy have different numbers of files: {counts}. Files are "
            "paired in order, so give each column as many."
        )
    return sides


def _only_array(file: File, access: Access) -> StoredArray:
    first, *others = (found := arrays(file, access)).values()
    if others:
        raise FormatError(
            f"{file.url} has the arrays {list(found)}, so it cannot be one column. Read it by "
            "itself, and choose among them with columns=."
        )
    return first


def _contents(
    files: dict[str, File], chosen: dict[str, StoredArray], allow_pickle: bool
) -> ChosenArrays:
    for name, array in chosen.items():
        file = files[name]
        mend = "Leave it out with columns=." if array.member else "Save it with a first axis."
        if not array.shape:
            raise FormatError(f"array {name!r} of {file.url} is one value, with no rows. {mend}")
        if array.dtype.hasobject and not allow_pickle:
            raise FormatError(
                f"array {name!r} of {file.url} holds pickled objects, which can run any code when "
                "read. If you trust the file, pass allow_pickle=True."
            )
    distinct = set(files.values())
    where = " and ".join(sorted(file.url for file in distinct))
    check_expansion(
        where, sum(file.size for file in distinct), sum(array.size for array in chosen.values())
    )
    rows, *others = {array.shape[0] for array in chosen.values()}
    if others:
        lengths = ", ".join(f"{name!r} has {array.shape[0]}" for name, array in chosen.items())
        raise FormatError(
            f"the arrays of {where} have different numbers of rows: {lengths}. "
            "Choose those that belong together with columns=."
        )
    step = BLOCK_BYTES // max(1, sum(array.row_bytes for array in chosen.values()))
    if any(array.whole and not array.in_place for array in chosen.values()):
        step = rows
    return ChosenArrays(chosen, rows, max(1, step), files)


def _agree(
    name: str, found: list[tuple[File, np.dtype[Any], tuple[int, ...]]], forced: Any
) -> np.dtype[Any]:
    first, kind, shape = found[0]
    for file, _, own in found:
        if own != shape:
            raise FormatError(
                f"the rows of array {name!r} have the shape {own} in {file.url} but {shape} in "
                f"{first.url}. Files that are read together are parts of one array: read these "
                "apart, or use read_files if each file is one sample."
            )
    if forced is not None:
        try:
            return np.dtype(str if forced == "string" else forced)
        except TypeError:
            raise ForebayError(
                f"types= gives array {name!r} the unknown type {forced!r}. Use one of NumPy's."
            ) from None
    kinds = {each: file for file, each, _ in found}
    for other, file in kinds.items():
        alike = _ALIKE.get(other.kind, other.kind) == _ALIKE.get(kind.kind, kind.kind)
        if not alike or other.names != kind.names:
            raise FormatError(
                f"array {name!r} is {other} in {file.url} but {kind} in {first.url}. "
                f'Pass types={{"{name}": "str"}} to read them alike, or read them apart.'
            )
    wide = np.result_type(*kinds)
    if wide.kind == "f" and not any(each.kind == "f" for each in kinds):
        file = next(file for each, file in kinds.items() if each.name == "uint64")
        raise FormatError(
            f"array {name!r} is uint64 in {file.url} but signed in other files. "
            f'Pass types={{"{name}": "int64"}} to read them alike.'
        )
    return wide


def _view(
    file: File, array: StoredArray, start: int, stop: int, access: Access, sparse: bool = False
) -> NDArray[Any]:
    first, last = (0, array.shape[0]) if array.whole else (start, stop)
    at = array.start or 0
    span = Span(file, at + first * array.row_bytes, at + last * array.row_bytes)
    shape = (last - first, *array.shape[1:])
    data = access.view(span, sparse)
    view = np.ndarray(shape, array.dtype, data, order="F" if array.fortran else "C")
    return view[start - first : stop - first]


def _decode(stream: IO[bytes], array: StoredArray, start: int, stop: int) -> NDArray[Any]:
    if array.whole:
        return npy.read_array(stream, allow_pickle=array.dtype.hasobject)
    stream.seek(array.header + start * array.row_bytes)
    if len(data := stream.read(size := (stop - start) * array.row_bytes)) < size:
        raise EOFError
    return np.ndarray((stop - start, *array.shape[1:]), array.dtype, data)
