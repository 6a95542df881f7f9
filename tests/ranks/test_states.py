"""Saving and loading a position."""

import json
import pickle
import shutil
import stat
import subprocess
import sys
import zipfile

import numpy as np
import pytest

import forebay as fb
from tests.ranks import datasets
from tests.ranks.datasets import ids, loader
from tests.ranks.launch import PROJECT, flat, steps

ELSEWHERE = """
import json, pathlib, sys
from tests.ranks.datasets import ids, loader, read
dataset, tails = read(pathlib.Path(sys.argv[1]), sys.argv[2]), []
for state in json.load(sys.stdin):
    with loader(dataset, 16, shuffle=True, shuffle_bytes="3MB") as each:
        each.load_state_dict(state)
        tails.append(list(map(ids, each)))
print(json.dumps(tails))
"""


@pytest.fixture
def rows(tmp_path):
    return datasets.write(tmp_path / "rows", "csv", [50, 13], 2000)


def loops(each, count):
    return [list(map(ids, each)) for _ in range(count)]


def restored(dataset, state, size=16, **options):
    each = loader(dataset, size, **{"shuffle": True} | options)
    each.load_state_dict(json.loads(json.dumps(state)))
    return each


@pytest.mark.parametrize("kind", ["csv", "tar", "parquet", "images"])
def test_a_state_from_every_step_gives_the_tail_in_a_new_process(tmp_path, monkeypatch, kind):
    dataset = datasets.write(tmp_path / "a", kind, [60, 0, 45, 3, 20], 9000)
    with loader(dataset, 16, shuffle=True, shuffle_bytes="3MB", num_workers=1) as each:
        batches, states = zip(*((ids(batch), each.state_dict()) for batch in each), strict=True)
        (following,) = loops(each, 1)
    shutil.move(tmp_path / "a", tmp_path / "moved")
    monkeypatch.setenv("FOREBAY_CACHE_DIR", str(tmp_path / "cold"))
    command = [sys.executable, "-c", ELSEWHERE, tmp_path / "moved", kind]
    tails = subprocess.check_output(command, input=json.dumps(states), text=True, cwd=PROJECT)
    assert json.loads(tails) == [*(list(batches[at:]) for at in range(1, len(batches))), following]


@pytest.mark.parametrize("options", [{}, {"batches_per_epoch": 4}, {"drop_last": True}], ids=str)
def test_states_at_the_edges_of_an_epoch_lose_and_repeat_nothing(rows, options):
    expected = loops(loader(rows, 16, shuffle=True, **options), 3)
    each = loader(rows, 16, shuffle=True, **options)
    before = each.state_dict()
    *_, on_last = (each.state_dict() for _ in each)
    for state, done in (before, 0), (on_last, 1), (each.state_dict(), 1):
        once = restored(rows, state, **options)
        assert once.state_dict() == state
        assert loops(restored(rows, once.state_dict(), **options), 2) == expected[done : done + 2]


def test_resuming_twice_in_one_epoch_leaves_the_next_ones_whole(rows):
    expected = loops(each := loader(rows, 16, shuffle=True), 3)
    each.set_epoch(0)
    for step in range(2):
        assert ids(next(iter(each))) == expected[0][step]
        each = restored(rows, each.state_dict())
    assert loops(each, 3) == [expected[0][2:], *expected[1:]]


def test_set_epoch_keeps_a_loaded_position_only_within_its_epoch(rows):
    expected = loops(each := loader(rows, 16, shuffle=True), 3)
    each.set_epoch(1)
    next(iter(each))
    for epoch, batches in (1, expected[1][1:]), (2, expected[2]), (0, expected[0]):
        (again := restored(rows, each.state_dict())).set_epoch(epoch)
        assert loops(again, 1) == [batches]


def test_a_loop_from_the_saved_epoch_does_not_repeat_one_that_had_ended(rows):
    expected = loops(loader(rows, 16, shuffle=True), 2)
    loops(each := loader(rows, 16, shuffle=True), 1)
    each, found = restored(rows, each.state_dict()), []
    for epoch in range(2):
        each.set_epoch(epoch)
        found += loops(each, 1)
    assert found == [[], expected[1]]


def test_a_state_from_two_ranks_with_workers_resumes_on_three_without(rows):
    rows = rows.map(dict)
    (expected,) = loops(loader(rows, 12, shuffle=True), 1)
    with loader(rows, 6, shuffle=True, rank=1, world_size=2, num_workers=2) as each:
        next(iter(each))
    ranks = [restored(rows, each.state_dict(), 4, rank=rank, world_size=3) for rank in range(3)]
    assert steps([loops(each, 1)[0] for each in ranks]) == list(map(sorted, expected[1:]))


