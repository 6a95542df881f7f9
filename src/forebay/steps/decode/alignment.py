"""Keep the images of one sample on top of each other, whatever their sizes and orientations.

Columns may also be unrelated pictures, such as an anchor and a positive. So a column is made to
fit another, or refused, only where it looks like a mask or its size shows the relation.
"""

import itertools
import operator
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from forebay.decoders.jpeg import Jpeg
from forebay.decoders.picture import Picture
from forebay.steps.decode.recipes import Recipe
from forebay.steps.decode.shared_draws import flatten
from forebay.transforms.crops import Magnified, Resize, Transform

MASK_NAME = re.compile(
    r"mask|(?<![a-z])(seg|segmentation|label|annotation|depth|trimap|matte|gt)s?(map)?(?![a-z])",
    re.IGNORECASE,
)
_APART_ADVICE = "If they are unrelated pictures, give each a decode() of its own."


class Misaligned(Exception):
    """Two columns of a sample cannot be lined up unless the user says how."""


class _FirstCrop(NamedTuple):
    """A column's first crop, which is where the size of its image begins to matter."""

    transform: Any
    name: str  # The name of the transform's class.
    size: tuple[int, ...] | None  # Height and width, where the transform tells.
    is_called: bool  # Whether it runs as a function, and not fused.
    resized: bool  # Whether a resize that keeps the image's shape comes before it.


def find_masks(recipes: Mapping[str, Recipe]) -> list[str]:
    """The columns that look more like a mask than another column does."""

    def signs(name: str) -> tuple[bool, bool, bool]:
        recipe = recipes[name]
        filters = (_interpolation(link.transform) for link in flatten(recipe.transforms))
        return bool(MASK_NAME.search(name)), "nearest" in filters, recipe.options.mode is None

    fewest = min(map(signs, recipes))
    return [name for name in recipes if signs(name) > fewest]


