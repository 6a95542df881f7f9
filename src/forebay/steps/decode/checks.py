"""Notice columns that `decode` would silently ruin: coordinates, and one image under two names."""

import itertools
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np

from forebay._errors import UsageError
from forebay.decoders.opening import COORDINATES_ADVICE, EXTENSIONS, is_pillow
from forebay.decoders.picture import Picture
from forebay.decoders.stored import read_by_tiles
from forebay.steps.decode.recipes import Recipe
from forebay.storage.files import Span
from forebay.storage.ranges import ReadSpans

MOST_COORDINATES = 9  # The longest row of them: a turned box's four corners, and its class.
BOX_COLUMNS = (2, 4, 5)  # Points, boxes, and boxes with a class.
EQUAL_SAMPLES = 4  # Fewer equal pairs may be chance, as when an anchor is its own positive.
_COORDINATES_NAME = re.compile(
    r"(box(es)?|points?|kpts|landmarks?|joints|polygons?|coords|coordinates)$", re.IGNORECASE
)


def other_formats(name: str, columns: Collection[str]) -> list[str]:
    """The columns that differ from this one only in their image format: `png` for `jpg`."""
    stem = name.rpartition(".")[0]
    alike = [each for each in columns if each.rpartition(".")[0] == stem]
    images = [each for each in alike if f".{each}".endswith(EXTENSIONS)]
    return [each for each in images if each != name] if name in images else []


def check_is_image(
    name: str, value: Any, pictures: Mapping[str, Picture], recipe: Recipe, sample: str
) -> None:
    """Refuse an array of coordinates, which would be cropped and resized as if it were pixels."""
    if getattr(value, "ndim", 0) < 2:
        return
    array = np.asarray(value)
    rows, columns = array.shape[-2:]
    narrow = columns <= MOST_COORDINATES
    named = _COORDINATES_NAME.search(name) and (narrow or array.ndim == 2)
    beside_image = narrow and any(
        min(other.upright_size) > MOST_COORDINATES for other in pictures.values()
    )
    like_boxes = array.ndim == 2 and array.itemsize > 1 and rows != columns in BOX_COLUMNS
    if named or (recipe.transforms and (beside_image or like_boxes)):
        raise UsageError(
            f"cannot decode {name!r} of {sample}: an array shaped {array.shape} looks like "
            f"coordinates, not an image. {COORDINATES_ADVICE}"
        )


class ViewCheck:
    """Refuses one image under two names with the same random transform.

    The columns would come out identical. That is a mistake for two views of an image, and intended
    for an autoencoder's input and target. The check ends at the first sample where they differ.
    """

    stored_name = "ViewCheck"

    def __init__(self, recipes: Mapping[str, Recipe], groups: Sequence[Collection[str]]) -> None:
        """`groups` are the columns that the user has said are to be cut alike."""
        self._equal_samples = {
            (one, two): 0
            for one, two in itertools.combinations(recipes, 2)
            if (recipes[one].random or recipes[one].callers)
            and not any(one in group and two in group for group in groups)
            and recipes[one].signature == recipes[two].signature
        }

    def check(
        self, columns: Mapping[str, list[Any]], read: ReadSpans, is_random: Callable[[str], bool]
    ) -> None:
        for (one, two), count in list(self._equal_samples.items()):
            pairs = list(zip(columns[one], columns[two], strict=True))
            if not all(_equal(first, second, read) for first, second in pairs):
                self._equal_samples.pop((one, two), None)
            elif count + len(pairs) < EQUAL_SAMPLES and pairs[0][0] is not pairs[0][1]:
                self._equal_samples[one, two] = count + len(pairs)
            elif not is_random(one):
                self._equal_samples.pop((one, two), None)
            else:
                raise UsageError(
                    f"{one!r} and {two!r} hold the same image, and the columns of one decode draw "
                    "alike, so they would come out identical. For different views, pass crops=2 "
                    f"to the crop, or write decode({one}=...).decode({two}=...). For the same "
                    f"view, write decode({{({one!r}, {two!r}): ...}})."
                )


def _equal(one: Any, other: Any, read: ReadSpans) -> bool:
    if one is other:
        return one is not None
    if isinstance(one, Span) and isinstance(other, Span):
        if one == other or one.size != other.size or read_by_tiles(one):
            return one == other
        one, other = read([one, other])
    if isinstance(one, Mapping) and isinstance(other, Mapping):
        return _equal(one.get("bytes"), other.get("bytes"), read)
    if is_pillow(one) or hasattr(one, "__array__") or hasattr(other, "__array__"):
        return type(one) is type(other) and np.array_equal(one, other)
    return bool(one == other)
