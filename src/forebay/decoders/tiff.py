"""TIFF by tiles or strips: only those under a crop are read, from the least level that serves."""

import math
import re
from collections.abc import Iterator, Sequence
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np
import tifffile

from forebay._extras import require
from forebay.decoders.colour import (
    UnknownScale,
    check_scale,
    colour_bands,
    from_inks,
    is_bright,
    is_dim,
    to_bytes,
    to_mode,
)
from forebay.decoders.geometry import Box
from forebay.decoders.jpeg import MAGIC, Jpeg
from forebay.decoders.picture import AS_STORED, TURNS, ImageOptions, Picture, Pixels, cut, decoding
from forebay.kernel.jobs import jpeg_header
from forebay.order.hashing import hash_each
from forebay.storage.ranges import DirectReader, Range, RangeReader, SeekableFile, join_chunks

HEADER_BLOCK = 64 << 10  # One request holds the tags of most files.
STRIP_BYTES = 256 << 10  # Thin strips are read in runs of this size, and raw thick ones cut to it.
READ_BYTES = 32 << 20  # At most this much of tiles is held undecoded at once.
MOST_LEVELS = 16
SEARCH_BYTES = 256 << 20  # This many bytes of pixels are searched for a bright one.
_WHITE_IS_ZERO = 0
_BLACK_IS_ZERO = 1
_PALETTE = 3
_INKS = 5
_YCBCR = 6
_USUAL_JPEG_COLOURS = ((_YCBCR, 3), (_WHITE_IS_ZERO, 1), (_BLACK_IS_ZERO, 1))  # With their bands.
_EMPTY_JPEG = b"\xff\xd8\xff\xd9"
_RAW = 1
_OLD_JPEG = 6
_JPEG = 7
_FAX = (2, 3, 4)
_APERIO_JPEG_2000 = (33003, 33005)
# How ImageJ, OME, tifffile and Akoya's scanners say in a description that pages may be channels.
_NAMES_CHANNELS = re.compile(r'channels=|SizeC=.(?!1\D)|"axes": "\w*C|PerkinElmer-QPI')


