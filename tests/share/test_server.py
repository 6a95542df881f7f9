import io
import json
import os
import pickle
import random
import socket
import tarfile
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import forebay as fb
from tests.servers import FILES, ODD_FILES, failure, free_port, load, read, write
from tests.share.helpers import refusal, serving, write_zip

TOKEN = "a-token-of-my-own-choosing"
BIG = random.Random(0).randbytes(9_500_000)
OUTSIDE = b"not for sharing"


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    top = tmp_path_factory.mktemp("served")
    write(top, {"outside.txt": OUTSIDE, "data-too/outside.txt": OUTSIDE})
    root = top / "data"
    write(root / "plain", FILES)
    write(root, {"big.bin": BIG, "linked/own.txt": b"own"})
    (root / "linked/inside.txt").symlink_to("../plain/a.txt")
    (root / "linked/sub").symlink_to(root / "plain/sub")
    (root / "linked/out.txt").symlink_to("../../outside.txt")
    (root / "linked/up").symlink_to(top)
    (root / "linked/twin").symlink_to(top / "data-too")
    (root / "linked/broken").symlink_to("nothing")
    (root / "loop").symlink_to("loop")
    os.mkfifo(root / "pipe")
    return root


@pytest.fixture(scope="module")
def share(root):
    with serving(root, "--token", TOKEN) as share:
        yield share


def test_a_served_folder_reads_as_the_local_one_and_is_fetched_once(share):
    before = share.sent
    assert read(f"{share.url}/plain") == read(f"{share.url}/plain/") == FILES
    assert share.sent - before == sum(map(len, FILES.values()))
    assert read(f"{share.url}/plain/*/*.bin") == {"sub/b.bin": FILES["sub/b.bin"]}
    assert read(f"{share.url}/big.bin") == {"big.bin": BIG}


def test_any_name_that_a_disk_allows_is_served(root, share):
    rng, letters = random.Random(0), "aZ9 .%+#?&=\\*[]{}~'\"<>|;:@\t\né猫"
    names = {"n" + "".join(rng.choices(letters, k=rng.randint(1, 6))) for _ in range(60)}
    files = ODD_FILES | {name: name.encode() for name in (*names, "%2e%2e/x", "a%2Fb")}
    if os.uname().sysname == "Linux":
        files[os.fsdecode(b"caf\xe9.txt")] = b"Latin-1"
    write(root / "odd", files)
    assert read(f"{share.url}/odd") == files
    for name in sorted(files)[::5]:
        with fb.open(f"{share.url}/odd/{name}") as file:
            assert file.read() == files[name]


def test_tables_and_archives_are_read_from_a_share(root, share):
    ids, folder = list(range(500)), root / "formats"
    write(folder, {"t.csv": "id\n" + "".join(f"{n}\n" for n in ids)})
    write(folder, {"t.jsonl": "".join(json.dumps({"id": n}) + "\n" for n in ids)})
    pq.write_table(table := pa.table({"id": ids}), folder / "t.parquet", row_group_size=100)
    with pa.ipc.new_stream(folder / "t.arrow", table.schema) as writer:
        writer.write_table(table)
    np.savez(folder / "t.npz", id=ids)
    with tarfile.open(folder / "t.tar", "w") as tar:
        for n in ids:
            tar.addfile(*tar_member(f"{n:04}.cls", b"%d" % n))
    readers = [fb.read_csv, fb.read_jsonl, fb.read_parquet, fb.read_arrow, fb.read_numpy]
    for reader, ending in zip(readers, ["csv", "jsonl", "parquet", "arrow", "npz"], strict=True):
        assert [row["id"] for row in reader(f"{share.url}/formats/t.{ending}")] == ids
    assert [row["cls"] for row in fb.read_webdataset(f"{share.url}/formats/t.tar")] == ids


def tar_member(name, data):
    info = tarfile.TarInfo(name)
    info.size = len(data)
    return info, io.BytesIO(data)


