"""Pictures that are still in their files. A large TIFF is read by tiles, and the rest whole."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, TypeAlias

from forebay.decoders.geometry import Pass
from forebay.decoders.opening import TIFF_MAGIC, open_picture
from forebay.decoders.picture import Options, Picture
from forebay.decoders.render import request
from forebay.storage.files import Span

if TYPE_CHECKING:
    from forebay.decoders.tiff import Layout, Tiff

Read: TypeAlias = Callable[[Sequence[Span]], list[bytes]]

TILED_FROM_BYTES = 1 << 20  # A smaller file arrives in less time than a second request takes.
KEPT_TILES = 1 << 20  # Of the layouts that a process remembers: 16 bytes a tile.
LAYOUT_TILES = 1 << 10  # What a layout itself weighs, in tiles.
_NEVER_TILED = (".jpg", ".jpeg", ".png", ".webp", ".bmp", ".gif", ".ppm", ".pgm", ".jp2", ".avif")

_layouts: OrderedDict[str, tuple["Layout", int]] = OrderedDict()
_lock = threading.Lock()
_kept = 0


class _InFile:
    def __init__(self, span: Span, read: Read) -> None:
        self._span = span
        self._read = read
        self.size = span.size

    def spans(self, ranges: Sequence[tuple[int, int]]) -> list[Span]:
        span = self._span
        base = self._span.start
        return [span._replace(start=base + start, stop=base + stop) for start, stop in ranges]

    def read(self, ranges: Sequence[tuple[int, int]]) -> list[bytes]:
        return self._read(self.spans(ranges))


def read_by_tiles(span: Span) -> bool:
    """Whether it may be, so that its header is worth a request."""
    return span.size >= TILED_FROM_BYTES and not span.file.key.lower().endswith(_NEVER_TILED)


def open_stored(span: Span, read: Read, options: Options, name: str) -> Picture:
    if read_by_tiles(span) and (tiff := _open_tiff(span, read, options)):
        return tiff
    return open_picture(read([span])[0], options, name)


def tile_spans(
    span: Span, read: Read, options: Options, plans: Callable[[Picture], list[list[Pass]]]
) -> list[Span]:
    """What rendering these plans will read, now that the header has been."""
    if (tiff := _open_tiff(span, read, options)) is None:
        return [span]
    boxes, reduction, _ = request(tiff, plans(tiff))
    return _InFile(span, read).spans(tiff.ranges(boxes, reduction))


def _open_tiff(span: Span, read: Read, options: Options) -> "Tiff | None":
    from forebay.decoders.tiff import HEADER_BLOCK, Layout, Tiff

    source = _InFile(span, read)
    name = f"{span.entry} {options.resizes}"
    if known := _layouts.get(name):
        layout = known[0]
    elif source.read([(0, HEADER_BLOCK)])[0].startswith(TIFF_MAGIC):
        _remember(name, layout := Layout(source, options))
    else:
        return None
    return Tiff(source, layout, options) if layout.serves(options) else None


def _remember(name: str, layout: "Layout") -> None:
    global _kept
    weight = LAYOUT_TILES + sum(level.tiles for level in layout.levels)
    with _lock:
        if name not in _layouts:
            _layouts[name] = layout, weight
            _kept += weight
        while _kept > KEPT_TILES:
            _kept -= _layouts.popitem(last=False)[1][1]
