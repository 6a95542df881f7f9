"""An image, a mask and boxes that show the same rectangles, so that any drift can be seen."""

import numpy as np
from PIL import Image

import forebay as fb
from tests.decoders.pictures import encode

WIDTH, HEIGHT = 120, 80
BOXES = np.array([[8, 8, 40, 32], [64, 16, 112, 48], [24, 48, 56, 72]], np.float32)


def scene(boxes=BOXES, size=(WIDTH, HEIGHT)):
    """The image and the mask. Object n fills band n of the image, and has the value n + 1."""
    image = np.zeros((size[1], size[0], 3), np.uint8)
    mask = np.zeros(size[::-1], np.uint8)
    for number, (left, top, right, bottom) in enumerate(np.asarray(boxes, int)):
        image[top:bottom, left:right, number] = 255
        mask[top:bottom, left:right] = number + 1
    return image, mask


def with_exif(pixels, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return encode(pixels, exif=exif)


def samples(count=16, **changes):
    image, mask = scene()
    row = {"image": encode(image), "mask": encode(mask), "boxes": BOXES, "labels": [0, 1, 2]}
    return fb.from_sequence([row | changes] * count)


def extent(pixels):
    rows, columns = np.nonzero(pixels)
    return [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1] if len(rows) else None


def assert_aligned(batch, slack=1.6):
    """Each object's band, its mask and its box cover the same pixels."""
    compared = 0
    for at, image in enumerate(np.asarray(batch["image"])):
        for number, band in enumerate(image > (127 if image.dtype == np.uint8 else 0.5)):
            seen = extent(band)
            if seen is None or min(seen[2] - seen[0], seen[3] - seen[1]) < 4:
                continue
            compared += 1
            if "mask" in batch:
                assert np.allclose(
                    extent(np.asarray(batch["mask"][at]) == number + 1), seen, 0, 2 * slack
                )
            if "boxes" in batch:
                place = np.asarray(batch["labels"][at]).tolist().index(number)
                assert np.allclose(batch["boxes"][at][place], seen, 0, slack)
                if "masks" in batch:
                    assert np.allclose(
                        extent(np.asarray(batch["masks"][at][place])), seen, 0, 2 * slack
                    )
    assert compared
