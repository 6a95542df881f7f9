"""The reader of COCO's annotation files."""

import os
from typing import Unpack

from forebay.blocks.pipeline import Pipeline
from forebay.dataset.dataset import Dataset
from forebay.dataset.history import options_for
from forebay.dataset.readers.options import StoreOptions, reader
from forebay.dataset.readers.tables import read_table
from forebay.formats.coco.format import Coco
from forebay.steps.annotations.follow import Follow, Follower
from forebay.steps.annotations.stored import AsRagged, CocoMasks
from forebay.steps.attach.attach import Attach
from forebay.steps.attach.template import Field, Template
from forebay.steps.decode.decode import Decode
from forebay.steps.step import Step
from forebay.storage.listing.sources import absolute
from forebay.transforms.annotations import Boxes, Mask

_FOR_EACH_BOX = ("labels", "category_id", "iscrowd")


@reader
def read_coco(
    annotations: str | os.PathLike[str],
    images: str | os.PathLike[str] | None = None,
    masks: bool = False,
    **options: Unpack[StoreOptions],
) -> Dataset:
    """One sample an image of a COCO file: `image`, `path`, `boxes` as xyxy, and `labels`.

    `images` is their folder or archive, by default the file's own folder. `ds.classes` names the
    labels. Samples also have `image_id`, `width` and `height`, and for each box its `category_id`
    and `iscrowd`. `masks=True` adds `masks`, one for each box, and `mask`, of labels plus one.

        coco = fb.read_coco("s3://coco/instances.json", images="s3://coco/train.zip")
        coco = coco.decode(image=fb.Letterbox(640, flip=True), boxes=fb.Boxes(along=["labels"]))
    """
    (source,) = absolute([annotations])
    table = read_table(source, Coco(bool(masks)), None, options)
    folder = source.rpartition("/")[0] if images is None else absolute([images])[0].rstrip("/")
    access = options_for(Pipeline(table._source, ()), folder)
    attach = Attach("image", Template(folder, (Field("", "path"),)), "error", access)
    along = (*_FOR_EACH_BOX, "masks") if masks else _FOR_EACH_BOX
    followers = {"boxes": Follower(Boxes(), False, known_along=along, sized_by=("width", "height"))}
    steps: list[Step] = [AsRagged(("boxes", *_FOR_EACH_BOX)), attach]
    if masks:
        steps.append(CocoMasks())
        followers |= {
            "masks": Follower(Mask(instances=True), False),
            "mask": Follower(Mask(), False),
        }
    return table._then(*steps, *upright_steps(followers))


def upright_steps(followers: dict[str, Follower]) -> tuple[Step, Step]:
    """Decode the image and turn its annotations with it, unless the user's `decode` does."""
    decode = Decode({"image": None}).noting_moves("image", followers)
    return decode, Follow("image", followers, provisional=True)
