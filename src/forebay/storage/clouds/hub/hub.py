"""The Hugging Face Hub. A repository is read at the commit that was current when it was listed.

A file's version is its hash, so a new commit costs only the files that it changed. Requests do not
go through huggingface_hub, whose one HTTP client for the process cannot take a dataset's options.
"""

from __future__ import annotations

import asyncio
import os
import re
import threading
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, TypeVar
from urllib.parse import quote, unquote

from forebay._extras import require
from forebay._kept import Kept
from forebay.storage.clouds.common.base import FileVersion, check_version
from forebay.storage.clouds.common.blocking import BlockingCloud
from forebay.storage.clouds.common.http import THREADS
from forebay.storage.clouds.common.logins import Login
from forebay.storage.clouds.common.options import checked_endpoint, normalize, take_client_options
from forebay.storage.clouds.hub.client import HubClient, Throttled
from forebay.storage.clouds.hub.tree import HubTree
from forebay.storage.faults import Fault, FaultKind

T = TypeVar("T")

KEPT_LINKS = 4096
LONGEST_WAIT_SECONDS = 1800  # For a rate limit: six of the Hub's windows.
_COMMIT = re.compile(r"[0-9a-f]{40}")
_ADDRESS = re.compile(
    r"(?:(models|datasets|spaces|kernels|buckets)/)?+([\w.-]+/[\w.-]+)"
    r"(?:@(refs/convert/[\w.-]+|refs/pr/\d+|[^/]+))?(?:/(.*))?",
    re.DOTALL,
)


class HubAddress(NamedTuple):
    """The parts of an `hf://` URL. `repository` is like "datasets/OWNER/NAME"."""

    repository: str
    revision: str
    path: str

    @property
    def in_bucket(self) -> bool:
        return self.repository.startswith("buckets/")