@pytest.mark.parametrize("kind", ["csv", "sequence"])
def test_another_batch_size_goes_on_with_the_samples_that_are_left(tmp_path, kind):
    dataset = datasets.write(tmp_path / "a", kind, [70, 30], 9000)
    first = ids(next(iter(each := loader(dataset, 37, shuffle=True))))
    assert sorted(first + flat(loops(restored(dataset, each.state_dict(), 5), 1))) == [*range(100)]


def test_ranks_that_end_unevenly_have_the_same_state(rows):
    ranks = [loader(rows.take(5), 1, rank=rank, world_size=3, uneven=True) for rank in range(3)]
    assert [len(loops(each, 1)[0]) for each in ranks] == [2, 2, 1]
    assert ranks[0].state_dict() == ranks[2].state_dict()


def test_a_pickled_loader_goes_on_where_a_loaded_state_is(rows):
    (expected,) = loops(loader(rows, 16, shuffle=True), 1)
    next(iter(each := loader(rows, 16, shuffle=True)))
    assert loops(pickle.loads(pickle.dumps(restored(rows, each.state_dict()))), 1) == [expected[1:]]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"seed": 1}, "seed was 0 and is now 1"),
        ({"shuffle": "global"}, "shuffle was True and is now 'global'"),
        ({"sampler": fb.Balanced()}, "sampler was None and is now"),
        ({"batches_per_epoch": 2}, "batches_per_epoch was None and is now 2"),
        ({"shuffle_bytes": "1MB"}, "shuffle_bytes was"),
    ],
)
def test_a_state_from_other_options_says_which(rows, options, words):
    with pytest.raises(fb.StateError, match=words):
        restored(rows, loader(rows, 16, shuffle=True).state_dict(), **options)


def test_a_state_from_other_data_says_so(tmp_path, rows):
    state = loader(rows, 16, shuffle=True).state_dict()
    with pytest.raises(fb.StateError, match="is now 40 samples"):
        restored(rows.take(40), state)
    (tmp_path / "rows/more.csv").write_bytes(datasets.csv([63], 1))
    with pytest.raises(fb.StateError, match=r"the data was 2 files .* is now 3 files"):
        restored(fb.read_csv(tmp_path / "rows"), state)


@pytest.mark.parametrize("shuffle", [False, True, "global"])
def test_a_state_is_refused_once_an_option_moves_the_rows(tmp_path, shuffle):
    (tmp_path / "towns.csv").write_text("".join(f"name{n},town{n}\n" for n in range(100)))
    next(iter(each := loader(fb.read_csv(tmp_path), 10, shuffle=shuffle)))
    same_rows = fb.read_csv(tmp_path, encoding="latin-1", fill_null="")
    assert len(list(restored(same_rows, each.state_dict(), 10, shuffle=shuffle))) == 9
    with pytest.raises(fb.StateError, match="header= was None"):
        restored(fb.read_csv(tmp_path, header=["a", "b"]), each.state_dict(), shuffle=shuffle)


@pytest.mark.parametrize("saved", ["before", "after"])
@pytest.mark.parametrize("count", [100, 100_000])
def test_a_state_is_refused_once_a_file_holds_its_rows_in_another_order(tmp_path, count, saved):
    def joined():
        return fb.concat([fb.read_numpy(tmp_path)]).take(3 * count)

    for number in range(3):
        np.save(tmp_path / f"{number}.npy", np.arange(count) + number * count)
    next(iter(each := loader(joined(), 10, shuffle=True)))
    if saved == "before":
        each.state_dict()
    np.save(tmp_path / "new.npy", np.arange(count, 2 * count)[::-1])
    (tmp_path / "new.npy").replace(tmp_path / "1.npy")
    state = each.state_dict()
    with pytest.raises(fb.StateError, match="written anew"):
        restored(joined(), state)


def test_a_state_resumes_on_a_copy_of_its_files_in_a_bucket(tmp_path, store, rows):
    (expected,) = loops(loader(rows, 16, shuffle=True), 1)
    next(iter(each := loader(rows, 16, shuffle=True)))
    shutil.copytree(tmp_path / "rows", store.root / "copy", copy_function=shutil.copy)
    assert loops(restored(fb.read_csv("s3://copy"), each.state_dict()), 1) == [expected[1:]]