class TiffLevel:
    """One resolution, as a grid of tiles in one plane or in a plane for each band."""

    def __init__(self, page: Any, *channels: Any) -> None:
        """`channels` are further pages like `page`, each with one more band."""
        self.width = int(page.imagewidth)
        self.height = int(page.imagelength)
        pages = (page, *channels)
        self._pages = len(pages)
        self.planes = int(page.shaped[0]) * self._pages
        self.bands = int(page.shaped[-1])
        self.dtype = np.dtype(page.dtype)
        self.bits = page.bitspersample
        self.photometric = int(page.photometric)
        self.colormap = page.colormap if self.photometric == _PALETTE and not channels else None
        if self.colormap is not None and np.shape(self.colormap) != (3, 1 << self.bits):
            raise ValueError("the TIFF's palette is damaged")
        self._decode = partial(page.decode, jpegtables=page.jpegtables, jpegheader=page.jpegheader)
        self._whole_jpegs = page.compression == _JPEG and page.jpegheader is None
        # The kernel needs a tile's tables before it. It reads colours only as YCbCr.
        in_one_plane = page.planarconfig == 1 and not page.extrasamples
        usual = in_one_plane and (self.photometric, self.bands) in _USUAL_JPEG_COLOURS
        start = (page.jpegtables or _EMPTY_JPEG)[:-2]
        self._jpeg_start = start if self._whole_jpegs and usual and self.bits == 8 else None
        self._empty = page.nodata
        self._starts = np.array([each.dataoffsets for each in pages], np.int64).ravel()
        sizes = np.array([each.databytecounts for each in pages], np.int64).ravel()
        self._stops = self._starts + sizes
        self.tile = (
            (int(page.tilewidth), int(page.tilelength))
            if page.is_tiled
            else (self.width, min(int(page.rowsperstrip) or self.height, self.height))
        )
        if min(self.width, self.height, *self.tile, self.planes, self.bands) < 1:
            raise ValueError("the TIFF's header gives no size")
        plain = page.compression == _RAW and page.predictor == 1 and page.fillorder == 1
        plain = plain and self.bits == 8 * self.dtype.itemsize and self.dtype != bool
        self._raw = self.dtype.newbyteorder(page.parent.byteorder) if plain else None
        self.has_bright_tile: bool | None = None  # None until a dim crop makes it matter.
        self.end = int(self._stops.max())
        self._run = 1
        if not page.is_tiled and np.array_equal(self._starts[1:], self._stops[:-1]):
            self._regroup_strips()
        self._across = -(-self.width // self.tile[0])
        self._per_plane = self._across * -(-self.height // self.tile[1])
        self.tiles = self._per_plane * self.planes
        if len(self._starts) < self.tiles:
            raise ValueError("the TIFF lists too few tiles for its size")

    def _regroup_strips(self) -> None:
        row = self.width * self.bands * self.dtype.itemsize
        stored = self._stops[-1] - self._starts[0]
        if self._raw is None or stored != row * self.height * self.planes:
            self._run = max(1, STRIP_BYTES * len(self._starts) // max(1, int(stored)))
            return
        self.tile = (self.width, min(self.height, max(1, STRIP_BYTES // row)))
        tops = np.arange(0, self.height, self.tile[1])
        rows = (np.arange(self.planes)[:, None] * self.height + tops).ravel()
        edges = self._starts[0] + np.append(rows, self.height * self.planes) * row
        self._starts = edges[:-1]
        self._stops = edges[1:]

    def under(self, box: Box) -> Iterator[int]:
        (left, top, width, height) = box
        (wide, tall) = self.tile
        for plane in range(self.planes):
            for row in range(top // tall, -(-(top + height) // tall)):
                first = plane * self._per_plane + row * self._across
                yield from range(first + left // wide, first - (-(left + width) // wide))

    def box(self, tile: int) -> Box:
        left = tile % self._across * self.tile[0]
        top = tile // self._across * self.tile[1]
        return left, top, min(self.tile[0], self.width - left), min(self.tile[1], self.height - top)

    def colours(self, pixels: Pixels) -> Pixels:
        """The bands that make up the colour."""
        return pixels[:, :, :4] if self.photometric == _INKS else colour_bands(pixels)

    def range(self, tile: int) -> Range:
        """The bytes to read for a tile. They are the same for every crop, so they cache well."""
        first = tile - tile % self._run
        last = min(first + self._run, len(self._starts)) - 1
        return int(self._starts[first]), int(self._stops[last])

    def paste(self, tile: int, data: bytes, targets: Sequence[tuple[Box, Pixels]]) -> None:
        """Decode a tile from the bytes of its range, into the boxes that it overlaps."""
        plane, place = divmod(tile, self._per_plane)
        x, y, _, rows = self.box(place)
        start = self.range(tile)[0]
        data = data[self._starts[tile] - start : self._stops[tile] - start]
        overlaps = []  # With each box, in the tile.
        for (left, top, width, height), _ in targets:
            x0 = max(left - x, 0)
            y0 = max(top - y, 0)
            x1 = min(left + width - x, self.tile[0])
            y1 = min(top + height - y, self.tile[1])
            overlaps.append((x0, y0, x1 - x0, y1 - y0))
        parts = self._by_kernel(data, overlaps) or cut(self._pixels(tile, data, rows), overlaps)
        bands = slice(plane * self.bands, (plane + 1) * self.bands)
        for (box, target), (x0, y0, width, height), part in zip(
            targets, overlaps, parts, strict=True
        ):
            if part.shape[:2] != (height, width):
                raise ValueError("a tile of the TIFF is too small")
            target[y + y0 - box[1] :, x + x0 - box[0] :, bands][:height, :width] = part

    def _by_kernel(self, data: bytes, boxes: Sequence[Box]) -> list[Pixels] | None:
        """These parts of a JPEG tile, if the kernel takes it."""
        if self._jpeg_start is None:
            return None
        whole = self._jpeg_start + data[2:]
        if not data.startswith(MAGIC) or (header := jpeg_header(whole)) is None:
            return None
        fits = header[0] == self.tile[0] and header[1] <= self.tile[1] and header[2] == self.bands
        return Jpeg(whole, AS_STORED).read_by_kernel(boxes, 1) if fits else None

    def _pixels(self, tile: int, data: bytes, rows: int) -> Pixels:
        shape = (rows, self.tile[0], self.bands)
        if not data:  # Sparse files leave empty tiles out.
            return np.full(shape, self._empty, self.dtype)
        if self._raw is not None and len(data) >= math.prod(shape) * self.dtype.itemsize:
            return np.frombuffer(data, self._raw, math.prod(shape)).reshape(shape)
        if self._whole_jpegs and b"\xff\xd9" not in data:
            raise ValueError("a tile of the TIFF ends early")  # Its decoder would not say.
        in_page = tile % (self.tiles // self._pages)
        with decoding():
            decoded = self._decode(data, in_page)
        return decoded[0][0]  # type: ignore[no-any-return]


class TiffTags:
    """What a file's tags say. It holds none of the file's pixels, so it is cheap to keep."""

    def __init__(self, source: DirectReader, options: ImageOptions) -> None:
        header = SeekableFile(_TagReader(source))
        with decoding(), tifffile.TiffFile(header, **_NO_DIALECTS) as file:
            if not file.pages:
                raise ValueError("the TIFF ends early, or holds no image")
            page = file.pages.first
            found = page.tags.valueof("Orientation")
            self.orientation = int(found) if found in TURNS else 1
            self.levels = _channel_levels(header, page, options)
            if not self.levels and _readable(page):
                smaller = _reductions(file, page) if page.is_tiled and options.resizes else ()
                self.levels = [TiffLevel(page), *map(TiffLevel, smaller)]
        self._exotic = page.photometric > _INKS and not _gives_rgb(page)  # Such as L*a*b*.

    def serves(self, options: ImageOptions) -> bool:
        """Whether tifffile is to decode this file. If not, Pillow does."""
        return bool(self.levels) and (options.mode is None or not self._exotic)


class Tiff(Picture):
    """The first page of a file, or the pages that are the channels of its first image."""

    def __init__(self, source: DirectReader, layout: TiffTags, options: ImageOptions) -> None:
        self._source = source
        self._options = options
        base = layout.levels[0]
        self.width = base.width
        self.height = base.height
        self.orientation = layout.orientation if options.exif else 1
        self.indexed = options.mode is None and base.colormap is not None
        self._levels = {
            (base.width / level.width, base.height / level.height): level
            for level in reversed(layout.levels)
        }
        # Unless the user or the file states a scale, the values must fit that of their type.
        unstated = options.mode is not None and options.scale is None and base.colormap is None
        self._checks_scale = unstated and base.bits == 8 * base.dtype.itemsize > 8
        self._whole = self._checks_scale and base.dtype.kind == "f"  # Any float may be outside it.

    def reduction(self, most: float) -> tuple[float, float]:
        return max(ratios for ratios in self._levels if max(ratios) <= max(most, 1))

    def ranges(self, boxes: Sequence[Box], reduction: tuple[float, float]) -> list[Range]:
        """The ranges of the file that `read` will ask for."""
        level = self._levels[reduction]
        return list(self._wanted(level, self._boxes(level, boxes)))

    def read(self, boxes: Sequence[Box], reduction: tuple[float, float]) -> list[Pixels]:
        level = self._levels[reduction]
        parts = self._stored(level, self._boxes(level, boxes))
        if self._checks_scale:
            for pixels in parts:
                self._check_scale(level, level.colours(pixels))
        results = [self._convert(level, pixels) for pixels in parts]
        return cut(results[0], boxes) if self._whole else results

    def _stored(self, level: TiffLevel, boxes: Sequence[Box]) -> list[Pixels]:
        wanted = self._wanted(level, boxes)
        bands = level.planes * level.bands
        targets = [(box, np.empty((box[3], box[2], bands), level.dtype)) for box in boxes]
        ranges = list(wanted)
        step = max(1, READ_BYTES // max(1, *(stop - start for start, stop in ranges)))
        for at in range(0, len(ranges), step):
            some = ranges[at : at + step]
            for found, data in zip(some, self._source.fetch(some), strict=True):
                for tile, users in wanted[found].items():
                    level.paste(tile, data, [targets[user] for user in users])
        return [pixels for _, pixels in targets]

    def _check_scale(self, level: TiffLevel, pixels: Pixels) -> None:
        """Raise if the scale is unknown. A dim crop is fine if the image is bright elsewhere."""
        if self._whole:
            check_scale(pixels)
        elif not level.has_bright_tile and is_dim(pixels):
            if level.has_bright_tile is None:
                level.has_bright_tile = self._find_bright_tile(level)
            if not level.has_bright_tile:
                raise UnknownScale(pixels)

    def _find_bright_tile(self, level: TiffLevel) -> bool:
        """Look at tiles from all over the image, twice as many each time."""
        tile_bytes = math.prod(level.tile) * level.planes * level.bands * level.dtype.itemsize
        scattered = np.argsort(hash_each(np.arange(level.tiles // level.planes), 0))
        left = scattered[: max(1, SEARCH_BYTES // tile_bytes)].tolist()
        count = 1
        while left:
            parts = self._stored(level, [level.box(tile) for tile in left[:count]])
            if any(is_bright(level.colours(pixels)) for pixels in parts):
                return True
            del left[:count]
            count = min(2 * count, max(1, READ_BYTES // tile_bytes))
        return False

    def _boxes(self, level: TiffLevel, boxes: Sequence[Box]) -> Sequence[Box]:
        return [(0, 0, level.width, level.height)] if self._whole else boxes

    def _wanted(self, level: TiffLevel, boxes: Sequence[Box]) -> dict[Range, dict[int, list[int]]]:
        """For each range, its tiles, and for each of those, the boxes that it is under."""
        wanted: dict[Range, dict[int, list[int]]] = {}
        if level.end > self._source.size:
            raise ValueError("the TIFF ends early")
        self._options.check(*level.tile, level.bands)
        for user, box in enumerate(boxes):
            self._options.check(*box[2:], level.planes * level.bands)
            for tile in level.under(box):
                wanted.setdefault(level.range(tile), {}).setdefault(tile, []).append(user)
        return wanted

    def _convert(self, level: TiffLevel, pixels: Pixels) -> Pixels:
        if (mode := self._options.mode) is None:
            return pixels
        if level.colormap is not None:
            return to_mode(to_bytes(level.colormap.T)[pixels[:, :, 0].astype(np.intp)], mode)
        pixels = to_bytes(level.colours(pixels), level.bits, self._options.scale)
        if level.photometric == _WHITE_IS_ZERO:
            pixels = 255 - pixels
        inks = level.photometric == _INKS and pixels.shape[2] == 4
        return to_mode(from_inks(pixels) if inks else pixels, mode)


# Reading the metadata of microscopes' dialects can mean a request for every page.
_NO_DIALECTS = {"is_ome": False, "is_lsm": False, "is_scanimage": False, "is_mmstack": False}


class _TagReader(RangeReader):
    """Reads in aligned blocks and keeps them, since tifffile reads tags a few bytes at a time."""

    def __init__(self, source: DirectReader) -> None:
        self.size = source.size
        self._fetch = source.fetch
        self._blocks: dict[int, memoryview] = {}

    def read(self, start: int, stop: int) -> memoryview:
        numbers = range(start // HEADER_BLOCK, -(-stop // HEADER_BLOCK))
        if missing := [at for at in numbers if at not in self._blocks]:
            ranges = [
                (at * HEADER_BLOCK, min((at + 1) * HEADER_BLOCK, self.size)) for at in missing
            ]
            for number, data in zip(missing, self._fetch(ranges), strict=True):
                self._blocks[number] = memoryview(data)
        return join_chunks(self._blocks.__getitem__, HEADER_BLOCK, start, stop)


def _channel_levels(header: SeekableFile, page: Any, options: ImageOptions) -> list[TiffLevel]:
    """The levels of a file that keeps a page for each channel, at its first time and depth."""
    if page.samplesperpixel > 1 or not _NAMES_CHANNELS.search(page.description):
        return []
    levels = []
    with tifffile.TiffFile(header, offset=0, _multifile=False) as file:
        whole = file.series[0]
        for series in whole.levels if options.resizes else [whole]:
            if "C" not in series.axes[:-2]:
                break
            axis = series.axes.index("C")
            step = math.prod(series.shape[axis + 1 : -2])
            pages = [_page(series, channel * step) for channel in range(series.shape[axis])]
            if any(each is None for each in pages):  # The other channels are files of their own.
                break
            if not _readable(series.keyframe):  # Pillow would give only the first channel.
                require("imagecodecs", "codecs", "This compressed TIFF of several channels")
            levels.append(TiffLevel(series.keyframe, *pages[1:]))
    return levels


def _page(series: Any, number: int) -> Any:
    """ImageJ gives a stack of over 4 GB only its first page. The others' pixels follow that."""
    if not series.is_truncated:
        return series[number]
    first = series.keyframe
    offsets = [offset + number * first.nbytes for offset in first.dataoffsets]
    return SimpleNamespace(dataoffsets=offsets, databytecounts=first.databytecounts)


def _readable(page: Any) -> bool:
    """Whether tifffile can decode it. If not, Pillow has its turn, unless that would lose bits."""
    if page.compression == _OLD_JPEG or (page.photometric == _YCBCR and not _gives_rgb(page)):
        return False
    if page.dtype is None or page.dtype.kind == "c" or page.imagedepth > 1:
        raise ValueError("the TIFF holds a volume, or numbers of a type that is not supported")
    if isinstance(page.bitspersample, tuple) or page.compression in _FAX:
        return False
    known = page.compression in tifffile.TIFF.DECOMPRESSORS
    if known and page.predictor < 3 and page.bitspersample in (1, 8, 16, 32, 64):
        return True
    simple = page.dtype == np.uint8 and page.bitspersample == 8 and page.samplesperpixel in (1, 3)
    if not known and simple and not page.is_tiled and math.prod(page.shape) < READ_BYTES:
        return False
    name = getattr(page.compression, "name", page.compression)
    require("imagecodecs", "codecs", f"A {page.bitspersample}-bit TIFF with compression {name}")
    return True


def _gives_rgb(page: Any) -> bool:
    return page.compression in (_JPEG, *_APERIO_JPEG_2000) and page.photometric == _YCBCR


def _reductions(file: Any, base: Any) -> Iterator[Any]:
    """The pages that are smaller copies of the first. A slide's label and thumbnail are not."""
    last = base
    for number, page in enumerate(base.pages or file.pages):
        if number > 2 * MOST_LEVELS or (page.shape == base.shape and number and not page.is_mask):
            return
        alike = (page.dtype, page.samplesperpixel) == (base.dtype, base.samplesperpixel)
        if alike and page.is_tiled and not page.is_mask and page.imagewidth < last.imagewidth:
            across = base.imagewidth / page.imagewidth
            down = base.imagelength / page.imagelength
            marked = page.is_reduced or base.is_svs
            if marked and abs(across / down - 1) < 2 / min(page.imagewidth, page.imagelength):
                yield (last := page)
