"""Find the messages of one Arrow file by their headers, leaving their bodies unread."""

import struct
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from forebay.fetch.access import Access
from forebay.formats.arrow.messages import (
    BATCH,
    MAGIC,
    MARKER,
    SCHEMA,
    Bytes,
    Extent,
    Malformed,
    Message,
    header_size,
    parse,
    parse_footer,
)
from forebay.formats.columns.schema import damaged, reading
from forebay.order.hashing import Indices
from forebay.storage.files import File, Span

EDGE_BYTES = 16 << 10  # This much of a file's start or end holds most schemas and footers.
REMEMBER_BYTES = 16 << 20  # A smaller local file is walked sooner than its offsets are stored.
HOPS = 24  # The fewest hops a scout gets, so that searching adds at most 5% of the file.
MOST_SCOUTS = 128
SMALL_BATCH = 32 << 10  # Smaller batches cost less to fetch than to hop over.
STRIDE = 1 << 20  # Such batches are fetched this much at a time.
HEADERS_AT_ONCE = 1024
MOST_PADDING = 64


class FileHead(NamedTuple):
    """What a file says before any of its batches is read."""

    schema: bytes  # The schema's message.
    # Only the file format, which has a footer, lists these.
    dictionaries: Sequence[Extent] = ()
    batches: list[Extent] | None = None


@dataclass(frozen=True, eq=False)
class ArrowOffsets:
    """Where everything in a file is."""

    schema: bytes
    has_footer: bool
    dictionaries: list[Message]
    batches: Indices  # Start, body, stop, rows and whether it is compressed, for each.
    nodes: Indices  # By batch and array: the length and the null count.
    buffers: Indices  # By batch and buffer: the offset in the body and the size.

    def pack(self) -> bytes:
        dictionaries = np.array([each[:8] for each in self.dictionaries], np.int64)
        counts = len(dictionaries), len(self.batches), self.nodes.shape[1], self.buffers.shape[1]
        arrays = map(np.ndarray.tobytes, (dictionaries, self.batches, self.nodes, self.buffers))
        numbers = struct.pack("5q", self.has_footer, *counts)
        return zlib.compress(b"".join([numbers, *arrays, self.schema]), 1)

    @classmethod
    def unpack(cls, packed: bytes) -> "ArrowOffsets":
        data = zlib.decompress(packed)
        has_footer, dictionaries, batches, nodes, buffers = struct.unpack_from("5q", data)
        arrays = []
        at = 40
        for shape in (dictionaries, 8), (batches, 5), (batches, nodes, 2), (batches, buffers, 2):
            arrays.append(np.ndarray(shape, np.int64, data, at))
            at += arrays[-1].nbytes
        messages = [Message(*each) for each in arrays[0].tolist()]
        return cls(data[at:], bool(has_footer), messages, *arrays[1:])


@contextmanager
def arrow_errors(file: File) -> Iterator[None]:
    try:
        with reading(file, "Arrow"):
            yield
    except Malformed as error:
        raise damaged(file, "Arrow", str(error)) from None


def needed(dictionaries: Sequence[Message]) -> list[Message]:
    """Those of these dictionary messages that no later one replaces."""
    replaced = {each.dictionary: each.start for each in dictionaries if not each.delta}
    return [each for each in dictionaries if each.start >= replaced.get(each.dictionary, 0)]


def hop(read: Callable[[int, int], Bytes], at: int, size: int) -> Iterator[Message]:
    """The messages of a stream of `size` bytes from `at` on. `read` takes a start and a stop."""
    while at < size and (length := header_size(read(at, min(at + 8, size)))):
        if at + length > size or (message := parse(read(at, at + length), at)).stop > size:
            raise Malformed(f"it ends within the message at byte {at:,}")
        if message.kind == SCHEMA and at:
            raise Malformed(f"a second stream starts at byte {at:,}")
        yield message
        at = message.stop
    if size - at > MOST_PADDING:  # Joined streams, or a hole. Stopping here would lose rows.
        raise Malformed(f"it goes on after its stream ends, at byte {at:,}")


