"""Steps that turn what COCO and YOLO store into masks, boxes and labels."""

from collections.abc import Sequence, Set
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from forebay._errors import SampleError
from forebay.formats.base import Columns
from forebay.formats.coco.shapes import draw_shape
from forebay.samples.samples import Context, Loose, Ragged, Samples, items
from forebay.steps.annotations.boxes import MOST_FRACTION
from forebay.steps.step import SKIP_ADVICE, Step

MOST_MASK_BYTES = 4 << 30  # Of all the objects of one image.


@dataclass(frozen=True)
class AsRagged(Step):
    """Makes a batch hold these columns as lists of tensors."""

    names: tuple[str, ...]
    stored_name = "AsRagged"
    bulk = True
    reads = ()  # It changes no value.
    writes = ()

    def __repr__(self) -> str:
        return "objects()"

    def narrowed_to(self, wanted: Set[str]) -> Step:
        return self

    def __call__(self, samples: Samples, context: Context) -> Samples:
        columns = samples.columns("read_coco")
        return samples.with_columns({n: Ragged(columns[n]) for n in self.names if n in columns})


@dataclass(frozen=True)
class CocoMasks(Step):
    """Draws `masks`, one for each object, and `mask`, which has each pixel's label plus one."""

    writes: tuple[str, ...] = ("masks", "mask")
    stored_name = "CocoMasks"
    reads = ("segmentation", "labels", "iscrowd", "width", "height")

    def __repr__(self) -> str:
        return "masks()"

    def columns(self, before: list[str]) -> list[str]:
        return [*(name for name in before if name != "segmentation"), *self.writes]

    def narrowed_to(self, wanted: Set[str]) -> Step | None:
        writes = tuple(name for name in self.writes if name in wanted)
        return replace(self, writes=writes) if writes else None

    def untouched(self, samples: Samples) -> Samples:
        return samples.without(["segmentation"])

    def __call__(self, samples: Samples, context: Context) -> Samples:
        columns = samples.columns("read_coco")
        rows = list(zip(*(items(columns[name]) for name in self.reads), strict=True))

        def draw(at: int) -> tuple[Any, Any]:
            try:
                return self._drawn(*rows[at])
            except (ValueError, TypeError, OverflowError) as error:
                name = samples.origins.name(at)
                raise SampleError(
                    f"cannot draw an object of image {name}: {error}.\n{SKIP_ADVICE}"
                ) from None

        kept, drawn = samples.without(["segmentation"]).each(context, draw)
        made: Columns = {"masks": Ragged(m for m, _ in drawn), "mask": Loose(m for _, m in drawn)}
        return kept.with_columns({name: made[name] for name in self.writes})

    def _drawn(
        self, shapes: list[bytes], labels: Any, crowds: Any, width: int, height: int
    ) -> tuple[Any, Any]:
        if min(width, height) < 1 or max(len(shapes), 4) * width * height > MOST_MASK_BYTES:
            raise ValueError(f"its width and height are {width} and {height}")
        masks = np.zeros((len(shapes), height, width), np.uint8)
        for shape, mask in zip(shapes, masks, strict=True):
            draw_shape(shape, mask)
        if "mask" not in self.writes:
            return masks, None
        classes = np.zeros((height, width), np.min_scalar_type(labels.max(initial=0) + 1))
        for at in np.argsort(-crowds, stable=True):  # A crowd lies behind single objects.
            np.copyto(classes, int(labels[at]) + 1, where=masks[at].view(bool))
        return masks, classes


@dataclass(frozen=True)
class YoloLabels(Step):
    """Reads the attached text in `labels`. The boxes come as xyxy fractions of the image."""

    classes: tuple[str, ...] | None
    has_keypoints: bool  # If not, a longer line is a polygon.
    stored_name = "YoloLabels"
    reads = ("labels",)
    writes = ("boxes", "labels")

    def __repr__(self) -> str:
        return "objects()"

    @property
    def categories(self) -> dict[str, Sequence[Any]]:
        return {} if self.classes is None else {"labels": self.classes}

    def columns(self, before: list[str]) -> list[str]:
        return [*(name for name in before if name != "labels"), *self.writes]

    def __call__(self, samples: Samples, context: Context) -> Samples:
        spans = items(samples.columns("read_yolo")["labels"])
        texts = iter(context.session.read_samples([span for span in spans if span is not None]))
        contents = [b"" if span is None else next(texts) for span in spans]

        def parse(at: int) -> tuple[Any, Any]:
            objects = []
            lines = contents[at].decode("utf-8-sig", "replace").splitlines()
            for number, line in enumerate(lines, 1):
                try:
                    objects += [self._object(line.split())] if line.strip() else []
                except ValueError as error:
                    raise SampleError(
                        f"cannot read line {number} of {spans[at].file.url}, {line!r:.80}: "
                        f"{error}.\n{SKIP_ADVICE}"
                    ) from None
            rows = np.array(objects).reshape(-1, 5)
            return rows[:, 1:], rows[:, 0].astype(np.int64)

        kept, found = samples.without(["labels"]).each(context, parse)
        return kept.with_columns(
            {
                "boxes": Ragged(each for each, _ in found),
                "labels": Ragged(each for _, each in found),
            }
        )

    def _object(self, words: list[str]) -> tuple[float, ...]:
        """The label and the four corners."""
        shape = "it must be a class's number, then the centre's x and y, the width and the height"
        try:
            label, *values = map(float, words[:5] if self.has_keypoints else words)
        except ValueError:
            raise ValueError(f"{shape}, in UTF-8 with spaces between") from None
        if len(values) < 4 or len(values) % 2 or not label.is_integer() or label < 0:
            raise ValueError(shape)
        if self.classes is not None and label >= len(self.classes):
            raise ValueError(
                f"there is no class {label:g} among the {len(self.classes)} that are named. Add "
                "its name, or mend the line"
            )
        if not all(abs(value) <= MOST_FRACTION for value in values):
            raise ValueError("its values must be fractions of the image's width and height")
        if len(values) > 4:
            across = values[0::2]
            down = values[1::2]
            return label, min(across), min(down), max(across), max(down)
        x, y, width, height = values
        if min(width, height) < 0:
            raise ValueError("its width or height is negative")
        return label, x - width / 2, y - height / 2, x + width / 2, y + height / 2
