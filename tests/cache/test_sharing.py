"""One copy a machine, and never a stale or damaged one."""

import os
import shutil
import signal

import psutil
import pytest

import forebay as fb
from forebay._settings import current_settings
from forebay.cache.cache import open_cache
from forebay.cli.slowstore import serving
from tests.data import alive, blobs, entries, finish, helpers, loader, start, until
from tests.servers import load, read, write

FETCHER = "forebay.fetch.fetcher.server"
READ = """
    import hashlib
    ds = fb.read_files(sys.argv[1])
    print("ready", flush=True), sys.stdin.readline()
    found = {}
    for batch in fb.Loader(ds, 8, shuffle=True, seed=int(sys.argv[2]), output="numpy"):
        found.update(zip(batch["path"], batch["bytes"]))
    print(hashlib.md5(b"".join(found[name] for name in sorted(found))).hexdigest())
"""


def digest(files):
    import hashlib

    return hashlib.md5(b"".join(files[name] for name in sorted(files))).hexdigest()


def together(count, source="s3://data", code=READ, **environment):
    jobs = [start(code, source, seed, **environment) for seed in range(count)]
    assert [job.stdout.readline() for job in jobs] == ["ready\n"] * count
    for job in jobs:
        print(file=job.stdin, flush=True)
    return jobs


def results(jobs):
    return {finish(job)[0].strip() for job in jobs}


def test_later_epochs_and_later_jobs_fetch_nothing(store):
    files = blobs(store.root / "data")
    with loader(fb.read_files("s3://data"), shuffle=True) as batches:
        for _ in range(3):
            list(batches)
    assert read("s3://data") == files
    assert store.count("bytes") == batches.stats()["bytes_fetched"] == 40_000


def test_four_jobs_at_once_fetch_each_byte_once(store):
    files = blobs(store.root / "data", 200)
    store.set(latency_ms=50)
    assert results(together(4)) == {digest(files)}
    assert store.count("bytes") <= 1.05 * 200_000


def test_jobs_that_start_together_share_a_listing(store):
    blobs(store.root / "data", 30, 1)
    store.set(latency_ms=4000, jitter=0)
    code = 'print("ready", flush=True), input(), print(len(fb.read_files(sys.argv[1])))'
    assert results(together(3, code=code)) == {"30"}
    # A job that asks just after the first listing began may not use it, and shares the next one.
    assert store.count("lists") <= 2


def test_local_files_are_not_copied(tmp_path, cache_dir):
    assert blobs(tmp_path) == read(tmp_path)
    assert not entries(cache_dir)


def test_a_file_replaced_between_runs_is_read_anew(store):
    files = blobs(store.root / "data")
    assert read("s3://data") == files
    write(store.root / "data", changed := {"0003.bin": b"x" * 1000})
    assert read("s3://data") == files | changed
    assert store.count("bytes") == 41_000


def test_a_running_job_keeps_the_old_version_or_names_the_file(store, cache_dir):
    files, ds = blobs(store.root / "data"), fb.read_files("s3://data")
    assert load(ds) == files
    write(store.root / "data", {"0003.bin": b"x" * 1000})
    assert load(ds) == files
    shutil.rmtree(cache_dir)
    with pytest.raises(fb.SourceError, match=r"0003\.bin"):
        load(ds)


def test_one_key_on_two_endpoints_is_two_files(store, tmp_path):
    for root, data in ((store.root, b"here"), (tmp_path, b"away")):
        write(root, {"data/a/0": data, "data/b/0": data[::-1]})
        for folder in "ab":  # So that the versions are the same too.
            os.utime(root / "data" / folder / "0", ns=(1, 1))
    with serving(tmp_path, latency_ms=0) as other:
        assert read("s3://data") == {"a/0": b"here", "b/0": b"ereh"}
        assert read("s3://data", endpoint_url=other) == {"a/0": b"away", "b/0": b"yawa"}


