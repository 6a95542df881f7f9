"""`hf://` against a mock of the Hub."""

import hashlib
import io
import json
import math
import pickle
import re
import subprocess
import sys
import threading
import time
from urllib.parse import parse_qs, quote, unquote, urlsplit

import numpy as np
import pytest

import forebay as fb
from tests.servers import FILES, ODD_FILES, failure, load, read

pytest.importorskip("huggingface_hub")

REPO, TOKEN = "hf://datasets/ada/pets", "hf_secret"
LARGE = 1000  # The Hub sends files over this size from another host.


class Hub:
    def __init__(self, serve):
        self.commits, self.branches = {}, {}
        self.private = self.gated = False
        self.failures, self.signature = 0, 0
        self.resolved, self.downloads = [], []
        self.api_calls = []
        self.page = 1000
        self.quotas = {}  # For "api" or "resolvers": the requests allowed in each window.
        self.window = 2
        self.refused = 0
        self._windows = {}
        self._lock = threading.Lock()
        self.url, self._store = serve(self._answer), serve(self._download)

    def commit(self, files, branch="main"):
        name = hashlib.sha1(repr(files).encode()).hexdigest()
        self.commits[name], self.branches[branch] = files, name
        return name

    def _wait_for(self, kind):
        """Count a request, and give the seconds left in the window if it is one too many."""
        with self._lock:
            end, used = self._windows.get(kind, (0, 0))
            if time.monotonic() >= end:
                end = time.monotonic() + self.window
                used = 0
            self._windows[kind] = (end, used + 1)
            if used < self.quotas.get(kind, math.inf):
                return None
            self.refused += 1
            return math.ceil(end - time.monotonic())

    def _answer(self, request):
        kind = "api" if "/api/" in request.path else "resolvers"
        if (seconds := self._wait_for(kind)) is not None:
            return request.reply({}, 429, {"RateLimit": f'"{kind}";r=0;t={seconds}'})
        if kind == "api":
            self.api_calls.append(request.path)
        signed = request.headers.get("Authorization") == f"Bearer {TOKEN}"
        pattern = r"(?:/api)?/datasets/ada/pets(?:/([\w-]+)/([^/]+)/?(.*))?"
        match = re.fullmatch(pattern, urlsplit(request.path).path)
        if not match or (self.private and not signed):
            return request.reply({}, 401, {"X-Error-Code": "RepoNotFound"})
        action, revision, path = (unquote(part or "") for part in match.groups())
        commit = self.branches.get(revision or "main", revision)
        if (files := self.commits.get(commit)) is None:
            return request.reply({}, 404, {"X-Error-Code": "RevisionNotFound"})
        folders = {name[:at] for name in files for at, char in enumerate(name) if char == "/"}
        described = {name: {"type": "directory", "path": name, "oid": "0"} for name in folders}
        for name, data in files.items():
            oid = hashlib.sha1(data).hexdigest()
            described[name] = {"type": "file", "path": name, "size": len(data), "oid": oid}
        if action == "tree":
            if path and path not in folders:
                return request.reply({}, 404, {"X-Error-Code": "EntryNotFound"})
            deep = "recursive=true" in request.path.lower()
            inside = rf"{re.escape(path)}{'/' * bool(path)}{'.*' if deep else '[^/]*'}"
            items = [v for k, v in sorted(described.items()) if re.fullmatch(inside, k)]
            address, _, cursor = request.path.partition("&cursor=")
            stop = int(cursor or 0) + self.page
            link = f'<{self.url}{address}&cursor={stop}>; rel="next"' if items[stop:] else None
            request.reply(json.dumps(items[stop - self.page : stop]), headers={"Link": link})
        elif action == "paths-info":
            names = parse_qs(request.body.decode())["paths"]
            request.reply(json.dumps([described[name] for name in names if name in described]))
        elif action != "resolve":
            request.reply({"id": "ada/pets", "sha": commit})
        elif self.gated and not signed:
            request.reply({}, 403, {"X-Error-Code": "GatedRepo"})
        elif request.command == "HEAD":
            request.reply(b"", 200 if path in files else 404, {"X-Repo-Commit": commit})
        else:
            self.resolved.append(path)
            if len(files[path]) <= LARGE:
                return self._send(request, files[path])
            link = f"{self._store}/{commit}/{quote(path)}?{self.signature}"
            request.reply(b"", 302, {"Location": link})

    def _download(self, request):
        self.downloads.append(request.headers)
        commit, path, signature = re.fullmatch(r"/(\w+)/(.*)\?(\d+)", request.path).groups()
        if int(signature) != self.signature:
            return request.reply(b"", 403)
        if self.failures:
            self.failures -= 1
            return request.reply(b"", 503)
        self._send(request, self.commits[commit][unquote(path)])

    def _send(self, request, data):
        start, last = map(int, re.findall(r"\d+", request.headers["Range"]))
        request.reply(data[start : last + 1], 206)


