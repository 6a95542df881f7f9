"""A new dataset sees a changed file, however little its size and time give away."""

import os
import pickle
import threading
from email.utils import formatdate

import pytest

import forebay as fb
from tests.data import finish, start
from tests.servers import load, read
from tests.storage.archives.packing import pack


def put(path, text, in_place=False):
    """With the time that a reproducible build gives every file."""
    new = path if in_place else path.with_name("new")
    new.write_text(text)
    os.utime(new, (1e9, 1e9))
    new.replace(path)


@pytest.mark.parametrize("in_place", [False, True])
def test_a_file_of_the_same_size_and_time_is_read_afresh(tmp_path, in_place):
    for label in (0, 1):
        put(tmp_path / "a.csv", f"label\n{label}\n", in_place)
        assert [row["label"] for row in fb.read_csv(tmp_path)] == [label]


def test_an_archive_of_the_same_size_and_time_is_listed_afresh(tmp_path):
    for name in "ab":
        os.utime(pack(tmp_path / "x.tar", {name: name}), (1e9, 1e9))
        assert read(tmp_path / "x.tar") == {name: name.encode()}


def test_a_running_job_outlasts_chmod_and_a_hard_link_but_not_a_replacement(tmp_path):
    put(path := tmp_path / "a", "old")
    dataset = fb.read_files(path)
    assert len(dataset) == 1
    path.chmod(0o400)
    os.link(path, tmp_path / "backup")
    assert load(dataset) == load(pickle.loads(pickle.dumps(dataset))) == {"a": b"old"}
    put(path, "new")
    for each in (dataset, pickle.loads(pickle.dumps(dataset))):
        with pytest.raises(fb.SourceError, match="has changed"):
            load(each)


@pytest.mark.parametrize("etag", [None, '"3b9aca00-3"'], ids=["no ETag", "nginx"])
def test_a_web_file_is_cached_for_later_datasets_only_once_its_second_is_over(serve, etag):
    def server(request):
        if request.command == "GET" and "Range" not in request.headers:
            downloads.append(body)
        times = {"Last-Modified": formatdate(modified, usegmt=True)}
        times["Date"] = formatdate(modified + age, usegmt=True)
        request.reply(body, headers={"ETag": etag, **times})

    modified = 10**9
    downloads = []
    url = f"{serve(server)}/a?"  # The query makes it ask for the server's clock, however old.
    for body, age in ((b"old", 0), (b"new", 0), (b"end", 5), (b"end", 9)):  # noqa: B007
        assert read(url) == {"a": body}
    assert downloads == [b"old", b"new", b"end"]


def test_a_listing_that_began_before_an_upload_is_not_shared(moto, serve):
    bucket = moto.bucket({"d/old": b"old"})
    uploaded = threading.Event()
    listed = threading.Event()
    asked = threading.Event()

    def server(request):
        if "list-type" in request.path and not listed.is_set():
            reply = request.reply

            def held(*arguments):
                listed.set()
                asked.wait()
                reply(*arguments)

            request.reply = held
        elif request.command == "HEAD" and uploaded.is_set():
            asked.set()  # The second job sends this as it begins to wait for the listing.
        request.forward(moto.url)

    url = serve(server)
    other = start(f"print(len(fb.read_files('s3://{bucket}/d')))", AWS_ENDPOINT_URL=url)
    assert listed.wait(60)
    moto.client.put_object(Bucket=bucket, Key="d/new", Body=b"new")
    uploaded.set()
    assert read(f"s3://{bucket}/d", endpoint_url=url) == {"new": b"new", "old": b"old"}
    assert finish(other)[0].strip() == "1"
