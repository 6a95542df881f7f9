"""Open a table's blocks on a pool of threads, each decoded once a machine."""

import sys
import threading
from collections import deque
from collections.abc import Callable, Iterator, Set
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any
from weakref import WeakValueDictionary

from forebay._errors import ForebayError, FormatError
from forebay._kept import MOST_KEPT
from forebay._machine import usable_cpus
from forebay.cache.cache import is_mapped
from forebay.cache.entries import Parts
from forebay.fetch.access import Access
from forebay.fetch.threads import THREADS, shared_pool, waiting, working
from forebay.formats.base import Decoded, Format, Rows
from forebay.formats.columns import packed
from forebay.formats.columns.recoding import Recoding
from forebay.formats.layout import BlockLayout
from forebay.samples.samples import Origin
from forebay.storage.files import File

MOST_OPENING_BYTES = 256 << 20
MOST_STREAMS = 128  # Sequential files that are kept where their last block ended.
LARGE_BLOCK = 4 << 20  # After such a block a thread gives its heap back, in a millisecond.
TINY_FILE = 16 << 10  # Such a file is decoded sooner than it is handed to another thread.
IDLE_S = 2.0  # A thread ends after it has been idle for this long.

_thread = threading.local()


class Block(Future[Rows]):
    """A block's rows, once read. They are freed with the last reference to this object."""

    def __init__(self, number: int, file: File, size: int) -> None:
        super().__init__()
        self.number = number
        self.file = file
        self.size = size  # About how many bytes it takes when open.
        self.private = 0  # The bytes of it that are not known to be a map of a file.
        self.begun = False
        self.failed = False


class _Room:
    """Bounds the bytes that are being opened for all the tables of one session."""

    def __init__(self, most: int) -> None:
        self.most = most
        self._used = 0
        self._freed = threading.Condition()

    @contextmanager
    def taking(self, size: int) -> Iterator[None]:
        with self._freed:
            self._freed.wait_for(lambda: self._used < self.most)
            self._used += size
        try:
            yield
        finally:
            with self._freed:
                self._used -= size
                self._freed.notify_all()


