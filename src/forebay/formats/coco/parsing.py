"""Turn a COCO file into a table with a row for each image, and lists for its objects."""

import json
from array import array
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from forebay._errors import FormatError
from forebay.formats.coco.shapes import pack_shape
from forebay.order.addresses import edges_of


class Parsed(NamedTuple):
    """A COCO file's images, and its categories' names and ids in the order of the ids."""

    table: pa.Table
    names: list[str]
    ids: list[Any]


class _Objects:
    """Takes each annotation as it is parsed. As dicts they would take six times the file's size."""

    def __init__(self, url: str) -> None:
        self.url = url
        self.ids: list[Any] = []
        self.images: list[Any] = []
        self.categories: list[Any] = []
        self.boxes = array("d")
        self.crowds = bytearray()
        self.shapes: list[bytes] = []

    def __call__(self, record: dict[str, Any]) -> Any:
        """An annotation becomes its number."""
        if "image_id" not in record or "file_name" in record:
            return record
        name = f"annotation {record.get('id', len(self.ids))!r} of {self.url}"
        box = record.get("bbox")
        try:
            _, _, width, height = numbers = array("d", map(float, box))  # type: ignore[arg-type]
            if not (width >= 0 and height >= 0):
                raise ValueError
        except (TypeError, ValueError):
            raise FormatError(
                f"{name} has the bbox {box!r:.80}, not [x, y, width, height]. Mend it, or remove "
                "the annotation."
            ) from None
        self.ids.append(record.get("id", len(self.ids)))
        self.images.append(record["image_id"])
        self.categories.append(record.get("category_id"))
        self.boxes += numbers
        self.crowds.append(record.get("iscrowd") in (1, "1"))
        self.shapes.append(pack_shape(record.get("segmentation")))
        return len(self.ids) - 1

    def places(self, values: list[Any], ids: list[Any], what: str, kept: Any) -> Any:
        """For each annotation that is `kept`, the place of its image or category among `ids`."""
        places = {str(id): at for at, id in enumerate(ids)}
        if len(places) < len(ids):
            twice = next(id for at, id in enumerate(ids) if places[str(id)] != at)
            raise FormatError(f"{self.url} has a second {what} with the id {twice!r}. Renumber it.")
        found = np.array([places.get(str(value), -1) for value in values], np.int64)[kept]
        if len(unknown := kept[found < 0]):
            raise FormatError(
                f"annotation {self.ids[unknown[0]]!r} of {self.url} is for the {what} "
                f"{values[unknown[0]]!r}, which the file does not list ({len(unknown):,} such "
                f"annotations in all). Add the {what}, or remove the annotation."
            )
        return found


def parse(text: Callable[[], str], url: str) -> Parsed:
    objects = _Objects(url)
    try:
        document = json.loads(text(), object_hook=objects)
        images = document["images"]
        categories = sorted(document.get("categories") or (), key=lambda each: each["id"])
        kept = np.array(document.get("annotations") or [], np.int64)
        columns = {
            "path": pa.array([image["file_name"] for image in images], pa.string()),
            "image_id": pa.array([image["id"] for image in images]),
            **{
                side: pa.array([int(image.get(side) or 0) for image in images], pa.int64())
                for side in ("width", "height")
            },
        }
        names = [str(category["name"]) for category in categories]
        ids = [category["id"] for category in categories]
        category_ids = pa.array(ids, None if ids else pa.int64())
    except (KeyError, TypeError, ValueError, AttributeError, RecursionError) as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else str(error).rstrip(".")
        raise FormatError(
            f"cannot read {url} as COCO: {cause}. It needs lists of images, each with an id and a "
            "file_name, of annotations and of categories. Check that it was copied whole."
        ) from None
    owners = objects.places(objects.images, [image["id"] for image in images], "image", kept)
    order = owners.argsort(stable=True)
    labels = objects.places(objects.categories, ids, "category", kept)[order]
    kept = kept[order]
    corners = np.frombuffer(objects.boxes).reshape(-1, 4)[kept]
    corners[:, 2:] += corners[:, :2]
    lists = {
        "boxes": pa.FixedSizeListArray.from_arrays(corners.astype(np.float32).ravel(), 4),
        "labels": pa.array(labels),
        "category_id": category_ids.take(labels),
        "iscrowd": pa.array(np.frombuffer(objects.crowds, np.uint8)[kept].astype(np.int64)),
        "segmentation": pa.array([objects.shapes[at] for at in kept.tolist()], pa.large_binary()),
    }
    offsets = edges_of(np.bincount(owners, minlength=len(images)))
    columns |= {name: pa.LargeListArray.from_arrays(offsets, each) for name, each in lists.items()}
    return Parsed(pa.table(columns), names, ids)
