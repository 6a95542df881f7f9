"""Each planted bottleneck is so much larger than the rest that a busy machine cannot hide it."""

import io
import json
import os
import pickle
import time
from collections import defaultdict
from itertools import pairwise
from types import SimpleNamespace
from urllib.request import urlopen

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

import forebay as fb
from tests.servers import write


def stats_of(dataset, batch_size=4, epochs=1, step=0.0, **options):
    with fb.Loader(
        dataset, batch_size, **{"output": "numpy", "num_workers": 0, **options}
    ) as loader:
        for _ in range(epochs):
            for _ in loader:
                time.sleep(step)
    return loader.stats()


def bucket(store, files=8, size=1000):
    """Listed already, so that the wait for that is not the loader's."""
    write(store.root / "b", {f"{number:03}": os.urandom(size) for number in range(files)})
    dataset = fb.read_files("s3://b")
    assert len(dataset) == files
    return dataset


def slowly(sample):
    time.sleep(0.1)
    return sample


def assert_names(stats, bottleneck, words):
    assert stats.bottleneck == bottleneck, str(stats)
    assert words in stats.advice
    assert str(stats).endswith(f"\n{stats.advice}")


def test_a_wait_that_was_mostly_for_starting_is_called_that():
    stats = stats_of(fb.from_sequence(range(4)).map(slowly))
    stats.update(startup_seconds=0, listing_seconds=0)
    assert stats.advice.startswith("Your own functions are the limit")
    stats.update(startup_seconds=1000, wait_seconds=1000 + stats["wait_seconds"])
    assert stats.advice.startswith("Most of the wait was for starting")


def test_a_slow_listing_is_named(store, serve, monkeypatch):
    def slow_lists(request):
        time.sleep(2 * ("list-type" in request.path))
        request.forward(store.url)

    write(store.root, {"b/a": "1", "b/b": "2"})
    monkeypatch.setenv("AWS_ENDPOINT_URL", serve(slow_lists))
    stats = stats_of(fb.read_files("s3://b"))
    assert_names(stats, "listing", "forebay index")
    assert stats["listing_seconds"] > 1.9


@pytest.mark.parametrize("workers", [0, 1])
def test_a_slow_network_is_named(store, workers):
    dataset = bucket(store).map(lambda sample: sample["path"])
    with fb.Loader(dataset, 4, output="numpy", num_workers=workers) as loader:
        store.set(latency_ms=100, conn_mbps=0.001 / (1 + 3 * workers))  # Outlasts a worker's start.
        list(loader)
    assert_names(loader.stats(), "network", "forebay warm")


@pytest.mark.parametrize("workers", [0, None])
def test_a_slow_network_under_a_table_is_named(store, workers):
    (store.root / "b").mkdir()
    pq.write_table(pa.table({"x": np.random.rand(100_000)}), store.root / "b/a.parquet")
    dataset = fb.read_parquet("s3://b")
    assert len(dataset) == 100_000
    store.set(latency_ms=1500, jitter=0)
    assert_names(stats_of(dataset, 50_000, num_workers=workers), "network", "forebay warm")


def test_a_store_that_refuses_requests_is_named(store):
    dataset = bucket(store, files=32)
    store.set(latency_ms=300, throttle=0.4)
    assert_names(stats_of(dataset), "retries", "refusing")


def test_a_small_cache_is_named(store, monkeypatch):
    monkeypatch.setenv("FOREBAY_CACHE_LIMIT", "3KB")
    dataset = bucket(store)
    store.set(latency_ms=1000, jitter=0)
    assert_names(stats_of(dataset), "cache", "FOREBAY_CACHE_LIMIT")


@pytest.mark.parametrize("workers", [0, 1])
def test_slow_decoding_is_named(tmp_path, workers):
    Image.new("RGB", (3000, 3000)).save(png := io.BytesIO(), "PNG")
    write(tmp_path, {f"{number}.png": png.getvalue() for number in range(8)})
    dataset = fb.read_images(tmp_path, transform=fb.Resize((8, 8)))
    assert len(dataset) == 8
    assert_names(stats_of(dataset, num_workers=workers), "decoding", "fb.Resize")


@pytest.mark.parametrize("workers", [0, 1])
def test_a_slow_function_is_named(workers):
    stats = stats_of(fb.from_sequence(range(12)).map(slowly), num_workers=workers)
    assert_names(stats, "function", "Your own functions")
    assert ("num_workers=0" in stats.advice) == (workers == 0)
    assert stats["function_seconds"] > 0.6


