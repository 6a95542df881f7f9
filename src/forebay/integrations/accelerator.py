"""What `fb.adapt` adds to an `accelerate.Accelerator`."""

import weakref
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch
from accelerate.state import GradientState
from accelerate.utils import send_to_device

from forebay._errors import UsageError
from forebay.loader.loader import Loader

_MICRO_BATCH = "train_micro_batch_size_per_gpu"
_divided = weakref.WeakSet[Loader]()


def split_batches(loader: Loader, accelerator: Any) -> None:
    """With Accelerate's `split_batches`, the size that a loader was given is that of all ranks."""
    if not accelerator.split_batches or loader in _divided:
        return
    ranks = loader._options.ranks().world_size
    size, rest = divmod(loader.batch_size, ranks)
    if rest:
        raise UsageError(
            f"split_batches=True cannot divide a batch of {loader.batch_size} among {ranks} ranks. "
            f"Give the Loader a batch_size that is a multiple of {ranks}."
        )
    loader.close()
    loader._options = replace(loader._options, batch_size=size)
    _divided.add(loader)


class PreparedLoader:
    """A loader whose batches are on the device, and whose last batch Accelerate knows of."""

    remainder = 0  # No sample is repeated, so there is none to trim.

    def __init__(
        self,
        loader: Loader,
        device: torch.device | None,
        collate_fn: Callable[[list[Any]], Any] | None = None,
    ) -> None:
        self.loader = loader
        self._device = device
        self._collate_fn = collate_fn
        self.end_of_dataloader = False

    def __getattr__(self, name: str) -> Any:
        if name == "loader":  # It is not set yet while this object is being unpickled.
            raise AttributeError(name)
        return getattr(self.loader, name)

    def __len__(self) -> int:
        return len(self.loader)

    def __iter__(self) -> Iterator[Any]:
        state = GradientState()
        state._add_dataloader(self)
        batches = self.loader if self._collate_fn is None else self.loader._loop(self._collate_fn)
        try:
            for batch in batches:
                self.end_of_dataloader = self.loader._position.finished
                yield batch if self._device is None else send_to_device(batch, self._device)
        finally:
            self.end_of_dataloader = False
            state._remove_dataloader(self)


class AcceleratorMixin:
    """Lets an `Accelerator` prepare loaders, and keeps their state in its checkpoints."""

    def prepare(self: Any, *objects: Any, **options: Any) -> Any:
        given = [self.prepare_data_loader(x) if isinstance(x, Loader) else x for x in objects]
        sizes = [each.batch_size for each in given if isinstance(each, PreparedLoader)]
        plugin = self.deepspeed_plugin
        if sizes and plugin is not None and plugin.is_auto(_MICRO_BATCH):
            # Accelerate would look for one of torch's DataLoaders, to take its batch size.
            plugin.deepspeed_config[_MICRO_BATCH] = (min if plugin.is_train_batch_min else max)(
                sizes
            )
        return super().prepare(*given, **options)  # type: ignore[misc]

    def prepare_data_loader(self: Any, data_loader: Any, *arguments: Any, **options: Any) -> Any:
        if isinstance(data_loader, Loader):
            if data_loader not in self._custom_objects:
                self.register_for_checkpointing(data_loader)
            split_batches(data_loader, self)
            moves = self.device_placement and data_loader._options.device is None
            return PreparedLoader(data_loader, self.device if moves else None)
        return super().prepare_data_loader(data_loader, *arguments, **options)  # type: ignore[misc]

    def skip_first_batches(self, dataloader: Any, num_batches: int = 0) -> Any:
        if not isinstance(dataloader, PreparedLoader):
            return super().skip_first_batches(dataloader, num_batches)  # type: ignore[misc]
        position = dataloader.loader._position
        if num_batches != position.step and not (position.finished and num_batches == 0):
            raise UsageError(
                f"cannot skip {num_batches} batches: the loader is at batch {position.step}. "
                "accelerator.load_state() puts it where it was saved, so nothing need be skipped."
            )
        return dataloader
