"""Write fixtures/. Run it only on the released source, commit e011dc2, never on later code:

    git worktree add ../release e011dc2
    PYTHONPATH=../release/src python -m tests.release.write

The fixtures are what users of that release have, so a later run would pin nothing. The inputs are
made only if fixtures/inputs.tar.xz is missing.
"""

import io
import json
import lzma
import os
import re
import subprocess
import sys
import tarfile
import tempfile
from itertools import islice
from pathlib import Path

import forebay as fb
from tests.data import loader
from tests.release import cases
from tests.release.inputs import make_inputs
from tests.release.reading import (
    FIXTURES,
    Place,
    batch_digest,
    ids_after,
    made_entries,
    pixel_makers,
    serving_inputs,
    unpack_inputs,
)

RELEASE = "e011dc2"
FILLING_EPOCHS = 1500
BYTES_OF_A_FILE = re.compile(r"[0-9a-f]{32}-\d+-\d+")


def check_source():
    command = ["git", "diff", "--quiet", RELEASE, "--", "."]
    if subprocess.run(command, cwd=Path(fb.__file__).parent).returncode:
        sys.exit(f"{fb.__file__} is not the source of commit {RELEASE}.")


def pack(name, files):
    """`files` maps each member's name to its path."""
    stream = io.BytesIO()
    with tarfile.open(fileobj=stream, mode="w") as archive:
        for member_name, path in sorted(files.items()):
            member = tarfile.TarInfo(member_name)
            member.size = path.stat().st_size
            archive.addfile(member, io.BytesIO(path.read_bytes()))
    (FIXTURES / name).write_bytes(lzma.compress(stream.getvalue()))


def save(name, values):
    """One line for each case, so that a diff shows which changed."""
    lines = [f"{json.dumps(key)}: {json.dumps(value)}" for key, value in values.items()]
    (FIXTURES / name).write_text("{\n" + ",\n".join(lines) + "\n}\n")


def new_cache(scratch):
    os.environ["FOREBAY_CACHE_DIR"] = tempfile.mkdtemp(dir=scratch)
    return Path(os.environ["FOREBAY_CACHE_DIR"])


def write_inputs(folder):
    make_inputs(folder)
    paths = [path for path in folder.rglob("*") if path.is_file()]
    pack("inputs.tar.xz", {str(path.relative_to(folder)): path for path in paths})


def write_batches(place):
    digests = {
        name: batch_digest(case.dataset(place), **case.options)
        for name, case in cases.BATCHES.items()
    }
    save("batches.json", digests)


def write_states(place):
    states = {}
    for name, case in (cases.STATES | cases.STATES_OF_UNPROMISED_ORDERS).items():
        with loader(case.dataset(place), rank=0, **case.options) as batches:
            list(batches)
            list(islice(batches, cases.STEPS_TAKEN))
            state = batches.state_dict()
        assert state["finished"] == ("finished" in name), name
        states[name] = {
            "state": state,
            "ids": ids_after(state, case.dataset(place), **case.options),
        }
    save("states.json", states)


def write_indexes(place):
    for name, (reader, names) in cases.INDEXES.items():
        names = [names] if isinstance(names, str) else names
        command = [Path(sys.executable).with_name("forebay"), "index", "--out", FIXTURES / name]
        command += ["--format", reader.__name__.removeprefix("read_")]
        command += [f"{place.root}/{each}" for each in names]
        for option, value in place.storage_options.items():
            command += ["-s", f"{option}={value}"]
        subprocess.run(command, check=True)


def write_caches(place, scratch):
    files = {}
    digests = {}
    for name, case in (cases.CACHES | cases.STEP_CACHES).items():
        cache_dir = new_cache(scratch)
        digests[name] = batch_digest(case.dataset(place), **case.options)
        if name in cases.READ_IN_RANDOM_PARTS:
            with loader(case.dataset(place), **case.options) as batches:
                for _ in range(FILLING_EPOCHS):
                    list(batches)
        for path in made_entries(cache_dir):
            if not (name in cases.STEP_CACHES and BYTES_OF_A_FILE.fullmatch(path.name)):
                # Without the top folder, which is named after the user.
                files["/".join([name, *path.parts[-4:]])] = path
    pack("caches.tar.xz", files)
    save("caches.json", digests)


def main():
    check_source()
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        new_cache(scratch)
        if not (FIXTURES / "inputs.tar.xz").exists():
            write_inputs(scratch / "made")
        inputs = unpack_inputs(scratch / "store")
        save("pixel-makers.json", pixel_makers())
        write_batches(Place(str(inputs)))
        write_states(Place(str(inputs)))
        with serving_inputs(inputs) as store:
            write_indexes(store.place)
            write_caches(store.place, scratch)


if __name__ == "__main__":
    main()
