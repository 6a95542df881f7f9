"""The two ends of `make fuzz`: write the first inputs, and check those that the fuzzer has kept.

Sanitizers miss wrong pixels, so each kept input is also decoded with the kernel and without it.
"""

import random
import sys
from pathlib import Path

import forebay as fb
from tests.kernel.jpegs import any_jpeg
from tests.kernel.ways import has_same_outcome


def main(command, folder):
    if command == "seed":
        folder.mkdir(parents=True, exist_ok=True)
        rng = random.Random(0)
        for number in range(300):
            (folder / f"seed-{number}").write_bytes(any_jpeg(rng, 70) + rng.randbytes(16))
        return
    transforms = [None, *(fb.Resize((side, side)) for side in (2, 4, 8, 16))]
    files = sorted(folder.iterdir())
    wrong = [f for f in files if not all(has_same_outcome(f.read_bytes(), t) for t in transforms)]
    print(f"{len(wrong)} of {len(files)} inputs differ without the kernel.", *wrong, sep="\n")
    sys.exit(bool(wrong))


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
