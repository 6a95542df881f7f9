"""Ask the trainer that runs this process how it has arranged the ranks. None is imported here."""

import gc
import math
import sys
from types import FrameType
from typing import Any

_LIGHTNING = ("lightning.pytorch", "pytorch_lightning")
_FABRIC = ("lightning.fabric", "lightning_fabric")
_SHARE_A_BATCH = ("tp", "cp")  # Accelerate's names for tensor and context parallelism.


def data_parallel(distributed: Any) -> tuple[int, int] | None:
    """This rank's place among the model's copies and their number, if a trainer knows them."""
    trainer = lightning_trainer()
    strategy = _fabric_strategy(distributed) if trainer is None else trainer.strategy
    if getattr(strategy, "_device_mesh", None) is not None:
        found = strategy.distributed_sampler_kwargs
        return found["rank"], found["num_replicas"]
    if trainer is None and (size := _accelerate_model_size()) > 1:
        return distributed.get_rank() // size, distributed.get_world_size() // size
    groups = sys.modules.get("deepspeed.utils.groups")
    if (mesh := getattr(groups, "mesh_device", None)) is not None:
        return mesh["data_parallel"].get_local_rank(), mesh["data_parallel"].size()
    if hasattr(units := getattr(groups, "mpu", None), "get_data_parallel_rank"):
        return units.get_data_parallel_rank(), units.get_data_parallel_world_size()  # type: ignore[union-attr]
    return None


def lightning_trainer() -> Any:
    """The `Trainer` that has called us, if any. Lightning tells a loader nothing about itself."""
    modules = [sys.modules.get(f"{name}.trainer.trainer") for name in _LIGHTNING]
    kinds = tuple(module.Trainer for module in modules if hasattr(module, "Trainer"))  # type: ignore[union-attr]
    frame: FrameType | None = sys._getframe() if kinds else None
    while frame is not None:
        is_lightnings = frame.f_globals.get("__name__", "").startswith(_LIGHTNING)
        if is_lightnings and isinstance(caller := frame.f_locals.get("self"), kinds):
            return caller
        frame = frame.f_back
    return None


def uses_lightning() -> bool:
    return any(name in sys.modules for name in _FABRIC)


def _fabric_strategy(distributed: Any) -> Any:
    """Fabric is never on the stack, so its strategy is looked for among all objects.

    That takes a tenth of a second, so first its mesh has to show in the process groups' names.
    """
    names = {getattr(each, "group_desc", "") for each in distributed.distributed_c10d._world.pg_map}
    if names.isdisjoint(["mesh_data_parallel", "mesh_tensor_parallel"]):
        return None
    for name in _FABRIC:
        if (module := sys.modules.get(f"{name}.strategies.model_parallel")) is not None:
            kind = module.ModelParallelStrategy
            for each in reversed(gc.get_referrers(kind, *kind.__subclasses__())):
                if issubclass(type(each), kind) and each._device_mesh is not None:
                    return each
    return None


def _accelerate_model_size() -> int:
    """How many neighbouring ranks hold one copy of the model. `Trainer` uses Accelerate too."""
    module = sys.modules.get("accelerate.state")
    state = getattr(getattr(module, "AcceleratorState", None), "_shared_state", {})
    if (mesh := state.get("ds_device_mesh", state.get("device_mesh"))) is None:
        return 1
    return math.prod(mesh[name].size() for name in _SHARE_A_BATCH if name in mesh.mesh_dim_names)
