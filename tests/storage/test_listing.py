"""A listing holds every file once, whatever a store's key order, pages and `start-after`."""

import hashlib
import itertools
import random
from dataclasses import dataclass, field
from urllib.parse import parse_qsl, unquote, urlsplit
from xml.sax.saxutils import escape

import pytest

import forebay as fb

ORDERS = {
    "bytes": lambda key: key,
    "slash lowest": lambda key: key.split("/"),
    "random": lambda key: hashlib.md5(key.encode()).digest(),
}
# Whether a store that is asked to start after `start` lists `key`.
READINGS = {
    "in its own order": lambda key, start, prefix, order: order(key) > order(start),
    "in byte order": lambda key, start, prefix, order: key > start,
    "ignored": lambda key, start, prefix, order: True,
    "skips that folder": lambda key, start, prefix, order: (
        order(key) > order(start) and not key.startswith(f"{start}/")
    ),
    "nothing if before the prefix": lambda key, start, prefix, order: (
        order(key) > order(start) and start.startswith(prefix)
    ),
    "nothing": lambda key, start, prefix, order: False,
}


def folders(names, size):
    return [f"{name}/{number:04}" for name in names for number in range(size)]


SHAPES = {
    "big folders": folders(["cat", "cat-wild", "cat.2", "dog"], 1100),
    "small folders": folders([f"c{a:02}{end}" for a in range(20) for end in ("", "-b", " c")], 70),
    "tiny folders": folders([f"{a:04}{end}" for a in range(900) for end in ("", ".b")], 3),
    "flat": [f"img-{a:05}" for a in range(6500)],
    "a folder named as the files begin": [f"img-{a:05}" for a in range(6500)] + ["img/0"],
    "files, then a big folder": [f"a{a:04}" for a in range(2100)] + folders(["b", "b-c"], 2100),
    "small folders around a big one": folders(range(10, 50), 90) + folders(["35-big"], 3200),
}


@dataclass
class Lister:
    """The listing side of S3 or Azure. A name that ends in 7 is an empty file."""

    names: list
    order: str = "bytes"
    reading: str = "in its own order"
    page_sizes: tuple = (1000,)
    fails: object = lambda number: False
    requests: list = field(default_factory=list)

    def __post_init__(self):
        keys = ["data.txt", "data0/outside", *(f"data/{name}" for name in self.names)]
        self.keys = sorted(keys, key=ORDERS[self.order])
        self.listings = {}

    def rows(self, prefix, delimiter, start):
        """The keys of a whole listing. With a delimiter, a sub-folder is one key."""
        listed = READINGS[self.reading]
        keys = [key for key in self.keys if key.startswith(prefix)]
        keys = [key for key in keys if not start or listed(key, start, prefix, ORDERS[self.order])]
        if delimiter:
            keys = [key[: key.find("/", len(prefix)) + 1 or None] for key in keys]
        return list(dict.fromkeys(keys))

    def __call__(self, request):
        if request.command == "HEAD":
            found = unquote(request.path).removeprefix("/bucket/") in self.keys
            return request.reply(status=200 if found else 404, headers=FILE_HEADERS)
        query = dict(parse_qsl(urlsplit(request.path).query))
        self.requests.append(query)
        if self.fails(len(self.requests)):
            return request.refuse(503, "SlowDown")
        prefix = query.get("prefix", "")
        token = query.get("continuation-token") or query.get("marker")
        turn, at, start = token.split(":") if token else (0, 0, query.get("start-after", ""))
        asked = (prefix, query.get("delimiter"), start)
        if asked not in self.listings:
            self.listings[asked] = self.rows(*asked)
        rows = self.listings[asked]
        stop = int(at) + self.page_sizes[int(turn) % len(self.page_sizes)]
        token = escape(f"{int(turn) + 1}:{stop}:{start}") if stop < len(rows) else ""
        page = rows[int(at) : stop]
        below = [key for key in page if asked[1] and key.endswith("/") and key != prefix]
        files = {key: int(not key.endswith(("7", "/"))) for key in page if key not in below}
        request.reply((azure_page if "comp" in query else s3_page)(files, below, token))


