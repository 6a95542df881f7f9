"""Which files a folder gives, and when it is refused: on a disk, in a bucket and in an archive."""

import gzip
import io
import lzma
import re
import shutil
import zipfile

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

import forebay as fb
from forebay.cli.main import main
from forebay.dataset.format1 import Format1Dataset
from tests.servers import write


def csv(*ids):
    return "".join(f"{line}\n" for line in ("id", *ids)).encode()


def parquet(*ids, **more):
    pq.write_table(pa.table({"id": ids, **more}), buffer := io.BytesIO())
    return buffer.getvalue()


def arrow(*ids):
    table = pa.table({"id": ids})
    with pa.ipc.new_stream(buffer := io.BytesIO(), table.schema) as writer:
        writer.write_table(table)
    return buffer.getvalue()


def zipped(files):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        for name, contents in files.items():
            archive.writestr(name, contents)
    return buffer.getvalue()


def png():
    Image.new("RGB", (4, 4)).save(buffer := io.BytesIO(), "PNG")
    return buffer.getvalue()


def ids(dataset):
    return [int(row["id"]) for row in dataset]


@pytest.fixture(params=["disk", "bucket", "archive"])
def folder_of(request, tmp_path):
    """Stores files, and gives their folder as a source."""

    def make(files):
        if request.param == "bucket":
            write(request.getfixturevalue("store").root / "bucket" / "top", files)
            return "s3://bucket/top"
        if request.param == "archive":
            write(tmp_path, {"top.zip": zipped(files)})
            return f"{tmp_path}/top.zip"
        write(tmp_path / "top", files)
        return f"{tmp_path}/top"

    return make


@pytest.mark.parametrize(
    ("training", "held_out"),
    [
        ("train.csv", "test.csv"),
        ("mnist_Train.csv", "mnist_Valid.csv"),
        ("train/0.csv", "val/0.csv"),
        ("data/train-00000-of-00001.csv", "data/validation-00000-of-00001.csv"),
    ],
)
def test_a_folder_of_splits_is_refused_with_calls_that_work(folder_of, training, held_out):
    folder = folder_of({training: csv(1), held_out: csv(2)})
    with pytest.raises(fb.FormatError, match="holds the splits") as caught:
        ids(fb.read_csv(folder))
    one, every = re.search(r"such as (\S+), .* pattern (\S+)\.$", str(caught.value)).groups()
    assert ids(fb.read_csv(one)) == [1]
    assert sorted(ids(fb.read_csv(every))) == [1, 2]
    assert ids(fb.read_csv([f"{folder}/{training}", f"{folder}/{held_out}"])) == [1, 2]


@pytest.mark.parametrize(
    "names",
    [
        ["contest.csv", "strain.csv"],
        ["train/a.csv", "train/train_b.csv"],
        ["split=test/a.csv", "split=train/a.csv"],
        ["ant/a.csv", "bee/a.csv", "bullet_train/a.csv", "cat/a.csv", "test_tube/a.csv"],
    ],
)
def test_names_that_only_resemble_splits_are_read(tmp_path, names):
    write(tmp_path, {name: csv(id) for id, name in enumerate(names)})
    assert ids(fb.read_csv(tmp_path)) == list(range(len(names)))


def test_shards_with_no_ending_are_read_and_unfinished_ones_are_not(folder_of):
    files = {"000000_0": csv(0), "part-00001": csv(1), "part-r-00002.gz": gzip.compress(csv(2))}
    others = {"_SUCCESS": "", "LICENSE": "Free", "_temporary/0/part-00001": csv(1)}
    assert ids(fb.read_csv(folder_of(files | others))) == [0, 1, 2]


def test_parquet_is_read_whichever_codec_its_name_ends_in(tmp_path):
    endings = ["", ".gzip", ".snappy", ".zstd"]
    write(tmp_path, {f"{id}.parquet{ending}": parquet(id) for id, ending in enumerate(endings)})
    assert ids(fb.read(tmp_path)) == [0, 1, 2, 3]


