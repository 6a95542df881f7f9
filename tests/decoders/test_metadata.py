"""Tables called metadata give the images beside them their columns."""

import io
import json
import pickle

import pyarrow as pa
import pytest
from pyarrow import parquet

import forebay as fb
from forebay.cli.main import main
from tests.decoders.pictures import encode, photo
from tests.servers import write
from tests.storage.archives.packing import pack

PICTURE = encode(photo(8, 8))


def table(kind, rows):
    if kind == "parquet":
        parquet.write_table(pa.Table.from_pylist(rows), file := io.BytesIO())
        return file.getvalue()
    if kind == "jsonl":
        return "\n".join(map(json.dumps, rows)).encode()
    lines = [rows[0].keys(), *(row.values() for row in rows)]
    return "".join(",".join(map(str, line)) + "\n" for line in lines).encode()


def described(kind="csv"):
    """Two folders, each with a table whose rows are in another order than its images."""
    files = dict.fromkeys(["cat/1.png", "cat/more/2.png", "dog/1.png"], PICTURE)
    cats = [{"file_name": "./more/2.png", "age": 2}, {"file_name": "1.png", "age": 1}]
    files[f"cat/metadata.{kind}"] = table(kind, cats)
    files[f"dog/metadata.{kind}"] = table(kind, [{"file_name": "1.png", "age": 3}])
    return files


def values(dataset, *columns):
    return [tuple(sample[name] for name in columns) for sample in dataset]


@pytest.mark.parametrize("kind", ["csv", "jsonl", "parquet"])
def test_each_image_gets_its_row_on_a_disk_in_a_bucket_and_in_an_archive(store, kind):
    write(store.root / "pets" / "all", described(kind))
    pack(store.root / "pets" / "all.zip", described(kind))
    for source in (store.root / "pets" / "all", "s3://pets/all", "s3://pets/all.zip"):
        dataset = fb.read_images(source)
        assert dataset.columns == ["image", "path", "label", "age"]
        assert values(dataset, "label", "age") == [(0, 1), (0, 2), (1, 3)]


def test_rows_stay_with_their_images_in_workers_and_selections(tmp_path):
    write(tmp_path, described())
    dataset = pickle.loads(pickle.dumps(fb.read_images(tmp_path)))
    with fb.Loader(dataset, 3, shuffle=True, num_workers=1, output="numpy") as loader:
        batch = next(iter(loader))
    ages = dict(zip(batch["path"], batch["age"].tolist(), strict=True))
    assert ages == {"cat/1.png": 1, "cat/more/2.png": 2, "dog/1.png": 3}
    assert list(dataset.select("age")) == [{"age": 1}, {"age": 2}, {"age": 3}]


@pytest.mark.parametrize(
    ("names", "problem"),
    [
        (["1.png"], r"2\.png has no row"),
        (["1.png", "2.png", "3.png"], r"row for '3\.png'"),
        (["1.png", "2.png", "2.png"], r"second row for '2\.png'"),
    ],
)
def test_images_and_rows_must_match(tmp_path, names, problem):
    rows = table("csv", [{"file_name": name, "age": at + 5} for at, name in enumerate(names)])
    write(tmp_path, {"1.png": PICTURE, "2.png": PICTURE, "metadata.csv": rows})
    with pytest.raises(fb.FormatError, match=f"{problem}.*metadata=False"):
        list(fb.read_images(tmp_path))
    assert len(list(fb.read_images(tmp_path, metadata=False))) == 2


def test_splits_with_tables_of_their_own_can_be_read_together(tmp_path):
    rows = table("csv", [{"file_name": "1.png", "age": 5}])
    for split in ("train", "test"):
        write(tmp_path / split, {"1.png": PICTURE, "metadata.csv": rows})
    assert values(fb.read_images(tmp_path, labels=None), "age") == [(5,), (5,)]


def test_described_images_need_no_class_folder(tmp_path):
    names = ["1.png", "a/1.png", "b/1.png"]
    rows = table("csv", [{"file_name": name, "age": 5} for name in names])
    write(tmp_path, dict.fromkeys(names, PICTURE) | {"metadata.csv": rows})
    assert fb.read_images(tmp_path).columns == ["image", "path", "age"]


def test_a_snapshot_that_would_lose_the_metadata_is_refused(tmp_path, capsys):
    write(tmp_path / "pets", described())
    assert main(["index", str(tmp_path / "pets"), "--out", str(tmp_path / "i"), "--snapshot"]) == 1
    assert "metadata=False" in capsys.readouterr().err


def test_other_tables_called_metadata_are_left_alone(tmp_path):
    write(tmp_path, {"1.png": PICTURE, "metadata.csv": b"id\n1,2,3\n", "my_metadata.csv": b"x"})
    assert [list(sample) for sample in fb.read_images(tmp_path)] == [["image", "path"]]


@pytest.mark.parametrize(("stored", "found"), [(["a", "b"], [0, 1]), ([7, 4], [7, 4])])
def test_a_stored_label_counts_unless_it_repeats_the_folders(tmp_path, stored, found):
    names = ["a/1.png", "b/1.png"]
    rows = [{"file_name": name, "label": label} for name, label in zip(names, stored, strict=True)]
    write(tmp_path, dict.fromkeys(names, PICTURE) | {"metadata.jsonl": table("jsonl", rows)})
    assert [sample["label"] for sample in fb.read_images(tmp_path)] == found
    assert values(fb.read_images(tmp_path, labels="folder"), "label") == [(0,), (1,)]


def test_an_index_or_a_state_of_the_images_alone_serves_them_with_metadata(tmp_path):
    source = tmp_path / "pets"
    index = tmp_path / "pets.index"
    write(source, described())
    assert main(["index", str(source), "--out", str(index), "-o", "metadata=False"]) == 0
    options = {"batch_size": 1, "num_workers": 0, "output": "numpy"}
    with fb.Loader(fb.read_images(source, metadata=False), **options) as loader:
        next(iter(loader))
        state = loader.state_dict()
    with fb.Loader(fb.read_images(source, index=index), **options) as loader:
        loader.load_state_dict(state)
        assert [batch["age"].item() for batch in loader] == [2, 3]
