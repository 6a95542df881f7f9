"""What the search for a source's files saw besides them, so that a reader can tell what it lacks.

The names of ordinary files that are passed over, such as notes and sidecars, are not kept.
"""

import re
from dataclasses import dataclass, field
from typing import Literal

from forebay.storage.archives.contents import ARCHIVES
from forebay.storage.patterns import PathFilter, is_junk

# Photos that no installed decoder reads: HEIF, JPEG XL, and the raw formats of cameras.
UNDECODABLE_PHOTOS = (
    *(".heic", ".heif", ".hif", ".jxl", ".dng", ".cr2", ".cr3", ".crw", ".nef", ".nrw", ".arw"),
    *(".sr2", ".raf", ".orf", ".rw2", ".pef", ".srw", ".x3f", ".3fr", ".iiq"),
)
# What follows a file's own ending once it is packed, cut into pieces or half downloaded.
WRAPPING = re.compile(
    r"(\.(zip|7z|rar|tar|tgz|gz|gzip|bz2|xz|lzma|zst|zstd|lz4|lzo|br|snappy|sz|deflate|z"
    r"|part|partial|crdownload|\d+))+$",
    re.IGNORECASE,
)
# The paths by which a table that keeps replaced rows is known. Each group is a format's name.
TABLE_MARK = re.compile(
    r"/(?:(?P<Delta>_delta_log/)|(?P<Hudi>\.hoodie(?:/|_partition_metadata))"
    r"|(?P<Iceberg>metadata/v?\d[^/]*\.metadata\.json))"
)
_SUSPECT_ENDINGS = (*ARCHIVES, *UNDECODABLE_PHOTOS)
FOLDER_LEVELS = 3  # How far below a source class folders are looked for.


@dataclass
class SearchNotes:
    """How one source asked for files, and what was seen but not taken. Paths are whole keys."""

    kind: Literal["file", "folder", "pattern"] = "file"
    suspects: list[str] = field(default_factory=list)  # May be data, despite their endings.
    folders: set[str] = field(default_factory=set)  # Those that may hold none of the files.
    tables: dict[str, str] = field(default_factory=dict)  # The format of each table's folder.
    passed_over: str = ""  # The last file that was left out, without its folder, for messages.

    def note_folder(self, folder: str, path: str) -> None:
        """Note that `path` is a folder in `folder`, which is empty or ends in a slash."""
        self.note_table(f"{folder}{path}/")
        if not is_junk(path):
            self.folders.add(folder + "/".join(path.split("/")[:FOLDER_LEVELS]))

    def note_file(self, folder: str, path: str, wanted: PathFilter) -> None:
        """Note a file that `wanted` does not take."""
        self.passed_over = path
        self.note_table(folder + path)
        parent = path.rpartition("/")[0]
        if parent and folder + parent not in self.folders:
            self.note_folder(folder, parent)
        name = path.lower()
        wrapping = WRAPPING.search(name)
        is_wrapped = wrapping and name[: wrapping.start()].endswith(wanted.extensions or ())
        is_numbered = name[-1:].isdigit() and "." not in name[len(parent) :]
        is_suspect = is_wrapped or is_numbered or name.endswith(_SUSPECT_ENDINGS)
        if is_suspect and PathFilter(None, wanted.glob)(path):
            self.suspects.append(folder + path)

    def note_table(self, key: str) -> None:
        """Note the table, if any, whose log or metadata `key` is a part of."""
        if mark := TABLE_MARK.search(f"/{key}"):
            self.tables[key[: mark.start()]] = str(mark.lastgroup)
