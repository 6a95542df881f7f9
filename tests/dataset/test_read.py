import gzip
import io
import pickle
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from PIL import Image

import forebay as fb
from forebay.dataset.readers.auto import READERS
from tests.formats.columnar.helpers import save
from tests.servers import write

CONVERTED = Path(__file__).parents[1] / "formats" / "converted" / "files"


def written(fill):
    fill(buffer := io.BytesIO())
    return buffer.getvalue()


def tar(members):
    def fill(buffer):
        with tarfile.open(fileobj=buffer, mode="w") as archive:
            for name, data in members.items():
                (info := tarfile.TarInfo(name)).size = len(data)
                archive.addfile(info, io.BytesIO(data))

    return written(fill)


PNG = written(lambda buffer: Image.new("RGB", (2, 2)).save(buffer, "PNG"))
NPY = written(lambda buffer: np.save(buffer, np.eye(2)))
CSV, JSONL = b"a,b\n1,2\n3,4\n", b'{"c": 1}\n{"c": 2}\n'
PHOTOS = {"cat/0.png": PNG, "cat/1.png": PNG, "dog/0.PNG": PNG}
SHARD = tar({f"{key}.{field}": b"1" for key in range(3) for field in ("txt", "cls")})


@pytest.mark.parametrize(
    ("files", "columns"),
    [
        (PHOTOS, ["image", "path", "label"]),
        (PHOTOS | {"labels.csv": CSV, "notes.json": b"{}"}, ["image", "path", "label"]),
        ({"a.CSV": CSV, "README.md": b"", "chart.png": PNG, "info.json": b"{}"}, ["a", "b"]),
        ({"a.csv.gz": gzip.compress(CSV)}, ["a", "b"]),
        ({"a.jsonl": JSONL}, ["c"]),
        ({"part-0.json": JSONL, "_SUCCESS": b""}, ["c"]),
        ({"a.npy": NPY}, ["data"]),
        ({"0.tar": SHARD, "1.tar": SHARD, "0.json": b"{}"}, ["__key__", "cls", "txt"]),
        ({f"{n}.wav": bytes(99) for n in range(9)} | {"clips.csv": CSV}, ["path", "bytes"]),
        ({"a.txt": b"hello"}, ["path", "bytes"]),
    ],
)
def test_a_folder_gets_the_reader_of_its_data_whatever_lies_beside_it(tmp_path, files, columns):
    write(tmp_path, files)
    assert sorted(fb.read(tmp_path)[0]) == sorted(columns)


@pytest.mark.parametrize("form", ["parquet", "stream", "file"])
def test_a_file_with_an_unknown_ending_is_known_by_its_contents(store, form):
    path = save(store.root / "data" / "a", pa.table({"id": [1], "x": [2]}), form)
    assert list(fb.read("s3://data", columns=["x"])) == [{"x": 2}]
    path.rename(path.with_suffix(".bin"))
    assert list(fb.read("s3://data/a.bin")) == [{"id": 1, "x": 2}]


@pytest.mark.parametrize("kind", ["zip", "tar", "gztar"])
def test_a_packed_folder_reads_as_the_folder(tmp_path, kind):
    for name, files in ("photos", PHOTOS), ("table", {"a.csv": CSV}):
        write(tmp_path / name, files)
        packed = fb.read(shutil.make_archive(tmp_path / name, kind, tmp_path / name))
        assert repr(list(packed)) == repr(list(fb.read(tmp_path / name)))


def test_one_shard_is_a_webdataset(tmp_path):
    write(tmp_path, {"a.tar": SHARD})
    assert fb.read(tmp_path / "a.tar")[2] == {"__key__": "2", "txt": "1", "cls": 1}


@pytest.mark.parametrize(("folder", "name"), [("mds/gz", "mds"), ("litdata/lone", "litdata")])
def test_an_index_file_tells_whose_folder_it_is(folder, name):
    assert f"read_{name}(" in repr(fb.read(CONVERTED / folder))


def test_two_kinds_of_table_are_refused_with_both_readers_named(tmp_path):
    write(tmp_path, {"a.csv": CSV, "b.jsonl": JSONL})
    with pytest.raises(fb.FormatError, match=r"read_csv for a\.csv, read_jsonl for b\.jsonl"):
        fb.read(tmp_path)
    assert len(fb.read(tmp_path / "*.csv")) == 2


@pytest.mark.parametrize(
    ("table", "columns"),
    [
        (b"file_name,text\na.png,cat\n", ["image", "path", "text"]),
        (b"file_name,text\na.wav,cat\n", ["file_name", "text"]),
        (CSV, ["a", "b"]),
    ],
)
def test_one_image_is_the_data_if_the_metadata_beside_it_has_its_row(tmp_path, table, columns):
    write(tmp_path, {"a.png": PNG, "metadata.csv": table})
    assert sorted(fb.read(tmp_path)[0]) == columns


@pytest.mark.parametrize("name", [name for name in fb.__all__ if name.startswith("read_")])
def test_every_reader_documents_the_common_options_and_refuses_others(tmp_path, name):
    reader = getattr(fb, name)
    is_layout = name in ("read_coco", "read_yolo")  # `fb.read` picks among kinds of file.
    assert READERS.get(name.removeprefix("read_")) is (None if is_layout else reader)
    assert pickle.loads(pickle.dumps(reader)) is reader
    assert f"fb.{name}(" in reader.__doc__
    assert "storage_options: " in reader.__doc__
    known = "masks" if name == "read_coco" else "classes"
    with pytest.raises(TypeError, match=f"{name} has no option 'clases'. It has .*{known}"):
        reader(tmp_path, clases=["cat"])
