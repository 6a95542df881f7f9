"""The step that gives each sample the file that its values name."""

from collections.abc import Mapping, Set
from contextlib import suppress
from dataclasses import replace
from typing import Any, TypeAlias

from forebay._errors import SampleError, UsageError
from forebay.formats.base import Stored
from forebay.samples.samples import Context, Samples, items
from forebay.steps.attach.folder import folder_of
from forebay.steps.attach.template import OutsideFolder, Template
from forebay.steps.step import Step
from forebay.storage.files import Span
from forebay.storage.listing.sources import describe

# A sample's file, None if it may go without one, or what is wrong with it.
Found: TypeAlias = Span | str | None


class Attach(Step):
    """Adds a column of files, which stay unread until a later step or the batch needs them.

    A loader finds the files while it gathers samples, and passes them on as a note. So a worker
    needs the folder's listing only if a function before this step makes the names.
    """

    stored_name = "Attach"
    attaches = True

    def __init__(
        self, column: str, template: Template, on_missing: str, options: Mapping[str, Any]
    ) -> None:
        if on_missing not in ("error", "keep"):
            raise UsageError(f'on_missing is {on_missing!r}. Choose "error" or "keep".')
        self.column = column
        self.folder = folder_of(template, options)
        self.template = template
        self._keeps = on_missing == "keep"
        self._note = f"file of {self!r}"
        self.reads = template.reads
        self.writes = [column]

    def __repr__(self) -> str:
        return f"attach({self.column}={str(self.template)!r})"

    @property
    def signature(self) -> str:
        """The folder is left out, since `cache` names its entries by the files themselves."""
        return f"{self.column} from {self.template.relative}, keeps {self._keeps}"

    def columns(self, before: list[str]) -> list[str]:
        self.template.columns_among(before)
        return list(dict.fromkeys([*before, self.column]))

    def columns_needed(self, wanted: Set[str] | None) -> Set[str] | None:
        return None if wanted is None else wanted - {self.column} | set(self.template.reads)

    def expanded(self) -> tuple[Step, ...]:
        self.folder.list_now()
        return (self,)

    def located(self, samples: Samples, context: Context) -> Samples:
        if self._note not in samples.notes:
            with suppress(UsageError):  # Earlier steps have yet to make a column.
                return samples.noting({self._note: self.find(samples, context)})
        return samples

    def file_versions(self, samples: Samples) -> list[str]:
        if (found := samples.notes.get(self._note)) is None:
            return [self.folder.version()] * len(samples)
        return [each.entry if isinstance(each, Span) else "" for each in found]

    def spans_to_fetch(self, samples: Samples, context: Context) -> list[Span]:
        return []

    def untouched(self, samples: Samples) -> Samples:
        left = samples.without([self.column])
        if (found := samples.notes.get(self._note)) is None:
            return left
        return left.with_columns({self.column: _as_column(found)})

    def __call__(self, samples: Samples, context: Context) -> Samples:
        notes = dict(samples.notes)
        found = notes.pop(self._note, None) or self.find(samples, context)
        samples = replace(samples, notes=notes)

        def checked(at: int) -> Found:
            if isinstance(problem := found[at], str):
                raise SampleError(
                    f"{samples.origins.name(at)} {problem}\nMend the row or the template, or pass "
                    'on_error="skip" to Loader to train without it. on_missing="keep" gives None '
                    "for an absent file."
                )
            return problem

        if any(isinstance(each, str) for each in found):
            samples, found = samples.each(context, checked)
        if not len(samples):
            return samples
        return samples.holding(samples.columns("attach") | {self.column: _as_column(found)})

    def find(self, samples: Samples, context: Context) -> list[Found]:
        template = self.template
        columns = samples.columns("attach")
        used = {name: items(columns[name]) for name in template.columns_among(columns)}
        found: list[Found] = [None] * len(samples)
        names = {}
        for at, values in enumerate(template.values(used)):
            try:
                name = template.name(values)
            except OutsideFolder as outside:
                found[at] = f"names {str(outside)!r:.300}, which is outside {self._where}."
                continue
            if name is not None:
                names[at] = name
            elif not self._keeps:
                found[at] = f"names no file, since it has a null where {template} needs a value."
        files = self.folder.find(list(names.values()), context.session)
        example = "" if all(files) else self.folder.example()
        for (at, name), file in zip(names.items(), files, strict=True):
            if file is not None:
                found[at] = file.whole
            elif not self._keeps:
                found[at] = f"names {self._where}/{name}, which is missing.{example}"
        return found

    @property
    def _where(self) -> str:
        return describe([self.template.folder])


def _as_column(found: list[Found]) -> Stored:
    return Stored(each if isinstance(each, Span) else None for each in found)
