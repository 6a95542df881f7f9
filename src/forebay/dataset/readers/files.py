"""Readers that leave decoding to the user."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

from forebay.blocks.files import FileSource
from forebay.blocks.sequences import SequenceSource
from forebay.catalog.files import Files
from forebay.catalog.labels import Labelling
from forebay.dataset.dataset import Dataset
from forebay.storage.listing.sources import SourceLike


def read_files(
    source: SourceLike,
    *,
    labels: str | None = None,
    classes: Sequence[str] | None = None,
    storage_options: Mapping[str, Any] | None = None,
    index: str | os.PathLike[str] | None = None,
) -> Dataset:
    """One sample a file: its `path`, relative to the source, and its `bytes`.

    fb.read_files("s3://speech/clips/*.flac").map(load_audio)
    """
    files = Files(source, None, storage_options, index)
    return Dataset(FileSource(files, Labelling(labels, classes)))


def from_sequence(obj: Any) -> Dataset:
    """Any object with `len` and indexing. It is pickled to the workers, and does its own reading.

    fb.from_sequence(torchvision.datasets.MNIST("data", transform=ToTensor()))
    """
    return obj if isinstance(obj, Dataset) else Dataset(SequenceSource(obj))
