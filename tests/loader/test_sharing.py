"""The helper processes that a job's loaders and workers have in common."""

import os
import subprocess
import sys

import psutil

import forebay as fb
from tests.data import alive, blobs, epoch, finish, flat, helpers, loader, start, until

FETCHER = "forebay.fetch.fetcher.server"


def test_loaders_share_one_parent_which_ends_with_the_last_of_them():
    code = """
        import os, psutil
        ds = fb.from_sequence([0]).map(lambda _: os.getppid())
        first, second = (fb.Loader(ds, 1, output="numpy", num_workers=1) for _ in range(2))
        parents = [*first, *second]
        first.close()
        parents += second
        second.close()
        print(len({int(each[0]) for each in parents}), psutil.Process().children(recursive=True))
    """
    assert finish(start(code)) == ("1 []\n", "")


def test_each_loaders_workers_have_the_surroundings_in_which_it_started(tmp_path, monkeypatch):
    def look(_):
        names = ("RUN_NAME", "ONLY_FIRST", "FOREBAY_MEMORY_LIMIT")
        return repr([os.getppid(), *map(os.environ.get, names), os.getcwd(), sys.path[0]])

    def started(name, limit):
        folder = (tmp_path / name).resolve()
        folder.mkdir()
        monkeypatch.setenv("RUN_NAME", name)
        monkeypatch.setenv("FOREBAY_MEMORY_LIMIT", limit)
        monkeypatch.chdir(folder)
        monkeypatch.syspath_prepend(folder)
        return loader(fb.from_sequence([0]).map(look), num_workers=1), str(folder)

    monkeypatch.setenv("ONLY_FIRST", "yes")
    first, here = started("first", "1GB")
    with first:
        seen = epoch(first)
        parent = int(seen[0][0][1:].partition(",")[0])
        assert seen == [[repr([parent, "first", "yes", "1000000000", here, here])]]
        monkeypatch.delenv("ONLY_FIRST")
        second, there = started("second", "2GB")
        with second:
            assert epoch(second) == [[repr([parent, "second", None, "2000000000", there, there])]]
        assert epoch(first) == seen


def test_a_variable_that_python_reads_at_its_start_holds_in_a_later_loader(monkeypatch):
    ds = fb.from_sequence([0]).map(lambda _: sys.get_int_max_str_digits())
    with loader(ds, num_workers=1) as first:
        assert epoch(first) != [[1234]]
        monkeypatch.setenv("PYTHONINTMAXSTRDIGITS", "1234")
        assert epoch(loader(ds, num_workers=1)) == [[1234]]


def test_closing_a_loader_ends_only_the_programs_that_its_own_workers_started():
    ds = fb.from_sequence([0]).map(lambda _: subprocess.Popen(["sleep", "100"]).pid)
    with loader(ds, num_workers=1) as first, loader(ds, num_workers=1) as second:
        ours, theirs = (psutil.Process(epoch(each)[0][0]) for each in (first, second))
        first.close()
        until(lambda: not alive([ours]))
        assert alive([theirs])
    until(lambda: not alive([theirs]))


def test_killing_the_workers_parent_ends_the_programs_that_they_started():
    ds = fb.from_sequence([0]).map(lambda _: subprocess.Popen(["sleep", "100"]).pid)
    with loader(ds, num_workers=1) as batches:
        program = psutil.Process(epoch(batches)[0][0])
        program.parent().parent().kill()
        until(lambda: not alive([program]))


def test_a_dead_fetcher_is_replaced_by_one_that_all_workers_use(store):
    blobs(store.root / "data", 60)

    def read(number):
        with fb.open(f"s3://data/{number:04}.bin") as file:
            return len(file.read())

    with loader(fb.from_sequence(range(60)).map(read), 1, num_workers=3) as batches:
        loop = iter(batches)
        sizes = [next(loop) for _ in range(3)]
        (fetcher,) = alive(helpers(FETCHER))
        fetcher.kill()
        assert flat([*sizes, *loop]) == [1000] * 60
        assert [each.ppid() for each in alive(helpers(FETCHER))] == [os.getpid()]
