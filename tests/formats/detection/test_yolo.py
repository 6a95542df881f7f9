import numpy as np
import pytest

import forebay as fb
from tests.decoders.pictures import batches
from tests.formats.detection.layouts import YOLO_LINES, yolo
from tests.servers import write
from tests.steps.annotations.scenes import BOXES, assert_aligned, scene, with_exif
from tests.storage.archives.packing import pack

NAMES = "names: [red, no, blue]\n"


def check(dataset, count=4):
    assert len(dataset) == count and np.allclose(dataset[0]["boxes"], BOXES)
    assert list(dataset[0]) == dataset.columns == ["image", "path", "boxes", "labels"]
    crop = fb.RandomResizedCrop(48, (0.3, 1), flip=True)
    assert_aligned(batches(dataset.decode(image=crop, boxes=fb.Boxes(along=["labels"])))[0])


def test_a_plain_folder_keeps_images_with_no_object(store):
    write(yolo(store.root / "b"), {"labels/classes.txt": "red\r\ngreen\r\nblue\r\n\r\n"})
    check(dataset := fb.read_yolo("s3://b"))
    assert dataset.classes == ["red", "green", "blue"] and dataset[3]["boxes"].shape == (0, 4)
    assert len(dataset.filter(lambda row: len(row["labels"]))) == 3
    assert np.allclose(dataset.column("boxes")[0], BOXES)


@pytest.mark.parametrize(
    ("folders", "settings"),
    [
        ("{kind}/{split}", "path: ../datasets/moved\ntrain: images/train\nval: images/valid\n"),
        ("{split}/{kind}", "train: ../train/images\nval: /content/data/valid/images\ntest:\n"),
        ("{kind}/{split}", "train: [images/train]\nval: val.txt\n"),
        ("{kind}/{split}", ""),
        ("{split}/{kind}", ""),
    ],
)
@pytest.mark.parametrize("source", ["", "data.yaml", "zip"])
def test_a_split_is_found_in_each_usual_layout(tmp_path, folders, settings, source):
    root = tmp_path / "set"
    for split, count in ("train", 4), ("valid", 2):
        yolo(root, *(folders.format(kind=k, split=split) for k in ("images", "labels")), count)
    listed = "./images/valid/0.png\n./images/valid/1.png\n"
    write(root, {"data.yaml": settings + NAMES, "val.txt": listed})
    members = {str(f.relative_to(tmp_path)): f.read_bytes() for f in root.rglob("*.*")}
    source = pack(tmp_path / "a.zip", members) if source == "zip" else root / source
    with pytest.raises(fb.UsageError, match=r"splits 'train', 'val.*split="):
        fb.read_yolo(source)
    check(fb.read_yolo(source, split="train"))
    check(validation := fb.read_yolo(source, split="val"), 2)
    assert validation.classes == ["red", "no", "blue"]


def test_data_yaml_may_lie_elsewhere_and_name_several_folders(tmp_path):
    for name in "ab":
        yolo(tmp_path / "data", f"images/{name}", f"labels/{name}")
    settings = "path: ../data\ntrain: [images/a, images/b]\nnames: {1: b, 0: a, 2: c}\n"
    write(tmp_path, {"settings/a.yaml": settings})
    check(dataset := fb.read_yolo(tmp_path / "settings/a.yaml"), 8)
    assert dataset.classes == ["a", "b", "c"]


def test_polygons_keypoints_and_files_from_windows_give_boxes(tmp_path):
    saved = "\ufeff" + YOLO_LINES.replace("\n", " \r\n\r\n").replace(" 0.", "\t0.")
    write(yolo(tmp_path), {"labels/0.txt": saved, "labels/1.txt": "2.0 0.1 0.5 0.2 0.25 0.5 0.75"})
    check(fb.read_yolo(tmp_path)[:1], 1)
    assert np.allclose(fb.read_yolo(tmp_path)[1]["boxes"], [[12, 20, 60, 60]])
    write(tmp_path, {"data.yaml": "kpt_shape: [1, 2]"})
    assert np.allclose(fb.read_yolo(tmp_path)[1]["boxes"], [[0, 30, 24, 50]])


def test_a_turned_image_needs_its_frame(tmp_path):
    write(yolo(tmp_path), {"images/0.png": with_exif(scene()[0], 6)})
    with pytest.raises(fb.SampleError, match="drawn_on="):
        fb.read_yolo(tmp_path)[0]
    told = fb.read_yolo(tmp_path).decode(image=fb.Letterbox(64), boxes=fb.Boxes(drawn_on="stored"))
    assert_aligned(batches(told)[0])


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("3 0.5 0.5 0.1 0.1", "no class 3 among the 3"),
        ("0 50 50 10 10", "fractions"),
        ("0 0.5 0.5 0.1 0.1 0.9", "must be a class's number"),
        ("cat 0.5 0.5 0.1 0.1", "must be a class's number"),
        ("0 0,5 0,5 0,1 0,1", "must be a class's number"),
        ("0 0.5 0.5 -0.1 0.1", "negative"),
        ("0 0.5 0.5 nan 0.1", "fractions"),
    ],
)
def test_a_bad_line_is_named(tmp_path, line, message):
    write(yolo(tmp_path), {"labels/1.txt": YOLO_LINES + line, "data.yaml": NAMES})
    with pytest.raises(fb.SampleError, match=rf"line 4 of .*labels/1\.txt.*{message}"):
        batches(fb.read_yolo(tmp_path))
    assert len(batches(fb.read_yolo(tmp_path), on_error="skip")[0]["path"]) == 3


def test_a_folder_with_no_labels_is_no_dataset_of_backgrounds(tmp_path):
    yolo(tmp_path, labels="annotations")
    with pytest.raises(fb.SourceError, match="labels"):
        batches(fb.read_yolo(tmp_path))


@pytest.mark.parametrize("val", ["../holdout/images", "[images/val, ../extra/images/val]"])
def test_a_path_to_another_place_is_not_taken_for_a_folder_here(tmp_path, val):
    for split in "train", "val":
        yolo(tmp_path, f"images/{split}", f"labels/{split}")
    write(tmp_path, {"data.yaml": f"train: images/train\nval: {val}\n{NAMES}"})
    assert len(fb.read_yolo(tmp_path, split="train")) == 4
    with pytest.raises(fb.SourceError, match=r"names '\.\./.*Mend the path"):
        len(fb.read_yolo(tmp_path, split="val"))
