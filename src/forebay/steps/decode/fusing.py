"""Take a column's transforms apart: for the decoder, for a pass over the batch, and to floats."""

import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

from forebay.steps.decode.augment import Augment
from forebay.steps.decode.convert import Convert
from forebay.steps.decode.moves import followable
from forebay.steps.functions import name_of
from forebay.steps.step import Step
from forebay.transforms.augmentations import RandomErasing
from forebay.transforms.base import BuiltIn, PixelStep
from forebay.transforms.normalize import Normalize
from forebay.transforms.recognition import library_name, recognise


class Fusion(NamedTuple):
    """What became of a column's transforms from torchvision."""

    note: str  # For `Loader.stats()`.
    key: object  # It changes if the user changes them in a way that calls for a new plan.


def split_transforms(
    column: str, transforms: Sequence[Any], fuse: bool, alone: bool, followed: bool
) -> tuple[list[Any], list[Step], Fusion | None]:
    """The transforms that are left for `Decode`, and the steps that run the others after it.

    `alone` says that it is the only column. Several columns have to draw alike, which only `Decode`
    sees to. `followed` says that masks or boxes repeat its moves.
    """
    front = list(transforms)
    convert = None
    fusion = None
    if fuse and any(map(library_name, transforms)):
        found = recognise(transforms)
        if found.rest and found.names:
            front = [*found.on_bytes, *found.conversions, *found.rest]
        elif not found.rest:
            front = list(found.on_bytes)
            gives = "tensor" if found.gives == "array" else found.gives  # As the call would give.
            if gives != "pil":
                erasings = tuple(found.erasings)
                convert = Convert(
                    column, found.normalize, erasings, gives, found.channels_last, found.scales
                )
        fused = found.names[: len(found.names) - len(found.conversions) if found.rest else None]
        note = f"Fused for {column!r}: {', '.join(fused) or 'nothing'}."
        if found.rest:
            note += f" {_full_name(found.rest[0])} has no built-in equal there, and stopped that."
        key = [each if isinstance(each, BuiltIn) else id(each) for each in front], convert
        fusion = Fusion(note, key)
    convert = convert or _take_conversion(column, front)
    if followed:
        front = followable(column, front)
    tail: list[PixelStep] = []
    while alone and front and _may_follow_decoding(front):
        tail.insert(0, front.pop())
    steps = [Augment(column, tuple(tail)) if tail else None, convert]
    return front, [step for step in steps if step is not None], fusion


def _full_name(transform: Any) -> str:
    """With its library, if torchvision has another transform of the same name."""
    name = name_of(transform)
    library = type(transform).__module__.partition(".")[0]
    is_taken = hasattr(sys.modules.get("torchvision.transforms"), name)
    return f"{library}'s {name}" if is_taken and library != "torchvision" else name


def _may_follow_decoding(transforms: list[Any]) -> bool:
    last = transforms[-1]
    built_in = all(
        isinstance(each, BuiltIn) and not isinstance(each, Normalize) for each in transforms
    )
    return built_in and isinstance(last, PixelStep) and last._keeps_size


def _take_conversion(column: str, transforms: list[Any]) -> Convert | None:
    """Remove a last `Normalize` from the list, with any `RandomErasing` that follows it."""
    for at, transform in reversed(list(enumerate(transforms))):
        if isinstance(transform, Normalize):
            erasings = tuple(transforms[at + 1 :])
            del transforms[at:]
            return Convert(column, transform, erasings)
        if not isinstance(transform, RandomErasing):
            break
    return None
