import itertools
import multiprocessing
import os
import random
import shutil
import tarfile
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import forebay as fb
from tests.servers import FILES, read, write
from tests.share.helpers import write_zip

BIG = random.Random(0).randbytes(9_500_000)


@pytest.fixture
def bucket(store):
    write(store.root / "bucket", FILES | {"big.bin": BIG})
    return store.root / "bucket"


def contents(url):
    with fb.open(url) as file:
        return file.read()


def by_path(url):
    return Path(fb.local_path(url)).read_bytes()


def used(folder):
    return sum(path.stat().st_size for path in folder.glob("*/*/entries/*/*"))


@pytest.mark.parametrize("name", ["big.bin", "sub/b.bin", "empty.txt"])
@pytest.mark.parametrize("inside", ["", "stored.zip/", "deflated.zip/", "a.tar/", "a.tgz/"])
def test_any_seeks_and_reads_give_what_the_real_file_gives(bucket, inside, name):
    if inside.endswith("zip/"):
        method = zipfile.ZIP_STORED if "stored" in inside else zipfile.ZIP_DEFLATED
        write_zip(bucket / inside, {name: (bucket / name).read_bytes()}, method)
    elif inside:
        options = {"compresslevel": 1} if "tgz" in inside else {}
        with tarfile.open(bucket / inside, "w:gz" if options else "w", **options) as tar:
            tar.add(bucket / name, name)
    rng, size = random.Random(name), (bucket / name).stat().st_size
    with fb.open(url := f"s3://bucket/{inside}{name}") as ours, open(bucket / name, "rb") as real:
        for _ in range(40):
            whence, place = rng.randrange(3), rng.randrange(size + 9)
            offset = place - (0, real.tell(), size)[whence]
            assert ours.seek(offset, whence) == real.seek(offset, whence)
            for count in rng.choices([0, 1, 9000, 1 << 20, 3_000_000, -1], k=2):
                assert ours.read(count) == real.read(count)
            assert (ours.readline(), ours.tell()) == (real.readline(), real.tell())
    assert by_path(url) == (bucket / name).read_bytes()


def test_a_part_of_a_large_file_fetches_little_and_only_once(store, bucket):
    for _ in range(2):
        with fb.open("s3://bucket/big.bin") as file:
            file.seek(-10, os.SEEK_END)
            assert file.read() == BIG[-10:]
        assert 0 < store.count("bytes") <= 1 << 20
    assert contents("s3://bucket/big.bin") == contents("s3://bucket/big.bin") == BIG
    assert store.count("bytes") == len(BIG)


def test_what_a_reader_has_cached_is_not_fetched_again(store, bucket):
    files = read("s3://bucket")
    store.reset()
    for name, data in files.items():
        assert contents(f"s3://bucket/{name}") == by_path(f"s3://bucket/{name}") == data
    assert store.count("bytes") == 0


@pytest.mark.parametrize("get", [contents, by_path])
def test_a_replaced_file_or_archive_is_seen_at_the_next_call(bucket, get):
    for data in (b"one", b"two"):
        write(bucket, {"x.txt": data})
        write_zip(bucket / "x.zip", {"x.txt": data})
        assert get("s3://bucket/x.txt") == get("s3://bucket/x.zip/x.txt") == data
        assert get(bucket / "x.zip/x.txt") == data


def test_an_archive_named_alone_is_a_file_and_its_hidden_members_can_be_opened(store, bucket):
    path = write_zip(bucket / "x.zip", {"a b/c.txt": b"plain", ".hidden": b"hidden"})
    assert contents("s3://bucket/x.zip") == path.read_bytes()
    assert contents("s3://bucket/x.zip/.hidden") == b"hidden"
    assert contents(f"{store.url}/bucket/x.zip/a%20b/c.txt?version=2") == b"plain"
    assert fb.local_path(f"{store.url}/bucket/a.txt?version=2").endswith("a.txt")
    write(bucket, {"folder.zip/a.txt": b"no archive"})
    assert contents("s3://bucket/folder.zip/a.txt") == b"no archive"


def test_text_mode_decodes(bucket):
    write(bucket, {"t.txt": "é\r\nb\n".encode("latin-1")})
    with fb.open("s3://bucket/t.txt", "r", encoding="latin-1") as file:
        assert list(file) == ["é\n", "b\n"]


