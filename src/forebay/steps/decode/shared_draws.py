"""Give a function the same random numbers in every column of a `decode` that has it.

A column's functions draw from one seeded stream. That keeps an image and its mask aligned until
one of them draws more, as for a jitter of the image alone. Then each function gets a seed of its
own, which it shares with its counterparts in the other columns.
"""

import functools
import itertools
import operator
import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from forebay._errors import UsageError
from forebay.steps.functions import name_of
from forebay.transforms.base import BuiltIn
from forebay.transforms.crops import Transform

_DRAWS = re.compile("Random|Jitter|Elastic|Aug|Blur|Noise|JPEG")  # In torchvision's class names.
_REORDERING = ("RandomChoice", "RandomOrder")


@dataclass(eq=False)
class Link:
    """One transform of a column, taken out of any `Compose` and `RandomApply` around it."""

    transform: Any
    conditions: tuple["Condition", ...]
    is_called: bool  # If not, it is a crop or a resize that draws from the sample's own stream.
    slot: int | None = None  # Links with the same slot get the same seed.
    continues: bool = False  # Whether it goes on with the numbers of the link before, unseeded.


@dataclass(eq=False)
class Condition:
    """A `RandomApply`: its links run with this probability."""

    probability: float
    links: list[Link] = field(default_factory=list)
    slot: int = 0  # The slot of its first shared link.
    nested: int = 0  # How many other conditions stand between it and that link.


def is_called(transform: Any) -> bool:
    """Whether an item of a column's list is run as a function, with the generators seeded."""
    return not isinstance(transform, Transform)


def flatten(
    transforms: Sequence[Any], conditions: tuple[Condition, ...] = (), inside: bool = False
) -> list[Link]:
    links = []
    for transform in transforms:
        name = _known_class(transform)
        if name == "Compose":
            links += flatten(transform.transforms, conditions, True)
        elif name == "Sequential":
            links += flatten(list(transform), conditions, True)
        elif name == "RandomApply":
            condition = Condition(transform.p)
            condition.links = flatten(transform.transforms, (*conditions, condition), True)
            links += condition.links
        else:
            links.append(Link(transform, conditions, inside or is_called(transform)))
    return links


def share_draws(
    columns: Mapping[str, Sequence[Any]], masks: Sequence[str]
) -> dict[str, list[Link]] | None:
    """Each column's links with their slots, or None if one stream keeps the columns aligned."""
    links = {name: flatten(transforms) for name, transforms in columns.items()}
    drawing = {
        name: [link for link in links[name] if link.is_called and _may_draw(link.transform)]
        for name in links
    }
    _assign_slots(list(drawing.values()))
    holders = Counter(link.slot for column in drawing.values() for link in column)
    shared = {slot for slot, count in holders.items() if count > 1}
    spare = len(holders)
    for column in links.values():
        _pair_own_functions(column, shared, spare)
    for mask, other in itertools.product(masks, columns):
        if other not in masks:
            _check_containers(drawing[mask], drawing[other], f"{other!r} and {mask!r}")
    histories: dict[int, set[object]] = {}
    for column in links.values():
        for slot, history in _histories(column, shared):
            histories.setdefault(slot, set()).add(history)
    if all(len(found) == 1 for found in histories.values()):
        return None
    for column in links.values():
        conditions = dict.fromkeys(each for link in column for each in link.conditions)
        spare_slots = itertools.count(spare)
        for condition in conditions:
            first = next((link for link in condition.links if link.slot in shared), None)
            if first is None or first.slot is None:
                condition.slot = next(spare_slots)
            else:
                condition.slot = first.slot
                condition.nested = first.conditions[::-1].index(condition)
    return links


def _pair_own_functions(column: list[Link], shared: set[int | None], first_slot: int) -> None:
    """Number each row of the user's unshared functions, so that two flips draw alike."""
    slots = itertools.count(first_slot)
    start: Link | None = None  # The first link of the row.
    for link in column:
        own = _known_class(link.transform) in (None, "Lambda") and link.slot not in shared
        harmless = link.slot is None
        if not link.is_called or not (own or harmless):
            start = None
        elif start is not None and start.conditions == link.conditions:
            link.slot = start.slot
            link.continues = True
        elif own:
            link.slot = next(slots)
            start = link
        else:
            start = None


