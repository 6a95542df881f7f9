"""`forebay inspect`: what a source holds."""

import keyword
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import nullcontext, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from humanfriendly import format_size
from PIL import Image, PngImagePlugin

from forebay._errors import ForebayError, FormatError, UsageError
from forebay._progress import Progress
from forebay.blocks.files import FileSource
from forebay.blocks.selections.values import Values
from forebay.blocks.table.counting import QUICK_BYTES
from forebay.catalog.split_folders import SeveralSplitsError
from forebay.cli import checking
from forebay.cli.layouts import CROP, LABELS, find_layout
from forebay.cli.options import ReaderCall
from forebay.cli.output import Report, counted, literal, table
from forebay.cli.walk import source_of
from forebay.dataset.dataset import Dataset
from forebay.display import grid
from forebay.display.preview import PreviewRow, class_name, rows, shortened
from forebay.samples.samples import check_columns, items
from forebay.steps.decode.checks import other_formats
from forebay.steps.decode.decode import DEFAULTS, Decode
from forebay.storage.listing.sources import describe

SAMPLES = 4
SHEET_IMAGES = 48
MOST_CLASSES = 100_000
SHOWN_COLUMNS = 30
SHOWN_CLASSES = 12
SAMPLE_COLUMNS = 8
SAMPLE_CHARACTERS = 40
BAR = 30
SHEET_MARK = "forebay inspect"


def inspect(wanted: ReaderCall, check: bool, sheet: Path | None, label: str | None) -> Report:
    if sheet is not None:
        _check_sheet(sheet)
    if (layout := find_layout(wanted)) is None:
        wanted, format, dataset, notes = _open_one_split(wanted)
    else:
        format = layout.format
        dataset = layout.dataset
        label = label or layout.label
        notes = layout.notes
    files = source_of(dataset).files
    dataset, problems = checking.opened(dataset) if check else (dataset, [])
    size = files.listing.total_size
    count = None
    shown = list[PreviewRow]()
    # A check goes on to name every bad file, so it does not stop here at the first.
    lenient = suppress(FormatError) if check else nullcontext()
    with lenient:
        shown = list(rows(dataset._plan(), range(SAMPLES), grid.SIDE))
        with suppress(TypeError):
            count = len(dataset)
    images = image_columns(dataset, shown)
    if layout is not None and images:
        layout.calls += _decoding(images)
    if check:
        count, found = checking.check(with_decoding(dataset, images))
        problems += found
    balance = None
    with lenient:
        balance = _balance(dataset, label, check or size <= QUICK_BYTES)
    types = {
        name: cell.type for row in shown[::-1] for name, cell in row.cells.items()
        if cell.type != "null"
    }  # fmt: skip
    report = {
        "source": str(files),
        "format": format,
        "files": len(files.listing),
        "bytes": size,
        "samples": count,
        "columns": {name: types.get(name, "unknown") for name in dataset.columns},
        "balance": balance,
        "examples": [
            {"error": row.error} if row.error else {k: cell.text for k, cell in row.cells.items()}
            for row in shown
        ],
        "python": _python(wanted, format, images)
        if layout is None
        else _program(format, layout.arguments, layout.calls),
    }
    if notes:
        report["note"] = " ".join([*notes, f"This is only {files}."])
    if sheet is not None:
        with lenient:
            _draw(dataset, count, sheet)
            report["sheet"] = str(sheet)
    if check:
        report["problems"] = [{"name": each.name, "reason": each.reason} for each in problems]
    return report


def _open_one_split(wanted: ReaderCall) -> tuple[ReaderCall, str, Dataset, list[str]]:
    """The call, its format and dataset, and notes. Of a folder of splits it opens the main one."""
    format, dataset = wanted.open()
    try:
        source_of(dataset).columns()
    except ForebayError as error:  # Any other is raised again, or listed, where it is read.
        if isinstance(error, SeveralSplitsError) and len(wanted.sources) == 1:
            whole = describe(wanted.sources).rstrip("/")
            part = error.main_split
            inside = wanted.typed[0].rstrip("/") + part.removeprefix(whole)
            typed = inside if part.startswith(whole) else part
            one = replace(wanted, typed=(typed,), sources=(part,), format=format)
            one, format, dataset, notes = _open_one_split(one)
            return one, format, dataset, [error.problem, *notes]
    return wanted, format, dataset, []


