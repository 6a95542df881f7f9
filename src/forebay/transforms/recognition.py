"""Find the built-in equal of each of torchvision's transforms, and of three of timm's.

A transform is known by its exact class, with no import of its library. One with an option that the
built-in one does not reproduce is unknown. After the first unknown one, nothing is known of the
image's type, so the rest run as they are too.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any

import numpy as np

from forebay._errors import UsageError
from forebay.transforms import augmentations, crops, policies
from forebay.transforms.augmentations import RandomApply, RandomErasing, RandomHorizontalFlip
from forebay.transforms.base import BuiltIn, interpolation_name
from forebay.transforms.normalize import Normalize

_LIBRARIES = ("torchvision.transforms.", "timm.data.transforms")
_ALIASES = {
    "RandomResizedCropAndInterpolation": "RandomResizedCrop",
    "MaybeToTensor": "ToTensor",
    "MaybePILToTensor": "PILToTensor",
}
# These have the arguments of their namesakes, under the same names.
_NAMESAKES: dict[str, Any] = {
    kind.__name__: kind
    for kind in (
        augmentations.ColorJitter,
        augmentations.GaussianBlur,
        augmentations.RandomGrayscale,
        augmentations.RandomHorizontalFlip,
        augmentations.RandomSolarize,
        augmentations.RandomVerticalFlip,
        policies.RandAugment,
        policies.TrivialAugmentWide,
    )
}
_FLIPS = (RandomHorizontalFlip, augmentations.RandomVerticalFlip)


class _Unknown(Exception):
    """The transform has no built-in equal at this point of a recipe."""


@dataclass
class Recognised:
    """A recipe, as far as it has been understood."""

    on_bytes: list[BuiltIn] = field(default_factory=list)
    normalize: Normalize | None = None  # What makes floats of the bytes, if anything does.
    scales: bool = True  # If not, `normalize` undoes its own scaling of bytes to 0 to 1.
    erasings: list[RandomErasing] = field(default_factory=list)  # Those that follow it.
    gives: str = "pil"  # Or "array", "tensor", or "image" for torchvision's class of that name.
    channels_last: bool = True  # Only a built-in `Normalize` gives tensors that are.
    names: list[str] = field(default_factory=list)  # Of the library's transforms in it.
    # The given transforms that make or change a tensor's type, and then those from the unknown on.
    conversions: list[Any] = field(default_factory=list)
    rest: list[Any] = field(default_factory=list)

    def add(self, transform: Any) -> None:
        name = library_name(transform)
        if name in ("ToImage", "PILToTensor", "ToTensor", "ToPureTensor"):
            self._to_tensor(name)
        elif name in ("ToDtype", "ConvertImageDtype"):
            self._to_floats(transform.dtype, getattr(transform, "scale", True))
        elif name == "Normalize" or isinstance(transform, Normalize):
            self._normalize(transform)
        elif (
            isinstance(built_in := _equal(transform, self.gives != "pil"), RandomErasing)
            and self.normalize
        ):
            self.erasings.append(built_in)
        else:
            self._add_on_bytes(built_in)
            return
        self.conversions.append(transform)

    def _add_on_bytes(self, built_in: BuiltIn) -> None:
        if self.normalize and (self.erasings or not isinstance(built_in, _FLIPS)):
            raise _Unknown  # On floats, only a flip gives what it gives on bytes.
        last = self.on_bytes[-1] if self.on_bytes else None
        if (
            built_in == RandomHorizontalFlip()
            and isinstance(last, crops.Transform)
            and not last.flip
        ):
            self.on_bytes[-1] = replace(last, flip=True)
        else:
            self.on_bytes.append(built_in)

    def _to_tensor(self, name: str) -> None:
        _require(self.gives != "pil" if name == "ToPureTensor" else self.gives == "pil")
        self.gives = "image" if name == "ToImage" else "tensor"
        self.channels_last = False
        if name == "ToTensor":
            self.normalize = Normalize(0, 1)

    def _to_floats(self, dtype: Any, scales: bool) -> None:
        _require(self.gives in ("tensor", "image"))
        if self.normalize is not None:
            self.normalize = replace(self.normalize, dtype=dtype)
        elif str(dtype) != "torch.uint8":
            self.normalize = Normalize(0, 1 if scales else 1 / 255, dtype)
            self.scales = scales

    def _normalize(self, transform: Any) -> None:
        given = Normalize(transform.mean, transform.std)
        if (before := self.normalize) is None:
            _require(isinstance(transform, Normalize))
            self.normalize = transform
            self.gives = "array" if self.gives == "pil" else self.gives
            return
        mean = np.array(given.mean)
        std = np.array(given.std)
        _require(all(each.value != "random" for each in self.erasings))
        erasings = [replace(each, value=(each.value - mean) / std) for each in self.erasings]
        dtype = transform.dtype if isinstance(transform, Normalize) else before.dtype
        self.normalize = Normalize(before.mean + mean * before.std, std * before.std, dtype)
        self.erasings = erasings


def recognise(transforms: Sequence[Any]) -> Recognised:
    found = Recognised()
    flat = list(_flattened(transforms))
    for at, transform in enumerate(flat):
        try:
            found.add(transform)
        except (_Unknown, UsageError, TypeError, ValueError):
            found.rest = flat[at:]
            break
        if library_name(transform):
            found.names.append(type(transform).__name__)
    return found


def library_name(transform: Any) -> str | None:
    """The name of a transform's own class, if that is torchvision's or timm's."""
    kind = type(transform)
    return (
        _ALIASES.get(kind.__name__, kind.__name__)
        if kind.__module__.startswith(_LIBRARIES)
        else None
    )


