"""The step that decodes columns of images, fused with their transforms."""

import copy
from collections.abc import Iterable, Mapping, Sequence, Set
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from forebay._errors import ForebayError, SampleError, UsageError
from forebay.decoders.colour import SCALE_ADVICE, UnknownScale
from forebay.decoders.opening import EXTENSIONS, open_picture
from forebay.decoders.picture import MAX_PIXELS, ImageOptions, Picture
from forebay.decoders.render import render
from forebay.decoders.stored import open_stored, unread_head
from forebay.formats.base import Column
from forebay.samples.samples import Context, Loose, Samples, check_columns, items
from forebay.steps.decode.alignment import Alignment, Misaligned
from forebay.steps.decode.at_once import AtOnce
from forebay.steps.decode.batch import ImageBatch
from forebay.steps.decode.checks import ViewCheck, check_is_image, other_formats
from forebay.steps.decode.entry_points import use_entry_points
from forebay.steps.decode.fusing import Fusion, split_transforms
from forebay.steps.decode.moves import note_name, with_move
from forebay.steps.decode.recipes import Recipe, Transforms
from forebay.steps.decode.shared_draws import share_draws
from forebay.steps.decode.small_crops import crop_column
from forebay.steps.decode.tiles import is_fetched_by_tiles, with_tiles
from forebay.steps.next_keys import NextKeys
from forebay.steps.step import SKIP_ADVICE, Step, name_value, never_skipped
from forebay.storage.files import Span
from forebay.transforms.annotations import Mask
from forebay.transforms.base import BuiltIn

Mode: TypeAlias = str | tuple[str, float, float] | None

TRIAL_SEEDS = 12  # To see whether a function draws: a flip looks fixed once in 2,048 trials.
DEFAULTS = {"mode": "RGB", "exif": True, "max_pixels": MAX_PIXELS, "layout": "CHW", "fuse": True}


