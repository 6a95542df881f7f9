"""List a source: its files, and the members of the archives that it names."""

import marshal
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Literal

import numpy as np

from forebay._errors import FormatError
from forebay._progress import Progress
from forebay.cache.cache import Cache
from forebay.fetch.client import Session, find_remote
from forebay.fetch.tape import Tape
from forebay.fetch.tar_codecs import tar_codec
from forebay.storage.archives import tars, zips
from forebay.storage.archives.contents import LINK, ArchiveMembers, suffix, tabulate, without_links
from forebay.storage.archives.links import follow_links
from forebay.storage.files import COMPRESSED_TAR, MEMBER_NUMBERS, TAR, File, Place, Span, encode
from forebay.storage.listing.listing import Listing
from forebay.storage.listing.sources import describe, list_sources
from forebay.storage.local import find_local
from forebay.storage.shares import LINK_VERSION, link_error

# The kinds of entry that hold an archive's members. A zip with links needs WITH_LINKS, since a
# PLAIN entry may hold links that are not followed.
PLAIN = "members1"
WITH_LINKS = "members2"
# A zip with names that are not UTF-8 needs this kind. The others may hold such names cut in two.
OTHER_ENCODING = "members3"
OF_TAR = "members4"  # The other kinds may lack some of a tar's members.
ARCHIVES_AT_ONCE = 8


def list_files(
    sources: Sequence[str],
    extensions: tuple[str, ...] | None,
    storage_options: Mapping[str, Any] | None,
    session: Session,
    links: Literal["follow", "follow or skip", "skip"] = "follow",
) -> Listing:
    """List afresh. `sources` is the result of `storage.listing.sources.absolute`.

    An archive that a source names gives its members, unless its ending is one of `extensions`.
    A link among the files that leads out of its archive or share is an error. With
    `links="follow or skip"`, one in an archive is left out. "skip" also leaves out those of a zip
    and those to folders, as the listings in states of format 1 do.
    """

    def members(archives: Sequence[File]) -> list[ArchiveMembers]:
        if not archives:
            return []
        label = describe(sources)
        lease = session.cache.lease(label, bytes.fromhex("".join(each.id for each in archives)))
        pool = ThreadPoolExecutor(ARCHIVES_AT_ONCE)
        try:
            with Progress(f"Listing the members of {label}", "files") as progress:
                # A lone archive is read in this thread, where Ctrl-C stops it.
                each = map if len(archives) == 1 else pool.map
                found = list(each(lambda file: _contents(session, file, progress), archives))
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
            if lease is not None:
                lease.close()
        if links == "follow":
            return found
        return [without_links(contents, followed=links == "skip") for contents in found]

    listing = list_sources(sources, extensions, storage_options or {}, find_remote, members)
    if encode(LINK_VERSION) in listing.versions.buffer:
        for number, version in enumerate(listing.versions):
            if version == LINK_VERSION:
                raise link_error(listing.file(number).url)
    return listing


def files_named(place: Place, keys: Sequence[str]) -> list[File]:
    """The files that these keys name. Folders are not listed, and archives are not searched."""
    if place.local:
        pages = [found for key in keys for found in find_local(key, lambda *_: False)]
    else:
        pages = [(is_file, page) for _, is_file, page in find_remote(place, keys)]
    return [page.only_file(place) for is_file, page in pages if is_file and page]


def _contents(session: Session, archive: File, progress: Progress) -> ArchiveMembers:
    """An archive's members, which are read once a machine for each version of it."""
    cache = session.cache

    def make() -> ArchiveMembers:
        try:
            contents = _read_contents(session, archive, progress)
        except FormatError:
            session.check_encoding(archive)
            raise
        cache.discard(f"{archive.id}-{PLAIN}")
        packed = marshal.dumps((contents.names, contents.table.tobytes(), *contents.linked))
        cache.write(f"{archive.id}-{_kind(archive, contents)}", [packed])
        return contents

    claim = f"{archive.id}-members"
    return cache.find_or_make(claim, lambda: _recall(cache, archive), make, archive.size)


def _parse(stored: bytes) -> ArchiveMembers:
    names, table, *linked = marshal.loads(stored)
    numbers = np.frombuffer(table, np.int64).reshape(-1, 1 + MEMBER_NUMBERS)
    return ArchiveMembers(names, numbers, frozenset(linked))


def _kind(archive: File, contents: ArchiveMembers) -> str:
    if not _is_zip(archive):
        return OF_TAR
    if not zips.is_text(b"/".join(contents.names), "utf-8"):
        return OTHER_ENCODING
    return WITH_LINKS if _has_links(contents) or contents.linked else PLAIN


def _recall(cache: Cache, archive: File) -> ArchiveMembers | None:
    """The stored members, unless they are in a kind of entry that may have them wrong."""
    for kind in (OTHER_ENCODING, PLAIN, WITH_LINKS) if _is_zip(archive) else (OF_TAR,):
        contents = cache.read_as(f"{archive.id}-{kind}", _parse)
        if contents is not None and kind == _kind(archive, contents):
            return contents
    return None


def _is_zip(archive: File) -> bool:
    return suffix(archive.place, archive.key) == ".zip"


def _has_links(contents: ArchiveMembers) -> bool:
    return bool((contents.table[:, 1] == LINK).any())


def _read_contents(session: Session, archive: File, progress: Progress) -> ArchiveMembers:
    def read(ranges: Sequence[tuple[int, int]]) -> list[bytes]:
        return session.read([Span(archive, start, stop) for start, stop in ranges], keep=False)

    def entries(tape: Tape) -> Iterator[tars.TarEntry]:
        for entry in tars.walk(tape.read, archive.url):
            progress.add(1)
            yield entry

    if _is_zip(archive):
        return zips.read_directory(archive, read)
    kind = COMPRESSED_TAR if tar_codec(session, archive) else TAR
    with Tape(session, archive) as tape:
        found = tars.follow_links(entries(tape))
    session.check(archive)
    contents = tabulate(
        (each.name, (each.size, kind if each.link is None else LINK, each.start, 0, 0, 0))
        for each in found
    )
    last = {each.name: each.link for each in found}
    targets = {name: link for name, link in last.items() if link is not None}
    return follow_links(archive.url, contents, targets) if targets else contents
