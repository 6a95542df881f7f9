"""`cache()`: the same samples, made once a machine, and never stale."""

import shutil
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pytest
from pyarrow import parquet
from torchvision import transforms as tv

import forebay as fb
from tests.decoders.pictures import batches, encode, images, last, photo
from tests.servers import write
from tests.storage.archives.packing import pack

pytestmark = pytest.mark.filterwarnings("ignore:Class 'b' is label")  # In another test's folder.


@pytest.fixture
def folder(tmp_path):
    files = {f"{'bc'[n % 2]}/{n}.jpg": encode(photo(60 + n, 50, n), "JPEG") for n in range(12)}
    write(tmp_path / "photos", files)
    return tmp_path / "photos"


class Counted:
    """A function that notes each call."""

    def __init__(self, function=lambda sample: sample):
        self.function, self.calls = function, 0

    def __call__(self, value):
        self.calls += 1
        return self.function(value)


def entries(cache_dir):
    return sorted(cache_dir.glob("*/*/entries/*/*"))


def assert_same(ours, theirs):
    for one, other in zip(ours, theirs, strict=True):
        assert list(one) == list(other)
        for name, column in other.items():
            assert type(one[name]) is type(column)
            if isinstance(column, list):
                assert repr(one[name]) == repr(column)
            else:
                assert one[name].dtype == column.dtype and one[name].flags.writeable
                assert np.array_equal(one[name], column)


@pytest.mark.parametrize("size", [32, (32, 40)])
def test_batches_are_the_same_with_no_cache_a_partial_one_and_a_full_one(folder, size):
    resized, crop = fb.read_images(folder, fb.Resize(size)), fb.RandomResizedCrop(24, flip=True)
    expected = batches(resized.decode(image=crop), 5, shuffle=True)
    images(resized.cache().take(5))
    for workers in (0, 0, 1):
        ours = batches(resized.cache().decode(image=crop), 5, shuffle=True, num_workers=workers)
        assert_same(ours, expected)


def test_cached_images_stay_channels_last_and_writable(folder):
    dataset = fb.read_images(folder, fb.CenterCrop(16)).cache()
    for _ in range(2):
        assert last(batches(dataset)[0]["image"]).flags.c_contiguous
        dataset[0]["image"][:] = 0
        assert dataset[0]["image"].any()


def test_a_tables_columns_keep_their_types(tmp_path):
    columns = {
        "image": [encode(photo(seed=n)) for n in range(4)],
        "small": pa.array(range(4), pa.int16()),
        "text": ["a", None, "c", "d"],
        "ragged": [[1], [2, 3], [], [4]],
    }
    parquet.write_table(pa.table(columns), tmp_path / "a.parquet")
    dataset = fb.read_parquet(tmp_path).decode(image=fb.CenterCrop(8))
    for _ in range(2):
        assert_same(batches(dataset.cache(), 3), batches(dataset, 3))


def test_a_function_runs_once_a_sample_until_its_name_changes(folder):
    counted = Counted(lambda sample: (sample["image"].mean(), sample["path"]))
    dataset = fb.read_images(folder).map(counted)
    results = [list(dataset.cache(name)) for name in ("v1", "v1")]
    assert counted.calls == 12 and results[0] == results[1] == list(dataset)
    counted.calls = 0
    list(dataset.cache("v2"))
    assert counted.calls == 12


def test_a_changed_file_or_step_is_never_served_from_the_cache(folder):
    images(fb.read_images(folder, fb.Resize(16)).cache())
    (folder / "b/0.jpg").write_bytes(encode(photo(seed=99), "JPEG"))
    for options in (
        {"transform": fb.Resize(16)},
        {"transform": fb.Resize(17)},
        {"transform": fb.Resize(16, interpolation="bicubic")},
        {"transform": fb.Resize(16), "mode": "L"},
        {"transform": tv.Resize(16)},
        {"transform": tv.Resize(17)},
    ):
        dataset = fb.read_images(folder, **options)
        assert_same(batches(dataset.cache("v1"), 1), batches(dataset, 1))


def test_two_functions_or_sequences_under_one_name_are_told_apart(folder):
    files = fb.read_files(folder)
    assert files.map(lambda sample: 1).cache("v1")[0] == 1
    assert files.map(lambda sample: 2).cache("v1")[0] == 2
    for numbers in ([1, 2, 3], [4, 5, 6]):
        assert list(fb.from_sequence(numbers).map(float).cache("v1")) == numbers


