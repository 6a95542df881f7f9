"""A mapped file that is cut short in the middle of a read is an error, and ends no process."""

import gzip
import shutil
import signal
import subprocess
import sys
import textwrap

import numpy as np
import pytest

from tests.formats.columnar.helpers import blobs, save
from tests.formats.converted.samples import FILES
from tests.storage.archives.packing import pack

# The file is emptied just after its n-th check, for every n in turn, so every read meets it once.
JOB = """
    import faulthandler, os, shutil, sys
    import forebay as fb
    from forebay.fetch.client import Session

    reader, source, victim, restore = sys.argv[1:]
    shutil.copy(victim, whole := os.environ["FOREBAY_CACHE_DIR"] + "-whole")
    check = Session.check

    def check_and_empty(session, file):
        global checks_left
        if emptied and restore:  # As a copy that keeps the time of change would leave it.
            shutil.copyfile(whole, victim)
            os.utime(victim, ns=(changed, changed))
        check(session, file)
        if file.url.startswith(victim):
            checks_left -= 1
            if checks_left == 0:
                emptied.append(os.truncate(victim, 0))

    def epoch(shuffle):
        dataset = getattr(fb, reader)(source)
        with fb.Loader(dataset, 1000, shuffle=shuffle, num_workers=0, collate_fn=repr) as loader:
            return list(loader)

    expected = {shuffle: epoch(shuffle) for shuffle in (False, "global")}
    faulthandler.enable()  # It displaces Forebay's handler.
    Session.check = check_and_empty
    errors = 0
    for shuffle in expected:
        for checks in range(1, 16):
            shutil.copyfile(whole, victim)
            changed, checks_left, emptied = os.stat(victim).st_mtime_ns, checks, []
            try:
                assert epoch(shuffle) == expected[shuffle]
            except fb.SourceError as error:
                assert victim in str(error), error
                errors += 1
    assert errors
"""


def run(code, *arguments):
    command = [sys.executable, "-c", textwrap.dedent(code), *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=300, check=False)


def written(kind, folder):
    """The reader's name, its source and the file to empty."""
    if kind in ("stream", "file", "file-lz4"):
        table = blobs(40, 200).append_column("words", [[["a", "b"]] * 40])
        path = save(folder / "rows", table, kind, rows=16)
        return "read_arrow", path, path
    if kind == "npy":
        np.save(path := folder / "rows.npy", np.arange(1, 4001).reshape(40, 100))
        return "read_numpy", path, path
    if kind == "tar":
        path = pack(folder / "rows.tar", {f"{n}.txt": f"text {n}" for n in range(40)})
        return "read_webdataset", path, path
    if kind == "beton":
        path = folder / "rows.beton"
        path.write_bytes(gzip.decompress((FILES / "beton/types.beton.gz").read_bytes()))
        return "read_beton", path, path
    reader, fixture, pattern = {
        "mds": ("read_mds", "mds/types", "*.mds"),
        "litdata": ("read_litdata", "litdata/types", "*.bin"),
        "litdata-arrow": ("read_litdata", "litdata/arrow", "*.bin"),
    }[kind]
    source = shutil.copytree(FILES / fixture, folder / "data")
    victim = min(source.glob(pattern))
    return reader, source, victim


@pytest.mark.parametrize(
    "kind", ["stream", "file-lz4", "npy", "tar", "beton", "mds", "litdata", "litdata-arrow"]
)
def test_emptying_a_file_at_any_moment_is_an_error_that_names_it(tmp_path, kind):
    done = run(JOB, *written(kind, tmp_path), "")
    assert done.returncode == 0, done.stderr


def test_a_file_that_is_put_back_as_it_was_gives_no_zeros(tmp_path):
    done = run(JOB, *written("npy", tmp_path), "restore")
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize(
    "fault",
    ["os.truncate(path, 0); own[5000]", "os.kill(os.getpid(), signal.SIGBUS); time.sleep(60)"],
)
def test_any_other_bus_error_goes_to_the_handler_that_was_there(tmp_path, fault):
    job = f"""
        import faulthandler, mmap, os, resource, signal, sys, time
        import forebay as fb

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        dataset = fb.read_numpy(path := sys.argv[1])
        dataset[0]
        faulthandler.enable()
        dataset[1]
        own = mmap.mmap(os.open(path, os.O_RDWR), 0)
        {fault}
    """
    done = run(job, written("npy", tmp_path)[1])
    assert done.returncode == -signal.SIGBUS and "Bus error" in done.stderr
