"""The built-in transforms, and the resampling passes that a list of them comes to for one image.

Sizes and boxes follow torchvision's definitions. Nothing here touches a pixel.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import NamedTuple, TypeAlias

from forebay._errors import UsageError

INTERPOLATIONS = ("nearest", "bilinear", "bicubic", "lanczos")
CROP_ATTEMPTS = 10

Draw: TypeAlias = Callable[[], float]  # Uniform in [0, 1).
Size: TypeAlias = int | Sequence[int]
Box: TypeAlias = tuple[int, int, int, int]  # Left, top, width, height.


class Pass(NamedTuple):
    """Cut `source` out (zeros where it overhangs), resize it, keep `window` of that, and flip."""

    source: Box
    size: tuple[int, int]  # Width, height.
    window: Box
    flip: bool = False
    interpolation: str = "bilinear"

    @classmethod
    def over(cls, box: Box) -> "Pass":
        return cls(box, box[2:], (0, 0, *box[2:]))

    @property
    def resizes(self) -> bool:
        return self.size != self.source[2:]


class PassBuilder:
    """Builds passes from crops, resizes and flips, and merges them where no pixel would change."""

    def __init__(self, width: int, height: int) -> None:
        self.width = width
        self.height = height
        self.passes = [Pass.over((0, 0, width, height))]
        self._padded = False

    def crop(self, left: int, top: int, width: int, height: int) -> None:
        last = self.passes[-1]
        padded = min(left, top) < 0 or left + width > self.width or top + height > self.height
        if padded or self._padded:
            self.passes.append(Pass.over((left, top, width, height)))
        else:
            left = self.width - left - width if last.flip else left
            x, y, _, _ = last.window if last.resizes else last.source
            box = (x + left, y + top, width, height)
            self.passes[-1] = (
                last._replace(window=box)
                if last.resizes
                else Pass(box, box[2:], (0, 0, width, height), last.flip)
            )
        self.width = width
        self.height = height
        self._padded = padded

    def resize(self, width: int, height: int, interpolation: str) -> None:
        if (width, height) == (self.width, self.height):
            return
        if self.passes[-1].resizes or self.passes[-1].flip:
            self.passes.append(Pass.over((0, 0, self.width, self.height)))
        source = self.passes[-1].source
        self.passes[-1] = Pass(source, (width, height), (0, 0, width, height), False, interpolation)
        self.width = width
        self.height = height
        self._padded = False

    def flip(self) -> None:
        last = self.passes[-1]
        self.passes[-1] = Pass(
            last.source, last.size, last.window, not last.flip, last.interpolation
        )


@dataclass(frozen=True)
class Transform:
    """A built-in transform. It only adds to a `PassBuilder`, so that several can be merged."""

    size: Size
    _: KW_ONLY
    flip: bool = False

    def __post_init__(self) -> None:
        sides = tuple(self.size) if isinstance(self.size, Sequence) else (self.size,)
        if len(sides) not in (1, 2) or not all(hasattr(s, "__index__") and s > 0 for s in sides):
            raise UsageError(f"size is {self.size!r}. Give a positive integer or (height, width).")
        size = tuple(map(int, sides))
        object.__setattr__(self, "size", size if len(size) == 2 else size[0])
        if (name := getattr(self, "interpolation", "bilinear")) not in INTERPOLATIONS:
            raise UsageError(f"interpolation is {name!r}. Choose one of {INTERPOLATIONS}.")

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
    interpolation: str = "bilinear"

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

    `crops=n` makes a sample of n crops, shaped (n, C, H, W), for one fetch and one decode.

        fb.read_images("slides", transform=fb.RandomCrop(512, flip=True, crops=8))
    """

    def _apply(self, plan: PassBuilder, draw: Draw) -> None:
        width, height = self._shape
        if width > plan.width or height > plan.height:
            raise ValueError(
                f"at {plan.width} x {plan.height} pixels it is too small for a crop of "
                f"{width} x {height} (put fb.Resize before fb.RandomCrop)"
            )
        _crop_anywhere(plan, width, height, draw)


@dataclass(frozen=True)
class RandomResizedCrop(RandomTransform):
    """Cut out a random `scale` of the area, at a random aspect `ratio`, and resize it to `size`.

    `crops=n` makes a sample of n crops, as it does for `RandomCrop`.

        fb.read_images("photos", transform=fb.RandomResizedCrop(224, flip=True))
    """

    scale: tuple[float, float] = (0.08, 1.0)
    ratio: tuple[float, float] = (3 / 4, 4 / 3)
    _: KW_ONLY
    interpolation: str = "bilinear"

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


@dataclass(frozen=True, kw_only=True)
class Magnified(Transform):
    """Cut the area that `crop` cuts from a copy of the image that is `factor` times smaller."""

    crop: Transform
    factor: int
    interpolation: str = "bilinear"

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


def _crop_anywhere(plan: PassBuilder, width: int, height: int, draw: Draw) -> None:
    left = int(draw() * (plan.width - width + 1))
    top = int(draw() * (plan.height - height + 1))
    plan.crop(left, top, width, height)
