"""The kernel's other builds: under the sanitizers, and for Arm."""

import os
import random
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.kernel.jpegs import SAMPLINGS, jpeg, mutations

HERE = Path(__file__).parent
SOURCE = HERE.parents[1] / "src" / "forebay" / "kernel" / "c"
FINDINGS = sorted((HERE / "findings").glob("*"))  # The inputs on which `make fuzz` has failed.


def need(*programs):
    if missing := [name for name in programs if shutil.which(name) is None]:
        (pytest.fail if os.environ.get("REQUIRE_KERNEL") else pytest.skip)(f"no {missing[0]}")


def build(folder, compiler, *flags):
    need(compiler)
    sources = [path for path in SOURCE.glob("*.c") if path.name != "module.c"]
    program = folder / "replay"
    options = ["-std=c11", "-ffp-contract=off", "-DREPLAY", f"-I{SOURCE}", "-o", program]
    subprocess.run([compiler, *flags, *options, HERE / "fuzz.c", *sources, "-lm"], check=True)
    return program


def hashes(*command):
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    return [line.split()[0] for line in done.stdout.splitlines()]


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("inputs"), random.Random(0)
    photos = [jpeg(rng, 300, 200, kind, 95, restart) for kind in SAMPLINGS for restart in (0, 9)]
    for number, data in enumerate([*mutations(seed=1, count=2200), *photos * 4]):
        chooses_the_crop = rng.randbytes(16) if data.endswith(b"\xff\xd9") else b""
        (folder / str(number)).write_bytes(data + chooses_the_crop)
    return [*folder.iterdir(), *FINDINGS]


def test_no_input_trips_a_sanitizer_and_arm_gives_the_same_pixels(tmp_path, inputs):
    sanitized = ["-O1", "-g", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
    here = hashes(build(tmp_path, "cc", *sanitized), *inputs)
    assert len(here) == len(inputs)
    assert len(set(here)) > len(inputs) // 4  # Many were decoded, and not just refused.
    need("qemu-aarch64")
    arm = build(tmp_path, "aarch64-linux-gnu-gcc", "-O3", "-static", "-Wall", "-Werror")
    assert hashes("qemu-aarch64", arm, *inputs) == here
