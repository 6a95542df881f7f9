"""Labels from folders: one number for a class in every split, and no labels lost to a stray."""

import pyarrow as pa
import pytest
from pyarrow import parquet

import forebay as fb
from tests.decoders.pictures import encode, photo
from tests.servers import write
from tests.storage.archives.packing import pack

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


@pytest.mark.parametrize(
    ("parts", "advised"),
    [
        (["train/a", "train/b", "test/a"], "train"),
        (["Training", "Validation", "unlabelled"], "Training"),
        (["all/seg_train/a", "all/seg_test/a", "all/seg_pred"], "all/seg_train"),
        (["split=train/a", "split=val/a"], "split=train"),
        (["val2017", "test2017"], "test2017"),
        (["images", "masks"], "images"),
        (["train/a", "train/b", "unlabelled"], "train"),
    ],
)
def test_splits_are_no_classes_and_the_error_gives_the_call(tmp_path, parts, advised):
    write(tmp_path, folders("", parts))
    with pytest.raises(fb.SourceError) as raised:
        labels(tmp_path)
    assert f"fb.read_images('{tmp_path}/{advised}')" in str(raised.value)
    assert len(labels(tmp_path, labels="folder")) == len(parts)
    assert len(list(fb.read_images(tmp_path, labels=None))) == len(parts)


def test_classes_that_sound_like_splits_are_classes(tmp_path):
    write(tmp_path, folders("", ["bullet_train", "bus", "crash_test", "train"]))
    assert labels(tmp_path) == [0, 1, 2, 3]


def test_flat_splits_that_are_named_outright_have_no_labels(tmp_path):
    write(tmp_path, folders("", ["train", "val"]))
    assert fb.read_images([tmp_path / "train", tmp_path / "val"]).columns == ["image", "path"]


def test_folders_around_all_the_classes_are_no_classes(tmp_path):
    write(tmp_path, folders("train/train/pets", "abc") | folders("val/val/pets", "ac"))
    assert labels(tmp_path / "train") == [0, 1, 2]
    assert labels(tmp_path / "val") == [0, 2]
    assert labels([tmp_path / "train", tmp_path / "val"]) == [0, 1, 2, 0, 2]
    assert labels(tmp_path / "val", classes=["pets"]) == [0, 0]


def test_an_only_class_with_folders_in_it_keeps_its_number(tmp_path):
    write(tmp_path, folders("train", ["a/x", "b/y"]) | folders("val", ["b/v", "b/w"]))
    assert labels(tmp_path / "val") == [1, 1]
    assert labels([tmp_path / "train", tmp_path / "val"]) == [0, 1, 1, 1]


@pytest.mark.parametrize(
    ("beside", "is_class"),
    [
        ("labels.csv", False),
        ("annotations/1.xml", False),
        ("README.txt", True),
        ("photos/1.txt", True),
    ],
)
def test_an_only_folder_beside_a_list_of_labels_is_no_class(tmp_path, beside, is_class):
    write(tmp_path, folders("", ["photos"]) | {beside: b"1.png,cat"})
    assert ("label" in fb.read_images(tmp_path).columns) == is_class


def test_a_class_has_one_number_however_its_accents_are_stored(tmp_path):
    joined = "\u00e9lan"
    apart = "e\u0301lan"
    write(tmp_path, folders("linux", [joined, "fox"]) | folders("mac", [apart, "fox"]))
    both = fb.read_images([tmp_path / "linux", tmp_path / "mac"])
    assert both.classes == fb.read_images(tmp_path / "mac").classes == ["fox", joined]
    assert labels(tmp_path / "linux", classes=[apart, "fox"]) == [1, 0]


@pytest.mark.parametrize("code", ["AccessDenied", "NotImplemented"])
def test_a_training_split_is_passed_over_only_if_it_is_out_of_reach(store, serve, code):
    """The folder's name holds a word that the message of a refusal also holds."""

    def refuse_training(request):
        if "train" in request.path.lower():
            return request.refuse(403 if code == "AccessDenied" else 501, code)
        request.forward(store.url)

    write(store.root / "pets", folders("denied/train", "abc") | folders("denied/val", "bc"))
    options = {"endpoint": serve(refuse_training), "anon": True}
    if code == "AccessDenied":
        assert labels("s3://pets/denied/val", storage_options=options) == [0, 1]
    else:
        with pytest.raises(fb.SourceError, match="HTTP 501"):
            labels("s3://pets/denied/val", storage_options=options)
