"""The files of one commit on the Hugging Face Hub, learned with few API calls."""

import json
import posixpath
import threading
from typing import Any
from urllib.parse import quote, urlencode

from forebay.storage.clouds.common.base import FileVersion
from forebay.storage.clouds.hub.client import HubClient
from forebay.storage.faults import Fault, FaultKind


class HubTree:
    """What is known so far of the files of a repository at one commit, or of a Hub bucket.

    `repository` is like "datasets/OWNER/NAME". A bucket has no commit. Pages that have arrived are
    kept when a later call fails.
    """

    def __init__(self, client: HubClient, repository: str, commit: str | None) -> None:
        self.commit = commit
        self._client = client
        self._api = f"{client.endpoint}/api/{repository}"
        self._at_commit = f"/{commit}" if commit else ""
        self._lock = threading.Lock()
        self._known: dict[str, FileVersion | None] = {
            "": None
        }  # None for a folder, or for nothing.
        self._next_pages: dict[str, str | None] = {}  # By folder. None once all have come.
        self._asked_folder: str | None = None  # The deepest folder above all look-ups so far.

    def file(self, path: str) -> FileVersion | None:
        """The file at `path`, or None.

        Each look-up after the first also lists a page, which may spare a thousand other look-ups.
        """
        if path in self._known:
            return self._known[path]
        with self._lock:
            if not self._is_settled(path):
                folder = posixpath.dirname(path).lstrip("/")
                if self._asked_folder is not None:
                    folder = posixpath.commonpath([folder, self._asked_folder])
                    self._list_page(folder)
                self._asked_folder = folder
            if not self._is_settled(path):
                self._look_up(path)
            return self._known.get(path)

    def existing(self, path: str) -> FileVersion:
        if file := self.file(path):
            return file
        raise FileNotFoundError

    def files_in(self, folder: str) -> list[FileVersion]:
        if self.file(folder):
            return []
        inside = f"{folder}/".lstrip("/")
        with self._lock:
            while not self._is_listed(inside):
                self._list_page(folder)
            return [file for file in self._known.values() if file and file.key.startswith(inside)]

    def _is_settled(self, path: str) -> bool:
        return path in self._known or self._is_listed(path)

    def _is_listed(self, path: str) -> bool:
        finished = (folder for folder, url in self._next_pages.items() if url is None)
        return any(path.startswith(f"{folder}/".lstrip("/")) for folder in finished)

    def _list_page(self, folder: str) -> None:
        first = f"{self._api}/tree{self._at_commit}/{quote(folder, safe='')}".rstrip("/")
        url = self._next_pages.get(folder, f"{first}?recursive=true")
        if url is None:
            return
        try:
            items, following = self._client.ask(url)
        except Fault as fault:
            if fault.kind is not FaultKind.MISSING or folder in self._next_pages:
                raise
            following = None
        else:
            self._remember(items)
        self._next_pages[folder] = following

    def _look_up(self, path: str) -> None:
        url = f"{self._api}/paths-info{self._at_commit}"
        if self.commit:
            form = urlencode({"paths": path})
            items, _ = self._client.ask(url, form, "application/x-www-form-urlencoded")
        else:
            items, _ = self._client.ask(url, json.dumps({"paths": [path]}), "application/json")
        self._remember(items)
        self._known.setdefault(path, None)

    def _remember(self, items: list[dict[str, Any]]) -> None:
        version = "oid" if self.commit else "xetHash"
        for item in items:
            is_file = item["type"] == "file"
            path = item["path"]
            self._known[path] = FileVersion(path, item["size"], item[version]) if is_file else None
