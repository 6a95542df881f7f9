"""The crops and resizes, which are fused with decoding. They follow torchvision's definitions."""

import math
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, TypeAlias

from forebay._errors import UsageError
from forebay.decoders.geometry import Pass, PassBuilder
from forebay.decoders.picture import Picture, Pixels
from forebay.decoders.render import render
from forebay.transforms.base import BuiltIn, Draw, interpolation_name

CROP_ATTEMPTS = 10
_NO_MARGINS = (0, 0, 0, 0)

Size: TypeAlias = int | Sequence[int]


@dataclass(frozen=True)
class Transform(BuiltIn):
    """A crop or a resize. It only adds to a `PassBuilder`, so that several can be merged."""

    size: Size
    _: KW_ONLY
    flip: bool = False

    def __post_init__(self) -> None:
        sides = tuple(self.size) if isinstance(self.size, Sequence) else (self.size,)
        if len(sides) not in (1, 2) or not all(hasattr(s, "__index__") and s > 0 for s in sides):
            raise UsageError(f"size is {self.size!r}. Give a positive integer or (height, width).")
        size = tuple(map(int, sides))
        self._set(size=size if len(size) == 2 else size[0])
        if hasattr(self, "interpolation"):
            self._set(interpolation=interpolation_name(self.interpolation))

    @property
    def _shape(self) -> tuple[int, int]:
        """Width and height."""
        return (
            (self.size, self.size) if isinstance(self.size, int) else (self.size[1], self.size[0])
        )

    @property
    def _random(self) -> bool:
        return self.flip

    @property
    def _fixes_size(self) -> bool:
        return True

    def _apply(self, plan: PassBuilder, draw: Draw) -> None:
        raise NotImplementedError

    def _transformed(self, picture: Picture, draw: Draw) -> Pixels:
        if getattr(self, "crops", None):
            raise UsageError(f"{self!r} gives several crops, so put it directly in the list.")
        pixels: Pixels = render(picture, [picture_passes([self], picture, draw)])[0]
        return pixels


@dataclass(frozen=True)
class RandomTransform(Transform):
    """A transform that crops at random, and can give several `crops` of one image."""

    _: KW_ONLY
    crops: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.crops is not None and not (hasattr(self.crops, "__index__") and self.crops > 0):
            raise UsageError(f"crops is {self.crops!r}. Give a positive integer.")

    @property
    def _random(self) -> bool:
        return True


@dataclass(frozen=True)
class Resize(Transform):
    """Scale the shorter side to `size`, or to exactly `(height, width)`, with antialiasing.

    `flip=True` mirrors half of the images, as it does for the other transforms.

        fb.read_images("photos", transform=[fb.Resize(256), fb.CenterCrop(224)])
    """

    _: KW_ONLY
    interpolation: Any = "bilinear"

    @property
    def _fixes_size(self) -> bool:
        return not isinstance(self.size, int)

    def _apply(self, plan: PassBuilder, draw: Draw) -> None:
        width, height = self._shape
        if isinstance(self.size, int) and plan.width <= plan.height:
            height = int(self.size * plan.height / plan.width)
        elif isinstance(self.size, int):
            width = int(self.size * plan.width / plan.height)
        plan.resize(width, height, self.interpolation)