def _flattened(transforms: Sequence[Any]) -> Iterator[Any]:
    for transform in transforms:
        if library_name(transform) == "Compose":
            yield from _flattened(transform.transforms)
        else:
            yield transform


def _require(holds: object) -> None:
    if not holds:
        raise _Unknown


def _equal(transform: Any, on_tensor: bool) -> BuiltIn:
    """The built-in transform that does to bytes what this one does."""
    if isinstance(transform, BuiltIn):
        return transform
    name = library_name(transform)
    # A hook or a replaced method would not be run.
    _require(
        not any(map(vars(transform).get, ("forward", "_forward_hooks", "_forward_pre_hooks")))
        if name
        else False
    )
    if name in _NAMESAKES:
        kind: Callable[..., BuiltIn] = _NAMESAKES[name]
        return kind(*(getattr(transform, each.name) for each in fields(_NAMESAKES[name])))
    match name:
        case "CenterCrop":
            return crops.CenterCrop(transform.size)
        case "RandomCrop":
            return crops.RandomCrop(transform.size, _padding(transform))
        case "Resize":
            _require(transform.max_size is None)
            return crops.Resize(transform.size, interpolation=_filter(transform, on_tensor))
        case "RandomResizedCrop":
            shape = transform.size, tuple(transform.scale), tuple(transform.ratio)
            return crops.RandomResizedCrop(*shape, interpolation=_filter(transform, on_tensor))
        case "RandomApply":
            inner = [_equal(each, on_tensor) for each in _flattened(transform.transforms)]
            return RandomApply(inner, transform.p)
        case "RandomErasing":
            _require(on_tensor)
            value = "random" if transform.value is None else transform.value
            return RandomErasing(transform.p, transform.scale, transform.ratio, value)
    raise _Unknown


def _filter(transform: Any, on_tensor: bool) -> str:
    """Pillow always antialiases. A tensor's nearest neighbours are not Pillow's."""
    name = interpolation_name(transform.interpolation)
    _require(not on_tensor or (getattr(transform, "antialias", True) and name != "nearest"))
    return name


def _padding(crop: Any) -> Any:
    _require(not crop.pad_if_needed)
    if not crop.padding:
        return 0
    _require(crop.padding_mode == "constant" and not np.any(crop.fill or 0))
    if ".v2." not in type(crop).__module__:
        return crop.padding
    left, right, top, bottom = crop.padding
    return left, top, right, bottom
