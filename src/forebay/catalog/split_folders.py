"""Recognise folders such as train/ and val/ by their names, and list the ones beside a source."""

import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Self

from forebay._errors import ForebayError, FormatError, SourceError
from forebay.catalog.files import Files
from forebay.storage.archives.contents import ARCHIVES
from forebay.storage.listing.listing import Listing

TRAINING = ("train", "training")
HELD_OUT = ("val", "valid", "validation", "dev", "eval", "evaluation", "test", "testing")

# Such as val, Test, seg_test, val2017, test_set and val.zip.
_NAME = re.compile(
    rf"(?P<before>(?:.*[-_ =])?)(?P<word>{'|'.join((*TRAINING, *HELD_OUT))})"
    r"(?P<after>[-_ ]?(?:set|split|data|images|imgs|\d+)?"
    rf"(?:{'|'.join(map(re.escape, ARCHIVES))})?(?:\?.*)?)",
    re.IGNORECASE,
)
_INNER_FOLDERS = ("images", "imgs")  # As in val/images/cat.
_ANY_CLASS = re.compile(r"\*+(\.[\w.]+)?")


class SeveralSplitsError(ForebayError):
    """A source holds several splits of a dataset, which would be mixed if it were read whole."""

    problem: str  # The sentence that says which splits it holds.
    main_split: str  # The source to read in its place.

    @classmethod
    def of(cls, problem: str, main_split: str, example: str, alternative: str) -> Self:
        error = cls(f"{problem} Read one of them, such as {example}, or {alternative}")
        error.problem = problem
        error.main_split = main_split
        return error


class SplitFoldersError(SeveralSplitsError, SourceError):
    """The folders that would name the classes are splits."""


class SplitTablesError(SeveralSplitsError, FormatError):
    """The files that would make one table belong to several splits."""


def is_split_name(name: str) -> bool:
    return _NAME.fullmatch(name) is not None


def splits_among(names: Collection[str]) -> list[str]:
    """The names that are splits of one dataset, training first. A lone `train` may be a class."""
    found = [match for match in map(_NAME.fullmatch, sorted(names)) if match]
    splits = [
        one
        for one in found
        if any(
            one["before"].lower() == other["before"].lower() and one["word"] != other["word"]
            for other in found
        )
    ]
    return [one[0] for one in sorted(splits, key=lambda one: one["word"].lower() not in TRAINING)]


@dataclass(frozen=True)
class SplitFolder:
    """A source with all the classes of one split, such as `pets/val` or `pets/val/*/*.png`."""

    parts: tuple[str, ...]  # The source's path, cut at each slash.
    word: str  # The split's name as it is spelt there, such as "Val".
    named: dict[int, re.Match[str]]  # The parts that hold the word: two in `val.zip/val`.

    @classmethod
    def of(cls, source: str) -> "SplitFolder | None":
        """The split that a source names, or None if it names none."""
        parts = source.rstrip("/").split("/")
        first = 3 if "://" in source else 0  # A bucket or a host is no folder.
        last = next((at for at, part in enumerate(parts) if _ANY_CLASS.fullmatch(part)), len(parts))
        last -= 2 if parts[last - 1].lower() in _INNER_FOLDERS else 1
        if last < first or not (inner := _NAME.fullmatch(parts[last])):
            return None
        named = {last: inner}
        outer = _NAME.fullmatch(parts[last - 1])
        if last > first and outer and outer["word"] == inner["word"]:
            named[last - 1] = outer
        return cls(tuple(parts), inner["word"], named)

    @property
    def is_training(self) -> bool:
        return self.word.lower() in TRAINING

    def siblings(self, words: Sequence[str], files: Files) -> Iterator[tuple[str, Listing]]:
        """The name and the files of each split beside this one that one of `words` names."""
        own = self.word
        for word in words:
            if word == own.lower():
                continue
            alike = word.upper() if own.isupper() else word.title() if own.istitle() else word
            spellings = [alike, word, word.title()] if word in TRAINING else [alike]
            for spelling in dict.fromkeys(spellings):
                sibling = files.alike(self._renamed(spelling))
                try:
                    listing = sibling.listing
                except SourceError as error:
                    if not error.out_of_reach:  # Nobody trains on a split they cannot read.
                        raise
                else:
                    yield str(sibling), listing

    def _renamed(self, word: str) -> str:
        parts = list(self.parts)
        for at, found in self.named.items():
            parts[at] = found["before"] + word + found["after"]
        return "/".join(parts)
