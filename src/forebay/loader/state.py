"""A loader's saved state: a position, and what it is a position in."""

from collections.abc import Mapping
from typing import Any

from forebay._errors import StateError
from forebay.loader.options import Options
from forebay.order.orders import Order
from forebay.order.schedule import Position

FORMAT = 1

_KINDS = {"epoch": int, "step": int, "place": int, "finished": bool, "data": str, "options": dict}


def order_options(options: Options) -> dict[str, Any]:
    """Those that decide what stands at a position."""
    sampler = options.sampler
    name = type(sampler).__name__ if options.foreign_sampler else sampler and repr(sampler)
    return {
        "shuffle": options.shuffle,
        "seed": options.seed,
        "sampler": name,
        "batches_per_epoch": options.batches_per_epoch,
        "shuffle_bytes": options.shuffle_bytes if options.shuffle is True else None,
    }


def save(position: Position, data: str, options: Options) -> dict[str, Any]:
    return {"format": FORMAT, **position._asdict(), "data": data, "options": order_options(options)}


def load(state: Any, data: str, options: Options) -> Position:
    if not isinstance(state, Mapping) or not isinstance(state.get("format"), int):
        raise StateError(f"{state!r:.80} is not a loader's state. Give what state_dict() returned.")
    if state["format"] > FORMAT:
        raise StateError(
            f"this state has format {state['format']}, from a later Forebay. Upgrade to load it."
        )
    for name, kind in _KINDS.items():
        if not isinstance(state.get(name), kind) or (kind is int and state[name] < 0):
            raise StateError(f"this state is damaged: its {name!r} is {state.get(name)!r:.60}.")
    differences = [
        f"{name} was {state['options'].get(name)!r} and is now {value!r}"
        for name, value in order_options(options).items()
        if state["options"].get(name) != value
    ]
    if state["data"] != data:
        differences.append(f"the data was {state['data']} and is now {data}")
    if differences:
        raise StateError(
            f"this state is from another order: {'; '.join(differences)}. Restore that, or go on "
            f"from the start of an epoch with set_epoch({state['epoch'] + 1})."
        )
    return Position(*(state.get(name) for name in Position._fields))  # type: ignore[arg-type]


def check_bookmark(position: Position, order: Order) -> None:
    """Opening an order reads nothing, and refuses a bookmark from other lanes."""
    try:
        order.open(position.epoch, position.bookmark)
    except (TypeError, KeyError):
        raise StateError(
            f"this state is damaged: its 'bookmark' is {position.bookmark!r:.60}."
        ) from None
