"""Add `decode`, `views` or `augment` to a dataset, which may change the decodes before it.

An earlier decode with no transform gives way to the new one. Other earlier decodes of the image
begin to note their moves if a mask or boxes have yet to follow them.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from forebay._errors import UsageError
from forebay.blocks.pipeline import Pipeline
from forebay.dataset.history import histories, with_changes
from forebay.steps.annotations.follow import Follow, Follower
from forebay.steps.annotations.joint import Joint, Roles
from forebay.steps.columns import Copies
from forebay.steps.decode.alignment import MASK_NAME
from forebay.steps.decode.decode import DEFAULTS, Decode, first_names
from forebay.steps.step import Step
from forebay.transforms.annotations import Boxes, Mask

_ONLY_MASK_NAME = re.compile("mask|seg", re.IGNORECASE)


def decoded(pipeline: Pipeline, given: Mapping[Any, Any], options: Mapping[str, Any]) -> Pipeline:
    named = {name: kind for name, kind in given.items() if isinstance(kind, Mask | Boxes)}
    transforms = {key: each for key, each in given.items() if key not in named}
    columns = first_names(transforms)
    image = _leader(columns or _decoded_columns(pipeline))
    pipeline, followers = _with_earlier_followers(pipeline, image, named, bool(columns))
    decode = None
    if columns or not followers:
        pipeline, options, saved = _without_plain_decodes(pipeline, columns, options)
        decode = Decode(transforms, **options).changed(stands_for=1 + saved)
    if not followers:
        return _then(pipeline, decode)
    pipeline, after_function = _noting_moves(pipeline, image, followers)
    if decode is not None:
        assert image is not None
        decode = decode.noting_moves(image, followers)
    follow = Follow(image, followers, False, decode is not None, after_function)
    return _then(pipeline, decode, follow)


def with_transform(steps: Sequence[Step], transform: Any) -> list[Step] | None:
    """With another transform in the last decode. None if there is no decode."""
    for at, step in reversed(list(enumerate(steps))):
        if isinstance(step, Decode):
            later = [
                replace(each, provisional=False) if isinstance(each, Follow) else each
                for each in steps[at + 1 :]
            ]
            return [*steps[:at], step.with_transform(transform), *later]
    return None


def viewed(pipeline: Pipeline, column: str, views: Mapping[str, Any], mode: Any) -> Pipeline:
    if not views or any(isinstance(each, Mask | Boxes) for each in views.values()):
        raise UsageError(
            'views needs names with transforms, as in views("image", big=fb.Resize(224)).'
        )
    pipeline, options, _ = _without_plain_decodes(pipeline, [column], DEFAULTS | {"mode": mode})
    decodes = [Decode({(name,): transform}, **options) for name, transform in views.items()]
    return _then(pipeline, Copies(column, tuple(views)), *decodes)


def augmented(pipeline: Pipeline, function: Callable[..., Any], columns: Any) -> Pipeline:
    kinds = dict(columns) if isinstance(columns, Mapping) else _kinds_by_name(pipeline, columns)
    images = tuple(name for name, kind in kinds.items() if kind is None)
    if not images or not all(isinstance(kind, Mask | Boxes | None) for kind in kinds.values()):
        raise UsageError(
            'augment needs the image and its annotations, as in ["image", "mask"] or {"image": '
            f'None, "boxes": fb.Boxes("xywh", along=["labels"])}}, not {columns!r:.80}.'
        )
    for name, kind in kinds.items():
        if isinstance(kind, Mask) and kind.fill:
            raise UsageError(
                f"augment cannot fill {name!r} with {kind.fill}, since the transform pads masks "
                f"itself. Write fb.Mask(), and give the transform fill_mask={kind.fill} in "
                f'albumentations, or fill={{tv_tensors.Mask: {kind.fill}, "others": 0}} in '
                "torchvision."
            )
    pipeline = decoded(pipeline, kinds, DEFAULTS)
    last = pipeline.steps[-1]
    followers = last.followers if isinstance(last, Follow) else {}
    masks = [name for name, each in followers.items() if isinstance(each.kind, Mask)]
    stacks = tuple(name for name in masks if isinstance(last, Follow) and last.is_stack(name))
    others = [name for name in followers if name not in masks]
    if len(others) > 1:
        raise UsageError(f"augment takes one column of boxes, not {' and '.join(others)}.")
    boxes = next(iter(others), None)
    plain = tuple(name for name in masks if name not in stacks)
    roles = Roles(images, plain, stacks, boxes, () if boxes is None else followers[boxes].along)
    return _then(pipeline, Joint(function, roles, pipeline.next_salt()))


def _kinds_by_name(pipeline: Pipeline, columns: Sequence[str]) -> dict[str, Any]:
    """The first column is the image. Beside boxes, those that are not masks have their labels."""
    image, *others = [columns] if isinstance(columns, str) else list(columns) or [""]
    steps = histories(pipeline)[0].steps
    earlier = {k: v.kind for s in steps if isinstance(s, Follow) for k, v in s.followers.items()}
    boxes = [n for n in others if isinstance(earlier.get(n), Boxes) or "box" in n.lower()]
    mask_name = _ONLY_MASK_NAME if boxes else MASK_NAME
    masks = [n for n in others if isinstance(earlier.get(n), Mask) or mask_name.search(n)]
    rest = [name for name in others if name not in (*boxes, *masks)]
    kinds = {image: None} | dict.fromkeys(masks, Mask()) | dict.fromkeys(boxes, Boxes(along=rest))
    return kinds if boxes else kinds | dict.fromkeys(rest)


def _then(pipeline: Pipeline, *steps: Step | None) -> Pipeline:
    return Pipeline(pipeline.source, (*pipeline.steps, *filter(None, steps)))


def _leader(columns: Sequence[str]) -> str | None:
    """The image that annotations follow."""
    return "image" if "image" in columns else next(iter(columns), None)


def _decoded_columns(pipeline: Pipeline) -> list[str]:
    """The last decoded come first."""
    steps = reversed(histories(pipeline)[0].steps)
    return [name for step in steps if isinstance(step, Decode) for name in step.writes]


def _is_opaque(step: Step) -> bool:
    """Whether it is a user's function, which may have changed any column."""
    return step.writes is None and not step.keeps_results


