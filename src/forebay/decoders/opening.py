"""Make a picture of whatever a column holds. A file's format is told from its first bytes."""

import sys
from collections.abc import Mapping
from typing import Any

import numpy as np

from forebay.decoders import jpeg
from forebay.decoders.picture import Decoded, ImageOptions, Picture
from forebay.storage.ranges import DirectReader

EXTENSIONS = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff"),
    *(".btf", ".svs", ".ppm", ".pgm", ".pbm", ".jp2", ".avif"),
)
TIFF_MAGIC = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
COORDINATES_ADVICE = (
    "Give boxes fb.Boxes(). For other coordinates, decode the image with no crop, and transform "
    "both together in a map()."
)
_COORDINATE_TYPES = ("BoundingBoxes", "KeyPoints")  # Of torchvision.


def open_picture(value: Any, options: ImageOptions) -> Picture:
    """A bad image is a `ValueError`. A value that is no image at all is a `TypeError`."""
    if isinstance(value, bytes | bytearray | memoryview):
        return _open_file(bytes(value), options)
    if is_pillow(value):
        from forebay.decoders.pillow import PillowImage

        return PillowImage(value, options)
    if type(value).__name__ in _COORDINATE_TYPES:
        raise TypeError(f"it holds {type(value).__name__}, not an image. {COORDINATES_ADVICE}")
    if hasattr(value, "__array__"):
        return _open_array(np.asarray(value), options)
    if isinstance(value, Mapping) and "bytes" in value:  # As Hugging Face stores images.
        if value["bytes"] is None and value.get("path"):
            raise TypeError(
                f"it holds only the path {value['path']!r}. Read the file in a map() before this."
            )
        return open_picture(value["bytes"], options)
    if value is None:
        raise ValueError("it is null")
    raise TypeError(
        f"it is of type {type(value).__name__}. Give a file's bytes, a PIL image or an array."
    )


def is_pillow(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("PIL.Image"), "Image", ()))


def _open_file(data: bytes, options: ImageOptions) -> Picture:
    if data.startswith(jpeg.MAGIC):
        return jpeg.Jpeg(data, options)
    if data.startswith(TIFF_MAGIC):
        from forebay.decoders.tiff import Tiff, TiffTags

        source = DirectReader.of_bytes(data)
        layout = TiffTags(source, options)
        if layout.serves(options):
            return Tiff(source, layout, options)
    from forebay.decoders.pillow import PillowFile

    return PillowFile(data, options)


def _open_array(array: Any, options: ImageOptions) -> Picture:
    if array.ndim == 1 and array.dtype == np.uint8:
        return _open_file(array.tobytes(), options)
    if array.ndim not in (2, 3) or array.dtype.kind not in "biuf" or not array.size:
        raise TypeError(f"it is an array of {array.dtype}, shaped {array.shape}, not (C, H, W).")
    if (
        array.ndim == 3
        and array.shape[0] > 4 >= array.shape[2]
        and array.strides[0] > array.itemsize
    ):
        raise TypeError(
            f'its shape {array.shape} looks like (H, W, C). Pass layout="HWC" to decode.'
        )
    return Decoded(array[:, :, None] if array.ndim == 2 else array.transpose(1, 2, 0))
