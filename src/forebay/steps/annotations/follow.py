"""The step that makes masks and boxes repeat the moves that `decode` has noted of their image."""

from collections.abc import Mapping, Set
from dataclasses import astuple, dataclass, replace
from typing import Any

import numpy as np

from forebay._errors import ForebayError, SampleError, UsageError
from forebay.formats.base import Column, Columns
from forebay.samples.samples import Context, Loose, Ragged, Samples, check_columns, items
from forebay.steps.annotations import boxes, masks
from forebay.steps.annotations.frames import Undecided, is_on_stored, made_by_function
from forebay.steps.decode.moves import Move, note_name
from forebay.steps.decode.tiles import is_fetched_by_tiles
from forebay.steps.step import SKIP_ADVICE, Step, name_value, never_skipped
from forebay.storage.files import Span
from forebay.transforms.annotations import Boxes, Mask


@dataclass(frozen=True)
class Follower:
    """A column of annotations: what the user says of it, and what earlier steps know."""

    kind: Mask | Boxes
    named: bool = True  # If not, it comes from an earlier step, and may have been dropped since.
    known_along: tuple[str, ...] = ()  # More columns with an entry for each box, if they are there.
    sized_by: tuple[str, ...] = ()  # The columns with the width and height that it was drawn on.
    stored_name = "Follower"

    @property
    def along(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys((*getattr(self.kind, "along", ()), *self.known_along)))


