"""Real ranks with a cache each, in groups and under the trainers that arrange them."""

import os
import sys

import pytest

from forebay._machine import usable_memory
from forebay.cli.slowstore import serving
from tests.data import finish, start
from tests.ranks import datasets
from tests.ranks.launch import PROJECT, flat, steps, torchrun
from tests.servers import free_port, library

ROWS, WIDTH, FILES = 8704, 4000, 400


@pytest.fixture(scope="module")
def nodes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("nodes")
    datasets.write(folder / "store" / "csv", "csv", [ROWS // 4] * 4, WIDTH)
    datasets.write(folder / "store" / "parquet", "parquet", [ROWS // 4] * 4, WIDTH)
    datasets.write(folder / "store" / "files", "files", [FILES])
    with serving(folder / "store", latency_ms=1) as store:
        return torchrun("nodes", 4, folder, store=store)


def seen(results):
    return [each["seen"] for each in results]


def kept(count):
    return [i for i in range(count) if i % datasets.LABELS % 3]


@pytest.mark.parametrize(
    ("run", "count"), [("csv", ROWS), ("parquet", ROWS), ("blocks", ROWS), ("files", FILES)]
)
def test_ranks_judge_each_sample_once_between_them(nodes, run, count):
    assert sorted(flat(steps(seen(nodes[run])))) == kept(count)
    assert count <= sum(each["judged"] for each in nodes[run]) <= count + 4 * 32


@pytest.mark.parametrize("run", ["csv", "parquet", "split", "blocks"])
def test_no_node_fetches_much_more_than_its_share(nodes, run):
    found = flat(steps(seen(nodes[run])))
    assert len(found) == len(set(found)) > 0.4 * ROWS
    assert max(each["fetched"] for each in nodes[run]) < 1.3 * ROWS * WIDTH / 4


def test_filters_that_look_alike_keep_their_own_verdicts(nodes):
    assert flat(seen(nodes["two filters"])) == [1, 2, 3, 4]


def test_a_filter_that_asks_for_the_rank_is_refused(nodes):
    assert any("loaders differ" in each for each in seen(nodes["by rank"]))


@pytest.mark.parametrize("run", ["mesh", "accelerate", "fabric"])
def test_ranks_that_share_a_model_get_the_same_batches(nodes, run):
    first, second, third, fourth = seen(nodes[run])
    assert (first, third) == (second, fourth)
    assert sorted(flat(steps([first, third]))) == list(range(400))


def test_accelerates_own_loader_divides_the_ranks_alike(nodes):
    assert [each[0] for each in nodes["accelerate's own"]] == [
        each[0] for each in seen(nodes["accelerate"])
    ]


def test_a_group_is_compared_within_itself_only(nodes):
    for run in "group", "own seeds":
        ranks = seen(nodes[run])
        assert sorted(flat(ranks[:2])) == sorted(flat(ranks[2:])) == list(range(400))
        assert (ranks[0] == ranks[2]) == (run == "group")
    assert all("seed is" in each for each in seen(nodes["other seeds"]))
    assert all('mesh["dp"]' in each for each in nodes["whole mesh"])


def test_with_split_batches_the_size_is_that_of_all_ranks(nodes):
    assert steps(nodes["split batches"]) == [list(range(at, at + 16)) for at in range(0, 400, 16)]


def test_ranks_share_the_machine_though_no_launcher_says_so(nodes):
    assert nodes["memory"] == [min(usable_memory() // 4 // 4, 8 * 10**9)] * 4


def test_lightning_needs_no_option_for_a_mesh_or_to_overfit(tmp_path):
    found = torchrun("model_parallel", 4, tmp_path)
    first, second, third, fourth = found["mesh"]
    assert (first, third) == (second, fourth)
    assert sorted(flat(steps([first, third])[:4])) == list(range(40))
    one, again = steps(found["overfit"])
    assert one == again and len(set(one)) == 20
    assert found["deepspeed's batch size"] == [5] * 4


def test_deepspeed_takes_a_loader_and_tells_it_the_data_parallel_ranks(tmp_path):
    folder = library("deepspeed")
    settings = {"PYTHONPATH": f"{PROJECT}{os.pathsep}{folder}", "DS_ACCELERATOR": "cpu"}
    found = torchrun("with_deepspeed", 2, tmp_path, **settings)
    assert sorted(flat(steps(found["accelerate"]))) == list(range(40))
    assert found["micro batch"] == [5, 5]
    first, second = found["model parallel"]
    assert first == second and sorted(flat(first)) == list(range(40))


def test_a_script_that_lightning_runs_again_sees_the_length_that_rank_0_saw():
    code = "import lightning.fabric; print(len(fb.Loader(range(40), 5)))"
    assert finish(start(code, WORLD_SIZE="2", LOCAL_RANK="1", NODE_RANK="0"))[0].strip() == "8"


def test_after_a_restart_ranks_compare_with_each_other_and_not_with_old_notes():
    import torch.distributed as dist

    code = """
        import torch.distributed as dist
        port, rank, seed = map(int, sys.argv[1:])
        store = dist.PrefixStore("job", dist.TCPStore("127.0.0.1", port))
        dist.init_process_group("gloo", store=store, rank=rank, world_size=2)
        try:
            for _ in fb.Loader(range(400), 5, shuffle=True, seed=seed, output="numpy"):
                store.add(f"steps {seed}", 1)
            print("agreed")
        except fb.StateError:
            print("differed")
    """
    store = dist.TCPStore("127.0.0.1", port := free_port(), is_master=True, wait_for_workers=False)
    interface = "lo0" if sys.platform == "darwin" else "lo"
    outcomes = []
    for attempt, seeds in enumerate([(0, 0), (1, 1), (2, 3)]):
        for key in [key for key in store.list_keys() if "forebay" not in key]:
            store.delete_key(key)  # Gloo's own addresses.
        ranks = [
            start(
                code,
                port,
                rank,
                seed,
                TORCHELASTIC_RESTART_COUNT=str(attempt * rank),
                GLOO_SOCKET_IFNAME=interface,
            )
            for rank, seed in enumerate(seeds)
        ]
        outcomes.append({finish(each)[0].split()[-1] for each in ranks})
    assert outcomes[:2] == [{"agreed"}] * 2 and "differed" in outcomes[2]
