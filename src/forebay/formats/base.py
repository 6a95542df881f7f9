"""What a format of many samples a file must offer. It reads only through an `Access`."""

import copy
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, TypeAlias

from numpy.typing import NDArray

from forebay.fetch.access import Access
from forebay.order.hashing import Indices
from forebay.storage.files import File, Span
from forebay.storage.listing.listing import Listing

if TYPE_CHECKING:
    import pyarrow as pa

# One value a sample. An array becomes a tensor and a list stays a list. Once gathered, integers and
# booleans with nulls are a masked array.
Column: TypeAlias = NDArray[Any] | list[Any]
Columns: TypeAlias = dict[str, Column]
# The name of a structured array that stands for several columns, which are then gathered at once.
BUNDLE = "\0bundle"
NULLS = "\0nulls "  # Before a column's name, it names a mask, which blocks with no nulls leave out.
# A decoded block: a table, or the records of several columns of numbers, aligned and widest first.
Decoded: TypeAlias = "pa.Table | NDArray[Any]"


class Stored(list[Span | None]):
    """A column of bytes that are still in their files. They are fetched ahead, and read late."""


class Rows:
    """An open block."""

    nbytes: int = 0  # The bytes that the block keeps mapped or in memory.
    private: int = 0  # How many of those bytes are not mapped, even if the file is local.
    mapped = False  # Whether the block is a map: of its file, or of the cache for a remote file.
    # Blocks with the same memory layout can be gathered in one call. None if this block cannot.
    kind: object = None

    def __len__(self) -> int:
        raise NotImplementedError

    def take(self, rows: Indices) -> Columns:
        """Copies of these rows, with the same types from every block of the dataset."""
        raise NotImplementedError

    def gather(self, parts: Sequence[Any], which: Indices, rows: Indices) -> Columns | None:
        """Rows from several blocks of this `kind`. None means that each block must `take` its own.

        `which` gives the number of each row's block among `parts`.
        """
        raise NotImplementedError


class Cut(NamedTuple):
    """A file's blocks. The order depends on them, so they must not depend on where the file is."""

    sizes: Sequence[int]  # About how many bytes each block takes when open.
    rows: Sequence[int] | None = None  # Each block's rows, if a footer or an index tells them.
    sequential: bool = False  # Whether a block can be found only by reading those before it.


class ValueRange(NamedTuple):
    """What is known of one column in one block without reading it. NaN counts as null."""

    low: "pa.Scalar"
    high: "pa.Scalar"
    has_nulls: bool


class Bounds(NamedTuple):
    """A column's type, and its range in the blocks where that is known."""

    type: "pa.DataType"
    ranges: Mapping[int, ValueRange]  # By block.


class Format:
    """The files of one dataset, and their one schema. Many threads call it at once."""

    # The format's name in the names of cache entries. Changing it makes them all again.
    stored_name: ClassVar[str]
    listing: Listing  # The files that hold samples, in order.
    columns: list[str]
    signature: str = ""  # Names the options and the schema, which decide what a block decodes to.
    classes: list[str] | None = None  # The names of a stored `label` column's values.
    categories: Mapping[str, Sequence[Any]] = MappingProxyType({})  # The same, for other columns.
    always_decodes = False  # Whether every block comes as a table, and no file has an `index`.
    skims = False  # Whether `count` reads only headers, and so is quick on a local disk.
    random_access = False  # Whether `index` serves every file, so that lanes are never used.
    # For a column's name, this gives the function that turns a stored value into a sample's, or
    # None. It is pickled, and runs in the workers.
    parser: Callable[[str], Callable[[Any], Any] | None] | None = None

    def cut(self, access: Access) -> list[Cut]:
        """Each file's blocks, from the listing and footers alone. A block may have no rows."""
        raise NotImplementedError

    def blocks(
        self, file: int, first: int, access: Access
    ) -> Iterator["Decoded | Callable[[], Decoded] | Rows"]:
        """Open the file's blocks in turn. Unless they are sequential, only the first is asked for.

        A table is something decoded, and is kept in the cache. `Rows` are a view of stored bytes.
        A function that gives the table is called on one of a few threads, so it should not fetch.
        """
        raise NotImplementedError

    def revision(self, file: File, block: int) -> str:
        """A suffix for a block's name in the cache, so that only some blocks are made again."""
        return ""

    def count(self, file: int, access: Access) -> Sequence[int] | None:
        """The rows of each block, if there is a quicker way than opening them."""
        return None

    def index(self, file: int, access: Access) -> Rows | None:
        """The whole file, if single rows can be read by range. Samplers prefer it to blocks."""
        return None

    def bounds(self, column: str, access: Access) -> Bounds | None:
        """What the files' statistics tell of a column."""
        return None

    def only(self, columns: Sequence[str]) -> "Format":
        """The same blocks, with the work for other columns left undone where that is possible."""
        narrow = copy.copy(self)
        narrow.columns = [name for name in self.columns if name in columns]
        return narrow

    def files_behind(self, file: File) -> Collection[File]:
        """The files that its rows are views of, which have to be checked for changes."""
        return (file,)

    def file(self, number: int) -> File:
        return self.listing.file(number)


class Opener:
    """A reader's options. It is a small pickle, and its `repr` holds no secret and no path."""

    name: str  # The reader's name, such as `read_csv`.
    extensions: tuple[str, ...] | None  # The lower-case endings of the files to take from a folder.

    def open(self, listing: Listing, columns: Sequence[str] | None, access: Access) -> Format:
        """Settle the schema. Of `columns`, leave out those that the files do not have."""
        raise NotImplementedError
