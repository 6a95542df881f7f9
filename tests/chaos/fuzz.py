"""Damage files at random, and check that reading them ends quickly, in samples or in our own error.

python -m tests.chaos.fuzz --cases 2000
"""

import argparse
import logging
import os
import random
import resource
import shutil
import signal
import tempfile
import traceback
import warnings
from pathlib import Path

import forebay as fb
from tests.chaos.data import KINDS, write_all

MEMORY_CAP, CPU_CAP_S = 4 << 30, 20
NUMBERS = [0, 1, 255, 2**31 - 1, 2**32 - 1, 2**40, 2**63 - 1, 2**64 - 1]


def mutate(data, rng):
    """Mostly near an end, where headers and directories are."""
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 2, 6])):
        near = min(len(data) - 1, int(rng.expovariate(1 / 200)))
        at = rng.choice([near, len(data) - 1 - near, rng.randrange(len(data))])
        how = rng.random()
        if how < 0.08:
            return data[: at + 1]
        if how < 0.55:
            data[at] ^= 1 << rng.randrange(8)
        elif how < 0.65:
            data[at] = rng.choice(b'09-[{",\n')
        else:
            width = rng.choice([2, 4, 8])
            data[at : at + width] = rng.choice(NUMBERS).to_bytes(8, "little")[:width]
    return data


def case(root, kind, number):
    """Read with one file damaged. True if that was refused."""
    rng = random.Random(f"{kind} {number}")
    folder = root / "cases" / f"{kind}-{number}"
    shutil.copytree(root / kind, folder, copy_function=os.link)
    file = rng.choice(sorted(path for path in folder.rglob("*") if path.is_file()))
    data = mutate(file.read_bytes(), rng)
    file.unlink()
    file.write_bytes(data)
    options = {"shuffle": rng.choice([False, True, "global"]), "output": "numpy", "num_workers": 0}
    signal.setitimer(signal.ITIMER_PROF, CPU_CAP_S)
    try:
        with fb.Loader(KINDS[kind](str(folder)), 16, **options) as loader:
            for _ in loader:
                pass
    except fb.ForebayError as error:
        assert folder.name in str(error), f"it names no file: {error}"
        assert "MemoryError" not in str(error), f"it ran out of memory: {error}"
        return True
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        shutil.rmtree(folder)
    return False


def too_long(*_):
    raise TimeoutError(f"no end after {CPU_CAP_S} s of CPU")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases_to_repeat", nargs="*", metavar="KIND:NUMBER")
    parser.add_argument("--cases", type=int, default=0, help="of each kind")
    parser.add_argument("--kinds", default=",".join(KINDS))
    options = parser.parse_args()
    cases = [(kind, n) for kind in options.kinds.split(",") for n in range(options.cases)]
    cases += [(name.split(":")[0], int(name.split(":")[1])) for name in options.cases_to_repeat]
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_CAP, MEMORY_CAP))
    signal.signal(signal.SIGPROF, too_long)
    logging.disable()
    warnings.simplefilter("ignore")
    refused = faults = 0
    with tempfile.TemporaryDirectory() as scratch:
        fb.configure(cache_dir=f"{scratch}/cache", cache_limit="100MB")
        write_all(Path(scratch))
        for kind, number in cases:
            try:
                refused += case(Path(scratch), kind, number)
            except Exception:
                faults += 1
                print(f"{kind}:{number}", traceback.format_exc(-2), flush=True)
    print(f"{len(cases)} cases, {refused} refused, {faults} faults")
    return bool(faults)


if __name__ == "__main__":
    raise SystemExit(main())
