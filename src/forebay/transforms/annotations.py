"""What `decode` takes for a column that is drawn on an image, and so has to move with it."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np

from forebay._errors import UsageError

BOX_FORMATS = ("xyxy", "xywh", "cxcywh")
FRAMES = (None, "stored", "upright", "decoded")


@dataclass(frozen=True)
class Mask:
    """A column of masks, which follow their image's crop, resize, flip and padding.

    Each comes out as (H, W) int64 with its own values, and `fill` where the image is padded. With
    `instances`, a sample has a mask for each object: (N, H, W), of the type that they had.
    `colors` lists the (red, green, blue) of each value, for masks that are stored in colour.
    `drawn_on` is as for `Boxes`, and is needed only where a mask's size does not tell.

        pairs.decode(image=fb.RandomCrop(512, flip=True), mask=fb.Mask())
    """

    _: KW_ONLY
    fill: int = 0
    instances: bool = False
    colors: Sequence[Sequence[int]] | None = None
    drawn_on: str | None = None
    stored_name = "Mask"

    def __post_init__(self) -> None:
        _check_frame(self.drawn_on)
        if not hasattr(self.fill, "__index__"):
            raise UsageError(f"fill is {self.fill!r}. Give a whole number, such as 255.")
        if self.colors is not None:
            if np.shape(np.array(self.colors, object))[1:] != (3,):
                raise UsageError(f"colors is {self.colors!r:.60}. List (red, green, blue) triples.")
            vars(self)["colors"] = tuple(tuple(map(int, colour)) for colour in self.colors)


@dataclass(frozen=True)
class Boxes:
    """A column of boxes, which follow their image's crop, resize, flip and padding.

    They are given in pixels, or if `normalized` as fractions of the image's sides. They come out
    as float32 xyxy in pixels, clipped. A box that falls outside is dropped, with its entry in each
    of the columns `along`. Where EXIF turns an image, `drawn_on` says whether they were drawn on
    its "stored" or its "upright" pixels. "decoded" means the image as it reaches this `decode`.

        ds.decode(image=fb.Letterbox(640), boxes=fb.Boxes("xywh", along=["labels"]))
    """

    format: str = "xyxy"
    along: Sequence[str] = ()
    _: KW_ONLY
    normalized: bool = False
    drawn_on: str | None = None
    stored_name = "Boxes"

    def __post_init__(self) -> None:
        _check_frame(self.drawn_on)
        format = str(getattr(self.format, "value", self.format)).lower()
        if format not in BOX_FORMATS:
            raise UsageError(f"format is {self.format!r}. Choose one of {BOX_FORMATS}.")
        along = (self.along,) if isinstance(self.along, str) else tuple(self.along)
        vars(self).update(format=format, along=along)


def _check_frame(drawn_on: Any) -> None:
    if drawn_on not in FRAMES:
        raise UsageError(f"drawn_on is {drawn_on!r}. Choose one of {FRAMES[1:]}.")
