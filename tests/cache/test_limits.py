import fcntl
import subprocess
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pytest
from pyarrow import parquet

import forebay as fb
from forebay._settings import current_settings
from forebay.cache import locks
from forebay.cache.cache import Cache
from tests.cache.test_sharing import READ, digest, results, together
from tests.data import blobs, entries, finish, loader, start
from tests.servers import read, write

THREE_BLOCKS = 12_200  # With its trailer, an entry of this size all but fills three disk blocks.


def used(cache_dir):
    return sum(512 * path.stat().st_blocks for path in entries(cache_dir))


def test_a_cache_of_half_the_data_gives_half_of_each_later_epoch(store, cache_dir, monkeypatch):
    monkeypatch.setenv("FOREBAY_CACHE_LIMIT", "1220KB")
    monkeypatch.setenv("FOREBAY_MEMORY_LIMIT", "244KB")
    blobs(store.root / "data", 200, THREE_BLOCKS)
    with loader(fb.read_files("s3://data"), shuffle=True) as batches:
        for _ in range(4):
            assert sum(len(batch["path"]) for batch in batches) == 200
    assert 1 + 3 * 0.4 < store.count("bytes") / 2.44e6 < 1 + 3 * 0.55
    assert 0.95 < used(cache_dir) / 1.22e6 <= 1


def test_the_limit_holds_with_four_jobs(store, cache_dir):
    files = blobs(store.root / "data", 200, THREE_BLOCKS)
    assert results(together(4, FOREBAY_CACHE_LIMIT="500KB")) == {digest(files)}
    assert 450_000 < used(cache_dir) <= 500_000


def test_small_files_count_for_the_disk_blocks_that_they_take(store, cache_dir, monkeypatch):
    monkeypatch.setenv("FOREBAY_CACHE_LIMIT", "100KB")
    assert blobs(store.root / "data", 100, 10) == read("s3://data")
    assert 90_000 < used(cache_dir) <= 100_000


def test_a_download_that_outlasts_its_job_evicts_nothing_of_that_job():
    cache = Cache(replace(current_settings(), cache_limit=10 * 4096))
    ids = [f"{number:032x}" for number in range(11)]
    lease = cache.lease("data", bytes.fromhex("".join(ids)))
    assert all(cache.write(f"{id}-0-1", [b"x"]) for id in ids[:10])
    lease.close()
    assert not cache.write(f"{ids[10]}-0-1", [b"x"])
    assert all(cache.has(f"{id}-0-1") for id in ids[:10])


def test_cached_rows_keep_to_the_cache_limit(tmp_path, cache_dir, monkeypatch):
    monkeypatch.setenv("FOREBAY_CACHE_LIMIT", "400KB")
    parquet.write_table(pa.table({"id": np.arange(4000)}), tmp_path / "rows.parquet")
    dataset = fb.read_parquet(tmp_path).map(lambda row: 2 * row["id"]).cache("v1")
    for _ in range(2):
        assert np.concatenate(list(loader(dataset, 500))).tolist() == list(range(0, 8000, 2))
    assert 360_000 < used(cache_dir) <= 400_000


def test_a_held_cache_lock_does_not_stall_fetching(store, cache_dir):
    blobs(store.root / "first", 1)
    files = blobs(store.root / "data", 300)
    read("s3://first")
    (usage,) = cache_dir.glob("*/v1/usage")
    with usage.open() as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        assert read("s3://data") == read("s3://data") == files
    assert store.count("bytes") == 301_000  # The files went into room that was reserved before.


def test_a_job_with_no_room_reserved_waits_once_for_a_held_lock(cache_dir, monkeypatch):
    monkeypatch.setenv("FOREBAY_CACHE_LIMIT", "1MB")
    numbers = fb.from_sequence(range(100)).map(float).cache("v1")
    assert numbers[0] == 0
    (usage,) = cache_dir.glob("*/v1/usage")
    waits = []

    def noting(path, wait_s):
        waits.append(wait_s)
        return locks.open_locked(path, wait_s=0)

    monkeypatch.setattr("forebay.cache.space.open_locked", noting)
    with usage.open() as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        assert list(numbers) == list(range(100))
    assert len(waits) > 10 and sum(waits) == locks.LOCK_WAIT_S


def test_an_idle_dataset_gives_way_and_one_in_use_does_not(store, monkeypatch):
    monkeypatch.setenv("FOREBAY_CACHE_LIMIT", "550KB")
    for name in ("old", "new"):
        blobs(store.root / name, 40, THREE_BLOCKS)

    def fetched(source):
        store.reset()
        read(source)
        return store.count("bytes")

    with loader(fb.read_files("s3://old")) as running:
        list(running)
        read("s3://new")
        assert fetched("s3://old") == 0
    read("s3://new")
    assert fetched("s3://new") == 0 and fetched("s3://old") > 366_000


def test_a_tiny_cache_in_the_data_folder_leaves_the_data_alone(store, tmp_path, monkeypatch):
    monkeypatch.setenv("FOREBAY_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("FOREBAY_CACHE_LIMIT", "3KB")
    files = blobs(tmp_path, 10)
    for name in "ab":
        assert blobs(store.root / name, 20) == read(f"s3://{name}")
    assert read(tmp_path) == files


def test_an_unwritable_cache_is_one_warning(store, tmp_path):
    files = blobs(store.root / "data")
    (tmp_path / "file").touch()
    printed, logged = finish(*together(1, FOREBAY_CACHE_DIR=str(tmp_path / "file" / "cache")))
    assert printed.strip() == digest(files)
    assert len(logged.splitlines()) == 1 and "FOREBAY_CACHE_DIR" in logged


@pytest.fixture
def small_disk(tmp_path):
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=300k", "tmpfs", tmp_path]).returncode:
        pytest.skip("only root can make a small disk")
    yield tmp_path
    subprocess.run(["umount", "--lazy", tmp_path], check=True)


def test_a_full_disk_is_one_warning(store, small_disk):
    files = blobs(store.root / "data", 100, 20_000)
    (job,) = together(1, FOREBAY_CACHE_DIR=str(small_disk), FOREBAY_CACHE_LIMIT="1GB")
    printed, logged = finish(job)
    assert printed.strip() == digest(files)
    assert len(logged.splitlines()) == 1 and "No space left" in logged


def test_thousands_of_files_are_fetched_under_a_low_descriptor_limit(store):
    files = blobs(store.root / "data", 2000, 10)
    store.set(latency_ms=50)
    limit = "\n    import resource; resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))"
    assert results(together(1, code=limit + READ)) == {digest(files)}


def test_a_setting_that_is_no_size_is_named():
    with pytest.raises(ValueError, match="cache_limit is 'plenty'"):
        fb.configure(cache_limit="plenty")


@pytest.mark.parametrize("remote", [False, True])
def test_a_concat_of_300_tables_runs_with_256_descriptors(store, remote):
    write(store.root / "parts", {f"{n}.csv": f"id\n{n}\n" for n in range(300)})
    code = """
        import resource
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
        ds = fb.concat([fb.read_csv(f"{sys.argv[1]}/{n}.csv") for n in range(300)])
        batches = fb.Loader(ds, 50, num_workers=0, output="numpy")
        print([n for batch in batches for n in batch["id"].tolist()])
    """
    root = "s3://parts" if remote else store.root / "parts"
    assert finish(start(code, root))[0] == f"{list(range(300))}\n"
