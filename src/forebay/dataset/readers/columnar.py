"""Readers of Parquet, Arrow and NumPy files."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Unpack

from forebay.dataset.dataset import Dataset
from forebay.dataset.readers.options import TableOptions, reader
from forebay.dataset.readers.tables import read_table
from forebay.fetch.access import Access
from forebay.formats.base import Format, Opener
from forebay.storage.listing.listing import Listing
from forebay.storage.listing.sources import SourceLike

# Such an ending, as pandas' manual has it, names the codec of the pages inside the file.
PARQUET_WITH_CODEC = tuple(
    f".parquet.{codec}" for codec in ("gzip", "gz", "snappy", "zstd", "zst", "lz4", "brotli", "br")
)
PARQUET = (".parquet", ".parq", ".pq", *PARQUET_WITH_CODEC)
ARROW = (".arrow", ".arrows", ".feather", ".ipc")
NUMPY = (".npy", ".npz")


@dataclass(frozen=True)
class ColumnarOpener(Opener):
    """The options of the readers in this module. A format is imported only when it is opened."""

    name: str
    extensions: tuple[str, ...]
    types: Mapping[str, Any]
    allow_pickle: bool = False

    def open(self, listing: Listing, columns: Sequence[str] | None, access: Access) -> Format:
        if self.name == "read_parquet":
            from forebay.formats.parquet import open_parquet

            return open_parquet(listing, columns, self.types, access)
        if self.name == "read_arrow":
            from forebay.formats.arrow.format import open_arrow

            return open_arrow(listing, columns, self.types, access)
        from forebay.formats.numpy.format import open_numpy

        return open_numpy(listing, columns, self.types, self.allow_pickle, access)


@dataclass(frozen=True)
class NamedArrays(ColumnarOpener):
    """The options of `read_numpy` where each source is one column."""

    named: tuple[str, ...] = ()

    def open(self, listing: Listing, columns: Sequence[str] | None, access: Access) -> Format:
        from forebay.formats.numpy.format import open_numpy

        return open_numpy(listing, columns, self.types, self.allow_pickle, access, self.named)


@reader
def read_parquet(
    source: SourceLike,
    columns: Sequence[str] | None = None,
    *,
    types: Mapping[str, Any] | None = None,
    **options: Unpack[TableOptions],
) -> Dataset:
    """Rows of Parquet files. Only the columns that are asked for are fetched.

        ds = fb.read_parquet("s3://shop/orders", columns=["price", "label"])

    Files are matched by column name, and their types widened. `types={"price": "float32"}` sets
    a column's type, and lets some files lack it.
    """
    opener = ColumnarOpener("read_parquet", PARQUET, dict(types or {}))
    return read_table(source, opener, columns, options)


@reader
def read_arrow(
    source: SourceLike,
    columns: Sequence[str] | None = None,
    *,
    types: Mapping[str, Any] | None = None,
    **options: Unpack[TableOptions],
) -> Dataset:
    """Rows of Arrow files or streams, Feather files, or a Hugging Face `save_to_disk` folder.

        ds = fb.read_arrow("pets/train").decode(image=fb.Resize((224, 224)))

    Uncompressed local files are read in place. A Hugging Face image column gives each file's
    bytes, and the names of a class column are in `ds.classes`. `types=` is as in `read_parquet`.
    """
    extensions = (*ARROW, "state.json", "dataset_dict.json")
    opener = ColumnarOpener("read_arrow", extensions, dict(types or {}))
    return read_table(source, opener, columns, options)


@reader
def read_numpy(
    source: SourceLike | Mapping[str, Any],
    columns: Sequence[str] | None = None,
    *,
    types: Mapping[str, Any] | None = None,
    allow_pickle: bool = False,
    **options: Unpack[TableOptions],
) -> Dataset:
    """Rows of the first axis of npy files, as `data`, or of npz files, under the arrays' names.

        ds = fb.read_numpy("mnist.npz", columns=["x_train", "y_train"])
        ds = fb.read_numpy({"x": "X.npy", "y": "y.npy"})

    Uncompressed local files are read in place. An array of objects is a pickle, which can run any
    code, so it needs `allow_pickle=True`.
    """
    opener = ColumnarOpener("read_numpy", NUMPY, dict(types or {}), allow_pickle)
    if isinstance(source, Mapping):
        opener = NamedArrays("read_numpy", NUMPY, opener.types, allow_pickle, tuple(source))
        source = list(source.values())
    return read_table(source, opener, columns, options)