def image_columns(dataset: Dataset, shown: list[PreviewRow]) -> list[str]:
    """A table's columns that need `decode`: image files, or pixels in several sizes."""
    if isinstance(source_of(dataset), FileSource) or any(
        isinstance(step, Decode) for step in dataset._steps
    ):
        return []
    types = defaultdict[str, set[str]](set)
    for row in shown:
        for name, cell in row.cells.items():
            if cell.picture and cell.type.startswith(("image file", "uint8 (3, ")):
                types[name].add(cell.type)
    names = [name for name, seen in types.items() if "image file" in seen or len(seen) > 1]
    columns: list[str] = []
    for name in names:  # Formats that no sample has together are one column, such as `jpg;png`.
        having = [row.cells for row in shown if name in row.cells and row.cells[name].picture]
        others = [
            other
            for other in other_formats(name, dataset.columns)
            if all(other not in cells or cells[other].type == "null" for cells in having)
        ]
        if not any(name in column.split(";") for column in columns):
            columns.append(";".join([name, *others]))
    return columns


def with_decoding(dataset: Dataset, images: list[str], transform: Any = None) -> Dataset:
    return dataset.decode(dict.fromkeys(images, transform)) if images else dataset


def lines(report: Report) -> Iterator[str]:
    count = report["samples"]
    columns = list(report["columns"].items())
    if "note" in report:
        yield from (report["note"], "")
    yield from table(
        [
            ("Source", report["source"]),
            ("Format", report["format"]),
            ("Files", f"{report['files']:,} ({format_size(report['bytes'])})"),
            ("Samples", "not counted: --check does that" if count is None else f"{count:,}"),
        ]
    )
    yield from ("", "Columns", *table(columns[:SHOWN_COLUMNS], 2))
    if len(columns) > SHOWN_COLUMNS:
        yield f"  and {len(columns) - SHOWN_COLUMNS:,} more"
    if report["balance"]:
        yield from ("", *_balance_lines(**report["balance"]))
    if report["examples"]:
        yield from ("", "First samples", *_example_lines(report["examples"]))
    yield from ("", "Python", *(f"  {line}" for line in report["python"].split("\n")))
    if "sheet" in report:
        yield from ("", f"Drew {report['sheet']}.")
    if "problems" in report:
        problems = report["problems"]
        found = f"{counted(len(problems), 'problem')}:" if problems else "no problem."
        yield from ("", f"Read {counted(count, 'sample')}, and found {found}")
        yield from (f"  {problem['reason']}" for problem in problems)


def _balance(dataset: Dataset, label: str | None, may_read: bool) -> Report | None:
    """The number of samples of each class, or None if no column's values are classes."""
    source = source_of(dataset)
    columns = dataset.columns
    check_columns("--label", [] if label is None else [label], columns)
    name = label or next((name for name in columns if name.lower() in LABELS), None)
    counts: Counter[Any] = Counter()
    if name == "label" and isinstance(source, FileSource) and source.labels is not None:
        if len(source.labels.classes) == 1:  # An only folder divides nothing.
            return None
        counts.update(dict(enumerate(np.bincount(source.labels.of_files).tolist())))
    elif name is not None and (may_read or label is not None):
        for stages in Values(source.only([name]), (), "--label").stages(skip=False):
            values = items(stages.made.columns("--label")[name])
            if all(isinstance(value, int | str | None) for value in values):
                counts.update(values)
            elif label is None:
                return None
            else:
                counts.update(str(value)[:SAMPLE_CHARACTERS] for value in values)
            if len(counts) > MOST_CLASSES:
                return None
    classes = dataset.classes if name == "label" else None
    named = {class_name(value, classes) or str(value): n for value, n in counts.most_common()}
    return {"column": name, "counts": named} if named else None


