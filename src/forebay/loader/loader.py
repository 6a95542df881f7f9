"""The public loader: epochs, and the position in them."""

import os
import pickle
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, suppress
from dataclasses import replace
from types import SimpleNamespace
from typing import Any, NoReturn

from forebay._errors import SourceError, whole_number
from forebay._progress import log
from forebay._settings import parse_size
from forebay.dataset.dataset import Dataset
from forebay.dataset.readers.files import from_sequence
from forebay.loader import state
from forebay.loader.engine import Engine
from forebay.loader.hosts import allow_uneven_gathers, check_dataloader_worker
from forebay.loader.options import LoaderOptions
from forebay.loader.running import Running
from forebay.loader.sampling import UsersSampler
from forebay.loader.stats.meter import Meter
from forebay.loader.stats.report import Stats
from forebay.order.orders import Cursor
from forebay.order.schedule import Position, Schedule
from forebay.plan.samplers import Sampler
from forebay.ranks.agreement import Agreement, loader_name
from forebay.ranks.board import process_group
from forebay.ranks.trainers import lightning_trainer
from forebay.ranks.work import Team, working_with
from forebay.ranks.world import Ranks, ranks_of


class Loader:
    """Batches of a dataset, made ahead of the training loop. Each `for` loop is one epoch.

    loader = fb.Loader(ds, batch_size=256, shuffle=True, device="cuda")
    for epoch in range(90):
        for batch in loader:
            train_step(batch["image"], batch["label"])
    """

    def __init__(
        self,
        dataset: Any,
        batch_size: int,
        *,
        shuffle: bool | str = False,
        seed: int = 0,
        sampler: Sampler | Iterable[int] | None = None,
        drop_last: bool = False,
        batches_per_epoch: int | None = None,
        collate_fn: Callable[[list[Any]], Any] | None = None,
        device: Any = None,
        output: str = "torch",
        num_workers: int | None = None,
        on_error: str = "raise",
        rank: int | None = None,
        world_size: int | None = None,
        uneven: bool = False,
        shuffle_bytes: int | str = "1GB",
        shard: str = "batches",
        group: Any = None,
        pad: float | Mapping[str, float] | None = None,
    ) -> None:
        # Not `dataset`: trainers that find one build a stock DataLoader over it.
        self._given = from_sequence(dataset)
        # This differs from `_given` only to finish the epoch of a state in an earlier format.
        self._dataset = self._given
        self._options = LoaderOptions(
            batch_size=batch_size,
            shuffle=shuffle,
            seed=seed,
            sampler=sampler,
            drop_last=drop_last,
            batches_per_epoch=batches_per_epoch,
            collate_fn=collate_fn,
            device=device,
            output=output,
            num_workers=num_workers,
            on_error=on_error,
            rank=rank,
            world_size=world_size,
            uneven=uneven,
            shuffle_bytes=parse_size(shuffle_bytes, "shuffle_bytes"),
            shard=shard,
            group=None if group is None else ranks_of(group),
            pad=dict(pad) if isinstance(pad, Mapping) else pad,
        )
        self._meter = Meter()
        self._name = loader_name(sys._getframe(1))
        self._agreement = Agreement(self._name)
        self._users_sampler = UsersSampler(self._options, self._name)
        self._trainers_collate: Callable[[list[Any]], Any] | None = None
        self._made_in = os.getpid()
        self._running: Running | None = None
        self._go_to(Position())

    def __repr__(self) -> str:
        return f"<Loader of {self.batch_size} from {self._dataset!r}>"

    def __getstate__(self) -> Any:
        import cloudpickle  # So that a lambda survives a plain pickle too.

        stopped = {
            "_position": self._marked(),
            "_cursor": None,
            "_running": None,
            "_meter": Meter(),
            "_trainers_collate": None,
        }
        return cloudpickle.dumps(vars(self) | stopped)

    def __setstate__(self, pickled: bytes) -> None:
        vars(self).update(pickle.loads(pickled))

    def __enter__(self) -> "Loader":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __bool__(self) -> bool:
        return True  # Or `if loader:` would count the rows.

    def __getitem__(self, index: object) -> NoReturn:
        raise TypeError(
            "a Loader is iterated, not indexed: it has made the batches and split them among the "
            "ranks already. Do not wrap it in a DataLoader. For Hugging Face's Trainer, write "
            "trainer = fb.adapt(Trainer(...))."
        )

    def __len__(self) -> int:
        """This rank's batches in an epoch."""
        options = self._options
        if options.batches_per_epoch is not None:
            return options.batches_per_epoch
        if options.foreign_sampler:
            full, rest = divmod(len(options.sampler), options.batch_size)  # type: ignore[arg-type]
            return full + bool(rest and not options.drop_last)
        ranks = options.ranks()
        started = time.perf_counter()
        if ranks.world_size == 1 and options.sampler is None and options.shuffle != "global":
            len(self._dataset)  # Nothing else needs the count, so it is not worth a long read.
        engine = self._open().engine
        engine.follow_lengths()
        with self._together(ranks):
            length = engine.schedule(ranks).length()
        self._meter.listed(started)
        return length

    def __iter__(self) -> Iterator[Any]:
        return self._loop(None)

    def _go_to(self, position: Position) -> None:
        self._position = position
        self._pending = True  # Whether no batch has been handed out since the position was set.
        self._epoch_chosen = False
        self._cursor: Cursor | None = None
        self._users_sampler.resume({})

    def _loop(self, trainers_collate: Callable[[list[Any]], Any] | None) -> Iterator[Any]:
        """One epoch. A trainer may bring a function to use as `collate_fn`, for this loop only."""
        check_dataloader_worker(self._options, self._made_in == os.getpid(), self._epoch_chosen)
        if self._options.world_size != 1:
            allow_uneven_gathers()
        if trainers_collate is not self._trainers_collate:
            self.close()
            self._trainers_collate = trainers_collate
        try:
            yield from self._batches()
        except (Exception, KeyboardInterrupt):
            self.close()  # The traceback may keep the loader alive after the user has dropped it.
            raise

    def _batches(self) -> Iterator[Any]:
        if not self._pending:
            self._read(self._given)
        is_resuming = self._pending and self._position.step
        if getattr(lightning_trainer(), "overfit_batches", 0) and not is_resuming:
            self._go_to(Position())  # Lightning cannot turn a loader's shuffling off for this.
        started = time.perf_counter()
        ranks = self._options.ranks()
        running = self._open()
        if running.engine.refresh():
            running.stop_stream()  # Its next batches were made with the old values.
        running.engine.program()
        with self._together(ranks):
            schedule = running.engine.schedule(ranks)
            if ranks.world_size > 1 and schedule.steps_per_epoch is None:
                schedule.order.length()  # The ranks have to agree where the epoch ends.
        if (position := self._start(schedule)) is None:
            return
        self._users_sampler.check_ranks(position.epoch)
        if self._agreement.joins(ranks):
            with self._together(ranks):
                self._announce(schedule, position)
        self._meter.listed(started)
        loop = object()
        cursor = None
        meter = self._meter
        while True:
            running = self._open()
            try:
                if running.loop is not loop:
                    running.aim(schedule, _marked(position, cursor), meter)
                    running.loop = loop
                assert running.stream is not None
                delivery = running.stream.take()
                if delivery is not None:
                    self._agreement.step(delivery.position.finished)
            except BaseException:
                running.stop_stream()
                raise
            if delivery is None:
                break
            position = delivery.position
            cursor = delivery.cursor
            self._position = position
            self._cursor = cursor
            self._pending = False
            meter.batches += 1
            meter.samples += delivery.size
            handed = time.perf_counter()
            yield delivery.batch
            meter.trained(handed)
            if position.finished:
                return
        self._ended_early(position, cursor, ranks)

    @property
    def batch_size(self) -> int:
        return self._options.batch_size

    @property
    def sampler(self) -> Any:
        """For code that calls `loader.sampler.set_epoch(n)`, as Lightning does."""
        return SimpleNamespace(set_epoch=self.set_epoch)

    @property
    def batch_sampler(self) -> Any:
        """Lightning's DeepSpeed strategy takes the batch size from here."""
        return SimpleNamespace(batch_size=self.batch_size)

    def set_epoch(self, epoch: int) -> None:
        """Make the next loop this epoch. A loaded position within it is kept."""
        epoch = whole_number(epoch, "epoch", 0)
        if tell := getattr(self._options.sampler, "set_epoch", None):
            tell(epoch)
        if not self._pending or epoch != self._position.epoch:
            self._read(self._given)
            self._go_to(self._start_of(epoch))
        self._epoch_chosen = True

    def state_dict(self) -> dict[str, Any]:
        """The position after the batches handed out, as plain JSON. Any rank's serves for all.

        torch.save({"model": model.state_dict(), "loader": loader.state_dict()}, path)
        """
        saved = state.save(self._marked(), self._dataset, self._options)
        return saved | self._users_sampler.state(self._position.finished)

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Make the next loop go on from a saved position, on any number of ranks."""
        if state_dict == {}:
            self._read(self._given)
            return self._go_to(Position())
        with self._together():
            position, dataset = state.load(state_dict, self._given, self._options)
        is_over = position.finished and not self._options.batches_per_epoch
        if position.finished and dataset is not self._given:
            position = position._replace(bookmark=None)
            dataset = self._given
            is_over = True
        self._read(dataset)
        if not is_over:
            with self._together():
                state.check_bookmark(
                    position, dataset, self._options, lambda: self._open().engine.route.order
                )
        self._go_to(position)
        self._users_sampler.resume(state_dict)

    def stats(self) -> Stats:
        """How long the training loop has waited and for what, with the cache's and network's part.

        print(loader.stats())
        """
        running = self._running_here()
        stats = self._meter.report(running.engine.counters() if running else Counter())
        stats["left_out"] = self._dataset._source.left_out()
        return stats

    def close(self) -> None:
        """Stop the workers and the look-ahead. Another loop would start them again."""
        running = self._running_here()
        self._running = None
        if running is not None:
            try:
                self._position = self._marked()
                self._cursor = None
                with suppress(SourceError):  # The fetcher may be what has failed.
                    self._meter.counters += running.engine.counters()
            finally:
                running.close()

    def _together(self, ranks: Ranks | None = None) -> AbstractContextManager[None]:
        """Meanwhile, share the work of counting and choosing samples with the other ranks."""
        if ranks is None and process_group() is not None:
            ranks = self._options.ranks()
        return working_with(ranks and Team(self._name, ranks.peers, self._given._source.rules()))

    def _running_here(self) -> Running | None:
        """What this process has started. A fork cannot use what its parent has."""
        running = self._running
        return running if running and running.engine.pid == os.getpid() else None

    def _open(self) -> Running:
        running = self._running_here()
        if running is None:
            options = self._options
            if self._trainers_collate is not None:
                options = replace(options, collate_fn=self._trainers_collate)
            running = Running(Engine(self._dataset, options, self._users_sampler), self)
            self._running = running
        return running

    def _read(self, dataset: Dataset) -> None:
        """Take batches from this dataset from now on."""
        if dataset is not self._dataset:
            self.close()
            self._position = self._position._replace(bookmark=None)
            self._dataset = dataset

    def _marked(self) -> Position:
        return _marked(self._position, self._cursor)

    def _start_of(self, epoch: int) -> Position:
        options = self._options
        if options.batches_per_epoch is None or options.foreign_sampler:
            return Position(epoch)
        with self._together(ranks := options.ranks()):
            schedule = self._open().engine.schedule(ranks)
        return schedule.start_of(epoch, self._marked())

    def _start(self, schedule: Schedule) -> Position | None:
        """Where this loop begins. None if the user asks for an epoch that a state has finished."""
        position = self._position
        if self._pending and not position.finished:
            return position
        if self._pending and self._epoch_chosen:
            self._pending = False
            return None
        known = position if schedule.steps_per_epoch is None else self._marked()
        return schedule.start_of(position.epoch + 1, known)

    def _announce(self, schedule: Schedule, start: Position) -> None:
        """Tell the other ranks what this loop reads, so that they can compare."""
        options = self._options
        order = {
            "the data": state.fingerprint(self._dataset, options),
            **state.order_options(options),
            "batch_size": options.batch_size,
            "drop_last": options.drop_last,
            "uneven": options.uneven,
            "the cut into blocks": schedule.order.digest,
        }
        fixed = options.in_file_order and not self._dataset._source.weighted
        # Where every epoch has one order, ranks need not agree which this is.
        self._agreement.begin(order, 0 if fixed else start.epoch, start.place)

    def _ended_early(self, position: Position, cursor: Cursor | None, ranks: Ranks) -> None:
        """The epoch has ended without a batch that was known to be its last."""
        self._position = position._replace(finished=True)
        self._cursor = cursor
        self._pending = False
        if not position.step and not self._options.uneven:
            log.warning(
                "An epoch of %r has no batch: it holds %s.",
                self._dataset,
                f"fewer than {self.batch_size * ranks.world_size} samples, and drop_last is set"
                if self._options.drop_last
                else "no samples",
            )


def _marked(position: Position, cursor: Cursor | None) -> Position:
    """The position with its bookmark, which is too slow to work out at every step."""
    return position._replace(bookmark=cursor.bookmark(position.place)) if cursor else position