class Hub(BlockingCloud):
    """The Hub's repositories under one prefix, such as `datasets`.

    With the option `follow_commits`, each look-up is at the commit that is current then.
    """

    how_to_sign_in = (
        'Run `hf auth login`, set HF_TOKEN, or pass storage_options={"token": ...}. '
        "If the repository is gated, accept its terms on the Hub."
    )

    def __init__(self, bucket: str, given: Mapping[str, Any]) -> None:
        library = require("huggingface_hub", "hf", "hf://")
        options = normalize(given, ("endpoint", "token", "follow_commits"), {})
        endpoint = options.get("endpoint") or os.environ.get("HF_ENDPOINT") or "huggingface.co"
        token = options.get("token", True)
        token = (library.get_token() if token is True else token) or ""
        self._pool = ThreadPoolExecutor(THREADS, "forebay-hub")
        self.endpoint = checked_endpoint(endpoint)
        self.bucket = bucket
        self.logins = [Login("your token" if token else "no token")]
        self._client = HubClient(self.endpoint, token, take_client_options(options))
        self._follows = options.get("follow_commits", False)
        self._lock = threading.Lock()
        self._trees: dict[tuple[str, str], HubTree] = {}  # By repository and revision.
        # The commit of each file that was looked up, since it may still be open.
        self._commits: dict[FileVersion, str | None] = {}
        # Where downloads were redirected to. A request to such a link counts towards no limit.
        self._links = Kept(most_items=KEPT_LINKS)

    async def _run(self, function: Callable[..., T], *arguments: Any) -> T:
        """Wait for rate limits here, where the wait holds no thread and can be cancelled."""
        deadline = time.monotonic() + LONGEST_WAIT_SECONDS
        while True:
            try:
                return await super()._run(function, *arguments)
            except Throttled as limit:
                if limit.until > deadline:
                    raise
                await asyncio.sleep(limit.until - time.monotonic())

    def _head(self, key: str) -> FileVersion:
        address = self._address(key)
        tree = self._tree(address, renew=self._follows)
        entry = tree.existing(address.path)._replace(key=key)
        self._commits[entry] = tree.commit
        return entry

    def _find(self, prefix: str) -> list[FileVersion]:
        address = self._address(prefix)
        return [
            FileVersion(
                f"{prefix}/{path.removeprefix(address.path).lstrip('/')}".lstrip("/"), size, version
            )
            for path, size, version in self._tree(address).files_in(address.path)
        ]

    def _read(self, entry: FileVersion, start: int, stop: int) -> bytes:
        headers = {"Accept-Encoding": "identity", "Range": f"bytes={start}-{stop - 1}"}
        reply = None
        if link := self._links.get(entry):
            try:
                _, reply, _ = self._client.follow(link, headers)
            except Fault:  # The link has expired.
                self._links.put(entry, None)
        if reply is None:
            address = self._address(entry.key)
            url = self._download_url(address, self._commit_with(address, entry))
            link, reply, seen = self._client.follow(url, headers)
            if address.in_bucket and seen.get("x-xet-hash") != entry.version:
                bucket_now = HubTree(self._client, address.repository, None)
                check_version(entry, bucket_now.existing(address.path))
            elif stop - start < entry.size:
                self._links.put(entry, link)
        return reply.data if reply.status == 206 else reply.data[start:stop]

    def _commit_with(self, address: HubAddress, entry: FileVersion) -> str | None:
        """A commit that holds this version. Another process may have listed an earlier one."""
        if address.in_bucket:
            return None
        if commit := self._commits.get(entry):
            return commit
        tree = self._tree(address)
        check_version(entry, tree.existing(address.path))
        return tree.commit

    def _address(self, key: str) -> HubAddress:
        match = _ADDRESS.fullmatch(f"{self.bucket}/{key}".rstrip("/"))
        if match is None:
            raise self._no_repository()
        kind, name, revision, path = match.groups()
        return HubAddress(f"{kind or 'models'}/{name}", unquote(revision or "main"), path or "")

    def _download_url(self, address: HubAddress, revision: str | None) -> str:
        root = f"{self.endpoint}/{address.repository.removeprefix('models/')}/resolve"
        if revision is None:
            return f"{root}/{quote(address.path, safe='')}"
        return f"{root}/{quote(revision, safe='')}/{quote(address.path)}"

    def _tree(self, address: HubAddress, renew: bool = False) -> HubTree:
        name = (address.repository, address.revision)
        with self._lock:
            if name not in self._trees:
                self._trees[name] = HubTree(self._client, address.repository, self._commit(address))
                return self._trees[name]
            tree = self._trees[name]
        if renew and not _COMMIT.fullmatch(address.revision):
            commit = None if address.in_bucket else self._commit_cheaply(address)
            if commit is None or commit != tree.commit:
                tree = HubTree(self._client, address.repository, commit)
                self._trees[name] = tree
        return tree

    def _commit(self, address: HubAddress) -> str | None:
        """The revision's commit now. A bucket has none, and is only checked to be there."""
        url = f"{self.endpoint}/api/{address.repository}"
        if not address.in_bucket:
            url += f"/revision/{quote(address.revision, safe='')}?expand=sha"
        try:
            found, _ = self._client.ask(url)
        except Fault as fault:
            # The Hub answers 401 to a stranger who asks for a repository that is not there.
            if fault.kind is FaultKind.MISSING or fault.status == 401:
                raise self._no_repository() from None
            raise
        return None if address.in_bucket else str(found["sha"])

    def _commit_cheaply(self, address: HubAddress) -> str | None:
        """As `_commit`, but from a HEAD of a download, since downloads have the larger quota."""
        with self._client.open("HEAD", self._download_url(address, address.revision), {}) as reply:
            reply.drain_conn()
        return reply.headers.get("X-Repo-Commit") or self._commit(address)

    def _no_repository(self) -> Fault:
        return Fault(
            "the repository or its revision does not exist, or is private",
            f"Write a dataset's URL as hf://datasets/OWNER/NAME. {self.how_to_sign_in}",
            FaultKind.NO_BUCKET,
        )
