"""On one real cluster: a head with no CPUs and two nodes of two, each with a cache of its own.

The nodes share a disk and an address, so what was read over the wire is asked of the server.
"""

import io
import multiprocessing
import os
import pickle
import random
import re
import shutil
import signal
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import ray
import torchvision
from PIL import Image
from ray import tune
from ray.cluster_utils import Cluster

import forebay as fb
import forebay.ray
from tests.servers import free_port, write
from tests.share.helpers import FOREBAY, Share, write_zip

NODES = ("one", "two")
FILES = {f"{n % 4}/{n:03}.bin": random.Random(n).randbytes(20_000) for n in range(96)}
SIZE = sum(map(len, FILES.values()))
EXAMPLES = Path(__file__).parents[2] / "examples"

ray.cloudpickle.register_pickle_by_value(sys.modules[__name__])


@pytest.fixture(scope="module", autouse=True)
def home(tmp_path_factory):
    """One for the module, set before the cluster starts: Ray keeps its token there too."""
    folder = tmp_path_factory.mktemp("home")
    (folder / "ray_bootstrap_config.yaml").write_text("{}")  # Only this stops Ray's probes.
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HOME", str(folder))
        yield folder


@pytest.fixture(scope="module", autouse=True)
def cluster(home):
    def node(name, cpus):
        settings = {"num_cpus": cpus, "resources": {name: 100}, "object_store_memory": 10**8}
        return settings | {"env_vars": {"FOREBAY_CACHE_DIR": str(home / name)}}

    short = tempfile.mkdtemp(prefix="ray")  # The path of a socket has at most 107 bytes.
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RAY_TMPDIR", short)
        nodes = Cluster(True, head_node_args=node("head", 0) | {"include_dashboard": False})
        try:
            for name in NODES:
                nodes.add_node(**node(name, 2))
            patch.setenv("RAY_ADDRESS", nodes.address)
            ray.init(address=nodes.address)
            yield SimpleNamespace(cache=lambda name: home / name)
        finally:
            ray.shutdown()
            nodes.shutdown()
            shutil.rmtree(short, ignore_errors=True)


@pytest.fixture(scope="module")
def shared(tmp_path_factory, cluster):
    """One share for the tests, which each write a folder of their own in it."""
    folder = tmp_path_factory.mktemp("shared")
    share = Share(forebay.ray.share(folder))
    share.folder = folder
    return share


def on(node, function, *arguments):
    task = ray.remote(num_cpus=0, resources={node: 1})(lambda: function(*arguments))
    return ray.get(task.remote(), timeout=120)


def contents(dataset):
    return {sample["path"]: sample["bytes"] for sample in dataset}


def run(*command):
    done = subprocess.run(command, capture_output=True, text=True, timeout=200)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout + done.stderr


def test_each_node_fetches_a_byte_once_and_the_serving_node_reads_in_place(shared, cluster):
    write(shared.folder / "once", FILES)
    dataset, before = fb.read_files(f"{shared.url}/once"), shared.sent
    assert contents(dataset) == on("head", contents, dataset) == FILES
    assert on("head", fb.local_path, f"{shared.url}/once") == str(shared.folder / "once")
    assert shared.sent == before and len(pickle.dumps(dataset)) < 4000
    for fetched, node in enumerate(NODES, 1):
        for _ in range(2):
            assert on(node, contents, dataset) == FILES
            assert shared.sent - before == fetched * SIZE
        path = Path(on(node, fb.local_path, f"{shared.url}/once/0/000.bin"))
        assert path.is_relative_to(cluster.cache(node)) and path.read_bytes() == FILES["0/000.bin"]


class OwnDataset:
    def __init__(self, url):
        self.url, self.names = url, list(FILES)

    def __len__(self):
        return len(self.names)

    def __getitem__(self, index):
        with fb.open(f"{self.url}/{self.names[index]}") as file:
            return {"bytes": file.read()}


def test_a_users_own_dataset_opens_shared_files_in_any_kind_of_worker(shared):
    def read_in_workers(dataset):
        with fb.Loader(dataset, len(dataset), num_workers=1, output="numpy") as loader:
            found = next(iter(loader))["bytes"]
        ours, theirs = multiprocessing.Pipe()
        fork = multiprocessing.get_context("fork").Process
        fork(target=lambda: theirs.send(dataset[0]["bytes"]), daemon=True).start()
        return found, ours.poll(60) and ours.recv()

    write(shared.folder / "own", FILES)
    dataset, before = OwnDataset(f"{shared.url}/own"), shared.sent
    for node, sent in (("head", 0), ("one", SIZE)):
        assert on(node, read_in_workers, dataset) == ([*FILES.values()], FILES["0/000.bin"])
        assert shared.sent - before == sent