def _balance_lines(column: str, counts: dict[str, int]) -> Iterator[str]:
    total = sum(counts.values())
    most = max(counts.values())
    half = SHOWN_CLASSES // 2
    yield f"Classes ({len(counts):,} in {column})"
    cells = [
        (name[:SAMPLE_CHARACTERS], f"{n:{len(f'{most:,}')},}", f"{n / total:6.1%}",
         "#" * round(BAR * n / most))
        for name, n in counts.items()
    ]  # fmt: skip
    if len(cells) > SHOWN_CLASSES + 1:
        cells[half:-half] = [("...", "", "", "")]
    yield from table(cells, 2)


def _example_lines(examples: list[dict[str, str]]) -> Iterator[str]:
    good = [each for each in examples if list(each) != ["error"]]
    if names := list(dict.fromkeys(name for each in good for name in each))[:SAMPLE_COLUMNS]:
        cells = [
            [shortened(each.get(name, ""), SAMPLE_CHARACTERS) for name in names] for each in good
        ]
        yield from table([names, *cells], 2)
    yield from (f"  {each['error']}" for each in examples if each not in good)


def _python(wanted: ReaderCall, format: str, images: list[str]) -> str:
    """The Python that reads this source and makes a loader, with no secret in it."""
    arguments = wanted.arguments()
    arguments += [f"transform={CROP}"] if format == "images" else []
    return _program(format, arguments, _decoding(images) if images else [])


def _decoding(images: list[str]) -> list[str]:
    reserved = (*DEFAULTS, *keyword.kwlist)
    if all(name.isidentifier() and name.isascii() and name not in reserved for name in images):
        return [f"decode({', '.join(f'{name}={CROP}' for name in images)})"]
    return [f"decode({{{', '.join(f'{literal(name)}: {CROP}' for name in images)}}})"]


def _program(format: str, arguments: list[str], calls: list[str]) -> str:
    code = ["import forebay as fb", f"ds = fb.read_{format}({', '.join(arguments)})"]
    code += [f"ds = ds.{call}" for call in calls]
    return "\n".join([*code, "loader = fb.Loader(ds, batch_size=64, shuffle=True)"])


def _check_sheet(path: Path) -> None:
    if path.suffix.lower() != ".png" or not path.parent.is_dir():
        raise UsageError(f"--sheet is {path}. Give a name ending in .png, in a folder that exists.")
    if path.exists():
        with suppress(OSError), Image.open(path, formats=["PNG"]) as old:
            if old.info.get("Software") == SHEET_MARK:
                return
        raise UsageError(f"{path} exists and is no contact sheet. Give --sheet another name.")


def _draw(dataset: Dataset, count: int | None, path: Path) -> None:
    """Draw the contact sheet. With a known `count` it takes images from all over the dataset."""
    many = min(SHEET_IMAGES, count or SHEET_IMAGES)
    numbers = np.linspace(0, (count or many) - 1, many).round().astype(int).tolist()
    pictures: list[Any] = []
    captions = []
    with Progress("Drawing", "images", many) as progress:
        for row in rows(dataset._plan(), numbers, grid.SIDE):
            cells = row.cells
            picture = next((cell.picture for cell in cells.values() if cell.picture), None)
            if not (picture or row.error or any(pictures)) and len(pictures) > SAMPLES:
                break
            label = next((cells[name].text for name in cells if name.lower() in LABELS), "")
            name = next((cells[k].text for k in ("path", "__key__") if k in cells), None)
            pictures.append(picture)
            captions.append(
                [name or f"sample {row.number}", "cannot be read" if row.error else label]
            )
            progress.add(1)
    if not any(pictures):
        raise UsageError(f"--sheet finds no images among the columns {dataset.columns[:20]}.")
    notes = PngImagePlugin.PngInfo()
    notes.add_text("Software", SHEET_MARK)
    grid.sheet(pictures, captions).save(path, pnginfo=notes)
