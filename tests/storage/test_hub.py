"""`hf://` through the real huggingface_hub, against a mock of the Hub."""

import hashlib
import io
import json
import re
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
        self.url, self._store = serve(self._answer), serve(self._download)

    def commit(self, files, branch="main"):
        name = hashlib.sha1(repr(files).encode()).hexdigest()
        self.commits[name], self.branches[branch] = files, name
        return name

    def _answer(self, request):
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
            request.reply(json.dumps([v for k, v in described.items() if re.fullmatch(inside, k)]))
        elif action == "paths-info":
            names = parse_qs(request.body.decode())["paths"]
            request.reply(json.dumps([described[name] for name in names if name in described]))
        elif action != "resolve":
            request.reply({"id": "ada/pets", "sha": commit})
        elif self.gated and not signed:
            request.reply({}, 403, {"X-Error-Code": "GatedRepo"})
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


def test_mistakes_name_the_url_and_the_fix(hub):
    hub.commit(FILES)
    assert f"found no file at {REPO}/typo" in failure(f"{REPO}/typo")
    assert "hf://datasets/OWNER/NAME" in failure("hf://ada/pets")
    assert "revision does not exist" in failure(f"{REPO}@typo")
    assert "Did you mean 'token'?" in failure(REPO, tokens=TOKEN)
    hub.gated = True
    assert "accept its terms" in failure(f"{REPO}/a.txt")
