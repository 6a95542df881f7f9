"""Packed text on ranks that share a process group and no cache."""

import torch.distributed as dist

import forebay as fb
from tests.language.texts import tokenizer
from tests.ranks.jobs import FOLDER, report


def rows():
    return fb.read_jsonl(FOLDER / "web").tokenize(tokenizer()).pack(128)


dist.init_process_group("gloo")
options = {"shuffle": True, "shuffle_bytes": "2MB", "output": "numpy"}
sizes = [len(batch["labels"]) for batch in fb.Loader(rows(), 64, **options)]
report("rows", sum(sizes))
report("steps", len(sizes))
endless = fb.Loader(rows(), 64, batches_per_epoch=len(sizes) * 9 // 10, **options)
list(endless)
dist.barrier()
report("state", endless.state_dict())
dist.barrier()
