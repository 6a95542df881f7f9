"""A look at a few samples: each value as a type, a short text and, if it is an image, a picture."""

import reprlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from forebay._errors import SampleError
from forebay.blocks.pipeline import Pipeline
from forebay.decoders.colour import SCALE_ADVICE, UnknownScale
from forebay.decoders.opening import open_picture
from forebay.decoders.picture import ImageOptions, Picture
from forebay.decoders.render import render
from forebay.decoders.stored import open_stored, read_by_tiles
from forebay.fetch.client import Session
from forebay.order.hashing import Draws, derive, hash_each
from forebay.plan.plan import Plan
from forebay.samples.collate import is_tensor
from forebay.samples.samples import Context, Samples
from forebay.steps.decode.decode import Decode
from forebay.transforms.crops import Resize, plan_passes

MOST_CHARACTERS = 80
LEAST_SIDE = 8  # A smaller array is likelier to be numbers than a picture.
BANDS = (1, 3, 4)

_short = reprlib.Repr()
_short.maxlevel = 2
_short.maxstring = 40
_short.maxother = 40


class Cell(NamedTuple):
    """One value of a sample, as it is shown."""

    type: str
    text: str
    picture: Image.Image | None = None


class PreviewRow(NamedTuple):
    """One sample, or the error that making it raised."""

    number: int
    cells: dict[str, Cell]
    error: str | None = None


def rows(plan: Plan, numbers: Iterable[int], side: int) -> Iterator[PreviewRow]:
    """Those of these samples that there are, with pictures that fit a square of `side`."""
    source = plan.source
    classes = Pipeline(*plan).classes()
    with Session() as session, source.reader(session) as reader:
        for number in numbers:
            if source.count_up_to(number + 1) <= number:
                return
            samples = plan.stored(reader, number, hash_each(np.array([number]), derive("preview")))
            try:
                values = _named(_sample(samples, plan, Context(session)))
                cells = {name: cell(value, side) for name, value in values.items()}
            except SampleError as error:
                yield PreviewRow(number, {}, str(error).partition("\n")[0])
                continue
            if (name := class_name(values.get("label"), classes)) is not None:
                cells["label"] = cells["label"]._replace(text=f"{cells['label'].text} ({name})")
            yield PreviewRow(number, cells)


def class_name(label: Any, classes: Sequence[str] | None) -> str | None:
    if classes is not None and isinstance(label, int) and 0 <= label < len(classes):
        return str(classes[label])
    return None


def cell(value: Any, side: int) -> Cell:
    if isinstance(value, Picture):
        try:
            return _image_cell("image", value, side)
        except ValueError as error:
            advice = f". {SCALE_ADVICE}" if isinstance(error, UnknownScale) else ""
            raise SampleError(f"cannot draw it: {error}{advice}") from error
    if isinstance(value, np.ndarray) or is_tensor(value):
        array = as_array(value)
        kind = f"{array.dtype} {array.shape}"
        if _looks_like_image(array):
            return Cell(kind, kind, thumbnail(array, side))
        return Cell(kind, shortened(np.array2string(array, precision=4, threshold=8, edgeitems=3)))
    if isinstance(value, bytes | Image.Image) or (isinstance(value, Mapping) and "bytes" in value):
        with suppress(ValueError, TypeError):
            return _file_cell(value, side)
    if isinstance(value, bytes):
        return Cell("bytes", f"{len(value):,} bytes")
    if isinstance(value, float):
        return Cell("float", f"{value:.7g}")
    text = _short.repr(value) if isinstance(value, list | tuple | dict) else str(value)
    return Cell("null" if value is None else type(value).__name__, shortened(text))


def as_array(value: Any) -> NDArray[Any]:
    if is_tensor(value):  # NumPy has no bfloat16.
        value = (value.float() if value.dtype.itemsize == 2 else value).numpy(force=True)
    return np.asarray(value)


def thumbnail(array: NDArray[Any], side: int) -> Image.Image:
    """Of (C, H, W), (H, W, C) or (H, W). Values that are not bytes or 0 to 1 are stretched."""
    if array.ndim == 3 and (array.shape[0] in BANDS or array.shape[2] not in BANDS):
        array = array.transpose(1, 2, 0)
    array = np.atleast_3d(array)
    step = max(1, min(array.shape[:2]) // (4 * side))
    array = array[::step, ::step, [0, 1, 2] if array.shape[2] >= 3 else [0, 0, 0]]
    if array.dtype != np.uint8:
        values = array.astype(np.float64)
        finite = values[np.isfinite(values)]
        low, high = (finite.min(), finite.max()) if finite.size else (0.0, 1.0)
        if low >= 0 and high <= 1:
            low = 0.0
            high = 1.0
        scaled = np.nan_to_num((values - low) / (high - low or 1), nan=0, posinf=1, neginf=0)
        array = (scaled * 255).round().astype(np.uint8)
    image = Image.fromarray(np.ascontiguousarray(array))
    smooth = max(image.size) > side  # A small image keeps its pixels' edges.
    how = Image.Resampling.LANCZOS if smooth else Image.Resampling.NEAREST
    return image.resize(_fitted(*image.size, side), how)


def _file_cell(value: Any, side: int) -> Cell:
    try:
        return _image_cell("image file", open_picture(value, ImageOptions()), side)
    except UnknownScale:  # A thumbnail stretches the stored values.
        return _image_cell("image file", open_picture(value, ImageOptions(mode=None)), side)


def _image_cell(kind: str, picture: Picture, side: int) -> Cell:
    width, height = picture.upright_size
    resize = Resize(_fitted(width, height, min(side, max(width, height)))[::-1])
    pixels = render(picture, [plan_passes([resize], width, height, Draws(0))])[0]
    return Cell(kind, f"{width} x {height} pixels", thumbnail(pixels.transpose(2, 0, 1), side))


def _sample(samples: Samples, plan: Plan, context: Context) -> Any:
    """A large image that would be decoded whole is only opened: its thumbnail needs less."""
    match plan.steps, samples.spans():
        case [Decode() as decode], [span] if decode.only_opens("image") and read_by_tiles(span):
            options = replace(decode.options("image"), resizes=True)
            with suppress(ValueError):  # The step will say what is wrong.
                picture = open_stored(span, context.session.read_samples, options)
                samples = samples.holding(samples.columns("a preview") | {"image": [picture]})
                plan = plan._replace(steps=())
    return next(iter(plan.run(samples, context)))


def _named(sample: Any) -> dict[str, Any]:
    if isinstance(sample, Mapping):
        return {str(name): value for name, value in sample.items()}
    if isinstance(sample, tuple | list) and len(sample) <= LEAST_SIDE:
        return {f"[{at}]": value for at, value in enumerate(sample)}
    return {"sample": sample}


def _looks_like_image(array: NDArray[Any]) -> bool:
    if array.dtype.kind not in "biuf" or array.ndim not in (2, 3):
        return False
    if array.ndim == 2:
        return array.dtype == np.uint8 and min(array.shape) >= LEAST_SIDE
    bands, *sides = sorted(array.shape)
    return bands > 0 and min(sides) >= LEAST_SIDE and bands in (array.shape[0], array.shape[2])


def _fitted(width: int, height: int, side: int) -> tuple[int, int]:
    scale = side / max(width, height)
    return max(1, round(width * scale)), max(1, round(height * scale))


def shortened(text: str, most: int = MOST_CHARACTERS) -> str:
    """The text on one line of at most `most` characters."""
    text = " ".join(text[: 4 * most].splitlines())
    return text if len(text) <= most else f"{text[: most - 3]}..."
