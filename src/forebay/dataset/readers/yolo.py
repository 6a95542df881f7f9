"""The reader of YOLO's folders of images and labels."""

import os
from collections.abc import Mapping, Sequence
from typing import Any, Unpack

from forebay.blocks.files import FileSource
from forebay.catalog.files import Files
from forebay.catalog.labels import Labelling
from forebay.catalog.yolo_folders import Part, YoloFolders
from forebay.dataset.dataset import Dataset, concat
from forebay.dataset.readers.coco import upright_steps
from forebay.dataset.readers.options import StoreOptions, reader
from forebay.decoders.opening import EXTENSIONS
from forebay.steps.annotations.follow import Follower
from forebay.steps.annotations.stored import YoloLabels
from forebay.steps.attach.attach import Attach
from forebay.steps.attach.template import Field, Template
from forebay.transforms.annotations import Boxes


@reader
def read_yolo(
    source: str | os.PathLike[str],
    split: str | None = None,
    *,
    classes: Sequence[str] | None = None,
    **options: Unpack[StoreOptions],
) -> Dataset:
    """One sample an image of a YOLO dataset: `image`, `path`, `boxes` as xyxy, and `labels`.

    `source` is the folder of `images/` and `labels/`, or its data.yaml. It is listed at once. Of
    several splits, `split` picks one. `classes` stands in for the names in data.yaml or
    classes.txt. An image with no file of labels has no object.

        ds = fb.read_yolo("s3://signs/data.yaml", split="train").decode(image=fb.Letterbox(640))
    """
    access = dict(options.get("storage_options") or {})
    folders = YoloFolders(source, EXTENSIONS, access)
    names = folders.classes() if classes is None else classes
    labels = YoloLabels(names if names is None else tuple(names), "kpt_shape" in folders.settings)
    parts = [_read_part(part, labels, access) for part in folders.parts(split)]
    return parts[0] if len(parts) == 1 else concat(parts)


def _read_part(part: Part, labels: YoloLabels, options: Mapping[str, Any]) -> Dataset:
    files = Files(part.images, EXTENSIONS, options)
    images = Dataset(FileSource(files, Labelling(None), "image"))
    if part.names is not None:
        numbers = {name: number for number, name in enumerate(files.listing.names)}
        images = images.take([numbers[name] for name in part.names])
    template = Template(part.labels, (Field("", "folder"), Field("/", "stem")), ".txt")
    boxes = Follower(Boxes(normalized=True), False, known_along=("labels",))
    attach = Attach("labels", template, "keep", options)
    return images._then(attach, labels, *upright_steps({"boxes": boxes}))
