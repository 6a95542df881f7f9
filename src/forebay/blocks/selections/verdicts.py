"""Which rows of each block a selection keeps, at one bit a row, and how ranks share that."""

import marshal
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray
from zlib_ng import zlib_ng

from forebay._errors import UsageError
from forebay.order.addresses import ROW_BITS, blocks_and_rows
from forebay.order.hashing import NO_INDICES, Indices
from forebay.ranks.board import Board
from forebay.ranks.work import count_parts, share_work

Bits = NDArray[np.uint8]
NOTE_BYTES = 4 << 20  # torch's store refuses a value of more than 8 MB.


class Verdicts:
    """The verdicts that are known so far. Of another rank's block, the count comes first."""

    def __init__(self, dropped: Any) -> None:
        self.counts: Indices = np.where(dropped, 0, -1)  # -1 until the block is judged.
        self.addresses = NO_INDICES  # Of the first samples, once they have been asked for by index.
        self.bits: dict[int, Bits] = {}
        # For a block that another rank has judged, what fetches its bits and its neighbours'.
        self.posted: dict[int, Callable[[], dict[int, Bits]]] = {}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"addresses": NO_INDICES, "posted": {}}

    def add(self, found: dict[int, Bits]) -> None:
        for block, bits in found.items():
            # If another thread has judged the block meanwhile, its verdicts stand.
            self.counts[block] = np.bitwise_count(self.bits.setdefault(block, bits)).sum()

    def members(self, blocks: Indices, counts: Indices) -> Indices:
        found = [
            np.unpackbits(self.bits[block]).view(bool).nonzero()[0][:count] + (block << ROW_BITS)
            for block, count in zip(blocks.tolist(), counts.tolist(), strict=True)
            if count
        ]
        return np.concatenate([NO_INDICES, *found])

    def check_not_empty(self, selection: object) -> None:
        if not self.counts.any():
            raise UsageError(f"{selection!r} leaves no samples.")

    def unjudged(self, blocks: Indices) -> Indices:
        return np.unique(blocks[self.counts[blocks] < 0])

    def without_bits(self, blocks: Indices) -> Indices:
        """Those of these counted blocks whose bits no rank has given, once the others' are here."""
        for block in blocks.tolist():
            if block not in self.bits and (fetch := self.posted.pop(block, None)) is not None:
                self.add(fetch())
        return np.array(
            [n for n in blocks.tolist() if self.counts[n] and n not in self.bits], np.int64
        )


def as_bits(blocks: Indices, kept: Indices) -> dict[int, Bits]:
    """`kept` has the addresses that are kept of these blocks. Both rise."""
    each = np.split(blocks_and_rows(kept)[1], np.searchsorted(kept, blocks[1:] << ROW_BITS))
    found = {}
    for block, rows in zip(blocks.tolist(), each, strict=False):
        mask = np.zeros(rows.max(initial=-1) + 1, bool)
        mask[rows] = True
        found[block] = np.packbits(mask)
    return found


class SharedJudging:
    """One pass over some blocks, of which each rank judges a part.

    A block of a table is in one part. A block of loose samples, which may be all of a dataset, has
    a slice in every part.
    """

    def __init__(self, board: Board, verdicts: Verdicts, posts_bits: bool) -> None:
        """Without `posts_bits`, ranks tell only counts, since judging again costs little."""
        self._board = board
        self._verdicts = verdicts
        self._posts_bits = posts_bits
        self.parts = count_parts(board)

    def run(
        self,
        task: str,
        whole: Callable[[int], Indices],
        sliced: Indices,
        judge: Callable[[int], dict[int, Bits]],
    ) -> None:
        """`whole` gives a part's blocks. `judge` adds their verdicts, and gives its slices'."""
        verdicts = self._verdicts
        slices: dict[int, dict[int, Bits]] = {}

        def do(part: int) -> bytes:
            slices[part] = judge(part)
            blocks = whole(part)
            self._post(f"{part}/slices", slices[part])
            if self._posts_bits:
                own = [block for block in blocks.tolist() if block in verdicts.bits]
                self._post(f"{part}/bits", {block: verdicts.bits[block] for block in own})
            return verdicts.counts[blocks].astype("<i8").tobytes()

        def is_needed(part: int) -> bool:
            lacks_slice = part not in slices and len(verdicts.unjudged(sliced)) > 0
            return lacks_slice or len(verdicts.unjudged(whole(part))) > 0

        def learn(part: int, note: bytes) -> None:
            blocks = whole(part)
            new = verdicts.counts[blocks] < 0
            if self._posts_bits:
                verdicts.posted |= dict.fromkeys(
                    blocks[new].tolist(), lambda: self._read(f"{part}/bits")
                )
            verdicts.counts[blocks[new]] = np.frombuffer(note, "<i8")[new]
            if len(sliced):
                slices[part] = self._read(f"{part}/slices")

        share_work(self._board, task, do, is_needed, learn)
        for block in verdicts.unjudged(sliced).tolist():
            pieces = [each[block] for each in slices.values() if block in each]
            if len(pieces) == self.parts:
                verdicts.add({block: _united(pieces)})

    def _post(self, name: str, found: dict[int, Bits]) -> None:
        data = zlib_ng.compress(marshal.dumps({n: bits.tobytes() for n, bits in found.items()}), 1)
        for number, start in enumerate(range(0, len(data) + 1, NOTE_BYTES)):
            self._board.post(f"{name}/{number}", data[start : start + NOTE_BYTES])

    def _read(self, name: str) -> dict[int, Bits]:
        """Nothing, if the store has gone."""
        notes: list[bytes] = []
        while not notes or len(notes[-1]) == NOTE_BYTES:
            if (note := self._board.read(f"{name}/{len(notes)}")) is None:
                return {}
            notes.append(note)
        found = marshal.loads(zlib_ng.decompress(b"".join(notes)))
        return {block: np.frombuffer(bits, np.uint8) for block, bits in found.items()}


def _united(pieces: list[Bits]) -> Bits:
    bits = np.zeros(max(map(len, pieces)), np.uint8)
    for piece in pieces:
        bits[: len(piece)] |= piece
    return bits