@pytest.mark.parametrize(
    "name", ["2/day-01.csv.zip", "day-02.csv.lz4", "more.zip", "day-01.csv.1", "day-02"]
)
def test_a_file_that_looks_like_a_shard_is_named(store, name):
    files = {"day-01.csv": csv(1), name: zipped({"day-02.csv": csv(2)})}
    write(store.root / "days", files)
    for folder in store.root / "days", "s3://days":
        with pytest.raises(fb.SourceError, match=f"{name} looks like more of the data"):
            ids(fb.read_csv(folder))
        assert ids(fb.read_csv(f"{folder}/*.csv")) == [1]


def test_unpacked_archives_and_other_files_do_not_stop_a_folder(folder_of):
    archive = zipped({"a.csv": csv(1)})
    others = {"a.csv.zip": archive, "all.zip": archive, "docs.zip": zipped({"a.pdf": "%PDF"})}
    others |= {"a.csv.md5": "0", "b.csv.bak": csv(2), "chart.heic": "", "broken.zip": "PK"}
    assert ids(fb.read_csv(folder_of({"a.csv": csv(1)} | others))) == [1]


def test_a_file_beside_its_gzip_copy_is_read_once(folder_of):
    packed = {"a.csv.gz": gzip.compress(csv(1)), "b.csv.gz": gzip.compress(csv(2))}
    assert ids(fb.read_csv(folder_of({"a.csv": csv(1)} | packed))) == [1, 2]


@pytest.mark.parametrize(("ending", "compress"), [("gz", gzip.compress), ("xz", lzma.compress)])
def test_a_compressed_namesake_with_other_rows_is_named(tmp_path, ending, compress):
    write(tmp_path, {"a.csv": csv(1), f"a.csv.{ending}": compress(csv(2))})
    with pytest.raises(fb.FormatError, match=rf"a\.csv\.{ending} may be a copy"):
        ids(fb.read_csv(tmp_path))
    assert ids(fb.read_csv([tmp_path / "*.csv", tmp_path / f"*.{ending}"])) == [1, 2]


def test_shards_must_be_one_whole_export(tmp_path):
    write(tmp_path, {f"x-0000{id}-of-00003.parquet": parquet(id) for id in (0, 2)})
    with pytest.raises(fb.FormatError, match="number 1 is missing"):
        ids(fb.read_parquet(tmp_path))
    assert ids(fb.read_parquet(tmp_path / "*")) == [0, 2]
    write(tmp_path, {"x-00001-of-00003.parquet": parquet(1), "y-1-of-1.parquet": parquet(3)})
    assert ids(fb.read_parquet(tmp_path)) == [0, 1, 2, 3]
    write(tmp_path, {"x-00000-of-00001.parquet": parquet(0, 1, 2)})
    for source in tmp_path, tmp_path / "x-*":
        with pytest.raises(fb.FormatError, match=r"of-00001.*of-00003.*different exports"):
            ids(fb.read_parquet(source))


def test_a_pandas_index_is_a_column_only_if_every_file_stores_it(tmp_path):
    write(tmp_path, {"a.parquet": parquet(1, __index_level_0__=[7]), "b.parquet": parquet(2)})
    assert list(fb.read_parquet(tmp_path)) == [{"id": 1}, {"id": 2}]
    assert fb.read_parquet(tmp_path / "a.parquet")[0]["__index_level_0__"] == 7


def test_what_hugging_face_maps_is_read_only_when_asked_for(tmp_path):
    result = "cache-0123456789abcdef_00000_of_00001.arrow"
    write(tmp_path, {"csv-train.arrow": arrow(1), result: arrow(10)})
    assert ids(fb.read_arrow(tmp_path)) == [1]
    assert ids(fb.read_arrow(tmp_path / "cache-*.arrow")) == [10]


LAKES = {
    "Delta": ("t/p=a", ["t/_delta_log/00000000000000000011.json"]),
    "Iceberg": ("t/data/p=a", ["t/metadata/00001-5f2a.metadata.json"]),
    "Hudi": ("t/a", ["t/.hoodie/hoodie.properties", "t/a/.hoodie_partition_metadata"]),
}


