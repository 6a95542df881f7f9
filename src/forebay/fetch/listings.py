"""List a source: its files, and the members of the archives that it names."""

from collections.abc import Mapping, Sequence
from typing import Any

from forebay.fetch.client import Session, find_remote
from forebay.storage.listing import Listing
from forebay.storage.sources import list_sources


def list_files(
    sources: Sequence[str],
    extensions: tuple[str, ...] | None,
    storage_options: Mapping[str, Any] | None,
    session: Session,
) -> Listing:
    """List afresh. `sources` is the result of `storage.sources.absolute`."""
    return list_sources(sources, extensions, storage_options or {}, find_remote)
