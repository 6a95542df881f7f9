"""JPEGs of every kind that the kernel takes, and seeded damage to them."""

import functools
import math
import random
import struct
from unittest import mock

import numpy as np
from PIL import Image

from tests.decoders.pictures import encode, photo

# The blocks of luma in an MCU, across and down, and then those of each chroma component.
SAMPLINGS = {
    "grey": None,
    "4:4:4": (1, 1, 1, 1),
    "4:2:2": (2, 1, 1, 1),
    "4:2:0": (2, 2, 1, 1),
    "4:4:0": (1, 2, 1, 1),
    "4:1:1": (4, 1, 1, 1),
    "ffmpeg's 4:4:4": (1, 2, 1, 2),
    "ffmpeg's 4:2:2": (2, 2, 1, 2),
}
PILLOW_WRITES = ("grey", "4:4:4", "4:2:2", "4:2:0")
FRAME, SCAN, RESTARTS = b"\xff\xc0", b"\xff\xda", b"\xff\xdd"


@functools.cache
def backdrop():
    return photo(700, 700)


def picture(rng, width, height):
    """Part of a photo, in half of the cases with noise, which needs the long Huffman codes."""
    left, top = rng.randrange(701 - width), rng.randrange(701 - height)
    pixels = backdrop()[top : top + height, left : left + width]
    noise = np.random.default_rng(rng.getrandbits(32)).integers(0, 256, pixels.shape, np.uint8)
    return pixels ^ noise >> rng.choice([0, 4, 8, 8])


@mock.patch("PIL.ImageFile.MAXBLOCK", 1 << 22)  # An optimised file must fit Pillow's buffer.
def jpeg(rng, width, height, sampling, quality=90, restart=0, **options):
    """`restart` is the number of MCUs between restart markers."""
    options |= {"quality": quality, "optimize": rng.random() < 0.5}
    if sampling not in PILLOW_WRITES:
        return relabelled(rng, width, height, SAMPLINGS[sampling], restart, options)
    image = Image.fromarray(picture(rng, width, height))
    if sampling == "grey":
        return encode(image.convert("L"), "JPEG", restart_marker_blocks=restart, **options)
    return encode(image, "JPEG", subsampling=sampling, restart_marker_blocks=restart, **options)


def relabelled(rng, width, height, sampling, restart, options):
    """A grey JPEG with as many blocks as this sampling needs, under that sampling's header."""
    across, down, chroma_across, chroma_down = sampling
    blocks = across * down + 2 * chroma_across * chroma_down
    columns, rows = math.ceil(width / 8 / across), math.ceil(height / 8 / down)
    shape = 8 * rows, 8 * blocks * columns
    noise = np.random.default_rng(rng.getrandbits(32)).integers(88, 168, shape, np.uint8)
    data = encode(noise, "JPEG", restart_marker_blocks=restart * blocks, **options)
    luma, chroma = across << 4 | down, chroma_across << 4 | chroma_down
    components = bytes([3, 1, luma, 0, 2, chroma, 0, 3, chroma, 0])
    data = with_segment(data, FRAME, struct.pack(">BHH", 8, height, width) + components)
    data = with_segment(data, SCAN, bytes([3, 1, 0, 2, 0, 3, 0, 0, 63, 0]))
    return with_segment(data, RESTARTS, struct.pack(">H", restart)) if restart else data


def segments(data):
    """The marker, start and end of each segment of a sound header."""
    start, marker = 2, None
    while marker != SCAN:
        marker, length = struct.unpack_from(">2sH", data, start)
        yield marker, start, start + 2 + length
        start += 2 + length


def with_segment(data, marker, body):
    start, end = next(place for found, *place in segments(data) if found == marker)
    return data[:start] + marker + struct.pack(">H", len(body) + 2) + body + data[end:]


def turned(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return exif


def any_jpeg(rng, longest=90):
    width, height = rng.randint(8, longest), rng.randint(8, longest)
    quality, restart = rng.randint(1, 100), rng.choice([0, 0, 0, 1, 3, 11])
    return jpeg(rng, width, height, rng.choice(list(SAMPLINGS)), quality, restart)


def damaged(rng, data):
    """The file with one kind of damage."""
    parts = {marker: (start, end) for marker, start, end in segments(data)}
    coded = parts[SCAN][1]
    changed = bytearray(data)
    match rng.choice(["cut", "header", "header", "coded", "coded", "lose", "add", "side", "table"]):
        case "cut":
            return data[: rng.randrange(len(data))] + rng.choice([b"", b"\xff\xd9"])
        case "header":
            start, end = rng.choice(list(parts.values()))
            changed[rng.randrange(start, end)] = rng.choice([0, 1, 2, 17, 255, rng.randrange(256)])
        case "coded":
            changed[rng.randrange(coded, len(data))] ^= 1 << rng.randrange(8)
        case "lose":
            at = rng.randrange(coded, len(data))
            del changed[at : at + rng.randint(1, 9)]
        case "add":
            at = rng.choice([rng.randrange(coded, len(data)), len(data) - 2, parts[SCAN][0]])
            changed[at:at] = rng.choice([b"\0", b"\xff", b"\xff\0", b"\xff\xd0", rng.randbytes(5)])
        case "side":
            side = rng.choice([0, 1, 7, rng.randint(8, 100), 65500, 65535])
            struct.pack_into(">H", changed, parts[FRAME][0] + rng.choice([5, 7]), side)
        case "table":  # Another file's Huffman table, or the largest quantisers.
            if rng.random() < 0.5:
                return with_segment(data, b"\xff\xdb", b"\0" + b"\xff" * 64)
            other = any_jpeg(rng, 30)
            tables = [other[start:end] for kind, start, end in segments(other) if kind[1] == 0xC4]
            changed[parts[SCAN][0] : parts[SCAN][0]] = rng.choice(tables)
    return bytes(changed)


def mutations(seed, count):
    """Damaged files, and a tenth as many sound ones."""
    rng = random.Random(seed)
    for _ in range(count // 11):
        yield (sound := any_jpeg(rng))
        yield from (damaged(rng, sound) for _ in range(10))
