"""`forebay warm`: put in the cache what a loader's first epoch would."""

import time
from collections.abc import Iterator
from functools import partial

from humanfriendly import format_size

from forebay._errors import ForebayError
from forebay._progress import Progress
from forebay.blocks.files import FileSource
from forebay.cache.contents import Contents
from forebay.cli.options import ReaderCall
from forebay.cli.output import Report, counted
from forebay.cli.walk import CHUNK_BYTES, Problem, source_of, walk
from forebay.fetch.client import Session
from forebay.samples.samples import Samples
from forebay.storage.files import Span

ANY_PIXELS = 1 << 62  # Nothing is decoded, so no image is too large.


def warm(wanted: ReaderCall) -> Report:
    started = time.monotonic()
    _, dataset = wanted.open(max_pixels=ANY_PIXELS)
    source = source_of(dataset)
    files = source.files
    loose = isinstance(source, FileSource)
    with Session() as session:
        files.read_through(session)
        listing = files.listing
        if listing.remote or listing.archives or not loose:
            total = len(listing) if loose else None
            with Progress(f"Warming {files}", "samples", total) as progress:
                for length, problems in walk(dataset, session, partial(_read, session)):
                    if problems:
                        raise problems[0].error
                    if session.cache.refused or session.counters()["bytes_not_cached"]:
                        raise ForebayError(
                            f"{files} does not fit in the cache at {session.settings.cache_dir}, "
                            f"whose limit is {format_size(session.cache.limit)}. What fitted is "
                            "kept. Raise FOREBAY_CACHE_LIMIT, or point FOREBAY_CACHE_DIR at a "
                            "larger disk that you can write to."
                        )
                    progress.add(length)
        return {
            "source": str(files),
            "files": len(listing),
            "bytes_fetched": session.counters()["bytes_fetched"],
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


def _read(session: Session, samples: Samples, needed: list[Span]) -> list[Problem]:
    spans = [span for span in needed if not span.file.place.local]
    length = max(1, CHUNK_BYTES // max((span.size + 1 for span in spans), default=1))
    for start in range(0, len(spans), length):
        if length > 1:
            session.read(spans[start : start + length])
        else:
            session.view(spans[start])  # This verifies it too, with no copy.
    return []
