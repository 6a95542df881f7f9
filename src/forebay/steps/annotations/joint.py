"""The step that calls one transform of albumentations or torchvision on an image and its labels."""

import importlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from forebay._errors import UsageError
from forebay._extras import require
from forebay.decoders.geometry import Pass
from forebay.formats.base import Columns
from forebay.samples.samples import Context, Loose, Ragged, Samples, items
from forebay.steps.annotations import boxes
from forebay.steps.decode.moves import note_name
from forebay.steps.decode.recipes import is_albumentations
from forebay.steps.functions import Caller, name_of
from forebay.steps.step import Step

Row = dict[str, Any]


@dataclass(frozen=True)
class Roles:
    """Which columns are what. `along` have an entry for each box, and may be stacks of masks."""

    images: tuple[str, ...]
    masks: tuple[str, ...]
    stacks: tuple[str, ...]  # Those with a mask for each object.
    boxes: str | None
    along: tuple[str, ...]
    stored_name = "Roles"

    @property
    def names(self) -> list[str]:
        own = [*self.images, *self.masks, *self.stacks, *filter(None, [self.boxes]), *self.along]
        return list(dict.fromkeys(own))


@dataclass(frozen=True)
class _JointCall:
    """Gives a transform one sample's columns in the form that its library expects."""

    function: Callable[..., Any]
    roles: Roles
    stored_name = "_JointCall"

    def __post_init__(self) -> None:
        vars(self)["__name__"] = name_of(self.function)

    def __call__(self, row: Row) -> Row:
        roles = self.roles
        call = self._albumentations if is_albumentations(self.function) else self._torchvision
        result, numbers = call(row)
        for name in row.keys() & roles.masks:
            result[name] = np.asarray(result[name], np.int64)
        if roles.boxes not in row:
            return result
        *_, height, width = result[roles.images[0]].shape
        corners = np.asarray(result[roles.boxes], np.float64).reshape(-1, 4)
        if len(corners) != len(numbers):
            raise UsageError(
                f"it gave {len(corners)} boxes and {len(numbers)} labels. A transform that drops "
                "boxes must drop their labels too."
            )
        single = boxes.moved(corners, [Pass.over((0, 0, width, height))]).astype(np.float32)
        inside = boxes.have_area(single)
        result[roles.boxes] = single[inside]
        for name in row.keys() & roles.along:
            entries: Any = result.get(name, row[name])
            if len(entries) == len(row[roles.boxes]):
                result[name] = boxes.entries_kept(entries, numbers[inside], len(entries))
            elif name in result:  # The transform has dropped masks with their boxes.
                result[name] = boxes.entries_kept(entries, inside, len(inside))
        return result

    def _albumentations(self, row: Row) -> tuple[Row, Any]:
        roles = self.roles
        image, *others = roles.images
        if unknown := set(others) - set(getattr(self.function, "additional_targets", ())):
            name = min(unknown)
            raise UsageError(
                f"if {name!r} is a mask, give augment {{{image!r}: None, {name!r}: fb.Mask()}}. If "
                f"it is an image, give the Compose additional_targets={{{name!r}: 'image'}}."
            )
        given = {name: _bands_last(row[name]) for name in others} | {
            "image": _bands_last(row[image])
        }
        masks = [name for name in (*roles.masks, *roles.stacks) if name in row]
        layers = [np.reshape(row[name], (-1, *row[name].shape[-2:])) for name in masks]
        stack: Any = _for_opencv(np.concatenate(layers)) if layers else ()
        if len(stack):
            given |= {"mask": stack[0]} if len(stack) == 1 else {"masks": stack}
        if roles.boxes in row:
            given |= self._boxes_for_albumentations(row[roles.boxes], row[image].shape)
        made = self.function(**given)
        result = {name: _bands_first(made[name]) for name in others}
        result[image] = _bands_first(made["image"])
        size = result[image].shape[-2:]
        made_masks = [made["mask"]] if len(stack) == 1 else made.get("masks", ())
        stack = np.reshape([np.asarray(each) for each in made_masks], (len(stack), *size))
        for name, part in zip(
            masks, np.split(stack, np.cumsum(list(map(len, layers)))), strict=False
        ):
            result[name] = part[0] if name in roles.masks else part.astype(row[name].dtype)
        if roles.boxes not in row:
            return result, None
        found = np.array(made["bboxes"], np.float64).reshape(-1, 5)
        format, normalized = _BOX_FORMATS[self._box_options.format]
        corners = boxes.as_corners(found[:, :4], format, False)
        result[roles.boxes] = boxes.scaled(corners, (1, 1), size[::-1]) if normalized else corners
        return result, found[:, 4].astype(np.intp)

    @property
    def _box_options(self) -> Any:
        processor = getattr(self.function, "processors", {}).get("bboxes")
        if processor is None:
            raise UsageError('give the Compose bbox_params=A.BboxParams("pascal_voc").')
        return processor.params

    def _boxes_for_albumentations(self, corners: Any, shape: Sequence[int]) -> Row:
        """A box's fifth value is its number, which tells the boxes that are left."""
        format, normalized = _BOX_FORMATS[self._box_options.format]
        values = corners.astype(np.float64)
        if normalized:
            values = boxes.scaled(values, (shape[-1], shape[-2]), (1, 1))
        if format != "xyxy":
            values[:, 2:] -= values[:, :2]
        if format == "cxcywh":
            values[:, :2] += values[:, 2:] / 2
        numbers = np.arange(len(values))
        fields = dict.fromkeys(self._box_options.label_fields or (), numbers.tolist())
        return {"bboxes": np.column_stack([values, numbers]), **fields}

    def _torchvision(self, row: Row) -> tuple[Row, Any]:
        roles = self.roles
        torch = require("torch", "torch", "augment")
        kinds = importlib.import_module("torchvision.tv_tensors")
        given = {name: kinds.Image(row[name]) for name in roles.images}
        given |= {
            name: kinds.Mask(row[name]) for name in row.keys() & {*roles.masks, *roles.stacks}
        }
        moved = list(given)
        labels = []
        if roles.boxes in row:
            size = tuple(row[roles.images[0]].shape[-2:])
            corners = row[roles.boxes]
            given[roles.boxes] = kinds.BoundingBoxes(corners, format="XYXY", canvas_size=size)
            # Each column of labels holds the boxes' numbers, which tell the boxes that are left.
            labels = [name for name in dict.fromkeys(["labels", *roles.along]) if name not in given]
            given |= {name: torch.arange(len(corners)) for name in labels}
        made = self.function(given)
        if not isinstance(made, Mapping):
            raise UsageError("it must return the dict that it is given, as torchvision's v2 does.")
        result = {name: _from_torchvision(made[name]) for name in moved}
        if roles.boxes not in row:
            return result, None
        format = made[roles.boxes].format.value.lower()
        result[roles.boxes] = boxes.as_corners(made[roles.boxes], format, False)
        return result, np.asarray(min((made[name] for name in labels), key=len), np.intp)


