"""JPEG at the smallest scale that serves: by the kernel, or else whole, by libjpeg-turbo.

Damage is never passed over. The kernel refuses a damaged file, and libjpeg-turbo names the fault.
"""

import io
import struct
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import simplejpeg

from forebay._extras import require
from forebay.decoders.colour import to_bytes, to_mode
from forebay.decoders.geometry import Box
from forebay.decoders.picture import (
    TURNS,
    ImageOptions,
    Picture,
    Pixels,
    cut,
    decoding,
    exif_orientation,
)
from forebay.kernel.jobs import NO_RESIZE, KernelJob, jpeg_header, run_jobs

MAGIC = b"\xff\xd8\xff"
_END = b"\xff\xd9"
SCALES = (8, 4, 2)  # The decoder's other eighths are slower than no scaling.
KEPT_BUFFER_BYTES = 64 << 20  # Fresh memory costs page faults, but a huge buffer should not linger.
_APP1 = 0xE1
_SCAN = 0xDA
_SEQUENTIAL = (0xC0, 0xC1)
_FRAMES = frozenset(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
_NOTES = frozenset(range(0xE1, 0xEE))  # Such as ICC profiles. No pixel depends on them.
_BARE = frozenset((0x00, 0x01, 0xFF, *range(0xD0, 0xD9)))  # No length follows these.
# The decoder's complaints that mean lost pixels. The others are about quirks, which Pillow takes.
_DAMAGE = {
    "Premature end": "the JPEG ends early",
    "premature end": "the JPEG ends early",
    "bad Huffman": "the JPEG's data are corrupt",
    "bad arithmetic": "the JPEG's data are corrupt",
    "instead of RST": "the JPEG's data are corrupt",
}

_thread = threading.local()


class _JpegHeader(NamedTuple):
    """What any JPEG's header says, where the kernel reads only the usual ones."""

    width: int
    height: int
    bands: int
    exif: bytes
    bits: int
    lossless: bool
    one_scan: bool
    needed: list[tuple[int, int]]  # The start and end of each part that the pixels depend on.


class Jpeg(Picture):
    """A JPEG whose header has been read."""

    entry_points = b""
    keep_entry_points: Callable[[bytes], None] | None = None  # Is given them once they are found.
    _scalable = True

    def __init__(self, data: bytes, options: ImageOptions) -> None:
        self.data = data
        self._options = options
        if (usual := jpeg_header(data)) is not None:
            self.width, self.height, bands, exif = usual
            self.kernel_bands = {"RGB": 3, "L": 1, None: bands}[options.mode]
        else:
            self.width, self.height, bands, exif, bits, lossless, *_ = _read_header(data)
            self._scalable = bits == 8 and bands in (1, 3) and not lossless
        options.check(self.width, self.height)
        self.has_exif = bool(exif)
        if exif and options.exif:
            self.orientation = exif_orientation(exif)

    def reduction(self, most: float) -> tuple[float, float]:
        if most >= 2 and self._scalable:
            for scale in SCALES:
                if scale <= most and 8 * scale <= min(self.width, self.height):
                    return scale, scale
        return 1, 1

    def kernel_source(self, box: Box) -> tuple[bytes, bytes]:
        return self.data, self.entry_points

    def note_results(self, results: Sequence[bytes | None]) -> bool:
        if found := results[0]:
            self.entry_points = found
            if self.keep_entry_points is not None:
                self.keep_entry_points(found)
        return super().note_results(results)

    def read(self, boxes: Sequence[Box], reduction: tuple[float, float]) -> list[Pixels]:
        scale = int(reduction[0])
        return self.read_by_kernel(boxes, scale) or self._read_whole(boxes, scale)

    def read_by_kernel(self, boxes: Sequence[Box], scale: int) -> list[Pixels] | None:
        if not self.kernel_bands:
            return None
        parts = [np.empty((box[3], box[2], self.kernel_bands), np.uint8) for box in boxes]
        jobs = [
            KernelJob(
                self.data, self.entry_points, scale, box, TURNS[1], box, NO_RESIZE, False, out
            )
            for box, out in zip(boxes, parts, strict=True)
        ]
        return parts if self.note_results(run_jobs(jobs)) else None

    def _read_whole(self, boxes: Sequence[Box], scale: int) -> list[Pixels]:
        header = _read_header(self.data)
        mode = self._options.mode
        if header.bits == 12:
            return cut(self._deep(), boxes)
        grey = header.bands == 1 and mode != "RGB"
        colours = "CMYK" if header.bands == 4 else "GRAY" if grey else "RGB"
        try:
            pixels = self._decode(colours, scale)
        except ValueError:
            self._refuse_damage(header, colours)
            return cut(self._tolerant(scale), boxes)
        if header.bands == 4:  # That was only a check. Pillow knows which files invert their inks.
            return cut(self._tolerant(scale), boxes)
        parts = cut(pixels, boxes)
        return [to_mode(part, mode) for part in parts] if mode == "L" else parts

    def _decode(self, colours: str, scale: int) -> Pixels:
        width = -(-self.width // scale)
        height = -(-self.height // scale)
        least = (height, width) if scale > 1 else (0, 0)
        pixels: Pixels = simplejpeg.decode_jpeg(
            self.data, colours, False, False, *least, buffer=_buffer(width * height * 4)
        )
        if pixels.shape[:2] != (height, width):
            raise ValueError("the decoder chose another scale")
        return pixels

    def _refuse_damage(self, header: _JpegHeader, colours: str) -> None:
        """Raise if pixels are lost. The header is tidied first, since a quirk would hide that."""
        tidy = b"".join([b"\xff\xd8", *(self.data[start:end] for start, end in header.needed)])
        if header.one_scan:  # One scan that has all its rows is whole, even without its end mark.
            tidy += _END
        try:
            simplejpeg.decode_jpeg(tidy, colours)
        except ValueError as error:
            for complaint, meaning in _DAMAGE.items():
                if complaint in str(error):
                    raise ValueError(meaning) from None
        else:
            self.data = tidy

    def _tolerant(self, scale: int) -> Pixels:
        from PIL.JpegImagePlugin import JpegImageFile

        from forebay.decoders.pillow import from_pillow

        with decoding():
            image = JpegImageFile(io.BytesIO(self.data))
            if scale > 1:
                image.draft(None, (self.width // scale, self.height // scale))
            return from_pillow(image, self._options)

    def _deep(self) -> Pixels:
        codecs = require("imagecodecs", "codecs", "A 12-bit JPEG")
        if self.data.rfind(_END) < self.data.rfind(b"\xff\xda"):  # The decoder would not notice.
            raise ValueError("the JPEG ends early")
        with decoding():
            pixels: Pixels = np.atleast_3d(codecs.jpeg8_decode(self.data))
        mode = self._options.mode
        if mode is None:
            return pixels
        return to_mode(to_bytes(pixels, 12, self._options.scale), mode)


def _read_header(data: bytes) -> _JpegHeader:
    frame = 0
    exif = b""
    needed = []
    for marker, start, end in _segments(data):
        if marker in _FRAMES:
            frame = start
        elif marker == _APP1 and not exif and data.startswith(b"Exif\0", start + 4):
            exif = data[start + 10 : end]
        if marker not in _NOTES:
            needed.append((start, end))
    scan = needed[-1][0]
    if not frame or len(data) < max(scan + 5, frame + 10):
        raise ValueError("the JPEG's header is damaged")
    kind, bits, height, width, bands = struct.unpack_from(">xBxxBHHB", data, frame)
    if not (width and height):
        raise ValueError("the JPEG's header gives no size")
    one_scan = kind in _SEQUENTIAL and data[scan + 4] == bands
    return _JpegHeader(width, height, bands, exif, bits, kind & 3 == 3, one_scan, needed)


def _segments(data: bytes) -> Iterator[tuple[int, int, int]]:
    """The marker, start and end of each part of the header, and of all that follows it."""
    at = 2
    try:
        while (marker := data[at + 1]) != _SCAN or data[at] != 0xFF:
            if data[at] != 0xFF or marker in _BARE:
                at = data.index(b"\xff", at + 1)
            else:
                yield marker, at, (at := at + 2 + (data[at + 2] << 8 | data[at + 3]))
    except (IndexError, ValueError):
        raise ValueError("the JPEG ends early") from None
    yield _SCAN, at, len(data)


def _buffer(size: int) -> Pixels:
    buffer: Pixels | None = getattr(_thread, "buffer", None)
    if buffer is None or buffer.size < size:
        buffer = np.empty(size, np.uint8)
        if size <= KEPT_BUFFER_BYTES:
            _thread.buffer = buffer
    return buffer
