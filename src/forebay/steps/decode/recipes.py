"""One column's transforms, and how they are run on one image."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from forebay._errors import UsageError
from forebay.decoders.geometry import Pass
from forebay.decoders.opening import is_pillow, open_picture
from forebay.decoders.picture import AS_STORED, ImageOptions, Picture, Pixels
from forebay.decoders.render import render
from forebay.order.hashing import Draws, derive
from forebay.steps.decode.shared_draws import Condition, Link, is_called
from forebay.steps.functions import Caller, name_of
from forebay.steps.signatures import describe, looks_random
from forebay.transforms.annotations import Boxes, Mask
from forebay.transforms.base import BuiltIn
from forebay.transforms.crops import RandomTransform, Transform, picture_passes

Function: TypeAlias = Callable[[Any], Any]
Transforms: TypeAlias = Transform | Function | Sequence[Transform | Function] | None


class _Call(NamedTuple):
    """A call of the user's functions, which is made if all its conditions hold."""

    caller: Caller
    conditions: tuple[Condition, ...] = ()

    def is_made(self, key: int) -> bool:
        return all(
            Draws(derive("condition", key, each.slot, each.nested))() < each.probability
            for each in self.conditions
        )


# A `NamedTuple` takes only fields in its body.
_Call.stored_name = "_Call"  # type: ignore[attr-defined]