class ArrowFile:
    """Reads the headers of one Arrow file, local or remote, to find its `ArrowOffsets`."""

    def __init__(self, file: File, access: Access) -> None:
        self.file = file
        self.access = access
        self._held: tuple[int, bytes] = 0, b""
        self._map = None
        if file.place.local:
            self._map = access.view(file.whole, sparse=True).data

    def read(self, start: int, stop: int) -> Bytes:
        """A few bytes. In a remote file, the bytes after them are fetched for the next call."""
        if self._map is not None:
            return self._map[start:stop]
        first, data = self._held
        if not first <= start <= stop <= first + len(data):
            self._held = first, data = start, self._fetch([start], max(stop - start, EDGE_BYTES))[0]
        return data[start - first : stop - first]

    def head(self) -> FileHead:
        size = self.file.size
        if size < 8:
            raise Malformed("it is empty" if not size else "it is too short")
        start = bytes(self.read(0, 8))
        if not start.startswith(MAGIC):
            if start.startswith(b"FEA1"):
                raise Malformed(
                    "it is in Feather's first version, which came before Arrow's format"
                )
            with suppress(Malformed, StopIteration):
                if (first := next(hop(self.read, 0, size))).kind == SCHEMA:
                    return FileHead(bytes(self.read(0, first.stop)))
            raise Malformed("it does not start with a schema")
        tail = self.read(max(0, size - EDGE_BYTES), size)
        length = int.from_bytes(tail[-10:-6], "little")
        if tail[-6:] != MAGIC or length > size - 18:
            raise Malformed("it has no footer")
        head = FileHead(*parse_footer(bytes(self.read(size - 10 - length, size - 10))))
        listed = [*head.dictionaries, *(head.batches or ())]
        if not all(0 < start < body <= stop <= size for start, body, stop in listed):
            raise Malformed("its footer is damaged")
        return head

    def first_rows(self, head: FileHead) -> Message | None:
        """The first batch that is not empty."""
        messages = hop(self.read, len(head.schema), self.file.size)
        if head.batches is not None:
            messages = (parse(self.read(start, body), start) for start, body, _ in head.batches)
        return next((message for message in messages if message.rows), None)

    def layout(self) -> ArrowOffsets:
        """Call this within `Access.unchanged`, since a local file is read through its map."""
        if self.file.place.local and self.file.size < REMEMBER_BYTES:
            return self._walk()
        packed = self.access.remember(self.file, "arrow-layout-1", lambda: self._walk().pack())
        return ArrowOffsets.unpack(packed)

    def _walk(self) -> ArrowOffsets:
        head = self.head()
        if head.batches is not None:
            messages = self._headers([*head.dictionaries, *head.batches])
        elif self._map is not None:
            messages = list(hop(self.read, len(head.schema), self.file.size))
        else:
            messages = self._scout(len(head.schema))
        batches = [message for message in messages if message.kind == BATCH]
        return ArrowOffsets(
            head.schema,
            head.batches is not None,
            [message for message in messages if message.kind != BATCH],
            np.array([batch[1:6] for batch in batches], np.int64).reshape(-1, 5),
            _stacked([batch.nodes for batch in batches]),
            _stacked([batch.buffers for batch in batches]),
        )

    def _headers(self, places: list[Extent]) -> list[Message]:
        found: list[Message] = []
        for at in range(0, len(places), HEADERS_AT_ONCE):
            spans = [Span(self.file, *place[:2]) for place in places[at : at + HEADERS_AT_ONCE]]
            if self._map is None:
                headers: Sequence[Bytes] = self.access.read(spans, keep=False)
            else:
                headers = [self._map[span.start : span.stop] for span in spans]
            found += map(parse, headers, (span.start for span in spans))
        if any(message[1:4] != place for message, place in zip(found, places, strict=True)):
            raise Malformed("its footer does not match its batches")
        return found

    def _scout(self, at: int) -> list[Message]:
        """Walk a remote stream, where each hop is a round trip.

        Scouts start further on, at whatever looks like a message, and hop in step with the walk.
        What they find counts only if the walk lands on it, so a false start does no harm.
        """
        size = self.file.size
        messages = list[Message]()
        found: dict[int, Message] = {}
        scouts: list[int] = []
        window = 0  # How much to read at each hop, once a batch has been seen.
        while True:
            if window and at not in found:
                starts = [at, *{start for start in scouts if at < start and start not in found}]
                pairs = zip(starts, self._fetch(starts, window), strict=True)
                reached = {start: _within(data, start, size, found) for start, data in pairs}
                scouts = [stop for start, stop in reached.items() if stop > start]
            # What is still unknown is a longer header, the end, or damage.
            if (message := found.pop(at, None) or next(hop(self.read, at, size), None)) is None:
                return messages
            messages.append(message)
            if message.rows and not window:
                window = STRIDE if message.stop - at < SMALL_BATCH else message.body - at + 64
                scouts = self._starts(message, window)
            at = message.stop

    def _starts(self, first: Message, window: int) -> list[int]:
        """Likely starts of messages, spread over the file after its first batch."""
        typical = first.stop - first.start
        rest = self.file.size - first.stop
        count = min(MOST_SCOUTS, rest // (HOPS * max(typical, window // 8)))
        guesses = [(first.stop + rest * at // count) // 8 * 8 for at in range(1, count)]
        mark = MARKER + struct.pack("<i", first.body - first.start - 8)
        starts = []
        # Half of the searches end in their first round. The rounds also bound the memory.
        step = min(typical // 16 * 8 + 8, STRIDE // 2)
        for _ in range(2 * typical // step + 1):
            places = [data.find(mark) for data in self._fetch(guesses, step)]
            pairs = list(zip(guesses, places, strict=True))
            starts += [guess + place for guess, place in pairs if place >= 0]
            if not (guesses := [guess + step for guess, place in pairs if place < 0]):
                break
        return starts

    def _fetch(self, starts: Sequence[int], size: int) -> list[bytes]:
        end = self.file.size
        spans = [Span(self.file, min(start, end), min(start + size, end)) for start in starts]
        return self.access.read(spans, keep=False)


def _stacked(parts: list[bytes]) -> Indices:
    """The pairs of numbers of each batch, or none if the batches differ in how many they have."""
    if len(set(map(len, parts))) != 1:  # View types have more buffers in some batches.
        return np.empty((len(parts), 0, 2), np.int64)
    return np.frombuffer(b"".join(parts), np.int64).reshape(len(parts), -1, 2)


def _within(data: bytes, start: int, size: int, found: dict[int, Message]) -> int:
    """Note the messages whose headers are in `data`, from its `start` on. Give the next's place."""

    def read(first: int, stop: int) -> Bytes:
        if stop > start + len(data):
            raise Malformed
        return data[first - start : stop - start]

    at = start
    with suppress(Malformed):
        for message in hop(read, start, size):
            found[at] = message
            at = message.stop
    return at
