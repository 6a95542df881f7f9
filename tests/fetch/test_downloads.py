"""Small files are fetched by blocking threads, and large ones part by part into the cache."""

import itertools
import random
import threading

import pytest

import forebay as fb
from tests.data import blobs, entries, loader, until
from tests.servers import load, read, write

PATIENCE_S = 100


@pytest.fixture
def large(store):
    files = {"large.bin": random.Random(0).randbytes(41 << 20), "small.bin": b"small"}
    write(store.root / "b", files)
    store.set(conn_mbps=2000)
    return files


def test_a_request_that_hangs_in_mid_body_is_overtaken_by_a_repeat(store, serve, monkeypatch):
    files = blobs(store.root / "b", 400)
    tiny = dict.fromkeys(sorted(files)[351:], b"x")  # They must not shrink the budget for repeats.
    write(store.root / "b", tiny)
    files |= tiny
    turns = itertools.count()
    released = threading.Event()
    gave_up = []

    def proxy(request):
        if request.path.endswith("0350.bin") and not next(turns):
            status = (store.root / "b" / "0350.bin").stat()
            tag = f'"{status.st_mtime_ns:016x}{status.st_size:016x}"'
            request.reply(b"half", headers={"Content-Length": 1000, "ETag": tag})
            gave_up.append(not released.wait(PATIENCE_S))
        else:
            request.forward(store.url)

    monkeypatch.setenv("AWS_ENDPOINT_URL", serve(proxy))
    assert read("s3://b", read_timeout=2 * PATIENCE_S) == files
    assert not gave_up
    released.set()


def test_a_file_that_is_twice_in_a_batch_is_fetched_ahead(store, cache_dir):
    files = blobs(store.root / "b", 40)
    twice = sorted([*range(len(files))] * 2)
    batches = iter(loader(fb.read_files("s3://b"), 2, sampler=twice))
    next(batches)
    until(lambda: len(entries(cache_dir)) >= 4)  # The look-ahead starts at four batches.
    assert len(list(batches)) == len(files) - 1
    assert store.count("gets") == len(files)


def test_credentials_may_come_from_a_coroutine_of_the_users(store, capfd):
    async def provider():
        from datetime import UTC, datetime

        return {"access_key_id": "a", "secret_access_key": "b", "expires_at": datetime.now(UTC)}

    files = blobs(store.root / "b", 200)
    assert read("s3://b", credential_provider=provider) == files
    assert "never awaited" not in capfd.readouterr().err


def test_a_large_file_comes_whole_through_faults_and_is_then_in_the_cache(store, large):
    store.set(cut=0.3, throttle=0.3)
    assert read("s3://b") == large
    store.reset()
    assert read("s3://b") == large
    assert store.count("gets") == 0


def test_a_large_file_that_the_cache_refuses_is_fetched_once_a_read(store, large, monkeypatch):
    monkeypatch.setenv("FOREBAY_CACHE_LIMIT", "10MB")
    with loader(fb.read_files("s3://b").take(1), 1, sampler=[0]) as batches:
        assert [batch["bytes"] for batch in batches] == [[large["large.bin"]]]
        assert batches.stats()["bytes_not_cached"] == len(large["large.bin"])
    assert store.count("bytes") < 1.5 * len(large["large.bin"])


def test_a_large_file_that_changes_midway_leaves_nothing_in_the_cache(
    store, large, serve, monkeypatch, cache_dir
):
    def proxy(request):
        if request.headers.get("Range", "").startswith(f"bytes={32 << 20}-"):
            request.reply(b"<Error><Code>PreconditionFailed</Code></Error>", status=412)
        else:
            request.forward(store.url)

    monkeypatch.setenv("AWS_ENDPOINT_URL", serve(proxy))
    with pytest.raises(fb.SourceError, match=r"large\.bin.*changed"):
        load(fb.read_files("s3://b/large.bin"))
    assert not [path for path in entries(cache_dir) if path.stat().st_size > 1 << 20]