@dataclass(frozen=True)
class CenterCrop(Transform):
    """Cut `size` or `(height, width)` from the middle. A smaller image is padded with zeros.

    fb.read_images("photos", transform=fb.CenterCrop(224))
    """

    def _apply(self, plan: PassBuilder, draw: Draw) -> None:
        def start(whole: int, part: int) -> int:
            return round((whole - part) / 2) if whole >= part else -((part - whole) // 2)

        width, height = self._shape
        plan.crop(start(plan.width, width), start(plan.height, height), width, height)


@dataclass(frozen=True)
class RandomCrop(RandomTransform):
    """Cut `size` or `(height, width)` from a random place. A smaller image is an error.

    `padding` first adds zeros: on all sides, (across, down), or (left, top, right, bottom).
    `crops=n` makes a sample of n crops, shaped (n, C, H, W), for one fetch and one decode.

        fb.read_images("slides", transform=fb.RandomCrop(512, flip=True, crops=8))
    """

    padding: int | Sequence[int] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        sides = tuple(self.padding) if isinstance(self.padding, Sequence) else (self.padding or 0,)
        if len(sides) not in (1, 2, 4) or not all(
            hasattr(s, "__index__") and s >= 0 for s in sides
        ):
            raise UsageError(
                f"padding is {self.padding!r}. Give 1, 2 or 4 whole numbers from 0 up."
            )
        self._set(padding=(sides * 4)[:4] if any(sides) else None)

    @property
    def _margins(self) -> Any:
        """Left, top, right and bottom."""
        return self.padding or _NO_MARGINS

    def _apply(self, plan: PassBuilder, draw: Draw) -> None:
        width, height = self._shape
        left, top, right, bottom = self._margins
        if width > left + plan.width + right or height > top + plan.height + bottom:
            raise ValueError(
                f"at {plan.width} x {plan.height} pixels it is too small for a crop of "
                f"{width} x {height} (put fb.Resize before fb.RandomCrop)"
            )
        _crop_anywhere(plan, width, height, draw, self._margins)


@dataclass(frozen=True)
class RandomResizedCrop(RandomTransform):
    """Cut out a random `scale` of the area, at a random aspect `ratio`, and resize it to `size`.

    `crops=n` makes a sample of n crops, as it does for `RandomCrop`.

        fb.read_images("photos", transform=fb.RandomResizedCrop(224, flip=True))
    """

    scale: tuple[float, float] = (0.08, 1.0)
    ratio: tuple[float, float] = (3 / 4, 4 / 3)
    _: KW_ONLY
    interpolation: Any = "bilinear"

    def __post_init__(self) -> None:
        super().__post_init__()
        for name, bounds in (("scale", self.scale), ("ratio", self.ratio)):
            if len(bounds) != 2 or not 0 <= bounds[0] <= bounds[1] or self.ratio[0] == 0:
                raise UsageError(f"{name} is {bounds!r}. Give (least, most), both above zero.")

    def _apply(self, plan: PassBuilder, draw: Draw) -> None:
        (smallest, largest) = self.scale
        (narrowest, widest) = self.ratio
        for _ in range(CROP_ATTEMPTS):
            area = plan.width * plan.height * (smallest + (largest - smallest) * draw())
            ratio = narrowest * (widest / narrowest) ** draw()
            width = round(math.sqrt(area * ratio))
            height = round(math.sqrt(area / ratio))
            if 0 < width <= plan.width and 0 < height <= plan.height:
                _crop_anywhere(plan, width, height, draw)
                break
        else:
            width = max(1, min(plan.width, round(plan.height * widest)))
            height = max(1, min(plan.height, round(plan.width / narrowest)))
            plan.crop((plan.width - width) // 2, (plan.height - height) // 2, width, height)
        plan.resize(*self._shape, self.interpolation)


@dataclass(frozen=True)
class Letterbox(Transform):
    """Scale an image to fit `size` or `(height, width)` whole, and pad it evenly with `fill`.

    fb.read_images("photos", transform=fb.Letterbox(640, fill=114))
    """

    _: KW_ONLY
    fill: int = 0
    interpolation: Any = "bilinear"

    def __post_init__(self) -> None:
        super().__post_init__()
        if not (hasattr(self.fill, "__index__") and 0 <= self.fill <= 255):
            raise UsageError(f"fill is {self.fill!r}. Give a whole number from 0 to 255.")

    def _apply(self, plan: PassBuilder, draw: Draw) -> None:
        width, height = self._shape
        scale = min(width / plan.width, height / plan.height)
        fitted = max(1, round(plan.width * scale)), max(1, round(plan.height * scale))
        plan.resize(*fitted, self.interpolation)
        left = (width - plan.width) // 2
        top = (height - plan.height) // 2
        plan.crop(-left, -top, width, height, self.fill)


@dataclass(frozen=True, kw_only=True)
class Flip(Transform):
    """A flip with the probability `p` as a pass, which masks and boxes can follow."""

    size: Size = 1
    p: float
    vertical: bool

    @property
    def _random(self) -> bool:
        return True

    @property
    def _fixes_size(self) -> bool:
        return False

    def _apply(self, plan: PassBuilder, draw: Draw) -> None:
        if draw() < self.p:
            (plan.invert if self.vertical else plan.flip)()


@dataclass(frozen=True, kw_only=True)
class Magnified(Transform):
    """Cut the area that `crop` cuts from a copy of the image that is `factor` times smaller."""

    crop: Transform
    factor: int
    interpolation: Any = "bilinear"

    def _apply(self, plan: PassBuilder, draw: Draw) -> None:
        small = PassBuilder(plan.width // self.factor, plan.height // self.factor)
        self.crop._apply(small, draw)
        plan.crop(*(self.factor * side for side in small.passes[0].source))
        plan.resize(*self._shape, self.interpolation)


def plan_passes(transforms: Sequence[Transform], width: int, height: int, draw: Draw) -> list[Pass]:
    plan = PassBuilder(width, height)
    for transform in transforms:
        transform._apply(plan, draw)
        if transform.flip and draw() < 0.5:
            plan.flip()
    return plan.passes


def picture_passes(transforms: Sequence[Transform], picture: Picture, draw: Draw) -> list[Pass]:
    passes = plan_passes(transforms, *picture.upright_size, draw)
    if picture.indexed:
        return [each._replace(interpolation="nearest") for each in passes]
    return passes


def _crop_anywhere(
    plan: PassBuilder, width: int, height: int, draw: Draw, margins: Sequence[int] = _NO_MARGINS
) -> None:
    left, top, right, bottom = margins
    x = int(draw() * (left + plan.width + right - width + 1))
    y = int(draw() * (top + plan.height + bottom - height + 1))
    plan.crop(x - left, y - top, width, height)
