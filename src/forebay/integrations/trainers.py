"""`fb.adapt`, for the trainers that would otherwise treat a loader as one of torch's."""

import sys
from typing import Any, TypeVar

from forebay._errors import UsageError
from forebay.loader.hosts import allow_uneven_gathers

T = TypeVar("T")


def adapt(host: T) -> T:
    """Teach a Hugging Face `Trainer` or an `Accelerator` to use loaders, and return it.

        trainer = fb.adapt(Trainer(model, args, train_dataset=loader, eval_dataset=validation))

        accelerator = fb.adapt(Accelerator())
        model, optimizer, loader = accelerator.prepare(model, optimizer, loader)

    Lightning and plain PyTorch take a loader as it is.
    """
    if _is(host, "accelerate.accelerator", "Accelerator"):
        from forebay.integrations.accelerator import AcceleratorMixin

        _mix(host, AcceleratorMixin)
        allow_uneven_gathers()
    elif _is(host, "transformers.trainer", "Trainer"):
        if not hasattr(host, "get_resumed_dataloader"):
            raise UsageError(
                "this release of transformers cannot resume a loader within an epoch: its Trainer "
                "has no get_resumed_dataloader. Run: pip install --upgrade transformers"
            )
        from forebay.integrations.hf_trainer import TrainerMixin

        adapt(host.accelerator)  # type: ignore[attr-defined]
        _mix(host, TrainerMixin)
    else:
        raise UsageError(
            f"adapt takes a transformers.Trainer or an accelerate.Accelerator, not {host!r:.60}. "
            "Lightning takes a loader as it is."
        )
    return host


def _is(host: object, module: str, name: str) -> bool:
    return module in sys.modules and isinstance(host, getattr(sys.modules[module], name))


def _mix(host: Any, mixin: type) -> None:
    """Give `host` a new class that puts `mixin` over its own, which may be any subclass."""
    if not isinstance(host, mixin):
        host.__class__ = type(type(host).__name__, (mixin, type(host)), {})
