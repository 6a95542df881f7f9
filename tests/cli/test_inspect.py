import shutil

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tifffile
from PIL import Image

from forebay.cli import inspecting
from tests.cli.data import COLOURS, photos, picture, shards, snapshot, tables
from tests.decoders.pictures import encode, photo
from tests.servers import write
from tests.storage.archives.packing import pack


def first_batch(code):
    names = {}
    exec(code.replace("shuffle=True", 'shuffle=True, output="numpy", num_workers=0'), names)
    with names["loader"] as loader:
        return next(iter(loader))


def test_a_folder_of_images_is_described(forebay, tmp_path):
    photos(tmp_path)
    report = forebay("inspect", tmp_path, "--json").report
    size = sum(path.stat().st_size for path in tmp_path.rglob("*.png"))
    assert [report[key] for key in ("format", "files", "bytes", "samples")] == [
        "images",
        8,
        size,
        8,
    ]
    assert report["columns"] == {"image": "uint8 (3, 30, 40)", "path": "str", "label": "int"}
    assert report["balance"] == {"column": "label", "counts": {"blue": 6, "red": 2}}
    assert report["examples"][1]["path"] == "blue/001.png"
    assert first_batch(report["python"])["image"].shape == (8, 3, 224, 224)
    text = forebay("inspect", tmp_path).out
    assert all(words in text for words in ("75.0%", "0 (blue)", "fb.read_images("))


@pytest.mark.parametrize("format", ["csv", "parquet"])
def test_a_table_in_a_bucket_is_described_with_the_readers_options(forebay, store, format):
    tables(store.root / "b", format)
    report = forebay("inspect", "s3://b", "-o", "columns=price,label", "--json").report
    assert (report["format"], report["samples"]) == (format, 300)
    assert report["columns"] == {"price": "float", "label": "int"}
    assert report["balance"]["counts"] == {"0": 225, "1": 75}
    assert list(first_batch(report["python"])) == ["price", "label"]


def test_the_python_decodes_the_columns_that_hold_images(forebay, tmp_path):
    report = forebay("inspect", shards(tmp_path / 'my "shards"'), "--json").report
    assert report["balance"] == {"column": "cls", "counts": {"0": 8, "1": 8}}
    assert first_batch(report["python"])["seg.png"].shape == (16, 3, 224, 224)


def test_a_large_table_is_not_read_to_count_its_classes_unless_asked(
    forebay, tmp_path, monkeypatch
):
    monkeypatch.setattr(inspecting, "QUICK_BYTES", 10)
    tables(tmp_path, "parquet")
    assert forebay("inspect", tmp_path, "--json").report["balance"] is None
    for asking in (["--check"], ["--label", "label"]):
        assert (
            forebay("inspect", tmp_path, "--json", *asking).report["balance"]["counts"]["1"] == 75
        )


def test_secrets_and_control_characters_are_not_printed(forebay, store):
    write(store.root, {"b/a.csv": "name\x1b[2J,n\nred\x1b]0;title\x07,1\n"})
    signed = f"{store.url}/b/a.csv?signature=hunter2"
    for arguments in ([signed], ["s3://b", "-s", "key=me", "-s", "secret=hunter2"]):
        ran = forebay("inspect", *arguments)
        assert r"red\x1b]0;title" in ran.out
        assert "hunter2" not in ran.out
        assert "\x1b" not in ran.out


def test_the_sheet_shows_images_from_the_whole_dataset(forebay, tmp_path):
    photos(tmp_path / "data", blue=60, red=60)
    for _ in range(2):  # Its own sheet may be replaced.
        assert forebay("inspect", tmp_path / "data", "--sheet", tmp_path / "out.png").status == 0
    with Image.open(tmp_path / "out.png") as sheet:
        areas = {colour: count for count, colour in sheet.getcolors(10**6)}
    assert areas[COLOURS["blue"]] == areas[COLOURS["red"]] == 24 * 128 * 96


def test_the_sheet_never_replaces_a_users_file(forebay, tmp_path):
    before = snapshot(photos(tmp_path))
    ran = forebay("inspect", tmp_path, "--sheet", tmp_path / "red/000.png")
    assert (ran.status, snapshot(tmp_path)) == (1, before)
    assert "another name" in ran.err


def test_a_sheet_of_a_table_of_numbers_is_refused(forebay, tmp_path):
    ran = forebay("inspect", tables(tmp_path / "data", "csv"), "--sheet", tmp_path / "out.png")
    assert "no images" in ran.err
    assert not (tmp_path / "out.png").exists()


def test_a_look_at_a_pyramid_fetches_only_its_top(forebay, store):
    (store.root / "b").mkdir()
    pixels = np.random.default_rng(0).integers(0, 255, (2048, 2048, 3), np.uint8)
    with tifffile.TiffWriter(store.root / "b/slide.tif") as tiff:
        tiff.write(pixels, tile=(256, 256), subifds=1)
        tiff.write(pixels[::8, ::8], tile=(256, 256), subfiletype=1)
    report = forebay("inspect", "s3://b", "--json").report
    assert report["examples"][0]["image"] == "2048 x 2048 pixels"
    assert store.count("bytes") < report["bytes"] / 10


def problems(ran):
    assert (ran.status, ran.err.count("\n")) == (1, 1)
    return [problem["name"].rpartition("/")[2] for problem in ran.report["problems"]]


