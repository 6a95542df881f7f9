"""`forebay warm`: put in the cache what a loader's first epoch would."""

import time
from collections.abc import Iterator
from contextlib import closing
from typing import Any

from humanfriendly import format_size

from forebay._errors import ForebayError
from forebay._progress import Progress
from forebay.blocks.files import FileSource
from forebay.cache.contents import Contents
from forebay.cli.options import ReaderCall
from forebay.cli.output import Report, counted
from forebay.cli.walk import CHUNK_BYTES, Chunk, Unreadable, source_of, walk
from forebay.fetch.client import Session

ANY_PIXELS = 1 << 62  # Nothing is decoded, so no image is too large.


def warm(wanted: ReaderCall) -> dict[str, Any]:
    started = time.monotonic()
    _, dataset = wanted.open(max_pixels=ANY_PIXELS)
    source = source_of(dataset)
    loose = isinstance(source, FileSource)
    with closing(Session()) as session:
        source.files.read_through(session)
        listing = source.files.listing
        if listing.remote or listing.archives or not loose:
            total = len(listing) if loose else None
            with Progress(f"Warming {source.files}", "samples", total) as progress:
                for done in walk(dataset, session, lambda chunk: _read(chunk, session)):
                    if isinstance(done, Unreadable):
                        raise done.error
                    if session.cache.refused or session.counters()["bytes_not_cached"]:
                        raise _no_room(str(source.files), session)
                    progress.add(done[0])
        fetched = session.counters()
        return {
            "source": str(source.files),
            "files": len(listing),
            "bytes_fetched": fetched["bytes_fetched"],
            "bytes_cached": Contents(session.settings).size_of(listing.cache_ids),
            "seconds": time.monotonic() - started,
        }


def lines(report: Report) -> Iterator[str]:
    what = f"{report['source']} ({counted(report['files'], 'file')})"
    if report["bytes_cached"]:
        yield (
            f"{what} has {format_size(report['bytes_cached'])} in the cache. Fetched "
            f"{format_size(report['bytes_fetched'])} in {report['seconds']:.1f} s."
        )
    else:
        yield f"{what} is read in place, and needs nothing in the cache."


def node_lines(report: Report) -> Iterator[str]:
    for node, own in report["nodes"].items():
        yield from (f"{node}: {line}" for line in lines(own))


def _read(chunk: Chunk, session: Session) -> None:
    spans = [span for span in chunk.spans if not span.file.place.local]
    length = max(1, CHUNK_BYTES // max((span.size + 1 for span in spans), default=1))
    for start in range(0, len(spans), length):
        session.read(spans[start : start + length])


def _no_room(source: str, session: Session) -> ForebayError:
    limit = format_size(session.cache.limit)
    return ForebayError(
        f"{source} does not fit in the cache at {session.settings.cache_dir}, whose limit is "
        f"{limit}. What fitted is kept. Raise FOREBAY_CACHE_LIMIT, or point FOREBAY_CACHE_DIR at "
        "a larger disk that you can write to."
    )
