"""List a source: its files, and the members of the archives that it names."""

import marshal
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from forebay._progress import Progress
from forebay.fetch.client import Session, find_remote
from forebay.fetch.tape import Tape
from forebay.storage import tars, zips
from forebay.storage.archives import LINK, Contents, suffix, tabulate, tar_codec
from forebay.storage.files import COMPRESSED_TAR, MEMBER_NUMBERS, TAR, File, Span
from forebay.storage.listing import Listing
from forebay.storage.sources import describe, list_sources

FORMAT = 1
ARCHIVES_AT_ONCE = 8


def list_files(
    sources: Sequence[str],
    extensions: tuple[str, ...] | None,
    storage_options: Mapping[str, Any] | None,
    session: Session,
) -> Listing:
    """List afresh. `sources` is the result of `storage.sources.absolute`.

    An archive that a source names gives its members, unless its ending is one of `extensions`.
    """

    def read_archives(archives: Sequence[File]) -> list[Contents]:
        if not archives:
            return []
        label = describe(sources)
        lease = session.cache.lease(label, bytes.fromhex("".join(each.id for each in archives)))
        pool = ThreadPoolExecutor(ARCHIVES_AT_ONCE)
        try:
            with Progress(f"Listing the members of {label}", "files") as progress:
                if len(archives) == 1:  # In this thread, where Ctrl-C stops it.
                    return [_contents(session, archives[0], progress)]
                return list(pool.map(lambda each: _contents(session, each, progress), archives))
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
            if lease is not None:
                lease.close()

    return list_sources(sources, extensions, storage_options or {}, find_remote, read_archives)


def _contents(session: Session, archive: File, progress: Progress) -> Contents:
    """Found once a machine for each version of an archive."""
    cache, entry = session.cache, f"{archive.id}-members{FORMAT}"
    if (known := cache.read(entry)) is None:
        with cache.filling(entry, archive.size):
            if (known := cache.read(entry)) is None:
                found = _read_contents(session, archive, progress)
                cache.write(entry, [marshal.dumps((found.names, found.table.tobytes()))])
                return found
    names, table = marshal.loads(known)
    return Contents(names, np.frombuffer(table, np.int64).reshape(-1, 1 + MEMBER_NUMBERS))


def _read_contents(session: Session, archive: File, progress: Progress) -> Contents:
    def read(start: int, stop: int) -> bytes:
        return session.read([Span(archive, start, stop)], keep=False)[0]

    def entries(tape: Tape) -> Iterator[tars.Entry]:
        for entry in tars.walk(tape.read, archive.url):
            progress.add(1)
            yield entry

    if suffix(archive.place, archive.key) == ".zip":
        return zips.read_directory(archive, read)
    kind = COMPRESSED_TAR if tar_codec(archive) else TAR
    with Tape(session, archive) as tape:
        found = tars.follow_links(entries(tape))
    session.check(archive)
    return tabulate(
        (each.name, (each.size, kind if each.link is None else LINK, each.start, 0, 0, 0))
        for each in found
    )
