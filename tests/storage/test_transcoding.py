"""Stores that unpack encoded objects, send them in chunks, or answer from a cache."""

import gzip
import hashlib
import io
import random
import re
import zipfile
from urllib.parse import parse_qsl, unquote, urlsplit

import numpy as np
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet
import pytest

import forebay as fb
from tests.servers import load, read

TEXT = b"x\n" + b"".join(b"%d\n" % number for number in range(5000))


class Store:
    """A bucket that unpacks an encoded object, whole, unless the client accepts gzip."""

    def __init__(self, serve):
        self.objects = {}  # Each key's stored bytes, headers and generation.
        self.unsized = set()  # Of "unpacked" and "packed": the replies that come with no length.
        self.lists = True
        self.cache = {}  # Of public objects, by URL.
        self.generation = 0
        self.url = serve(self._answer)

    def put(self, key, data, encoded=False, public=False):
        data = gzip.compress(data) if encoded else data
        self.generation += 1
        headers = {
            "ETag": f'"{hashlib.md5(data).hexdigest()}"',
            "Last-Modified": "Wed, 01 Jan 2020 00:00:00 GMT",
            "Content-Encoding": "gzip" if encoded else None,
            "Cache-Control": "public, max-age=3600" if public else None,
        }
        self.objects[key] = (data, headers, self.generation)

    def _answer(self, request):
        address = urlsplit(request.path)
        query = dict(parse_qsl(address.query))
        if "list-type" in query:
            return self._list(request, query)
        found = self.cache.get(request.path) or self.objects.get(unquote(address.path[8:]))
        if found is None or query.get("generation", str(found[2])) != str(found[2]):
            return request.refuse(404, "NoSuchKey")
        data, headers, _ = found
        if headers["Cache-Control"]:
            self.cache[request.path] = found
        if headers["Content-Encoding"] and "gzip" not in request.headers.get("Accept-Encoding", ""):
            headers = headers | {"Content-Encoding": None, "ETag": f"W/{headers['ETag']}"}
            return self._send(request, gzip.decompress(data), 200, headers, "unpacked")
        if request.headers.get("If-Match", headers["ETag"]) != headers["ETag"]:
            return request.refuse(412, "PreconditionFailed")
        form = "packed" if headers["Content-Encoding"] else "plain"
        if "Range" not in request.headers:
            return self._send(request, data, 200, headers, form)
        start, last = map(int, re.findall(r"\d+", request.headers["Range"]))
        headers = headers | {"Content-Range": f"bytes {start}-{last}/{len(data)}"}
        self._send(request, data[start : last + 1], 206, headers, form)

    def _send(self, request, data, status, headers, form):
        if form in self.unsized:
            data = b"%x\r\n%b\r\n0\r\n\r\n" % (len(data), data)
            headers = headers | {"Content-Length": None, "Transfer-Encoding": "chunked"}
        request.reply(data, status, headers)

    def _list(self, request, query):
        if not self.lists:
            return request.refuse(403, "AccessDenied")
        contents = "".join(
            f"<Contents><Key>{key}</Key><Generation>{generation}</Generation>"
            f"<Size>{len(data)}</Size><ETag>{headers['ETag']}</ETag>"
            "<LastModified>2020-01-01T00:00:00Z</LastModified></Contents>"
            for key, (data, headers, generation) in sorted(self.objects.items())
            if key.startswith(query.get("prefix", "")) and key > query.get("start-after", "")
        )
        request.reply(f"<ListBucketResult>{contents}</ListBucketResult>")


@pytest.fixture
def bucket(serve, monkeypatch):
    bucket = Store(serve)
    monkeypatch.setenv("AWS_ENDPOINT_URL", bucket.url)
    monkeypatch.setenv("STORAGE_EMULATOR_HOST", bucket.url)
    return bucket


@pytest.mark.parametrize("scheme", ["gs", "s3"])
@pytest.mark.parametrize("unsized", [(), ("unpacked",), ("unpacked", "packed")])
def test_an_encoded_object_comes_unpacked_however_the_store_sends_it(bucket, scheme, unsized):
    bucket.unsized = set(unsized)
    bucket.put("d/a.csv", TEXT, encoded=True)
    bucket.put("d/b.csv", b"x\n-1\n")
    assert read(f"{scheme}://bucket/d") == {"a.csv": TEXT, "b.csv": b"x\n-1\n"}
    assert read(f"{scheme}://bucket/d/a.csv") == {"a.csv": TEXT}
    assert [row["x"] for row in fb.read_csv(f"{scheme}://bucket/d")] == [*range(5000), -1]


@pytest.mark.parametrize("scheme", ["gs", "s3"])
def test_a_chunked_object_is_read_in_several_ranges(bucket, scheme):
    data = random.Random(0).randbytes(9 << 20)
    bucket.unsized = {"unpacked", "packed"}
    bucket.put("d/a.bin", data, encoded=True)
    assert read(f"{scheme}://bucket/d") == read(f"{scheme}://bucket/d/a.bin") == {"a.bin": data}


def test_a_replaced_encoded_object_is_still_an_error(bucket):
    bucket.unsized = {"unpacked", "packed"}
    bucket.put("d/a", b"old", encoded=True)
    dataset = fb.read_files("s3://bucket/d")
    assert len(dataset) == 1
    bucket.put("d/a", b"new", encoded=True)
    with pytest.raises(fb.SourceError, match="has changed"):
        load(dataset)


@pytest.mark.parametrize(("source", "lists"), [("d", True), ("d/a.txt", True), ("d/a.txt", False)])
def test_a_new_dataset_sees_a_public_file_that_google_still_caches_in_its_old_version(
    bucket, source, lists
):
    bucket.lists = lists
    for data in (b"old", b"new", b"newest"):
        bucket.put("d/a.txt", data, public=True)
        assert read(f"gs://bucket/{source}") == {"a.txt": data}


def test_a_deleted_public_file_is_not_found_in_googles_cache(bucket):
    bucket.put("a.txt", b"old", public=True)
    bucket.put("a.txt.bak", b"other", public=True)
    assert fb.open("gs://bucket/a.txt").read() == b"old"
    del bucket.objects["a.txt"]
    with pytest.raises(FileNotFoundError):
        fb.open("gs://bucket/a.txt")


def save_zip(file):
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr("a.txt", "1")
        archive.writestr("b.txt", "2")


TABLE = pa.table({"x": [1, 2]})
SAVED = {
    "parquet": (fb.read_parquet, lambda file: pyarrow.parquet.write_table(TABLE, file)),
    "arrow": (fb.read_arrow, lambda file: pyarrow.feather.write_feather(TABLE, file)),
    "npy": (fb.read_numpy, lambda file: np.save(file, np.arange(2))),
    "npz": (fb.read_numpy, lambda file: np.savez(file, x=np.arange(2))),
    "zip": (fb.read_files, save_zip),
}


@pytest.mark.parametrize("kind", SAVED)
def test_an_encoded_table_or_archive_in_a_folder_is_an_error_that_names_the_cause(bucket, kind):
    reader, save = SAVED[kind]
    save(file := io.BytesIO())
    bucket.put(f"d/a.{kind}", file.getvalue(), encoded=True)
    assert len(list(reader(f"s3://bucket/d/a.{kind}"))) == 2
    with pytest.raises(fb.FormatError, match=rf"d/a\.{kind} is stored with Content-Encoding: gzip"):
        list(reader(f"s3://bucket/d/*.{kind}"))
