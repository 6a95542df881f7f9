"""Find the folder that may name each file's class."""

import unicodedata
from collections import defaultdict
from collections.abc import Collection, Sequence
from functools import cache, partial

import numpy as np

from forebay.storage.listing.listing import Listing

# macOS stores an accent apart from its letter, and other systems store the two as one character.
composed = partial(unicodedata.normalize, "NFC")


def folder_paths(listing: Listing, classes: Sequence[str] | None = None) -> list[tuple[str, ...]]:
    """The folders above each file, outermost first.

    They are those under the file's own source, as in [train, extra], or under all the sources, as
    in [cats, dogs].
    """

    @cache  # One tuple for each folder, not for each file.
    def parts(folder: str) -> tuple[str, ...]:
        return tuple(part for part in composed(folder).split("/") if part not in ("", "."))

    skips = np.array(list(map(len, listing.folders)))[listing.origins].tolist()
    names = zip(listing.names, skips, strict=True)
    own = [parts(name[skip : name.rfind("/") + 1]) for name, skip in names]
    if all(own) or len(set(listing.folders)) == 1:
        return own
    outer = [parts(name[: name.rfind("/") + 1]) for name in listing.names]
    if classes is not None and set(tops(outer)) <= set(classes):
        return outer
    # Where every source holds mostly folders, the few files beside those are strays.
    loose = np.bincount(listing.origins, [not path for path in own])
    return outer if (2 * loose > np.bincount(listing.origins)).any() else own


def tops(paths: Collection[tuple[str, ...]]) -> list[str]:
    """The outermost folder of each path, or "" if it has none."""
    return [path[0] if path else "" for path in paths]


def unwrapped(
    paths: list[tuple[str, ...]], origins: Sequence[int], classes: Collection[str] = ()
) -> list[tuple[str, ...]]:
    """Drop the folders that wrap all of a source's classes, as `pets` does in `pets/cat`.

    A source's only folder is kept as a class if it holds no folders, if it is one of `classes`, or
    if going into it would leave the sources with no class in common.
    """
    sources = defaultdict[int, set[tuple[str, ...]]](set)
    for origin, path in set(zip(origins, paths, strict=True)):
        sources[origin].add(path)
    depths = {origin: _wrappers(own, classes) for origin, own in sources.items()}
    if not any(depths.values()):
        return paths
    inner = [set(tops([path[depths[origin] :] for path in own])) for origin, own in sources.items()]
    if not set.intersection(*inner) and len(set(tops(paths))) > 1:
        return paths
    return [path[depths[origin] :] for origin, path in zip(origins, paths, strict=True)]


def _wrappers(paths: set[tuple[str, ...]], classes: Collection[str]) -> int:
    """How many levels of folders wrap all of one source's paths."""
    depth = 0
    while depth + 1 < max(map(len, paths)):
        first, *others = set(tops([path[depth:] for path in paths]))
        if others or first in classes:
            break
        depth += 1
    return depth
