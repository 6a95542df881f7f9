"""Real ranks with gloo. Starting torch is slow, so two jobs make all the observations."""

import subprocess
import sys

import numpy as np
import pytest

from forebay.cli.slowstore import serving
from tests.ranks import datasets
from tests.ranks.launch import SECONDS, environment, flat, steps, torchrun
from tests.servers import free_port

ALL = list(range(150))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("job")
    datasets.write(folder / "csv", "csv", [120, 30], 1000)
    datasets.write(folder / "large", "csv", [1500, 1500], 3000)
    datasets.write(folder / "tar", "tar", [10])
    datasets.write(folder / "broken", "images", [52])
    (folder / "broken/c00/13.png").write_bytes(b"")
    (folder / "broken/c05/5.png").write_bytes(datasets.picture(5)[:200])
    datasets.write(folder / "bucket/csv", "csv", [9000, 3000], 3000)
    datasets.write(folder / "bucket/tar", "tar", [40] * 32, 30_000)
    for name in ("bad", "again"):
        datasets.write(folder / "bucket" / name, "csv", [3200], 3000)
    text = (bad := folder / "bucket/bad/000.csv").read_bytes()
    bad.write_bytes(text.replace(b"\n1700,", b"\n17,0,"))
    return folder


@pytest.fixture(scope="module")
def url(folder):
    with serving(folder, latency_ms=2) as url:
        yield url


@pytest.fixture(scope="module")
def three(folder, url):
    return torchrun("plain", 3, folder, "first", store=url, killed=True)


@pytest.fixture(scope="module")
def two(folder, url, three):
    return torchrun("plain", 2, folder, "second", store=url)


def test_a_loader_made_before_the_process_group_shares_out_fewer_files_than_ranks(three):
    lengths, first, second = zip(*three["early"], strict=True)
    assert set(lengths) == {len(steps(first))} == {13}
    assert sorted(flat(steps(first))) == sorted(flat(steps(second))) == ALL
    assert steps(first) != steps(second)


def test_one_tar_of_ten_samples_feeds_three_ranks_with_four_workers_each(three):
    lengths, batches = zip(*three["one tar"], strict=True)
    assert set(lengths) == {len(steps(batches))} == {2}
    assert sorted(flat(steps(batches))) == list(range(10))


def test_every_rank_is_told_when_there_are_fewer_samples_than_ranks(three):
    assert all("drop_last=True" in said and "uneven=True" in said for said in three["too few"])


@pytest.mark.parametrize(("kind", "samples"), [("csv", 12_000), ("tar", 1280)])
def test_ranks_share_the_counting(folder, three, kind, samples):
    lengths, counts, fetched = zip(*three[f"counted {kind}"], strict=True)
    assert set(counts) == {samples}
    assert set(lengths) == {-(-samples // 192)}
    size = sum(file.stat().st_size for file in (folder / "bucket" / kind).iterdir())
    assert 0.8 * size < sum(fetched) < 1.2 * size


def test_a_file_that_one_rank_cannot_count_is_reported_on_all(three):
    assert all("FormatError" in said and "bad/000.csv" in said for said in three["bad count"])


def test_a_killed_run_resumes_on_other_ranks_and_reaches_the_same_weights(two):
    np.testing.assert_allclose(two["resumed"], two["unbroken"], rtol=1e-9)


def test_evaluation_counts_each_sample_once(two):
    assert flat(steps(two["evaluation"])) == sorted(flat(two["uneven"])) == list(range(21))


def test_a_distributed_sampler_is_not_sharded_again(two):
    assert sorted(flat(steps(two["sampler"]))) == ALL


def test_indices_and_draws_of_each_ranks_own_are_used_as_they_are(two):
    assert sorted(flat(two["own list"])) == ALL
    assert [len(flat(rank)) for rank in two["own draws"]] == [75, 75]


@pytest.mark.parametrize(
    ("check", "words"),
    [("one list", "the same"), ("one subset", "overlapping"), ("one rank", "the same")],
)
def test_a_sampler_that_repeats_another_ranks_indices_is_refused(two, check, words):
    assert any(f"{words} indices" in said for said in two[check]), two[check]


@pytest.mark.parametrize(
    ("check", "words"),
    [
        ("seeds", "seed is"),
        ("listings", "the data is"),
        ("peek", "set_epoch"),
        ("state on one", "epoch 0 from sample 8"),
    ],
)
def test_ranks_that_disagree_are_told_what_differs(two, check, words):
    assert all("StateError" in said and words in said for said in two[check]), two[check]


@pytest.mark.parametrize("check", ["mended peek", "unshuffled peek", "alone", "early ends"])
def test_ranks_that_agree_are_left_alone(two, check):
    assert sorted(flat(steps(two[check]))) == ALL, two[check]


def test_a_broken_file_is_named_by_the_rank_that_meets_it(two):
    said = [each for each in two["broken"] if each]
    assert said
    assert all("SampleError" in each and ("/13.png" in each or "/5.png" in each) for each in said)


@pytest.mark.parametrize(("check", "count"), [("skipping", 13), ("skipping labels", 4)])
def test_skipping_keeps_the_steps_the_shapes_and_the_resume(two, check, count):
    assert sum(rank["skipped"] for rank in two[check]) == 2
    for rank in two[check]:
        batches, shapes, states = zip(*rank["seen"], strict=True)
        assert len(batches) == count
        assert not {5, 13} & set(flat(list(batches)))
        assert shapes[0] == ([2, 3, 4, 4] if check == "skipping" else [2, 4, 3, 4, 4])
        assert rank["rest"] == list(batches[1:])
        assert list(states) == [state for *_, state in two[check][0]["seen"]]


def test_a_stock_loader_forks_inside_a_process_group(two):
    assert flat(two["forked"]) == [3199, 3198, 0, 1, 2] * 2


def test_a_rank_goes_on_alone_when_the_others_and_their_store_are_gone(tmp_path):
    datasets.write(tmp_path / "csv", "csv", [3200], 3000)
    place = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "WORLD_SIZE": "3"}
    command = [sys.executable, "-m", "tests.ranks.jobs.leaving", tmp_path]
    ranks = [
        subprocess.Popen(
            command,
            env=environment(tmp_path) | place | {"RANK": str(rank)},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        for rank in range(3)
    ]
    try:
        assert ranks[0].wait(SECONDS) == 0
        assert ranks[1].communicate(timeout=SECONDS)[0] == b"1000\n"
    finally:
        for rank in ranks:
            with rank:
                rank.kill()
