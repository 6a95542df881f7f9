"""What the code for archives' members needs of the `Session` that calls it."""

from collections.abc import Sequence
from typing import Protocol

from forebay._mapping import Buffer
from forebay._settings import Settings
from forebay.cache.cache import Cache
from forebay.storage.files import Span


class SpanSource(Protocol):
    """A `Session`, under a name that can be imported without a circle."""

    settings: Settings

    @property
    def cache(self) -> Cache: ...

    def read(self, spans: Sequence[Span], keep: bool = True) -> list[bytes]: ...

    def view(self, span: Span) -> Buffer: ...
