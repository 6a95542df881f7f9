"""A loader's saved state: a position, and what it is a position in. It is JSON, with these keys:

format          2.
epoch, step     The epoch, and the batches that a rank has been handed in it.
place           The samples handed out on all ranks, or the labels under `PerLabel`. With
                `batches_per_epoch` it counts on through the epochs.
finished        Whether the epoch has ended.
bookmark        For lanes, a digest of the deal, and each lane's window and its first row. With
                shard="blocks", the `world_size`. Its `carried` has each lane's `Mark` for an
                endless stream of tokens, and the global batch for `ByLength`. Otherwise null.
data, options   What is compared at loading.
draw, streamed  For a torch sampler: how it drew this epoch or, with `batches_per_epoch`, how many
                indices came before.
ranks           For a torch sampler, within an epoch: how many ranks share its samples.
rows            For tables: the readers' `options`, and a digest of sampled pieces as `bytes`. If
                those could not be read, a digest of the files' `versions`.
"""

from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from forebay._errors import SourceError, StateError
from forebay.blocks.source import EVERYTHING
from forebay.dataset.dataset import Dataset
from forebay.dataset.format1 import Format1Dataset
from forebay.loader.contents import listed_versions, row_rules, sampled_bytes
from forebay.loader.options import LoaderOptions
from forebay.order.orders import Order
from forebay.order.schedule import Position
from forebay.order.shares import check_world_size

FORMAT = 2  # What format 1 means is in dataset/format1.py.

_KINDS = {"epoch": int, "step": int, "place": int, "finished": bool, "data": str, "options": dict}


def order_options(options: LoaderOptions) -> dict[str, Any]:
    """The options that decide what stands at a position."""
    sampler = options.sampler
    name = type(sampler).__name__ if options.foreign_sampler else sampler and sampler._stored_name()  # type: ignore[union-attr]
    has_lanes = options.shuffle in (True, "lanes", "node")
    return {
        "shuffle": options.shuffle,
        "seed": options.seed,
        "sampler": name,
        "batches_per_epoch": options.batches_per_epoch,
        "shuffle_bytes": options.shuffle_bytes if has_lanes else None,
    } | ({"shard": options.shard} if options.shard == "blocks" else {})


def fingerprint(dataset: Dataset, options: LoaderOptions) -> str:
    """An exact order judges every sample of a selection anyway, so then all verdicts count."""
    exact = options.shuffle == "global" or options.sampler is not None
    return dataset._source.fingerprint(EVERYTHING if exact else options.shuffle_bytes)


def save(position: Position, dataset: Dataset, options: LoaderOptions) -> dict[str, Any]:
    state = {
        "format": FORMAT,
        **position._asdict(),
        "data": fingerprint(dataset, options),
        "options": order_options(options),
    }
    if isinstance(dataset, Format1Dataset):
        return state | {"format": 1}
    if tables := dataset._source.tables():
        state["rows"] = {"options": row_rules(tables)} | _contents(dataset)
    return state


def load(state: Any, dataset: Dataset, options: LoaderOptions) -> tuple[Position, Dataset]:
    """The position, and the dataset in whose order it lies."""
    if not isinstance(state, Mapping) or not isinstance(state.get("format"), int):
        raise StateError(f"{state!r:.80} is not a loader's state. Give what state_dict() returned.")
    if state["format"] > FORMAT:
        raise StateError(
            f"this state has format {state['format']}, from a later Forebay. Upgrade to load it."
        )
    for name, kind in _KINDS.items():
        if not isinstance(state.get(name), kind) or (kind is int and state[name] < 0):
            raise StateError(f"this state is damaged: its {name!r} is {state.get(name)!r:.60}.")
    then = {"shard": "batches"} | state["options"]
    differences = [
        f"{name} was {then.get(name)!r} and is now {value!r}"
        for name, value in (order_options(options) | {"shard": options.shard}).items()
        if then.get(name) != value
    ]
    if state["format"] == 1:
        dataset = Format1Dataset(dataset, options.sampler is not None)
    if state["data"] != (data := fingerprint(dataset, options)):
        differences.append(f"the data was {state['data']} and is now {data}")
    elif state["format"] > 1 and dataset._source.tables():
        differences += _row_differences(state.get("rows"), dataset)
    if differences:
        raise StateError(
            f"this state is from another order: {'; '.join(differences)}. Restore that, or go on "
            f"from the start of an epoch with set_epoch({state['epoch'] + 1})."
        )
    return Position._make(map(state.get, Position._fields)), dataset


def check_bookmark(
    position: Position, dataset: Dataset, options: LoaderOptions, order: Callable[[], Order]
) -> None:
    """Refuse a position in other lanes, or one in lanes for an exact order, or the reverse."""
    source = dataset._source
    is_drawn = options.sampler is None and (options.shuffle or source.weighted)
    may_have_lanes = is_drawn and options.shuffle != "global" and source.tables()
    try:
        if position.step and may_have_lanes and options.shard != "blocks":
            order().check(position.epoch, position.bookmark or {"deal": ""})
        if not position.bookmark:
            return
        if options.shard != "blocks":  # Opening an order reads nothing.
            order().open(position.epoch, position.bookmark)
        elif (ranks := options.ranks()).world_size > 1 or options.world_size:
            # A rank that is alone may yet join a process group, so its first loop checks.
            check_world_size(position.epoch, position.bookmark, ranks.world_size)
    except (TypeError, KeyError):
        raise StateError(
            f"this state is damaged: its 'bookmark' is {position.bookmark!r:.60}."
        ) from None


def _contents(dataset: Dataset) -> dict[str, str]:
    """A job that has lost its files can still save its state, which then fits only those files."""
    with suppress(SourceError):
        return {"bytes": _sampled(dataset)}
    return {"versions": listed_versions(dataset._source.tables())}


def _sampled(dataset: Dataset) -> str:
    return dataset._memo.get("sampled bytes", lambda: sampled_bytes(dataset._source.tables()))


def _row_differences(saved: Any, dataset: Dataset) -> list[str]:
    if not isinstance(saved, Mapping) or not isinstance(saved.get("options"), list):
        raise StateError(f"this state is damaged: its 'rows' is {saved!r:.60}.")
    tables = dataset._source.tables()
    rules = row_rules(tables)
    differences = [
        f"the reader's {name}= was {then[name]!r} and is now {now[name]!r}"
        for then, now in zip(saved["options"], rules, strict=False)
        for name in now
        if name in then and then[name] != now[name]
    ]
    if len(saved["options"]) != len(rules):
        differences.append(f"the readers' options were {saved['options']} and are now {rules}")
    if "versions" in saved:
        same = saved["versions"] == listed_versions(tables)
    else:
        same = saved.get("bytes") == _sampled(dataset)
    if not same:
        differences.append("the files have the same names and sizes, but have been written anew")
    return differences