# For each of albumentations' formats, ours and whether it is in fractions of the image's sides.
_BOX_FORMATS = {
    "pascal_voc": ("xyxy", False),
    "albumentations": ("xyxy", True),
    "coco": ("xywh", False),
    "yolo": ("cxcywh", True),
}


@dataclass(frozen=True, eq=False, repr=False)
class Joint(Step):
    """Calls the function on each sample's image, masks and boxes together."""

    function: Callable[..., Any]
    roles: Roles
    salt: int
    caller: Caller = field(init=False)
    stored_name = "Joint"
    stage = "function"

    def __post_init__(self) -> None:
        module = type(self.function).__module__
        if not callable(self.function) or module == "torchvision.transforms.transforms":
            raise UsageError(
                "augment takes a transform of albumentations or of torchvision.transforms.v2, "
                f"not {self.function!r:.80}."
            )
        caller = Caller(_JointCall(self.function, self.roles), self.salt)
        vars(self).update(caller=caller, reads=self.roles.names, writes=self.roles.names)

    def __repr__(self) -> str:
        return f"augment({name_of(self.function)})"

    def __call__(self, samples: Samples, context: Context) -> Samples:
        columns = samples.columns("augment", self.roles.images)
        values = {name: items(columns[name]) for name in self.roles.names if name in columns}
        keys = samples.keys.tolist()

        def call(at: int) -> Row:
            row = {name: column[at] for name, column in values.items()}
            given = {name: value for name, value in row.items() if value is not None}
            made: Row = self.caller(given, keys[at], samples.origins.name(at), lambda made: made)
            return row | made

        with self.caller.session():
            kept, rows = samples.each(context, call)
        if not rows:
            return kept
        changed: Columns = {}
        for name in values:
            column = [row[name] for row in rows]
            stacked = name in (*self.roles.images, *self.roles.masks)
            has_all = all(each is not None for each in column)
            changed[name] = Loose(column) if stacked and has_all else Ragged(column)
        notes = {k: v for k, v in kept.notes.items() if k not in map(note_name, self.roles.images)}
        return replace(kept, values=kept.columns("augment") | changed, notes=notes)


def _bands_last(image: Any) -> Any:
    return np.ascontiguousarray(np.asarray(image).transpose(1, 2, 0))


def _bands_first(image: Any) -> Any:
    """A tensor has them first already."""
    return np.atleast_3d(image).transpose(2, 0, 1) if isinstance(image, np.ndarray) else image


def _for_opencv(masks: Any) -> Any:
    """OpenCV has no 64-bit integers, and does the most with bytes."""
    fits = not masks.size or 0 <= masks.min() <= masks.max() <= 255
    return masks.astype(np.uint8 if fits else np.int32)


def _from_torchvision(value: Any) -> Any:
    if hasattr(value, "getbands"):
        return _bands_first(np.array(value))
    return value if "bfloat" in str(value.dtype) else np.asarray(value)