@pytest.fixture
def hub(serve, monkeypatch):
    hub = Hub(serve)
    monkeypatch.setenv("HF_ENDPOINT", hub.url)
    monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
    monkeypatch.delenv("HF_TOKEN", raising=False)
    return hub


def test_a_repository_a_folder_a_file_and_a_glob_are_sources(hub):
    hub.commit(FILES | ODD_FILES | {".gitattributes": b"hidden"})
    assert read(REPO) == FILES | ODD_FILES
    assert read(f"{REPO}/sub") == {"b.bin": FILES["sub/b.bin"]}
    assert read(f"{REPO}/a.txt") == {"a.txt": b"first"}
    assert read(f"{REPO}/*/*.bin") == {"sub/b.bin": FILES["sub/b.bin"]}


def test_a_branch_or_a_commit_can_be_named(hub):
    old = hub.commit({"d/a": b"old"})
    hub.commit({"d/a": b"new"})
    hub.commit({"d/a": b"converted"}, "refs/convert/parquet")
    assert read(f"{REPO}/d") == {"a": b"new"}
    assert read(f"{REPO}@{old}/d") == {"a": b"old"}
    assert read(f"{REPO}@refs/convert/parquet/d") == {"a": b"converted"}


def test_a_running_dataset_keeps_its_commit_and_a_new_one_fetches_only_what_changed(hub):
    hub.commit({"a": b"old", "b": b"same"})
    dataset = fb.read_files(REPO)
    assert len(dataset) == 2
    hub.commit({"a": b"new", "b": b"same"})
    assert load(dataset) == {"a": b"old", "b": b"same"}
    assert read(REPO) == {"a": b"new", "b": b"same"}
    assert sorted(hub.resolved) == ["a", "a", "b"]


def test_ranges_of_a_file_ask_the_hub_once_until_the_link_expires(hub):
    np.save(file := io.BytesIO(), np.arange(3_000_000))
    hub.commit({"rows.npy": file.getvalue()})
    dataset = fb.read_numpy(REPO)
    assert [dataset[at]["data"] for at in (0, 1_500_000)] == [0, 1_500_000]
    assert len(hub.downloads) > len(hub.resolved) == 1
    hub.signature += 1
    assert dataset[2_999_999]["data"] == 2_999_999
    assert len(hub.resolved) == 2


def test_a_busy_store_is_asked_again(hub):
    hub.commit(FILES)
    hub.failures = 3
    assert read(REPO) == FILES
    assert not hub.failures


def test_a_token_opens_a_private_repository_and_goes_to_the_hub_alone(hub, monkeypatch):
    hub.commit(FILES)
    hub.private = True
    assert "does not exist, or is private" in failure(REPO)
    assert "hf_wrong" not in failure(REPO, token="hf_wrong")
    assert read(REPO, token=TOKEN) == FILES
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    assert read(REPO) == FILES
    assert hub.downloads and not any("Authorization" in headers for headers in hub.downloads)


def test_the_users_headers_go_to_the_hub_alone(hub):
    hub.commit(FILES)
    hub.private = True
    assert read(REPO, headers={"Authorization": f"Bearer {TOKEN}"}) == FILES
    assert hub.downloads and not any("Authorization" in headers for headers in hub.downloads)


def test_an_excluded_host_skips_the_proxy_and_timeouts_take_units(hub):
    hub.commit(FILES)
    options = {"proxy_url": "http://127.0.0.1:9", "proxy_excludes": "127.0.0.1"}
    assert read(REPO, connect_timeout="9500ms", read_timeout="1m", **options) == FILES


def test_mistakes_name_the_url_and_the_fix(hub):
    hub.commit(FILES)
    assert f"found no file at {REPO}/typo" in failure(f"{REPO}/typo")
    assert "hf://datasets/OWNER/NAME" in failure("hf://ada/pets")
    assert "revision does not exist" in failure(f"{REPO}@typo")
    assert "Did you mean 'token'?" in failure(REPO, tokens=TOKEN)
    hub.gated = True
    assert "accept its terms" in failure(f"{REPO}/a.txt")


def numbered(count, folders=1):
    return {f"d/{at % folders}/{at:03}": str(at).encode() for at in range(count)}


def test_a_listing_of_many_pages_is_whole(hub):
    hub.commit(numbered(50, folders=3) | {"d2/other": b""})
    hub.page = 7
    assert read(f"{REPO}/d") == {name[2:]: data for name, data in numbered(50, 3).items()}


def test_a_spent_quota_is_waited_for_without_more_requests_and_the_wait_is_announced(hub):
    hub.commit(numbered(300))
    hub.quotas = {"resolvers": 150}
    hub.window = 4
    program = f"from tests.servers import read; print(len(read({REPO!r})))"
    run = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert run.stdout.split() == ["300"], run.stderr
    assert hub.refused <= 2 * 64  # Those in flight when each window's quota ran out.
    assert bool(hub.refused) == ("rate limit on downloads" in run.stderr)


