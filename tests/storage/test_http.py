"""Web servers, well behaved and otherwise."""

import base64
import gzip
import random

import pytest

import forebay as fb
from tests.servers import ODD_FILES, failure, load, read, write

SMALL = b"some text\n" * 1000
BIG = random.Random(0).randbytes(20 << 20)  # Fetched as several ranges.
TAG = {"ETag": '"1"'}


def only(source, **options):
    (data,) = read(source, **options).values()
    return data


def test_a_brace_pattern_reads_each_url(store):
    files = {f"{number:02}.txt": b"x" * number for number in range(12)}
    write(store.root / "site", files)
    assert read(f"{store.url}/site/{{00..11}}.txt") == files


def test_a_big_file_is_fetched_once_in_ranges(store):
    write(store.root / "site", {"big": BIG})
    assert only(f"{store.url}/site/big") == BIG
    assert store.count("gets") > 1 and store.count("bytes") == len(BIG)


def test_escapes_reach_the_server_as_written(serve):
    url = serve(lambda request: request.reply(request.path, headers=TAG))
    for path in ("/a%20b", "/a%2Fb", "/a+b", "/%C3%A9", "/100%25", "/get?id=1&x=%2B"):
        assert only(url + path) == path.encode()


def test_presigned_urls_are_read_though_they_forbid_head(minio):
    files = {"big": BIG, "empty": b"", **ODD_FILES}
    bucket = minio.bucket(files)
    sign = minio.client.generate_presigned_url
    urls = [sign("get_object", {"Bucket": bucket, "Key": key}) for key in files]
    assert sorted(read(urls).values()) == sorted(files.values())


def test_a_bad_signature_is_an_error_that_does_not_show_it(minio):
    bucket = minio.bucket({"a.txt": b"a"})
    url = minio.client.generate_presigned_url("get_object", {"Bucket": bucket, "Key": "a.txt"})
    message = failure(url.replace("Signature=", "Signature=hunter2"))
    assert f"{bucket}/a.txt" in message and "hunter2" not in message


def test_a_url_that_is_signed_anew_is_served_from_the_cache(store):
    write(store.root / "site", {"a": SMALL})
    for signature in ("one", "two"):
        assert only(f"{store.url}/site/a?X-Amz-Signature={signature}") == SMALL
    assert store.count("bytes") < 1.5 * len(SMALL)


def test_urls_that_differ_only_in_their_query_are_different_files(serve):
    url = serve(lambda request: request.reply(request.path[-1], headers=TAG))
    assert [only(f"{url}/get?token={name}") for name in "ab"] == [b"a", b"b"]


QUIRKS = {
    "no ranges": lambda request, body: request.reply(body, headers=TAG),
    "no validator": lambda request, body: request.reply(body),
    "no size": lambda request, body: request.reply(body, headers={"Content-Length": None}),
    "weak ETag": lambda request, body: request.reply(body, headers={"ETag": 'W/"1"'}),
    "date only": lambda request, body: request.reply(
        body, headers={"Last-Modified": "Mon, 01 Jan 2024 00:00:00 GMT"}
    ),
    "no HEAD": lambda request, body: request.reply(
        body, 405 if request.command == "HEAD" else 200, TAG
    ),
    "gzip": lambda request, body: request.reply(
        gzip.compress(body, 0, mtime=0), headers={"Content-Encoding": "gzip", **TAG}
    ),
}


@pytest.mark.parametrize("body", [b"", SMALL, BIG], ids=["empty", "small", "big"])
@pytest.mark.parametrize("quirk", QUIRKS)
def test_an_awkward_server_gives_the_right_bytes(serve, quirk, body):
    url = serve(lambda request: QUIRKS[quirk](request, body))
    assert only(f"{url}/file.csv") == body


def test_a_gzip_encoded_file_is_downloaded_once(serve):
    methods = []

    def server(request):
        methods.append(request.command)
        QUIRKS["gzip"](request, SMALL)

    assert only(f"{serve(server)}/file.csv") == SMALL
    assert methods.count("GET") == 1


