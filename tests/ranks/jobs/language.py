"""The guide's script, made short. It is killed at the step that the argument names."""

import os
import signal
import sys

import torch.distributed as dist
from transformers import Trainer

from tests.ranks.jobs import report
from tests.test_docs import code_of

SHORT = {"50257": "400", "=1000": "=5", "=3000": "=12", "=500": "=3", "=100,": "=1,"}
code = code_of("docs/guides/language.md")
for long, short in SHORT.items():
    code = code.replace(long, short)
train_one_step = Trainer.training_step


def training_step(trainer, *arguments):
    if str(trainer.state.global_step) == sys.argv[2]:
        report("killed", True)
        dist.barrier()
        os.kill(os.getpid(), signal.SIGKILL)
    return train_one_step(trainer, *arguments)


Trainer.training_step = training_step
exec(code, names := {})
report("losses", [log["loss"] for log in names["trainer"].state.log_history if "loss" in log])
report("state", names["loader"].state_dict())
