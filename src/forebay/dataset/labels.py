"""Labels from the names of folders."""

import posixpath
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from forebay._errors import SourceError, UsageError
from forebay.dataset.listed import Files
from forebay.dataset.split_folders import HELD_OUT, TRAINING, SplitFolder
from forebay.order.hashing import Indices
from forebay.storage.listing import Listing

MOST_SPLITS = 8  # A longer list of sources names files or classes, not split folders.


class Labels(NamedTuple):
    of_files: Indices
    classes: list[str]


@dataclass(frozen=True)
class Labelling:
    labels: str | None  # "folder", None, or "auto" for wherever there are class folders.
    classes: Sequence[str] | None = None

    def __post_init__(self) -> None:
        if self.labels not in ("folder", "auto", None):
            raise UsageError(f'labels is {self.labels!r}. Give "folder" or None.')
        if self.classes is not None:
            names = [str(name) for name in self.classes]
            if isinstance(self.classes, str) or len(set(names)) < len(names):
                raise UsageError("classes must be a list of different folder names.")
            object.__setattr__(self, "classes", names)
            object.__setattr__(self, "labels", "folder")

    def find(self, listing: Listing, files: Files) -> Labels | None:
        """The label of each file in `listing`, which is that of `files` or a part of it."""
        if self.labels is None:
            return None
        folders = _class_folders(listing, self.classes)
        if "" in folders:
            if self.labels == "auto" and _is_unlabelled(folders):
                return None
            stray = listing.names.take(np.array([folders.index("")]))[0]
            raise SourceError(
                f"{stray} in {files} is in no class folder. Name the files as folder/*/* to leave "
                "it out, or pass labels=None to read all of them without labels."
            )
        present = set(folders)
        classes = _number(present, files) if self.classes is None else list(self.classes)
        numbers = {name: number for number, name in enumerate(classes)}
        if unknown := present - numbers.keys():
            raise SourceError(
                f"{files} has a folder {min(unknown)!r} that is not in classes=. Add it there, "
                "or name only the folders to read."
            )
        return Labels(np.fromiter(map(numbers.get, folders), np.int64, len(folders)), classes)


def _is_unlabelled(folders: list[str]) -> bool:
    """Whether the files lie in one flat folder, but for a few in a single folder inside it."""
    return len(set(folders)) <= 2 and 2 * folders.count("") > len(folders)


def _class_folders(listing: Listing, classes: Sequence[str] | None = None) -> list[str]:
    """Each file's top folder, or "" if it has none.

    That is under the file's own source, as in [train, extra], or under all, as in [cats, dogs].
    """
    known: dict[str, str] = {}  # One string for each folder, not for each file.

    def top(name: str) -> str:
        while name.startswith(("/", "./")):  # A bucket's key may have such parts.
            name = name.partition("/")[2]
        folder = name[: max(0, name.find("/"))]
        return known.setdefault(folder, folder)

    skips = np.array(list(map(len, listing.folders)))[listing.origins].tolist()
    own = [top(name[skip:]) for name, skip in zip(listing.names, skips, strict=True)]
    if "" not in known or len(set(listing.folders)) == 1:
        return own
    outer = list(map(top, listing.names))
    if classes is not None and set(outer) <= set(classes):
        return outer
    # Where every source holds mostly folders, the few files beside those are strays.
    loose = np.bincount(listing.origins, [not folder for folder in own])
    return outer if (2 * loose > np.bincount(listing.origins)).any() else own


def _number(present: set[str], files: Files) -> list[str]:
    """The classes in label order. A held-out split takes the numbers of the splits beside it."""
    own = sorted(present)
    sources = files.sources if len(files.sources) <= MOST_SPLITS else ()
    splits = [split for split in map(SplitFolder.of, sources) if split is not None]
    if not splits:
        _check_named_files(own, files)
        return own
    if any(split.is_training for split in splits):
        return own
    sibling, theirs = _sibling_classes(splits[0], present, files)
    if present <= set(theirs):
        return theirs
    if own[: len(theirs)] != theirs:
        raise SourceError(
            f"{files} has a class {min(present - set(theirs))!r} that {sibling} lacks, so their "
            "labels would not agree. Give both the same classes=, naming the folders of both."
        )
    return own


def _check_named_files(own: list[str], files: Files) -> None:
    """A list of a split's files may stand for the whole split, or for a choice of its classes."""
    first = files.listing.names.take(np.array([0]))[0]
    if len(own) < 2 or not any(source.endswith(first) for source in files.sources):
        return
    folder = posixpath.commonprefix([source.split("/")[:-1] for source in files.sources])
    split = SplitFolder.of("/".join(folder)) if folder else None
    if split is None or split.is_training:
        return
    sibling, theirs = _sibling_classes(split, set(own), files)
    shared = min(len(own), len(theirs))
    if own[:shared] == theirs[:shared]:
        return
    if _classes_in(Files("/".join(folder), files.extensions, files.options).listing) == set(own):
        raise SourceError(
            f"only one of {files} and {sibling} has the class {min(set(own) ^ set(theirs))!r}, so "
            "their labels would not agree. Pass the training set's classes, as classes=."
        )


def _sibling_classes(split: SplitFolder, present: set[str], files: Files) -> tuple[str, list[str]]:
    """The training split's name and classes, or else the classes of all the held-out splits.

    A split that has none of the classes in `present` is about other things, and does not count.
    """
    for name, listing in split.siblings(TRAINING, files):
        classes = _classes_in(listing)
        return name, sorted(classes) if classes & present else []
    others = [_classes_in(listing) for _, listing in split.siblings(HELD_OUT, files)]
    related = [classes for classes in others if classes & present]
    return "the splits beside it", sorted(present.union(*related))


def _classes_in(listing: Listing) -> set[str]:
    return set(_class_folders(listing)) - {""}
