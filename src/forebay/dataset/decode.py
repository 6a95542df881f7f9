"""The step that decodes columns of images, fused with their transforms."""

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np

from forebay._errors import ForebayError, SampleError, UsageError
from forebay.dataset.functions import Caller, name_of
from forebay.dataset.pictures import open_stored, read_by_tiles, tile_spans
from forebay.dataset.samples import Context, Loose, Samples, check_columns, items
from forebay.dataset.signatures import describe, looks_random
from forebay.dataset.step import SKIP_ADVICE, Step
from forebay.formats.access import Access
from forebay.formats.base import Column, Stored
from forebay.images.geometry import Pass, RandomTransform, Transform, plan_passes
from forebay.images.opening import is_pillow, open_picture
from forebay.images.picture import MAX_PIXELS, Options, Picture, Pixels
from forebay.images.render import render
from forebay.order.hashing import Draws, derive, hash_each
from forebay.storage.files import Span

Function: TypeAlias = Callable[[Any], Any]
Transforms: TypeAlias = Transform | Function | Sequence[Transform | Function] | None

_NEXT_KEYS = derive("decode")
_AS_THEY_ARE = Options(mode=None, exif=False)  # For what a user's function returns.


class Decode(Step):
    """Decode each named column. `mode` may be a dict, by column."""

    def __init__(
        self,
        transforms: Mapping[str, Transforms],
        *,
        mode: str | Mapping[str, str | None] | None = "RGB",
        exif: bool = True,
        max_pixels: int = MAX_PIXELS,
    ) -> None:
        if not transforms:
            raise UsageError("decode needs a column, as in decode(image=fb.Resize(256)).")
        modes = mode if isinstance(mode, Mapping) else dict.fromkeys(transforms, mode)
        check_columns("mode", list(modes), list(transforms))
        self._recipes = {
            name: _Recipe(transform, Options(modes.get(name, "RGB"), exif, max_pixels))
            for name, transform in transforms.items()
        }
        recipes = self._recipes.values()
        self.random = any(recipe.random for recipe in recipes)
        self.stage = "function" if any(recipe.callers for recipe in recipes) else "decode"

    def __repr__(self) -> str:
        return f"decode({', '.join(f'{name}={what}' for name, what in self._recipes.items())})"

    @property
    def signature(self) -> str:
        """What decides the result, for `cache`."""
        return repr([(name, recipe.signature) for name, recipe in self._recipes.items()])

    @property
    def writes(self) -> list[str]:
        return list(self._recipes)

    def columns(self, before: list[str]) -> list[str]:
        check_columns("decode", list(self._recipes), before)
        return before

    def __call__(self, samples: Samples, context: Context) -> Samples:
        for name, recipe in self._recipes.items():
            if len(samples):
                samples = _decode_column(samples, name, recipe, context)
        if self.random or self.stage == "function":  # So that a later decode draws afresh.
            samples = replace(samples, keys=hash_each(samples.keys, _NEXT_KEYS))
        return samples

    def needs(self, samples: Samples, context: Context) -> list[Span]:
        columns = {} if isinstance(samples.values, Loose) else samples.values
        large = [
            (span, recipe, key)
            for name, recipe in self._recipes.items()
            if isinstance(column := columns.get(name), Stored)
            for span, key in zip(column, samples.keys.tolist(), strict=True)
            if isinstance(span, Span) and not span.file.place.local and read_by_tiles(span)
        ]
        if not large:
            return samples.spans()
        access = Access(context.session)

        def tiles(wanted: tuple[Span, _Recipe, int]) -> list[Span]:
            span, recipe, key = wanted
            with suppress(ValueError, ForebayError):  # Whoever decodes it will say what is wrong.
                plans = functools.partial(recipe.plans, draw=Draws(key))
                return tile_spans(span, access.read, recipe.options, plans)
            return []

        whole = {span for span, _, _ in large}
        rest = [span for span in samples.spans() if span not in whole]
        return [*itertools.chain.from_iterable(access.each(tiles, large)), *rest]


