"""DeepSpeed on CPUs: through Accelerate, and by itself with a model of two ranks."""

from types import SimpleNamespace

import deepspeed
import torch
import torch.distributed as dist
from accelerate import Accelerator, DeepSpeedPlugin, PartialState
from deepspeed.accelerator import get_accelerator

import forebay as fb
from tests.ranks.jobs import RANK, report

get_accelerator().create_op_builder = lambda name: None  # Compiling its operators takes minutes.
PartialState(cpu=True)  # Otherwise Accelerate finds no other rank without a GPU.


def train(model, backward, loader):
    seen = []
    for batch in loader:
        seen.append(batch.tolist())
        backward(model(batch[:, None] / 100).square().mean())
    return seen


def parts():
    model = torch.nn.Linear(1, 1)
    return model, torch.optim.Adam(model.parameters()), fb.Loader(range(40), 5, shuffle=True)


accelerator = fb.adapt(Accelerator(deepspeed_plugin=DeepSpeedPlugin(zero_stage=0)))
model, _, loader = accelerator.prepare(*parts())
report("accelerate", train(model, accelerator.backward, loader))
report("micro batch", model.train_micro_batch_size_per_gpu())

alone = [dist.new_group([rank]) for rank in range(2)][RANK]
units = SimpleNamespace(
    get_data_parallel_group=lambda: alone,
    get_data_parallel_rank=lambda: 0,
    get_data_parallel_world_size=lambda: 1,
    get_model_parallel_group=lambda: dist.group.WORLD,
    get_model_parallel_rank=lambda: RANK,
    get_model_parallel_world_size=lambda: 2,
)
model, optimizer, loader = parts()
config = {"train_micro_batch_size_per_gpu": 5}
engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, mpu=units, config=config)
report("model parallel", train(engine, engine.backward, loader))
