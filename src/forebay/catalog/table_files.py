"""Which of a source's files are one table. Every table reader's listing passes through here.

Each rule first searches all the names at once, so ordinary folders cost no work for each file.
"""

import posixpath
import re
import zlib
from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from forebay._errors import FormatError
from forebay.catalog.files import Files
from forebay.catalog.lake_tables import refuse_lake_tables
from forebay.catalog.left_out import check_passed_over
from forebay.catalog.split_folders import HELD_OUT, TRAINING, SplitTablesError
from forebay.fetch.access import Access
from forebay.storage.compression import SUFFIXES
from forebay.storage.files import File, Span
from forebay.storage.listing.listing import Listing

_SPLIT = re.compile(
    rf"(?<![a-z=])({'|'.join((*TRAINING, *HELD_OUT))})(?:set|data)?(?![a-z])", re.IGNORECASE
)
_NUMBERING = re.compile(r"[\da-f]{8,}|\d+|-of-|\..*|[-_ ]")
_SHARD = re.compile(r"(.*?)(?<!\d)(\d+)[-_]of[-_](\d+)[^/]*", re.DOTALL)
_MAP_RESULT = re.compile(r"(^|/)cache-[\da-f]{16}\w*\.arrow$")
CHECKSUM_BYTES = 1 << 20  # Larger files that differ are too unlikely to have the same size.
_CODECS = (*SUFFIXES, ".snappy", ".lz4", ".br", ".brotli")


def table_files(files: Files, reader: str, access: Access) -> Listing:
    """The listing without leftovers and copies. Raises where the rest is not one whole table."""
    listing = files.listing
    if not listing.searches:  # How the files were found is not known, so they count as named.
        return _without_unfinished(listing) if reader == "read_parquet" else listing
    if all(search.kind == "file" for search in listing.searches):
        return listing
    refuse_lake_tables(listing)
    listing = _without_unfinished(listing)
    if files.extensions is not None:  # Other formats have an index that names their files.
        check_passed_over(listing, files)
        listing = _without_copies(_without_map_results(listing), access)
    _check_splits(listing)
    _check_exports(listing)
    return listing


def _found(listing: Listing) -> Iterator[tuple[int, int, str]]:
    """The number, origin and name of each file that was not named outright."""
    pairs = zip(listing.origins.tolist(), listing.names, strict=True)
    for number, (origin, name) in enumerate(pairs):
        if listing.searches[origin].kind != "file":
            yield number, origin, name


def _without(listing: Listing, numbers: list[int]) -> Listing:
    return listing.without(numbers) if numbers else listing


def _without_unfinished(listing: Listing) -> Listing:
    """Drop the failed attempts that Spark and Hadoop leave under `_temporary/`."""
    if b"_temporary/" not in listing.names.buffer:
        return listing
    unfinished = [
        number
        for number, (origin, name) in enumerate(zip(listing.origins, listing.names, strict=True))
        if "/_temporary/" in f"/{listing.under_source(name, origin)}"
    ]
    if len(unfinished) == len(listing):
        raise FormatError(f"{listing.file(0).url} is from a write that did not finish.")
    return _without(listing, unfinished)


def _without_map_results(listing: Listing) -> Listing:
    """Drop the results that Hugging Face's `map` and `filter` leave beside the rows they read."""
    if b"cache-" not in listing.names.buffer:
        return listing
    results = {number: name for number, _, name in _found(listing) if _MAP_RESULT.search(name)}
    others = [name for number, name in enumerate(listing.names) if number not in results]
    folders = {posixpath.dirname(name) for name in others} - _saved_folders(listing)
    return _without(
        listing, [number for number, name in results.items() if posixpath.dirname(name) in folders]
    )


def _saved_folders(listing: Listing) -> set[str]:
    """The folders from `save_to_disk`, whose state file says which files count."""
    if b"state.json" not in listing.names.buffer:
        return set()
    paths = map(posixpath.split, listing.names)
    return {folder for folder, name in paths if name == "state.json"}


def _without_copies(listing: Listing, access: Access) -> Listing:
    """Drop a compressed copy of another file, as `gunzip -k` leaves `a.csv.gz` beside `a.csv`."""
    counts = [listing.names.buffer.count(codec.encode()) for codec in _CODECS]
    if not any(counts) or sum(counts) == max(counts) == len(listing):
        return listing
    firsts: dict[tuple[int, str], int] = {}
    copies: dict[int, int] = {}
    for number, origin, name in _found(listing):
        plain = posixpath.splitext(name)[0] if name.endswith(_CODECS) else name
        first = firsts.setdefault((origin, plain), number)
        if not np.array_equal(listing.ids[first], listing.ids[number]):
            copies[number] = first

    def check(number: int) -> None:
        copy = listing.file(number)
        original = listing.file(copies[number])
        if not _is_gzip_of(copy, original, access):
            raise FormatError(
                f"{copy.url} may be a copy of {original.url}, or hold other rows. Choose one kind "
                "with a pattern such as folder/*.ext, or give a list of patterns to read both."
            )

    list(access.each(check, list(copies)))
    return _without(listing, list(copies))


