"""The resampling passes that crops, resizes and flips come to. Nothing here touches a pixel."""

from typing import NamedTuple, TypeAlias

INTERPOLATIONS = ("nearest", "bilinear", "bicubic", "lanczos")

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