def _histories(column: list[Link], shared: set[int | None]) -> Iterator[tuple[int, object]]:
    """Each slot, and all that decides where the column's one stream stands when it is reached."""
    entered: set[Condition] = set()
    runs = [list(run) for _, run in itertools.groupby(column, lambda link: link.is_called)]
    if runs and not runs[0][0].is_called:
        del runs[0]  # These are fused with decoding, and have no number.
    for number, run in enumerate(runs):
        before: list[object] = [f"run {number}"]  # Each run of functions is seeded afresh.
        for link in run:
            before += [f"if {each.probability}" for each in link.conditions if each not in entered]
            entered.update(link.conditions)
            if link.slot is not None and not link.continues:
                yield link.slot, tuple(before)
                before.append(link.slot if link.slot in shared else link)


def _assign_slots(columns: list[list[Link]]) -> None:
    """Pair each link with one of an earlier column, trying the closest likeness first."""
    firsts: list[Link] = []  # The first link of each slot.
    tests: list[Callable[[Any, Any], bool]] = [operator.is_, _same_options, _same_kind]
    for column in columns:
        free = list(firsts)
        for alike, link in itertools.product(tests, column):
            if link.slot is None:
                match = next((each for each in free if alike(each.transform, link.transform)), None)
                if match is not None:
                    link.slot = match.slot
                    free.remove(match)
        for link in column:
            if link.slot is None:
                link.slot = len(firsts)
                firsts.append(link)


def _same_options(one: Any, other: Any) -> bool:
    return _same_kind(one, other) and _options(one) == _options(other)


def _same_kind(one: Any, other: Any) -> bool:
    return _kind(one) == _kind(other)


def _options(transform: Any) -> object:
    if isinstance(transform, functools.partial):
        return repr((transform.args, transform.keywords))
    return repr(getattr(transform, "__dict__", None))


def _kind(transform: Any) -> object:
    """What a transform has in common with a copy that has other options."""
    if isinstance(transform, functools.partial):
        return _kind(transform.func)
    if _known_class(transform) == "Lambda":
        return _kind(transform.lambd)
    if hasattr(transform, "__name__"):
        return getattr(transform, "__code__", None) or transform.__name__
    return type(transform).__name__, *map(_kind, _children(transform))


def _check_containers(mask: list[Link], image: list[Link], columns: str) -> None:
    """Refuse a shared transform that is inside a container whose draws cannot be lined up."""
    in_mask = _places(mask)
    for kind, (name, places) in _places(image).items():
        if kind in in_mask and not places & in_mask[kind][1]:
            raise UsageError(
                f"{name} would draw differently for {columns}, since it is among other transforms "
                "in a container such as RandomChoice. Move the transforms that only one column "
                "has out of that container, and into the column's list."
            )


def _places(links: list[Link]) -> dict[object, tuple[str, set[object]]]:
    """For each kind of transform, its name and what precedes it in its slot's stream."""
    found: dict[object, tuple[str, set[object]]] = {}

    def visit(transform: Any, place: tuple[object, ...]) -> None:
        name = name_of(transform)
        children = _children(transform)
        if not children:
            found.setdefault(_kind(transform), (name, set()))[1].add(place)
        for at, child in enumerate(children):
            earlier = children if name in _REORDERING else children[:at]
            visit(child, (*place, name, *map(_kind, earlier)))

    for link in links:
        visit(link.transform, (link.slot,))
    return found


def _children(transform: Any) -> list[Any]:
    """The transforms in a container that may draw."""
    children = getattr(transform, "transforms", ())
    listed = isinstance(children, list | tuple) or type(children).__name__ == "ModuleList"
    return [child for child in children if _may_draw(child)] if listed else []


def _may_draw(transform: Any) -> bool:
    """Whether a transform may draw from the seeded generators when it is called."""
    if isinstance(transform, BuiltIn):
        return transform._random
    name = _known_class(transform)
    return name in (None, "Lambda", "Compose") or _DRAWS.search(name or "") is not None


def _known_class(transform: Any) -> str | None:
    """The name of a transform's class, if that is torch's, torchvision's or a built-in one."""
    kind = type(transform)
    return (
        kind.__name__
        if kind.__module__.startswith(("torch.", "torchvision.", "forebay.transforms."))
        else None
    )
