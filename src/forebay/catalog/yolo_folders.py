"""Find the folders of a YOLO dataset's splits, and the names of its classes."""

import posixpath
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import cached_property
from itertools import product
from typing import Any, NamedTuple

from forebay._errors import FormatError, SourceError, UsageError
from forebay.catalog.files import Files
from forebay.catalog.split_folders import HELD_OUT, TRAINING, is_split_name
from forebay.storage.archives.contents import common_folder
from forebay.storage.listing.sources import absolute, describe

YAML = (".yaml", ".yml")
_NAME_FILES = ("classes.txt", "obj.names", "classes.names")
_SAME_SPLITS = (TRAINING, ("val", "valid", "validation"), ("test", "testing"))


class Part(NamedTuple):
    """A folder of images, the folder of their labels, and the images to take if not all."""

    images: str
    labels: str
    names: list[str] | None


class YoloFolders:
    """What a dataset's data.yaml and one listing of its folder tell."""

    def __init__(self, source: Any, endings: tuple[str, ...], options: Mapping[str, Any]) -> None:
        self._options = options
        self._root = absolute([source])[0].rstrip("/")
        self.settings: dict[str, Any] = {}
        self._where = describe([self._root])  # What the settings come from, for messages.
        roots = [self._root]
        if is_yaml := self._root.lower().endswith(YAML):
            self._read_settings(self._root)
            roots = self._possible_roots()
        for root in roots:
            names = self._list(root, endings, last=root == roots[-1])
            wrapper = f"/{common_folder(names)}".partition("/images/")[0].strip("/")
            self._root = f"{root}/{wrapper}".rstrip("/")
            self._names = [name[len(wrapper) :].lstrip("/") for name in names]
            images = (name for name in self._names if name.lower().endswith(endings))
            self._folders = {posixpath.dirname(name) for name in images}
            if any(map(_has_images_level, self._folders)):
                break
        else:
            raise SourceError(
                f"{self._where} leads to no folder called images. A YOLO dataset has images/ and "
                "labels/ side by side: give the folder that holds them, or its data.yaml."
            )
        described = [name for name in self._names if name.lower().endswith(YAML)]
        if not is_yaml and described:
            first = min(described, key=lambda name: (name.count("/"), "data" not in name, name))
            self._read_settings(f"{self._root}/{first}")

    def classes(self) -> list[str] | None:
        names = self.settings.get("names")
        if isinstance(names, Mapping):
            numbered = {str(number): str(name) for number, name in names.items()}
            if numbered.keys() != set(map(str, range(len(names)))):
                raise FormatError(
                    f"the names in {self._where} must be numbered from 0, with no gap."
                )
            return [numbered[str(number)] for number in range(len(names))]
        if isinstance(names, list):
            return list(map(str, names))
        files = [name for name in self._names if posixpath.basename(name).lower() in _NAME_FILES]
        return self._lines(f"{self._root}/{min(files, key=len)}") if files else None

    def splits(self) -> dict[str, list[str]]:
        """For each split, its folders or its files of paths, as the dataset spells them."""
        stated = {
            name: [value] if isinstance(value, str) else list(map(str, value))
            for name, value in self.settings.items()
            if name in (*TRAINING, *HELD_OUT) and value
        }
        if stated:
            return stated
        found: dict[str, set[str]] = {}
        for levels in (folder.split("/") for folder in self._folders if _has_images_level(folder)):
            at = levels.index("images")
            end = at + 1 + any(map(is_split_name, levels[at + 1 : at + 2]))
            found.setdefault(_split_name(levels[:end]), set()).add("/".join(levels[:end]))
        return {name: sorted(found[name]) for name in sorted(found)}

    def parts(self, split: str | None) -> list[Part]:
        splits = self.splits()
        spellings = next((each for each in _SAME_SPLITS if split in each), ())
        chosen = next((name for name in (split, *spellings) if name in splits), None)
        if split is None and len({tuple(each) for each in splits.values()}) == 1:
            chosen = next(iter(splits))
        if chosen is None:
            raise UsageError(
                f"{self._where} has the splits {', '.join(map(repr, splits))}"
                f"{'' if split is None else f', and no {split!r}'}. Pick one with split=."
            )
        self._check_apart(splits[chosen], [entry for each in splits.values() for entry in each])
        return [part for entry in splits[chosen] for part in self._parts_of(entry)]

    @cached_property
    def _all_folders(self) -> set[str]:
        """Those with images, and those above them."""
        return {f.rsplit("/", n)[0] for f in self._folders for n in range(f.count("/") + 1)}

    def _check_apart(self, chosen: list[str], entries: list[str]) -> None:
        """Refuse a path to another place whose end only happens to match a folder that is here."""
        found = {}  # For each entry, its folder here and the levels that were left out before it.
        for entry in entries:
            with suppress(SourceError):
                folder = self._found(entry, self._all_folders)
                levels = _levels(entry)[: -len(folder.split("/"))]
                found[entry] = f"{folder}/", [level for level in levels if level != ".."]
        for entry, other in product(filter(found.get, chosen), found):
            folder, left_out = found[entry]
            other_folder, other_left_out = found[other]
            overlaps = folder.startswith(other_folder) or other_folder.startswith(folder)
            if overlaps and left_out and left_out != other_left_out:
                raise SourceError(
                    f"{self._where} names {entry!r}, which is not in {describe([self._root])}. "
                    f"Its end matches the images of {other!r}. Mend the path, or give read_yolo "
                    "the folder that holds those images and labels."
                )

    def _parts_of(self, entry: str) -> list[Part]:
        if not entry.lower().endswith(".txt"):
            return [self._part(self._found(entry, self._all_folders), None)]
        listed: dict[str, list[str]] = {}
        names = set(self._names)
        for line in self._lines(f"{self._root}/{self._found(entry, names)}"):
            folder, name = posixpath.split(self._found(line, names))
            listed.setdefault(folder, []).append(name)
        return [self._part(folder, own) for folder, own in listed.items()]

    def _part(self, folder: str, names: list[str] | None) -> Part:
        before, found, after = f"/{folder}/".rpartition("/images/")
        labels = f"{before}/labels/{after}" if found else f"/{folder}"
        if found and not any(f"/{name}".startswith(labels) for name in self._names):
            beside = any(n.startswith(f"{folder}/") and n.endswith(".txt") for n in self._names)
            labels = f"/{folder}" if beside else labels
        return Part(f"{self._root}/{folder}", self._root + labels.rstrip("/"), names)

    def _found(self, path: str, present: set[str]) -> str:
        """The longest end of a path that is in the folder.

        Such paths often begin with `../`, or with a folder of the machine that they were made on.
        """
        levels = _levels(path)
        for start in range(len(levels)):
            if (name := "/".join(levels[start:])) in present:
                return name
        raise SourceError(
            f"{self._where} names {path!r}, which is not in {describe([self._root])}. "
            "Mend the path."
        )

    def _possible_roots(self) -> list[str]:
        """The folder that `path` names, and then the file's own, since the data may have moved."""
        own = self._root.rpartition("/")[0]
        stated = str(self.settings.get("path") or "").replace("\\", "/").rstrip("/")
        if stated in ("", ".") or "://" in own:
            return [own]
        return [posixpath.normpath(posixpath.join(own, stated)), own]

    def _list(self, root: str, endings: tuple[str, ...], last: bool) -> list[str]:
        with suppress(*(() if last else (SourceError,))):
            wanted = (*endings, *YAML, ".txt", ".names")
            return list(Files(root, wanted, self._options).listing.names)
        return []

    def _read_settings(self, url: str) -> None:
        import yaml

        self._where = describe([url])
        try:
            settings = yaml.load(self._bytes(url), yaml.BaseLoader)  # So `no` stays a class's name.
        except (yaml.YAMLError, RecursionError) as error:
            cause = " ".join(str(error).split())
            raise FormatError(f"cannot read {self._where} as YAML: {cause}.") from None
        if not isinstance(settings, dict):
            raise FormatError(f"{self._where} has no settings such as `names:` and `train:`.")
        self.settings = {k: v for k, v in settings.items() if v not in ("null", "~")}

    def _lines(self, url: str) -> list[str]:
        try:
            lines = self._bytes(url).decode("utf-8-sig").splitlines()
        except UnicodeDecodeError:
            raise FormatError(f"{describe([url])} is not UTF-8. Save it as that.") from None
        return [line.strip() for line in lines if line.strip()]

    def _bytes(self, url: str) -> bytes:
        files = Files(url, None, self._options)
        return files.session.read([files.listing.file(0).whole], keep=False)[0]


def _levels(path: str) -> list[str]:
    return posixpath.normpath(path.replace("\\", "/")).split("/")


def _has_images_level(folder: str) -> bool:
    return "images" in folder.split("/")


def _split_name(levels: Iterable[str]) -> str:
    return next((level for level in reversed(list(levels)) if level != "images"), "all")