@pytest.mark.parametrize("workers", [0, 1])
def test_a_function_that_waits_for_a_server_is_told_from_one_that_computes(store, workers):
    write(store.root / "b", {"a": b"a"})
    store.set(latency_ms=200)
    url = f"{store.url}/b/a"

    def download(sample):
        with urlopen(url) as reply:
            return len(reply.read())

    def compute(sample):
        until = time.thread_time() + 0.2
        while time.thread_time() < until:
            pass
        return sample

    waiting = stats_of(fb.from_sequence(range(6)).map(download), 1, num_workers=workers)
    assert_names(waiting, "function", "the network")
    assert "CPUs" not in waiting.advice
    busy = stats_of(fb.from_sequence(range(6)).map(compute), 1, num_workers=workers)
    assert_names(busy, "function", "call them less")


def test_a_slow_transfer_is_named():
    import torch

    class Heavy(torch.Tensor):
        def to(self, device):
            return slowly(self)

    def collate(samples):
        return torch.tensor(samples).as_subclass(Heavy)

    stats = stats_of(range(10), 1, output="torch", device="cpu", collate_fn=collate)
    assert_names(stats, "transfer", "uint8")
    assert stats["transfer_seconds"] >= 1


@pytest.mark.parametrize("slow", ["transfer", "function"])
def test_copying_ahead_as_to_a_gpu_hides_no_bottleneck(monkeypatch, slow):
    def unless_quick(stage):
        return slowly if stage == slow else lambda value: value

    gpu = SimpleNamespace(copies_ahead=True, send=unless_quick("transfer"), hand_over=lambda b: b)
    gpu.adopt_thread = lambda: None
    monkeypatch.setattr("forebay.loader.stream.Device", lambda name: gpu)
    dataset = fb.from_sequence(range(12)).map(unless_quick("function"))
    stats = stats_of(dataset, 1, output="torch", device="cuda", collate_fn=list, num_workers=1)
    assert stats.bottleneck == slow, str(stats)


def test_a_loader_that_keeps_up_says_so_although_its_workers_were_slow_to_start():
    class SlowToLoad:
        def __reduce__(self):
            return lambda: time.sleep(1) or abs, ()

        def __call__(self, sample):
            return sample

    dataset = fb.from_sequence(range(4)).map(SlowToLoad())
    stats = stats_of(dataset, 1, step=3.0, num_workers=1)
    assert stats["startup_seconds"] >= 1
    assert stats["training_seconds"] >= 12
    assert_names(stats, "training", "keeps up")


def test_the_waits_add_up_to_what_the_loop_felt():
    with fb.Loader(fb.from_sequence(range(8)).map(slowly), 2, output="numpy") as loader:
        started = time.perf_counter()
        for _ in loader:
            time.sleep(0.05)
        elapsed, stats = time.perf_counter() - started, loader.stats()
    assert 0.8 * elapsed < stats["wait_seconds"] + stats["training_seconds"] <= elapsed
    stages = ("startup", "listing", "fetching", "decoding", "function", "transfer")
    assert sum(stats[f"{stage}_seconds"] for stage in stages) == pytest.approx(
        stats["wait_seconds"]
    )


def test_stats_are_a_flat_dict_of_numbers_that_match_the_stores_own(store):
    dataset = bucket(store)
    store.reset()
    stats = stats_of(dataset, epochs=2)
    assert all(type(value) in (int, float) for value in stats.values())
    assert json.loads(json.dumps(stats)) == stats
    assert str(pickle.loads(pickle.dumps(stats))) == str(stats)
    assert (stats["batches"], stats["samples"], stats["cache_misses"]) == (4, 16, 8)
    assert (stats["requests"], stats["bytes_fetched"]) == (store.count("gets"), 8000)
    assert stats["cache_hits"] >= 8


def test_an_unused_loader_has_a_report():
    assert "No batch" in str(fb.Loader(range(4), 2).stats())


def test_skipped_samples_are_listed_with_their_reasons(tmp_path):
    Image.new("RGB", (8, 8)).save(tmp_path / "good.png")
    write(tmp_path, {"bad.png": "no image"})
    stats = stats_of(fb.read_images(tmp_path), epochs=2, on_error="skip")
    ((name, reason),) = stats.skipped_samples.items()
    assert (name, stats["skipped"]) == (str(tmp_path / "bad.png"), 2)
    assert "not an image" in reason
    assert reason in str(stats)


def test_the_trace_has_a_track_for_the_loop_and_for_each_worker(tmp_path):
    stats = stats_of(fb.from_sequence(range(8)).map(slowly), 1, num_workers=2)
    stats.write_trace(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    names = {each["tid"]: each["args"]["name"] for each in events if each["name"] == "thread_name"}
    tracks = defaultdict(list)
    for event in events:
        if event["ph"] == "X":
            tracks[names[event["tid"]]].append(event)
    for track in tracks.values():
        assert all(a["ts"] + a["dur"] <= b["ts"] for a, b in pairwise(track))
    assert [event["name"] for event in tracks.pop("training loop")].count("step") == 8
    made = [event for track in tracks.values() for event in track]
    assert (len(tracks), len(made)) == (2, 8)
    assert all(event["name"] == "function" and event["dur"] >= 100_000 for event in made)
