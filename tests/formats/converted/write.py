"""Write the fixtures again with the real libraries: `python -m tests.formats.converted.write`.

The libraries conflict, so each writes in its own environment, which `benchmarks.peers` installs.
"""

import gzip
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

from tests.formats.converted import samples
from tests.formats.converted.samples import FILES, PLAIN_ROWS, ROWS


def pil(planes):
    return Image.fromarray(planes[0] if len(planes) == 1 else planes.transpose(1, 2, 0))


def on_disk(i, extension):
    """An image that the writers copy from its file, instead of encoding it again."""
    samples.picture(i, extension)
    return Image.open(FILES / "pictures" / f"{i % 3}.{extension}")


def mosaicml():
    from streaming import MDSWriter
    from streaming.base.format.mds import encodings
    from streaming.base.util import merge_index

    def write(name, columns, rows, **options):
        with MDSWriter(out=str(FILES / "mds" / name), columns=columns, **options) as writer:
            for row in rows:
                writer.write(row)

    def stored(i):
        row = samples.mds(i)
        return row | {
            "pil": pil(row["pil"]),
            "list[pil]": list(map(pil, row["list[pil]"])),
            "list[jpeg]": [on_disk(i, "jpg") for _ in row["list[jpeg]"]],
        }

    encodings.PNG.encode = lambda _, data: data  # In lists too, keep the bytes that are expected.
    shutil.rmtree(FILES / "mds", ignore_errors=True)
    write("types", {name: name for name in samples.mds(0)}, map(stored, range(ROWS)))
    write("pickled", {"id": "int", "thing": "pkl"}, map(samples.pickled, range(ROWS)))
    columns = {"id": "int", "text": "str", "blob": "bytes"}
    for codec in ("br", "bz2", "gz", "snappy", "zstd:7"):
        rows = map(samples.small, range(ROWS))
        write(codec.partition(":")[0], columns, rows, compression=codec)
    write("merged/b", columns, map(samples.small, range(5)), size_limit=320)
    write("merged/a", columns, map(samples.small, range(5, ROWS)))
    parts = [str(FILES / "mds" / "merged" / part / "index.json") for part in "ba"]
    merge_index(parts, str(FILES / "mds" / "merged"))


def write_chunks(name, rows, chunk_size, **options):
    from litdata.streaming.writer import BinaryWriter

    shutil.rmtree(folder := FILES / "litdata" / name, ignore_errors=True)
    folder.mkdir(parents=True)
    writer = BinaryWriter(str(folder), chunk_size=chunk_size, **options)
    for i, row in enumerate(rows):
        writer[i] = row
    writer.done()
    writer.merge()


def early_litdata():
    import torch
    from litdata import __version__
    from litdata.streaming.item_loader import TokensLoader

    def stored(i):
        row = samples.early(i)
        return row | {"tensor": torch.from_numpy(row["tensor"])}

    runs = [torch.from_numpy(samples.tokens(i).astype(np.int32)) for i in range(ROWS)]
    write_chunks(__version__, map(stored, range(ROWS)), ROWS)
    write_chunks(f"{__version__}-zstd", map(stored, range(ROWS)), 4, compression="zstd")
    loader = {} if __version__ == "0.2.16" else {"item_loader": TokensLoader()}
    write_chunks(f"{__version__}-tokens", runs, 30, compression="zstd", **loader)


def litdata():
    import torch
    from litdata import TokensLoader, types

    def stored(i):
        row = samples.litdata(i)
        return row | {
            "jpeg": on_disk(i, "jpg"),
            "png": types.Image(bytes=row["png"]),
            "jpegs": types.JpegArray([on_disk(i, "jpg"), on_disk(i + 1, "jpg")]),
            "pil": pil(row["pil"]),
            "tensor": torch.from_numpy(row["tensor"]),
            "tokens": torch.from_numpy(row["tokens"]),
        }

    write_chunks("types", map(stored, range(ROWS)), 4)
    write_chunks("pickled", map(samples.pickled, range(ROWS)), ROWS)
    write_chunks("pairs", (tuple(samples.pair(i).values()) for i in range(ROWS)), ROWS)
    write_chunks("lone", range(ROWS), ROWS)
    for level in ("chunk", "batch", "sample"):
        options = {"compression": "zstd", "compression_level": level, "compression_batch_size": 2}
        write_chunks(f"zstd-{level}", map(samples.framed, range(ROWS)), 5, **options)
    write_chunks("arrow", map(samples.small, range(ROWS)), 4)
    write_chunks("arrow-zstd", map(samples.plain, range(PLAIN_ROWS)), 290, compression="zstd")
    write_chunks("tokens", map(samples.tokens, range(ROWS)), 30, item_loader=TokensLoader())


def ffcv():
    import torch
    from ffcv import fields
    from ffcv.writer import DatasetWriter

    def write(name, kinds, rows):
        """Pages take 2 MB at least, and are mostly zeros, so the file is kept compressed."""
        with tempfile.TemporaryDirectory() as scratch:
            path = Path(scratch) / name
            DatasetWriter(str(path), kinds, 1 << 21, num_workers=1).from_indexed_dataset(rows)
            (FILES / "beton" / f"{name}.gz").write_bytes(gzip.compress(path.read_bytes(), mtime=0))

    def stored(i):
        row = samples.beton(i)
        row["raw"], row["bytes"] = samples.pixels(i), np.frombuffer(row["bytes"], np.uint8)
        row["a_sixteen_letter"] = torch.from_numpy(row["a_sixteen_letter"])
        return tuple(row.values())

    (FILES / "beton").mkdir(parents=True, exist_ok=True)
    kinds = {
        "raw": fields.RGBImageField("raw"),
        "bytes": fields.BytesField(),
        "int": fields.IntField(),
        "float": fields.FloatField(),
        "json": fields.JSONField(),
        "array": fields.NDArrayField(np.dtype("int16"), (2, 3)),
        "a_sixteen_letter": fields.TorchTensorField(torch.float32, (3,)),
    }
    write("types.beton", kinds, [stored(i) for i in range(ROWS)])
    photos = [(samples.pixels(i), i) for i in range(ROWS)]
    for name, mode in [("jpeg.beton", "jpg"), ("mixed.beton", "smart")]:
        image = fields.RGBImageField(mode, smart_threshold=300, jpeg_quality=100)
        write(name, {"image": image, "label": fields.IntField()}, photos)


def in_peer(peer, writer, **variables):
    from benchmarks import peers, runner

    command = [peers.python(peer), "-m", __spec__.name, writer]
    subprocess.run(command, env=os.environ | runner.OFFLINE | variables, check=True)


if __name__ == "__main__":
    if sys.argv[1:]:
        globals()[sys.argv[1]]()
    else:
        for peer in ("mosaicml", "litdata", "ffcv"):
            in_peer(peer, peer)
        for version in samples.EARLY_LITDATA:
            with tempfile.TemporaryDirectory() as folder:
                install = ["pip", "install", "--quiet", "--no-deps", "--target", folder]
                packages = [f"litdata=={version}", "numpy<2", "setuptools<75"]
                subprocess.run([sys.executable, "-m", *install, *packages], check=True)
                in_peer("litdata", "early_litdata", PYTHONPATH=folder)
