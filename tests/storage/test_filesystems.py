"""Schemes that only fsspec knows."""

import os
import threading

import pytest

import forebay as fb
from tests.data import entries
from tests.servers import FILES, ODD_FILES, failure, load, read, write

pytest.importorskip("fsspec")


@pytest.fixture
def ftp(tmp_path):
    """The URL, with its password, of an FTP server for `tmp_path`."""
    pytest.importorskip("pyftpdlib")
    from pyftpdlib.authorizers import DummyAuthorizer
    from pyftpdlib.handlers import FTPHandler
    from pyftpdlib.ioloop import IOLoop
    from pyftpdlib.servers import FTPServer

    class Handler(FTPHandler):
        authorizer, auth_failed_timeout = DummyAuthorizer(), 0

    Handler.authorizer.add_user("ada", "hunter2", str(tmp_path))
    server, done = FTPServer(("127.0.0.1", 0), Handler, IOLoop()), threading.Event()

    def run():
        while not done.is_set():
            server.ioloop.loop(0.01, blocking=False)

    (thread := threading.Thread(target=run)).start()
    yield f"ftp://ada:hunter2@127.0.0.1:{server.address[1]}"
    done.set()
    thread.join()
    server.close_all()


def test_a_folder_a_file_and_a_glob_are_sources(ftp, tmp_path):
    write(tmp_path / "data", FILES)
    assert read(ftp) == {f"data/{name}": data for name, data in FILES.items()}
    assert read(f"{ftp}/data") == FILES
    assert read(f"{ftp}/data/a.txt") == {"a.txt": b"first"}
    assert read(f"{ftp}/data/*/*.bin") == {"sub/b.bin": FILES["sub/b.bin"]}


def test_errors_name_the_url_without_its_password(ftp):
    for url in (f"{ftp}/typo", f"{ftp.replace('ada', 'bob')}/data"):
        message = failure(url)
        assert url.rpartition("@")[2] in message and "hunter2" not in message
    assert "hunter2" not in repr(fb.read_files(ftp))


def test_storage_options_reach_the_file_system_and_keep_its_files_apart(tmp_path):
    for name in ("one", "two"):
        write(tmp_path / name, ODD_FILES | {"name": name})
        os.utime(tmp_path / name / "name", (1, 1))
    for name in ("one", "two"):
        found = read("dir://", path=str(tmp_path / name), target_protocol="file")
        assert found == ODD_FILES | {"name": name.encode()}


def test_an_unchanged_file_comes_from_the_cache_and_a_changed_one_never_does(tmp_path, cache_dir):
    def save(data, time):
        (tmp_path / "a").write_bytes(data)
        os.utime(tmp_path / "a", (time, time))

    url = f"local://{tmp_path}"
    save(b"old", 1)
    assert read(url) == {"a": b"old"}
    cached = entries(cache_dir)
    assert read(url) == {"a": b"old"}
    assert len(entries(cache_dir)) == len(cached)
    save(b"xxx", 1)
    assert read(url) == {"a": b"xxx"}
    save(b"new", 2)
    assert read(url) == {"a": b"new"}
    save(b"3rd", 3)
    dataset = fb.read_files(url)
    assert len(dataset) == 1
    save(b"4th", 4)
    with pytest.raises(fb.SourceError, match="has changed since it was listed"):
        load(dataset)


def test_a_scheme_that_cannot_work_says_why():
    assert "is no known scheme" in failure("nonsense://data")
    assert "ocifs" in failure("oci://bucket/data")
    assert "cannot see this one's memory" in failure("memory://data")
