"""The kernel is built into one wheel for all Pythons, and everything works without it."""

import json
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

import forebay as fb
from tests.decoders.pictures import encode, photo
from tests.kernel.ways import kernel

PROJECT = Path(__file__).parents[2]
PROGRAM = """
import sys, forebay as fb
with fb.Loader(fb.read_images(sys.argv[1], fb.Resize(32)), 2, output="numpy") as loader:
    total = sum(int(batch["image"].sum()) for batch in loader)
    print(fb.__file__, total, loader.stats(), sep="\\n")
"""


@pytest.fixture
def photos(tmp_path):
    (folder := tmp_path / "photos").mkdir()
    for number in range(4):
        (folder / f"{number}.jpg").write_bytes(encode(photo(seed=number), "JPEG"))
    return folder


def install(folder, **variables):
    """Build a copy of the project with pip, and give its wheel's name and unpacked folder."""
    source = folder / "source"
    built = shutil.ignore_patterns("*.so", "*.egg-info", "__pycache__")
    shutil.copytree(PROJECT / "src", source / "src", ignore=built)
    for name in ("pyproject.toml", "setup.py", "README.md", "LICENSE"):
        shutil.copy(PROJECT / name, source)
    options = ["--quiet", "--no-deps", "--no-index", "--no-build-isolation", "-w", folder]
    command = [sys.executable, "-m", "pip", "wheel", *options, source]
    subprocess.run(command, env=os.environ | variables, check=True)
    (wheel,) = folder.glob("*.whl")
    zipfile.ZipFile(wheel).extractall(folder / "site")
    return wheel.name, folder / "site"


def train(site, photos):
    environment = os.environ | {"PYTHONPATH": str(site)}
    printed = subprocess.check_output([sys.executable, "-c", PROGRAM, photos], env=environment)
    module, total, stats = printed.decode().split("\n", 2)
    assert module.startswith(str(site))
    return total, stats


def test_pip_builds_the_kernel_and_succeeds_without_a_compiler(tmp_path, photos):
    name, site = install(tmp_path / "with")
    assert "-cp311-abi3-" in name
    files = {path.name for path in site.rglob("*")}
    assert {"_native.abi3.so", "py.typed", "__init__.pyi"} <= files
    total, stats = train(site, photos)
    assert "kernel" not in stats

    _, site = install(tmp_path / "without", CC="no-such-compiler")
    same_total, stats = train(site, photos)
    assert "C kernel was not built" in stats
    assert same_total == total


def test_stats_and_doctor_say_when_it_is_turned_off(photos):
    def stats(dataset):
        with fb.Loader(dataset, 2, num_workers=0, output="numpy") as loader:
            list(loader)
            return str(loader.stats())

    def doctor():
        command = [Path(sys.executable).with_name("forebay"), "doctor", photos, "--json"]
        return json.loads(subprocess.check_output(command))

    with kernel("0"):
        assert stats(fb.read_images(photos, fb.Resize(32)).cache()).count("FOREBAY_KERNEL=0") == 1
        assert "kernel" not in stats(fb.read_files(photos))
        report = doctor()
    assert (report["kernel"], "FOREBAY_KERNEL=0" in report["advice"][0]) == (False, True)
    report = doctor()
    assert (report["kernel"], "kernel" in " ".join(report["advice"])) == (True, False)