class Decode(Step):
    """Decode each named column. `mode` and `exif` may be dicts, by column.

    A name such as `jpg;png` is the column `jpg`, filled from `png` where a sample has no `jpg`.
    """

    stored_name = "Decode"
    fusion: Fusion | None = None  # Only a step that `expanded` has made has one.
    # The column whose moves it notes, if any, and the columns of masks that will follow it.
    noted: str | None = None
    masks: tuple[str, ...] = ()

    def __init__(
        self,
        transforms: Mapping[Any, Transforms],
        *,
        mode: Mode | Mapping[str, Mode] = "RGB",
        exif: bool | Mapping[str, bool | str] = True,
        max_pixels: int = MAX_PIXELS,
        layout: str = "CHW",
        fuse: bool = True,
    ) -> None:
        if layout not in ("CHW", "HWC") or fuse not in (True, False):
            raise UsageError(
                f'layout takes "CHW" or "HWC" and fuse True or False, not {layout!r} and {fuse!r}. '
                'Name a column of such a name in a dict, as in decode({"layout": transform}).'
            )
        self._keys = list(transforms)
        self._bands_last = layout == "HWC"
        self._fuses = fuse
        self._arguments: dict[str, Any] = {
            "mode": mode,
            "exif": exif,
            "max_pixels": max_pixels,
            "layout": layout,
            "fuse": fuse,
        }
        groups = {}
        self._fallbacks: dict[str, list[str]] = {}
        for key, transform in transforms.items():
            choices = [name.split(";") for name in (key if isinstance(key, tuple) else (key,))]
            groups[tuple(first for first, *_ in choices)] = transform
            self._fallbacks |= {first: others for first, *others in choices if others}
        by_column = {name: one for names, one in groups.items() for name in names}
        if not by_column:
            raise UsageError("decode needs a column, as in decode(image=fb.Resize(256)).")
        modes = mode if isinstance(mode, Mapping) else dict.fromkeys(by_column, mode)
        check_columns("mode", list(modes), list(by_column))
        self._exif = dict(exif) if isinstance(exif, Mapping) else {}
        leaders = [leader for leader in self._exif.values() if isinstance(leader, str)]
        check_columns("exif", [*self._exif, *leaders], list(by_column))
        self._recipes = {}
        for name, transform in by_column.items():
            turns = bool(exif.get(name, True)) if isinstance(exif, Mapping) else exif
            options = ImageOptions.parse(modes.get(name, "RGB"), turns, max_pixels)
            self._recipes[name] = Recipe(transform, options)
        self._views = ViewCheck(self._recipes, list(groups))
        self._alignment = Alignment(self._recipes, self._exif) if len(by_column) > 1 else None
        if self._alignment is not None:
            self._share_draws(self._alignment.masks)
        recipes = self._recipes.values()
        self.random = any(recipe.random for recipe in recipes)
        self.stage = "function" if any(recipe.callers for recipe in recipes) else "decode"
        self._draws = self.random or self.stage == "function"

    def with_transform(self, transform: Transforms) -> "Decode":
        if len(self._recipes) > 1:
            raise UsageError(
                "with_transform is for a decode of one column. Split the dataset before "
                f"{self!r}, and decode each part."
            )
        return self._with({self._keys[0]: transform})

    def _with(self, transforms: Mapping[Any, Transforms]) -> "Decode":
        own = {name: getattr(self, name) for name in ("noted", "masks", "stands_for")}
        return Decode(transforms, **self._arguments).changed(**own)

    def changed(self, **attributes: Any) -> "Decode":
        """A copy. Defaults are not set, since the names of cache entries go by its attributes."""
        step = copy.copy(self)
        vars(step).update({k: v for k, v in attributes.items() if v != getattr(self, k)})
        return step

    def noting_moves(self, column: str, followers: Mapping[str, Any]) -> "Decode":
        masks = [name for name, each in followers.items() if isinstance(each.kind, Mask)]
        if not self.options(column).exif and any(
            each.kind.drawn_on == "upright" for each in followers.values()
        ):
            raise UsageError('drawn_on="upright" needs the image upright. Leave exif=False out.')
        step = self.changed(noted=column, masks=tuple(masks))
        step.expanded()  # It raises for a transform that cannot be followed.
        return step

    @property
    def arguments(self) -> Mapping[str, Any]:
        return self._arguments

    def expanded(self) -> tuple[Step, ...]:
        alone = len(self._recipes) == 1
        fronts = {}
        later = []
        fusion = None
        for name, recipe in self._recipes.items():
            fuse = self._fuses and alone and recipe.options.mode is not None
            fronts[name], steps, fusion = split_transforms(
                name, recipe.transforms, fuse, alone, self.noted is not None
            )
            later += steps
        if not later and fusion is None and self.noted is None:
            return (self,)
        firsts = (first_names([key])[0] for key in self._keys)
        first = self._with(dict(zip(self._keys, map(fronts.get, firsts), strict=True)))
        first.fusion = fusion
        first._draws = self._draws  # So later steps get the same seeds, however this one is run.
        return first, *later

    def _share_draws(self, masks: list[str]) -> None:
        recipes = self._recipes
        links = share_draws({name: recipe.transforms for name, recipe in recipes.items()}, masks)
        # Fused transforms draw for all the crops first, so a function among them reorders.
        uneven = len({len(recipe.fused) for recipe in recipes.values()}) > 1
        by_crop = uneven and any(recipe.crops for recipe in recipes.values())
        for name, recipe in recipes.items():
            recipe.draws_by_crop = by_crop
            if links is not None:
                recipe.seed_by_slot(links[name])

    def __repr__(self) -> str:
        return f"decode({', '.join(f'{name}={what}' for name, what in self._recipes.items())})"

    @property
    def signature(self) -> str:
        """What decides the result, for `cache`."""
        recipes = self._recipes
        columns = repr([(name, recipe.signature) for name, recipe in recipes.items()])
        columns += f" or {self._fallbacks}" if self._fallbacks else ""
        columns += " from HWC" if self._bands_last else ""
        columns += f" noting {self.noted}" if self.noted else ""
        # Entries whose names lack the suffix were made with no regard to the other columns.
        aligns = self._alignment is not None and self._alignment.matters
        return f"{columns} aligned {self._exif}" if aligns else columns

    @property
    def writes(self) -> list[str]:  # type: ignore[override]
        return list(self._recipes)

    @property
    def reads(self) -> list[str] | None:  # type: ignore[override]
        """A tar's sample may have its image under another ending, which only reading shows."""
        by_ending = any(f".{name}".endswith(EXTENSIONS) for name in self._recipes)
        return None if by_ending or self._fallbacks else [*self._recipes, "__key__"]

    def narrowed_to(self, wanted: Set[str]) -> Step | None:
        return super().narrowed_to(wanted) or (NextKeys() if self._draws else None)

    def untouched(self, samples: Samples) -> Samples | None:
        if self._fallbacks:
            return None
        left = samples.without(self._recipes)
        return NextKeys().untouched(left) if self._draws else left

    def only_opens(self, column: str) -> bool:
        """Whether all that it does is to decode this column, with no transform."""
        return self._keys == [column] and not self._recipes[column].transforms

    def options(self, column: str) -> ImageOptions:
        return self._recipes[column].options

    def columns(self, before: list[str]) -> list[str]:
        found = [name for name, others in self._fallbacks.items() if set(others) & set(before)]
        after = list(dict.fromkeys([*before, *found]))
        check_columns("decode", list(self._recipes), after)
        return after

    def __call__(self, samples: Samples, context: Context) -> Samples:
        if len(samples):
            with ExitStack() as sessions:
                for recipe in self._recipes.values():
                    for caller in recipe.callers:
                        sessions.enter_context(caller.session())
                samples = self._decode(samples, context)
        return NextKeys().untouched(samples) if self._draws else samples

    def functions(self) -> Sequence[object]:
        first = self.expanded()[0]
        assert isinstance(first, Decode)
        given = [each for recipe in first._recipes.values() for each in recipe.transforms]
        return [each for each in given if not isinstance(each, BuiltIn)]

    def heads_to_fetch(self, samples: Samples) -> list[Span]:
        return [
            head
            for name, recipe in self._recipes.items()
            for span in samples.spans([name])
            if is_fetched_by_tiles(span)
            for head in unread_head(span, recipe.options)
        ]

    def spans_to_fetch(self, samples: Samples, context: Context) -> list[Span]:
        spans = samples.spans(None if self._fallbacks else self._recipes)
        recipes = dict(self._recipes)
        if self.noted is not None:  # A mask's tiles are those under the image's crops.
            recipes |= dict.fromkeys(self.masks, self._recipes[self.noted])
        return with_tiles(spans, samples, recipes, self.masks, context)

    def _decode(self, samples: Samples, context: Context) -> Samples:
        recipes = self._recipes
        samples = self._with_fallbacks(samples)
        columns = samples.columns("decode", list(recipes))
        given = {
            name: _bands_first(columns[name]) if self._bands_last else columns[name]
            for name in recipes
        }
        (only, first), *others = recipes.items()
        together = not others and self.noted is None
        if together and (cropped := crop_column(given[only], first, samples.keys)) is not None:
            return samples.with_columns({only: cropped})
        values = {name: list(items(given[name])) for name in recipes}
        keys = samples.keys.tolist()
        batches = {
            name: ImageBatch(len(samples), recipe.fixes_size, context.allocate)
            for name, recipe in recipes.items()
        }

        def is_random(name: str) -> bool:
            return self._is_random(name, values[name][0], samples.origins.name(0), context)

        self._views.check(values, context.session.read_samples, is_random)

        note = note_name(self.noted or "")
        moves = list(samples.notes.get(note) or [None] * len(samples))
        ready = {}
        if first.fixes_size and together:
            ready = AtOnce(only, first, samples, values[only], batches[only], context).decode()
            whole = batches[only].column(list(range(len(samples))), first.crops is not None)
            if len(ready) == len(samples) and whole is not None:
                return samples.with_columns({only: whole})

        def work(at: int) -> tuple[int, dict[str, Any]]:
            where = samples.origins.name(at)
            if at in ready:
                return at, {only: first.finish(ready[at], False, keys[at], [], where)}
            pictures = {}
            results = {}
            try:
                for name in recipes:
                    if values[name][at] is None:
                        self._check_other_formats(samples, name, at)
                    pictures[name] = self._open(name, values[name][at], where, context)
                for name, recipe in recipes.items():
                    check_is_image(name, values[name][at], pictures, recipe, where)
                fused = {} if self._alignment is None else self._alignment.align(pictures)
                for name, recipe in recipes.items():
                    picture = pictures.pop(name)
                    draws = recipe.draws(keys[at])
                    plans = recipe.plans(picture, draws, fused.get(name))
                    use_entry_points({at: picture}, samples.origins, name, context.session.cache)
                    allocate = partial(batches[name].place, at)
                    crops = render(picture, plans, allocate)
                    results[name] = recipe.finish(
                        crops, picture.indexed, keys[at], draws, where, plans
                    )
                    if name == self.noted:
                        has_crops = recipe.crops is not None
                        moves[at] = with_move(moves[at], picture, plans, has_crops, self.writes)
            except ForebayError:
                raise
            except Misaligned as error:
                raise never_skipped(f"cannot decode {where}: {error}") from None
            except ValueError as error:
                problem = f"cannot decode {name_value(samples, name, at)}: {str(error).rstrip('.')}"
                if isinstance(error, UnknownScale):
                    raise never_skipped(f"{problem}. {SCALE_ADVICE}") from None
                raise SampleError(f"{problem}.\n{SKIP_ADVICE}") from error
            return at, results

        kept, done = samples.each(context, work)
        places = [at for at, _ in done]
        decoded: dict[str, Column] = {}
        for name, recipe in recipes.items():
            stacked = batches[name].column(places, recipe.crops is not None)
            decoded[name] = Loose(each[name] for _, each in done) if stacked is None else stacked
        kept = kept.with_columns(decoded)
        return kept if self.noted is None else kept.noting({note: [moves[at] for at in places]})

    def _with_fallbacks(self, samples: Samples) -> Samples:
        for name, others in self._fallbacks.items():
            columns = samples.columns("decode")
            if choices := [items(columns[each]) for each in (name, *others) if each in columns]:
                rows = zip(*choices, strict=True)
                found = Loose(next((one for one in row if one is not None), None) for row in rows)
                samples = samples.holding({**columns, name: found})
        return samples

    def _check_other_formats(self, samples: Samples, name: str, at: int) -> None:
        """A sample with a `png` and no `jpg` may have its image in the `png`, or only its mask."""
        columns = samples.columns("decode")
        for other in other_formats(name, columns):
            if other not in self._recipes and items(columns[other])[at] is not None:
                raise never_skipped(
                    f"cannot decode {name_value(samples, name, at)}: the sample has no {name!r}, "
                    f"but it has a {other!r}. If either may be the image, write decode("
                    f'{{"{name};{other}": ...}}). If not, leave {other!r} out with columns=.'
                )

    def _open(self, name: str, value: Any, sample: str, context: Context) -> Picture:
        options = self.options(name)
        if isinstance(value, Span):
            return open_stored(value, context.session.read_samples, options)
        try:
            return open_picture(value, options)
        except TypeError as error:  # The pipeline is wrong, not the sample, so it is never skipped.
            raise UsageError(f"cannot decode {name!r} of {sample}: {error}") from None

    def _is_random(self, name: str, value: Any, sample: str, context: Context) -> bool:
        """Whether a column's result depends on its seed. Only a trial tells that of a function."""
        recipe = self._recipes[name]
        if recipe.random:
            return True

        def result(key: int) -> Any:
            picture = self._open(name, value, sample, context)
            draws = recipe.draws(key)
            crops = render(picture, recipe.plans(picture, draws))
            return recipe.finish(crops, picture.indexed, key, draws, sample)

        with suppress(ValueError, SampleError):  # Decoding it in earnest will say what is wrong.
            first = result(0)
            if hasattr(first, "__array__"):
                others = map(result, range(1, TRIAL_SEEDS))
                return not all(np.array_equal(first, other, equal_nan=True) for other in others)
        return False


def first_names(keys: Iterable[Any]) -> list[str]:
    """The columns that a `decode` with these keys writes."""
    groups = (key if isinstance(key, tuple) else (key,) for key in keys)
    return [name.partition(";")[0] for group in groups for name in group]


def _bands_first(column: Column) -> Column:
    """With each array that is shaped (H, W, C) as (C, H, W)."""
    if not isinstance(column, list):
        return np.moveaxis(column, -1, 1) if column.ndim == 4 else column
    return [np.moveaxis(np.asarray(v), -1, 0) if getattr(v, "ndim", 0) == 3 else v for v in column]
