"""The step that turns a column of decoded bytes into floats or tensors, here or on the device."""

import functools
import importlib
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from forebay._errors import UsageError
from forebay._extras import require
from forebay.decoders.picture import Pixels
from forebay.decoders.render import Allocate
from forebay.kernel.jobs import look_up
from forebay.order.hashing import Draws, derive, hash_each
from forebay.samples.samples import Context, Loose, Samples
from forebay.steps.columns import Select
from forebay.steps.merge import Merge
from forebay.steps.step import Step
from forebay.transforms.augmentations import RandomErasing
from forebay.transforms.normalize import Normalize

_ERASING_KEYS = derive("erasing")
_BOXES = "\0boxes to erase in "  # Begins the name of a column that only travels to the device.


@dataclass(frozen=True)
class Convert(Step):
    """Normalises a column's images and erases boxes in them. Only a plan makes one."""

    column: str
    normalize: Normalize | None  # None leaves them bytes.
    erasings: tuple[RandomErasing, ...] = ()
    gives: str = "array"  # Or "tensor", or "image" for torchvision's class of that name.
    channels_last: bool = True
    scales: bool = True  # If not, `normalize` expects floats too to be divided by 255 first.
    # Where only the batch is seen, workers need no torch: they give arrays, and `finish` follows.
    for_batch: bool = False
    on_device: bool = False  # Whether `finish` does the work.
    stored_name = "Convert"

    def __post_init__(self) -> None:
        vars(self).update(reads=[self.column], writes=[self.column], random=bool(self.erasings))

    @property
    def is_bfloat16(self) -> bool:
        return self.normalize is not None and self.normalize.dtype == "bfloat16"

    def __call__(self, samples: Samples, context: Context) -> Samples:
        images = samples.columns("decode")[self.column]
        keys = hash_each(samples.keys, _ERASING_KEYS).tolist()
        if isinstance(images, list):
            arrays = [self._checked(np.asarray(image)) for image in images]
            if not (self.on_device and len({(each.shape, each.dtype) for each in arrays}) == 1):
                pairs = zip(arrays, keys, strict=True)
                each = [self._converted(array[None], [key], np.empty)[0] for array, key in pairs]
                return samples.with_columns({self.column: self._as_given(Loose(each))})
            images = np.moveaxis(np.stack([np.moveaxis(each, -3, -1) for each in arrays]), -1, -3)
        if self.on_device and images.dtype == np.uint8:
            boxes = self._boxes(images, keys)
            return samples.with_columns({self.column: images, _BOXES + self.column: boxes})
        converted = self._converted(images, keys, context.allocate)
        return samples.with_columns({self.column: self._as_given(converted)})

    def finish(self, batch: dict[str, Any]) -> None:
        """Do in the training process what is left to do, on the device that the batch is on."""
        images = batch[self.column]
        if (boxes := batch.pop(_BOXES + self.column, None)) is not None:
            batch[self.column] = self._on_device(images, boxes)
        elif self.is_bfloat16:
            batch[self.column] = images.view(sys.modules["torch"].bfloat16)

    def _checked(self, image: Pixels) -> Pixels:
        if image.ndim < 3 or image.dtype.kind not in "biuf":
            raise UsageError(
                f"Normalize takes images shaped (C, H, W), but the function before it gave "
                f"{image.dtype} shaped {image.shape} for {self.column!r}."
            )
        return image

    def _converted(self, images: Pixels, keys: list[int], allocate: Allocate) -> Pixels:
        """`images` are shaped (samples, ..., bands, height, width), as the result is."""
        *_, bands, height, width = images.shape
        pixels = np.moveaxis(images, -3, -1).reshape(-1, height, width, bands)
        normalize = self.normalize
        if self.gives != "array" and images.dtype != np.uint8 and images.dtype.kind != "f":
            raise UsageError(
                f"{self.column!r} holds arrays of {images.dtype}, which torchvision scales in ways "
                "of its own. Pass fuse=False."
            )
        dtype = images.dtype if normalize is None else normalize._stored(np.zeros(1, "f4")).dtype
        if self.channels_last:
            out = allocate(pixels.shape, dtype)
        else:
            out = allocate((len(pixels), bands, height, width), dtype).transpose(0, 2, 3, 1)
        if normalize is None:
            out[...] = pixels
        elif images.dtype == np.uint8:
            rows = (-1, width if self.channels_last else height * width, bands)
            look_up(pixels.reshape(rows), _tables(normalize, bands), out.reshape(rows))
        else:
            out[...] = normalize._stored(normalize._floats(pixels if self.scales else pixels / 255))
        if normalize is not None and self.erasings:
            for image, draw in zip(out, _draws(keys, len(out)), strict=True):
                for erasing in self.erasings:
                    left, top, wide, tall = erasing._box(width, height, draw)
                    part = image[top : top + tall, left : left + wide]
                    part[...] = normalize._stored(erasing._values(part.shape, draw))
        return out.transpose(0, 3, 1, 2).reshape(images.shape)

    def _as_given(self, images: Any) -> Any:
        """The images as a function that follows expects them."""
        if self.for_batch or (self.gives == "array" and not self.is_bfloat16):
            return images
        torch = require("torch", "torch", "A transform that gives tensors")
        tensors = [torch.from_numpy(image) for image in images]
        if self.is_bfloat16:
            tensors = [tensor.view(torch.bfloat16) for tensor in tensors]
        if self.gives == "image":
            return Loose(map(importlib.import_module("torchvision.tv_tensors").Image, tensors))
        return Loose(tensors)

    def _boxes(self, images: Pixels, keys: list[int]) -> Any:
        """For each sample, the boxes to erase in each of its crops. A list stays on the CPU."""
        *_, bands, height, width = images.shape
        assert self.normalize is not None
        self.normalize._check_bands(bands)
        crops = images[0].size // (bands * height * width)
        return [
            [[each._box(width, height, draw) for each in self.erasings] for _ in range(crops)]
            for draw in map(Draws, keys)
        ]

    def _on_device(self, images: Any, boxes: list[Any]) -> Any:
        torch = sys.modules["torch"]
        normalize = self.normalize
        assert normalize is not None
        layout = torch.channels_last if self.channels_last else torch.contiguous_format
        floats = images.flatten(0, -4).to(torch.float32, memory_format=layout)
        floats.div_(255).sub_(_constant(normalize.mean, images.device))
        floats.div_(_constant(normalize.std, images.device))
        each = np.reshape(boxes, (len(floats), len(self.erasings), 4)).tolist()
        for at, own in enumerate(each):
            for erasing, (left, top, wide, tall) in zip(self.erasings, own, strict=True):
                if wide and tall:
                    value = _constant(erasing.value, images.device)
                    floats[at, :, top : top + tall, left : left + wide] = value
        return floats.to(getattr(torch, normalize.dtype)).unflatten(0, images.shape[:-3])