@pytest.mark.parametrize("options", [{}, {"batches_per_epoch": 4}], ids=str)
def test_a_state_from_the_same_files_in_other_lanes_is_refused(tmp_path, options):
    dataset = datasets.write(tmp_path / "a", "parquet", [90], 9000)
    next(iter(each := loader(dataset, 16, shuffle=True, **options)))
    narrow = fb.read_parquet(tmp_path / "a", columns=["id"])
    with pytest.raises(fb.StateError, match="columns="):
        restored(narrow, each.state_dict(), **options)


@pytest.mark.parametrize("options", [{}, {"batches_per_epoch": 4}], ids=str)
def test_a_state_does_not_pass_between_lanes_and_an_exact_order(tmp_path, options):
    datasets.write(tmp_path / "a", "parquet", [170], 20_000)
    options = {"shuffle_bytes": 850_000, **options}  # The wide rows fit two lanes, too few to mix.
    wide, narrow = (fb.read_parquet(tmp_path / "a", columns=each) for each in (None, ["id"]))
    for saved, loaded in (wide, narrow), (narrow, wide):
        next(iter(each := loader(saved, 16, shuffle=True, **options)))
        assert (each.state_dict()["bookmark"] is None) == (saved is wide)
        restored(saved, each.state_dict(), **options)
        with pytest.raises(fb.StateError, match="columns="):
            restored(loaded, each.state_dict(), **options)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"format": 3}, "later Forebay"),
        ({"format": None}, "not a loader's state"),
        ({"place": -1}, "damaged"),
        ({"epoch": "1"}, "damaged"),
        ({"bookmark": [1]}, "damaged"),
        ({"rows": None}, "damaged"),
    ],
)
def test_a_state_that_cannot_be_read_is_refused(rows, change, words):
    with pytest.raises(fb.StateError, match=words):
        restored(rows, loader(rows, 16, shuffle=True).state_dict() | change)


def test_a_state_of_format_1_stays_valid():
    options = {"shuffle": True, "seed": 7, "sampler": None, "batches_per_epoch": None}
    state = {"format": 1, "epoch": 2, "step": 1, "place": 4, "finished": False, "bookmark": None}
    state |= {"data": "a sequence of 10", "options": options | {"shuffle_bytes": 10**9}}
    assert [batch.tolist() for batch in restored(range(10), state, 4, seed=7)] == [
        [6, 2, 7, 8],
        [0, 1],
    ]


def test_a_billion_samples_on_a_thousand_ranks_need_no_long_array_and_a_small_state():
    import tracemalloc

    tracemalloc.start()
    with loader(range(10**9), 32, shuffle=True, rank=1023, world_size=1024) as each:
        batch = next(iter(each))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(set(batch.tolist())) == 32
    assert peak < 100e6
    assert len(json.dumps(each.state_dict())) < 10_000


@pytest.mark.parametrize("kind", ["csv", "parquet", "tar", "files"])
def test_resuming_late_with_a_cold_cache_fetches_little(tmp_path, monkeypatch, store, kind):
    counts, width = ([300], 0) if kind == "files" else ([600] * 4, 20_000)
    local = datasets.write(store.root / "bucket" / "a", kind, counts, width)
    options = {"shuffle_bytes": "2MB" if kind != "tar" else "20MB"}
    batches = iter(each := loader(local, sum(counts) // 10, shuffle=True, **options))
    for _ in range(9):
        next(batches)
    monkeypatch.setenv("FOREBAY_CACHE_DIR", str(tmp_path / "cold"))
    remote = datasets.read("s3://bucket/a", kind)
    with restored(remote, each.state_dict(), 1, **options) as again:
        found = ids(next(iter(again)))
        fetched = store.count("bytes")
    assert found[0] in ids(next(batches))
    size = sum(file.stat().st_size for file in store.root.rglob("*.*"))
    assert 0 < fetched < 0.5 * size


def test_a_state_of_format_1_finishes_its_epoch_without_a_zips_links(tmp_path):
    link = zipfile.ZipInfo("0-link.txt")
    link.external_attr = (stat.S_IFLNK | 0o777) << 16
    for name in ("plain", "linked"):
        with zipfile.ZipFile(tmp_path / f"{name}.zip", "w") as archive:
            for number in range(4):
                archive.writestr(f"{number}.txt", str(number))
            if name == "linked":
                archive.writestr(link, "3.txt")
    next(iter(each := loader(fb.read_files(tmp_path / "plain.zip"), 1)))
    state = each.state_dict() | {"format": 1}
    resumed = restored(fb.read_files(tmp_path / "linked.zip"), state, 1, shuffle=False)
    epochs = [b"".join(batch["bytes"][0] for batch in resumed) for _ in range(2)]
    assert epochs == [b"123", b"30123"]
