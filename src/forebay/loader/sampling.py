"""Draw indices from a user's own sampler, and refuse one that would repeat them on other ranks."""

import itertools
import json
import math
import os
import sys
from collections.abc import Iterable, Iterator, Mapping, Sized
from functools import partial
from typing import Any, NoReturn

import numpy as np
import xxhash

from forebay._errors import StateError, UsageError, whole_number
from forebay.loader.options import LoaderOptions
from forebay.order.hashing import NO_INDICES, Indices, derive, hash_each
from forebay.ranks.agreement import GRACE_S
from forebay.ranks.board import Board, find_board, process_group
from forebay.ranks.world import Ranks, find_ranks
from forebay.usercode.redrawing import recording

ENDLESS_AFTER = 10_000_000  # A sampler with no length that gives this many never ends.
COMPARED = 2048  # Ranks compare this many indices each: those with the lowest hashes.
# Where ranks cannot compare, this many times an even share is too much to be one rank's own.
TOO_MANY_SHARES = 1.5


class UsersSampler:
    """A torch sampler or a list of indices, if a loader has one. It gives this rank's indices."""

    def __init__(self, options: LoaderOptions, loader_name: str) -> None:
        self._options = options
        self._loader_name = loader_name
        self._sampler: Any = options.sampler
        self._title = f"the sampler, a {type(options.sampler).__name__},"  # Begins a message.
        self._endless: Iterator[int] | None = None
        self._indices: Indices = NO_INDICES  # The latest draw.
        self._count = 0
        self._record: dict[str, Any] | None = None  # How to make the latest draw again.
        self._resuming = False  # Whether the next draw must be the one in `_record`.
        self._in_mid_epoch = False  # Whether a state has put the next loop there.
        self._ranks: int | None = None  # How many shared the latest draw, or the state's.
        self._streamed = 0  # With `batches_per_epoch`, the indices that have been drawn.
        self._posted: dict[str, Any] | None = None
        self._unheard: set[int] = set()  # The neighbours that are yet to be compared with.

    def __getstate__(self) -> dict[str, Any]:
        """A copy draws as this one would next, with no iterator and no other rank heard from."""
        fresh = vars(UsersSampler(self._options, self._loader_name))
        reset = ("_endless", "_indices", "_posted", "_unheard")
        return vars(self) | {name: fresh[name] for name in reset}

    def state(self, finished: bool) -> dict[str, Any]:
        """What a state needs besides the position. `finished` tells whether the epoch has ended."""
        saved: dict[str, Any] = {} if finished or self._ranks is None else {"ranks": self._ranks}
        if self._streamed:
            current = 0 if finished or self._endless is None else len(self._indices)
            saved["streamed"] = self._streamed - current
        elif not finished and self._record is not None:
            saved["draw"] = self._record
        return saved

    def resume(self, state: Mapping[str, Any]) -> None:
        """Make the next draw the one that this state was saved in. With {}, make it a new one."""
        record = state.get("draw")
        if record is not None and not (
            isinstance(record, dict) and isinstance(record.get("generators"), dict)
        ):
            raise StateError(f"this state is damaged: its 'draw' is {record!r:.60}.")
        self._record = record
        self._resuming = record is not None
        self._in_mid_epoch = bool(state.get("step")) and not state.get("finished")
        self._ranks = state.get("ranks") if self._in_mid_epoch else None
        if "streamed" in state:
            self._streamed = whole_number(state["streamed"], "the state's 'streamed'", 0)
            self._endless = None

    def draw(self, count: int) -> Indices:
        """The next epoch's indices into `count` samples."""
        ranks = self._count_ranks()
        if self._in_mid_epoch and self._ranks not in (None, ranks):
            raise StateError(
                f"this state is from {self._ranks} ranks, and there are now {ranks}. With "
                f"{self._title} what is left of an epoch depends on their number. Use as many, or "
                "go on from the next epoch with set_epoch. shuffle=True resumes on any number."
            )
        self._ranks = ranks
        if self._options.batches_per_epoch is not None or not self._is_alone():
            if self._in_mid_epoch:
                self._check_repeatable()
            self._record = None  # One state serves all ranks, so it cannot hold each one's draw.
            self._resuming = False
            self._in_mid_epoch = False
            return self._draw(count)
        saved = self._record if self._resuming else None
        with recording(self._sampler, saved["generators"] if saved else {}) as generators:
            indices = self._draw(count)
        digest = xxhash.xxh3_64_hexdigest(indices.data)
        if saved and saved.get("digest") != digest:
            raise StateError(
                f"{self._title} gives other indices than in the "
                "epoch in which this state was saved, so samples would be repeated. Put it back as "
                "it was when that epoch began, or go on from the next epoch with set_epoch."
            )
        self._record = {"digest": digest, "generators": generators}
        self._resuming = False
        return indices

    def _check_repeatable(self) -> None:
        """The rest of an epoch cannot be found again if the sampler shuffles anew at each pass."""
        if not hasattr(self._sampler, "__len__"):
            return
        first = list(self._sampler)
        if first != list(self._sampler) and len(set(first)) == len(first):
            raise StateError(
                f"{self._title} shuffles anew each time it is "
                "read, so the rest of the saved epoch would repeat samples. Have it shuffle by "
                "set_epoch, as DistributedSampler does, or go on from the next epoch with "
                "set_epoch."
            )

    def _count_ranks(self) -> int:
        options = self._options
        if (replicas := _declared_replicas(self._sampler)) > 1:
            return replicas
        if options.world_size == 1:
            return 1
        return (options.group or find_ranks(options.rank, options.world_size)).world_size

    def _is_alone(self) -> bool:
        group = process_group()
        sizes = [
            self._options.world_size,
            os.environ.get("WORLD_SIZE"),
            _declared_replicas(self._sampler),
            group and group.get_world_size(),
        ]
        return all(int(size or 1) == 1 for size in sizes)

    def _draw(self, count: int) -> Indices:
        steps = self._options.batches_per_epoch
        if steps is not None:
            if self._endless is None or count != self._count:
                skipped = self._streamed if self._endless is None else 0
                self._endless = itertools.islice(_again_and_again(self._sampler), skipped, None)
            drawn = list(itertools.islice(self._endless, steps * self._options.batch_size))
            self._streamed += len(drawn)
        else:
            most = None if isinstance(self._sampler, Sized) else max(ENDLESS_AFTER, 10 * count)
            drawn = list(itertools.islice(self._sampler, most))
            if len(drawn) == most:
                raise UsageError("the sampler does not end. Pass batches_per_epoch=.")
        indices = np.array(drawn or NO_INDICES)
        if indices.ndim != 1 or indices.dtype.kind not in "iu":
            raise UsageError(f"a sampler must give single indices, and this gave {drawn[0]!r:.60}.")
        if len(bad := indices[(indices < -count) | (indices >= count)]):
            raise UsageError(f"the sampler gave index {bad[0]}, and there are {count:,} samples.")
        self._indices = indices.astype(np.int64) % max(count, 1)
        self._count = count
        return self._indices

    def check_ranks(self, epoch: int) -> None:
        """Raise if other ranks would read the samples of the latest draw too."""
        if not len(self._indices) or self._options.world_size == 1:
            return
        group = self._options.group
        board = find_board(f"sampler/{self._loader_name}", group and group.peers)
        replicas = _declared_replicas(self._sampler)
        if replicas > 1:  # Such as a DistributedSampler. With fewer replicas, ranks share indices.
            if board is not None and board.size == replicas:
                self._compare(board, epoch)
            return
        ranks = group or find_ranks(self._options.rank, self._options.world_size)
        if ranks.world_size == 1:
            return
        if board is not None and ranks[:2] != (board.rank, board.size):
            board = None
        if self._ignores_ranks(ranks, can_compare=board is not None):
            self._refuse(f"is not split among the {ranks.world_size} ranks")
        if board is not None:
            self._compare(board, epoch)

    def _ignores_ranks(self, ranks: Ranks, can_compare: bool) -> bool:
        """Whether this rank's sampler alone shows that it does not keep to a share."""
        sampler = self._sampler
        share = math.ceil(self._count / ranks.world_size)
        if _draws_as(sampler, "SequentialSampler"):
            return True
        weighted = _draws_as(sampler, "WeightedRandomSampler")
        if weighted and int(sampler.weights.count_nonzero()) <= share:
            return False  # Its weights may be zero outside this rank's share.
        if weighted or _draws_as(sampler, "RandomSampler"):
            # Draws with replacement from a generator for each rank are a share of a longer run.
            return not (can_compare and sampler.replacement and sampler.generator is not None)
        distinct = np.count_nonzero(np.bincount(self._indices))
        if distinct == len(self._indices) == self._count > share:
            return True
        if can_compare or _knows_rank(sampler):
            return False
        return bool(distinct >= max(TOO_MANY_SHARES * share, share + 2))

    def _compare(self, board: Board, epoch: int) -> None:
        """Compare the first draws of neighbouring ranks. Whichever comes later sees the other's."""
        wait_s = 0.0
        if self._posted is None:
            self._posted = _summary(self._indices, epoch)
            board.post(str(board.rank), json.dumps(self._posted).encode())
            self._unheard = board.neighbours
            wait_s = GRACE_S
        check = partial(self._check_apart, self._posted, board)
        self._unheard = board.ask_each(self._unheard, check, wait_s)

    def _check_apart(self, ours: dict[str, Any], board: Board, rank: int) -> bool:
        """Raise if that rank's draw overlaps ours. Return False if it has posted none yet."""
        note = board.read(str(rank))
        if note is None:
            return False
        theirs = json.loads(note)
        pair = f"ranks {board.rank} and {rank}"
        if ours["digest"] == theirs["digest"] and len(ours["hashes"]) > 1:
            self._refuse(f"gives {pair} the same indices")
        if _knows_rank(self._sampler) or ours["repeats"] or theirs["repeats"]:
            return True  # Draws with replacement overlap by design.
        shared = len(set(ours["hashes"]) & set(theirs["hashes"]))
        # Samplers pad the shares to one length, with fewer repeats than there are ranks.
        if ours["epoch"] == theirs["epoch"] and shared >= board.size:
            self._refuse(f"gives {pair} overlapping indices")
        return True

    def _refuse(self, problem: str) -> NoReturn:
        raise UsageError(
            f"{self._title} {problem}, so samples would be "
            "repeated. Use shuffle=True, take or fb.Weighted, which the loader splits among the "
            "ranks, or a sampler that gives each rank its own indices, such as DistributedSampler. "
            "To use these indices on this rank as they are, pass world_size=1."
        )