def test_a_served_archive_is_all_that_is_served_of_its_folder(tmp_path):
    write(tmp_path, {"beside.txt": OUTSIDE})
    with serving(write_zip(tmp_path / "files.zip", FILES)) as share:
        assert read(share.url) == FILES
        assert read(f"{share.url}/sub") == {"b.bin": FILES["sub/b.bin"]}
        assert share.ask("/v1/file/beside.txt")[0] == 404
        assert b"beside" not in share.ask("/v1/list/")[1]


def test_only_links_that_stay_inside_are_followed(share):
    inside = {"own.txt": b"own", "inside.txt": b"first", "sub/b.bin": FILES["sub/b.bin"]}
    found = {name: fb.open(f"{share.url}/linked/{name}").read() for name in inside}
    assert found == inside
    assert "is a link to a folder outside the share" in failure(f"{share.url}/linked")
    pages = map(json.loads, share.ask("/v1/list/data/linked")[1].splitlines())
    left_out = {link.rpartition("/")[2] for page in pages for link in page["links"]}
    assert left_out == {"out.txt", "up", "twin", "broken"}
    assert "loop: Too many levels" in failure(share.url)


def test_a_link_out_of_the_share_is_an_error_for_a_reader_that_takes_it(tmp_path):
    write(tmp_path, {"data/a.csv": "x\n1\n", "notes.txt": OUTSIDE})
    (tmp_path / "data/notes.txt").symlink_to("../notes.txt")
    with serving(tmp_path / "data") as share:
        assert [row["x"] for row in fb.read_csv(share.url)] == [1]
        assert "data/notes.txt is a link" in failure(share.url)


def test_a_served_file_is_told_from_one_of_the_same_size_and_time(tmp_path):
    def put(data):
        write(tmp_path, {"new": data})
        os.utime(tmp_path / "new", (1, 1))
        (tmp_path / "new").rename(tmp_path / "data/a")

    (tmp_path / "data").mkdir()
    put(b"old")
    with serving(tmp_path / "data") as share:
        dataset = fb.read_files(share.url)
        assert len(dataset) == 1
        (tmp_path / "data/a").chmod(0o400)
        assert load(dataset) == {"a": b"old"}
        put(b"new")
        assert read(share.url) == {"a": b"new"}


def test_no_path_leaves_the_root(root, share):
    assert share.ask("/v1/file/data/plain/a.txt") == (200, b"first")
    outside = root.parent / "outside.txt"
    for key in [
        *("data/../outside.txt", "data/%2e%2e/outside.txt", "data%2f..%2foutside.txt"),
        *("data/%252e%252e/outside.txt", "data/..%5coutside.txt", "../outside.txt", "outside.txt"),
        *(f"data/{outside}", f"{outside}", "data-too/outside.txt", "data/plain/a.txt%00"),
        *("data/linked/out.txt", "data/linked/up/outside.txt", "data/linked/twin/outside.txt"),
        *("data/loop", "data/pipe", "data", "data/" + "x" * 300),
    ]:
        assert share.ask(f"/v1/file/{key}") == (404, b""), key
        assert share.ask(f"/v1/hex/{key.encode().hex()}") == (404, b""), key
    for key in ("data/..", "data/%2e%2e", "data/linked/up", "data/linked/twin", "data-too"):
        assert share.ask(f"/v1/list/{key}") == (200, b""), key


def test_nothing_is_answered_without_the_token_and_nothing_is_written(root, share):
    for path in ("/v1/file/data/plain/a.txt", "/v1/list/data", "/v1/sent", "/"):
        for login in (None, "Bearer", f"Bearer {TOKEN[:-1]}", f"Bearer {TOKEN}é"):
            assert share.ask(path, Authorization=login) == (401, b"")
    for method in ("PUT", "POST", "DELETE", "PATCH"):
        assert share.ask("/v1/file/data/plain/a.txt", method)[0] == 405
    assert (root / "plain/a.txt").read_bytes() == b"first"


def test_ranges_are_exact(share):
    rng = random.Random(0)
    for start, size in [(rng.randrange(len(BIG)), 2 ** rng.randrange(23)) for _ in range(20)]:
        reply = share.ask("/v1/file/data/big.bin", Range=f"bytes={start}-{start + size - 1}")
        assert reply == (206, BIG[start : start + size])
    assert share.ask("/v1/file/data/big.bin", Range="bytes=-7") == (206, BIG[-7:])
    for odd in (f"bytes={len(BIG)}-", "bytes=9-3", "lines=1-2"):
        assert share.ask("/v1/file/data/big.bin", Range=odd)[0] == 416


