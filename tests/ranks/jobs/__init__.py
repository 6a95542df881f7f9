"""Programs for torchrun, written as users write them."""

import json
import os
import sys
from pathlib import Path

FOLDER, RANK = Path(sys.argv[1]), int(os.environ["RANK"])
os.environ["FOREBAY_CACHE_DIR"] = str(FOLDER / f"cache-{RANK}")
_seen = {}


def report(name, value):
    _seen[name] = value
    (FOLDER / f"rank-{RANK}.json").write_text(json.dumps(_seen))
