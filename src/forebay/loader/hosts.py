"""Keep a loader correct inside torch's DataLoader and Accelerate, without importing either."""

import functools
import sys
from typing import Any

from forebay._errors import UsageError
from forebay.loader.options import LoaderOptions


def check_dataloader_worker(options: LoaderOptions, made_here: bool, epoch_chosen: bool) -> None:
    """Refuse a loop in a worker of torch's DataLoader that would repeat samples or an order."""
    data = sys.modules.get("torch.utils.data")
    worker = data and data.get_worker_info()
    if not data or not worker or not isinstance(worker.dataset, data.IterableDataset):
        return
    if worker.num_workers > 1 and not (made_here and _has_own_share(options, worker)):
        problem = f"each of its {worker.num_workers} workers would give every sample"
    elif not (made_here or epoch_chosen or options.in_file_order):
        problem = "the worker's copy of the Loader would give the same order in every epoch"
    else:
        return
    raise UsageError(
        f"a Loader is being iterated in a worker of torch's DataLoader, and {problem}. Iterate the "
        "Loader itself, which has workers of its own, or give the DataLoader num_workers=0. Where "
        "each worker makes a Loader over data of its own, pass world_size=1."
    )


def _has_own_share(options: LoaderOptions, worker: Any) -> bool:
    """Whether the user has counted the DataLoader's workers among the loader's ranks."""
    if options.world_size == 1:
        return True
    if options.foreign_sampler:
        return bool(getattr(options.sampler, "num_replicas", 1) % worker.num_workers == 0)
    if options.rank is None or options.world_size is None:
        return False
    processes, rest = divmod(options.world_size, worker.num_workers)
    return not rest and worker.id in (options.rank % worker.num_workers, options.rank // processes)


def allow_uneven_gathers() -> None:
    """Let Accelerate gather tensors whose lengths differ between ranks.

    It expects an epoch's last batches to be padded with repeats, and a loader's are not. Without
    `fb.adapt` a loader never sees the `Accelerator`, so the method is replaced on its class.
    """
    module = sys.modules.get("accelerate.accelerator")
    if module is None or hasattr(module.Accelerator.gather, "allows_uneven"):
        return
    torch = sys.modules["torch"]
    gather_even = module.Accelerator.gather

    def gather_one(accelerator: Any, tensor: Any) -> Any:
        if not tensor.ndim:
            return gather_even(accelerator, tensor)
        sizes = gather_even(accelerator, torch.tensor([len(tensor)], device=tensor.device)).tolist()
        if len(set(sizes)) == 1:
            return gather_even(accelerator, tensor)
        padding = tensor.new_zeros(max(sizes) - len(tensor), *tensor.shape[1:])
        parts = gather_even(accelerator, torch.cat([tensor, padding])).chunk(len(sizes))
        return torch.cat([part[:size] for part, size in zip(parts, sizes, strict=True)])

    @functools.wraps(gather_even)
    def gather(self: Any, tensor: Any) -> Any:
        if self.num_processes == 1:
            return gather_even(self, tensor)
        apply = sys.modules["accelerate.utils"].recursively_apply
        return apply(functools.partial(gather_one, self), tensor, error_on_other_type=True)

    gather.allows_uneven = True  # type: ignore[attr-defined]
    module.Accelerator.gather = gather
