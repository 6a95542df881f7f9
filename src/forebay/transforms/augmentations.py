"""Random changes to decoded pixels, with torchvision's definitions and arguments."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from forebay._errors import UsageError
from forebay.decoders.geometry import Box
from forebay.decoders.picture import Decoded, Pixels
from forebay.decoders.resample import copy_into
from forebay.transforms import colours
from forebay.transforms.base import (
    BuiltIn,
    Draw,
    PixelStep,
    Range,
    check_probability,
    checked_range,
    uniform,
)
from forebay.transforms.normalize import Normalize

ERASING_ATTEMPTS = 10
_JITTERS = {
    "brightness": colours.brighten,
    "contrast": colours.stretch_contrast,
    "saturation": colours.saturate,
    "hue": colours.turn_hue,
}


@dataclass(frozen=True)
class ColorJitter(PixelStep):
    """Change these four at random, in a random order. Each is an amount, or (least, most).

    fb.read_images("photos", [fb.RandomResizedCrop(224), fb.ColorJitter(0.4, 0.4, 0.4, 0.1)])
    """

    brightness: float | Range | None = None
    contrast: float | Range | None = None
    saturation: float | Range | None = None
    hue: float | Range | None = None

    def __post_init__(self) -> None:
        for name in _JITTERS:
            unchanged, least, most = (0, -0.5, 0.5) if name == "hue" else (1, 0, 1e6)
            value = getattr(self, name) or 0
            if not isinstance(value, Sequence):
                value = -value if name == "hue" else max(1 - value, 0), unchanged + value
            bounds = checked_range(name, value, least, most)
            self._set(**{name: None if bounds == (unchanged, unchanged) else bounds})

    def _change(self, pixels: Pixels, draw: Draw) -> Pixels:
        for name in sorted(_JITTERS, key=lambda _: draw()):
            if bounds := getattr(self, name):
                pixels = _JITTERS[name](pixels, uniform(bounds, draw))
        return pixels


class _Sometimes(PixelStep):
    """A step that is taken with the probability `p`."""

    p: float

    def __post_init__(self) -> None:
        check_probability(self.p)

    def _run(self, pixels: Pixels, draw: Draw) -> Pixels:
        return super()._run(pixels, draw) if draw() < self.p else pixels


@dataclass(frozen=True)
class RandomGrayscale(_Sometimes):
    """Make an image grey with the probability `p`. It keeps its three bands.

    fb.read_images("photos", [fb.RandomResizedCrop(224), fb.RandomGrayscale(0.2)])
    """

    p: float = 0.1

    def _change(self, pixels: Pixels, draw: Draw) -> Pixels:
        return colours.saturate(pixels, 0)


@dataclass(frozen=True)
class RandomSolarize(_Sometimes):
    """With the probability `p`, invert the values from `threshold` up to 255.

    fb.read_images("photos", [fb.RandomResizedCrop(224), fb.RandomSolarize(128, p=0.2)])
    """

    threshold: float
    p: float = 0.5

    def _change(self, pixels: Pixels, draw: Draw) -> Pixels:
        return colours.solarize(pixels, self.threshold)


@dataclass(frozen=True)
class RandomHorizontalFlip(_Sometimes):
    """Mirror an image with the probability `p`. A crop's `flip=True` does it at no cost.

    fb.read_images("photos", [fb.Resize((224, 224)), fb.RandomHorizontalFlip(0.3)])
    """

    p: float = 0.5
    _takes_any_type = True

    def _change(self, pixels: Pixels, draw: Draw) -> Pixels:
        mirrored = np.empty_like(pixels)
        copy_into(mirrored, pixels, flip=True)
        return mirrored


@dataclass(frozen=True)
class RandomVerticalFlip(_Sometimes):
    """Turn an image upside down with the probability `p`.

    fb.read_images("cells", [fb.RandomCrop(224, flip=True), fb.RandomVerticalFlip()])
    """

    p: float = 0.5
    _takes_any_type = True

    def _change(self, pixels: Pixels, draw: Draw) -> Pixels:
        return pixels[::-1].copy()


@dataclass(frozen=True)
class GaussianBlur(PixelStep):
    """Blur with a `sigma` from this range, over an odd `kernel_size` or (across, down).

    fb.read_images("photos", [fb.RandomResizedCrop(224), fb.GaussianBlur(23)])
    """

    kernel_size: int | Sequence[int]
    sigma: float | Range = (0.1, 2.0)

    def __post_init__(self) -> None:
        sizes = _pair(self.kernel_size)
        if len(sizes) != 2 or not all(size > 0 and size % 2 == 1 for size in sizes):
            raise UsageError(f"kernel_size is {self.kernel_size!r}. Give one or two odd numbers.")
        sigma = checked_range("sigma", _pair(self.sigma), 1e-9, math.inf)
        self._set(kernel_size=tuple(map(int, sizes)), sigma=sigma)

    def _change(self, pixels: Pixels, draw: Draw) -> Pixels:
        return colours.blur(pixels, _pair(self.kernel_size), uniform(_pair(self.sigma), draw))


@dataclass(frozen=True)
class RandomApply(_Sometimes):
    """Run all of these built-in transforms with the probability `p`.

    fb.read_images("photos", [crop, fb.RandomApply([fb.ColorJitter(0.4, 0.4)], p=0.8)])
    """

    transforms: Sequence[BuiltIn]
    p: float = 0.5
    _takes_any_type = True

    def __post_init__(self) -> None:
        super().__post_init__()
        self._set(transforms=tuple(self.transforms))
        for each in self.transforms:
            if not isinstance(each, BuiltIn) or isinstance(each, Normalize):
                raise UsageError(
                    f"fb.RandomApply takes built-in transforms but for Normalize, not {each!r}. "
                    "torchvision's RandomApply takes any function."
                )

    @property
    def _keeps_size(self) -> bool:
        return all(isinstance(each, PixelStep) and each._keeps_size for each in self.transforms)

    def _change(self, pixels: Pixels, draw: Draw) -> Pixels:
        for each in self.transforms:
            pixels = each._transformed(Decoded(pixels), draw)
        return pixels


@dataclass(frozen=True)
class RandomErasing(PixelStep):
    """With the probability `p`, fill a random box with `value`: one, one a band, or "random".

    After `Normalize` the value is a normalised one, and "random" is standard normal noise.

        fb.read_images("photos", [crop, fb.Normalize(mean, std), fb.RandomErasing(0.25)])
    """

    p: float = 0.5
    scale: Range = (0.02, 0.33)
    ratio: Range = (0.3, 3.3)
    value: float | Sequence[float] | str = 0
    _takes_any_type = True

    def __post_init__(self) -> None:
        check_probability(self.p)
        if isinstance(self.value, str) and self.value != "random":
            raise UsageError(f'value is {self.value!r}. Give numbers or "random".')
        self._set(
            scale=checked_range("scale", self.scale, 0, 1),
            ratio=checked_range("ratio", self.ratio, 1e-9, math.inf),
            value=self.value
            if isinstance(self.value, str)
            else tuple(np.ravel(self.value).tolist()),
        )

    def _box(self, width: int, height: int, draw: Draw) -> Box:
        """The box to fill. It is empty if there is none."""
        narrowest, widest = self.ratio
        for _ in range(ERASING_ATTEMPTS if draw() < self.p else 0):
            area = width * height * uniform(self.scale, draw)
            ratio = narrowest * (widest / narrowest) ** draw()
            tall = round(math.sqrt(area * ratio))
            wide = round(math.sqrt(area / ratio))
            if wide < width and tall < height:
                return (
                    int(draw() * (width - wide + 1)),
                    int(draw() * (height - tall + 1)),
                    wide,
                    tall,
                )
        return 0, 0, 0, 0

    def _values(self, shape: tuple[int, ...], draw: Draw) -> Pixels:
        """What fills a box of this height, width and bands."""
        if isinstance(self.value, str):
            return np.random.default_rng(int(draw() * 2**53)).standard_normal(shape, np.float32)
        if np.size(self.value) not in (1, shape[-1]):
            raise UsageError(f"{self!r} needs one value, or one for each of {shape[-1]} bands.")
        return np.array(self.value, np.float32)

    def _change(self, pixels: Pixels, draw: Draw) -> Pixels:
        if self.value == "random" and pixels.dtype.kind != "f":
            raise UsageError('RandomErasing(value="random") gives floats. Put Normalize before it.')
        left, top, width, height = self._box(pixels.shape[1], pixels.shape[0], draw)
        part = pixels[top : top + height, left : left + width]
        part[...] = self._values(part.shape, draw)
        return pixels


def _pair(value: Any) -> Any:
    values = tuple(value) if isinstance(value, Sequence) else (value,)
    return values * 2 if len(values) == 1 else values