def test_errors_are_those_of_the_built_in_open_too(bucket):
    write_zip(bucket / "x.zip", {"a/a": b""})
    for top in ("s3://bucket", bucket):
        for name in ("nothing.txt", "x.zip/nothing.txt", "*.txt"):
            with pytest.raises(FileNotFoundError, match="found no") as caught:
                fb.open(f"{top}/{name}")
            assert isinstance(caught.value, fb.SourceError)
        for name in ("sub", "x.zip/a"):
            with pytest.raises(IsADirectoryError, match="forebay mount"):
                fb.open(f"{top}/{name}")
    with pytest.raises(ValueError, match="only reads"):
        fb.open(bucket / "a.txt", "w")
    assert (bucket / "a.txt").read_bytes() == b"first"


def test_a_failed_request_is_not_taken_for_a_missing_member(store, bucket, serve):
    write_zip(bucket / "x.zip", {"a.txt": b"plain", ".hidden": b"hidden"})
    answers = itertools.repeat(True)

    def relay(request):
        if next(answers, False):
            request.forward(store.url)
        else:
            request.refuse(501, "NotImplemented")  # Unlike an outage, this is not waited out.

    options = {"endpoint_url": serve(relay)}
    fb.open("s3://bucket/x.zip/a.txt", storage_options=options).close()
    answers = iter([True])  # The archive is found, and then the search for its member fails.
    with pytest.raises(fb.SourceError, match="HTTP 501") as caught:
        fb.open("s3://bucket/x.zip/.hidden", storage_options=options)
    assert not isinstance(caught.value, FileNotFoundError)


def test_a_local_file_or_folder_is_its_own_path(bucket, cache_dir):
    assert fb.local_path(bucket / "big.bin") == str(bucket / "big.bin")
    assert fb.local_path(bucket) == str(bucket)
    assert contents(bucket / "big.bin") == BIG
    assert used(cache_dir) == 0


def test_a_copy_is_stored_once_and_made_again_if_damaged_or_deleted(store, bucket, cache_dir):
    path = Path(fb.local_path("s3://bucket/big.bin"))
    assert path.name.endswith("big.bin") and path.is_relative_to(cache_dir)
    assert fb.local_path("s3://bucket/big.bin") == str(path)
    assert store.count("bytes") == len(BIG) < used(cache_dir) < len(BIG) + 1000
    path.chmod(0o600)
    with path.open("r+b") as file:
        file.write(b"damage")
    assert by_path("s3://bucket/big.bin") == BIG
    shutil.rmtree(cache_dir)
    assert by_path("s3://bucket/big.bin") == BIG


def test_copies_keep_to_the_limit_and_evict_nothing_in_use(bucket, cache_dir, monkeypatch):
    monkeypatch.setenv("FOREBAY_CACHE_LIMIT", "155KB")  # A copy and its checksum take 16 KiB.
    write(bucket, files := {f"many/{n}.bin": bytes([n]) * 10_000 for n in range(60)})
    paths = []
    for name, data in files.items():
        paths.append(Path(fb.local_path(f"s3://bucket/{name}")))
        assert paths[-1].read_bytes() == data
    assert used(cache_dir) <= 100_000
    assert all(path.exists() for path in paths[:9] + paths[-32:])
    assert sum(path.exists() for path in paths) == 9 + 32


def test_both_work_with_a_cache_that_cannot_be_written(bucket, monkeypatch):
    monkeypatch.setenv("FOREBAY_CACHE_DIR", str(bucket / "a.txt"))
    assert contents("s3://bucket/big.bin") == by_path("s3://bucket/big.bin") == BIG


def test_threads_and_forked_workers_share_downloads(store, bucket):
    write(bucket, files := {f"many/{n}.bin": bytes([n]) * 10_000 for n in range(20)})
    urls = [f"s3://bucket/{name}" for name in files]
    assert contents(urls[0]) == files["many/0.bin"]
    with multiprocessing.get_context("fork").Pool(3) as forks, ThreadPoolExecutor(4) as threads:
        for get in (contents, by_path):
            forked = forks.map_async(get, urls * 2, chunksize=1)
            assert list(threads.map(get, urls * 2)) == forked.get(60) == [*files.values()] * 2
    assert store.count("bytes") == 200_000
