"""Refuse a source that would be read without files or classes that look like part of it."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property

from forebay._errors import ForebayError, SourceError
from forebay.catalog.class_folders import composed
from forebay.catalog.files import Files
from forebay.catalog.labels import Labelling, Labels
from forebay.order.hashing import Indices
from forebay.storage.archives.contents import ARCHIVES
from forebay.storage.listing.listing import Listing
from forebay.storage.listing.searches import UNDECODABLE_PHOTOS, WRAPPING

# Archives beside the files are opened to see whether they hold more, where that is quick.
ARCHIVES_OPENED = 16
LARGEST_OPENED = 256 << 20
_ROTATED = re.compile(r"\.\d\d?(\.[a-z]\w*)?$")  # As in `log.jsonl.1`, which is no copy of the log.
_NUMBER = re.compile(r"\d+")


def checked_labels(labelling: Labelling, files: Files) -> Labels | None:
    """The labels of files that are a sample each. Raises if a photo or a class is left out."""
    check_passed_over(files.listing, files)
    labels = labelling.find(files.listing, files)
    if labels is not None and labelling.classes is None:
        check_class_folders(files.listing, labels.of_files, labels.classes)
    return labels


def check_passed_over(listing: Listing, files: Files) -> None:
    """Raise for a file that was not taken and looks like data, unless a copy of it was taken."""
    pairs = zip(listing.places, listing.searches, strict=False)
    suspects = sorted((key, place.url(key)) for place, search in pairs for key in search.suspects)
    endings = files.extensions or ()
    taken = _TakenFiles(listing)
    opened = 0
    for key, url in suspects:
        folder, name = posixpath.split(key)
        unwrapped = WRAPPING.sub("", name)
        if name.lower().endswith(UNDECODABLE_PHOTOS):
            if ".jpg" in endings and not taken.has_stem(key):
                raise SourceError(
                    f"{url} is a photo in a format that cannot be decoded. Save a JPEG or PNG copy "
                    "of each such photo beside it, or leave them out with a pattern such as "
                    "folder/**/*.jpg."
                )
        elif unwrapped.lower().endswith(endings):
            if _ROTATED.match(name, len(unwrapped)) or not taken.has_any(folder, [unwrapped]):
                raise _left_out(url)
        elif "." not in name:
            if ".jpg" not in endings and taken.has_series(key):
                raise _left_out(url)
        elif opened < ARCHIVES_OPENED:
            opened += 1
            members = _members(url, files)
            if members and not taken.has_any(folder, members):
                raise _left_out(url)


def check_class_folders(listing: Listing, labels: Indices, classes: Sequence[str]) -> None:
    """Raise for a folder beside the class folders that gave no file, and so has no number."""
    known = list(map(composed, classes))
    for origin, first in listing.first_files():
        if not listing.searches or listing.searches[origin].kind != "folder":
            continue
        file = listing.file(first)
        name = listing.name(first)[len(listing.folders[origin]) :]
        above, found, _ = f"/{name}".partition(f"/{classes[labels[first]]}/")
        if not found:  # The source itself is the class.
            continue
        parent = file.key.removesuffix(name) + f"{above}/"[1:]
        beside = {
            composed(folder.removeprefix(parent).partition("/")[0])
            for folder in listing.searches[origin].folders
            if folder.startswith(parent)
        }
        if empty := [name for name in beside.difference(known) if not name.startswith("_")]:
            raise SourceError(
                f"the class folder {file.place.url(parent + min(empty))} has no file that this "
                "reader takes, and whether it counts changes the other classes' numbers. Give "
                "classes=, with or without it, or leave it out with the pattern folder/*/*."
            )


class _TakenFiles:
    """Look-ups among a listing's files. Each table is made only if it is needed."""

    def __init__(self, listing: Listing) -> None:
        self._keys = listing.keys

    def has_stem(self, key: str) -> bool:
        """Whether `1.heic` has a file such as `1.jpg` or `1.heic.jpg` beside it."""
        return key in self._stems or posixpath.splitext(key)[0] in self._stems

    def has_series(self, key: str) -> bool:
        """Whether `day-03` has a file such as `day-02.csv` beside it, and none of its own name."""
        return key not in self._stems and _NUMBER.sub("0", key) in self._series

    def has_any(self, folder: str, names: list[str]) -> bool:
        """Whether a file with one of these names, compressed or not, is anywhere under `folder`."""
        homes = (home for name in names for home in self._folders_by_name.get(name, ()))
        return any(f"{home}/".startswith(f"{folder}/") or not folder for home in homes)

    @cached_property
    def _stems(self) -> set[str]:
        return {posixpath.splitext(WRAPPING.sub("", key))[0] for key in self._keys}

    @cached_property
    def _series(self) -> set[str]:
        return {_NUMBER.sub("0", stem) for stem in self._stems}

    @cached_property
    def _folders_by_name(self) -> dict[str, list[str]]:
        folders = defaultdict(list)
        for key in self._keys:
            folder, _, name = key.rpartition("/")
            folders[WRAPPING.sub("", name)].append(folder)
        return folders


def _members(url: str, files: Files) -> list[str]:
    """The names of the files in an archive that the reader would take."""
    with suppress(ForebayError):  # It holds none, or cannot be opened.
        if Files(url, ARCHIVES, files.options).listing.sizes[0] <= LARGEST_OPENED:
            names = files.alike(url).listing.names
            # An archive inside another is not opened, and lists as itself.
            inside = [name for name in names if name != posixpath.basename(url)]
            return [WRAPPING.sub("", posixpath.basename(name)) for name in inside]
    return []


def _left_out(url: str) -> SourceError:
    return SourceError(
        f"{url} looks like more of the data, but a folder gives no file with such an ending. "
        "Unpack or rename it, add it to a list of sources, or leave it out with a pattern such as "
        "folder/**/*.ext."
    )
