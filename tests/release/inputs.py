"""Make the input files. They are then kept in fixtures/inputs.tar.xz, whatever libraries do later.

Rows are padded, so that a few hundred of them fill several blocks and lanes and still pack small.
"""

import gzip
import hashlib
import io
import json
import shutil
import tarfile
import zipfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import tifffile
from PIL import Image

from tests.formats.converted.samples import FILES as CONVERTED
from tests.servers import write


def rows(start, stop, padding=0):
    return [
        {
            "id": n,
            "label": n % 6,
            "patient": f"p{n % 17}",
            "score": n % 11 / 4 + 0.25,
            "text": f"row {n}" + "." * padding,
        }
        for n in range(start, stop)
    ]


def csv(records):
    lines = [records[0].keys(), *(record.values() for record in records)]
    return "".join(",".join(map(str, line)) + "\n" for line in lines).encode()


def jsonl(records):
    return "".join(json.dumps(record) + "\n" for record in records).encode()


def written(save):
    stream = io.BytesIO()
    save(stream)
    return stream.getvalue()


def parquet(records):
    table = pa.Table.from_pylist(records)
    return written(lambda stream: pq.write_table(table, stream, row_group_size=50))


def arrow(records, new_writer=pa.ipc.new_file, **options):
    table = pa.Table.from_pylist(records)
    stream = io.BytesIO()
    with new_writer(stream, table.schema, options=pa.ipc.IpcWriteOptions(**options)) as writer:
        writer.write_table(table, max_chunksize=16)
    return stream.getvalue()


def npy(start, stop, width):
    array = np.arange(start, stop, dtype=np.int32).repeat(width).reshape(-1, width)
    return written(lambda stream: np.save(stream, array))


def npz(save):
    return written(lambda stream: save(stream, id=np.arange(60), x=np.arange(240.0).reshape(60, 4)))


def tar(members):
    stream = io.BytesIO()
    with tarfile.open(fileobj=stream, mode="w") as archive:
        for name, data in members.items():
            member = tarfile.TarInfo(name)
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
    return stream.getvalue()


def zipped(members, compression):
    stream = io.BytesIO()
    with zipfile.ZipFile(stream, "w") as archive:
        for name, data in members.items():
            archive.writestr(zipfile.ZipInfo(name), data, compression)
    return stream.getvalue()


def gzipped(data):
    return gzip.compress(data, mtime=0)


def shard(start, stop, padding):
    members = {}
    for row in rows(start, stop, padding):
        members[f"{row['id']:04}.cls"] = b"%d" % row["label"]
        members[f"{row['id']:04}.txt"] = row["text"].encode()
    return tar(members)


def picture(seed, size, format, mode="RGB", **options):
    coarse = np.random.default_rng(seed).integers(0, 256, (5, 6, 3), np.uint8)
    image = Image.fromarray(coarse).resize(size, Image.BICUBIC).convert(mode)
    return written(lambda stream: image.save(stream, format, **options))


def mask(seed):
    regions = np.random.default_rng(seed).integers(0, 4, (5, 6), np.uint8)
    image = Image.fromarray(regions).resize((48, 40), Image.NEAREST)
    return written(lambda stream: image.save(stream, "PNG"))


