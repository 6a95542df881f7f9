"""JPEG through libjpeg-turbo, at the smallest scale that serves. Damage is never passed over."""

import io
import threading
from collections.abc import Iterator, Sequence

import numpy as np
import simplejpeg

from forebay._extras import require
from forebay.decoders.colour import to_bytes, to_mode
from forebay.decoders.geometry import Box
from forebay.decoders.ledger import fingerprint, is_sound, note_sound
from forebay.decoders.picture import ImageOptions, Picture, Pixels, cut, decoding, exif_orientation

MAGIC = b"\xff\xd8\xff"
_END = b"\xff\xd9"
SCALES = (8, 4, 2)  # The decoder's other eighths are slower than no scaling.
KEPT_BUFFER_BYTES = 64 << 20  # Fresh memory costs page faults, but a huge buffer should not linger.
_APP1 = 0xE1
_SCAN = 0xDA
_SEQUENTIAL = (0xC0, 0xC1)
_CONTEXT_ROWS = 2  # Colour is interpolated from the rows below.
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


class Jpeg(Picture):
    """A JPEG whose header has been read. `name` tells it from its copies in the ledger."""

    def __init__(self, data: bytes, options: ImageOptions, name: str) -> None:
        self._data = data
        self._options = options
        self._name = name
        frame = 0
        exif = b""
        self._kept = []
        for marker, start, end in _segments(data):
            if marker in _FRAMES:
                frame = start
            elif marker == _APP1 and not exif and data.startswith(b"Exif\0", start + 4):
                exif = data[start + 10 : end]
            if marker not in _NOTES:
                self._kept.append((start, end))
        scan = self._kept[-1][0]
        if not frame or len(data) < max(scan + 5, frame + 10):
            raise ValueError("the JPEG's header is damaged")
        self._bits = data[frame + 4]
        self._bands = data[frame + 9]
        self.height = data[frame + 5] << 8 | data[frame + 6]
        self.width = data[frame + 7] << 8 | data[frame + 8]
        if not (self.width and self.height):
            raise ValueError("the JPEG's header gives no size")
        options.check(self.width, self.height)
        self.has_exif = bool(exif)
        if exif and options.exif:
            self.orientation = exif_orientation(exif)
        self._plain = self._bits == 8 and self._bands in (1, 3) and data[frame + 1] & 3 != 3
        # Only a file of one scan, from top to bottom, can be left before its end.
        self._frame = (
            frame if data[frame + 1] in _SEQUENTIAL and data[scan + 4] == self._bands else 0
        )

    def reduction(self, most: float) -> tuple[float, float]:
        if most >= 2 and self._plain:
            for scale in SCALES:
                if scale <= most and 8 * scale <= min(self.width, self.height):
                    return scale, scale
        return 1, 1

    def read(self, boxes: Sequence[Box], reduction: tuple[float, float]) -> list[Pixels]:
        scale = int(reduction[0])
        mode = self._options.mode
        if self._bits == 12:
            return cut(self._deep(), boxes)
        grey = self._bands == 1 and mode != "RGB"
        colours = "CMYK" if self._bands == 4 else "GRAY" if grey else "RGB"
        try:
            pixels = self._decode(colours, scale, max(box[1] + box[3] for box in boxes))
        except ValueError:
            self._refuse_damage(colours)
            return cut(self._tolerant(scale), boxes)
        if self._bands == 4:  # That was only a check. Pillow knows which files invert their inks.
            return cut(self._tolerant(scale), boxes)
        parts = cut(pixels, boxes)
        return [to_mode(part, mode) for part in parts] if mode == "L" else parts

    def _decode(self, colours: str, scale: int, rows: int) -> Pixels:
        """Decode at least the first `rows` rows."""
        data: bytes | bytearray = self._data
        width = -(-self.width // scale)
        height = -(-self.height // scale)
        mark = fingerprint(self._data, self._name)
        stops = self._frame != 0 and rows + _CONTEXT_ROWS < height and is_sound(mark)
        if stops:  # The decoder takes the header's word for the height.
            data = bytearray(data)
            height = rows + _CONTEXT_ROWS
            data[self._frame + 5 : self._frame + 7] = (height * scale).to_bytes(2, "big")
        buffer = _buffer(width * height * 4)
        least = (height, width) if scale > 1 else (0, 0)
        pixels: Pixels = simplejpeg.decode_jpeg(
            data, colours, False, False, *least, buffer=buffer, strict=not stops
        )
        if pixels.shape[:2] != (height, width):
            raise ValueError("the decoder chose another scale")
        note_sound(mark)
        return pixels

    def _refuse_damage(self, colours: str) -> None:
        """Raise if pixels are lost. The header is tidied first, since a quirk would hide that."""
        tidy = b"".join([b"\xff\xd8", *(self._data[start:end] for start, end in self._kept)])
        if self._frame:  # One scan that has all its rows is whole, with or without its end mark.
            tidy += _END
        try:
            simplejpeg.decode_jpeg(tidy, colours)
        except ValueError as error:
            for complaint, meaning in _DAMAGE.items():
                if complaint in str(error):
                    raise ValueError(meaning) from None
        else:
            self._data = tidy

    def _tolerant(self, scale: int) -> Pixels:
        from PIL.JpegImagePlugin import JpegImageFile

        from forebay.decoders.pillow import from_pillow

        with decoding():
            image = JpegImageFile(io.BytesIO(self._data))
            if scale > 1:
                image.draft(None, (self.width // scale, self.height // scale))
            return from_pillow(image, self._options)

    def _deep(self) -> Pixels:
        codecs = require("imagecodecs", "codecs", "A 12-bit JPEG")
        if self._data.rfind(_END) < self._data.rfind(b"\xff\xda"):  # The decoder would not notice.
            raise ValueError("the JPEG ends early")
        with decoding():
            pixels: Pixels = np.atleast_3d(codecs.jpeg8_decode(self._data))
        mode = self._options.mode
        if mode is None:
            return pixels
        return to_mode(to_bytes(pixels, self._bits, self._options.scale), mode)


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
