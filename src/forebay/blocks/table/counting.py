"""Count a table's rows: only the files that are asked about, once a machine and once a job."""

from collections import deque
from collections.abc import Iterable, Sequence

import numpy as np
import xxhash

from forebay._progress import Progress
from forebay.blocks.table.opening import Block, BlockOpener
from forebay.fetch.threads import waiting
from forebay.order.addresses import known_ends
from forebay.order.hashing import Indices
from forebay.ranks.board import Board, find_board
from forebay.ranks.work import count_parts, current_team, place_in_lanes, share_work
from forebay.storage.files import encode, stated_version

# `len` reads no more than this: progress bars call it unasked.
QUICK_BYTES = 256 * 10**6
SKIM_FACTOR = 100  # How much quicker it is to hop between a local file's headers.
BLOCKS_AT_ONCE = 32
LEAST_SHARED_BYTES = 8 << 20  # Below this, counting alone is quicker than sharing the work.


class RowCounter:
    """Fills in a layout's counts: from the cache, from other ranks, or by reading."""

    def __init__(self, blocks: BlockOpener, source: str) -> None:
        self._blocks = blocks
        self._source = source
        self._format = blocks.format
        self._layout = blocks.layout
        self._access = blocks.access

    def total(self, quick: bool = False, lanes: Sequence[Indices] = ()) -> int:
        """Count all blocks. With `lanes`, each rank counts those that it is going to read."""
        if self._cost() > LEAST_SHARED_BYTES:
            self._recall()
        cost = self._cost()
        if quick and cost > QUICK_BYTES:
            raise TypeError(
                f"len() would have to read over {QUICK_BYTES // 10**6} MB of {self._source}. "
                "Call the dataset's count() first, which is remembered, or give the reader index=."
            )
        if cost > LEAST_SHARED_BYTES:
            team = current_team.get()
            if board := find_board(f"counts/{self._topic(lanes)}", team and team.peers):
                self._share(board, lanes)
        self._count(self._uncounted())
        return int(self._layout.rows.sum())

    def owners(self, parts: int, lanes: Sequence[Indices] = ()) -> Indices:
        """For each block, which of these parts of the work it is in."""
        layout = self._layout
        listing = self._format.listing
        places = np.zeros(len(layout.sizes))
        place_in_lanes(places, layout.sizes, lanes or [np.arange(len(places))])
        middles = (layout.firsts[:-1] + layout.firsts[1:]) // 2
        # Other files are counted a block at a time, by opening it.
        whole = layout.sequential | self._format.skims
        whole |= not listing.remote and listing.sizes * parts <= listing.total_size
        places = np.where(whole[layout.files], places[middles[layout.files]], places)
        return (places * parts).astype(np.int64)

    def of_blocks(self, blocks: Indices) -> Indices:
        layout = self._layout
        files, counts = np.unique(layout.files[blocks], return_counts=True)
        self._count_among(files[counts == np.diff(layout.firsts)[files]])
        if len(rest := blocks[layout.rows[blocks] < 0]):
            with Progress(f"Counting the rows of {self._source}", "blocks", len(rest)) as progress:
                self._open(rest.tolist(), progress)
        return layout.rows[blocks]

    def of_files(self, files: Indices) -> Indices:
        rows_of = self._layout.rows_of
        self._count(np.array([f for f in set(files.tolist()) if (rows_of(f) < 0).any()], np.int64))
        return np.array([rows_of(file).sum() for file in files.tolist()], np.int64)

    def ends(self, most: int) -> Indices:
        """Where the first blocks end: as many as hold `most` rows, or all."""
        rows = self._layout.rows
        more = 1
        while True:
            ends = known_ends(rows)
            known = len(ends)
            if known == len(rows) or (known and ends[-1] >= most):
                return ends
            if more > BLOCKS_AT_ONCE or self._format.skims:
                self._count_among(self._layout.files[known : known + more])
            else:
                self._open(range(known, min(known + more, len(rows))))
            more *= 2

    def _share(self, board: Board, lanes: Sequence[Indices]) -> None:
        """Count this rank's part, and take the others' from them. What is left, the caller does."""
        owners = self.owners(count_parts(board), lanes)
        unknown = self._uncounted()
        share_work(
            board,
            f"count {self._source}",
            lambda part: self.of_blocks(np.flatnonzero(owners == part)).astype("<i8").tobytes(),
            lambda part: bool((self._layout.rows[owners == part] < 0).any()),
            lambda part, note: self._learn(np.flatnonzero(owners == part).tolist(), note),
        )
        for file in np.setdiff1d(unknown, self._uncounted()).tolist():
            if not self._access.session.cache.has(entry := self._entry(file)):
                rows = self._layout.rows_of(file).astype("<i8").tobytes()
                self._access.session.cache.write(entry, [rows])

    def _topic(self, lanes: Sequence[Indices]) -> str:
        """The same on ranks that read the same versions of the same files in the same way."""
        listing = self._format.listing
        digest = xxhash.xxh3_128(listing.digest.encode())
        for file in listing.all_files():
            # A local file's id holds its inode, which its copy on another machine does not share.
            on_disk = file.place.local
            digest.update(encode(file.key + stated_version(file.version) if on_disk else file.id))
        digest.update(self._name(0).encode())
        for lane in lanes:
            digest.update(lane.tobytes() + b"|")
        return digest.hexdigest()

    def _recall(self) -> None:
        for file in self._uncounted().tolist():
            if (known := self._access.session.cache.read(self._entry(file))) is not None:
                self._learn(self._layout.blocks_of(file), known)

    def _learn(self, blocks: Iterable[int], counts: bytes) -> None:
        for block, rows in zip(blocks, np.frombuffer(counts, "<i8").tolist(), strict=True):
            self._layout.learn(block, rows, self._format)

    def _uncounted(self) -> Indices:
        """The files that have a block whose count is not known."""
        return np.unique(self._layout.files[self._layout.rows < 0])

    def _cost(self) -> int:
        """About how many bytes have to be read to finish the count."""
        listing = self._format.listing
        skims = self._format.skims and not listing.remote
        return int(listing.sizes[self._uncounted()].sum()) // (SKIM_FACTOR if skims else 1)

    def _entry(self, file: int) -> str:
        return f"{self._format.file(file).id}-{self._name(file)}"

    def _name(self, file: int) -> str:
        return f"counts1-{self._layout.key(file, self._format)}"

    def _count_among(self, files: Indices) -> None:
        self._count(np.intersect1d(self._uncounted(), files))

    def _count(self, files: Indices) -> None:
        if len(files):
            with Progress(f"Counting the rows of {self._source}", "files", len(files)) as progress:
                for _ in self._access.each(self._count_file, files.tolist()):
                    progress.add(1)

    def _count_file(self, file: int) -> None:
        def find() -> bytes:
            rows = self._format.count(file, self._access)
            if rows is None:
                self._open(self._layout.blocks_of(file))
            return np.array(self._layout.rows_of(file) if rows is None else rows, "<i8").tobytes()

        known = self._access.remember(self._format.file(file), self._name(file), find)
        self._learn(self._layout.blocks_of(file), known)

    def _open(self, blocks: Iterable[int], progress: Progress | None = None) -> None:
        opening = deque[Block]()

        def settle(most: int) -> None:
            while len(opening) > most:
                opening.popleft().result()
                if progress is not None:
                    progress.add(1)

        with waiting():
            for block in blocks:
                if self._layout.rows[block] < 0:
                    opening.append(self._blocks.open(block))
                    settle(BLOCKS_AT_ONCE)
            settle(0)
