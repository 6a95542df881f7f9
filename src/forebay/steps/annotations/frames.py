"""Tell which pixels an annotation was drawn on: the stored, the upright or later ones."""

from forebay.steps.decode.alignment import same_shape
from forebay.steps.decode.moves import Move


class Undecided(Exception):
    """An annotation has two readings. Its sample is sound, so it is never skipped."""


def is_on_stored(move: Move, size: tuple[int, int] | None, drawn_on: str | None) -> bool:
    """Whether it has to be turned as the image is. `size` is that of what it was drawn on."""
    stored = move.width, move.height
    frames = {"stored": stored, "upright": move.upright_size}
    if drawn_on in frames:
        frames = {drawn_on: frames[drawn_on]}
    if size is not None:
        equal = {name: frame for name, frame in frames.items() if frame == size}
        fitting = equal or {name: each for name, each in frames.items() if same_shape(size, each)}
        if not fitting:
            width, height = frames.popitem()[1]
            raise ValueError(
                f"it is for {size[0]} x {size[1]} pixels and the image has {width} x {height}. "
                "Check that the two belong together, and exif= and drawn_on= if one is turned"
            )
        frames = fitting
    if move.orientation != 1 and len(frames) > 1:
        raise Undecided(
            "EXIF turns the image, and nothing tells which way up it was annotated. Pass "
            'drawn_on="upright" if the tool showed it as a viewer does, or drawn_on="stored" if '
            "the tool ignored EXIF"
        )
    return move.orientation != 1 and "stored" in frames


def made_by_function() -> Undecided:
    return Undecided(
        "an earlier step has cropped, resized or flipped the image, and a function since then may "
        'have made it. Pass drawn_on="decoded" if it fits the image that the function was given, '
        'or drawn_on="upright" if it fits the file'
    )
