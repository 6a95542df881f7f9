"""Every test reaches loopback only, and has a home folder and a cache of its own."""

import os
from pathlib import Path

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

# Every test is slow in the files whose paths begin so. Most start clusters, ranks or compilers,
# wait through planted faults, or draw many thousands of samples. Other files mark their slow ones.
SLOW = (
    *("chaos/", "cli/", "gpu/", "integrations/", "ranks/", "share/"),
    *("test_docs", "test_shards_example", "test_slides_example"),
    *("blocks/test_streaming", "cache/test_limits", "cache/test_sharing"),
    *("formats/columnar/test_labels", "formats/test_mapped_files"),
    *("kernel/test_builds", "kernel/test_install"),
    *("language/test_guides", "language/test_pack", "language/test_tokenize"),
    *("loader/test_imports", "loader/test_stats", "loader/test_workers"),
    *("steps/test_cached_functions", "steps/test_own_generators"),
    *("storage/test_faults", "storage/test_hub", "storage/test_s3", "storage/test_secrets"),
    *("transforms/test_distributions", "transforms/test_pixels"),
)


def pytest_itemcollected(item):
    if item.path.relative_to(Path(__file__).parent).as_posix().startswith(SLOW):
        item.add_marker("slow")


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
