"""Labels from the names of folders."""

import posixpath
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from forebay._errors import SourceError, UsageError
from forebay.catalog.class_folders import composed, folder_paths, tops, unwrapped
from forebay.catalog.files import Files
from forebay.catalog.some_files import is_snapshot
from forebay.catalog.split_folders import (
    HELD_OUT,
    TRAINING,
    SplitFolder,
    SplitFoldersError,
    splits_among,
)
from forebay.order.hashing import Indices
from forebay.storage.listing.listing import Listing

MOST_SPLITS = 8  # A longer list of sources names files or classes, not split folders.
_IMAGE_FOLDERS = ("images", "imgs", "jpegimages")  # No class has such a name.
_LISTS = (".csv", ".tsv", ".txt", ".json", ".jsonl", ".parquet", ".xml", ".mat", ".xlsx")
_NOTE = re.compile(r"read_?me|licen[cs]e|notes?\b|notice|copying|citation|credits", re.IGNORECASE)


class Labels(NamedTuple):
    """Each file's label, and the name of the class that each label stands for."""

    of_files: Indices
    classes: list[str]


@dataclass(frozen=True)
class Labelling:
    """A reader's `labels` and `classes` options, and the rules that turn folders into labels."""

    labels: str | None  # "folder", None, or "auto" for wherever there are class folders.
    classes: Sequence[str] | None = None

    def __post_init__(self) -> None:
        if self.labels not in ("folder", "auto", None):
            raise UsageError(f'labels is {self.labels!r}. Give "folder" or None.')
        if self.classes is not None:
            names = [str(name) for name in self.classes]
            if isinstance(self.classes, str) or len(set(map(composed, names))) < len(names):
                raise UsageError("classes must be a list of different folder names.")
            object.__setattr__(self, "classes", names)
            object.__setattr__(self, "labels", "folder")

    def find(self, listing: Listing, files: Files) -> Labels | None:
        """The label of each file in `listing`, which is that of `files` or a part of it."""
        if self.labels is None:
            return None
        given = None if self.classes is None else list(map(composed, self.classes))
        folders = _class_folders(listing, files, given)
        if self.labels == "auto":
            if _is_unlabelled(folders, listing, files):
                return None
            _check_are_classes(folders, listing, files)
        if "" in folders:
            stray = listing.name(folders.index(""))
            raise SourceError(
                f"{stray} in {files} is in no class folder. Name the files as folder/*/* to leave "
                "it out, or pass labels=None to read all of them without labels."
            )
        present = set(folders)
        classes = _numbered_classes(present, files) if self.classes is None else list(self.classes)
        numbers = {composed(name): number for number, name in enumerate(classes)}
        if unknown := present - numbers.keys():
            raise SourceError(
                f"{files} has a folder {min(unknown)!r} that is not in classes=. Add it there, "
                "or name only the folders to read."
            )
        return Labels(np.fromiter(map(numbers.get, folders), np.int64, len(folders)), classes)


def _is_unlabelled(folders: list[str], listing: Listing, files: Files) -> bool:
    """Whether the folders name no classes, so that `labels="auto"` gives no labels."""
    present = set(folders)
    if "" in present:  # One flat folder, but for a few files in a single folder inside it.
        return len(present) <= 2 and 2 * folders.count("") > len(folders)
    if len(present) == 1:  # It is a class if the training split has it among others.
        return (
            _has_list_of_labels(folders[0], files) and len(_numbered_classes(present, files)) == 1
        )
    sources = {name.partition("/")[0] for name in listing.folders}
    return present == sources == set(splits_among(present))  # Flat splits, each named outright.


def _class_folders(listing: Listing, files: Files, classes: Sequence[str] | None) -> list[str]:
    """Each file's class folder, or "" if it has none."""
    paths = folder_paths(listing, classes)
    folders = tops(paths)
    inner = unwrapped(paths, listing.origins.tolist(), classes or ())
    if inner is paths:
        return folders
    # A held-out split may have only one of the training split's classes, with folders in it.
    is_class = (
        classes is None
        and len(set(folders)) == 1
        and len(_numbered_classes({folders[0]}, files)) > 1
    )
    return folders if is_class else tops(inner)


def _check_are_classes(folders: list[str], listing: Listing, files: Files) -> None:
    """Refuse folders that divide a dataset in another way: into splits, or images and masks."""
    present = sorted(set(folders))
    if not 1 < len(present) <= MOST_SPLITS:
        return
    parts = splits_among(present) or [name for name in present if _is_part(name, listing)]
    if not parts:
        return
    path = listing.file(folders.index(parts[0])).url.split("/")
    depth = max(at for at, name in enumerate(path[:-1]) if composed(name) == parts[0])
    source = "/".join(path[: depth + 1])
    raise SplitFoldersError.of(
        f"{files} has the folders {', '.join(filter(None, present))}, which are parts of a "
        "dataset and not its classes.",
        source,
        f"fb.read_images({source!r})",
        'read all with labels=None. If they are classes, pass labels="folder".',
    )


def _is_part(folder: str, listing: Listing) -> bool:
    """Whether a folder is no class: it is `images`, or a `train` with class folders of its own."""
    if folder.lower() not in TRAINING:
        return folder.lower() in _IMAGE_FOLDERS
    inner = {path[path.index(folder) + 1] for path in folder_paths(listing) if folder in path[:-1]}
    return len(inner) > 1


def _has_list_of_labels(folder: str, files: Files) -> bool:
    """Whether a source's only folder has a table or annotations beside it."""
    if len(files.sources) > MOST_SPLITS or is_snapshot(files):
        return False
    try:
        names = Files(files.sources, _LISTS, files.options).listing.names
    except SourceError:  # It has no such files.
        return False
    paths = (composed(name).split("/") for name in names if name.lower().endswith(_LISTS))
    return any(folder not in path and not _NOTE.match(path[-1]) for path in paths)


def _numbered_classes(present: set[str], files: Files) -> list[str]:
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
    """Raise if a list of a whole held-out split's files would be numbered unlike its siblings.

    A list that leaves some of the split's classes out is taken as the user's own choice.
    """
    first = files.listing.name(0)
    if len(own) < 2 or not any(source.endswith(first) for source in files.sources):
        return
    folder = "/".join(posixpath.commonprefix([source.split("/")[:-1] for source in files.sources]))
    split = SplitFolder.of(folder)
    if split is None or split.is_training:
        return
    sibling, theirs = _sibling_classes(split, set(own), files)
    shared = min(len(own), len(theirs))
    if own[:shared] == theirs[:shared]:
        return
    if _classes_in(files.alike(folder).listing) == set(own):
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
    return set(tops(unwrapped(folder_paths(listing), listing.origins.tolist()))) - {""}
