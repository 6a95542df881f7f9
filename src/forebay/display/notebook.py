"""A dataset as a notebook shows it: a table of its first samples, with thumbnails."""

import base64
import io
import time
from html import escape

from forebay.blocks.pipeline import Pipeline
from forebay.display.preview import Cell, PreviewRow, rows
from forebay.plan.plan import make_plan

ROWS = 5
SIDE = 96
MOST_COLUMNS = 30
MOST_CLASSES = 10
PATIENCE_S = 3.0  # No further sample is read after this long.


def as_html(pipeline: Pipeline, title: str) -> str:
    found = list[PreviewRow]()
    notes = list[str]()
    try:
        if not pipeline.source.starts_quickly():
            notes.append("No samples are shown, since choosing them means reading the data.")
        else:
            deadline = time.monotonic() + PATIENCE_S
            for row in rows(make_plan(pipeline), range(ROWS), SIDE):
                found.append(row)
                if time.monotonic() > deadline:
                    break
            notes += _facts(pipeline)
    except Exception as error:  # Showing a value must not fail, even if a user's function does.
        notes.append(f"{type(error).__name__}: {error}")
    names = list(dict.fromkeys(name for row in found for name in row.cells))
    if len(names) > MOST_COLUMNS:
        notes.append(f"These are {MOST_COLUMNS} of its {len(names):,} columns.")
    table = _table(found, names[:MOST_COLUMNS]) if found else ""
    paragraphs = "".join(f"<p>{_text(note)}</p>" for note in notes)
    # The classes keep MathJax from reading a user's dollar signs as formulas.
    return (
        '<div class="tex2jax_ignore mathjax_ignore">'
        f"<p><code>{_text(title)}</code></p>{table}{paragraphs}</div>"
    )


def _facts(pipeline: Pipeline) -> list[str]:
    source = pipeline.source
    facts = [f"{source.count():,} samples."] if source.is_counted() else []
    if classes := pipeline.classes():
        some = ", ".join(map(str, classes[:MOST_CLASSES])) + ", ..." * (len(classes) > MOST_CLASSES)
        facts.append(f"{len(classes):,} classes: {some}")
    return [" ".join(facts)] if facts else []


def _table(found: list[PreviewRow], names: list[str]) -> str:
    head = "".join(f"<th>{_text(name)}</th>" for name in ["", *names])
    body = []
    for row in found:
        cells = "".join(_cell(row.cells.get(name)) for name in names)
        if row.error is not None:
            cells = f'<td colspan="{max(1, len(names))}">{_text(row.error)}</td>'
        body.append(f"<tr><th>{row.number}</th>{cells}</tr>")
    return f"<table><thead><tr>{head}</tr></thead><tbody>{''.join(body)}</tbody></table>"


def _cell(cell: Cell | None) -> str:
    if cell is None:
        return "<td></td>"
    if cell.picture is None:
        return f'<td title="{_text(cell.type)}">{_text(cell.text)}</td>'
    cell.picture.save(png := io.BytesIO(), "PNG")
    data = base64.b64encode(png.getvalue()).decode()
    return f'<td><img src="data:image/png;base64,{data}"><br><small>{_text(cell.text)}</small></td>'


def _text(text: str) -> str:
    """A name that is not UTF-8 holds surrogates, which a notebook cannot save."""
    return escape(text.encode(errors="backslashreplace").decode())