class BlockOpener:
    """Opens a table's blocks on its own threads, those that are needed soon first."""

    def __init__(
        self,
        format: Format,
        layout: BlockLayout,
        access: Access,
        columns: Set[str] | None,
        recoding: Recoding | None,
    ) -> None:
        self.format = format
        self.layout = layout
        self.access = access
        self.columns = columns
        self.recoding = recoding
        self.users: set[int] = set()
        self.hits = 0
        self._prefixes: dict[int, tuple[File, str]] = {}
        self._most_bytes = min(MOST_OPENING_BYTES, access.session.budget.opening)
        self._room = access.session.memo.get("room", lambda: _Room(self._most_bytes))
        self._open: WeakValueDictionary[int, Block] = WeakValueDictionary()
        self._changed = threading.Condition()
        self._soon = deque[int]()
        self._later = deque[int]()
        self._chains: dict[int, deque[int]] = {}  # The waiting blocks of each file read in turn.
        self._streams: dict[int, tuple[int, bool, Iterator[Any]]] = {}
        self._threads: set[threading.Thread] = set()
        self._most_threads = THREADS if format.listing.remote else 2 * usable_cpus()
        self._idle = self._opening_bytes = 0
        self._closed = False

    def open(self, number: int, soon: bool = True) -> Block:
        if (block := self._open.get(number)) is not None and block.begun and not block.failed:
            return block  # Every run of batches asks again, so this takes no lock.
        with self._changed:
            block = self._open.get(number)
            fresh = block is None or block.failed
            if block is None or fresh:
                file, _ = self._file(self.layout.locate(number)[0])
                block = self._open[number] = Block(number, file, int(self.layout.sizes[number]))
            if self._closed and not block.begun:
                block.begun = block.failed = True
                block.set_exception(ForebayError("the loader has been closed."))
            elif fresh or (soon and not block.begun):
                (self._soon if soon else self._later).append(number)
                self._wake()
            return block

    def release(self, user: object) -> None:
        """Once its last user has called this, it stops its threads."""
        self.users.discard(id(user))
        if self.users:
            return
        with self._changed:
            self._closed = True
            threads = list(self._threads)
            numbers = list(self._open)
            self._changed.notify_all()
        for number in numbers:
            self.open(number)  # Fails those that have not begun, so that nothing waits for them.
        for thread in threads:
            if thread is not threading.current_thread():
                thread.join(IDLE_S / len(threads))

    def origin(self, block: int) -> Origin:
        file, at = self.layout.locate(block)
        stored, prefix = self._file(file)
        several = len(self.layout.blocks_of(file)) > 1
        return Origin(f"block {at} of {stored.url}" if several else stored.url, f"{prefix}-{at}")

    def _file(self, number: int) -> tuple[File, str]:
        """The file, and how the names of its blocks in the cache begin."""
        if (known := self._prefixes.get(number)) is None:
            if len(self._prefixes) > MOST_KEPT:
                self._prefixes.clear()
            file = self.format.file(number)
            key = self.layout.key(number, self.format)
            known = self._prefixes[number] = file, f"{file.id}-rows{packed.FORMAT}-{key}"
        return known

    def _wake(self) -> None:
        if self._idle:
            self._idle -= 1
            self._changed.notify()
        elif len(self._threads) < self._most_threads:
            thread = threading.Thread(target=self._work, name="forebay-blocks", daemon=True)
            self._threads.add(thread)
            thread.start()

    def _work(self) -> None:
        # All tables decode on one thread a CPU. More would retain memory, and fight for the GIL.
        _thread.decoders = shared_pool("forebay-decode", usable_cpus())
        while (block := self._next()) is not None:
            size = block.size
            file = self.layout.locate(block.number)[0]
            while block is not None:
                with self._room.taking(size):
                    self._fill(block)
                block = self._next_in_chain(file)
            with self._changed:
                self._opening_bytes -= size

    def _next(self) -> Block | None:
        with self._changed:
            while not self._closed:
                queue = self._soon or self._later
                if queue and self._opening_bytes < self._most_bytes:
                    block = self._open.get(number := queue.popleft())
                    if block is None or block.begun:
                        continue
                    file = self.layout.locate(number)[0]
                    if file in self._chains:
                        self._chains[file].append(number)
                        continue
                    if self.layout.sequential[file]:
                        self._chains[file] = deque()
                    block.begun = True
                    self._opening_bytes += block.size
                    if self._soon or self._later:
                        self._wake()
                    return block
                self._idle += 1
                if not self._changed.wait(IDLE_S):
                    self._idle = max(0, self._idle - 1)
                    # Work may have come just as the wait ended, and no other thread been woken.
                    if not (self._soon or self._later) or self._opening_bytes >= self._most_bytes:
                        break
            self._threads.discard(threading.current_thread())
            return None

    def _next_in_chain(self, file: int) -> Block | None:
        """The waiting block that is nearest ahead, since going back may mean starting again."""
        with self._changed:
            chain = self._chains.get(file)
            at = self._streams.get(file, (0,))[0]
            here = int(self.layout.firsts[file]) + at
            while chain and not self._closed:
                chain.remove(number := min(chain, key=lambda n: (n < here, n)))
                if (block := self._open.get(number)) is not None and not block.begun:
                    block.begun = True
                    return block
            self._chains.pop(file, None)
            return None

    def _fill(self, block: Block) -> None:
        try:
            with working():
                rows = self._load(block)
            self.layout.learn(block.number, len(rows), self.format)
            if block.size > LARGE_BLOCK and self.format.listing.remote:
                _release_heap()
        except Exception as error:
            if not isinstance(error, ForebayError):
                cause = error
                error = FormatError(f"cannot read {block.file.url}: {error!r}")
                error.__cause__ = cause
            block.failed = True
            block.set_exception(error)
        else:
            block.set_result(rows)

    def _load(self, block: Block) -> Rows:
        file, at = self.layout.locate(block.number)
        stored, prefix = self._file(file)
        decoded = []

        def pack(table: Decoded) -> Parts:
            with self.access.unchanged(stored):
                return packed.pack(table if self.recoding is None else self.recoding(table))

        def decode_in_turn(decode: Callable[[], Decoded]) -> Parts:
            if self._closed:
                raise ForebayError("the loader has been closed.")
            return pack(decode())

        def fill() -> Parts | None:
            with self.access.unchanged(stored):
                found = self._decode(file, at)
            decoded.append(found if isinstance(found, Rows) else None)
            if isinstance(found, Rows):  # A view of stored bytes is not kept in the cache.
                return None
            if not callable(found):
                return pack(found)
            if stored.size < TINY_FILE:
                return pack(found())
            decoders: ThreadPoolExecutor = _thread.decoders
            with waiting():
                return decoders.submit(decode_in_turn, found).result()

        entry = f"{prefix}-{at}{self.format.revision(stored, at)}"
        entry += "" if self.recoding is None else self.recoding.suffix
        buffer = self.access.session.cache.get_or_fill(entry, fill, block.size, waiting)
        self.hits += not decoded
        if buffer is None:
            (rows,) = decoded
            assert rows is not None
            block.private = 0 if rows.mapped or stored.place.local else rows.nbytes
            return rows
        block.private = 0 if is_mapped(buffer) else len(buffer)
        return packed.PackedRows(buffer)

    def _decode(self, file: int, wanted: int) -> Any:
        at, decodes, stream = self._streams.pop(file, (-1, False, iter(())))
        # What has to be decompressed from its start is better read on than started again.
        if at != wanted and not (decodes and at < wanted):
            at = wanted
            stream = self.format.blocks(file, wanted, self.access)
        for _ in range(wanted - at):
            next(stream)
        found = next(stream)
        if self.layout.sequential[file] and wanted + 1 < len(self.layout.blocks_of(file)):
            with self._changed:
                self._streams[file] = wanted + 1, not isinstance(found, Rows), stream
                if len(self._streams) > MOST_STREAMS:
                    del self._streams[next(iter(self._streams))]
        return found


def _release_heap() -> None:
    if (arrow := sys.modules.get("pyarrow")) and hasattr(arrow, "default_memory_pool"):
        arrow.default_memory_pool().release_unused()
