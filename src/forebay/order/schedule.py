"""Cut an order into steps and ranks' slices, and keep the position that a state records."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from forebay._errors import UsageError
from forebay.order.hashing import Indices, Keys, derive, hash_each
from forebay.order.orders import CARRIED, BatchSlice, Cursor, Order


class Position(NamedTuple):
    """How far an epoch has come, on all ranks together."""

    epoch: int = 0
    step: int = 0
    place: int = 0  # With `steps_per_epoch`, this counts on through the epochs.
    finished: bool = False
    bookmark: Any = None

    @property
    def carried(self) -> Any:
        return self.bookmark.get(CARRIED) if isinstance(self.bookmark, dict) else None


class Run(NamedTuple):
    """Consecutive steps of one epoch, planned together."""

    addresses: Indices
    keys: Keys  # One for each sample: the seed of its random steps.
    sizes: list[int]  # Of this rank's batches, in samples.
    positions: list[Position]  # After each batch, less the bookmark, which `cursor` works out.
    cursor: Cursor


@dataclass(frozen=True)
class Schedule:
    """One rank's batches of an order."""

    order: Order
    seed: int
    batch_size: int
    rank: int = 0
    world_size: int = 1
    drop_last: bool = False
    uneven: bool = False
    steps_per_epoch: int | None = None

    @property
    def width(self) -> int:
        return self.batch_size * self.world_size

    def length(self) -> int:
        """This rank's batches in a whole epoch."""
        if self.steps_per_epoch is not None:
            return self.steps_per_epoch
        full, rest = divmod(self.order.length(), self.width)
        if self.drop_last or not rest:
            return full
        self._check(self.order.length())
        return full + (self.rank < rest or self._can_borrow(self.order.length()))

    def start_of(self, epoch: int, known: Position) -> Position:
        """Where `epoch` begins, going by a position that this loader has been at."""
        if self.steps_per_epoch is None:
            return Position(epoch)
        steps = (epoch - known.epoch) * self.steps_per_epoch - known.step
        bookmark = known.bookmark if known.carried else None
        return Position(epoch, 0, max(0, known.place + steps * self.width), False, bookmark)

    def runs(self, start: Position, most_steps: Callable[[], int]) -> Iterator[Run]:
        """The rest of `start`'s epoch. Runs begin short, so that the first batch comes soon."""
        order = self.order.for_steps(self.width, start.carried)
        if self.steps_per_epoch is None:
            if self.world_size > 1:  # The ranks have to agree where the epoch ends.
                self._check(self.order.length() - start.place)
            cursor = order.open(start.epoch, start.bookmark)
            key = derive("sample", self.seed, start.epoch)
        else:
            cursor = order.endless(self.width)
            key = derive("sample", self.seed)
        position = start
        count = 1
        step = self._step(cursor, position)
        while step is not None:
            steps: list[BatchSlice] = []
            positions = []
            while step is not None and len(steps) < count:
                steps.append(step)
                position = Position(start.epoch, position.step + 1, step.stop)
                step = self._step(cursor, position)
                positions.append(position if step else self._end(cursor, position))
            samples, numbers = cursor.read(steps)
            sizes = [(each.last - each.first) * self.order.group for each in steps]
            yield Run(samples, hash_each(numbers, key), sizes, positions, cursor)
            count = min(2 * count, most_steps())

    def _step(self, cursor: Cursor, position: Position) -> BatchSlice | None:
        """The step after `position`, or None where this rank's epoch ends."""
        if self.steps_per_epoch is not None and position.step >= self.steps_per_epoch:
            return None
        start = position.place
        ranks = self.world_size
        left = cursor.reach(start + self.width + ranks) - start
        size = min(left, self.width)
        if self.drop_last and size < self.width:
            return None
        if left < self.width + ranks and self._can_borrow(left) and not self.drop_last:
            size = left - ranks  # Leave the last step a sample for every rank.
        each, more = divmod(size, ranks)
        first = start + self.rank * each + min(self.rank, more)
        last = first + each + (self.rank < more)
        return BatchSlice(start, start + size, first, last) if last > first else None

    def _end(self, cursor: Cursor, position: Position) -> Position:
        """A rank that has no part in the last step ends where the others do."""
        if self.uneven and not self.drop_last and self.steps_per_epoch is None:
            place = cursor.reach(position.place + self.width)
            position = Position(position.epoch, position.step + (place > position.place), place)
        return position._replace(finished=True)

    def _can_borrow(self, places: int) -> bool:
        return places > self.width and self.batch_size > 1

    def _check(self, places: int) -> None:
        starved = 0 < places % self.width < self.world_size and not self._can_borrow(places)
        if starved and not self.uneven and not self.drop_last:
            raise UsageError(
                f"{places} samples in batches of {self.batch_size} leave some of the "
                f"{self.world_size} ranks with an empty last batch. For training pass "
                "drop_last=True; for evaluation pass uneven=True, which lets those ranks end early."
            )
