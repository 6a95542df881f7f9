"""The transforms that draw from fourteen operations, with torchvision's definitions."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from forebay._errors import UsageError
from forebay.decoders.picture import Pixels
from forebay.transforms import colours
from forebay.transforms.base import Draw, PixelStep, interpolation_name

_MOVES = ("ShearX", "ShearY", "TranslateX", "TranslateY", "Rotate")
_SCALINGS = {
    "Brightness": colours.brighten,
    "Color": colours.saturate,
    "Contrast": colours.stretch_contrast,
    "Sharpness": colours.sharpen,
}
OPERATIONS = ("Identity", *_MOVES, *_SCALINGS, "Posterize", "Solarize", "AutoContrast", "Equalize")


class _Policy(PixelStep):
    """Has a scale of `num_magnitude_bins` strengths for each operation."""

    num_magnitude_bins: int
    interpolation: Any
    fill: float | Sequence[float] | None

    def __post_init__(self) -> None:
        if self.num_magnitude_bins < 2:
            raise UsageError(f"num_magnitude_bins is {self.num_magnitude_bins}. Give 2 or more.")
        if np.size(self.fill or 0) not in (1, 3) or isinstance(self.fill, dict | str):
            raise UsageError(f"fill is {self.fill!r}. Give one number, or one for each band.")
        choices = ("nearest", "bilinear", "bicubic")
        self._set(interpolation=interpolation_name(self.interpolation, choices))

    def _strongest(self, operation: str, pixels: Pixels) -> float:
        """The last strength of a move or a scaling, or the most bits that Posterize drops."""
        raise NotImplementedError

    def _operate(self, pixels: Pixels, operation: str, level: int, sign: int) -> Pixels:
        if operation == "Identity":
            return pixels
        if operation == "Solarize":
            return colours.solarize(pixels, self._strength(255, 0, level))
        if operation in ("AutoContrast", "Equalize"):
            from PIL import ImageOps

            return colours.by_pillow(pixels, getattr(ImageOps, operation.lower()))
        strongest = self._strongest(operation, pixels)
        if operation == "Posterize":
            return colours.posterize(
                pixels, round(8 - level * strongest / (self.num_magnitude_bins - 1))
            )
        strength = sign * self._strength(0, strongest, level)
        if operation in _SCALINGS:
            return _SCALINGS[operation](pixels, 1 + strength)
        return self._move(pixels, operation, strength)

    def _strength(self, first: float, last: float, level: int) -> float:
        """As `torch.linspace` gives it, since a translation drops its fraction."""
        bins = self.num_magnitude_bins
        start, end = np.array([first, last], np.float32)
        step = float((end - start) / np.float32(bins - 1))
        exact = (
            float(start) + step * level
            if level < bins // 2
            else float(end) - step * (bins - 1 - level)
        )
        return float(np.float32(exact))

    def _move(self, pixels: Pixels, operation: str, strength: float) -> Pixels:
        from PIL import Image

        resample = Image.Resampling[self.interpolation.upper()]
        fill = tuple(np.resize(self.fill or 0, pixels.shape[2]).astype(int).tolist())
        if operation == "Rotate":
            return colours.by_pillow(
                pixels, lambda it: it.rotate(strength, resample, fillcolor=fill)
            )
        matrix = {
            "ShearX": (1, strength, 0, 0, 1, 0),
            "ShearY": (1, 0, 0, strength, 1, 0),
            "TranslateX": (1, 0, -int(strength), 0, 1, 0),
            "TranslateY": (1, 0, 0, 0, 1, -int(strength)),
        }[operation]
        affine = Image.Transform.AFFINE
        return colours.by_pillow(
            pixels, lambda it: it.transform(it.size, affine, matrix, resample, fillcolor=fill)
        )

    def _any_operation(self, pixels: Pixels, level: int, draw: Draw) -> Pixels:
        operation = OPERATIONS[int(draw() * len(OPERATIONS))]
        return self._operate(pixels, operation, level, -1 if draw() < 0.5 else 1)


@dataclass(frozen=True)
class RandAugment(_Policy):
    """Run `num_ops` random operations, each at the strength `magnitude`.

    fb.read_images("photos", [fb.RandomResizedCrop(224, flip=True), fb.RandAugment()])
    """

    num_ops: int = 2
    magnitude: int = 9
    num_magnitude_bins: int = 31
    interpolation: Any = "nearest"
    fill: float | Sequence[float] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.num_ops < 0 or self.magnitude not in range(self.num_magnitude_bins):
            raise UsageError(
                f"{self!r} needs a magnitude under num_magnitude_bins, and num_ops >= 0."
            )

    def _strongest(self, operation: str, pixels: Pixels) -> float:
        if operation.startswith("Translate"):
            return 150 / 331 * int(pixels.shape[1 if operation == "TranslateX" else 0])
        return {"ShearX": 0.3, "ShearY": 0.3, "Rotate": 30, "Posterize": 4}.get(operation, 0.9)

    def _change(self, pixels: Pixels, draw: Draw) -> Pixels:
        for _ in range(self.num_ops):
            pixels = self._any_operation(pixels, self.magnitude, draw)
        return pixels


@dataclass(frozen=True)
class TrivialAugmentWide(_Policy):
    """Run one random operation, at a random strength.

    fb.read_images("photos", [fb.RandomResizedCrop(224, flip=True), fb.TrivialAugmentWide()])
    """

    num_magnitude_bins: int = 31
    interpolation: Any = "nearest"
    fill: float | Sequence[float] | None = None

    def _strongest(self, operation: str, pixels: Pixels) -> float:
        strongest = {"TranslateX": 32, "TranslateY": 32, "Rotate": 135, "Posterize": 6}
        return strongest.get(operation, 0.99)

    def _change(self, pixels: Pixels, draw: Draw) -> Pixels:
        return self._any_operation(pixels, int(draw() * self.num_magnitude_bins), draw)
