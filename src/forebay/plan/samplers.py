"""Ways to draw samples other than each once."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from forebay._errors import UsageError, whole_number
from forebay.blocks.routes import Route, exact_route
from forebay.blocks.selections.values import Values
from forebay.blocks.source import Source
from forebay.fetch.client import Session
from forebay.order.draws import ByLabel, ByWeight, Even, Groups
from forebay.order.lengths import LikeLengths
from forebay.order.orders import IndexedOrder


class Sampler:
    """A way to draw samples."""

    def _stored_name(self) -> str:
        """What a saved state calls it. The text must never change."""
        raise NotImplementedError

    def _route(
        self, source: Source, values: Values, session: Session, seed: int, shuffle: bool
    ) -> Route:
        """`source` gives the samples, and `values` the columns to draw by."""
        raise NotImplementedError


@dataclass(frozen=True)
class PerLabel(Sampler):
    """Batches of `batch_size` different labels x `k` samples, shaped `(batch_size, k, ...)`.

    An epoch deals each label once. A label with fewer than `k` samples repeats them.

        fb.Loader(ds, batch_size=16, shuffle=True, sampler=fb.PerLabel(32))
    """

    k: int
    by: str = "label"

    def __post_init__(self) -> None:
        object.__setattr__(self, "k", whole_number(self.k, "k"))

    def _route(
        self, source: Source, values: Values, session: Session, seed: int, shuffle: bool
    ) -> Route:
        key = seed if shuffle else None
        return _by_groups(
            source, values, self.by, session, lambda found: ByLabel(found, self.k, key)
        )

    def _stored_name(self) -> str:
        return f"PerLabel(k={self.k}, by={self.by!r})"


@dataclass(frozen=True)
class Balanced(Sampler):
    """Draws every label equally often. An epoch has as many samples as the dataset.

    fb.Loader(ds, batch_size=256, sampler=fb.Balanced(by="diagnosis"))
    """

    by: str = "label"

    def _route(
        self, source: Source, values: Values, session: Session, seed: int, shuffle: bool
    ) -> Route:
        count = source.count()
        return _by_groups(source, values, self.by, session, lambda found: Even(found, count, seed))

    def _stored_name(self) -> str:
        return f"Balanced(by={self.by!r})"


@dataclass(frozen=True)
class ByLength(Sampler):
    """Shuffled batches of samples of like length, each sample once an epoch, for little padding.

    `column` holds the lengths, or the lists or texts to measure. It is read before the first batch.

        fb.Loader(ds.tokenize("gpt2"), 32, sampler=fb.ByLength("length"), pad=0)
    """

    column: str = "length"

    def _route(
        self, source: Source, values: Values, session: Session, seed: int, shuffle: bool
    ) -> Route:
        order = LikeLengths(values.lengths(self.column), seed, source.addresses)
        return Route(order, source.reader(session))

    def _stored_name(self) -> str:
        return f"ByLength({self.column!r})"


class Weighted(Sampler):
    """Draws with replacement, by one weight a sample or by the column that holds them.

    An epoch has as many samples as the dataset.

        fb.Loader(ds, batch_size=256, sampler=fb.Weighted("importance"))
    """

    def __init__(self, weights: Sequence[float] | NDArray[Any] | str) -> None:
        self._weights = weights if isinstance(weights, str) else checked_weights(weights)

    def __repr__(self) -> str:
        return self._stored_name()

    def _stored_name(self) -> str:
        if isinstance(weights := self._weights, str):
            return f"Weighted({weights!r})"
        return f"Weighted({len(weights):,} weights, {xxhash.xxh3_64_hexdigest(weights.data)})"

    def _route(
        self, source: Source, values: Values, session: Session, seed: int, shuffle: bool
    ) -> Route:
        if isinstance(weights := self._weights, str):
            weights = checked_weights(values.column(weights))
        if len(weights) != source.count():
            raise UsageError(
                f"Weighted has {len(weights):,} weights for {source.count():,} samples. Give one "
                "for each sample, or use fb.Balanced to even out the classes."
            )
        return exact_route(source, session, ByWeight(weights, seed))


def checked_weights(weights: Any) -> NDArray[np.float64]:
    try:
        array = np.asarray(weights).astype(np.float64, casting="same_kind")
    except (TypeError, ValueError):
        raise UsageError(f"weights must be numbers, not {weights!r:.60}.") from None
    if array.ndim != 1 or not array.any():
        raise UsageError("weights must be a flat list of numbers, at least one above zero.")
    if len(bad := np.flatnonzero(~np.isfinite(array) | (array < 0))):
        raise UsageError(
            f"weights must be finite and not negative: number {bad[0]} is {array[bad[0]]}."
        )
    return array


def _by_groups(
    source: Source,
    values: Values,
    column: str,
    session: Session,
    order: Callable[[Groups], IndexedOrder],
) -> Route:
    by_file = source.groups(column, session)
    if by_file is not None and not values.relabels(column, session):
        return Route(order(by_file[0]), by_file[1])
    return exact_route(source, session, order(Groups(values.column(column))))