def test_a_gz_file_stays_packed_whatever_the_server_calls_it(serve):
    url = serve(lambda request: QUIRKS["gzip"](request, SMALL))
    assert gzip.decompress(only(f"{url}/file.csv.gz")) == SMALL


@pytest.mark.parametrize("encoding", ["gzip", "compress"])
def test_an_encoding_that_cannot_be_unpacked_is_an_error(serve, encoding):
    url = serve(lambda request: request.reply(SMALL, headers={"Content-Encoding": encoding}))
    assert "Content-Encoding" in failure(f"{url}/file.csv")


def test_a_file_with_no_validator_is_never_stale(serve):
    body = b"old"
    url = serve(lambda request: request.reply(body))
    assert only(f"{url}/a") == b"old"
    body = b"new"
    assert only(f"{url}/a") == b"new"


@pytest.mark.parametrize("query", ["", "?v"])
def test_a_change_is_noticed_though_the_server_ignores_if_match(serve, query):
    body = "old"
    url = serve(lambda request: request.reply(body, headers={"ETag": f'"{body}"'}))
    dataset = fb.read_files(f"{url}/a{query}")
    assert len(dataset) == 1
    body = "new"
    with pytest.raises(fb.SourceError, match="has changed"):
        load(dataset)


@pytest.mark.parametrize("query", ["", "?v"])
def test_redirects_are_followed(store, serve, query):
    write(store.root / "site", {"a": SMALL})
    moved = {"Location": f"{store.url}/site/a"}
    url = serve(lambda request: request.reply(status=302, headers=moved))
    assert only(f"{url}/a{query}") == SMALL


@pytest.mark.parametrize("query", ["", "?v"])
def test_a_password_or_headers_sign_in_and_are_never_shown(serve, query):
    basic = "Basic " + base64.b64encode(b"me:sesame").decode()
    url = serve(
        lambda request: request.reply(
            "a", 200 if request.headers["Authorization"] == basic else 401
        )
    )
    url += f"/a{query}"
    assert only(url.replace("://", "://me:sesame@")) == b"a"
    assert only(url, headers={"Authorization": basic}) == b"a"
    assert "hunter2" not in failure(url.replace("://", "://me:hunter2@"))


@pytest.mark.slow
@pytest.mark.parametrize("query", ["", "?v"])
def test_a_missing_file_or_server_is_named(store, query):
    assert f"{store.url}/site/a" in failure(f"{store.url}/site/a{query}")
    assert "connection was refused" in failure(f"http://127.0.0.1:9/a{query}")


def test_a_glob_is_refused_with_advice(store):
    write(store.root, {"site/a.txt": "a"})
    assert "brace pattern" in failure(f"{store.url}/site/*.txt")


@pytest.mark.parametrize("query", ["", "?v"])
def test_a_private_certificate_is_refused_until_it_is_trusted(serve, tls, query):
    context, authority = tls
    url = serve(lambda request: request.reply("a"), context) + f"/a{query}"
    assert "certificate is not trusted" in failure(url)
    assert only(url, verify=authority) == b"a"
    assert only(url, verify=False) == b"a"


@pytest.mark.parametrize("query", ["", "?v"])
def test_a_proxy_is_used(serve, query):
    url = f"http://127.0.0.1:9/a{query}"
    assert only(url, proxy_url=serve(lambda request: request.reply(request.path))) == url.encode()


@pytest.mark.parametrize("query", ["", "?v"])
@pytest.mark.parametrize("scheme", ["http://", ""])
def test_all_proxy_holds_for_plain_and_signed_urls(serve, monkeypatch, query, scheme):
    for name in ("http_proxy", "no_proxy", "all_proxy"):
        monkeypatch.delenv(name, raising=False)
        monkeypatch.delenv(name.upper(), raising=False)
    proxy = serve(lambda request: request.reply("by proxy"))
    monkeypatch.setenv("ALL_PROXY", proxy.replace("http://", scheme))
    url = serve(lambda request: request.reply("direct")) + f"/a{query}"
    assert only(url) == b"by proxy"
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    assert only(url) == b"direct"
