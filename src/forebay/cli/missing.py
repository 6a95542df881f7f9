"""The rows of a dataset whose attached files are missing."""

from collections.abc import Iterator

from forebay.blocks.selections.values import Values
from forebay.cli.output import Report, counted
from forebay.dataset.dataset import Dataset
from forebay.steps.attach.attach import Attach

SHOWN_ROWS = 20


def attachments(dataset: Dataset) -> list[Attach]:
    return [step for step in dataset._steps if isinstance(step, Attach)]


def missing_files(dataset: Dataset) -> list[Report]:
    """It reads the columns that name the files, and fetches none of those."""
    rows: list[Report] = []
    for attach in attachments(dataset):
        stored = dataset._source.columns() or []
        values = Values(dataset._source, (), "doctor").behind(attach.template.columns_among(stored))
        for stages in values.stages(skip=False):
            for at, found in enumerate(attach.find(stages.made, stages.context)):
                if isinstance(found, str):
                    rows.append({"row": stages.made.origins.name(at), "problem": found})
    return rows


def lines(rows: list[Report]) -> Iterator[str]:
    yield f"{counted(len(rows), 'row')} with a missing file{':' if rows else '.'}"
    for each in rows[:SHOWN_ROWS]:
        yield f"  {each['row']} {each['problem']}"
    if len(rows) > SHOWN_ROWS:
        yield f"  and {len(rows) - SHOWN_ROWS:,} more, which --json lists."
