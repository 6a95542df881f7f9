"""The formats that Pillow decodes, and the way to and from its images."""

import importlib
import io
from collections.abc import Sequence
from typing import Any

import numpy as np
from PIL import Image

from forebay._errors import UsageError
from forebay._extras import require
from forebay.decoders.colour import (
    UnknownScale,
    check_scale,
    colour_bands,
    to_bytes,
    to_mode,
)
from forebay.decoders.geometry import Box
from forebay.decoders.picture import (
    TURNS,
    Decoded,
    ImageOptions,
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
_JPEG2000_START = b"\xff\x4f\xff\x51"
_JPEG2000_DEPTH_AT = 42  # Counted from that marker.
_DIM_BYTE = 64  # A quarter of the range, once Pillow has rounded it to 8 bits.
_PHOTOMETRIC_TAG = 262
_PALETTE_MODES = ("P", "PA")
_GREYS = bytes(shade for shade in range(256) for _ in "RGB")
_UNDO = {6: 8, 8: 6}  # The other turns undo themselves.


class PillowImage(Decoded):
    """A PIL image that the user's code opened."""

    def __init__(self, image: Image.Image, options: ImageOptions) -> None:
        with decoding():
            super().__init__(from_pillow(image, options))
        self.indexed = options.mode is None and image.mode in _PALETTE_MODES
        exif = image.info.get("exif") or b""
        self.has_exif = bool(exif)
        if options.exif:
            self.orientation = exif_orientation(exif)


class PillowFile(Picture):
    """The first frame of a file that Pillow decodes."""

    def __init__(self, data: bytes, options: ImageOptions) -> None:
        self._data = data
        self._options = options
        with decoding():
            self._image = image = _open(data)
            options.check(*image.size)
            self._bits = _stored_bits(image, data)
            self._turned = 1
            if image.format == "TIFF":  # Pillow turns these itself, and only these.
                found = image.getexif().get(0x0112)
                self._turned = orientation = found if found in TURNS else 1
            else:
                if image.format == "PNG":
                    image.load()  # Its EXIF may follow its pixels.
                orientation = exif_orientation(image.info.get("exif") or b"")
        self.width, self.height = image.size[:: -1 if self._turned > 4 else 1]
        self.has_exif = bool(image.info.get("exif"))
        self.orientation = orientation if options.exif else 1
        self.indexed = options.mode is None and image.mode in _PALETTE_MODES

    def read(self, boxes: Sequence[Box], reduction: tuple[float, float]) -> list[Pixels]:
        image = self._image
        options = self._options
        with decoding():
            if self._needs_all_bits():
                return cut(_in_mode(self._all_bits(), options), boxes)
            if image.format == "TIFF":  # Given room, it does not look at its own limit.
                image.im = Image.new(image.mode, (self.width, self.height)).im
            elif not _is_deep(image):  # The values of those are checked over the whole image.
                return [from_pillow(_crop(image, box), options) for box in boxes]
            pixels = from_pillow(image, options, widened=8 < self._bits < 16)
        if options.mode is None and getattr(image, "tag_v2", {}).get(_PHOTOMETRIC_TAG) == 0:
            pixels = ~pixels  # White is stored as zero, which Pillow has inverted.
        return cut(upright(pixels, _UNDO.get(self._turned, self._turned)), boxes)

    def _needs_all_bits(self) -> bool:
        """Whether the top 8 of 16 bits, which is all that Pillow keeps of colours, will not do."""
        image = self._image
        options = self._options
        if self._bits != 16 or (image.format == "PPM" and not self._data.startswith(b"P6")):
            return False
        if _is_deep(image):
            return options.mode is None and "transparency" in image.info
        if options.mode is None or options.scale is not None:
            return True
        return bool(colour_bands(np.atleast_3d(np.asarray(image))).max() <= _DIM_BYTE)

    def _all_bits(self) -> Pixels:
        if self._image.format == "PPM":
            start = _open(self._data).tile[0][2]  # type: ignore[attr-defined]
            stored = np.frombuffer(self._data, ">u2", 3 * self.width * self.height, start)
            return stored.reshape(self.height, self.width, 3).astype(np.uint16)
        codecs = require("imagecodecs", "codecs", f"This 16-bit colour {self._image.format}")
        decode = codecs.png_decode if self._image.format == "PNG" else codecs.jpeg2k_decode
        return np.atleast_3d(decode(self._data))


def from_pillow(image: Image.Image, options: ImageOptions, widened: bool = False) -> Pixels:
    """A PIL image's pixels. `widened` says that Pillow has spread fewer than 16 bits over 16."""
    mode = options.mode
    if mode is not None and not _is_deep(image) and image.mode != mode:
        if image.mode == "P" and "transparency" in image.info:
            image = image.convert("RGBA")  # Straight to RGB, Pillow warns.
        image = image.convert("RGB" if image.mode == "LAB" else mode)
    pixels = np.atleast_3d(np.asarray(image))
    if image.mode == "1":
        pixels = pixels.view(np.uint8) != 0  # Pillow's true is 255, which is no valid bool.
    elif image.mode == "I" and mode is not None and options.scale is None:
        if pixels.min() < 0 or pixels.max() > 0xFFFF:
            raise UnknownScale(pixels)
        pixels = pixels.astype(np.uint16)  # Pillow holds some 16-bit files in 32 bits.
    pixels = pixels.astype(pixels.dtype.newbyteorder("="), copy=False)
    return _in_mode(pixels, options, widened)


def _in_mode(pixels: Pixels, options: ImageOptions, widened: bool = False) -> Pixels:
    if options.mode is None:
        return pixels
    pixels = colour_bands(pixels)
    if options.scale is None and not widened:
        check_scale(pixels)
    return to_mode(to_bytes(pixels, scale=options.scale), options.mode)


def _is_deep(image: Image.Image) -> bool:
    """Whether it has more than 8 bits a band, which Pillow's own conversions would clip."""
    return image.mode.startswith(("I", "F"))


def _stored_bits(image: Any, data: bytes) -> int:
    """The bits of a band by the file's header, in the formats that may have more than 8."""
    if image.format == "PNG":
        return data[_PNG_DEPTH_AT]
    if image.format == "JPEG2000":
        return (data[data.index(_JPEG2000_START) + _JPEG2000_DEPTH_AT] & 0x7F) + 1
    if image.format == "PPM" and image.mode not in ("1", "F"):
        _, _, _, arguments = image.tile[0]
        if isinstance(arguments, tuple):
            return int(arguments[-1]).bit_length()  # Of the greatest value that it may hold.
        return 16 if _is_deep(image) else 8
    return 8


def to_pillow(pixels: Pixels, indexed: bool = False) -> Image.Image:
    """Pixels as a PIL image. Indices get a palette of greys, so that Pillow never blends them."""
    try:
        image = Image.fromarray(pixels[:, :, 0] if pixels.shape[2] == 1 else pixels)
    except TypeError:
        raise UsageError(
            f"a PIL image cannot hold {pixels.shape[2]} bands of {pixels.dtype}. Decode without "
            "your function, and give the function to map(), which gets the array."
        ) from None
    if indexed and image.mode == "L":
        image.putpalette(_GREYS)
    return image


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
