"""A loader's arguments, checked."""

import operator
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from numbers import Real
from typing import Any

from forebay._errors import UsageError, whole_number
from forebay.plan.samplers import Sampler
from forebay.ranks.world import Ranks, find_ranks
from forebay.samples.padding import Padding


@dataclass(frozen=True)
class LoaderOptions:
    """The arguments of `Loader`, with whole numbers as `int` and sizes in bytes."""

    batch_size: int
    shuffle: bool | str
    seed: int
    sampler: Sampler | Iterable[int] | None
    drop_last: bool
    batches_per_epoch: int | None
    collate_fn: Callable[[list[Any]], Any] | None
    device: Any
    output: str
    num_workers: int | None
    on_error: str
    rank: int | None
    world_size: int | None
    uneven: bool
    shuffle_bytes: int
    shard: str
    group: Ranks | None
    pad: Padding | None

    def __post_init__(self) -> None:
        least = {"batches_per_epoch": 1, "num_workers": 0, "rank": 0, "world_size": 1}
        given = {name: low for name, low in least.items() if getattr(self, name) is not None}
        for name, low in {"batch_size": 1, "shuffle_bytes": 1, **given}.items():
            object.__setattr__(self, name, whole_number(getattr(self, name), name, low))
        if not hasattr(self.seed, "__index__"):
            raise UsageError(f"seed is {self.seed!r}. Give a whole number, the same on all ranks.")
        object.__setattr__(self, "seed", operator.index(self.seed))
        self._one_of("shuffle", False, True, "global", "lanes", "node")
        self._one_of("shard", "batches", "blocks")
        self._one_of("output", "torch", "numpy")
        self._one_of("on_error", "raise", "skip")
        if self.device is not None and self.output == "numpy":
            raise UsageError('device= moves tensors, so it cannot go with output="numpy".')
        if self.collate_fn is not None and not callable(self.collate_fn):
            raise UsageError(f"collate_fn is {self.collate_fn!r:.60}. Give a function of a list.")
        fills = self.pad.values() if isinstance(self.pad, dict) else [self.pad]
        if self.pad is not None and not all(isinstance(fill, Real) for fill in fills):
            raise UsageError(f"pad is {self.pad!r:.60}. Give a number, or one for each column.")
        if self.pad is not None and self.collate_fn is not None:
            raise UsageError("collate_fn makes the batches, so pad= has no part. Leave one out.")
        if not isinstance(self.sampler, Sampler | Iterable | None):
            raise UsageError(
                f"sampler is {self.sampler!r:.60}. Give one such as fb.PerLabel(8), or a torch "
                "Sampler."
            )
        if self.foreign_sampler and self.shuffle:
            raise UsageError("a torch sampler decides the order itself. Leave shuffle= out.")
        if self.shuffle == "node" and self.sampler is not None:
            raise UsageError(
                'a sampler draws from every node\'s share. Pass shuffle=True, not "node".'
            )
        if self.shard == "blocks" and (not self.in_file_order or self.batches_per_epoch):
            raise UsageError(
                'shard="blocks" reads each sample once, in file order. Leave out shuffle=, '
                "sampler= and batches_per_epoch=. To shuffle and keep a share on each node, use "
                'shuffle="node".'
            )
        if self.group is not None and (self.rank, self.world_size) != (None, None):
            raise UsageError("group= tells the rank and the world size. Leave those two out.")

    @property
    def foreign_sampler(self) -> bool:
        """Whether the user's own sampler supplies this rank's indices."""
        return not isinstance(self.sampler, Sampler | None)

    @property
    def in_file_order(self) -> bool:
        return not self.shuffle and self.sampler is None

    def ranks(self) -> Ranks:
        """The ranks among which the loader splits its order. A user's sampler splits its own."""
        if self.foreign_sampler:
            return Ranks(0, 1)
        return self.group or find_ranks(self.rank, self.world_size)

    def _one_of(self, name: str, *allowed: object) -> None:
        if (value := getattr(self, name)) not in allowed:
            raise UsageError(f"{name} is {value!r}. Give {' or '.join(map(repr, allowed))}.")
        object.__setattr__(self, name, allowed[allowed.index(value)])
