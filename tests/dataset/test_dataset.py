import pickle
import random
import shutil
import zipfile

import numpy as np
import pytest

import forebay as fb
from tests.data import blobs, epoch, finish, jpeg, loader, photos, start
from tests.servers import ODD_FILES, read, write


def test_a_folder_of_photos_is_numbered_as_torchvision_numbers_it(tmp_path):
    from torchvision.datasets import ImageFolder

    photos(tmp_path, 12, ["dog", "Cat", "ant eater", "10"])
    ds, theirs = fb.read_images(tmp_path), ImageFolder(tmp_path)
    assert (len(ds), ds.classes, ds.columns) == (12, theirs.classes, ["image", "path", "label"])
    for sample, (image, label) in zip(ds, theirs, strict=True):
        assert sample["label"] == label
        assert np.array_equal(sample["image"].transpose(1, 2, 0), image)
    assert ds[-1]["path"] == "dog/008.jpg"
    with pytest.raises(IndexError, match="among 12"):
        ds[12]


def test_steps_make_new_datasets(tmp_path):
    files = blobs(tmp_path, 6, 3)
    ds = fb.read_files(tmp_path)
    sized = ds.map(lambda sample: {**sample, "size": len(sample["bytes"])}).select("size", "path")
    doubled = sized.map_batches(lambda batch: {**batch, "size": 2 * batch["size"]}).take(5)
    assert epoch(loader(doubled), "size") == [[6] * 4, [6]]
    assert list(doubled)[1] == doubled[1] == {"size": 6, "path": "0001.bin"}
    assert [sample["bytes"] for sample in ds] == list(files.values())
    assert "take(5).map(<lambda>).select" in repr(doubled)


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (lambda ds: ds.select("size"), "no column: 'size'"),
        (lambda ds: ds.map(lambda sample: None), "returned None"),
        (lambda ds: ds.map_batches(lambda batch: {"n": [1]}), "1 values for 'n' in a batch of 4"),
        (lambda ds: ds.decode(fb.Resize(8)), "needs a column"),
    ],
)
def test_a_step_that_cannot_work_says_why(tmp_path, step, message):
    blobs(tmp_path, 4)
    with pytest.raises(fb.ForebayError, match=message):
        list(loader(step(fb.read_files(tmp_path))))


def test_outside_a_loader_random_steps_follow_pythons_generator(tmp_path):
    ds = fb.read_images(photos(tmp_path, 3), transform=fb.RandomResizedCrop(8))
    random.seed(1)
    first, second = ds[0]["image"], ds[0]["image"]
    random.seed(1)
    assert np.array_equal(ds[0]["image"], first) and not np.array_equal(first, second)


def test_a_pickle_is_small_holds_no_secret_and_works_elsewhere(store, tmp_path, monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "hunter2")
    monkeypatch.chdir(store.root)
    blobs(store.root / "data", 1500, 1)
    datasets = [fb.read_files(source).map(lambda s: s["path"]) for source in ("data", "s3://data")]
    assert [len(ds) for ds in datasets] == [1500, 1500]
    (tmp_path / "pickle").write_bytes(data := pickle.dumps(datasets))
    assert len(data) < 5000 and b"hunter2" not in data
    monkeypatch.chdir(tmp_path)
    code = "import pickle; print([ds[7] for ds in pickle.load(open('pickle', 'rb'))])"
    assert finish(start(code))[0] == "['0007.bin', '0007.bin']\n"
    (store.root / "data" / "0001.bin").unlink()
    with pytest.raises(fb.SourceError, match="data"):
        pickle.loads(data)[0][0]


def test_odd_names_are_read_and_a_path_that_exists_beats_a_pattern(tmp_path):
    write(tmp_path, ODD_FILES | {"a/x": b"not this"})
    assert read(tmp_path) == ODD_FILES | {"a/x": b"not this"}
    assert read(tmp_path / "[a]") == {"x": b"[a]/x"}
    assert read(f"{tmp_path}/{{a+b,100%}}") == {"a+b": b"a+b", "100%": b"100%"}


@pytest.mark.parametrize("packed", [False, True])
def test_junk_adds_no_sample_and_no_class(tmp_path, packed):
    junk = [".DS_Store", "a/._000.jpg", "__MACOSX/a/._000.jpg", ".ipynb_checkpoints/x.jpg"]
    source = photos(tmp_path / "pets", 6)
    write(source, dict.fromkeys([*junk, "a/Thumbs.db"], jpeg(0)))
    assert len(fb.read_images(source / "a" / "._000.jpg")) == 1
    if packed:
        source = shutil.make_archive(tmp_path / "pets", "zip", source)
        assert len(zipfile.ZipFile(source).namelist()) > 10
    ds = fb.read_images(source)
    assert (ds.classes, [sample["label"] for sample in ds]) == ([*"abc"], [0, 0, 1, 1, 2, 2])
    assert len(fb.read_files(source)) == 6


@pytest.mark.parametrize("name", ["missing", "notes", "notes/*.png", "empty"])
def test_a_source_with_no_images_is_named(tmp_path, name):
    write(tmp_path, {"notes/a.txt": "text"})
    (tmp_path / "empty").mkdir()
    with pytest.raises(fb.SourceError, match=name[:5]):
        len(fb.read_images(tmp_path / name))


def test_a_local_file_that_changes_after_the_listing_is_an_error(tmp_path):
    blobs(tmp_path, 4)
    ds = fb.read_files(tmp_path)
    assert len(ds) == 4
    write(tmp_path, {"0002.bin": b"x" * 1000})
    with pytest.raises(fb.SourceError, match=r"0002\.bin"):
        list(loader(ds))
    assert fb.read_files(tmp_path)[2]["bytes"] == b"x" * 1000


def test_importing_forebay_imports_neither_torch_nor_ray_and_a_missing_torch_is_named():
    code = """
        [getattr(fb, name) for name in fb.__all__]
        print({"torch", "ray"} & set(sys.modules))
        sys.modules["torch"] = None
        try:
            next(iter(fb.Loader([1], 1, num_workers=0)))
        except fb.ForebayError as error:
            print(error)
    """
    first, second = finish(start(code))[0].splitlines()
    assert first == "set()" and "pip install torch" in second