class Recipe:
    """One column's transforms: built-in ones, then any runs of functions and more built-in ones."""

    stored_name = "Recipe"

    def __init__(self, transforms: Transforms, options: ImageOptions) -> None:
        listed = transforms if isinstance(transforms, list | tuple) else [transforms]
        self.transforms: list[Any] = [] if transforms is None else list(listed)
        for one in self.transforms:
            if isinstance(one, Mask | Boxes):
                raise UsageError(
                    f"{type(one).__name__} stands alone for its column, as in "
                    "decode(image=fb.RandomCrop(512), mask=fb.Mask())."
                )
            if isinstance(one, type) or not callable(one):
                raise UsageError(
                    f"{one!r} is not a transform. Give one such as fb.Resize(256), a function of "
                    "a PIL image, or a list of them."
                )
        runs = [list(run) for _, run in itertools.groupby(self.transforms, is_called)]
        self.fused: list[Transform] = runs.pop(0) if runs and not is_called(runs[0][0]) else []
        resizes = any(hasattr(one, "interpolation") for one in self.fused)
        self.options = replace(options, resizes=resizes)
        self._later: list[_Call | list[Transform]] = [
            _Call(_caller(run, salt)) if is_called(run[0]) else run for salt, run in enumerate(runs)
        ]
        self.random = any(map(looks_random, self.transforms))
        counts = [t.crops for t in self.transforms if isinstance(t, RandomTransform) and t.crops]
        if len(counts) > 1:
            raise UsageError("crops= is on two transforms of one list. Keep it on one.")
        self.crops: int | None = counts[0] if counts else None
        self.fixes_size = not self._later and any(one._fixes_size for one in self.fused)
        self.draws_by_crop = False  # Whether each of `crops` has a stream of numbers to itself.

    def __repr__(self) -> str:
        shown = [repr(one) if isinstance(one, BuiltIn) else name_of(one) for one in self.transforms]
        return shown[0] if len(shown) == 1 else f"[{', '.join(shown)}]" if shown else "None"

    @property
    def signature(self) -> str:
        """What decides the result. This text is in the names of cache entries."""
        # Cache entries whose names lack this mark may hold blends of a palette's indices.
        may_blend = self.options.mode is None and (self.options.resizes or self._later)
        mark = ", whole indices" if may_blend else ""
        return f"[{self.options.signature}, {describe(self.transforms)!r}{mark}]"

    @property
    def callers(self) -> list[Caller]:
        return [step.caller for step in self._later if isinstance(step, _Call)]

    def seed_by_slot(self, links: Sequence[Link]) -> None:
        """Call the functions one by one, each with the seed of its link's slot."""
        rows: list[list[Link]] = []
        for link in links[len(self.fused) :]:
            if link.continues or (rows and not link.is_called and not rows[-1][0].is_called):
                rows[-1].append(link)
            else:
                rows.append([link])
        self._later = []
        for row in rows:
            transforms = [link.transform for link in row]
            if row[0].is_called:
                salt = -1 if row[0].slot is None else row[0].slot
                self._later.append(_Call(_caller(transforms, salt), row[0].conditions))
            else:
                self._later.append(transforms)

    def draws(self, key: int) -> list[Draws]:
        """For each crop, the numbers that its built-in transforms draw."""
        if self.draws_by_crop:
            return [Draws(derive("crop draws", key, number)) for number in range(self.crops or 1)]
        return [Draws(key)] * (self.crops or 1)

    def plans(
        self, picture: Picture, draws: list[Draws], fused: Sequence[Transform] | None = None
    ) -> list[list[Pass]]:
        """The passes of each crop. `fused` stands in for the recipe's own fused transforms."""
        transforms = self.fused if fused is None else fused
        return [picture_passes(transforms, picture, draw) for draw in draws]

    def finish(
        self,
        crops: Pixels,
        indexed: bool,
        key: int,
        draws: list[Draws],
        name: str,
        plans: list[list[Pass]] | None = None,
    ) -> Any:
        """The sample's value, from what the fused transforms gave. `indexed`: a palette image.

        The passes of later built-in transforms are added to each crop's list in `plans`.
        """
        if not self._later:
            return crops.transpose(0, 3, 1, 2) if self.crops else crops[0].transpose(2, 0, 1)
        from forebay.decoders.pillow import from_pillow, to_pillow

        results = []
        for number, (pixels, draw) in enumerate(zip(crops, draws, strict=True)):
            value: Any = to_pillow(pixels, indexed)
            crop_key = derive("crop", key, number) if number else key
            for step in self._later:
                if isinstance(step, _Call):
                    value = step.caller(value, crop_key, name) if step.is_made(crop_key) else value
                    continue
                picture = open_picture(value, AS_STORED)
                passes = picture_passes(step, picture, draw)
                pixels = render(picture, [passes])[0]
                if plans is not None:
                    plans[number] += passes
                value = (
                    to_pillow(pixels, picture.indexed)
                    if is_pillow(value)
                    else pixels.transpose(2, 0, 1)
                )
            if is_pillow(value):
                value = np.array(from_pillow(value, AS_STORED)).transpose(2, 0, 1)
            results.append(value)
        return np.stack(results) if self.crops else results[0]


class _Chain:
    """Functions that are called one after another, under one seed."""

    stored_name = "_Chain"

    def __init__(self, functions: Sequence[Function]) -> None:
        self._functions = functions
        self.__name__ = ", ".join(map(name_of, functions))

    def __call__(self, value: Any) -> Any:
        for function in self._functions:
            value = (
                _albumentations(function, value) if is_albumentations(function) else function(value)
            )
        return value


def _caller(functions: Sequence[Function], salt: int) -> Caller:
    """The salts of `map` and its like count from 1, so those need a purpose of their own here."""
    return Caller(_Chain(functions), salt, "transform" if salt > 0 else "function")


def is_albumentations(function: Function) -> bool:
    return any(kind.__module__.startswith("albumentations.") for kind in type(function).__mro__)


def _albumentations(transform: Callable[..., Any], image: Any) -> Any:
    """It takes and gives arrays shaped (H, W, C), by keyword, unless it ends in a tensor."""
    pixels = np.array(image) if is_pillow(image) else np.asarray(image).transpose(1, 2, 0).copy()
    result = transform(image=pixels)["image"]
    return np.atleast_3d(result).transpose(2, 0, 1) if isinstance(result, np.ndarray) else result
