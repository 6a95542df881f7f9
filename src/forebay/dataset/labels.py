"""Labels from the names of folders."""

import warnings
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from forebay._errors import SourceError, UsageError
from forebay.order.hashing import Indices
from forebay.storage.listing import Listing

# The classes of this process's latest datasets, to notice a split that numbers them differently.
_numbered: deque[tuple[str, list[str]]] = deque(maxlen=8)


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

    def find(self, listing: Listing, source: str) -> Labels | None:
        if self.labels is None:
            return None
        folders = _top_folders(listing)
        if "" in folders:
            stray = listing.names.take(np.array([folders.index("")]))[0]
            problem = f"{stray} in {source} is in no class folder"
            if self.labels == "folder":
                raise SourceError(f"{problem}. Move it, or name the files as folder/*/*.")
            if any(folders):
                warnings.warn(
                    f"{problem}, so no sample has a label. Name the files as folder/*/* to leave "
                    "it out, or pass labels=None.",
                    stacklevel=2,
                )
            return None
        classes = sorted(set(folders)) if self.classes is None else list(self.classes)
        numbers = {name: number for number, name in enumerate(classes)}
        if unknown := set(folders) - numbers.keys():
            raise SourceError(
                f"{source} has a folder {min(unknown)!r} that is not in classes=. Add it there, "
                "or name only the folders to read."
            )
        if self.classes is None:
            _compare(source, numbers)
        _numbered.append((source, classes))
        return Labels(np.fromiter(map(numbers.get, folders), np.int64, len(folders)), classes)


def _top_folders(listing: Listing) -> list[str]:
    """Under each file's own source, as in [train, extra], or else under all, as in [cats, dogs]."""
    known: dict[str, str] = {}  # One string for each folder, not for each file.

    def top(name: str) -> str:
        folder = name[: max(0, name.find("/"))]
        return known.setdefault(folder, folder)

    skips = np.array(list(map(len, listing.folders)))[listing.origins].tolist()
    own = [top(name[skip:]) for name, skip in zip(listing.names, skips, strict=True)]
    return (
        own if "" not in known or len(set(listing.folders)) == 1 else list(map(top, listing.names))
    )


def _compare(source: str, numbers: dict[str, int]) -> None:
    for other, classes in reversed(list(_numbered)):
        shared = [(name, at) for at, name in enumerate(classes) if name in numbers]
        moved = [(name, at) for name, at in shared if numbers[name] != at]
        if moved and other != source and 2 * len(shared) > min(len(numbers), len(classes)):
            name, at = moved[0]
            warnings.warn(
                f"Class {name!r} is label {numbers[name]} in {source} but {at} in {other}, since "
                "they have different folders. Pass classes=train.classes to number them alike.",
                stacklevel=2,
            )
            return