def test_a_later_share_of_the_path_finds_the_nodes_caches_full_and_survives_a_kill(tmp_path):
    archive = write_zip(tmp_path / "files.zip", FILES)
    first = Share(forebay.ray.share(archive))
    assert first.sent == 0 and forebay.ray.share(archive) == first.url
    assert on("one", contents, fb.read_files(first.url)) == FILES

    second = Share(forebay.ray.share(archive, port=(port := free_port())))
    assert second.port == port and second.token != first.token
    assert on("one", contents, fb.read_files(second.url)) == FILES
    assert second.sent == 0

    def read_across_a_kill(url, server):
        len(dataset := fb.read_files(url))
        os.kill(server, signal.SIGKILL)
        return contents(dataset)

    ours = [each for each in psutil.Process().children(True) if "ShareServer" in title(each)]
    (server,) = (p.pid for p in ours if any(c.laddr.port == port for c in p.net_connections()))
    assert on("two", read_across_a_kill, second.url, server) == FILES


def title(process):
    try:
        return " ".join(process.cmdline())
    except psutil.Error:
        return ""


def test_mistakes_get_errors_that_name_the_fix(shared, tmp_path):
    with pytest.raises(fb.SourceError, match=r"forebay\.ray\.share\(path\)"):
        on("one", contents, fb.read_files(tmp_path / "only-on-the-head"))
    with pytest.raises(fb.SourceError, match="no node of the Ray cluster has it"):
        forebay.ray.share(tmp_path / "nothing")
    with pytest.raises(fb.SourceError, match="Choose another port"):
        forebay.ray.share(tmp_path, port=shared.port)
    with pytest.raises(ValueError, match="local path"):
        forebay.ray.share("s3://bucket")
    with pytest.raises(fb.SourceError, match="token") as caught:  # On the serving node too.
        len(fb.read_files(shared.url.replace(shared.token, f"{shared.token}0")))
    assert shared.token not in str(caught.value)


def test_trials_that_take_every_cpu_finish_and_share_their_nodes_cache(shared, tmp_path):
    write_zip(shared.folder / "tune.zip", FILES)

    def trial(config, dataset):
        def where(sample):
            return sample | {"process": os.getpid()}

        loader = fb.Loader(dataset.map(where), 8, shuffle=True, seed=config["seed"], output="numpy")
        epochs = [list(loader) for _ in range(2)]
        workers = {pid for batch in epochs[1] for pid in batch["process"].tolist()}
        right = all(
            sorted(pair for b in batches for pair in zip(b["path"], b["bytes"], strict=True))
            == sorted(FILES.items())
            for batches in epochs
        )
        cache = os.environ["FOREBAY_CACHE_DIR"]
        tune.report({"right": right, "workers": len(workers - {os.getpid()}), "cache": cache})

    before = shared.sent
    results = tune.Tuner(
        tune.with_parameters(trial, dataset=fb.read_files(f"{shared.url}/tune.zip")),
        param_space={"seed": tune.grid_search([0, 1, 2, 3])},
        run_config=tune.RunConfig(storage_path=str(tmp_path), verbose=0),
    ).fit()
    assert [(r.metrics["right"], r.metrics["workers"]) for r in results] == [(True, 1)] * 4
    assert len({result.metrics["cache"] for result in results}) == 2
    assert 2 * SIZE <= shared.sent - before <= 2.2 * SIZE


def test_the_guides_trials_get_a_real_folder_that_each_node_fills_once(shared, tmp_path):
    Image.new("RGB", (8, 8)).save(picture := io.BytesIO(), "PNG")
    write_zip(
        shared.folder / "pets.zip",
        {"a/1.png": picture.getvalue()} | {f"a/{name}": data for name, data in FILES.items()},
    )
    guide = (EXAMPLES.parent / "docs/guides/ray.md").read_text()
    code = re.findall(r"```python\n(.*?)```", guide, re.S)[-1]
    code = code.replace('forebay.ray.share("/data/pets.zip")', repr(f"{shared.url}/pets.zip"))
    settings = f"run_config=tune.RunConfig(storage_path={str(tmp_path)!r}, verbose=0)"
    code = code.replace("}).fit()", f"}}, {settings}).fit()").replace("0.01]", "0.01, 1, 2]")
    before = shared.sent
    exec(code, names := {"fb": fb, "tune": tune, "torchvision": torchvision})
    assert [result.metrics["images"] for result in names["results"]] == [1] * 4
    assert SIZE <= shared.sent - before <= 2.2 * SIZE


