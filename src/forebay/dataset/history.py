"""Look at, and replace, the steps that a dataset's samples have been through so far."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from forebay.blocks.joined import JoinedSource
from forebay.blocks.pipeline import Pipeline
from forebay.blocks.selections.picking import Reordered
from forebay.blocks.selections.selection import Selection
from forebay.blocks.source import Source
from forebay.steps.cached import Cached
from forebay.steps.step import Step
from forebay.storage.places import split

_BUCKETS = ("s3", "s3a", "gs", "gcs", "az")  # With these, the options say which server is meant.


class History(NamedTuple):
    """One reader's source and every later step. Those in a `cache` stand before it."""

    source: Source
    steps: tuple[Step, ...]


def histories(pipeline: Pipeline) -> list[History]:
    """One for each reader that the dataset draws on."""
    source = pipeline.source
    while isinstance(source, Selection | Reordered):
        source = source.whole
    steps = _unfolded(pipeline.steps)
    if not isinstance(source, JoinedSource):
        return [History(source, steps)]
    inner = [each for part in source.pipelines for each in histories(part)]
    return [History(each.source, (*each.steps, *steps)) for each in inner]


def options_for(pipeline: Pipeline, url: str) -> Mapping[str, Any]:
    """The `storage_options` of a reader in the same store. They never go to another web server."""
    place, _ = split(url)
    for source, _ in histories(pipeline):
        if (files := getattr(source, "files", None)) is not None:
            own, _ = split(files.sources[0])
            if own == place or (own.scheme == place.scheme and own.scheme in _BUCKETS):
                return dict(files.options)
    return {}


def with_changes(pipeline: Pipeline, changes: Mapping[int, Step | None]) -> Pipeline:
    """`changes` has, by a step's `id`, the step to put in its place or None to leave it out."""
    if not changes:
        return pipeline
    return Pipeline(_changed_source(pipeline.source, changes), _changed(pipeline.steps, changes))


def _unfolded(steps: Sequence[Step]) -> tuple[Step, ...]:
    if steps and isinstance(first := steps[0], Cached):
        return (*_unfolded(first.inner), *steps)
    return tuple(steps)


def _changed(steps: Sequence[Step], changes: Mapping[int, Step | None]) -> tuple[Step, ...]:
    found: list[Step] = []
    for step in steps:
        if isinstance(step, Cached) and (inner := _changed(step.inner, changes)) != step.inner:
            found.append(step.around(inner))
        elif (new := changes.get(id(step), step)) is not None:
            found.append(new)
    return tuple(found)


def _changed_source(source: Source, changes: Mapping[int, Step | None]) -> Source:
    if isinstance(source, Selection | Reordered):
        return replace(source, whole=_changed_source(source.whole, changes))
    if isinstance(source, JoinedSource):
        return replace(source, pipelines=[with_changes(each, changes) for each in source.pipelines])
    return source
