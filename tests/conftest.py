"""Every test reaches loopback only, and has a home folder and a cache of its own."""

import os

import pytest

from tests.corpus import CORPUS

pytest_plugins = ["tests.servers"]

# Cloud clients with no keys ask a metadata address for some, and Ray asks three at every start.
OFFLINE = {
    "AWS_ACCESS_KEY_ID": "test",
    "AWS_SECRET_ACCESS_KEY": "test",
    "AWS_REGION": "us-east-1",
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_METADATA_ENDPOINT": "http://127.0.0.1:9",
    "IDENTITY_ENDPOINT": "http://127.0.0.1:9",
    "NO_GCE_CHECK": "true",
    "GCE_METADATA_HOST": "127.0.0.1:9",
    "GCE_METADATA_IP": "127.0.0.1:9",
    "GCE_METADATA_ROOT": "127.0.0.1:9",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "NO_ALBUMENTATIONS_UPDATE": "1",
    "DO_NOT_TRACK": "1",
    "HF_ENDPOINT": "http://127.0.0.1:9",
    "HF_HUB_DISABLE_TELEMETRY": "1",
}

for name in os.environ.keys() - {"FOREBAY_KERNEL"}:  # CI runs tests with the kernel and without.
    if name.startswith(("AWS_", "AZURE_", "GOOGLE_", "HF_", "FOREBAY_", "RANK", "WORLD_SIZE")):
        del os.environ[name]
os.environ.update(OFFLINE)


@pytest.fixture(autouse=True)
def home(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("home")
    (folder / "ray_bootstrap_config.yaml").write_text("{}")  # Only this stops Ray's probes.
    monkeypatch.setenv("HOME", str(folder))
    return folder


@pytest.fixture(autouse=True)
def cache_dir(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("FOREBAY_CACHE_DIR", str(folder))
    return folder


@pytest.fixture(scope="session")
def corpus():
    if not (CORPUS / "expected.json").exists():
        pytest.skip("no corpus of public test files: set TEST_CORPUS to its folder")
    return CORPUS