@dataclass(frozen=True, eq=False)
class Follow(Step):
    """Moves each follower as `image` has moved since that column last did.

    A reader's own one is `provisional`: it only stands annotations upright, and gives way to the
    user's. Selections do not wait for it, since that would mean decoding every image.
    """

    image: str | None
    followers: Mapping[str, Follower]
    provisional: bool = False
    own_move: bool = True  # Whether the image's last move is from the same call of `decode`.
    after_function: bool = False  # Whether a function has run since an earlier move.
    stored_name = "Follow"
    stands_for = 0
    follows_images = True

    def __repr__(self) -> str:
        return f"follow({', '.join(self.followers)})"

    @property
    def signature(self) -> object:
        """This is in the names of cache entries, so it holds no name of a class."""
        followers = [
            (name, each.kind.stored_name, astuple(each.kind), each.known_along, each.sized_by)
            for name, each in self.followers.items()
        ]
        return self.image, followers, self.provisional, self.own_move, self.after_function

    @property
    def changes(self) -> list[str]:
        along = [name for each in self.followers.values() for name in each.along]
        return list(dict.fromkeys([*self.followers, *(() if self.provisional else along)]))

    @property
    def reads(self) -> list[str]:  # type: ignore[override]
        return [*self.changes, *(name for one in self.followers.values() for name in one.sized_by)]

    @property
    def writes(self) -> list[str]:  # type: ignore[override]
        kinds = (each.kind for each in self.followers.values())
        gives_pixels = any(isinstance(kind, Boxes) and kind.normalized for kind in kinds)
        return [] if self.provisional and not gives_pixels else self.changes

    def columns(self, before: list[str]) -> list[str]:
        for name, each in self.followers.items():
            if each.named:
                check_columns("decode", [name, *getattr(each.kind, "along", ())], before)
        return before

    def narrowed_to(self, wanted: Set[str]) -> Step | None:
        if not self.writes and self.image not in wanted:
            return None
        kept = {}
        for name, each in self.followers.items():
            if isinstance(each.kind, Boxes):
                kind = replace(each.kind, along=[one for one in each.kind.along if one in wanted])
                known = () if self.provisional else tuple(set(each.known_along) & wanted)
                each = replace(each, kind=kind, known_along=tuple(sorted(known)))
            if name in wanted or each.along:
                kept[name] = each
        return replace(self, followers=kept) if kept else None

    def columns_needed(self, wanted: Set[str] | None) -> Set[str] | None:
        image = set() if self.image is None else {self.image}
        return None if wanted is None else wanted | set(self.reads) | image

    def untouched(self, samples: Samples) -> Samples:
        return samples.without(self.changes)

    def __call__(self, samples: Samples, context: Context) -> Samples:
        named = [name for name, each in self.followers.items() if each.named]
        columns = samples.columns("decode", named)
        values = {name: items(columns[name]) for name in self.reads if name in columns}
        present = {name: each for name, each in self.followers.items() if name in values}
        note = note_name(self.image or "")
        histories = samples.notes.get(note) or [None] * len(samples)

        def work(at: int) -> tuple[dict[str, Any], Any]:
            moves = [Move(*each) for each in histories[at] or ()]
            row = {name: column[at] for name, column in values.items()}
            # Masks go first, since dropping a box may drop one of them.
            for name, each in sorted(present.items(), key=lambda it: isinstance(it[1].kind, Boxes)):
                try:
                    if isinstance(each.kind, Mask):
                        row[name] = self._mask(name, each.kind, row[name], moves, context)
                    else:
                        row |= self._boxes(name, each, row, moves)
                except ForebayError:
                    raise
                except (Undecided, ValueError, TypeError) as error:
                    what = name_value(samples, name, at)
                    problem = f"cannot use {what}: {str(error).rstrip('.')}."
                    if isinstance(error, ValueError):
                        raise SampleError(f"{problem}\n{SKIP_ADVICE}") from error
                    raise never_skipped(problem) from None
            if moves:
                moves[-1] = moves[-1]._replace(moved=(*moves[-1].moved, *present))
            return row, tuple(map(tuple, moves))

        kept, done = samples.each(context, work)
        if not done:
            return kept
        changed: Columns = {
            name: self._column(name, [row[name] for row, _ in done], context)
            for name in self.changes
            if name in values
        }
        return kept.holding(kept.columns("decode") | changed).noting(
            {note: [moves for _, moves in done]}
        )

    def is_stack(self, name: str) -> bool:
        """Whether a sample has a mask for each object in this column."""
        listed = any(name in each.along for each in self.followers.values())
        return listed or getattr(self.followers[name].kind, "instances", False)

    def _column(self, name: str, values: list[Any], context: Context) -> Column:
        is_mask = name in self.followers and isinstance(self.followers[name].kind, Mask)
        if not is_mask or self.is_stack(name):
            return Ragged(values)
        shapes = {None if each is None else each.shape for each in values}
        if None in shapes:
            return Ragged(None if each is None else each.astype(np.int64) for each in values)
        if len(shapes) > 1:
            return Loose(each.astype(np.int64) for each in values)
        batch = context.allocate((len(values), *values[0].shape), np.dtype(np.int64))
        return np.stack(values, out=batch, casting="unsafe")

    def _pending(self, name: str, drawn_on: str | None, moves: list[Move]) -> list[Move]:
        """The moves that the column has yet to make."""
        made = max((at + 1 for at, move in enumerate(moves) if name in move.moved), default=0)
        return moves[max(made, len(moves) - self.own_move) if drawn_on == "decoded" else made :]

    def _is_unclear(self, drawn_on: str | None, moves: list[Move]) -> bool:
        """Whether a function may have drawn it on an image that has already been changed."""
        changed = not all(move.changes_nothing for move in moves[:-1])
        return self.after_function and self.own_move and changed and drawn_on is None

    def _mask(self, name: str, kind: Mask, value: Any, moves: list[Move], context: Context) -> Any:
        if value is None:
            return None
        is_stack = self.is_stack(name)
        mask = masks.open_mask(value, kind, is_stack, context.session.read_samples)
        moves = self._pending(name, kind.drawn_on, moves)
        if moves and kind.drawn_on is None:
            moves = self._since_size(mask.upright_size, moves)
        size = moves[0].upright_size if moves else mask.upright_size
        # A mask with an orientation of its own has been stood upright by it.
        drawn_on = "upright" if mask.orientation != 1 else kind.drawn_on
        if moves and is_on_stored(moves[0], mask.upright_size, drawn_on):
            mask.orientation = moves[0].orientation
        earlier = [step for move in moves[:-1] for step in move.passes()]
        plans = list(map(moves[-1].passes, range(len(moves[-1].plans)))) if moves else [[]]
        results = [masks.moved(mask, size, [*earlier, *passes], kind) for passes in plans]
        if not is_stack:
            results = [masks.one_band(each, not hasattr(value, "ndim")) for each in results]
        return np.stack(results) if moves and moves[-1].has_crops else results[0]

    def _since_size(self, size: tuple[int, int], moves: list[Move]) -> list[Move]:
        """A mask that has the size of a later image, and not the file's, was drawn on that."""
        first = moves[0]
        if size in (first.upright_size, (first.width, first.height)):
            if size == moves[-1].upright_size and self._is_unclear(None, moves):
                raise made_by_function()
            return moves
        seen = moves[: len(moves) - self.own_move] if self.after_function else []
        return moves[
            max((at + 1 for at, m in enumerate(seen) if m.result_size == size), default=0) :
        ]

    def _boxes(
        self, name: str, follower: Follower, row: Mapping[str, Any], moves: list[Move]
    ) -> dict[str, Any]:
        kind = follower.kind
        assert isinstance(kind, Boxes)
        corners = boxes.as_corners(row[name], kind.format, kind.normalized)
        everything = moves
        moves = self._pending(name, kind.drawn_on, moves)
        if any(move.has_crops for move in moves):
            raise UsageError(f"{name!r} cannot follow several crops. Leave crops= out.")
        if len(corners) and moves:
            if self._is_unclear(kind.drawn_on, moves):
                raise made_by_function()
            corners = self._on_upright(corners, follower, row, moves[0])
        elif len(corners) and kind.normalized:
            if not everything:
                raise UsageError(f"{name!r} is normalized, so decode its image with it.")
            corners = boxes.scaled(corners, (1, 1), everything[-1].result_size)
        if self.provisional:
            return {name: corners.astype(np.float32)}
        result = boxes.moved(corners, [step for move in moves for step in move.passes()])
        single = result.astype(np.float32)
        kept = boxes.have_area(single)
        found = {name: single[kept]}
        for other in (each for each in follower.along if each in row):
            try:
                found[other] = boxes.entries_kept(row[other], kept, len(kept))
            except ValueError as error:
                if other in kind.along:
                    raise ValueError(f"{other!r} goes along with it, but {error}") from None
        return found

    @staticmethod
    def _on_upright(
        corners: boxes.Corners, follower: Follower, row: Mapping[str, Any], move: Move
    ) -> boxes.Corners:
        """In the pixels of the image that the move begins with, once that is upright."""
        stated: Any = tuple(map(row.get, follower.sized_by))
        size = stated if stated and all(stated) else None
        on_stored = is_on_stored(move, size, follower.kind.drawn_on)
        frame = (move.width, move.height) if on_stored else move.upright_size
        corners = boxes.scaled(
            corners, (1, 1) if getattr(follower.kind, "normalized", 0) else size or frame, frame
        )
        return boxes.turned(corners, move) if on_stored else corners

    def spans_to_fetch(self, samples: Samples, context: Context) -> list[Span]:
        """The tiles of a large mask are the business of the `Decode` that knows the crops."""
        return [span for span in samples.spans(self.reads) if not is_fetched_by_tiles(span)]
