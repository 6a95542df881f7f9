"""Run a module of tests.ranks.jobs under torchrun. Each rank leaves what it saw as JSON."""

import json
import os
import subprocess
import sys
from pathlib import Path

from tests.servers import free_port

PROJECT = Path(__file__).parents[2]
SECONDS = 200


def environment(folder, store=None):
    return os.environ | {
        "HOME": str(folder),
        "PYTHONPATH": str(PROJECT),
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        "CUDA_VISIBLE_DEVICES": "",
        "OMP_NUM_THREADS": "1",
        "AWS_ENDPOINT_URL": store or "http://127.0.0.1:9",
    }


def torchrun(job, ranks, folder, *arguments, store=None, killed=False, **settings):
    """For each of the job's checks, the results of all ranks. Every rank has its own cache."""
    address = ["--master-addr", "127.0.0.1", "--master-port", str(free_port())]
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", str(ranks)]
    command += [*address, "-m", f"tests.ranks.jobs.{job}", str(folder), *arguments]
    variables = environment(folder, store) | settings
    for old in folder.glob("rank-*.json"):
        old.unlink()
    with (
        (log := folder / "log").open("w") as stream,
        subprocess.Popen(command, env=variables, cwd=folder, stdout=stream, stderr=stream) as run,
    ):
        try:
            run.wait(SECONDS)
        finally:
            run.terminate()  # torchrun passes it on.
    assert bool(run.returncode) == killed, log.read_text()[-6000:]
    assert not killed or "SIGKILL" in log.read_text(), log.read_text()[-6000:]
    seen = [json.loads((folder / f"rank-{rank}.json").read_text()) for rank in range(ranks)]
    return {name: [each.get(name) for each in seen] for name in seen[0]}


def flat(nested):
    return [i for each in nested for i in flat(each)] if isinstance(nested, list) else [nested]


def steps(ranks):
    """The global batches, from each rank's own."""
    return [sorted(flat(list(step))) for step in zip(*ranks, strict=True)]
