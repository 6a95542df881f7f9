"""Fixtures that start real servers on loopback."""

import json
from urllib.parse import urlencode
from urllib.request import urlopen

import pytest

from forebay.cli.slowstore import serving


class SlowStore:
    """A running slow store. Each folder in `root` is a bucket."""

    def __init__(self, root, url):
        self.root, self.url = root, url

    def set(self, **network):
        """Change the latency or the faults, and return the settings and the counters."""
        with urlopen(f"{self.url}/_set?{urlencode(network)}") as reply:
            return json.load(reply)

    def count(self, name):
        return self.set().get(name, 0)

    def reset(self):
        urlopen(f"{self.url}/_reset").close()


@pytest.fixture
def store(tmp_path_factory, monkeypatch):
    """A slow store with 2 ms of latency, which `s3://` and `gs://` URLs reach."""
    root = tmp_path_factory.mktemp("store")
    with serving(root, latency_ms=2) as url:
        monkeypatch.setenv("AWS_ENDPOINT_URL", url)
        monkeypatch.setenv("STORAGE_EMULATOR_HOST", url)
        yield SlowStore(root, url)
