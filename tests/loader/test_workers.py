import gc
import os
import random
import signal
import subprocess
import sys
import threading
import time
import traceback

import numpy as np
import psutil
import pytest

import forebay as fb
from tests.data import alive, blobs, epoch, finish, flat, helpers, loader, photos, start, until

WORKER = "forebay.loader.workers.worker"


def test_random_draws_differ_by_sample_and_epoch_and_not_by_workers_or_resuming():
    import torch

    def draw(n):
        return np.array([random.random(), np.random.rand(), *torch.rand(2).tolist()])

    ds = fb.from_sequence(range(8)).map(draw)
    torch.manual_seed(3)
    expected_next = torch.rand(1)
    torch.manual_seed(3)
    inline, pooled = loader(ds, shuffle=True), loader(ds, shuffle=True, num_workers=3)
    first, state, second = epoch(inline), inline.state_dict(), epoch(inline)
    assert torch.rand(1) == expected_next  # The training loop's own generator is untouched.
    assert len(set(flat(flat(first + second)))) == 64
    assert [epoch(pooled), epoch(pooled)] == [first, second]
    pooled.load_state_dict(state)
    assert epoch(pooled) == second


def test_pictures_do_not_depend_on_workers_place_or_cache(store):
    photos(store.root / "pets")

    def pixels(source, workers):
        ds = fb.read_images(source, transform=fb.RandomResizedCrop(16, flip=True))
        return epoch(loader(ds, shuffle=True, num_workers=workers), "image")

    assert pixels(store.root / "pets", 0) == pixels("s3://pets", 2) == pixels("s3://pets", 1)


def test_a_script_without_a_main_guard_runs_once_with_its_own_classes(tmp_path):
    (tmp_path / "train.py").write_text(
        "import collections, forebay as fb\n"
        "print('started')\n"
        "Sample = collections.namedtuple('Sample', 'value')\n"
        "class Doubles:\n"
        "    def __len__(self): return 4\n"
        "    def __getitem__(self, n): return 2 * n\n"
        "offset = 1\n"
        "ds = fb.from_sequence(Doubles()).map(lambda n: Sample(n + offset))\n"
        "for batch in fb.Loader(ds, 2, output='numpy', num_workers=2):\n"
        "    print(type(batch) is Sample, batch.value)\n"
    )
    done = subprocess.run([sys.executable, tmp_path / "train.py"], capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("started\nTrue [1 3]\nTrue [5 7]\n", "")


def test_a_function_from_a_module_that_workers_cannot_import_is_sent_along(monkeypatch):
    monkeypatch.setitem(sys.modules, "cell", module := type(sys)("cell"))
    exec("def triple(n): return 3 * n", vars(module))
    assert epoch(loader(fb.from_sequence([1, 2]).map(module.triple), num_workers=1)) == [[3, 6]]


def test_a_function_that_cannot_be_sent_is_explained():
    lock = threading.Lock()
    ds = fb.from_sequence([1]).map(lambda n: lock.locked())
    with pytest.raises(fb.ForebayError, match="num_workers=0"):
        epoch(loader(ds, num_workers=1))
    assert epoch(loader(ds)) == [[False]]


@pytest.mark.parametrize("workers", [0, 1])
def test_an_error_comes_at_its_batch_with_the_sample_and_the_traceback(tmp_path, workers):
    blobs(tmp_path, 12)

    def faulty(sample):
        return {"n": 1 // (sample["path"] != "0009.bin")}

    loop = iter(loader(fb.read_files(tmp_path).map(faulty), num_workers=workers, on_error="skip"))
    next(loop), next(loop)
    with pytest.raises(fb.SampleError, match=r"faulty failed on .*0009\.bin") as caught:
        next(loop)
    assert isinstance(caught.value.__cause__, ZeroDivisionError)
    assert "1 // (sample" in "".join(traceback.format_exception(caught.value))


def slowly(count=40):
    return fb.from_sequence(range(count)).map(lambda n: time.sleep(0.002) or n)


@pytest.mark.parametrize("victim", ["a worker", "their parent"])
def test_a_killed_workers_batches_are_made_again(victim):
    before, found = helpers(WORKER), []

    def workers():
        return [p for p in helpers(WORKER) if p not in before and p.ppid() != os.getpid()]

    with loader(slowly(), 2, num_workers=2) as batches:
        for batch in batches:
            found += batch.tolist()
            if len(found) in (6, 30):
                until(workers)
                worker = workers()[0]
                (worker if victim == "a worker" else worker.parent()).kill()
        assert found == flat(epoch(batches)) == list(range(40))


def test_a_sample_that_crashes_every_worker_is_named():
    def crash(n):
        if n == 5:
            os.kill(os.getpid(), signal.SIGSEGV)
        return n

    with pytest.raises(fb.SampleError, match="SIGSEGV while working on row 5"):
        epoch(loader(fb.from_sequence(range(8)).map(crash), num_workers=2))


STUCK = """
    import time, forebay.loader.stream
    forebay.loader.stream.FIRST_MESSAGE_S = 0.3
    ds = fb.from_sequence(range(8)).map(lambda n: time.sleep(1000 * (n == 6)) or n)
    for batch in fb.Loader(ds, 4, output="numpy", num_workers=2):
        pass
"""


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL])
def test_a_stuck_function_is_named_and_ending_the_job_leaves_no_process(ending):
    with start(STUCK) as job:
        try:
            assert any("busy with row 6" in line for line in job.stderr)
            children = psutil.Process(job.pid).children(recursive=True)
            job.send_signal(ending)
            assert job.wait(20) == -ending
        finally:
            job.kill()
        assert len(children) == 3
        until(lambda: not alive(children))
        assert job.stderr.read().count("KeyboardInterrupt") == (ending == signal.SIGINT)


def test_a_dropped_loader_ends_its_workers_and_threads():
    gc.collect()
    processes, threads = set(helpers(WORKER)), set(threading.enumerate())
    next(iter(loader(slowly(), num_workers=2)))
    until(lambda: set(helpers(WORKER)) <= processes and set(threading.enumerate()) <= threads)


def test_a_forked_process_can_use_its_parents_loader(store):
    blobs(store.root / "data", 12)
    code = """
        import os
        ds = fb.read_files("s3://data").map(lambda sample: len(sample["bytes"]))
        batches = fb.Loader(ds, 4, output="numpy", num_workers=1)
        total = lambda: sum(int(batch.sum()) for batch in batches)
        print(ds[0], total(), flush=True)
        if child := os.fork():
            os.waitpid(child, 0)
        print(total(), flush=True)
    """
    assert finish(start(code))[0].split() == ["1000", "12000", "12000", "12000"]


def test_workers_share_a_large_array_and_hold_nothing_for_each_sample():
    def private(count):
        before = helpers(WORKER)
        with loader(np.arange(count), 1000, shuffle=True, num_workers=2) as batches:
            loop = iter(batches)
            for _ in range(4):
                next(loop)
            ours = [each for each in helpers(WORKER) if each not in before]
            return max(each.memory_info().rss - each.memory_info().shared for each in ours)

    if sys.platform != "linux":
        pytest.skip("it reads Linux's count of shared pages")
    assert private(10_000_000) < private(10_000) + 10e6  # The array takes 80 MB.