class Alignment:
    """Lines up the pictures of each sample. `exif` has what the user stated for single columns."""

    stored_name = "Alignment"

    def __init__(self, recipes: Mapping[str, Recipe], exif: Mapping[str, bool | str]) -> None:
        self._recipes = recipes
        self._exif = exif
        self.masks = find_masks(recipes)
        self._images = [name for name in recipes if name not in self.masks]
        self._crops = {name: _first_crop(recipe.transforms) for name, recipe in recipes.items()}

    @property
    def matters(self) -> bool:
        """Whether any column's pixels can depend on another column."""
        recipes = self._recipes.values()
        return any(self._crops.values()) or any(one.options.exif or one.callers for one in recipes)

    def align(self, pictures: Mapping[str, Picture]) -> dict[str, list[Transform]]:
        """Turn the pictures alike, and give the fused transforms of those that need other ones."""
        for name, leader in self._exif.items():
            if isinstance(leader, str):
                pictures[name].orientation = pictures[leader].orientation
        fused: dict[str, list[Transform]] = {}
        for mask in self.masks:
            image = self._image_of(mask, pictures)
            self._turn_mask(mask, image, pictures)
            self._fit_mask(mask, image, pictures, fused)
        for name, other in itertools.permutations(pictures, 2):
            if name not in self.masks:
                self._check_turn(name, other, pictures)
        smallest = min(pictures, key=lambda name: pictures[name].width * pictures[name].height)
        for name in pictures:
            if name not in fused and smallest not in fused:
                self._magnify(name, smallest, pictures, fused)
        return fused

    def _image_of(self, mask: str, pictures: Mapping[str, Picture]) -> str:
        """The first image of the mask's size, or else of its shape, or else the first of all."""
        size = sorted(pictures[mask].upright_size)

        def distance(name: str) -> tuple[bool, bool]:
            other = sorted(pictures[name].upright_size)
            return other != size, not same_shape(other, size)

        return min(self._images, key=distance)

    def _turn_mask(self, name: str, image_name: str, pictures: Mapping[str, Picture]) -> None:
        """Turn a mask with its image, if its shape shows that it was drawn on the stored pixels."""
        mask = pictures[name]
        image = pictures[image_name]
        if name in self._exif or image.orientation == 1 or mask.orientation != 1:
            return
        stored = (image.width, image.height)
        fits = operator.eq if mask.upright_size in (stored, image.upright_size) else same_shape
        fits_stored = fits(mask.upright_size, stored)
        fits_upright = fits(mask.upright_size, image.upright_size)
        if fits_stored == fits_upright:
            raise _unknown_turn(name, image_name)
        if fits_stored:
            mask.orientation = image.orientation

    def _check_turn(self, name: str, turned_name: str, pictures: Mapping[str, Picture]) -> None:
        """Refuse what looks like a copy of a turned image that has lost its EXIF."""
        copy = pictures[name]
        turned = pictures[turned_name]
        if name in self._exif or turned.orientation == 1 or copy.orientation != 1 or copy.has_exif:
            return
        random = self._recipes[name].random and self._recipes[turned_name].random
        same_size = (copy.width, copy.height) == (turned.width, turned.height)
        if same_size and (random or not isinstance(copy, Jpeg)):
            raise _unknown_turn(name, turned_name)

    def _fit_mask(
        self,
        name: str,
        image_name: str,
        pictures: Mapping[str, Picture],
        fused: dict[str, list[Transform]],
    ) -> None:
        """Before a crop that it shares with its image, scale a mask to the image's size."""
        size = pictures[name].upright_size
        width, height = pictures[image_name].upright_size
        crop = self._crops[name]
        image_crop = self._crops[image_name]
        if size == (width, height) or crop is None or image_crop is None:
            return
        if crop.name != image_crop.name:
            return
        if not same_shape(size, (width, height)):
            raise Misaligned(
                f"{name!r} is {size[0]} x {size[1]} pixels and {image_name!r} is {width} x "
                f"{height}, so one crop cannot fit both. Begin both lists with fb.Resize((height, "
                f"width)), or check exif= if one of them is turned. {_APART_ADVICE}"
            )
        if crop.resized and image_crop.resized and size[0] * height == size[1] * width:
            return
        if crop.size == image_crop.size or crop.name == "RandomResizedCrop":
            resize = Resize(
                (height, width), interpolation=_interpolation(crop.transform) or "nearest"
            )
            fused[name] = [resize, *self._recipes[name].fused]

    def _magnify(
        self,
        name: str,
        small_name: str,
        pictures: Mapping[str, Picture],
        fused: dict[str, list[Transform]],
    ) -> None:
        """Cut the same area from an image and its enlargement, as super-resolution needs."""
        width, height = pictures[small_name].upright_size
        factor = pictures[name].upright_size[0] // width
        crop = self._crops[name]
        small = self._crops[small_name]
        if factor < 2 or pictures[name].upright_size != (factor * width, factor * height):
            return
        if (
            crop is None
            or small is None
            or crop.name != small.name
            or crop.resized
            or small.resized
        ):
            return
        scaled = small.size and crop.size == tuple(factor * side for side in small.size)
        if crop.name == "RandomCrop" and scaled:
            if getattr(crop.transform, "padding", None) or getattr(
                small.transform, "padding", None
            ):
                raise Misaligned(
                    f"{name!r} is {factor} times as large as {small_name!r}, and a RandomCrop with "
                    f"padding would cut other areas from them. Leave padding= out. {_APART_ADVICE}"
                )
            if crop.is_called or small.is_called:
                raise Misaligned(
                    f"{name!r} is {factor} times as large as {small_name!r}, and this RandomCrop "
                    f"would cut other areas from them. Use fb.RandomCrop. {_APART_ADVICE}"
                )
            lead = small.transform
        elif crop.name == "RandomResizedCrop":
            lead = crop.transform
        else:
            return
        own = self._recipes[name].fused
        if own and own[0] is crop.transform:
            magnified = Magnified(
                own[0].size,
                flip=own[0].flip,
                crop=lead,
                factor=factor,
                interpolation=_interpolation(own[0]) or "bilinear",
            )
            fused[name] = [magnified, *own[1:]]


def _unknown_turn(name: str, turned: str) -> Misaligned:
    return Misaligned(
        f"EXIF turns {turned!r}, and {name!r} does not say which way up it is. Pass "
        f"exif={{{name!r}: {turned!r}}} if it matches the stored pixels and must turn with them, "
        f"or exif={{{name!r}: False}} if it is upright already."
    )


def _first_crop(transforms: Sequence[Any]) -> _FirstCrop | None:
    """The first crop. None if there is none, or if a resize to one size comes before it."""
    resized = False
    for link in flatten(transforms):
        name = type(link.transform).__name__
        size = getattr(link.transform, "size", None)
        sides = (
            (size,) if isinstance(size, int) else tuple(size) if isinstance(size, Sequence) else ()
        )
        if name == "Resize" and len(sides) == 2:
            return None
        resized = resized or name == "Resize"
        if "Crop" in name:
            return _FirstCrop(
                link.transform, name, (sides * 2)[:2] or None, link.is_called, resized
            )
    return None


def _interpolation(transform: Any) -> str | None:
    """The built-in filter that is most like the transform's own, if it has one."""
    found = getattr(transform, "interpolation", None)
    if found is None or isinstance(transform, Transform):
        return found
    return "nearest" if found == 0 or "nearest" in str(found).lower() else "bilinear"


def same_shape(size: Sequence[int], other: Sequence[int]) -> bool:
    """Whether one is a scaled copy of the other, to within the rounding of a pixel."""
    return abs(size[0] * other[1] - size[1] * other[0]) <= max(*size, *other)
