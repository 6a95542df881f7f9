"""Make the steps of `categorize` and `standardize`, from a pass over the columns or from `like`."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from graphlib import CycleError, TopologicalSorter
from itertools import chain
from typing import Any

import numpy as np

from forebay._errors import UsageError
from forebay._progress import Progress
from forebay.blocks.selections.values import Values
from forebay.formats.base import Column, Columns
from forebay.samples.samples import Loose, items
from forebay.steps.columns import as_numbers
from forebay.steps.features.categorize import Categorize, as_list, vocabulary_of
from forebay.steps.features.standardize import Standardize


def categorizing(
    values: Values, named: Mapping[str, tuple[str, ...]], like: Mapping[str, Any] | None
) -> list[Categorize]:
    sources = list(dict.fromkeys(chain.from_iterable(named.values())))
    seen: dict[str, set[Any]] = {source: set() for source in sources}
    listed = set()  # The columns in which a sample has a list of values.
    for columns in _runs(values, sources):
        for source in sources:
            distinct, has_lists = _distinct(columns[source])
            seen[source].update(distinct)
            if has_lists:
                listed.add(source)
        if like is not None and all(found - {None, ""} for found in seen.values()):
            break  # Only the columns' kinds were in question.
    steps = []
    for name, own in named.items():
        found = vocabulary_of(chain.from_iterable(map(seen.__getitem__, own)), "categorize")
        vocabulary = found if like is None else _given_vocabulary(like, name)
        if not vocabulary:
            raise UsageError(f"categorize finds only nulls in {own[0]!r}. Name another column.")
        multi_hot = len(own) > 1 or own[0] in listed
        is_text = bool(found) and all(type(value) is str for value in (*found, *vocabulary))
        steps.append(Categorize(name, own, vocabulary, multi_hot, is_text and not multi_hot))
    return _readers_first(steps)


def _readers_first(steps: list[Categorize]) -> list[Categorize]:
    """A step that replaces a column runs after those that read it."""
    order = TopologicalSorter(
        {
            at: [n for n, other in enumerate(steps) if n != at and step.name in other.sources]
            for at, step in enumerate(steps)
        }
    )
    try:
        return [steps[at] for at in order.static_order()]
    except CycleError as error:
        names = sorted({steps[at].name for at in error.args[1]})
        raise UsageError(
            f"categorize would make each of {names} from another of them. Give one a new name."
        ) from None


def standardizing(
    values: Values, names: Sequence[str], like: Mapping[str, Any] | None
) -> Standardize:
    given = None if like is None else {name: _given_scale(like, name) for name in names}
    # For each column: how many values are known, their mean, and their squared distances from it.
    moments: dict[str, Any] = dict.fromkeys(names, (0, 0.0, 0.0))
    for columns in _runs(values, names):
        for name in names:
            array = as_numbers(name, columns[name], "standardize").astype(float)
            moments[name] = _with_run(moments[name], array)
            if given and np.shape(given[name]["mean"]) != array.shape[1:]:
                raise UsageError(f"like= has scales of another shape than {name!r} has.")
        if given:
            break  # Only the columns' kinds were in question.
    if given:
        return Standardize(given)
    scales = {}
    for name, (count, mean, squares) in moments.items():
        if not np.all(count):
            raise UsageError(f"standardize finds only nulls in {name!r}. Leave it out.")
        deviation = np.sqrt(squares / count)
        is_constant = deviation <= 1e-14 * np.abs(mean)
        scales[name] = {"mean": mean.tolist(), "std": np.where(is_constant, 1, deviation).tolist()}
    return Standardize(scales)


def _distinct(column: Column) -> tuple[Iterable[Any], bool]:
    """The column's values, and whether any sample has a list of them."""
    values = items(column)
    if not isinstance(column, Loose):
        with suppress(TypeError):  # A list or an array has no hash.
            return set(values), False
    has_lists = any(isinstance(each, list | tuple | set) or np.ndim(each) for each in values)
    return vocabulary_of(chain.from_iterable(map(as_list, values)), "categorize"), has_lists


def _runs(values: Values, names: Sequence[str]) -> Iterator[Columns]:
    with Progress(f"Reading the columns to {values.asker}", "samples") as progress:
        for stages in values.behind(names).stages(skip=True):
            if len(stages.made):
                yield stages.made.columns(values.asker, names)
            progress.add(stages.length)


def _with_run(moments: Any, array: Any) -> tuple[Any, Any, Any]:
    """Add a run's moments to those so far, which loses no precision to a large mean."""
    count, mean, squares = moments
    finite = np.isfinite(array)
    known: Any = bool(finite.all()) or finite  # Sums with a mask take several times as long.
    added = finite.sum(0)
    own_mean = array.sum(0, where=known) / np.maximum(added, 1)
    own_squares = np.square(array - own_mean).sum(0, where=known)
    share = added / np.maximum(count + added, 1)
    gap = own_mean - mean
    return count + added, mean + gap * share, squares + own_squares + gap * gap * count * share


def _given_vocabulary(like: Mapping[str, Any], name: str) -> tuple[Any, ...]:
    given = _given(like, name, "categorize")
    if not isinstance(given, list | tuple) or len(vocabulary_of(given, "like=")) < len(given):
        raise UsageError(f"like= must give {name!r} a list of different values, not {given!r:.60}.")
    return tuple(given)


def _given_scale(like: Mapping[str, Any], name: str) -> dict[str, Any]:
    given = _given(like, name, "standardize")
    if (
        not isinstance(given, Mapping)
        or given.keys() != {"mean", "std"}
        or not np.all(given["std"])
    ):
        raise UsageError(f'like= must give {name!r} a "mean" and a "std", not {given!r:.60}.')
    return dict(given)


def _given(like: Any, name: str, user: str) -> Any:
    if not isinstance(like, Mapping) or name not in like:
        raise UsageError(
            f"like= has nothing for {name!r}. Give the dataset that {user} returned for training, "
            f"or its {'categories' if user == 'categorize' else 'scales'}."
        )
    return like[name]
