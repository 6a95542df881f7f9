"""What all built-in transforms share."""

import random
import sys
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from forebay._errors import UsageError
from forebay.decoders.geometry import INTERPOLATIONS
from forebay.decoders.opening import is_pillow, open_picture
from forebay.decoders.picture import AS_STORED, Picture, Pixels
from forebay.samples.collate import is_tensor

Draw: TypeAlias = Callable[[], float]  # Uniform in [0, 1).
Range: TypeAlias = tuple[float, float]

_OTHER_NAMES = {0: "nearest", 1: "lanczos", 2: "bilinear", 3: "bicubic", "nearest-exact": "nearest"}


class BuiltIn:
    """A transform that Forebay can fuse. It can also be called, as in a user's `Compose`."""

    @property
    def _random(self) -> bool:
        return True

    def __call__(self, image: Any) -> Any:
        """Transform a PIL image, or an array or tensor shaped (C, H, W), into another such."""
        picture = open_picture(image, AS_STORED)
        pixels = self._transformed(picture, random.random)
        if is_pillow(image):
            from forebay.decoders.pillow import to_pillow

            return to_pillow(pixels, picture.indexed)
        result = pixels.transpose(2, 0, 1)
        if is_tensor(image):
            return sys.modules["torch"].from_numpy(result).as_subclass(type(image))
        return result

    def _transformed(self, picture: Picture, draw: Draw) -> Pixels:
        """New, contiguous pixels."""
        raise NotImplementedError

    def _set(self, **fields: object) -> None:
        """Store checked values in a frozen dataclass."""
        vars(self).update(fields)


class PixelStep(BuiltIn):
    """A transform that works on decoded pixels, and so is not fused with decoding itself."""

    _takes_any_type = False  # If not, it takes one or three bands of uint8.

    @property
    def _keeps_size(self) -> bool:
        return True

    def _transformed(self, picture: Picture, draw: Draw) -> Pixels:
        (pixels,) = picture.read([(0, 0, picture.width, picture.height)], (1, 1))
        return self._run(np.array(pixels, order="C"), draw)

    def _run(self, pixels: Pixels, draw: Draw) -> Pixels:
        """The result for contiguous pixels, which it may change."""
        if not self._takes_any_type and (pixels.dtype != np.uint8 or pixels.shape[2] not in (1, 3)):
            raise UsageError(
                f"{type(self).__name__} takes grey or RGB images of uint8, not {pixels.shape[2]} "
                f"bands of {pixels.dtype}. Put it before Normalize. If it is torchvision's, "
                "fuse=False runs it as it is."
            )
        return np.ascontiguousarray(self._change(pixels, draw))

    def _change(self, pixels: Pixels, draw: Draw) -> Pixels:
        raise NotImplementedError


def uniform(bounds: Range, draw: Draw) -> float:
    return bounds[0] + (bounds[1] - bounds[0]) * draw()


def checked_range(name: str, value: Any, least: float, most: float) -> Range:
    if (
        not isinstance(value, Sequence)
        or len(value) != 2
        or not least <= value[0] <= value[1] <= most
    ):
        raise UsageError(f"{name} is {value!r}. Give (least, most), from {least:g} to {most:g}.")
    return float(value[0]), float(value[1])


def check_probability(p: float) -> None:
    if not 0 <= p <= 1:
        raise UsageError(f"p is {p!r}. Give a probability from 0 to 1.")


def interpolation_name(given: Any, choices: Sequence[str] = INTERPOLATIONS) -> str:
    """From a name, torchvision's `InterpolationMode`, or Pillow's `Resampling`."""
    value = getattr(given, "value", given)
    name = _OTHER_NAMES.get(value, value) if isinstance(value, str | int) else None
    if name not in choices:
        raise UsageError(f"interpolation is {given!r}. Choose one of {tuple(choices)}.")
    return str(name)
