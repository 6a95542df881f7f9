"""Pictures that are still in their files. A large TIFF is read by tiles, and the rest whole."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from forebay._kept import Kept
from forebay.decoders.geometry import Pass
from forebay.decoders.opening import TIFF_MAGIC, open_picture
from forebay.decoders.picture import ImageOptions, Picture
from forebay.decoders.render import request
from forebay.storage.files import Span
from forebay.storage.ranges import DirectReader, ReadSpans, spans_within

if TYPE_CHECKING:
    from forebay.decoders.tiff import Tiff

TILED_FROM_BYTES = 1 << 20  # A smaller file arrives in less time than a second request takes.
KEPT_TILES = 1 << 20  # A process keeps the tags of this many tiles, at 16 bytes a tile.
LAYOUT_TILES = 1 << 10  # The rest of a file's tags weigh as much as this many tiles.
_NEVER_TILED = (".jpg", ".jpeg", ".png", ".webp", ".bmp", ".gif", ".ppm", ".pgm", ".jp2", ".avif")

_layouts = Kept(KEPT_TILES)


def read_by_tiles(span: Span) -> bool:
    """Whether this may be a large TIFF, so that its header is worth a request."""
    return span.size >= TILED_FROM_BYTES and not span.file.key.lower().endswith(_NEVER_TILED)


def open_stored(span: Span, read: ReadSpans, options: ImageOptions) -> Picture:
    if read_by_tiles(span) and (tiff := _open_tiff(span, read, options)):
        return tiff
    return open_picture(read([span])[0], options)


def tile_spans(
    span: Span, read: ReadSpans, options: ImageOptions, plans: Callable[[Picture], list[list[Pass]]]
) -> list[Span]:
    """The spans that rendering these plans will read. Finding them reads the header."""
    if (tiff := _open_tiff(span, read, options)) is None:
        return [span]
    boxes, reduction, _ = request(tiff, plans(tiff))
    return spans_within(span, tiff.ranges(boxes, reduction))


def unread_head(span: Span, options: ImageOptions) -> list[Span]:
    """What `tile_spans` will read first, unless this process knows the file's tags."""
    from forebay.decoders.tiff import HEADER_BLOCK

    is_known = _layouts.get(_layout_name(span, options)) is not None
    return [] if is_known else spans_within(span, [(0, HEADER_BLOCK)])


def _layout_name(span: Span, options: ImageOptions) -> str:
    return f"{span.entry} {options.resizes}"


def _open_tiff(span: Span, read: ReadSpans, options: ImageOptions) -> "Tiff | None":
    from forebay.decoders.tiff import HEADER_BLOCK, Tiff, TiffTags

    source = DirectReader.of_span(span, read)
    name = _layout_name(span, options)
    if (layout := _layouts.get(name)) is None:
        if not source.fetch([(0, HEADER_BLOCK)])[0].startswith(TIFF_MAGIC):
            return None
        layout = TiffTags(source, options)
        _layouts.put(name, layout, LAYOUT_TILES + sum(level.tiles for level in layout.levels))
    return Tiff(source, layout, options) if layout.serves(options) else None
