"""The planted limits are so low that no machine is slow enough to hide them."""

import os

import pytest

from tests.cli.data import photos, picture, shards, tables
from tests.servers import write


@pytest.fixture
def doctor(forebay):
    return lambda source: forebay("doctor", source, "--seconds", "0.1", "--json").report


def test_a_distant_store_is_named(doctor, store, cache_dir):
    write(store.root / "b", {"a": b"1", "b": b"2"})
    store.set(latency_ms=600, jitter=0)
    report = doctor("s3://b")
    assert report["latency_seconds"] >= 0.6
    assert report["first_epoch"]["limit"] == "distance"
    assert "region" in report["advice"][0]
    assert not list(cache_dir.iterdir())


@pytest.mark.parametrize(
    ("size", "files", "limit"), [(100, 200, "tiny files"), (200_000, 4, "bandwidth")]
)
def test_a_near_store_is_limited_by_requests_or_by_bytes(
    doctor, store, monkeypatch, size, files, limit
):
    monkeypatch.setattr("forebay.cli.doctor.DISTANT_S", 10)  # A busy machine adds latency.
    write(store.root / "b", {str(number): os.urandom(size) for number in range(files)})
    store.set(total_mbps=size * files / 1e6)
    report = doctor("s3://b")
    assert report["first_epoch"]["limit"] == limit
    assert report["read_bytes_per_second"] <= size * files
    assert report["later_epochs"]["limit"] == "cores"


def test_a_small_cache_is_named(doctor, store, monkeypatch):
    write(store.root / "b", {str(number): os.urandom(100_000) for number in range(4)})
    monkeypatch.setenv("FOREBAY_CACHE_LIMIT", "200KB")
    store.set(total_mbps=0.4)
    report = doctor("s3://b")
    later, fetched = report["later_epochs"], report["read_bytes_per_second"] / 100_000
    assert later["limit"] == "small cache"
    assert later["samples_per_second"] == pytest.approx(2 * fetched)
    assert "FOREBAY_CACHE_LIMIT" in report["advice"][1]


def test_a_cache_that_cannot_be_written_is_named(doctor, tmp_path, monkeypatch):
    tables(tmp_path / "data", "csv")
    monkeypatch.setenv("FOREBAY_CACHE_DIR", str(tmp_path / "data/0.csv"))
    report = doctor(tmp_path / "data")
    assert report["samples"] == 300
    assert any("cannot be written" in advice for advice in report["advice"])


@pytest.mark.parametrize("make", [photos, shards])
def test_images_are_decoded_for_the_measurement(forebay, tmp_path, make):
    out = forebay("doctor", make(tmp_path), "--seconds", "0.1").out
    assert "224-pixel random crops" in out
    assert "Later epochs: about" in out


def test_large_images_are_limited_by_the_cores(doctor, tmp_path):
    write(tmp_path, {f"{number}.png": picture("red", (2000, 2000)) for number in range(8)})
    report = doctor(tmp_path)
    assert report["later_epochs"]["limit"] == "cores"
    assert report["cache_bytes_needed"] == 0
