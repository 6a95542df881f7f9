"""The formats that Pillow decodes, and the way to and from its images."""

import importlib
import io
from collections.abc import Sequence

import numpy as np
from PIL import Image

from forebay._errors import UsageError
from forebay._extras import require
from forebay.images.colour import to_bytes, to_mode
from forebay.images.geometry import Box
from forebay.images.picture import (
    TURNS,
    Decoded,
    Options,
    Picture,
    Pixels,
    cut,
    decoding,
    exif_orientation,
    upright,
)

# Pillow knows more, but some of those start other programs or accept almost any bytes.
PLUGINS = ("Png", "Jpeg", "WebP", "Bmp", "Gif", "Ppm", "Tiff", "Jpeg2K", "Avif")
_FORMATS = {"Jpeg2K": "JPEG2000"}
_PNG_DEPTH_AT = 24
_PHOTOMETRIC_TAG = 262
_UNDO = {6: 8, 8: 6}  # The other turns undo themselves.


class PillowImage(Decoded):
    """An image that somebody else opened."""

    def __init__(self, image: Image.Image, options: Options) -> None:
        with decoding():
            super().__init__(from_pillow(image, options.mode))
        if options.exif:
            self.orientation = exif_orientation(image.info.get("exif") or b"")


class PillowFile(Picture):
    """The first frame of a file."""

    def __init__(self, data: bytes, options: Options) -> None:
        self._data, self._mode = data, options.mode
        with decoding():
            self._image = image = _open(data)
            options.check(*image.size)
            self._turned = 1
            if image.format == "TIFF":  # Pillow turns these itself, and only these.
                found = image.getexif().get(0x0112)
                self._turned = orientation = found if found in TURNS else 1
            else:
                if image.format == "PNG":
                    image.load()  # Its EXIF may follow its pixels.
                orientation = exif_orientation(image.info.get("exif") or b"")
        self.width, self.height = image.size[:: -1 if self._turned > 4 else 1]
        self.orientation = orientation if options.exif else 1

    def read(self, boxes: Sequence[Box], reduction: tuple[float, float]) -> list[Pixels]:
        with decoding():
            if self._mode is None and self._loses_depth():
                codecs = require("imagecodecs", "codecs", "A 16-bit colour PNG with mode=None")
                return cut(np.atleast_3d(codecs.png_decode(self._data)), boxes)
            image = self._image
            if image.format == "TIFF":  # Given room, it does not look at its own limit.
                image.im = Image.new(image.mode, (self.width, self.height)).im
            elif image.mode not in ("I", "F"):  # Those are scaled by the whole image's range.
                return [from_pillow(_crop(image, box), self._mode) for box in boxes]
            pixels = from_pillow(image, self._mode)
        if self._mode is None and getattr(image, "tag_v2", {}).get(_PHOTOMETRIC_TAG) == 0:
            pixels = ~pixels  # White is stored as zero, which Pillow has inverted.
        return cut(upright(pixels, _UNDO.get(self._turned, self._turned)), boxes)

    def _loses_depth(self) -> bool:
        image = self._image
        deep = image.format == "PNG" and self._data[_PNG_DEPTH_AT] == 16
        return deep and (image.mode != "I;16" or "transparency" in image.info)


def from_pillow(image: Image.Image, mode: str | None) -> Pixels:
    deep = image.mode.startswith(("I", "F"))  # Pillow's own conversion would clip these.
    if mode is not None and not deep and image.mode != mode:
        if image.mode == "P" and "transparency" in image.info:
            image = image.convert("RGBA")  # Straight to RGB, Pillow warns.
        image = image.convert("RGB" if image.mode == "LAB" else mode)
    pixels = np.atleast_3d(np.asarray(image))
    if image.mode == "1":
        pixels = pixels.view(np.uint8) != 0  # Pillow's true is 255, which is no valid bool.
    elif image.mode == "I" and pixels.min() >= 0 and pixels.max() <= 0xFFFF and mode is not None:
        pixels = pixels.astype(np.uint16)  # Pillow widens 16-bit PGM files.
    pixels = pixels.astype(pixels.dtype.newbyteorder("="), copy=False)
    return pixels if mode is None else to_mode(to_bytes(pixels), mode)


def to_pillow(pixels: Pixels) -> Image.Image:
    try:
        return Image.fromarray(pixels[:, :, 0] if pixels.shape[2] == 1 else pixels)
    except TypeError:
        raise UsageError(
            f"a PIL image cannot hold {pixels.shape[2]} bands of {pixels.dtype}. Decode without "
            "your function, and give the function to map(), which gets the array."
        ) from None


def _crop(image: Image.Image, box: Box) -> Image.Image:
    """`Image.crop` without Pillow's limit on pixels."""
    left, top, width, height = box
    if (width, height) == image.size:
        return image
    area = (left, top, left + width, top + height)
    return image.resize((width, height), Image.Resampling.NEAREST, area)


def _open(data: bytes) -> Image.Image:
    """`Image.open` without its limit on pixels, which is a global that belongs to the user."""
    for plugin in PLUGINS:
        try:
            importlib.import_module(f"PIL.{plugin}ImagePlugin")
        except ModuleNotFoundError:  # AVIF, in older versions.
            continue
        factory, accept = Image.OPEN[_FORMATS.get(plugin, plugin.upper())]
        if accept is not None and accept(data[:16]) is True:
            return factory(io.BytesIO(data), "")
    raise ValueError(
        f"it is not an image in a known format (it begins with {data[:12]!r})"
        if data
        else "it is empty"
    )
