"""One job of the chaos run: it logs each batch's hash, and resumes from its log when restarted.

python -m tests.chaos.job ROOT SEED LOG
"""

import hashlib
import json
import random
import resource
import sys
from pathlib import Path

import forebay as fb
from tests.chaos.data import KINDS, OPTIONS, as_text

EPOCHS = 2


def batches(root, kind, seed, state, workers):
    """Each batch's name and hash, with the state after it."""
    ds = KINDS[kind](f"{root}/{kind}")
    options = {"seed": seed, "shuffle": True} | OPTIONS.get(kind, {})
    with fb.Loader(ds, 8, output="numpy", num_workers=workers, **options) as loader:
        loader.load_state_dict(state)
        while (state := loader.state_dict())["epoch"] + state["finished"] < EPOCHS:
            for batch in loader:
                state = loader.state_dict()
                digest = hashlib.md5(as_text(batch).encode()).hexdigest()
                yield f"{kind} {state['epoch']} {state['step']}", digest, state


def read_log(log):
    """A line that a kill cut short is left out."""
    lines = log.read_text().split("\n") if log.exists() else []
    return [json.loads(line) for line in lines if line.endswith("]")]


def kinds_in_turn(seed):
    return random.Random(seed).sample(list(KINDS), len(KINDS))


def main(root, seed, log):
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
    states = {name.split()[0]: state for name, _, state in read_log(log)}
    with log.open("a") as out:
        for kind in kinds_in_turn(seed):
            for line in batches(root, kind, seed, states.get(kind, {}), workers=2):
                out.write("\n" + json.dumps(line))
                out.flush()


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), Path(sys.argv[3]))
