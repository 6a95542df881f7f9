"""What every dataset begins with: stored samples that can be counted and got by number."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from forebay.fetch.client import Session
from forebay.order.draws import Groups
from forebay.order.hashing import Indices, Keys
from forebay.order.orders import Exact, IndexedOrder, Order
from forebay.samples.samples import Samples
from forebay.steps.step import Step


class Reader:
    """Gets samples by their ids, for one session. Ids are indices unless a route says otherwise."""

    def hold(self, ids: Indices) -> object:
        """These will be taken soon: keep what they need at hand while the result lives."""
        return None

    def take(self, ids: Indices, keys: Keys, held: Any = None) -> Samples:
        """`held` is from `hold`. Bytes that can be read by range may be left `Stored`."""
        raise NotImplementedError

    def hits(self) -> int:
        """How many decoded blocks it has found in the cache."""
        return 0

    def close(self) -> None:
        pass


class Route(NamedTuple):
    """An order, and the reader that understands its ids."""

    order: Order
    reader: Reader


class Source:
    """Immutable. What it finds out is kept in a `Memo`, and so stays out of its pickle."""

    weighted = False  # Whether it is or holds a mix, and so has a `drawn_order`.

    @property
    def steps(self) -> tuple[Step, ...]:
        """What turns stored values into this source's samples."""
        return ()

    def columns(self) -> list[str] | None:
        """None if only reading a sample can tell."""
        raise NotImplementedError

    def classes(self) -> list[str] | None:
        return None

    def count(self, quick: bool = False) -> int:
        """With `quick`, a TypeError instead of a long read."""
        raise NotImplementedError

    def count_up_to(self, most: int) -> int:
        return min(most, self.count())

    def identities(self, indices: Indices, seed: int) -> Keys:
        """A hash for each of these samples, which stays the same as files are added.

        Each earlier split with this `seed` changes it, so that the next one draws afresh.
        """
        raise NotImplementedError

    def splits_by(self, column: str, seed: int) -> int:
        """How many earlier splits have gone by this column with this seed."""
        return 0

    def fingerprint(self) -> str:
        """Tells a saved state whether these are the same samples. It is shown where it differs."""
        raise NotImplementedError

    def tables(self) -> list[Any]:
        """The `TableSource`s that it draws on."""
        return []

    def only(self, columns: Sequence[str]) -> "Source":
        """The same samples in the same orders. Other columns may be left out."""
        return self

    def reader(self, session: Session) -> Reader:
        raise NotImplementedError

    def drawn_order(self, seed: int | None, kept: Indices | None = None) -> IndexedOrder:
        """An order of its samples that meets the weights of any mix in it.

        With `kept`, rising indices, it is an order of those samples, numbered from 0.
        """
        return Exact(self.count() if kept is None else len(kept), seed)

    def in_file_order(self, session: Session) -> Route:
        return Route(Exact(self.count(), None), self.reader(session))

    def route(self, session: Session, seed: int | None, shuffle_bytes: int) -> Route:
        """A loader's order: that of `shuffle=True` or, with no seed, of `shuffle=False`."""
        return self.exact_route(session, seed)

    def lane_route(self, session: Session, seed: int, shuffle_bytes: int) -> Route:
        """The order and reader for `shuffle="lanes"`."""
        return self.exact_route(session, seed)

    def exact_route(self, session: Session, seed: int | None) -> Route:
        """The order and reader for `shuffle="global"`."""
        return Route(self.drawn_order(seed), self.reader(session))

    def groups(self, column: str, session: Session) -> tuple[Groups, Reader] | None:
        """The samples of each value of `column`, if they can be had without reading it."""
        return None


def by_value(values: Indices) -> Iterator[tuple[int, Indices]]:
    """Each different value, rising, with the places where it stands."""
    bits = len(values).bit_length()
    tagged = np.sort(values << bits | np.arange(len(values)))  # Much quicker than argsort.
    values = tagged >> bits
    places = tagged & ((1 << bits) - 1)
    starts = np.flatnonzero(np.diff(values, prepend=-1)).tolist()
    for start, stop in zip(starts, [*starts[1:], len(values)], strict=False):
        yield int(values[start]), places[start:stop]
