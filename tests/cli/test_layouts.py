import pytest

from tests.data import jpeg
from tests.decoders.pictures import encode
from tests.formats.detection.layouts import coco, yolo
from tests.servers import write
from tests.steps.annotations.scenes import scene
from tests.storage.archives.packing import pack


def kaggle(root, ending=""):
    rows = "".join(f"x{n}{ending},{'ab'[n % 2]}\n" for n in range(8))
    write(root, {"train.csv": f"id,breed\n{rows}", "sample_submission.csv": "id,breed\ny0,a\n"})
    write(root, {f"train/x{n}.jpg": jpeg(n) for n in range(8)} | {"test/y0.jpg": jpeg(0)})


def pairs(root):
    image, mask = map(encode, scene())
    for n in range(4):
        write(root, {f"images/{n}.png": image, f"masks/{n}_mask.png": mask})


def splits(root):
    for split in "train", "val":
        yolo(root, f"images/{split}", f"labels/{split}")
    write(root, {"data.yaml": "train: images/train\nval: images/val\nnames: [a, b, c]"})


DETECTION = {"image", "boxes", "labels"}
LAYOUTS = [
    (kaggle, "", {"image", "label"}),
    (kaggle, "/train.csv", {"image", "label"}),
    (lambda root: kaggle(root, ".jpg"), "", {"image", "label"}),
    (pairs, "", {"image", "mask"}),
    (coco, "", DETECTION),
    (coco, "/annotations/instances.json", DETECTION),
    (splits, "", DETECTION),
    (splits, "/data.yaml", DETECTION),
]


@pytest.mark.parametrize(("make", "inner", "columns"), LAYOUTS)
@pytest.mark.parametrize("where", ["data", "s3://data", "data.zip"])
def test_inspect_prints_code_that_runs(forebay, store, monkeypatch, make, inner, columns, where):
    monkeypatch.chdir(store.root)
    make(root := store.root / "data")
    pack(
        store.root / "data.zip",
        {str(f.relative_to(root)): f.read_bytes() for f in root.rglob("*.*")},
    )
    ran = forebay("inspect", where + inner, "--check", "--json", "--sheet", "a.png")
    assert ran.status == 0, ran.err
    code = ran.report["python"].replace("shuffle=True", "num_workers=0, output='numpy'")
    exec(code, names := {})
    batch = next(iter(names["loader"]))
    assert columns <= batch.keys() and batch["image"].shape[:2] == (ran.report["samples"], 3)


@pytest.mark.parametrize("arguments", [["."], ["train.csv", "--attach", "image=train/{id}.jpg"]])
def test_doctor_lists_the_rows_whose_files_are_missing(forebay, tmp_path, monkeypatch, arguments):
    monkeypatch.chdir(tmp_path)
    kaggle(tmp_path)
    for number in 2, 5:
        (tmp_path / f"train/x{number}.jpg").unlink()
    ran = forebay("doctor", *arguments, "--seconds", "0.1")
    assert "2 rows with a missing file:" in ran.out, ran.err
    assert (
        f"row 5 of {tmp_path}/train.csv names {tmp_path}/train/x5.jpg, which is missing." in ran.out
    )


@pytest.mark.parametrize("make", [coco, splits, pairs])
def test_doctor_measures_each_layout(forebay, tmp_path, make):
    make(tmp_path)
    report = forebay("doctor", tmp_path, "--seconds", "0.1", "--json").report
    assert report["missing"] == [] and report["decoded_samples_per_second"] > 0


def test_the_code_holds_no_signature_of_the_images(forebay, store):
    annotations, images = coco(store.root / "b")
    pack(store.root / "b" / "images.zip", {f.name: f.read_bytes() for f in images.iterdir()})
    ran = forebay("inspect", annotations, "-o", f"images={store.url}/b/images.zip?sig=SECRET")
    assert "images.zip" in ran.out and "SECRET" not in ran.out + ran.err
