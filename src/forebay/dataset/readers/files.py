"""Readers that leave decoding to the user."""

from typing import Any, Unpack

from forebay.blocks.files import FileSource
from forebay.blocks.frames import source_of_object
from forebay.catalog.files import Files
from forebay.catalog.labels import Labelling
from forebay.dataset.dataset import Dataset
from forebay.dataset.readers.options import FileOptions, reader
from forebay.storage.listing.sources import SourceLike


@reader
def read_files(
    source: SourceLike,
    **options: Unpack[FileOptions],
) -> Dataset:
    """One sample a file: its `path`, relative to the source, and its `bytes`.

    fb.read_files("s3://speech/clips/*.flac").map(load_audio)
    """
    files = Files(source, None, options.get("storage_options"), options.get("index"))
    return Dataset(FileSource(files, Labelling(options.get("labels"), options.get("classes"))))


def from_sequence(obj: Any) -> Dataset:
    """Any object with `len` and indexing. It is pickled to the workers, and does its own reading.

    A pandas or Polars frame, or an Arrow table, gives its rows. Workers get no copy of it.

    fb.from_sequence(torchvision.datasets.MNIST("data", transform=ToTensor()))
    """
    return obj if isinstance(obj, Dataset) else Dataset(source_of_object(obj))