def _again_and_again(sampler: Iterable[int]) -> Iterator[int]:
    while (first := next(indices := iter(sampler), None)) is not None:
        yield first
        yield from indices


def _draws_as(sampler: object, name: str) -> bool:
    """Whether it is torch's sampler of this name, or a subclass that draws in the same way."""
    kind = getattr(sys.modules.get("torch.utils.data"), name, None)
    return kind is not None and getattr(type(sampler), "__iter__", None) is kind.__iter__


def _knows_rank(sampler: object) -> bool:
    return any(hasattr(sampler, name) for name in ("rank", "_rank", "global_rank"))


def _declared_replicas(sampler: object) -> int:
    """Among how many ranks a sampler says that it splits the samples. 1 if it does not say."""
    names = ("num_replicas", "world_size", "_num_replicas", "_world_size")
    sizes = [getattr(sampler, name, None) for name in names] if _knows_rank(sampler) else []
    return next((size for size in sizes if isinstance(size, int)), 1)


def _summary(indices: Indices, epoch: int) -> dict[str, Any]:
    hashes = np.unique(hash_each(indices, derive("sampler")))
    return {
        "epoch": epoch,
        "digest": xxhash.xxh3_64_hexdigest(indices.data),
        "repeats": len(hashes) < len(indices),
        "hashes": hashes[:COMPARED].tolist(),
    }
