"""Small datasets for the commands to look at."""

import io
import tarfile

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet
from PIL import Image

from tests.servers import write

COLOURS = {"blue": (0, 0, 255), "red": (255, 0, 0)}


def picture(colour, size=(40, 30), kind="PNG"):
    Image.new("RGB", size, colour).save(data := io.BytesIO(), kind)
    return data.getvalue()


def photos(root, blue=6, red=2):
    counts = {"blue": blue, "red": red}
    write(
        root,
        {f"{c}/{n:03}.png": picture(COLOURS[c]) for c in COLOURS for n in range(counts[c])},
    )
    return root


def tables(root, ending, files=3, rows=100):
    root.mkdir(parents=True, exist_ok=True)
    for number in range(files):
        ids = np.arange(rows) + number * rows
        table = pa.table({"id": ids, "price": np.sqrt(ids), "label": (ids % 4 == 0).astype(int)})
        if ending == "csv":
            pyarrow.csv.write_csv(table, root / f"{number}.csv")
        else:
            path = root / f"{number}.parquet"
            pyarrow.parquet.write_table(table, path, row_group_size=rows // 2)
    return root


def shards(root, bad=()):
    root.mkdir(parents=True, exist_ok=True)
    for shard, colour in enumerate(COLOURS.values()):
        with tarfile.open(root / f"{shard}.tar", "w") as tar:
            for key in range(8 * shard, 8 * shard + 8):
                image = picture(colour)[: 50 if key in bad else None]
                for name, data in ((f"{key}.seg.png", image), (f"{key}.cls", b"%d" % shard)):
                    member = tarfile.TarInfo(name)
                    member.size = len(data)
                    tar.addfile(member, io.BytesIO(data))
    return root


def snapshot(root):
    return {
        path: (path.read_bytes(), path.stat().st_mtime_ns)
        for path in root.rglob("*")
        if path.is_file()
    }
