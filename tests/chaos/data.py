"""A small dataset of every kind, and how to read each."""

import bz2
import gzip
import io
import json
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet as pq
import tifffile

import forebay as fb
from tests.data import jpeg, photos
from tests.language.texts import documents, tokenizer

CONVERTED = Path(__file__).parent.parent / "formats" / "converted" / "files"
CROP = fb.RandomResizedCrop(16, flip=True)


def plain(value):
    if isinstance(value, dict):
        return {name: plain(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    return (value.dtype.str, value.tolist()) if isinstance(value, np.ndarray) else value


def as_text(value):
    return repr(plain(value))


def jitter(sample):
    return {"sum": int(sample["image"].sum()) + np.random.randint(1000), "path": sample["path"]}


def chosen(rows):
    return rows.split(0.8, 0.2)[0].filter(lambda row: row["id"] % 3 > 0, columns=["id"])


def mixed(at):
    both = fb.concat([fb.read_parquet(f"{at}/0.parquet"), fb.read_parquet(f"{at}/1.parquet")])
    return fb.mix([chosen(both), fb.read_parquet(f"{at}/[23].parquet").take(70)], [0.7, 0.3])


# A kind's name is that of its folder.
KINDS = {
    "photos": lambda at: fb.read_images(at, transform=CROP).map(jitter),
    "decoded": lambda at: fb.read_images(at, transform=fb.Resize(24)).cache().decode(image=CROP),
    "slides": lambda at: fb.read_images(at, transform=fb.RandomCrop(40)),
    "zip": lambda at: fb.read_images(f"{at}/photos.zip", transform=CROP),
    "tgz": lambda at: fb.read_files(f"{at}/photos.tar.gz"),
    "webdataset": lambda at: fb.read_webdataset(at).decode(jpg=CROP),
    "csv": fb.read_csv,
    "jsonl": fb.read_jsonl,
    "parquet": fb.read_parquet,
    "arrow": lambda at: fb.read_arrow(at, labels="folder"),
    "numpy": fb.read_numpy,
    "mds": lambda at: fb.read_mds(at).map(as_text),
    "litdata": lambda at: fb.read_litdata(at).map(as_text),
    "beton": lambda at: fb.read_beton(f"{at}/types.beton").map(as_text),
    "chosen": lambda at: chosen(fb.read_csv(at)),
    "mixed": mixed,
    "attached": lambda at: (
        fb.read_csv(f"{at}/all.csv").attach(image=f"{at}/{{name}}").decode(image=CROP)
    ),
    "packed": lambda at: fb.read_text(at).tokenize(tokenizer()).pack(2048).map(as_text),
    "nodes": fb.read_files,
    "sharded": lambda at: fb.read_parquet(at).filter((pc.field("id") < 50) | (pc.field("x") > 0.5)),
}
OPTIONS = {
    "chosen": {"shuffle_bytes": "300KB"},  # With so few, selections stream.
    "mixed": {"shuffle_bytes": "300KB"},
    "packed": {"batches_per_epoch": 10},
    "nodes": {"shuffle": "node", "rank": 1, "world_size": 2},
    "sharded": {"shuffle": False, "shard": "blocks", "rank": 1, "world_size": 2},
}


def write_all(root):
    for kind in KINDS.keys() - {"mds", "litdata"}:
        (root / kind).mkdir(parents=True)
    photos(root / "photos", 48)
    photos(root / "decoded", 48)
    photos(root / "nodes", 64)
    names = [
        str(p.relative_to(root / "attached")) for p in photos(root / "attached", 32).rglob("*.jpg")
    ]
    (root / "attached" / "all.csv").write_text("\n".join(["name", *sorted(names)]))
    shutil.make_archive(root / "zip" / "photos", "zip", root / "photos")
    shutil.make_archive(root / "tgz" / "photos", "gztar", root / "photos")
    shutil.copytree(CONVERTED / "mds" / "zstd", root / "mds")
    shutil.copytree(CONVERTED / "litdata" / "zstd-chunk", root / "litdata")
    beton = gzip.decompress((CONVERTED / "beton" / "types.beton.gz").read_bytes())
    (root / "beton" / "types.beton").write_bytes(beton)
    for shard in range(4):
        _write_shard(root, shard, np.random.default_rng(shard))


def _write_shard(root, shard, rng):
    ids = np.arange(40) + 40 * shard
    table = pa.table({"id": ids, "x": rng.random(40).round(4), "text": [f"t{n}" for n in ids]})
    pyarrow.csv.write_csv(table, text := io.BytesIO())
    ending, squeeze = [("", bytes), (".gz", gzip.compress), (".bz2", bz2.compress)][shard % 3]
    (root / "csv" / f"{shard}.csv{ending}").write_bytes(squeeze(text.getvalue()))
    lines = "".join(json.dumps(row) + "\n" for row in table.to_pylist())
    (root / "jsonl" / f"{shard}.jsonl{ending}").write_bytes(squeeze(lines.encode()))
    prose = "\n".join(documents(400, seed=shard))
    (root / "packed" / f"{shard}.txt{ending}").write_bytes(squeeze(prose.encode()))
    pq.write_table(table, root / "parquet" / f"{shard}.parquet", row_group_size=16)
    pq.write_table(table, root / "sharded" / f"{shard}.parquet", row_group_size=7)
    (folder := root / "arrow" / f"label{shard}").mkdir()
    with (pa.ipc.new_stream, pa.ipc.new_file)[shard % 2](folder / "a.arrow", table.schema) as out:
        out.write_table(table, 16)
    wide = table.append_column("padding", pa.array([f"{n:04}" * 2000 for n in ids]))
    pyarrow.csv.write_csv(wide, root / "chosen" / f"{shard}.csv")
    pq.write_table(wide, root / "mixed" / f"{shard}.parquet", 2, compression="none")
    np.save(root / "numpy" / f"{shard}.npy", rng.random((40, 3)))
    pixels = rng.integers(0, 256, (1280, 1280, 3), np.uint8)
    tifffile.imwrite(root / "slides" / f"{shard}.tif", pixels, tile=(64, 64))
    with tarfile.open(root / "webdataset" / f"{shard}.tar", "w") as out:
        for n in ids[:12].tolist():
            for field, data in {"jpg": jpeg(n), "cls": b"%d" % n}.items():
                member = tarfile.TarInfo(f"{n}.{field}")
                member.size = len(data)
                out.addfile(member, io.BytesIO(data))
