"""Read WebDataset's tar shards."""

from collections.abc import Mapping, Sequence
from typing import Literal, Unpack

from forebay._errors import UsageError
from forebay.dataset.dataset import Dataset
from forebay.dataset.readers.options import TableOptions, reader
from forebay.dataset.readers.tables import read_table
from forebay.formats.webdataset.format import KEY, WebDatasets
from forebay.storage.listing.sources import SourceLike


@reader
def read_webdataset(
    source: SourceLike,
    columns: Sequence[str] | None = None,
    *,
    key_dot: Literal["first", "last"] | None = None,
    allow_pickle: bool = False,
    **options: Unpack[TableOptions],
) -> Dataset:
    """Read tars in which `0001.jpg` and `0001.cls` are the fields `jpg` and `cls` of one sample.

    A sample also has `__key__`. Text, integers, JSON, npy and npz are decoded. Media stays bytes,
    for `decode`, and so do pickles unless `allow_pickle` is true. With `columns`, other members
    are passed over. A key ends at the first dot of a member's name. Where it could as well end at
    the last, as in `talk.part1.wav`, `key_dot` has to say which. A field that a sample lacks is
    None, or what `fill_null` gives for it.

        ds = fb.read_webdataset("s3://pets/train-{000..127}.tar")
        ds = ds.decode(jpg=fb.RandomResizedCrop(224, flip=True))
    """
    if key_dot not in (None, "first", "last"):
        raise UsageError(f'key_dot is {key_dot!r}. Give "first" or "last".')
    columns = [columns] if isinstance(columns, str) else columns
    fields = tuple(name for name in columns or () if name != KEY)
    fill_null = options.get("fill_null")
    optional = frozenset(fill_null if isinstance(fill_null, Mapping) else ())
    return read_table(
        source, WebDatasets(fields or None, key_dot, allow_pickle, optional), columns, options
    )