class _Recipe:
    """One column's transforms: built-in ones, then any runs of functions and more built-in ones."""

    def __init__(self, transforms: Transforms, options: Options) -> None:
        listed = transforms if isinstance(transforms, list | tuple) else [transforms]
        self._all: list[Any] = [] if transforms is None else list(listed)
        for one in self._all:
            if isinstance(one, type) or not (isinstance(one, Transform) or callable(one)):
                raise UsageError(
                    f"{one!r} is not a transform. Give one such as fb.Resize(256), a function of "
                    "a PIL image, or a list of them."
                )
        runs = [list(run) for _, run in itertools.groupby(self._all, callable)]
        self._fused: list[Transform] = runs.pop(0) if runs and not callable(runs[0][0]) else []
        resizes = any(hasattr(one, "interpolation") for one in self._fused)
        self.options = replace(options, resizes=resizes)
        self._later = [
            Caller(_Chain(run), salt) if callable(run[0]) else run for salt, run in enumerate(runs)
        ]
        self.callers = [run for run in self._later if isinstance(run, Caller)]
        self.random = any(looks_random(t) if callable(t) else t._random for t in self._all)
        counts = [t.crops for t in self._all if isinstance(t, RandomTransform) and t.crops]
        self.crops: int | None = counts[0] if counts else None
        self.fixes_size = not self._later and any(one._fixes_size for one in self._fused)
        if len(counts) > 1:
            raise UsageError("crops= is on two transforms of one list. Keep it on one.")

    def __repr__(self) -> str:
        shown = [name_of(one) if callable(one) else repr(one) for one in self._all]
        return shown[0] if len(shown) == 1 else f"[{', '.join(shown)}]" if shown else "None"

    @property
    def signature(self) -> str:
        return repr([self.options, describe(self._all)])

    def plans(self, picture: Picture, draw: Draws) -> list[list[Pass]]:
        width, height = picture.upright_size
        return [plan_passes(self._fused, width, height, draw) for _ in range(self.crops or 1)]

    def finish(self, crops: Pixels, key: int, draw: Draws, name: str) -> Any:
        """The sample's value, from what the fused transforms gave."""
        if not self._later:
            return crops.transpose(0, 3, 1, 2) if self.crops else crops[0].transpose(2, 0, 1)
        from forebay.images.pillow import from_pillow, to_pillow

        results = []
        for number, pixels in enumerate(crops):
            value: Any = to_pillow(pixels)
            for run in self._later:
                if isinstance(run, Caller):
                    value = run(value, derive("crop", key, number) if number else key, name)
                    continue
                picture = open_picture(value, _AS_THEY_ARE, name)
                pixels = render(picture, [plan_passes(run, *picture.upright_size, draw)])[0]
                value = to_pillow(pixels) if is_pillow(value) else pixels.transpose(2, 0, 1)
            if is_pillow(value):
                value = np.array(from_pillow(value, None)).transpose(2, 0, 1)
            results.append(value)
        return np.stack(results) if self.crops else results[0]


class _Chain:
    def __init__(self, functions: Sequence[Function]) -> None:
        self._functions = functions
        self.__name__ = ", ".join(map(name_of, functions))

    def __call__(self, value: Any) -> Any:
        for function in self._functions:
            value = function(value)
        return value


class _Batch:
    """One array for the samples' images, for as long as they all have one size and type."""

    def __init__(self, size: int) -> None:
        self._size, self._filled, self._mixed = size, 0, False
        self._array: Pixels | None = None

    def render(self, picture: Picture, plans: list[list[Pass]]) -> Pixels:
        slot = None if self._array is None or self._mixed else self._array[self._filled]
        crops = render(picture, plans, slot)
        if self._array is None:
            self._array = np.empty((self._size, *crops.shape), crops.dtype)
            self._array[0] = crops
        elif crops is not slot:
            self._mixed = True
        self._filled += 1
        return crops

    def column(self, crops: bool) -> Pixels | None:
        if self._array is None or self._mixed:
            return None
        array = self._array[: self._filled].transpose(0, 1, 4, 2, 3)
        return array if crops else array[:, 0]


def _decode_column(samples: Samples, name: str, recipe: _Recipe, context: Context) -> Samples:
    column = samples.columns("decode", [name])[name]
    values, keys = items(column), samples.keys.tolist()
    batch = _Batch(len(samples)) if recipe.fixes_size else None

    def work(at: int) -> Any:
        value, draw, where = values[at], Draws(keys[at]), samples.origins.name(at)
        try:
            if isinstance(value, Span):
                picture = open_stored(value, context.session.read, recipe.options, where)
            else:
                picture = _open_value(value, recipe.options, name, where)
            plans = recipe.plans(picture, draw)
            crops = batch.render(picture, plans) if batch else render(picture, plans)
            return recipe.finish(crops, keys[at], draw, where)
        except ForebayError:
            raise
        except ValueError as error:
            what, reason = _name_image(samples, name, at), str(error).rstrip(".")
            raise SampleError(f"cannot decode {what}: {reason}.\n{SKIP_ADVICE}") from error

    with ExitStack() as sessions:
        for caller in recipe.callers:
            sessions.enter_context(caller.session())
        samples, results = samples.each(context, work)
    stacked = batch.column(recipe.crops is not None) if batch else None
    decoded: Column = Loose(results) if stacked is None else stacked
    if isinstance(samples.values, Loose):
        pairs = zip(samples.values, results, strict=True)
        return samples.holding(Loose({**sample, name: result} for sample, result in pairs))
    return samples.holding({**samples.values, name: decoded})


def _name_image(samples: Samples, column: str, at: int) -> str:
    where, columns = samples.origins.name(at), samples.columns("decode")
    if "__key__" in columns:  # A member of a WebDataset shard.
        return f"{columns['__key__'][at]}.{column} in {where}"
    return where if column == "image" else f"{column!r} of {where}"


def _open_value(value: Any, options: Options, column: str, sample: str) -> Picture:
    try:
        return open_picture(value, options, sample)
    except TypeError as error:  # The pipeline is wrong, not the sample, so it is never skipped.
        raise UsageError(f"cannot decode {column!r} of {sample}: {error}") from None
