"""Move batches to a device. To a GPU they go through pinned memory, on a stream of their own."""

import copy
import ctypes
import dataclasses
import functools
from collections.abc import Callable, MutableMapping
from contextlib import suppress
from typing import Any

from forebay._errors import UsageError
from forebay._extras import require

_RELAXED_CAPTURE = 2  # CU_STREAM_CAPTURE_MODE_RELAXED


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
        self._stream: Any = (
            _copy_stream(torch.cuda.Stream, self._device) if self.copies_ahead else None
        )

    def adopt_thread(self) -> None:
        """Make this background thread one that can `send` without disturbing training."""
        self._torch.set_num_threads(1)  # Or pinning would wake a thread on every core.
        with suppress(OSError, AttributeError):  # There is no such driver under ROCm.
            # Otherwise allocating here would break a CUDA graph that training is capturing.
            mode = ctypes.c_int(_RELAXED_CAPTURE)
            ctypes.CDLL("libcuda.so.1").cuThreadExchangeStreamCaptureMode(ctypes.byref(mode))

    def send(self, batches: list[Any]) -> list[Any]:
        """Copy batches to the GPU from a background thread, and wait until they are there."""

        def move(value: Any) -> Any:
            if not self._is_dense(value):  # It could not be marked as in use by another stream.
                return value
            return (value.pin_memory() if value.is_cpu else value).to(
                self._device, non_blocking=True
            )

        with self._torch.cuda.device(self._device), self._torch.cuda.stream(self._stream):
            moved = [self._each(batch, move) for batch in batches]
        self._stream.synchronize()
        return moved

    def hand_over(self, batch: Any) -> Any:
        """Make a batch ready for use on the device. Call it in the training thread."""
        training = self._torch.cuda.current_stream(self._device) if self.copies_ahead else None

        def keep(value: Any) -> Any:
            if not (self.copies_ahead and self._is_dense(value)):
                moved = value.to(self._device)
                return value if moved is None else moved  # A user's class may move itself.
            value.record_stream(training)  # Or the next copy could reuse memory in use.
            return value

        return self._each(batch, keep)

    def _is_dense(self, value: Any) -> bool:
        torch = self._torch
        return (
            isinstance(value, torch.Tensor)
            and value.layout == torch.strided
            and not value.is_nested
        )

    def _each(self, value: Any, change: Callable[[Any], Any]) -> Any:
        """Change each tensor, and each object that has its own `to`, such as a `PackedSequence`."""
        if isinstance(value, MutableMapping):
            changed = copy.copy(value)
            changed.update({name: self._each(item, change) for name, item in value.items()})
            return changed
        if callable(getattr(type(value), "to", None)):
            return change(value)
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


@functools.cache
def _copy_stream(make: Callable[[Any], Any], device: Any) -> Any:
    """One for all loops and loaders, since memory that a stream has freed serves only that one."""
    return make(device)