def test_a_listing_goes_on_where_the_limit_on_api_calls_stopped_it(hub):
    hub.commit(numbered(40))
    hub.page = 10
    hub.quotas = {"api": 4}
    assert read(REPO) == numbered(40)
    assert len(hub.api_calls) == len(set(hub.api_calls))


def test_a_limit_that_does_not_lift_is_an_error(hub):
    hub.commit(FILES)
    hub.quotas = {"resolvers": 0}
    hub.window = 86400
    assert "rate limit does not lift" in failure(REPO)


@pytest.mark.parametrize("ending", ["", ".txt"])
def test_a_brace_pattern_costs_a_few_api_calls(hub, ending):
    hub.commit({f"d/{at:03}{ending}": b"x" for at in range(100)})
    assert len(read(f"{REPO}/d/{{000..099}}{ending}")) == 100
    assert len(hub.api_calls) <= 5
    assert "d/100" in failure(f"{REPO}/d/{{000..100}}{ending}")


def test_files_that_another_process_listed_cost_a_few_api_calls(hub):
    hub.commit(numbered(100, folders=50))
    dataset = fb.read_files(REPO)
    assert len(dataset) == 100
    hub.api_calls.clear()
    program = (
        "import pickle, sys; from tests.servers import load\n"
        "print(len(load(pickle.load(sys.stdin.buffer))))"
    )
    run = subprocess.run(
        [sys.executable, "-c", program], input=pickle.dumps(dataset), capture_output=True
    )
    assert run.stdout.split() == [b"100"], run.stderr
    assert len(hub.api_calls) <= 6


def test_open_sees_each_new_commit_and_an_open_file_keeps_its_own(hub):
    hub.commit({"a.txt": b"old", "b.txt": b"old b"})
    assert fb.open(f"{REPO}/a.txt").read() == b"old"
    held = fb.open(f"{REPO}/b.txt")
    hub.commit({"a.txt": b"new", "b.txt": b"new b", "c.txt": b"added"})
    assert fb.open(f"{REPO}/a.txt").read() == b"new"
    assert fb.open(f"{REPO}/c.txt").read() == b"added"
    assert held.read() == b"old b"
    hub.commit({"c.txt": b"added"})
    with pytest.raises(FileNotFoundError):
        fb.open(f"{REPO}/a.txt")


def test_opening_many_files_costs_a_few_api_calls(hub):
    hub.commit(files := numbered(30))
    assert {name: fb.open(f"{REPO}/{name}").read() for name in files} == files
    assert len(hub.api_calls) <= 5


def test_every_request_goes_through_the_proxy(hub, serve):
    hub.commit(FILES)

    def proxy(request):
        request.path = request.path.removeprefix("http://127.0.0.1:9")
        (hub._download if re.search(r"\?\d+$", request.path) else hub._answer)(request)

    hub._store = "http://127.0.0.1:9"
    options = {"endpoint": "http://127.0.0.1:9", "proxy_url": serve(proxy)}
    assert read(REPO, **options) == FILES
    assert read(f"{REPO}/a.txt", **options) == {"a.txt": b"first"}


def test_verify_decides_which_mirror_is_trusted(hub, serve, tls):
    hub.commit({"a.txt": b"first"})
    context, authority = tls
    mirror = serve(hub._answer, context)
    assert "certificate is not trusted" in failure(REPO, endpoint=mirror)
    assert read(REPO, endpoint=mirror, verify=authority) == {"a.txt": b"first"}


def test_a_bucket_on_the_hub_is_read_at_the_listed_versions(serve):
    files = {"d/a": b"1", "d/b": b"2", "d2/c": b"3"}

    def answer(request):
        action, _, path = urlsplit(request.path).path.partition("ada/pets")[2][1:].partition("/")
        path = unquote(path)
        described = {
            name: {"type": "file", "path": name, "size": len(data), "xetHash": data.hex()}
            for name, data in files.items()
        }
        if action == "resolve":
            return request.reply(files[path], headers={"X-Xet-Hash": files[path].hex()})
        if action == "paths-info":
            names = set(json.loads(request.body)["paths"]) & set(files)
        else:
            names = [name for name in files if name.startswith(path)]
        request.reply(json.dumps([described[name] for name in names]))

    url = "hf://buckets/ada/pets/d"
    options = {"endpoint": serve(answer)}
    dataset = fb.read_files(url, storage_options=options)
    assert len(dataset) == 2
    files["d/a"] = b"4"
    with pytest.raises(fb.SourceError, match="has changed"):
        load(dataset)
    assert read(url, **options) == {"a": b"4", "b": b"2"}