def test_damaged_entries_are_fetched_again(store, cache_dir):
    files = blobs(store.root / "data")
    read("s3://data")
    cut, emptied, overwritten, swapped, other, *_ = cache_dir.glob("*/*/entries/*/*-0-1000")
    os.truncate(cut, 500)
    os.truncate(emptied, 0)
    overwritten.write_bytes(b"\0" * 9 + overwritten.read_bytes()[9:])
    shutil.copy(other, swapped)
    for _ in range(2):
        assert read("s3://data") == files
        assert store.count("bytes") == 44_000


def test_members_that_another_python_stored_are_read_again(tmp_path, cache_dir):
    files = blobs(tmp_path / "data", 3)
    archive = shutil.make_archive(tmp_path / "data", "zip", tmp_path / "data")
    assert read(archive) == files
    (entry,) = cache_dir.glob("*/*/entries/*/*-members*")
    sound = entry.read_bytes()
    open_cache(current_settings()).write(entry.name, [b"\x01 is no code of marshal's"])
    assert read(archive) == files
    assert len(entry.read_bytes()) == len(sound)


def test_deleting_the_cache_at_every_step_changes_nothing(store, cache_dir):
    files, found = blobs(store.root / "data", 80), {}
    for batch in loader(fb.read_files("s3://data").map(dict), num_workers=1):
        shutil.rmtree(cache_dir, ignore_errors=True)
        found.update(zip(batch["path"], batch["bytes"], strict=True))
    assert found == files


@pytest.mark.parametrize("fault", ["job killed", "fetcher killed", "suspended"])
def test_other_jobs_go_on_when_the_one_that_is_fetching_stops(store, cache_dir, fault):
    files = blobs(store.root / "data", 4, 300_000)
    store.set(conn_mbps=0.1)
    (first,) = together(1)
    until(lambda: store.count("gets") == 4)
    family = [psutil.Process(first.pid), *helpers(FETCHER, first.pid)]
    try:
        for process in {"job killed": family[:1], "fetcher killed": family[1:]}.get(fault, family):
            process.send_signal(signal.SIGSTOP if fault == "suspended" else signal.SIGKILL)
        store.set(conn_mbps=90)
        assert results(together(2)) == {digest(files)}
    finally:
        for process in alive(family):
            process.resume()
    if fault == "job killed":
        first.communicate()
    else:
        assert results([first]) == {digest(files)}
    until(lambda: not alive(family))
    assert not list(cache_dir.glob("*/*/tmp/*"))


def test_what_a_killed_writer_left_is_cleared_away(store, cache_dir):
    files = blobs(store.root / "data")
    read("s3://data")
    (left := next(cache_dir.glob("*/*/tmp")) / "half-written").write_bytes(b"x")
    assert read("s3://data") == files
    assert not left.exists()


def test_many_more_requests_are_in_flight_than_there_are_workers(store, serve):
    files, waiting, most = blobs(store.root / "data", 128), set(), [0]

    def slow(request):
        waiting.add(request)
        most[0] = max(most[0], len(waiting))
        request.forward(store.url)
        waiting.discard(request)

    for fetcher in helpers(
        "forebay.fetch.fetcher.server"
    ):  # Earlier tests may have lowered its limit.
        fetcher.kill()
    store.set(latency_ms=300)
    ds = fb.read_files("s3://data", storage_options={"endpoint_url": serve(slow)}).map(len)
    assert sum(map(len, loader(ds, 16, num_workers=1))) == len(files)
    assert most[0] >= 32


def test_the_cache_is_private_and_holds_no_secret(store, cache_dir, monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "hunter2")
    blobs(store.root / "data", 3)
    signed = f"{store.url}/data/0001.bin?X-Amz-Signature=hunter2"
    for source in ("s3://data", signed):
        list(batches := loader(ds := fb.read_files(source)))
        assert "hunter2" not in f"{ds} {batches.state_dict()} {batches.stats()}"
    assert [path.stat().st_mode & 0o777 for path in cache_dir.iterdir()] == [0o700]
    for path in cache_dir.rglob("*"):
        assert "hunter2" not in path.name and (path.is_dir() or b"hunter2" not in path.read_bytes())
