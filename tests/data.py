"""Small datasets, and ways to look at what a loader gives."""

import io
import os
import subprocess
import sys
import textwrap
import time

import numpy as np
import psutil
from PIL import Image

import forebay as fb
from tests.servers import write


def loader(dataset, batch_size=4, **options):
    """Inline and without torch, unless the test says otherwise."""
    return fb.Loader(dataset, batch_size, **{"output": "numpy", "num_workers": 0, **options})


def epoch(batches, column=None):
    """One epoch of a column, or of plain samples, as a list of lists."""
    return [np.asarray(batch if column is None else batch[column]).tolist() for batch in batches]


def flat(batches):
    return [value for batch in batches for value in batch]


def jpeg(seed, size=(48, 40)):
    pixels = np.random.default_rng(seed).integers(0, 256, (size[1] // 8, size[0] // 8, 3), np.uint8)
    Image.fromarray(pixels).resize(size).save(file := io.BytesIO(), "JPEG")
    return file.getvalue()


def photos(root, count=24, classes="abc"):
    write(root, {f"{classes[n % len(classes)]}/{n:03}.jpg": jpeg(n) for n in range(count)})
    return root


def blobs(root, count=40, size=1000):
    rng = np.random.default_rng(count)
    write(root, files := {f"{n:04}.bin": rng.bytes(size) for n in range(count)})
    return files


def start(code, *arguments, **environment):
    """Run `code` in an interpreter of its own, with `fb` and `sys` imported."""
    script = f"import sys, forebay as fb\n{textwrap.dedent(code)}"
    command = [sys.executable, "-c", script, *map(str, arguments)]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    return subprocess.Popen(command, text=True, env=os.environ | environment, **pipes)


def finish(process):
    """What it printed, and what it logged."""
    try:
        printed, logged = process.communicate(timeout=200)
    finally:
        process.kill()
    assert process.returncode == 0, logged
    return printed, logged


def until(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it did not happen in time"
        time.sleep(0.02)


def alive(processes):
    def running(process):
        try:
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    return list(filter(running, processes))


def helpers(module, parent=None):
    """The descendants of this process, or of `parent`, that run this module of Forebay's."""

    def runs(process):
        try:
            return module in process.cmdline()
        except psutil.Error:
            return False

    return list(filter(runs, psutil.Process(parent).children(recursive=True)))


def entries(cache_dir):
    return [path for path in cache_dir.glob("*/*/entries/*/*") if path.is_file()]
