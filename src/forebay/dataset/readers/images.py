"""The reader of image files."""

from collections.abc import Sequence
from typing import Unpack

from forebay.blocks.files import FileSource
from forebay.catalog.files import Files
from forebay.catalog.labels import Labelling
from forebay.dataset.dataset import Dataset
from forebay.dataset.readers.image_metadata import DescribedImages, ImageFiles
from forebay.dataset.readers.options import SourceOptions, reader
from forebay.decoders.opening import EXTENSIONS
from forebay.decoders.picture import MAX_PIXELS
from forebay.steps.decode.decode import Decode, Mode
from forebay.steps.decode.recipes import Transforms
from forebay.storage.listing.sources import SourceLike


@reader
def read_images(
    source: SourceLike,
    transform: Transforms = None,
    mode: Mode = "RGB",
    *,
    labels: str | None = "auto",
    classes: Sequence[str] | None = None,
    metadata: bool = True,
    exif: bool = True,
    max_pixels: int = MAX_PIXELS,
    fuse: bool = True,
    **options: Unpack[SourceOptions],
) -> Dataset:
    """One sample a file: `image` as (C, H, W), `path`, and `label` where there are class folders.

    `transform` is a built-in one, which is fused with decoding, a function of a PIL image, or a
    list of them. torchvision's run as their built-in equals, unless `fuse=False`.
    `mode` is "RGB" or "L" for 8 bits, or None for the stored bands and type.
    For deeper images, `("RGB", 0, 4095)` also states the stored values of black and white.
    `exif=False` leaves images as stored, not upright. `max_pixels` is the most to decode at once.
    A `metadata.csv`, `.jsonl` or `.parquet` with a `file_name` column adds its other columns,
    unless `metadata=False`.

        ds = fb.read_images("s3://pets/train", transform=fb.RandomResizedCrop(224, flip=True))
    """
    decode = Decode({"image": transform}, mode=mode, exif=exif, max_pixels=max_pixels, fuse=fuse)
    labelling = Labelling(labels, classes)
    if not metadata:
        return Dataset(
            FileSource(Files(source, EXTENSIONS, **options), labelling, "image"), (decode,)
        )
    files = ImageFiles(source, EXTENSIONS, **options)
    images = DescribedImages(files, labelling, "image", with_tables=files.with_tables)
    return Dataset(images, (decode,))