def test_the_check_passes_sound_data(forebay, tmp_path):
    for source in (photos(tmp_path / "a"), shards(tmp_path / "b"), tables(tmp_path / "c", "csv")):
        ran = forebay("inspect", source, "--check")
        assert (ran.status, ran.out.endswith("found no problem.\n")) == (0, True)


@pytest.mark.parametrize("zipped", [False, True])
def test_the_check_lists_every_bad_image_however_many(forebay, store, zipped):
    root = photos(store.root / "b/photos", blue=100, red=10)
    bad = [f"{number:03}.png" for number in range(70)]
    write(root / "blue", dict.fromkeys(bad, picture("blue")[:50]))
    shutil.make_archive(root, "zip", root)
    ran = forebay("inspect", "s3://b/photos" + ".zip" * zipped, "--check", "--json")
    assert problems(ran) == bad
    assert ran.report["samples"] == 110


def test_the_check_lists_bad_images_inside_shards(forebay, tmp_path):
    ran = forebay("inspect", shards(tmp_path, bad=(0, 13)), "--check", "--json")
    assert problems(ran) == ["0.tar", "1.tar"]
    assert "13.seg.png" in ran.report["problems"][1]["reason"]


def test_the_check_goes_on_past_a_broken_footer_and_a_broken_page(forebay, tmp_path):
    tables(tmp_path, "parquet", files=5)
    data = (tmp_path / "0.parquet").read_bytes()
    write(tmp_path, {"0.parquet": data[:-20], "3.parquet": data[:4] + bytes(60) + data[64:]})
    ran = forebay("inspect", tmp_path, "--check", "--json")
    assert problems(ran) == ["0.parquet", "3.parquet"]
    assert ran.report["samples"] == 350


def test_the_check_names_the_ragged_file_and_the_one_with_other_columns(forebay, tmp_path):
    tables(tmp_path, "csv", files=5)
    write(tmp_path, {"1.csv": "id,price,label\n1,2,3,4\n", "3.csv": "a,b\n1,2\n"})
    assert problems(forebay("inspect", tmp_path, "--check", "--json")) == ["1.csv", "3.csv"]


def test_the_check_finds_a_null_that_no_batch_could_hold(forebay, tmp_path):
    pq.write_table(pa.table({"n": [1, 2, 3]}), tmp_path / "a.parquet")
    pq.write_table(pa.table({"n": [1, None, 3]}), tmp_path / "b.parquet")
    assert problems(forebay("inspect", tmp_path, "--check", "--json")) == ["b.parquet"]
    assert forebay("inspect", tmp_path, "--check", "-o", "fill_null=0").status == 0


@pytest.mark.parametrize(
    ("folders", "samples", "classes"),
    [
        (["train/a", "train/b", "test/a"], 2, ["a", "b"]),
        (["pets/train/a", "pets/train/b", "pets/val/a"], 2, ["a", "b"]),
        (["images/train", "images/val", "masks/train"], 1, []),
        (["pets/a", "pets/b"], 2, ["a", "b"]),
        (["images"], 1, []),
        (["."], 1, []),
    ],
)
def test_the_python_runs_and_no_class_is_invented(forebay, tmp_path, folders, samples, classes):
    write(tmp_path, {f"{folder}/1.png": encode(photo(8, 8)) for folder in folders})
    report = forebay("inspect", tmp_path, "--json").report
    assert list((report["balance"] or {}).get("counts", [])) == classes
    assert len(first_batch(report["python"])["image"]) == report["samples"] == samples
    assert ("This is only" in forebay("inspect", tmp_path).out) == (samples < len(folders))


def test_the_python_reads_a_shard_of_two_image_formats(forebay, tmp_path):
    image = encode(photo(8, 8))
    pack(tmp_path / "0.tar", {"0.jpg": image, "0.cls": b"0", "1.png": image, "1.cls": b"1"})
    report = forebay("inspect", tmp_path, "--check", "--json").report
    assert first_batch(report["python"])["jpg"].shape == (2, 3, 224, 224)
    assert not report["problems"]


@pytest.mark.parametrize(
    ("names", "samples"),
    [
        (["train.csv", "test.csv", "sample_submission.csv"], 1),
        (["train/0.csv", "train/1.csv", "val/0.csv"], 2),
        (["data/train-0.csv", "data/train-1.csv", "data/test-0.csv"], 2),
        (["year=2023/0.csv", "year=2024/0.csv"], 2),
        (["split=train/0.csv", "split=test/0.csv"], 2),
    ],
)
def test_the_python_runs_on_folders_of_tables(forebay, tmp_path, monkeypatch, names, samples):
    write(tmp_path / "shop", dict.fromkeys(names, b"price,weight\n1.5,2.5\n"))
    monkeypatch.chdir(tmp_path)
    report = forebay("inspect", "shop", "--json").report
    assert report["balance"] is None
    assert 'fb.read_csv("shop' in report["python"]
    assert len(first_batch(report["python"])["price"]) == samples


@pytest.mark.parametrize("name", ["{}/a/1.png", "{}.csv"])
def test_the_main_split_is_found_whatever_its_folder_is_called(forebay, tmp_path, name):
    body = encode(photo(8, 8)) if name.endswith(".png") else b"x\n1\n"
    folder = tmp_path / "cats, or dogs"
    write(folder, {name.format(split): body for split in ("train", "test")})
    report = forebay("inspect", folder, "--json").report
    assert report["source"].startswith(f"{folder}/train")
    assert report["samples"] == 1