def test_train_workers_shard_a_loader_and_a_ray_dataset(shared, tmp_path):
    from ray.train import RunConfig, ScalingConfig, get_context, get_dataset_shard
    from ray.train.torch import TorchTrainer

    write(shared.folder / "train", FILES)
    dataset = fb.read_files(f"{shared.url}/train")

    def loop(config):
        batches = [batch["path"] for batch in config["loader"]]
        rows = [(row["path"], row["bytes"]) for row in get_dataset_shard("train").iter_rows()]
        (tmp_path / f"{get_context().get_world_rank()}").write_bytes(pickle.dumps((batches, rows)))

    TorchTrainer(
        loop,
        train_loop_config={"loader": fb.Loader(dataset, 8, shuffle=True)},
        datasets={"train": forebay.ray.to_ray(dataset, tasks=2)},
        scaling_config=ScalingConfig(num_workers=2, placement_strategy="SPREAD"),
        run_config=RunConfig(storage_path=str(tmp_path / "results")),
    ).fit()
    (left, left_rows), (right, right_rows) = (
        pickle.loads((tmp_path / r).read_bytes()) for r in "01"
    )
    alone = [batch["path"] for batch in fb.Loader(dataset, 16, shuffle=True, output="numpy")]
    assert [sorted(a + b) for a, b in zip(left, right, strict=True)] == list(map(sorted, alone))
    assert sorted(left_rows + right_rows) == sorted(FILES.items())
    assert len(left_rows) == len(right_rows)


def test_to_ray_reads_nothing_until_it_is_run_and_then_every_sample_once(shared):
    folder = shared.folder / "images"
    folder.mkdir()
    for number in range(10):
        Image.new("RGB", (9 + number, 9), (number,) * 3).save(folder / f"{number}.png")
    before = shared.sent
    lazy = forebay.ray.to_ray(fb.read_images(f"{shared.url}/images"), tasks=3)
    assert shared.sent == before
    rows = sorted(lazy.take_all(), key=lambda row: row["path"])
    assert [(row["image"].shape, row["image"].max()) for row in rows] == [
        ((3, 9, 9 + number), number) for number in range(10)
    ]
    assert shared.sent > before


@pytest.mark.parametrize(("kind", "tasks"), [("parquet", 4), ("csv", 5), ("tar", 2), ("part", 3)])
def test_to_ray_gives_the_rows_of_a_table(tmp_path, kind, tasks):
    for part in range(3):
        ids = range(100 * part, 100 * part + 100)
        odd, text = [n if n % 2 else None for n in ids], [f"row {n}" for n in ids]
        table = pa.table({"id": ids, "odd": odd, "text": text})
        pq.write_table(table, tmp_path / f"{part}.parquet", row_group_size=30)
        table.select(["id", "text"]).to_pandas().to_csv(tmp_path / f"{part}.csv", index=False)
        with tarfile.open(tmp_path / f"{part}.tar", "w") as tar:
            for number in ids:
                info, data = tarfile.TarInfo(f"{number}.id"), b"%d" % number
                info.size = len(data)
                tar.addfile(info, io.BytesIO(data))
    readers = {"csv": fb.read_csv, "tar": fb.read_webdataset}
    dataset = readers.get(kind, fb.read_parquet)(tmp_path)
    if kind == "part":
        dataset = dataset.split(0.5, 0.5)[0].map(lambda row: {"id": np.int64(-row["id"])})
    rows = forebay.ray.to_ray(dataset, tasks=tasks).take_all()
    assert len(rows) > 100
    assert sorted(rows, key=lambda row: abs(row["id"])) == list(dataset)


def test_warm_and_index_spread_over_the_nodes(shared, tmp_path):
    rows = "".join(f"{number},{number % 7}\n" for number in range(5000))
    write(shared.folder / "index", {f"{part}.csv": f"id,label\n{rows}" for part in range(4)})
    before = shared.sent
    said = run(*FOREBAY, "index", f"{shared.url}/index", "--out", tmp_path / "i", "--ray")
    assert "4 files with 20,000 samples" in said and shared.sent > before  # Not on the head, then.
    assert len(fb.read_csv(f"{shared.url}/index", index=tmp_path / "i")) == 20_000
    assert shared.token.encode() not in (tmp_path / "i").read_bytes()

    write(shared.folder / "warm", FILES)
    url, before = f"{shared.url}/warm", shared.sent
    assert shared.token not in said + run(*FOREBAY, "warm", url, "--format", "files", "--ray")
    assert shared.sent - before == 2 * SIZE
    assert [on(node, contents, fb.read_files(url)) for node in NODES] == [FILES, FILES]
    assert shared.sent - before == 2 * SIZE


def test_the_cluster_example_runs():
    assert "Trained on 192 images of 3 classes" in run(sys.executable, EXAMPLES / "cluster.py")


def test_the_desktop_example_runs():
    said = run(sys.executable, EXAMPLES / "desktop.py")
    assert float(re.search(r"Best of 4 trials: .* accuracy (\S+)", said)[1]) > 0.95
