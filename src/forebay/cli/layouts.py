"""Recognise images that come with a table, masks, a COCO file or YOLO's labels."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import forebay as fb
from forebay._errors import ForebayError, SampleError
from forebay.catalog.files import Files
from forebay.catalog.split_folders import is_split_name
from forebay.catalog.yolo_folders import YAML, YoloFolders
from forebay.cli.options import ReaderCall
from forebay.cli.output import literal
from forebay.dataset.dataset import Dataset
from forebay.dataset.readers import image_metadata
from forebay.decoders.opening import EXTENSIONS
from forebay.steps.decode.alignment import MASK_NAME
from forebay.storage.files import Span

LABELS = ("label", "cls", "class", "target", "category")
ROWS_TRIED = 32
PEEKED_BYTES = 64 << 10
_TABLES = {".csv": "csv", ".tsv": "csv", ".parquet": "parquet", ".jsonl": "jsonl"}
CROP = "fb.RandomResizedCrop(224, flip=True)"
_DETECTION = 'decode(image=fb.Letterbox(640, flip=True), boxes=fb.Boxes(along=["labels"]))'


@dataclass
class Layout:
    """A dataset that decodes its images whole, and the code for one that is ready to train on."""

    format: str
    dataset: Dataset
    arguments: list[str]  # Of the reader.
    calls: list[str] = field(default_factory=list)  # The methods that follow it.
    label: str | None = None  # The stored column with the classes.
    notes: list[str] = field(default_factory=list)  # On the splits that it leaves out.


def find_layout(wanted: ReaderCall) -> Layout | None:
    """None if the files look like no such layout, or the command line has chosen a reader."""
    if wanted.attach:
        format, dataset = wanted.open()
        templates = ", ".join(
            f"{literal(k)}: {literal(v)}" for k, v in wanted.shown_attach().items()
        )
        dataset = dataset.attach(wanted.attach)
        return Layout(format, dataset, wanted.arguments(), [f"attach({{{templates}}})"])
    if wanted.format is not None or len(wanted.sources) > 1:
        return None
    source = wanted.sources[0].rstrip("/")
    folder = _Folder(wanted, source, wanted.shown_sources()[0].rstrip("/"))
    extension = posixpath.splitext(source)[1].lower()
    if extension in YAML:
        return folder.yolo()
    if extension == ".json" or extension in _TABLES:
        name = posixpath.basename(source)
        return (
            folder.above().coco(name) if extension == ".json" else folder.above().table(name, True)
        )
    if wanted.options.keys() - {"split"}:
        return None
    return folder.layout()


class _Folder:
    """A folder by its absolute and its typed name. It is listed when its files are asked for."""

    def __init__(self, wanted: ReaderCall, source: str, shown: str) -> None:
        self._wanted = wanted
        self._source = source
        self._shown = shown
        self._options: Any = wanted.storage_options or None
        self._names: list[str] | None = None

    def above(self) -> "_Folder":
        shown = posixpath.dirname(self._shown) or ("." if self._shown != "." else "..")
        return _Folder(self._wanted, posixpath.dirname(self._source), shown)

    @property
    def names(self) -> list[str]:
        if self._names is None:
            self._names = []
            with suppress(ForebayError):  # Whoever reads the source will say what is wrong.
                endings = (*EXTENSIONS, *_TABLES, *YAML, ".json", ".txt")
                self._names = list(Files(self._source, endings, self._options).listing.names)
        return self._names

    @property
    def images(self) -> list[str]:
        return [name for name in self.names if name.lower().endswith(EXTENSIONS)]

    def layout(self) -> Layout | None:
        if not self.images:
            return None
        levels = {level for name in self.names for level in name.split("/")[:-1]}
        labels = (name for name in self.names if "/labels/" in f"/{name}")
        if "images" in levels and any(name.endswith(".txt") for name in labels):
            return self.yolo()
        for name in _likeliest(name for name in self.names if name.lower().endswith(".json")):
            if found := self.coco(name):
                return found
        if any(posixpath.basename(name).lower() in image_metadata.NAMES for name in self.names):
            return None  # `read_images` reads it by itself.
        for name in _likeliest(name for name in self.names if name.lower().endswith((*_TABLES,))):
            if found := self.table(name, False):
                return found
        return self._masks()

    def yolo(self) -> Layout:
        splits = list(YoloFolders(self._source, EXTENSIONS, self._options or {}).splits())
        split = self._wanted.options.get("split") or (_likeliest(splits)[0] if splits[1:] else None)
        dataset = fb.read_yolo(self._source, split, storage_options=self._options)
        arguments = [literal(self._shown), *([f"split={literal(split)}"] if split else [])]
        notes = [f"It has the splits {', '.join(splits)}."] * bool(split)
        return Layout("yolo", dataset, self._with_options(arguments), [_DETECTION], notes=notes)

    def coco(self, name: str) -> Layout | None:
        url = f"{self._source}/{name}"
        files = Files(url, None, self._options)
        file = files.listing.file(0)
        size = min(file.size, PEEKED_BYTES)
        ends = [Span(file, 0, size), Span(file, file.size - size, file.size)]
        seen = b"".join(files.session.read(ends, keep=False))
        if not all(key in seen for key in (b'"images"', b'"image_id"', b'"bbox"')):
            return None
        arguments = [literal(f"{self._shown}/{name}")]
        given = self._wanted.options.get("images")
        dataset = fb.read_coco(url, given, storage_options=self._options)
        images = self._wanted.shown_options().get("images")
        if images is None:
            paths = [row["path"] for row in dataset.select("path")[:ROWS_TRIED]]
            in_annotations = posixpath.basename(self._source) == "annotations"
            folder = self.above() if in_annotations else self
            if found := folder._place_of(paths):
                images = f"{folder._shown}/{found[0]}".rstrip("/")
                where = f"{folder._source}/{found[0]}"
                dataset = fb.read_coco(url, where, storage_options=self._options)
        arguments += [] if images is None else [f"images={literal(images)}"]
        return Layout("coco", dataset, self._with_options(arguments), [_DETECTION])

    def table(self, name: str, is_named: bool) -> Layout | None:
        stem, extension = posixpath.splitext(posixpath.basename(name))
        format = _TABLES[extension.lower()]
        options = self._wanted.options if is_named else {}
        try:
            read = getattr(fb, f"read_{format}")
            dataset = read(f"{self._source}/{name}", storage_options=self._options, **options)
            rows = list(dataset.take(ROWS_TRIED))
        except (ForebayError, TypeError):
            return None
        columns = {
            column: [row[column] for row in rows]
            for column in (rows[0] if rows else ())
            if all(type(row[column]) in (str, int) for row in rows)
        }
        if is_named:  # Its folder may be huge, so it is listed only for a likely table.
            has_files = any(str(v[0]).lower().endswith(EXTENSIONS) for v in columns.values())
            has_labels = is_split_name(re.split("[-_]", stem)[0]) or "label" in stem.lower()
            if not (has_files or (has_labels and format == "csv")):
                return None
        # Of columns of small numbers, the one that names the images has the most values.
        for column in sorted(columns, key=lambda column: -len(set(columns[column]))):
            if found := self._place_of(list(map(str, columns[column])), stem):
                break
        else:
            return None
        rest = f"{_escaped(found[0])}{{{column}}}{found[1]}"
        dataset = dataset.attach(image=f"{_escaped(self._source)}/{rest}")
        calls = [f"attach(image={literal(f'{_escaped(self._shown)}/{rest}')})"]
        others = [each for each in columns if each != column]
        label = next((n for n in others if n.lower().startswith(LABELS)), None)
        label = others[0] if label is None and len(rows[0]) == 2 and others else label
        if label is not None:
            calls.insert(0, f"categorize(label={literal(label)})")
        arguments = [literal(f"{self._shown}/{name}")]
        shown = self._wanted.shown_options()
        arguments += [f"{option}={literal(shown[option])}" for option in options]
        calls.append(f"decode(image={CROP})")
        return Layout(
            format, dataset.decode(image=None), self._with_options(arguments), calls, label
        )

    def _place_of(self, values: list[str], split: str = "") -> tuple[str, str] | None:
        """The folder and the ending that make most of these values the names of images."""
        by_last = defaultdict(list)
        for value in dict.fromkeys(value.replace("\\", "/") for value in values):
            by_last[posixpath.basename(value)].append(value)
        votes = defaultdict[tuple[str, str], int](int)
        for name in self.images:
            stem, extension = posixpath.splitext(name)
            for whole, ending in (name, ""), (stem, extension):
                for value in by_last.get(posixpath.basename(whole), ()):
                    if f"/{whole}".endswith(f"/{value}"):
                        votes[whole.removesuffix(value), ending] += 1
        best = max(votes, key=lambda place: (votes[place], split in place[0]), default=None)
        return best if best and 2 * votes[best] > len(set(values)) else None

    def _masks(self) -> Layout | None:
        folders = defaultdict[str, list[str]](list)
        for name in self.images:
            folders[posixpath.dirname(name)].append(posixpath.basename(name))
        masks = [folder for folder in folders if _is_for_masks(folder)]
        for images in _likeliest(folder for folder in folders if folder not in masks):
            stems = [posixpath.splitext(name)[0] for name in folders[images][:ROWS_TRIED]]
            for folder in _likeliest(masks):
                if ending := next(_endings(stems, folders[folder]), None):
                    rest = f"{_escaped(folder)}/{{stem}}{_escaped(ending)}"
                    options = self._options
                    dataset = fb.read_images(
                        f"{self._source}/{images}", labels=None, storage_options=options
                    ).attach(mask=f"{_escaped(self._source)}/{rest}")
                    arguments = [literal(f"{self._shown}/{images}"), "labels=None"]
                    calls = [
                        f"attach(mask={literal(f'{_escaped(self._shown)}/{rest}')})",
                        "decode(image=fb.RandomResizedCrop(512, flip=True), mask=fb.Mask())",
                    ]
                    dataset = dataset.decode(mask=fb.Mask())
                    layout = Layout("images", dataset, self._with_options(arguments), calls)
                    layout.notes = ["It has other folders of images."] * (len(folders) > 2)
                    with suppress(SampleError):  # They are no masks, or need an option.
                        return layout if dataset[0] else None
        return None

    def _with_options(self, arguments: list[str]) -> list[str]:
        return [*arguments, *self._wanted.hidden_storage_options()]


def _likeliest(names: Any) -> list[str]:
    """A few of them, with those for training first."""

    def rank(name: str) -> tuple[bool, bool, str]:
        return "train" not in name.lower(), "instances" not in name, name

    return sorted((name for name in names if "submission" not in name), key=rank)[:8]


def _is_for_masks(folder: str) -> bool:
    return any(MASK_NAME.search(level) for level in folder.split("/")[-2:])


def _endings(stems: list[str], masks: Sequence[str]) -> Iterator[str]:
    """What follows most of these stems in the names of the masks, such as `_mask.png`."""
    present = set(masks)
    starts = stems[: len(stems) // 2 + 1]
    found = {name[len(stem) :] for stem in starts for name in masks if name.startswith(stem)}
    for ending in sorted(found, key=lambda ending: (len(ending), ending)):
        if 2 * sum(stem + ending in present for stem in stems) > len(stems):
            yield ending


def _escaped(text: str) -> str:
    return text.replace("{", "{{").replace("}", "}}")