DATE = "Mon, 01 Jan 2024 00:00:00 GMT"
FILE_HEADERS = {"ETag": '"1"', "Last-Modified": DATE}


def s3_page(files, below, token):
    rows = [
        f"<Contents><Key>{key}</Key><Size>{size}</Size><ETag>1</ETag>"
        "<LastModified>2024-01-01T00:00:00Z</LastModified></Contents>"
        for key, size in files.items()
    ]
    rows += [f"<CommonPrefixes><Prefix>{key}</Prefix></CommonPrefixes>" for key in below]
    rows += [f"<NextContinuationToken>{token}</NextContinuationToken>"] if token else []
    return f"<ListBucketResult>{''.join(rows)}</ListBucketResult>"


def azure_page(files, below, token):
    rows = [
        f"<Blob><Name>{key}</Name><Properties><Last-Modified>{DATE}</Last-Modified><Etag>1</Etag>"
        f"<Content-Length>{size}</Content-Length><Content-Type>text/plain</Content-Type>"
        "</Properties></Blob>"
        for key, size in files.items()
    ]
    rows += [f"<BlobPrefix><Name>{key}</Name></BlobPrefix>" for key in below]
    marker = f"<NextMarker>{token}</NextMarker>" if token else ""
    return f"<EnumerationResults><Blobs>{''.join(rows)}</Blobs>{marker}</EnumerationResults>"


def assert_lists_every_file(serve, lister, scheme="s3"):
    options = {"endpoint_url": serve(lister), "anon": True}
    options |= {"account_name": "account"} if scheme == "az" else {}
    dataset = fb.read_files(f"{scheme}://bucket/data/", storage_options=options).select("path")
    files = sorted(name for name in lister.names if not name.endswith("/"))
    assert len(dataset) == len(files)
    assert sorted(sample["path"] for sample in dataset) == files


def stores():
    """Each order with each reading, on two shapes and page sizes that are drawn by a seed."""
    draw = random.Random(0)
    shapes = itertools.cycle(SHAPES)
    for order, reading, _ in itertools.product(ORDERS, READINGS, range(2)):
        sizes = draw.choice([(1000,), (333,), (0, 1000, 0, 0, 17), (1500,)])
        yield order, reading, next(shapes), sizes


@pytest.mark.slow
@pytest.mark.parametrize(("order", "reading", "shape", "page_sizes"), list(stores()), ids=str)
def test_any_store_lists_every_file_once(serve, order, reading, shape, page_sizes):
    assert_lists_every_file(serve, Lister(SHAPES[shape], order, reading, page_sizes))


@pytest.mark.slow
@pytest.mark.parametrize("shape", SHAPES)
def test_a_store_that_sorts_by_folder_and_starts_by_bytes_lists_every_file(serve, shape):
    assert_lists_every_file(serve, Lister(SHAPES[shape], "slash lowest", "in byte order"))


def test_azure_with_a_hierarchical_namespace_lists_every_folder(serve):
    assert_lists_every_file(serve, Lister(SHAPES["big folders"], "slash lowest"), "az")


@pytest.mark.slow
@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("reading", ["in byte order", "ignored"])
def test_a_listing_that_fails_midway_loses_and_repeats_nothing(serve, order, reading):
    names = SHAPES["files, then a big folder"]
    assert_lists_every_file(serve, Lister(names, order, reading, fails=lambda at: at in (2, 6)))


@pytest.mark.parametrize("shape", ["flat", "small folders", "small folders around a big one"])
def test_a_sound_store_is_listed_in_spans_and_only_once(serve, shape):
    markers = {name.partition("/")[0] + "/" for name in SHAPES[shape] if "/" in name}
    lister = Lister([*SHAPES[shape], *markers])
    assert_lists_every_file(serve, lister)
    assert any("start-after" in query for query in lister.requests)
    whole = [query for query in lister.requests if query == {"list-type": "2", "prefix": "data/"}]
    assert len(whole) == 1
