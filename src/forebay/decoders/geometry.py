"""The resampling passes that crops, resizes and flips come to. Nothing here touches a pixel."""

from typing import NamedTuple, TypeAlias

INTERPOLATIONS = ("nearest", "bilinear", "bicubic", "lanczos")

Box: TypeAlias = tuple[int, int, int, int]  # Left, top, width, height.


class Pass(NamedTuple):
    """Cut `source` out (`fill` where it overhangs), resize it, keep `window` of that, and flip."""

    source: Box
    size: tuple[int, int]  # Width, height.
    window: Box
    flip: bool = False
    interpolation: str = "bilinear"
    fill: int = 0
    invert: bool = False  # Whether it turns the image upside down. Then it does not resize.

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

    def crop(self, left: int, top: int, width: int, height: int, fill: int = 0) -> None:
        last = self.passes[-1]
        padded = min(left, top) < 0 or left + width > self.width or top + height > self.height
        if padded or self._padded or last.invert:
            self.passes.append(Pass.over((left, top, width, height))._replace(fill=fill))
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
        last = self.passes[-1]
        if last.resizes or last.flip or last.invert:
            self.passes.append(last := Pass.over((0, 0, self.width, self.height)))
        window = (0, 0, width, height)
        self.passes[-1] = Pass(last.source, window[2:], window, False, interpolation, last.fill)
        self.width = width
        self.height = height
        self._padded = False

    def flip(self) -> None:
        last = self.passes[-1]
        self.passes[-1] = Pass(*last[:3], not last.flip, *last[4:])

    def invert(self) -> None:
        self.passes.append(Pass.over((0, 0, self.width, self.height))._replace(invert=True))
        self._padded = False
