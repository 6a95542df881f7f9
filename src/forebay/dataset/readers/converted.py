"""Readers of what other loaders' tools have written: FFCV, MosaicML Streaming and LitData."""

from collections.abc import Sequence
from typing import Any, Unpack

from forebay._errors import FormatError, UsageError
from forebay.dataset.dataset import Dataset
from forebay.dataset.readers.options import FileOptions, reader
from forebay.dataset.readers.tables import read_table
from forebay.fetch.access import Access
from forebay.formats.converted.beton import BetonOpener
from forebay.formats.converted.litdata import LitDataOpener
from forebay.formats.converted.mds import MdsOpener
from forebay.formats.converted.shard_index import INDEX, find_indexes, load_index
from forebay.storage.files import WEB
from forebay.storage.listing.listing import Listing
from forebay.storage.listing.sources import SourceLike, absolute


@reader
def read_beton(
    source: SourceLike,
    columns: Sequence[str] | None = None,
    **options: Unpack[FileOptions],
) -> Dataset:
    """Read FFCV's `.beton` files, without FFCV. A sample is the stored fields.

    An image is its JPEG bytes, or a `(3, H, W)` array if it was stored raw. `decode` takes both.

        ds = fb.read_beton("train.beton").decode(image=fb.RandomResizedCrop(224, flip=True))
    """
    return read_table(source, BetonOpener(), columns, options)


@reader
def read_mds(
    source: SourceLike,
    columns: Sequence[str] | None = None,
    *,
    allow_pickle: bool = False,
    **options: Unpack[FileOptions],
) -> Dataset:
    """Read a folder that MosaicML's `MDSWriter` wrote, without it. A sample is the stored fields.

    JPEG and PNG images stay bytes, for `decode`. Loading a pickle can run any code, so a `pkl`
    column needs `allow_pickle=True`.

        ds = fb.read_mds("s3://pets/train").decode(image=fb.RandomResizedCrop(224, flip=True))
    """
    return read_table(_at_index(source), MdsOpener(allow_pickle), columns, options)


@reader
def read_litdata(
    source: SourceLike,
    columns: Sequence[str] | None = None,
    *,
    block_size: int | None = None,
    fill_null: Any = None,
    allow_pickle: bool = False,
    **options: Unpack[FileOptions],
) -> Dataset:
    """Read a folder that LitData's `optimize` wrote, without it. A sample is the stored fields.

    The parts of a tuple or a list are named `field0`, `field1` and so on, and a lone value `data`.
    Media stay bytes, for `decode`. Runs of tokens are cut into samples of `block_size`. Loading a
    pickle can run any code, so a pickled field needs `allow_pickle=True`.

        ds = fb.read_litdata("s3://pets/train").decode(image=fb.RandomResizedCrop(224, flip=True))
    """
    if block_size is not None and (type(block_size) is not int or block_size < 1):
        raise UsageError(f"block_size is the number of tokens in a sample, not {block_size!r}.")
    opener = LitDataOpener(allow_pickle, block_size)
    return read_table(_at_index(source), opener, columns, {**options, "fill_null": fill_null})


def converted_format(listing: Listing, access: Access) -> str | None:
    """Which of these formats, if any, the files of this unfiltered listing are in."""
    if any(name.lower().endswith(BetonOpener.extensions) for name in listing.names):
        return "beton"
    for found in find_indexes(listing)[:1]:
        try:
            index = load_index(found, access)
        except FormatError:  # Other things are called index.json too.
            return None
        if index.reader == "read_litdata":
            config = index.content.get("config")
            if isinstance(config, dict) and config.get("item_loader") != "ParquetLoader":
                return "litdata"
        elif index.reader == "read_mds":
            shards = index.content["shards"][:1]
            if any(isinstance(shard, dict) and shard.get("format") == "mds" for shard in shards):
                return "mds"
    return None


def _at_index(source: SourceLike) -> list[str]:
    """A web server cannot list a folder, so there the folder stands for its index."""
    parts = []
    for part in absolute(source):
        path, mark, query = part.partition("?")
        if part.partition("://")[0].lower() in WEB and not path.endswith(f"/{INDEX}"):
            part = f"{path.rstrip('/')}/{INDEX}{mark}{query}"
        parts.append(part)
    return parts
