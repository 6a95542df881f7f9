"""What the readers of files with many samples have in common."""

from collections.abc import Mapping, Sequence
from typing import Any

from forebay._errors import UsageError
from forebay.blocks.table.source import TableSource
from forebay.catalog.files import Files
from forebay.catalog.labels import Labelling
from forebay.dataset.dataset import Dataset
from forebay.formats.base import Opener
from forebay.storage.listing.sources import SourceLike
from forebay.storage.patterns import PART_FILES


def read_table(
    source: SourceLike,
    opener: Opener,
    columns: Sequence[str] | None,
    options: Mapping[str, Any],
) -> Dataset:
    """The dataset of the rows that `opener` finds. `options` are a reader's `TableOptions`."""
    if columns is not None:
        if not len(columns):
            raise UsageError("columns is empty. Name some, or leave it out to read all.")
        columns = (columns,) if isinstance(columns, str) else tuple(dict.fromkeys(columns))
    extensions = opener.extensions and (*opener.extensions, PART_FILES)
    files = Files(source, extensions, options.get("storage_options"), options.get("index"))
    labelling = Labelling(options.get("labels"), options.get("classes"))
    return Dataset(TableSource(files, opener, columns, labelling, options.get("fill_null")))