def test_256_clients_at_once_get_their_bytes(share):
    together = threading.Barrier(256)

    def client(number):
        together.wait()
        start = number * 30_000
        reply = share.ask("/v1/file/data/big.bin", Range=f"bytes={start}-{start + 109_999}")
        return reply == (206, BIG[start : start + 110_000])

    with ThreadPoolExecutor(256) as pool:
        assert all(pool.map(client, range(256)))


def test_errors_name_the_cause_and_never_the_token(share, cache_dir):
    wrong = failure(share.url.replace(TOKEN, f"{TOKEN}2") + "/plain")
    assert "token" in wrong and "denied" in wrong
    assert "no valid token" in failure(bare := share.url.replace(f"{TOKEN}@", "") + "/plain")
    assert read(bare, token=TOKEN) == FILES
    stopped = failure(share.url.replace(str(share.port), str(free_port())))
    assert "refused" in stopped and "still running" in stopped
    absent = failure(f"{share.url}/nothing")
    assert f"found no file at forebay://{share.server}/data/nothing" in absent

    with socket.create_connection(("127.0.0.1", share.port)) as malformed:
        malformed.sendall(f"GET / HTTP/1.1\r\nAuthorization : Bearer {TOKEN}\r\n\r\n".encode())
        assert b" 400 " in malformed.recv(100)
    dataset = fb.read_files(f"{share.url}/plain")
    with fb.Loader(dataset, 2, output="numpy") as loader:
        next(iter(loader))
        shown = [repr(dataset), repr(loader), json.dumps(loader.state_dict()), share.log.read()]
    assert TOKEN not in "".join([wrong, stopped, absent, *shown])
    assert not any(TOKEN.encode() in f.read_bytes() for f in cache_dir.rglob("*") if f.is_file())
    assert load(pickle.loads(pickle.dumps(dataset))) == FILES


def test_a_proxy_in_the_environment_is_not_used(share, monkeypatch):
    monkeypatch.setenv("HTTP_PROXY", f"http://127.0.0.1:{free_port()}")
    for name in ("NO_PROXY", "no_proxy"):
        monkeypatch.delenv(name, raising=False)
    assert read(f"{share.url}/plain") == FILES


def test_a_changed_file_is_an_error_for_a_running_dataset_and_new_for_the_next(root, share):
    write(root / "changing", {"a": b"old", "b": b"old"})
    running = fb.read_files(f"{share.url}/changing")
    assert running[0]["bytes"] == b"old"
    write(root / "changing", {"a": b"new", "b": b"new"})
    with pytest.raises(fb.SourceError, match="changed since it was listed"):
        running[1]
    assert read(f"{share.url}/changing") == {"a": b"new", "b": b"new"}


def test_training_outlasts_a_restart_of_the_server(tmp_path):
    write(tmp_path / "data", FILES)
    with serving(tmp_path / "data") as first:
        assert first.server.startswith("127.0.0.1:")
        dataset = fb.read_files(first.url)
        assert len(dataset) == len(FILES)
    with ThreadPoolExecutor() as pool:
        epoch = pool.submit(load, dataset)
        with pytest.raises(TimeoutError):
            epoch.result(2)
        with serving(tmp_path / "data", port=first.port) as second:
            assert second.url == first.url
            assert epoch.result() == FILES


def test_another_folder_at_the_same_url_is_not_read_from_the_cache(tmp_path):
    port = free_port()
    for version in (b"one", b"two"):
        write(folder := tmp_path / version.decode() / "data", {"a": version})
        os.utime(folder / "a", (1, 1))
        with serving(folder, "--token", TOKEN, port=port) as share:
            assert read(share.url) == {"a": version}


def test_serve_says_why_it_cannot_start(tmp_path, share):
    assert "no such folder" in refusal("serve", tmp_path / "nothing")
    assert "16 or more" in refusal("serve", tmp_path, FOREBAY_TOKEN="short")
    assert "another port" in refusal("serve", tmp_path, "--port", share.port)
