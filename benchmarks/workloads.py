"""The reference workloads: seeded, so the same everywhere, and one bucket each. At scale 1:

photos   10,000 JPEGs of about 110 KB in 100 class folders              1.1 GB
labels   500 folders, each one Arrow stream of 1,000 JPEG thumbnails    1.5 GB
csv      64 shards of 50,000 rows: id, label and 30 float columns       0.8 GB
parquet  16 files of 125,000 rows: id, label and a 256-float vector     2.1 GB

The scale multiplies the number of files. Samples are numbered from 0, in `id` or a photo's name.
"""

from __future__ import annotations

import os
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np

from benchmarks.jpegs import jpeg, large_photo, photo, picture
from benchmarks.model import Writer

PHOTOS, CSV_SHARDS = 10_000, 64
LABEL_ROWS, CSV_ROWS, PARQUET_ROWS = 1_000, 50_000, 125_000


def ensure(root: Path, write: Writer, scale: float) -> Path:
    """Give the workload's folder under `root`, writing it first if it is missing."""
    name = write.__name__ if scale == 1 else f"{write.__name__}-at-{scale:g}"
    folder = root / name.replace("_", "-").replace(".", "-")  # a valid name for a bucket
    if not folder.exists():
        print(f"writing {folder}", file=sys.stderr)
        root.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".partial-", dir=root) as partial:
            write(Path(partial), scale)
            os.rename(partial, folder)
        os.sync()  # or the first run would share the machine with the write-back
    return folder


def files(folder: Path) -> list[Path]:
    return sorted(path for path in folder.rglob("*") if path.is_file())


def size(folder: Path) -> int:
    return sum(file.stat().st_size for file in files(folder))


def tenfold(write: Writer) -> Writer:
    """The workload ten times over, under other names. Hard links keep it from filling the disk."""

    def link(out: Path, scale: float) -> None:
        source = ensure(out.parent, write, scale)
        for copy in range(10):
            for file in files(source):
                target = out / f"copy{copy}-{file.relative_to(source)}"
                target.parent.mkdir(exist_ok=True)
                target.hardlink_to(file)

    link.__name__ = f"{write.__name__}_tenfold"
    return link


def thumbnails() -> list[bytes]:
    rng = np.random.default_rng(0)
    return [jpeg(picture(rng, 112, 112), 82, 2) for _ in range(LABEL_ROWS)]


def scaled(count: int, scale: float) -> range:
    return range(max(1, round(count * scale)))


def write_classes(out: Path, count: int, kinds: int, make: Callable[[int], bytes]) -> None:
    pool = [make(number) for number in range(min(count, kinds))]
    for i in range(count):
        folder = out / f"class{i % 100:03d}"
        folder.mkdir(exist_ok=True)
        (folder / f"{i:07d}.jpg").write_bytes(pool[i % len(pool)])


def photos(out: Path, scale: float) -> None:
    write_classes(out, len(scaled(PHOTOS, scale)), 1000, photo)


def large_photos(out: Path, scale: float) -> None:
    write_classes(out, len(scaled(PHOTOS, scale)), 8, large_photo)


# Runs import this module too, so pyarrow is imported late: it would count in their memory.


def labels(out: Path, scale: float) -> None:
    import pyarrow as pa

    pool = thumbnails()
    for label in scaled(500, scale):
        ids, turn = np.arange(LABEL_ROWS) + LABEL_ROWS * label, label % LABEL_ROWS
        table = pa.table({"id": ids, "image": pool[turn:] + pool[:turn]})
        folder = out / f"label{label}"
        folder.mkdir()
        with pa.ipc.new_stream(folder / "data-00000-of-00001.arrow", table.schema) as writer:
            writer.write_table(table, max_chunksize=100)


def csv(out: Path, scale: float) -> None:
    import pyarrow as pa
    from pyarrow.csv import write_csv

    rng = np.random.default_rng(0)
    for shard in scaled(CSV_SHARDS, scale):
        ids = np.arange(CSV_ROWS) + CSV_ROWS * shard
        columns = {"id": ids, "label": np.full(CSV_ROWS, shard % 8)}
        columns |= {f"x{i}": rng.normal(size=CSV_ROWS).round(5) for i in range(30)}
        write_csv(pa.table(columns), out / f"part-{shard:05d}.csv")


def parquet(out: Path, scale: float) -> None:
    import pyarrow as pa
    from pyarrow.parquet import write_table

    rng = np.random.default_rng(0)
    for part in scaled(16, scale):
        ids = np.arange(PARQUET_ROWS) + PARQUET_ROWS * part
        vectors = pa.FixedSizeListArray.from_arrays(rng.random(PARQUET_ROWS * 256, np.float32), 256)
        table = pa.table({"id": ids, "label": ids % 10, "x": vectors})
        file = out / f"part-{part:05d}.parquet"
        write_table(table, file, row_group_size=25_000, use_dictionary=False)