def _is_gzip_of(copy: File, original: File, access: Access) -> bool:
    """Tell from the checksum and the size with which a gzip file ends."""
    trailer = access.read([Span(copy, max(0, copy.size - 8), copy.size)], keep=False)[0]
    if int.from_bytes(trailer[4:], "little") != original.size % 2**32:
        return False
    if original.size > CHECKSUM_BYTES:
        return True
    contents = access.read([original.whole], keep=False)[0]
    return int.from_bytes(trailer[:4], "little") == zlib.crc32(contents)


def _check_splits(listing: Listing) -> None:
    """Raise if a folder holds the files of several splits, such as train.csv and test.csv."""
    names = listing.names.buffer.lower()
    if sum(word.encode() in names for word in {word[:3] for word in TRAINING + HELD_OUT}) < 2:
        return
    in_folders = defaultdict[int, dict[str, int]](dict)
    for number, origin, name in _found(listing):
        if listing.searches[origin].kind == "folder":
            in_folders[origin][listing.under_source(name, origin)] = number
    for files in in_folders.values():
        splits = _splits(list(files))
        if len(splits) > 1:
            name, number = next(iter(files.items()))
            folder = listing.file(number).url.removesuffix(name)
            word = next((word for word in splits if word.lower() in TRAINING), min(splits))
            paths = splits[word]
            example = min(paths)
            if len(paths) > 1:
                example = posixpath.join(posixpath.dirname(example), f"*{word}*")
            main_split = folder + example
            raise SplitTablesError.of(
                f"{folder} holds the splits {', '.join(sorted(splits))}, which would be mixed.",
                main_split,
                main_split,
                f"ask for all with the pattern {folder}*.",
            )


def _splits(names: list[str]) -> dict[str, set[str]]:
    """The files or folders of each split, or nothing if the names are not those of splits.

    A few names such as `bullet_train` and `test_tube` among many others are not.
    """
    common = posixpath.commonprefix(names).rfind("/") + 1
    spellings: dict[str, str] = {}
    paths = defaultdict[str, set[str]](set)
    alike = defaultdict[str, set[str]](set)  # The splits whose names differ in nothing else.
    count = 0
    for name in names:
        if found := _SPLIT.search(name, common):
            word = spellings.setdefault(found[1][:3].lower(), found[1])
            rest = name[found.end() :].partition("/")[0]
            paths[word].add(name[: found.end()] + rest)
            alike[name[: found.start()] + _NUMBERING.sub("", rest)].add(word)
            count += 1
    is_split = 2 * count > len(names) or any(len(words) > 1 for words in alike.values())
    return paths if is_split else {}


def _check_exports(listing: Listing) -> None:
    """Shards named as `00003-of-00008` must be of one export, and in a folder all be there."""
    if b"-of-" not in listing.names.buffer and b"_of_" not in listing.names.buffer:
        return
    saved = _saved_folders(listing)
    exports = defaultdict[tuple[int, str], dict[int, dict[int, int]]](dict)
    for number, origin, name in _found(listing):
        if (shard := _SHARD.fullmatch(name)) and posixpath.dirname(name) not in saved:
            exports[origin, shard[1]].setdefault(int(shard[3]), {})[int(shard[2])] = number
    for (origin, _), by_total in exports.items():
        examples = [min(shards.values()) for shards in by_total.values()]
        if len(by_total) > 1:
            raise FormatError(
                f"{listing.file(examples[0]).url} and {listing.file(examples[1]).url} are shards "
                "of different exports, which may hold the same rows. Choose one with a pattern "
                "such as folder/*-of-00002*, or give a list of patterns to read both."
            )
        ((total, shards),) = by_total.items()
        if len(shards) < total and listing.searches[origin].kind == "folder":
            start = 1 if total in shards else 0
            missing = next(at for at in range(start, total + 1) if at not in shards)
            raise FormatError(
                f"{listing.file(examples[0]).url} is one of {total} shards, but only "
                f"{len(shards)} are there: number {missing} is missing. Copy the rest, or read "
                "those that are there with a pattern such as folder/*."
            )
