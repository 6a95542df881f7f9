"""Several jobs read every kind of data through one cache while all that can go wrong does.

    python -m tests.chaos.run --rounds 20 --outage 60

Each job must deliver exactly the batches of a clean local run. The seed fixes the faults and their
order, but not the moment at which each meets a job.
"""

import argparse
import os
import random
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import psutil

import tests.conftest  # noqa: F401  (It keeps the cloud clients on loopback.)
from forebay.cli.slowstore import serving
from tests.chaos import job
from tests.chaos.data import write_all
from tests.data import alive, entries, helpers, until
from tests.servers import SlowStore

JOBS = 3
ROUND_LIMIT_S = 200
NETWORK = {"throttle": 0.2, "cut": 0.05, "straggle": 0.02, "straggle_ms": 500}
FAULTS = ["kill_job", "kill_worker", "kill_fetcher", "suspend", "damage", "delete", "wipe"]


class Round:
    def __init__(self, store, folder, seed, outage_s):
        self.store, self.folder, self.outage_s = store, folder, outage_s
        self.rng, self.cache = random.Random(seed), folder / "cache"
        self.seeds = [JOBS * seed + number for number in range(JOBS)]
        self.limit = "1GB" if seed % 2 else "200KB"
        self.seen, self.struck = set(), Counter()
        self.jobs = {seed: self.start(seed) for seed in self.seeds}

    def start(self, seed):
        command = [sys.executable, "-m", "tests.chaos.job", "s3://data", str(seed), self.log(seed)]
        settings = {"FOREBAY_CACHE_DIR": str(self.cache), "FOREBAY_CACHE_LIMIT": self.limit}
        environment = os.environ | settings | {"AWS_ENDPOINT_URL": self.store.url}
        with (self.folder / "messages").open("a") as messages:
            return subprocess.Popen(command, env=environment, stderr=messages)

    def log(self, seed):
        return self.folder / f"{seed}.log"

    def progress(self):
        return sum(log.stat().st_size for log in self.folder.glob("*.log"))

    def running(self):
        return [seed for seed, process in self.jobs.items() if process.poll() is None]

    def run(self):
        deadline = time.monotonic() + ROUND_LIMIT_S + self.outage_s
        faults = [*self.rng.sample(FAULTS, len(FAULTS)), "outage"]
        try:
            while self.running():
                assert time.monotonic() < deadline, f"it hangs:\n{self.messages()}"
                before = self.progress()  # A fault for each step forward, on any machine.
                time.sleep(self.rng.uniform(0.1, 0.6))
                self.seen |= set(psutil.Process().children(recursive=True))
                if self.progress() > before and (seeds := self.running()):
                    fault = faults.pop(0)
                    with suppress(psutil.NoSuchProcess, FileNotFoundError):
                        self.struck[fault] += bool(getattr(self, fault)(self.rng.choice(seeds)))
                    faults += [fault] * (fault != "outage")
        finally:
            for process in self.jobs.values():
                process.kill()
        assert not any(process.wait() for process in self.jobs.values()), self.messages()

    def messages(self):
        return (self.folder / "messages").read_text()[-4000:]

    def kill_job(self, seed):
        self.jobs[seed].kill()
        self.jobs[seed].wait()
        self.jobs[seed] = self.start(seed)
        return True

    def kill_worker(self, seed):
        return self.kill_one(helpers("forebay.loader.workers.worker", self.jobs[seed].pid))

    def kill_fetcher(self, seed):
        return self.kill_one(helpers("forebay.fetch.fetcher.server", self.jobs[seed].pid))

    def kill_one(self, processes):
        for process in self.rng.sample(processes, min(1, len(processes))):
            process.kill()
        return processes

    def suspend(self, seed):
        family = [top := psutil.Process(self.jobs[seed].pid), *top.children(recursive=True)]
        for sent, pause in ((signal.SIGSTOP, 1), (signal.SIGCONT, 0)):
            for process in family:
                with suppress(psutil.NoSuchProcess):
                    process.send_signal(sent)
            time.sleep(pause)
        return True

    def some_entries(self):
        return [path for path in entries(self.cache) if self.rng.random() < 0.3]

    def damage(self, seed):
        """Through a new file, so that it counts as damage before the entry is opened."""
        for path in (chosen := self.some_entries()):
            data = path.read_bytes()
            at = self.rng.randrange(len(data) + 1)
            (self.folder / "damaged").write_bytes(
                data[:at] + self.rng.choice([b"", b"!" + data[at:-1]])
            )
            (self.folder / "damaged").replace(path)
        return chosen

    def delete(self, seed):
        for path in (chosen := self.some_entries()):
            path.unlink()
        return chosen

    def wipe(self, seed):
        shutil.rmtree(self.cache, ignore_errors=True)
        return True

    def outage(self, seed):
        self.store.set(throttle=1)
        time.sleep(self.outage_s)
        self.store.set(**NETWORK)
        return True

    def compare(self):
        """How many batches there were, all of them right."""
        count, root = 0, self.store.root / "data"
        for seed in self.seeds:
            kinds = job.kinds_in_turn(seed)
            clean = [line[:2] for kind in kinds for line in job.batches(root, kind, seed, {}, 0)]
            assert [tuple(line[:2]) for line in job.read_log(self.log(seed))] == clean
            count += len(clean)
        return count


def chaos(folder, rounds, seed=0, outage_s=2.0):
    """The number of batches that were compared, and of each fault that struck."""
    write_all(folder / "store" / "data")
    total = Counter()
    with serving(folder / "store", latency_ms=5, **NETWORK) as url:
        ours = set(psutil.Process().children(recursive=True))
        for number in range(seed, seed + rounds):
            (folder / str(number)).mkdir()
            each = Round(SlowStore(folder / "store", url), folder / str(number), number, outage_s)
            each.run()
            until(lambda: not alive(each.seen - ours))  # noqa: B023
            total += each.struck + Counter(batches=each.compare())
    return total


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--outage", type=float, default=60, help="seconds, once a round")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["FOREBAY_CACHE_DIR"] = f"{scratch}/clean"
        print(dict(chaos(Path(scratch), options.rounds, options.seed, options.outage)))
