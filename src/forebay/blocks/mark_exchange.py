"""Pass lanes' marks between the ranks of a job, through its process group and through the cache."""

import json
from collections.abc import Sequence
from functools import cached_property

import xxhash

from forebay.blocks.source import Source
from forebay.cache.cache import Cache
from forebay.order.marks import Mark
from forebay.ranks.board import find_board
from forebay.ranks.work import current_team
from forebay.storage.files import ID_BYTES, encode
from forebay.usercode.digests import digest_of

FORMAT = 1


class MarkExchange:
    """The marks of one order's lanes. `order` stands for its deal and its seed."""

    def __init__(self, source: Source, order: str, cache: Cache) -> None:
        team = current_team.get()
        self._board = team and find_board(f"marks/{team.loader}/{order}", team.peers)
        self._cache = cache
        self._source = source
        self._order = order

    def post(self, lane: int, marks: Sequence[Mark]) -> None:
        note = json.dumps(marks).encode()
        if self._board:
            self._board.post(str(lane), note)
        elif self._entries is not None:
            self._cache.discard(name := f"{self._entries}-{lane}")
            self._cache.write(name, [note], warn=False)

    def read(self, lane: int) -> list[Mark]:
        note = None
        if self._board:
            note = self._board.read(str(lane))
        elif self._entries is not None:
            note = self._cache.read(f"{self._entries}-{lane}")
        return [Mark(*fields) for fields in json.loads(note or b"[]")]

    @cached_property
    def _entries(self) -> str | None:
        """How their names in the cache begin. Any job may read them, so they name data and code."""
        source = self._source
        if not (tables := source.tables()):
            return None
        ids = b"".join(table.files.listing.cache_ids for table in tables)
        described = encode(f"{self._order} {source.stored_fingerprint()}")
        digest = xxhash.xxh3_128_hexdigest(ids + described + digest_of(source))
        return f"{ids[:ID_BYTES].hex()}-marks{FORMAT}-{digest}"
