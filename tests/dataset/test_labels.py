"""Labels from folders: one number for a class in every split, and no labels lost to a stray."""

import pyarrow as pa
import pytest
from pyarrow import parquet

import forebay as fb
from tests.archives.packing import pack
from tests.images.pictures import encode, photo
from tests.servers import write

PICTURE = encode(photo(8, 8))


def folders(root, classes):
    return {f"{root}/{name}/1.png".lstrip("/"): PICTURE for name in classes}


def labels(source, **options):
    return [sample["label"] for sample in fb.read_images(source, **options)]


@pytest.mark.parametrize(
    ("train", "held_out", "pattern"),
    [
        ("train", "val", ""),
        ("train", "Validation", ""),
        ("Training", "Testing", ""),
        ("seg_train", "seg_test", ""),
        ("train2017", "val2017", ""),
        ("train/images", "dev/images", ""),
        ("train", "valid", "/*/*.png"),
        ("val", "test", ""),
    ],
)
def test_a_split_that_lacks_a_class_keeps_the_others_numbers(tmp_path, train, held_out, pattern):
    write(tmp_path, folders(train, "abc") | folders(held_out, "ac"))
    assert labels(f"{tmp_path}/{held_out}{pattern}") == [0, 2]
    assert fb.read_images(tmp_path / held_out).classes == [*"abc"]
    assert labels(tmp_path / train) == [0, 1, 2]


def test_splits_agree_in_a_bucket_and_in_archives(store):
    files = folders("train", "abc") | folders("val", "ac")
    write(store.root / "pets", files)
    pack(store.root / "pets" / "all.zip", files)
    pack(store.root / "pets" / "train.tar", folders("train", "abc"))
    pack(store.root / "pets" / "val.tar", folders("val", "ac"))
    for root in ("s3://pets", store.root / "pets"):
        for source in ("val", "all.zip/val", "val.tar", "val.tar/val"):
            assert labels(f"{root}/{source}") == [0, 2]


def test_splits_of_tables_agree(tmp_path):
    for folder in ("train/a", "train/b", "test/b"):
        (tmp_path / folder).mkdir(parents=True)
        parquet.write_table(pa.table({"x": [1]}), tmp_path / folder / "0.parquet")
    assert fb.read_parquet(tmp_path / "test", labels="folder")[0]["label"] == 1


def test_a_class_that_training_lacks_is_refused_if_it_takes_anothers_number(tmp_path):
    write(tmp_path, folders("train", "ac") | folders("val", "abc") | folders("test", "acz"))
    with pytest.raises(fb.SourceError, match=r"'b'.*train.*classes="):
        labels(tmp_path / "val")
    assert labels(tmp_path / "val", classes=[*"acb"]) == [0, 2, 1]
    assert labels(tmp_path / "test") == [0, 1, 2]


def test_a_list_of_all_a_splits_files_is_checked_but_a_choice_of_classes_is_not(tmp_path):
    write(tmp_path, folders("train", "abcd") | folders("val", "acd"))
    with pytest.raises(fb.SourceError, match=r"'b'.*classes="):
        labels(sorted(tmp_path.glob("val/*/*.png")))
    assert labels(sorted(tmp_path.glob("val/[cd]/*.png"))) == [0, 1]
    assert labels(f"{tmp_path}/val/{{c,d}}") == [0, 1]
    assert labels([tmp_path / "val" / name for name in "acd"]) == [0, 1, 2]


@pytest.mark.filterwarnings("error")
def test_unrelated_folders_keep_their_own_numbers(tmp_path):
    others = {"extra": "ac", "latest": "ac", "other/val": "ac", "test": "xy"}
    write(tmp_path, folders("train", "abc"))
    assert labels(tmp_path / "train") == [0, 1, 2]
    for name, classes in others.items():
        write(tmp_path, folders(name, classes))
        assert labels(tmp_path / name) == [0, 1]


def test_only_a_held_out_split_asks_for_its_siblings(store):
    def requests(name, **options):
        store.reset()
        assert fb.read_images(f"s3://pets/{name}", **options).classes
        return store.count("lists")

    for name in ("train", "val", "photos"):
        write(store.root / "pets", folders(name, "ab"))
    alone = requests("val", classes=[*"ab"])
    assert requests("photos") == requests("train") == alone < requests("val")


def test_a_stray_image_is_named_with_both_ways_to_go_on(tmp_path):
    write(tmp_path, folders("one", "ab") | folders("two", "ab") | {"one/preview.png": PICTURE})
    for source in (tmp_path / "one", [tmp_path / "one", tmp_path / "two"]):
        with pytest.raises(fb.SourceError, match=r"preview\.png.*labels=None"):
            labels(source)
    assert labels(f"{tmp_path}/one/*/*") == [0, 1]
    assert len(list(fb.read_images(tmp_path / "one", labels=None))) == 3


@pytest.mark.filterwarnings("error")
def test_a_flat_folder_with_one_small_folder_in_it_has_no_labels(tmp_path):
    write(tmp_path, dict.fromkeys(["1.png", "2.png", "old/3.png"], PICTURE))
    assert fb.read_images(tmp_path).columns == ["image", "path"]
