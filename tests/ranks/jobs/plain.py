"""Plain PyTorch: a first job on three ranks, which is killed, and a second on two."""

import json
import os
import signal
import sys
import time

import torch
import torch.distributed as dist
from torch.utils.data import (
    DataLoader,
    DistributedSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
)

import forebay as fb
from tests.ranks.datasets import ids, loader, read
from tests.ranks.jobs import FOLDER, RANK, report

GLOBAL_BATCH, KILLED_AT = 12, 17
rows = read(FOLDER / "csv", "csv")


def run(batches):
    """With an all-reduce at each step, so that unequal numbers of steps would hang."""
    seen = []
    for batch in batches:
        dist.all_reduce(torch.ones(1))
        seen.append(ids(batch))
    return seen


def told(action):
    try:
        return action()
    except fb.ForebayError as error:
        return f"{type(error).__name__}: {error}"


def train(world, resume=False, killed=False):
    torch.manual_seed(0)
    model = torch.nn.Linear(2, 1).double()
    wrapped = torch.nn.parallel.DistributedDataParallel(model) if world > 1 else model
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    options = {"shuffle": True, "drop_last": True, "world_size": 1 if world == 1 else None}
    batches, first, step = fb.Loader(rows, GLOBAL_BATCH // world, **options), 0, 0
    if resume:
        saved = torch.load(FOLDER / "checkpoint.pt")
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
        batches.load_state_dict(saved["loader"])
        first = saved["epoch"]
    for epoch in range(first, 3):
        batches.set_epoch(epoch)
        for batch in batches:
            x = torch.stack([batch["id"] / 150, batch["label"] / 13], 1).double()
            optimizer.zero_grad()
            (wrapped(x) - x[:, :1].sin()).square().mean().backward()
            optimizer.step()
            if killed and (step := step + 1) == KILLED_AT:
                saved = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
                if RANK == 0:
                    saved |= {"loader": batches.state_dict(), "epoch": epoch}
                    torch.save(saved, FOLDER / "checkpoint.pt")
                dist.barrier()
                os.kill(os.getpid(), signal.SIGKILL)
    return torch.cat([each.flatten() for each in model.parameters()]).tolist()


def disagreements():
    def seeds():
        return run(loader(rows, 4, shuffle=True, seed=RANK))

    def listings():
        return run(loader(read(FOLDER / "csv" / ("*" if RANK else "000.csv"), "csv"), 4))

    def peek(mended=False, **options):
        each = loader(rows, 4, **options)
        if RANK == 0:
            next(iter(each))
        if mended:
            each.set_epoch(0)
        return run(each)

    def state():
        each, other = loader(rows, 4, shuffle=True), loader(rows, 8, shuffle=True, world_size=1)
        next(iter(other))
        if RANK == 0:
            each.load_state_dict(other.state_dict())
        return run(each)

    def alone():
        if RANK == 0:
            next(iter(loader(rows.take(30), 2, shuffle=True)))
            assert len(list(loader(read(FOLDER / "large", "csv"), 100, shuffle=True))) == 15
            assert len(list(loader(rows, 50, world_size=1))) == 3
        return run(loader(rows, 4, shuffle=True))

    def early_ends():
        each = loader(rows, 4, shuffle=True)
        for _ in range(20):
            for step, _ in enumerate(each):
                time.sleep(0.002 * RANK)  # No collective: rank 0 runs ahead.
                if step == 3:
                    break
        return run(each)

    checks = {
        "seeds": seeds,
        "listings": listings,
        "peek": lambda: peek(shuffle=True),
        "state on one": state,
        "mended peek": lambda: peek(mended=True, shuffle=True),
        "unshuffled peek": peek,
        "alone": alone,
        "early ends": early_ends,
    }
    for name, check in checks.items():
        dist.barrier()
        report(name, told(check))


def first():
    early = loader(rows, 4, shuffle=True)
    dist.init_process_group("gloo")
    report("early", [len(early), run(early), run(early)])
    with loader(read(FOLDER / "tar", "tar").map(dict), 2, shuffle=True, num_workers=4) as one:
        report("one tar", [len(one), run(one)])
    report("too few", told(lambda: run(loader(rows.take(2), 2))))
    for kind in ("csv", "tar"):
        large = read(f"s3://bucket/{kind}", kind)
        dist.barrier()
        with loader(large, 64, shuffle=True) as each:
            count = len(each)
        report(f"counted {kind}", [count, len(large), each.stats()["bytes_fetched"]])
    with loader(read("s3://bucket/bad", "csv"), 64, shuffle=True) as each:
        report("bad count", told(lambda: len(each)))
    train(3, killed=True)


def samplers():
    def seeded():
        return torch.Generator().manual_seed(RANK)

    for name, sampler in {
        "own list": list(range(RANK, 150, 2)),
        "own draws": WeightedRandomSampler([1] * 150, 75, generator=seeded()),
        "one list": list(range(20)),
        "one subset": SubsetRandomSampler(range(20), seeded()),
        "one rank": DistributedSampler(rows, 2, 0),
    }.items():
        each = loader(rows, 25, sampler=sampler)
        dist.barrier()
        report(name, told(lambda each=each: list(map(ids, each))))


def second():
    dist.init_process_group("gloo")
    report("resumed", train(2, resume=True))
    report("unbroken", train(1))
    report("evaluation", run(loader(rows.take(21), 5)))
    report("uneven", [ids(batch) for batch in loader(rows.take(21), 1, uneven=True)])
    report("sampler", run(loader(rows, 25, sampler=DistributedSampler(rows))))
    samplers()
    disagreements()
    broken = read(FOLDER / "broken", "images")
    report("broken", told(lambda: list(map(ids, loader(broken, 4))) and None))
    for name, sampler in {"skipping": None, "skipping labels": fb.PerLabel(4)}.items():
        options = {"shuffle": True, "on_error": "skip", "sampler": sampler}
        each, seen = loader(broken, 2, **options), []
        for batch in each:
            dist.all_reduce(torch.ones(1))
            seen.append([ids(batch), batch["image"].shape, json.dumps(each.state_dict())])
        (again := loader(broken, 2, **options)).load_state_dict(json.loads(seen[0][2]))
        report(name, {"seen": seen, "rest": run(again), "skipped": each.stats()["skipped"]})
    remote = read("s3://bucket/again", "csv")  # Its workers count, with the group's store open.
    stock = DataLoader(remote, 4, sampler=[-1, -2, 0, 1, 2], num_workers=2, timeout=100)
    report("forked", run(stock))
    dist.destroy_process_group()


{"first": first, "second": second}[sys.argv[2]]()