@pytest.mark.parametrize("format", LAKES)
def test_a_table_that_keeps_replaced_rows_is_refused_however_it_is_reached(folder_of, format):
    partition, marks = LAKES[format]
    files = {f"{partition}/{id}.parquet": parquet(id) for id in (1, 2)}
    folder = folder_of(files | dict.fromkeys(marks, "{}") | {"plain/data/3.parquet": parquet(3)})
    patterns = ["t/**/*.parquet", f"{partition}/*.parquet", f"*{partition[1:]}/*"]
    for source in "", "t", partition, *patterns:
        with pytest.raises(fb.FormatError, match=f"{format} table"):
            ids(fb.read_parquet(f"{folder}/{source}"))
    assert ids(fb.read_parquet([f"{folder}/{name}" for name in files])) == [1, 2]
    assert ids(fb.read_parquet(f"{folder}/pl*/data")) == [3]


def test_a_delta_log_is_not_taken_for_the_tables_rows(tmp_path):
    write(tmp_path, {"_delta_log/0.json": '{"id": 1}\n', "0.parquet": parquet(2)})
    with pytest.raises(fb.FormatError, match="Delta table"):
        ids(fb.read_jsonl(tmp_path))
    assert ids(fb.read_jsonl(tmp_path / "_delta_log")) == [1]


def test_a_photo_that_cannot_be_decoded_is_named_unless_it_has_a_copy(folder_of):
    files = {"ant/1.png": png(), "ant/1.CR2": "raw", "wasp/1.png": png(), "wasp/2.HEIC": "photo"}
    folder = folder_of(files)
    with pytest.raises(fb.SourceError, match=r"wasp/2\.HEIC is a photo"):
        list(fb.read_images(folder))
    assert len(list(fb.read_images(f"{folder}/**/*.png"))) == 2
    assert len(list(fb.read_images(f"{folder}/ant"))) == 1


def test_a_class_folder_with_no_image_is_named_unless_the_classes_are_given(folder_of):
    files = {"ant/1.png": png(), "ant/notes/1.txt": "", "moth/1.txt": "Hi", "wasp/1.png": png()}
    folder = folder_of(files | {".git/HEAD": "main"})
    with pytest.raises(fb.SourceError, match=r"class folder \S+/moth has no file"):
        list(fb.read_images(folder))
    given = fb.read_images(folder, classes=["ant", "moth", "wasp"])
    assert [sample["label"] for sample in given] == [0, 2]
    assert fb.read_images(f"{folder}/*/*").classes == ["ant", "wasp"]
    assert fb.read_images([f"{folder}/ant", f"{folder}/wasp"]).classes == ["ant", "wasp"]
    assert len(list(fb.read_images(folder, labels=None))) == 2


def test_an_empty_class_folder_of_tables_is_named(tmp_path):
    write(tmp_path, {"ant/1.csv": csv(1), "wasp/1.csv": csv(2)})
    (tmp_path / "moth").mkdir()
    with pytest.raises(fb.SourceError, match="moth has no file"):
        ids(fb.read_csv(tmp_path, labels="folder"))


def test_a_state_of_format_1_keeps_the_files_that_its_release_listed(tmp_path):
    files = {"_temporary/a.csv": csv(0), "a.csv": csv(1), "a.csv.gz": gzip.compress(csv(1))}
    write(tmp_path, files | {"part-00000": csv(2)})
    assert ids(fb.read_csv(tmp_path)) == [1, 2]
    assert ids(Format1Dataset(fb.read_csv(tmp_path), has_sampler=False)) == [0, 1, 1]


def test_a_snapshot_leaves_out_what_a_listing_does(tmp_path):
    folder = tmp_path / "rows"
    write(folder, {"_temporary/a.csv": csv(0), "a.csv": csv(1), "a.csv.gz": gzip.compress(csv(1))})
    index = tmp_path / "rows.index"
    assert not main(["index", str(folder), "--out", str(index), "--snapshot"])
    shutil.copy(folder / "a.csv", folder / "later.csv")
    assert ids(fb.read_csv(folder, index=index)) == [1]
