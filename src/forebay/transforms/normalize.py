"""The transform that turns bytes into normalised floats."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from forebay._errors import UsageError
from forebay._extras import require
from forebay.decoders.opening import open_picture
from forebay.decoders.picture import AS_STORED, Pixels
from forebay.transforms.base import BuiltIn

DTYPES = ("float32", "float16", "bfloat16")


@dataclass(frozen=True)
class Normalize(BuiltIn):
    """Scale integers to 0 to 1, subtract `mean`, and divide by `std`. Floats are not scaled first.

    `dtype` is "float32", "float16" or "bfloat16". A loader with a `device` does the work there.

        fb.read_images("photos", [crop, fb.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])])
    """

    mean: float | Sequence[float]
    std: float | Sequence[float]
    dtype: Any = "float32"

    def __post_init__(self) -> None:
        mean, std = (
            tuple(np.ravel(np.asarray(each, float)).tolist()) for each in (self.mean, self.std)
        )
        dtype = getattr(self.dtype, "__name__", str(self.dtype)).removeprefix("torch.")
        if dtype not in DTYPES:
            raise UsageError(f"dtype is {self.dtype!r}. Choose one of {DTYPES}.")
        if not (mean and std and all(std)):
            raise UsageError(f"{self!r} needs a mean and a std, with no zero in std.")
        self._set(mean=mean, std=std, dtype=dtype)

    @property
    def _random(self) -> bool:
        return False

    def __call__(self, image: Any) -> Any:
        """A tensor shaped (C, H, W), or an array if it is given one."""
        picture = open_picture(image, AS_STORED)
        (pixels,) = picture.read([(0, 0, picture.width, picture.height)], (1, 1))
        floats = self._floats(pixels).transpose(2, 0, 1)
        if isinstance(image, np.ndarray) and self.dtype != "bfloat16":
            return floats.astype(self.dtype)
        torch = require("torch", "torch", "Normalize as a function")
        return torch.from_numpy(floats).to(getattr(torch, self.dtype))

    def _check_bands(self, bands: int) -> None:
        if not {np.size(self.mean), np.size(self.std)} <= {1, bands}:
            raise UsageError(
                f"{self!r} needs one value, or one for each of the image's {bands} bands."
            )

    def _floats(self, pixels: Pixels) -> Pixels:
        """The result as float32, for values with the bands last."""
        self._check_bands(pixels.shape[-1])
        floats = pixels.astype(np.float32)
        if pixels.dtype.kind in "iu":
            floats /= np.iinfo(pixels.dtype).max
        return (floats - np.array(self.mean, np.float32)) / np.array(self.std, np.float32)

    def _stored(self, floats: Pixels) -> Pixels:
        """float32 values in `dtype`. NumPy has no bfloat16, so its bits come as int16."""
        if self.dtype != "bfloat16":
            return floats.astype(self.dtype)
        bits = floats.view(np.uint32)
        return ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype(np.int16)  # Ties go to even.
