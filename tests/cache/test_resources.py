"""The cache stays private, a full disk is outlasted, and connections are given back."""

import os
import subprocess
import sys

import psutil
import pytest

import forebay as fb
from tests.data import blobs, entries, helpers, until
from tests.servers import read, write


@pytest.mark.skipif(os.getuid() != 0, reason="only root can give a folder away")
def test_nothing_is_written_to_a_cache_of_another_user(store, cache_dir):
    theirs = cache_dir / "forebay-cache-0"
    for name in ("entries", "datasets", "tmp"):
        (theirs / "v1" / name).mkdir(parents=True)
    os.chown(theirs, 1, 1)
    files = blobs(store.root / "data", 3)
    assert read("s3://data") == files
    assert fb.open("s3://data/0000.bin").read() == files["0000.bin"]
    assert not fb.local_path("s3://data/0000.bin").startswith(str(cache_dir))
    assert [path for path in theirs.rglob("*") if path.is_file()] == []


def test_a_cache_that_was_opened_to_others_is_closed_again(store, cache_dir):
    (ours := cache_dir / f"forebay-cache-{os.getuid()}").mkdir()
    ours.chmod(0o777)
    assert blobs(store.root / "data", 3) == read("s3://data")
    assert {path.stat().st_mode & 0o077 for path in [ours, *entries(cache_dir)]} == {0}


def test_local_path_uses_the_temporary_folder_when_the_caches_disk_is_full(store, cache_dir):
    mount = ["unshare", "--mount", "sh", "-c", 'mount -t tmpfs -o size=64k tmpfs "$0" && "$@"']
    if sys.platform != "linux" or subprocess.run([*mount, cache_dir, "true"]).returncode:
        pytest.skip("cannot mount a small disk")
    write(store.root, {"data/clip": bytes(300_000)})
    job = "import os, forebay as fb; print(os.path.getsize(fb.local_path('s3://data/clip')))"
    done = subprocess.run([*mount, cache_dir, sys.executable, "-c", job], capture_output=True)
    assert done.stdout == b"300000\n", done.stderr


@pytest.mark.slow
def test_datasets_that_are_no_longer_read_give_their_connections_back(store):
    store.set(latency_ms=100)
    for number in range(8):
        assert blobs(store.root / f"bucket{number}", 64, 10) == read(f"s3://bucket{number}")
    port = int(store.url.rpartition(":")[2])

    def connections():
        found = [
            each
            for process in helpers("forebay.fetch.fetcher.server")
            for each in process.net_connections()
        ]
        return sum(
            each.status == psutil.CONN_ESTABLISHED and each.raddr.port == port for each in found
        )

    until(lambda: connections() <= 128)
