"""Write tables in each columnar format, and read them back as plain Python."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import forebay as fb

FORMS = ["parquet", "stream", "file", "stream-zstd", "file-lz4"]


def save(path, table, form="stream", rows=None):
    """Write `path` plus the form's extension, in batches or row groups of `rows`."""
    table = pa.table(table)
    path = path.with_name(path.name + (".parquet" if form == "parquet" else ".arrow"))
    path.parent.mkdir(parents=True, exist_ok=True)
    if form == "parquet":
        pq.write_table(table, path, row_group_size=rows)
        return path
    kind, _, codec = form.partition("-")
    new = pa.ipc.new_stream if kind == "stream" else pa.ipc.new_file
    with new(path, table.schema, options=pa.ipc.IpcWriteOptions(compression=codec or None)) as out:
        out.write_table(table, max_chunksize=rows)
    return path


def reader(form):
    return fb.read_parquet if form == "parquet" else fb.read_arrow


def batches(dataset, size=64, **options):
    with fb.Loader(dataset, size, output="numpy", num_workers=0, **options) as loader:
        return list(loader)


def python(value):
    if isinstance(value, np.ndarray | np.generic):
        return python(value.tolist())
    if isinstance(value, dict):
        return {name: python(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [python(item) for item in value]
    return None if value != value else value


def columns(dataset, size=64, **options):
    """An epoch, as a list of values for each column."""
    found = {}
    for batch in batches(dataset, size, **options):
        for name, values in batch.items():
            found.setdefault(name, []).extend(python(values))
    return found


def blobs(count, size, first=0):
    """A table whose `blob` starts with its row's `id`, and is about `size` bytes of noise."""
    rng, ids = np.random.default_rng(first), np.arange(first, first + count)
    sizes = rng.integers(size * 3 // 4, size * 5 // 4, count)
    values = [b"%8d" % id + rng.bytes(each) for id, each in zip(ids, sizes, strict=True)]
    return pa.table({"id": ids, "blob": values})