def _with_earlier_followers(
    pipeline: Pipeline, image: str | None, named: Mapping[str, Mask | Boxes], moves: bool
) -> tuple[Pipeline, dict[str, Follower]]:
    """The named followers, and if the image `moves` all that have followed it before."""
    followers = {name: Follower(kind) for name, kind in named.items()}
    changes: dict[int, Step | None] = {}
    lasts = [_last_follow(steps, image) for _, steps in histories(pipeline)]
    found = [last for last in lasts if last is not None]
    # The readers' own steps give way if they are alike, and nothing has seen their columns.
    replaces = len(found) == len(lasts) and all(
        earlier.provisional
        and earlier.followers == found[0][0].followers
        and not any(step.touches(name) for step in later for name in earlier.changes)
        for earlier, later in found
    )
    for earlier, later in found:
        is_known = not any(map(_is_opaque, later))
        for name, before in earlier.followers.items():
            if name in named:
                followers[name] = _renamed(name, before, named[name], replaces, is_known)
            elif is_known and (moves or replaces):
                followers[name] = _carried(before, replaces)
        if replaces:
            changes[id(earlier)] = None
            followers |= _in_one_frame({name: followers[name] for name in earlier.followers}, named)
        elif earlier.provisional:
            changes[id(earlier)] = replace(
                earlier, followers=_in_one_frame(earlier.followers, named)
            )
    return with_changes(pipeline, changes), followers


def _last_follow(steps: Sequence[Step], image: str | None) -> tuple[Follow, Sequence[Step]] | None:
    """The last step that followed the image, and the steps after it."""
    for at, step in reversed(list(enumerate(steps))):
        if isinstance(step, Follow) and step.image == image:
            return step, steps[at + 1 :]
    return None


