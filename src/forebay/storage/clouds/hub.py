"""The Hugging Face Hub. A repository is read at the commit that was current when it was listed.

A file's version is its hash, so a new commit costs only the files that it changed.
"""

from __future__ import annotations

import os
import threading
from collections.abc import Mapping
from typing import Any
from urllib.parse import urljoin

from forebay._extras import require
from forebay.storage.clouds.base import Entry, Fixed, Login, check_version
from forebay.storage.clouds.filesystems import FileSystem
from forebay.storage.clouds.http import THREADS, Client
from forebay.storage.clouds.options import checked_endpoint, normalize, take_client_options
from forebay.storage.faults import Fault, Kind, from_reply

MOST_REDIRECTS = 5
KEPT_LINKS = 4096


class Hub(FileSystem):
    how_to_sign_in = (
        'Run `hf auth login`, set HF_TOKEN, or pass storage_options={"token": ...}. '
        "If the repository is gated, accept its terms on the Hub."
    )
    threads = THREADS

    def __init__(self, bucket: str, given: Mapping[str, Any]) -> None:
        self._hub = require("huggingface_hub", "hf", "hf://")
        options = normalize(given, ("endpoint", "token"), {})
        endpoint = options.get("endpoint") or os.environ.get("HF_ENDPOINT") or "huggingface.co"
        token = options.get("token", True)
        token = (self._hub.get_token() if token is True else token) or False
        settings: dict[str, Any] = {"endpoint": checked_endpoint(endpoint), "token": token}
        super().__init__("hf", bucket, settings)
        self.endpoint, self.bucket = settings["endpoint"], bucket
        self.logins = [Login("your token" if token else "no token", None, Fixed())]
        self._api = self._hub.HfApi(**settings)
        self._system = self._hub.HfFileSystem(**settings, skip_instance_cache=True)
        self._client = Client(self.endpoint, take_client_options(options))
        self._signed = {"Authorization": f"Bearer {token}"} if token else {}
        self._lock = threading.Lock()
        self._commits: dict[tuple[str, str, str], str] = {}
        self._seen: dict[str, Entry] = {}  # At those commits.
        self._links: dict[str, str] = {}

    def identity(self, key: str) -> str:
        return f"{self.endpoint}/{self.bucket}/{key}"

    def _resolve(self, key: str) -> tuple[Any, str | None]:
        """The key's parts, and its repository's commit. The Hub's buckets have none."""
        with self._lock:
            try:
                where = self._system.resolve_path(f"{self.bucket}/{key}".rstrip("/"))
            except FileNotFoundError:
                raise Fault(
                    Kind.NO_BUCKET,
                    "the repository or its revision does not exist, or is private",
                    f"Write a dataset's URL as hf://datasets/OWNER/NAME. {self.how_to_sign_in}",
                ) from None
            if not hasattr(where, "repo_id"):
                return where, None
            if (name := (where.repo_type, where.repo_id, where.revision)) not in self._commits:
                self._commits[name] = self._api.repo_info(
                    where.repo_id,
                    revision=where.revision,
                    repo_type=where.repo_type,
                    expand=["sha"],
                ).sha
            return where, self._commits[name]

    def _locate(self, key: str) -> tuple[Any, str]:
        where, commit = self._resolve(key)
        if commit is None:
            return super()._locate(key)
        kind = "" if where.repo_type == "model" else f"{where.repo_type}s/"
        return self._system, f"{kind}{where.repo_id}@{commit}/{where.path_in_repo}".rstrip("/")

    def _head(self, key: str) -> Entry:
        where, commit = self._resolve(key)
        if commit is None:
            return super()._head(key)
        if key not in self._seen:
            paths = [where.path_in_repo] if where.path_in_repo else []
            found = paths and self._api.get_paths_info(
                where.repo_id, paths, revision=commit, repo_type=where.repo_type
            )
            if not found or not hasattr(found[0], "blob_id"):  # A folder has none.
                raise FileNotFoundError
            self._seen[key] = Entry(key, found[0].size, found[0].blob_id)
        return self._seen[key]

    def _find(self, prefix: str) -> list[Entry]:
        entries = super()._find(prefix)
        self._seen.update((entry.key, entry) for entry in entries)
        return entries

    def _read(self, entry: Entry, start: int, stop: int) -> bytes:
        where, commit = self._resolve(entry.key)
        if commit is None:
            return super()._read(entry, start, stop)
        # After a restart of the fetcher the commit may be a later one.
        check_version(entry, *self._head(entry.key)[1:])
        if link := self._links.get(entry.key):
            try:
                return self._get(link, entry, start, stop)
            except Fault:  # It expires.
                self._links.pop(entry.key, None)
        url = self._hub.hf_hub_url(
            where.repo_id,
            where.path_in_repo,
            repo_type=where.repo_type,
            revision=commit,
            endpoint=self.endpoint,
        )
        return self._get(url, entry, start, stop)

    def _get(self, url: str, entry: Entry, start: int, stop: int) -> bytes:
        """Follow the Hub to its store. The link is kept, since the Hub limits its requests."""
        whole = stop - start == entry.size
        headers = {"Accept-Encoding": "identity", "Range": f"bytes={start}-{stop - 1}"}
        for _ in range(MOST_REDIRECTS):
            signed = self._signed if url.startswith(f"{self.endpoint}/") else {}
            with self._client.open("GET", url, headers | signed, redirect=False) as reply:
                if location := reply.get_redirect_location():
                    reply.drain_conn()
                    url = urljoin(url, location)
                    continue
                if reply.status not in (200, 206):
                    raise from_reply(reply.status)
                if len(self._links) >= KEPT_LINKS:
                    self._links.clear()
                if not whole:
                    self._links[entry.key] = url
                return reply.read() if reply.status == 206 else reply.read()[start:stop]
        raise Fault(Kind.OTHER, "the Hub redirects without end", "Check the endpoint.")
