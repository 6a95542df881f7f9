"""The rectangles of `scenes` as COCO and YOLO datasets."""

import json

from tests.decoders.pictures import encode
from tests.servers import write
from tests.steps.annotations.scenes import BOXES, HEIGHT, WIDTH, scene

CATEGORIES = [{"id": 90, "name": "blue"}, {"id": 1, "name": "red"}, {"id": 7, "name": "green"}]


def coco_document(count=6):
    """Its last image has no object, and its green rectangles are crowds."""
    images = [
        {"id": 100 + n, "file_name": f"{n}.png", "width": WIDTH, "height": HEIGHT}
        for n in range(count)
    ]
    annotations = [
        {
            "id": 10 * n + number + 1,
            "image_id": 100 + n,
            "category_id": (1, 7, 90)[number],
            "bbox": [x, y, right - x, bottom - y],
            "area": (right - x) * (bottom - y),
            "iscrowd": int(number == 1),
            "segmentation": [[x, y, right, y, right, bottom, x, bottom]],
        }
        for number, (x, y, right, bottom) in enumerate(BOXES.tolist())
        for n in range(count - 1)
    ]
    return {"images": images, "annotations": annotations, "categories": CATEGORIES}


def coco_images(count=6):
    return {f"{n}.png": encode(scene(BOXES[: 3 * (n < count - 1)])[0]) for n in range(count)}


def coco(root, document=None):
    write(root / "images", coco_images())
    write(root, {"annotations/instances.json": json.dumps(document or coco_document())})
    return root / "annotations/instances.json", root / "images"


YOLO_LINES = "".join(
    f"{n} {(x + r) / 2 / WIDTH} {(y + b) / 2 / HEIGHT} {(r - x) / WIDTH} {(b - y) / HEIGHT}\n"
    for n, (x, y, r, b) in enumerate(BOXES.tolist())
)


def yolo(root, images="images", labels="labels", count=4):
    """Its last image has no file of labels."""
    write(root / images, coco_images(count))
    write(root / labels, {f"{n}.txt": YOLO_LINES for n in range(count - 1)})
    return root
