"""Move batches to a device. To a GPU they go through pinned memory, on a stream of their own."""

import copy
import dataclasses
from collections.abc import Callable, MutableMapping
from typing import Any

from forebay._errors import UsageError
from forebay._extras import require


class Device:
    """Where batches go. Make it in the training thread: "cuda" means that thread's current GPU."""

    def __init__(self, name: Any) -> None:
        torch = require("torch", "torch", "device=")
        self._torch = torch
        try:
            self._device = torch.empty(0, device=name).device
        except (AssertionError, RuntimeError, TypeError) as error:
            reason = str(error).partition("\n")[0]
            raise UsageError(f"cannot use device={name!r}: {reason}") from error
        self.copies_ahead = self._device.type == "cuda"
        self._stream: Any = torch.cuda.Stream(self._device) if self.copies_ahead else None

    def send(self, batches: list[Any]) -> list[Any]:
        """Copy batches to the GPU from a background thread, and wait until they are there."""

        def move(tensor: Any) -> Any:
            pinned = tensor.pin_memory() if tensor.is_cpu and not tensor.is_sparse else tensor
            return pinned.to(self._device, non_blocking=True)

        with self._torch.cuda.device(self._device), self._torch.cuda.stream(self._stream):
            moved = [self._each(batch, move) for batch in batches]
        self._stream.synchronize()
        return moved

    def hand_over(self, batch: Any) -> Any:
        """Make a batch ready for use on the device. Call it in the training thread."""
        if not self.copies_ahead:
            return self._each(batch, lambda tensor: tensor.to(self._device))
        training = self._torch.cuda.current_stream(self._device)

        def keep(tensor: Any) -> Any:
            if tensor.is_cuda and not tensor.is_sparse:
                tensor.record_stream(training)  # Or the next copy could reuse memory in use.
            return tensor

        return self._each(batch, keep)

    def _each(self, value: Any, change: Callable[[Any], Any]) -> Any:
        if isinstance(value, self._torch.Tensor):
            return change(value)
        if isinstance(value, MutableMapping):
            changed = copy.copy(value)
            changed.update({name: self._each(item, change) for name, item in value.items()})
            return changed
        if isinstance(value, list | tuple):
            items = [v if isinstance(v, str | bytes) else self._each(v, change) for v in value]
            return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
        if dataclasses.is_dataclass(value) and not isinstance(value, type):
            value = copy.copy(value)
            for field in dataclasses.fields(value):
                object.__setattr__(
                    value, field.name, self._each(getattr(value, field.name), change)
                )
        return value