def _carried(before: Follower, replaces: bool) -> Follower:
    """An earlier follower, for the form that its column is in now."""
    if replaces:
        return before
    if isinstance(before.kind, Mask):
        return Follower(replace(before.kind, colors=None, drawn_on=None), False)
    return Follower(Boxes(), False, before.along)


def _renamed(
    name: str, before: Follower, kind: Mask | Boxes, replaces: bool, is_known: bool
) -> Follower:
    """What the user says of a column now, with what the earlier follower knows of it."""
    carried = _carried(before, replaces)
    if isinstance(kind, Mask) and isinstance(carried.kind, Mask):
        return Follower(replace(kind, instances=kind.instances or carried.kind.instances))
    if not (isinstance(kind, Boxes) and isinstance(carried.kind, Boxes)):
        return Follower(kind)
    if is_known and (kind.format != "xyxy" or kind.normalized):
        raise UsageError(
            f"{name!r} already comes as xyxy in pixels, whatever its file holds. Leave format= and "
            "normalized= out."
        )
    if replaces:
        kind = replace(kind, format=carried.kind.format, normalized=carried.kind.normalized)
    return replace(carried, kind=kind, named=True)


def _in_one_frame(
    followers: Mapping[str, Follower], named: Mapping[str, Mask | Boxes]
) -> dict[str, Follower]:
    """A reader's annotations were all drawn on the pixels that the user names for any of them."""
    frames = {str(kind.drawn_on) for name, kind in named.items() if name in followers}
    if len(stated := frames & {"stored", "upright"}) != 1:
        return dict(followers)
    return {
        name: replace(each, kind=replace(each.kind, drawn_on=min(stated)))
        for name, each in followers.items()
    }


def _without_plain_decodes(
    pipeline: Pipeline, columns: Sequence[str], options: Mapping[str, Any]
) -> tuple[Pipeline, dict[str, Any], int]:
    """Leave out an earlier decode that only opens one of these columns, and take its options.

    It also gives the number of the pipeline's own steps that were left out.
    """
    merged = dict(options)
    before = len(pipeline.steps)
    for column in columns:
        found = [_plain_decode(steps, column) for _, steps in histories(pipeline)]
        plain = [each for each in found if each is not None]
        if len(plain) < len(found) or any(each.arguments != plain[0].arguments for each in plain):
            continue
        pipeline = with_changes(pipeline, dict.fromkeys(map(id, plain)))
        for name, value in plain[0].arguments.items():
            if value == DEFAULTS[name]:
                continue
            if name in ("mode", "exif") and len(columns) > 1:
                now = merged[name]
                by_column = now if isinstance(now, Mapping) else dict.fromkeys(columns, now)
                value = {**by_column, **(value if isinstance(value, Mapping) else {column: value})}
            merged[name] = value
    return pipeline, merged, before - len(pipeline.steps)


def _plain_decode(steps: Sequence[Step], column: str) -> Decode | None:
    """The last step to touch the column, if all it does is to open its files."""
    for step in reversed(steps):
        if isinstance(step, Follow) and step.image == column:
            return None
        if step.touches(column):
            if not isinstance(step, Decode) or step.arguments["layout"] != "CHW":
                return None
            return step if step.only_opens(column) else None
    return None


def _noting_moves(
    pipeline: Pipeline, image: str | None, followers: Mapping[str, Follower]
) -> tuple[Pipeline, bool]:
    """With every decode noting its moves that a follower has yet to make.

    It also tells whether a function has run since the first of those.
    """
    changes: dict[int, Step | None] = {}
    after_function = False
    for _, steps in histories(pipeline):
        pending = {name for name, each in followers.items() if each.kind.drawn_on != "decoded"}
        has_run = False
        for step in reversed(steps):
            if isinstance(step, Follow) and step.image == image:
                pending -= set(step.followers)
            elif isinstance(step, Decode) and image in step.writes and pending:
                assert image is not None
                changes[id(step)] = step.noting_moves(image, followers)
                pending -= set(step.writes)
                after_function |= has_run
            has_run |= _is_opaque(step)
    return with_changes(pipeline, changes), after_function
