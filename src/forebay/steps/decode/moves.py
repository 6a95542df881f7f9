"""What a `decode` did to an image's geometry, noted so that masks and boxes can do the same."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from forebay._errors import UsageError
from forebay.decoders.geometry import Pass
from forebay.decoders.picture import Picture
from forebay.steps.functions import name_of
from forebay.transforms import augmentations
from forebay.transforms.crops import Flip, Transform
from forebay.transforms.normalize import Normalize
from forebay.transforms.recognition import library_name

_KEEP_PLACES = (
    *(augmentations.ColorJitter, augmentations.GaussianBlur, augmentations.RandomErasing),
    *(augmentations.RandomGrayscale, augmentations.RandomSolarize, Normalize),
)
# torchvision's transforms that leave every pixel where it is.
_LIBRARY_KEEP_PLACES = {
    *("ColorJitter", "ConvertImageDtype", "GaussianBlur", "GaussianNoise", "Grayscale", "Identity"),
    *("JPEG", "Normalize", "PILToTensor", "RGB", "RandomAdjustSharpness", "RandomAutocontrast"),
    *("RandomChannelPermutation", "RandomEqualize", "RandomErasing", "RandomGrayscale"),
    *("RandomInvert", "RandomPhotometricDistort", "RandomPosterize", "RandomSolarize", "ToDtype"),
    *("ToImage", "ToPILImage", "ToPureTensor", "ToTensor"),
}
_CONTAINERS = ("Compose", "RandomApply", "RandomChoice", "RandomOrder", "OneOf", "SomeOf")


class Move(NamedTuple):
    """One decode of one image. A note holds it as plain tuples, which `cache` may store."""

    width: int  # As stored.
    height: int
    orientation: int
    plans: tuple[tuple[tuple[Any, ...], ...], ...]  # For each crop, the fields of its passes.
    has_crops: bool  # Whether the result has an axis of crops.
    moved: tuple[str, ...]  # The columns that have made this move.

    @property
    def upright_size(self) -> tuple[int, int]:
        return (self.height, self.width) if self.orientation > 4 else (self.width, self.height)

    @property
    def result_size(self) -> tuple[int, int]:
        return Pass(*self.plans[0][-1]).window[2:]

    @property
    def changes_nothing(self) -> bool:
        """Whether it only stands the image upright."""
        return self.plans == ((Pass.over((0, 0, *self.upright_size)),),)

    def passes(self, crop: int = 0) -> list[Pass]:
        return [Pass(*fields) for fields in self.plans[crop]]


def note_name(column: str) -> str:
    return f"moves of {column}"


def with_move(
    earlier: Any, picture: Picture, plans: list[list[Pass]], has_crops: bool, moved: Sequence[str]
) -> tuple[Any, ...]:
    """A sample's note, with one more move. A function may have put another image in its place."""
    plain = tuple(tuple(map(tuple, passes)) for passes in plans)
    move = Move(picture.width, picture.height, picture.orientation, plain, has_crops, tuple(moved))
    goes_on = earlier and Move(*earlier[-1]).result_size == move.upright_size
    return (*earlier, tuple(move)) if goes_on else (tuple(move),)


def followable(column: str, transforms: Sequence[Any]) -> list[Any]:
    """The same transforms, with each that moves pixels as one that tells how."""
    found = []
    for each in transforms:
        if isinstance(each, augmentations.RandomHorizontalFlip | augmentations.RandomVerticalFlip):
            found.append(Flip(p=each.p, vertical=type(each) is augmentations.RandomVerticalFlip))
        elif isinstance(each, Transform) or _keeps_places(each):
            found.append(each)
        else:
            raise UsageError(
                f"masks and boxes cannot follow {name_of(each)} on {column!r}, which may move its "
                "pixels in ways that only it knows. Give it to augment(), which passes it all "
                "the columns. If it changes only colours, call it in a map() after the decode."
            )
    return found


def _keeps_places(transform: Any) -> bool:
    kinds = type(transform).__mro__
    name = library_name(transform)
    if isinstance(transform, _KEEP_PLACES) or name in _LIBRARY_KEEP_PLACES:
        return True
    own = {kind.__name__ for kind in kinds if kind.__module__.startswith("albumentations.")}
    if {"ImageOnlyTransform", "ToTensorV2"} & own:
        return True
    is_known = name or kinds[0].__name__ in own or isinstance(transform, augmentations.RandomApply)
    if is_known and kinds[0].__name__ in _CONTAINERS:
        return all(map(_keeps_places, transform.transforms))
    return False
