"""The same numbered samples in every format. Files may be empty, and of very different sizes."""

import io
import json
import struct
import tarfile
import zipfile
from itertools import accumulate, pairwise

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

import forebay as fb
from tests.formats.converted.checks import pack

LABELS = 13


def table(ids, width):
    ids = np.array(ids, np.int64)
    pad = pa.array(["x" * width] * len(ids), pa.string())
    return pa.table({"id": ids, "label": ids % LABELS, "pad": pad})


def csv(ids, width):
    return ("id,label,pad\n" + "".join(f"{i},{i % LABELS},{'x' * width}\n" for i in ids)).encode()


def jsonl(ids, width):
    return "".join(json.dumps(row) + "\n" for row in table(ids, width).to_pylist()).encode()


def parquet(ids, width):
    options = {"row_group_size": 17, "compression": "none", "use_dictionary": False}
    pq.write_table(table(ids, width), stream := io.BytesIO(), **options)
    return stream.getvalue()


def arrow(ids, width):
    rows, stream = table(ids, width), io.BytesIO()
    with pa.ipc.new_stream(stream, rows.schema) as writer:
        writer.write_table(rows, max_chunksize=11)
    return stream.getvalue()


def npz(ids, width):
    ids = np.array(ids, np.int64)
    pad = np.zeros((len(ids), width), np.uint8)
    np.savez(stream := io.BytesIO(), id=ids, label=ids % LABELS, pad=pad)
    return stream.getvalue()


def tar(ids, width):
    with tarfile.open(fileobj=(stream := io.BytesIO()), mode="w") as archive:
        for i in ids:
            for name, data in {
                "id": b"%d" % i,
                "cls": b"%d" % (i % LABELS),
                "bin": bytes(width),
            }.items():
                member = tarfile.TarInfo(f"{i}.{name}")
                member.size = len(data)
                archive.addfile(member, io.BytesIO(data))
    return stream.getvalue()


def mds(ids, width):
    return pack([struct.pack(f"<Iqq{width}s", width, i, i % LABELS, b"x") for i in ids])


def picture(i):
    pixels = np.random.default_rng(i).integers(0, 256, (12, 12, 3), np.uint8)
    Image.fromarray(pixels).save(stream := io.BytesIO(), "PNG")
    return stream.getvalue()


TABLES = {
    "csv": (csv, fb.read_csv),
    "jsonl": (jsonl, fb.read_jsonl),
    "parquet": (parquet, fb.read_parquet),
    "arrow": (arrow, fb.read_arrow),
    "npz": (npz, fb.read_numpy),
    "tar": (tar, fb.read_webdataset),
    "mds": (mds, fb.read_mds),
}
KINDS = [*TABLES, "files", "images", "zip", "sequence"]


def write(folder, kind, counts, width=8):
    """Files with these numbers of samples, numbered from 0. Give the dataset."""
    folder.mkdir(parents=True)
    if kind in TABLES:
        for number, (start, stop) in enumerate(pairwise(accumulate(counts, initial=0))):
            (folder / f"{number:03}.{kind}").write_bytes(TABLES[kind][0](range(start, stop), width))
    if kind == "mds":
        (folder / "index.json").write_text(json.dumps(mds_index(folder, counts)))
    names = {f"c{i % LABELS:02}/{i}.png": i for i in range(sum(counts))}
    if kind == "zip":
        with zipfile.ZipFile(folder / "all.zip", "w") as archive:
            for name, i in names.items():
                archive.writestr(name, picture(i))
    for name, i in names.items() if kind in ("files", "images") else ():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(picture(i))
    if kind == "sequence":
        (folder / "count").write_text(str(sum(counts)))
    return read(folder, kind)


def mds_index(folder, counts):
    shards = [
        {
            "format": "mds",
            "samples": count,
            "column_names": ["id", "label", "pad"],
            "column_encodings": ["int", "int", "bytes"],
            "column_sizes": [8, 8, None],
            "compression": None,
            "raw_data": {"basename": path.name, "bytes": path.stat().st_size},
            "zip_data": None,
        }
        for path, count in zip(sorted(folder.glob("*.mds")), counts, strict=True)
    ]
    return {"version": 2, "shards": shards}


def read(source, kind, **options):
    if kind in TABLES:
        return TABLES[kind][1](source, **options)
    if kind == "sequence":
        count = int((source / "count").read_text())
        return fb.from_sequence([{"id": i, "label": i % LABELS} for i in range(count)])
    if kind == "files":
        return fb.read_files(source, labels="folder", **options)
    source = f"{source}/all.zip" if kind == "zip" else source
    return fb.read_images(source, transform=fb.RandomResizedCrop(4, flip=True), **options)


def ids(batch):
    if "id" in batch:
        return np.ravel(batch["id"]).tolist()
    return [int(path[4:-4]) for path in np.ravel(batch["path"])]


def loader(dataset, batch_size, **options):
    return fb.Loader(dataset, batch_size, **{"output": "numpy", "num_workers": 0} | options)
