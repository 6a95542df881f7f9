"""The rule of `split`, and the step that guards a split by a column that a function may change."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from forebay._errors import UsageError
from forebay.blocks.selections.rule import Rule
from forebay.blocks.selections.values import Readers, Stages, Values, column_texts, text_of
from forebay.blocks.source import Outline
from forebay.order.hashing import Indices, Keys, derive, hash_each, uniform
from forebay.samples.samples import Context, Samples
from forebay.steps.step import Step
from forebay.storage.files import encode

HASHED_AT_ONCE = 1 << 16


@dataclass(frozen=True)
class Share:
    """One part of a split: the samples whose hash, between 0 and 1, is in `low:high`."""

    low: float
    high: float
    seed: int
    by: str | None
    earlier: int  # Splits by the same column and seed, whose draws this one must not repeat.
    stored_name = "Share"

    def __repr__(self) -> str:
        by = "" if self.by is None else f", by={self.by!r}"
        return f"split({self.low:g} to {self.high:g}, seed={self.seed}{by})"

    def holds(self, values: Sequence[str]) -> NDArray[np.bool_]:
        """Whether each of these values of `by` is in this part."""
        return self.inside(self.identities_of(values))

    def identities_of(self, values: Sequence[str]) -> Keys:
        hashes = [xxhash.xxh3_64_intdigest(encode(value)) for value in values]
        identities = np.array(hashes, np.uint64)
        for _ in range(self.earlier):
            identities = hash_each(identities, derive("again"))
        return identities

    def draws(self, identities: Keys) -> NDArray[np.float64]:
        return uniform(identities, derive("split", self.seed))

    def inside(self, identities: Keys) -> NDArray[np.bool_]:
        draws = self.draws(identities)
        return (self.low <= draws) & (draws < self.high)

    def goes_by(self, column: str | None, seed: int) -> bool:
        """A loose file's identity is its path, so those two count as one."""
        return self.seed == seed and (self.by == column or {self.by, column} == {None, "path"})


@dataclass(frozen=True, eq=False)
class Split(Rule):
    """Keeps one share. `steps` come before it, and may make the column that it goes by."""

    share: Share
    steps: tuple[Step, ...]

    def __repr__(self) -> str:
        return repr(self.share)

    def view(self) -> Values | None:
        if (by := self.share.by) is None:
            return None
        return self.memo.get("view", lambda: Values(self.whole, self.steps, "split").giving(by))

    def keep(self, addresses: Indices, readers: Readers) -> Indices:
        share = self.share
        if (view := self.view()) is not None:
            return addresses.compress(view.judged(self._verdicts, addresses, readers))
        chunks = np.split(addresses, range(HASHED_AT_ONCE, len(addresses), HASHED_AT_ONCE))
        kept = [each[share.inside(self.whole.identities(each, share.seed))] for each in chunks]
        return np.concatenate(kept)

    def mark(self, outline: Outline) -> None:
        if self.share.by is None:
            outline["needs_row_offset"] = outline["same_file"] & (outline["rows"] < 0)

    def went_by(self, column: str | None, seed: int) -> bool:
        return self.share.goes_by(column, seed)

    def starts_quickly(self) -> bool:
        return self.share.by is None and self.whole.is_counted()

    def _verdicts(self, stages: Stages) -> NDArray[np.bool_]:
        values, which = np.unique(stages.column(str(self.share.by), "split"), return_inverse=True)
        return self.share.holds(list(map(text_of, values.tolist())))[which]


@dataclass(frozen=True, eq=False)
class LeakCheck(Step):
    """Follows a split by a column that a function may change, and stops a sample of another part.

    Such a split goes by the stored column if the function leaves it alone in the samples that are
    tried. This step makes sure of the others.
    """

    share: Share
    stored_name = "LeakCheck"
    bulk = True
    writes = ()
    stands_for = 0

    def __repr__(self) -> str:
        return f"check({self.share.by!r})"

    @property
    def signature(self) -> str:
        return f"{self.share!r} after {self.share.earlier}"

    @property
    def reads(self) -> Sequence[str]:  # type: ignore[override]
        return [str(self.share.by)]

    def narrowed_to(self, wanted: Any) -> Step:
        return self

    def untouched(self, samples: Samples) -> Samples:
        return samples

    def __call__(self, samples: Samples, context: Context) -> Samples:
        by = str(self.share.by)
        texts = column_texts(samples, by)
        for at in np.flatnonzero(~self.share.holds([text or "" for text in texts])).tolist():
            if texts[at] is not None:
                raise UsageError(
                    f"split(by={by!r}) went by the stored column, but a map before it makes "
                    f"{by!r} {texts[at]} in {samples.origins.name(at)}, which belongs to another "
                    "part. Have the map write a column with a new name and split by that, or put "
                    "split before the map to go by the stored values."
                )
        return samples