def tiled_tiff():
    """Over 1 MB, so that a crop reads only its tiles."""
    y, x, band = np.ogrid[:640, :640, :3]
    pixels = (y // 8 * 3 + x // 8 * 5 + band * 40).astype(np.uint8)
    return written(lambda stream: tifffile.imwrite(stream, pixels, tile=(64, 64)))


def loose_files():
    notes = {f"{'abc'[n % 3]}/{n:02}.txt": b"note %d" % n * (n + 1) for n in range(30)}
    files = {f"notes/{name}": data for name, data in notes.items()}
    files |= {f"many/{n:04}.txt": b"%d" % n for n in range(1010)}
    files |= {f"years/{2024 + n % 2}/{n // 2:02}.txt": b"%d" % n for n in range(60)}
    return files | {
        "stored.zip": zipped(notes, zipfile.ZIP_STORED),
        "deflated.zip": zipped(notes, zipfile.ZIP_DEFLATED),
        "large-member.zip": zipped({"rows.csv": csv(rows(0, 60, 20_000))}, zipfile.ZIP_DEFLATED),
        "large-array.zip": zipped({"wide.npy": npy(0, 48, 25_000)}, zipfile.ZIP_DEFLATED),
        "notes.tar": tar(notes),
        "notes.tar.gz": gzipped(tar(notes)),
    }


def images():
    files = {
        f"photos/{'abc'[n % 3]}/{n:02}.jpg": picture(n, (48 + 8 * (n % 4), 40 + n), "JPEG")
        for n in range(11)
    }
    files["photos/c/large.jpg"] = picture(11, (400, 300), "JPEG")  # Decoded at a smaller scale.
    sideways = Image.Exif()
    sideways[0x0112] = 6
    pairs = [{"id": n, "image": picture(n, (48, 40), "JPEG"), "mask": mask(n)} for n in range(8)]
    return files | {
        "pictures/plain.png": picture(1, (30, 24), "PNG"),
        "pictures/alpha.png": picture(2, (30, 24), "PNG", "RGBA"),
        "pictures/palette.gif": picture(3, (30, 24), "GIF", "P"),
        "pictures/lossy.webp": picture(4, (30, 24), "WEBP"),
        "pictures/plain.bmp": picture(5, (30, 24), "BMP"),
        "pictures/small.tif": picture(6, (30, 24), "TIFF"),
        "pictures/grey.jpg": picture(7, (30, 24), "JPEG", "L"),
        "pictures/sideways.jpg": picture(8, (30, 24), "JPEG", exif=sideways),
        "slides/slide.tif": tiled_tiff(),
        "segments.parquet": parquet(pairs),
    }


def tables():
    files = {}
    for part in range(3):
        records = rows(160 * part, 160 * (part + 1), 900)
        files[f"csv/{part}.csv"] = csv(records)
        files[f"csv-gz/{part}.csv.gz"] = gzipped(csv(records))
        files[f"jsonl/{part}.jsonl"] = jsonl(records)
        files[f"parquet/{part}.parquet"] = parquet(records)
        records = rows(40 * part, 40 * (part + 1), 900)
        files[f"arrow/{part}.arrow"] = arrow(records)
        files[f"arrow-stream/{part}.arrows"] = arrow(records, pa.ipc.new_stream)
        files[f"arrow-zstd/{part}.arrow"] = arrow(records, compression="zstd")
        files[f"npy/{part}.npy"] = npy(40 * part, 40 * (part + 1), 200)
        files[f"shards/{part}.tar"] = shard(20 * part, 20 * (part + 1), 900)
        files[f"shards-gz/{part}.tar.gz"] = gzipped(shard(20 * part, 20 * (part + 1), 900))
    for label, name in enumerate("abcd"):
        files[f"arrow-labels/{name}/rows.arrow"] = arrow(
            [{"id": 20 * label + n, "blob": bytes([n]) * 400} for n in range(20)]
        )
    quoted = [row | {"text": f'"first\n{row["text"]}"'} for row in rows(0, 200, 900)]
    # The hashes keep it from packing into a single block.
    by_label = [
        {"id": n, "label": n // 200, "text": hashlib.sha256(b"%d" % n).hexdigest() + "." * 900}
        for n in range(1200)
    ]
    return files | {
        "visits.csv": csv(rows(0, 90)),
        "extra.csv": csv(rows(100, 130)),
        "third.csv": csv(rows(200, 220)),
        "parts/9.csv": csv(rows(0, 20)),
        "parts/10.csv": csv(rows(20, 50)),
        "parts/11.csv": csv(rows(50, 90)),
        "multiline.csv": csv(quoted),
        "sorted.csv.gz": gzipped(csv(by_label)),
        "stored.npz": npz(np.savez),
        "deflated.npz": npz(np.savez_compressed),
        # Each of these three has several blocks in one file.
        "wide.arrow": arrow(rows(0, 64, 100_000)),
        "wide.npy": npy(0, 64, 25_000),
        "wide.tar": shard(0, 90, 100_000),  # Too large to be walked before it is read.
    }


def make_inputs(root):
    write(root, loose_files() | images() | tables())
    for name in ("mds/merged", "mds/zstd", "litdata/arrow", "litdata/zstd-chunk", "litdata/tokens"):
        shutil.copytree(CONVERTED / name, root / name)
    write(root, {"types.beton": gzip.decompress((CONVERTED / "beton/types.beton.gz").read_bytes())})