def for_batches(steps: Sequence[Step], on_device: bool, in_merge: bool = False) -> tuple[Step, ...]:
    """The steps of a loader with no `collate_fn`. Conversions that nothing sees go last."""
    first = list(steps)
    passed: list[Step] = []  # The last steps that look at no image.
    conversions: list[Step] = []
    while first and (isinstance(step := first[-1], Select | Convert) or step.follows_images):
        first.pop()
        if not isinstance(step, Convert):
            passed.insert(0, step)
        elif all(step.column in each.names for each in passed if isinstance(each, Select)):
            movable = step.normalize and all(each.value != "random" for each in step.erasings)
            for_batch = not (in_merge and step.is_bfloat16)  # Nothing finishes a part's batch.
            conversions.insert(
                0, replace(step, for_batch=for_batch, on_device=on_device and bool(movable))
            )
    if first and isinstance(merge := first[-1], Merge):
        first[-1] = Merge(tuple(for_batches(part, False, True) for part in merge.parts))
    return (*first, *passed, *conversions)


def _draws(keys: list[int], images: int) -> list[Draws]:
    """For each image its sample's stream, which the sample's crops draw from in turn."""
    return [draw for draw in map(Draws, keys) for _ in range(images // len(keys))]


@functools.lru_cache(16)
def _tables(normalize: Normalize, bands: int) -> Pixels:
    levels = np.arange(256, dtype=np.uint8)[:, None].repeat(bands, 1)
    return normalize._stored(normalize._floats(levels)).T.copy()


@functools.lru_cache(16)
def _constant(values: Any, device: Any) -> Any:
    """One value a band, kept on the device, since copying it there would wait for the device."""
    return (
        sys.modules["torch"]
        .tensor(values, dtype=sys.modules["torch"].float32, device=device)
        .view(-1, 1, 1)
    )
