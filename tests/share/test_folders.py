import os
from pathlib import Path

import pytest

import forebay as fb
from tests.data import blobs, finish, start
from tests.servers import read, write
from tests.storage.archives.packing import KINDS, pack

FILES = {"cat/1.txt": b"1" * 5000, "cat/empty": b"", "dog/large": os.urandom(5 << 20)}


def contents(folder):
    files = [path for path in Path(folder).rglob("*") if not path.is_dir()]
    assert not any(map(Path.is_symlink, files))
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}


def test_jobs_on_one_node_fill_a_folder_once(store):
    write(store.root / "b/train", FILES)
    jobs = [start("print(fb.local_path('s3://b/train'))") for _ in range(3)]
    (folder,) = {finish(job)[0].strip() for job in jobs}
    assert contents(folder) == FILES and folder.endswith("/train")
    assert store.count("bytes") == sum(map(len, FILES.values()))


@pytest.mark.parametrize("kind", KINDS)
def test_an_archive_gives_a_folder_whole_or_in_part(tmp_path, kind):
    archive = pack(tmp_path / kind, FILES)
    assert contents(fb.local_path(f"{archive}/")) == FILES
    assert contents(fb.local_path(f"{archive}/cat")).keys() == {"1.txt", "empty"}
    assert fb.local_path(archive) == str(archive)


def test_a_folder_is_never_stale_and_only_its_damage_is_fetched_again(store):
    write(store.root / "b", FILES)
    folder = Path(fb.local_path("s3://b"))
    (folder / "cat/1.txt").chmod(0o600)
    (folder / "cat/1.txt").write_bytes(b"2" * 5000)
    (folder / "cat/empty").unlink()
    store.reset()
    assert contents(fb.local_path("s3://b")) == FILES and store.count("bytes") == 5000
    write(store.root / "b", {"cat/1.txt": "new"})
    assert contents(fb.local_path("s3://b")) == FILES | {"cat/1.txt": b"new"}
    assert contents(folder) == FILES


def test_a_folder_counts_against_the_limit_and_gives_way_once_idle(store, monkeypatch):
    monkeypatch.setenv("FOREBAY_CACHE_LIMIT", "500KB")
    for name in "abc":
        blobs(store.root / name, 4, 100_000)
    idle = finish(start("print(fb.local_path('s3://a'))"))[0].strip()
    held = fb.local_path("s3://b")
    read("s3://c")
    assert not os.path.exists(idle) and len(contents(held)) == 4
    with pytest.raises(fb.SourceError, match="FOREBAY_CACHE_LIMIT"):
        fb.local_path("s3://a")


def test_a_name_cannot_lead_out_of_the_folder(tmp_path):
    archive = pack(tmp_path / "a.zip", {"a/../../b": "1", "c": "2"})
    with pytest.raises(fb.ForebayError, match=r"\.\./b"):
        fb.local_path(f"{archive}/")
