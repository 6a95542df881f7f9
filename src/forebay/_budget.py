"""How one loader's memory limit is divided. The shares add up to the whole limit."""

from typing import NamedTuple


class Budget(NamedTuple):
    """Bytes for each stage, for all of a dataset's parts. A stage may always hold one item."""

    opening: int  # Blocks that are being fetched and decoded.
    kept: int  # Open blocks that are kept for later batches.
    fetched: int  # Samples that are gathered or fetched ahead, and wait for their steps.
    ready: int  # Batches that are being made, or wait for training.

    @classmethod
    def of(cls, limit: int) -> "Budget":
        eighth = max(1, limit // 8)
        return cls(opening=eighth, kept=3 * eighth, fetched=2 * eighth, ready=2 * eighth)