def test_labels_and_paths_follow_the_dataset_and_not_the_cached_file(folder):
    def first(source, **options):
        dataset = fb.read_images(source, fb.Resize(8), **options)
        sample = dataset.map(lambda s: s | {"twice": 2 * s["label"]}).cache("v1")[0]
        return sample["path"], sample["label"], sample["twice"]

    assert first(folder) == ("b/0.jpg", 0, 0)
    assert first(folder, classes=["a", "c", "b"]) == ("b/0.jpg", 2, 4)
    assert first(folder.parent) == ("photos/b/0.jpg", 0, 0)


@pytest.mark.parametrize(
    "transform",
    [fb.RandomCrop(8), fb.Resize(8, flip=True), tv.Compose([tv.RandomHorizontalFlip()])],
)
def test_a_random_step_before_the_cache_is_an_error(folder, transform):
    with pytest.raises(fb.ForebayError, match="is random"):
        fb.read_images(folder, transform).cache("v1")


def test_a_users_function_needs_a_name(folder):
    for dataset in (fb.read_images(folder, tv.Resize(8)), fb.read_images(folder).map(dict)):
        with pytest.raises(fb.ForebayError, match=r'cache\("v1"\)'):
            dataset.cache()


def test_damaged_entries_and_a_full_cache_change_nothing(folder, cache_dir, monkeypatch):
    dataset = fb.read_images(folder, fb.CenterCrop(32))
    batches(dataset.cache())
    assert len(entries(cache_dir)) == 12
    for entry in entries(cache_dir)[::2]:
        entry.write_bytes(entry.read_bytes()[:500] + b"junk" + entry.read_bytes()[504:])
    assert_same(batches(dataset.cache()), batches(dataset))
    monkeypatch.setenv("FOREBAY_CACHE_LIMIT", "1KB")
    assert_same(batches(dataset.cache("other")), batches(dataset))


def test_a_bad_sample_is_skipped_or_raised_and_never_cached(tmp_path):
    files = {f"{n:03}.png": encode(np.full((4, 4), n, np.uint8)) for n in range(200)}
    write(tmp_path, files | {"002.png": b""})
    dataset = fb.read_images(tmp_path, fb.CenterCrop(4))
    for _ in range(2):
        assert_same(batches(dataset.cache(), on_error="skip"), batches(dataset, on_error="skip"))
    with pytest.raises(fb.SampleError, match=r"002\.png"):
        batches(dataset.cache())


def test_the_files_of_cached_samples_are_not_fetched(folder, store, cache_dir):
    shutil.copytree(folder, store.root / "photos")
    dataset = fb.read_images("s3://photos", fb.Resize((8, 8))).cache()
    expected = batches(dataset, 4)
    originals = [entry for entry in entries(cache_dir) if entry.read_bytes()[:2] == b"\xff\xd8"]
    assert len(originals) == 12
    for entry in originals:
        entry.unlink()
    store.reset()
    assert_same(batches(dataset, 4, num_workers=1), expected)
    assert store.count("bytes") == 0


@pytest.mark.slow
@pytest.mark.parametrize("ending", ["tar", "tgz"])
def test_samples_of_shards_are_made_once_in_any_order(store, ending):
    members = {f"{n:02}.png": encode(photo(120, 100, n)) for n in range(60)}
    pack(store.root / "shards" / f"0.{ending}", members)
    resized, counted = fb.read_webdataset("s3://shards").decode(png=fb.Resize((8, 8))), Counted()
    dataset = resized.map(counted).cache("v1")
    for seed in (1, 2):
        options = {"shuffle": True, "seed": seed}
        assert_same(batches(dataset, 7, **options), batches(resized, 7, **options))
    assert counted.calls == 60


JOB = """
import sys, time, forebay as fb

def slow(sample):
    with open(sys.argv[2], "a") as log:
        print(sample["path"], file=log)
    time.sleep(0.02)
    return sample

dataset = fb.read_files(sys.argv[1]).map(slow).cache("v1")
print(flush=True)
input()
batches = list(fb.Loader(dataset, 16, output="numpy", num_workers=0))
assert [data for batch in batches for data in batch["bytes"]] == [b"%d" % n for n in range(48)]
"""


@pytest.mark.slow
def test_four_jobs_at_once_make_each_sample_once(tmp_path):
    write(tmp_path / "data", {f"{n:02}": str(n) for n in range(48)})
    command = [sys.executable, "-c", JOB, tmp_path / "data", tmp_path / "log"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    jobs = [subprocess.Popen(command, bufsize=0, **pipes) for _ in range(4)]
    for job in jobs:
        job.stdout.readline()
    for job in jobs:
        job.stdin.write(b"\n")
    for job in jobs:
        job.communicate()
    assert [job.returncode for job in jobs] == [0] * 4
    assert sorted((tmp_path / "log").read_text().split()) == [f"{n:02}" for n in range(48)]
