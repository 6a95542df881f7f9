"""Find the tiles of large remote images that their crops will need, to fetch only those ahead."""

import itertools
from collections.abc import Collection, Mapping
from contextlib import suppress

from forebay._errors import ForebayError
from forebay.decoders.geometry import Pass
from forebay.decoders.picture import MASK_OPTIONS, Picture
from forebay.decoders.stored import read_by_tiles, tile_spans
from forebay.fetch.access import Access
from forebay.formats.base import Stored
from forebay.samples.samples import Context, Loose, Samples
from forebay.steps.decode.recipes import Recipe
from forebay.storage.files import Span


def is_fetched_by_tiles(span: Span) -> bool:
    return not span.file.place.local and read_by_tiles(span)


def with_tiles(
    spans: list[Span],
    samples: Samples,
    recipes: Mapping[str, Recipe],
    masks: Collection[str],
    context: Context,
) -> list[Span]:
    """The spans, with the tiles of each large file in the columns of `recipes` in its place."""
    columns = {} if isinstance(samples.values, Loose) else samples.values
    large = [
        (span, name, key)
        for name in recipes
        if isinstance(column := columns.get(name), Stored)
        for span, key in zip(column, samples.keys.tolist(), strict=True)
        if isinstance(span, Span) and is_fetched_by_tiles(span)
    ]
    if not large:
        return spans
    access = Access(context.session)

    def tiles(wanted: tuple[Span, str, int]) -> list[Span]:
        span, name, key = wanted
        recipe = recipes[name]

        def plans(picture: Picture) -> list[list[Pass]]:
            return recipe.plans(picture, recipe.draws(key))

        with suppress(ValueError, ForebayError):  # Whoever decodes it will say what is wrong.
            options = MASK_OPTIONS if name in masks else recipe.options
            return tile_spans(span, access.read, options, plans)
        return []

    whole = {span for span, _, _ in large}
    rest = [span for span in spans if span not in whole]
    return [*itertools.chain.from_iterable(access.each(tiles, large)), *rest]
