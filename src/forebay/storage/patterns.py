"""Which files under a folder belong to a source: globs, extensions, and what is always left out."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from itertools import islice

from braceexpand import braceexpand

from forebay._errors import SourceError
from forebay.storage.redaction import redact

GLOB = re.compile(r"[*?]|\[.+\]")
MOST_EXPANSIONS = 1_000_000
CACHE_FOLDER = "forebay-cache-"
_JUNK = re.compile(
    rf"(^|/)(\.(?!\.?(/|$))|{CACHE_FOLDER}|(__MACOSX|Thumbs\.db|desktop\.ini)(/|$))|_\$folder\$$"
)
_BRACES = re.compile(r"\{[^{}]*(,|\.\.)[^{}]*\}")
_RANGE = re.compile(r"\{(-?\d+)\.\.(-?\d+)(?:\.\.(-?\d+))?\}")
# Among a reader's endings, this stands for the shards that Spark, Hadoop, Hive, Trino, Redshift and
# BigQuery write with no ending, such as `part-00000` and `000000_0.gz`.
PART_FILES = "/part files"
_PART_FILE = re.compile(
    r"(^|/)((\d+_)?part[-_]([mr]-)?\d|\d{6}_\d|\d{8}_\d{6}_|0{6}|[a-z][\w-]*-\d{5}-of-\d)[\w-]*"
    r"(\.(gz|bz2|xz|zst))?$"
)
_PLAIN_EXTENSION = re.compile(r"\.\w+$")


@dataclass(frozen=True)
class PathFilter:
    """Tells which paths, relative to the folder that is listed, belong to a source."""

    extensions: tuple[str, ...] | None
    glob: tuple[str, ...] = ()  # One pattern for each level. Whole folders may match.

    def __call__(self, path: str, is_folder: bool = False) -> bool:
        if self.glob:
            if not _matches(self.glob, path.split("/"), is_folder):
                return False
            if self.asks_for(path):
                return True
        elif _JUNK.search(path):
            return False
        if is_folder or self.extensions is None or path.lower().endswith(self.extensions):
            return True
        return PART_FILES in self.extensions and bool(_PART_FILE.search(path))

    def asks_for(self, path: str) -> bool:
        """Whether the glob names this file's ending, as `*.dat` does, so any reader takes it."""
        last = self.glob[-1] if self.glob else ""
        return bool(_PLAIN_EXTENSION.search(last)) and fnmatchcase(path, f"*{last}")


def is_junk(path: str) -> bool:
    return bool(_JUNK.search(path))


def expand_braces(pattern: str) -> list[str]:
    if not _BRACES.search(pattern):
        return [pattern]
    # braceexpand makes every number of a range before it gives the first name.
    lengths = [
        abs(int(last) - int(first)) // max(1, abs(int(step or 1)))
        for first, last, step in _RANGE.findall(pattern)
    ]
    if sum(lengths) > MOST_EXPANSIONS:
        raise _too_many(pattern)
    try:
        if next(islice(braceexpand(pattern, escape=False), MOST_EXPANSIONS, None), None):
            raise _too_many(pattern)
        return list(braceexpand(pattern, escape=False))
    except ValueError:
        return [pattern]


def _too_many(pattern: str) -> SourceError:
    return SourceError(
        f"{redact(pattern)} stands for over {MOST_EXPANSIONS:,} names. Name the folder instead."
    )


def _matches(glob: Sequence[str], parts: Sequence[str], is_folder: bool) -> bool:
    """Whether the path matches or, for a folder, whether something in it may."""
    if not glob:
        return not _JUNK.search("/".join(parts))
    if not parts:
        return is_folder or set(glob) == {"**"}
    if glob[0] == "**":
        return _matches(glob[1:], parts, is_folder) or (
            not _JUNK.search(parts[0]) and _matches(glob, parts[1:], is_folder)
        )
    allowed = not _JUNK.search(parts[0]) or bool(_JUNK.search(glob[0]))
    return allowed and fnmatchcase(parts[0], glob[0]) and _matches(glob[1:], parts[1:], is_folder)
