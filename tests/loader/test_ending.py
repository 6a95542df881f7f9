"""Signals, errors and settings, as they reach a loader's other processes."""

import gc
import os
import signal
import subprocess
import sys
import textwrap
import threading
from contextlib import contextmanager, suppress

import psutil
import pytest

import forebay as fb
from tests.data import alive, blobs, epoch, finish, helpers, loader, start, until


@contextmanager
def job_in_its_own_group(code):
    command = [sys.executable, "-c", textwrap.dedent(code)]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(command, text=True, start_new_session=True, **pipes) as job:
        try:
            yield job
        finally:
            job.kill()


def family(job):
    return psutil.Process(job.pid).children(recursive=True)


@pytest.mark.slow
def test_a_job_that_handles_signals_keeps_its_workers_and_its_fetcher(store):
    blobs(store.root / "data", 40)
    code = """
        import signal, sys, forebay as fb
        for name in ("SIGTERM", "SIGUSR1", "SIGUSR2", "SIGHUP", "SIGINT"):
            signal.signal(getattr(signal, name), lambda *_: None)
        ds = fb.read_files("s3://data").map(lambda sample: len(sample["bytes"]))
        batches = fb.Loader(ds, 2, output="numpy", num_workers=1)
        for _ in range(2):
            print(sum(int(batch.sum()) for batch in batches), batches.state_dict()["epoch"])
            sys.stdout.flush()
            sys.stdin.readline()
    """
    with job_in_its_own_group(code) as job:
        assert job.stdout.readline() == "40000 0\n"
        children = family(job)
        for name in ("SIGTERM", "SIGUSR1", "SIGUSR2", "SIGHUP", "SIGINT"):
            os.killpg(job.pid, getattr(signal, name))
            for child in children:  # Slurm signals every process, whatever its group.
                child.send_signal(getattr(signal, name))
        print(file=job.stdin, flush=True)
        assert job.stdout.readline() == "40000 1\n"
        assert len(alive(children)) == 3
        assert finish(job) == ("", "")
    until(lambda: not alive(children))


@pytest.mark.slow
@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_ending_a_job_ends_the_programs_that_its_workers_started(ending):
    code = """
        import signal, subprocess, forebay as fb
        signal.signal(signal.SIGINT, signal.default_int_handler)
        ds = fb.from_sequence([0]).map(lambda _: subprocess.run(["sleep", "100"]).returncode)
        list(fb.Loader(ds, 1, num_workers=1, output="numpy"))
    """
    with job_in_its_own_group(code) as job:
        until(lambda: any(child.name() == "sleep" for child in family(job)))
        children = family(job)
        os.killpg(job.pid, ending)
        assert job.wait(30) == -ending
    until(lambda: not alive(children))


def test_a_function_can_stop_a_program_that_it_started():
    def stop(_):
        with subprocess.Popen(["sleep", "100"]) as program:
            program.terminate()
        return program.returncode

    assert epoch(loader(fb.from_sequence([0]).map(stop), num_workers=1)) == [[-signal.SIGTERM]]


def test_a_loader_that_raised_ends_its_workers_and_threads_with_no_garbage_collection():
    gc.collect()
    processes = set(helpers("forebay.loader.workers.worker"))
    threads = set(threading.enumerate())
    gc.disable()
    try:
        with suppress(fb.SampleError):
            epoch(loader(fb.from_sequence(range(8)).map(lambda n: n / 0), num_workers=2))
        until(lambda: set(alive(helpers("forebay.loader.workers.worker"))) <= processes)
        until(lambda: set(threading.enumerate()) <= threads)
    finally:
        gc.enable()


def test_a_loader_goes_on_with_the_next_epoch_after_an_error():
    broken = {5}
    ds = fb.from_sequence(range(8)).map(lambda n: n // (n not in broken))
    with loader(ds, num_workers=1) as batches:
        with pytest.raises(fb.SampleError):
            epoch(batches)
        broken.clear()
        assert epoch(batches) == [[0, 1, 2, 3], [4, 5, 6, 7]]
        assert batches.stats()["batches"] == 3


@pytest.mark.slow
def test_configure_holds_in_workers_and_in_spawned_processes(store, tmp_path):
    blobs(store.root / "data", 1)
    code = """
        import multiprocessing
        fb.configure(cache_dir=sys.argv[1])
        urls = ["s3://data/0000.bin"]
        print(*next(iter(fb.Loader(fb.from_sequence(urls).map(fb.local_path), 1, output="numpy"))))
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            print(*pool.map(fb.local_path, urls))
    """
    paths = finish(start(code, tmp_path / "chosen"))[0].split()
    assert [path.startswith(str(tmp_path / "chosen")) for path in paths] == [True, True]
