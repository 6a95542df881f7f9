"""Make a file's name from a row's values. The name is always relative to one fixed folder."""

import os
import posixpath
import re
import string
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from forebay._errors import UsageError
from forebay.samples.samples import check_columns
from forebay.storage.listing.sources import absolute, describe
from forebay.storage.places import URL
from forebay.storage.redaction import redact

# What a template may use of the column `path`, unless there is a column of that name.
PATH_PARTS: dict[str, Callable[[str], str]] = {
    "folder": posixpath.dirname,
    "name": posixpath.basename,
    "stem": lambda path: posixpath.splitext(posixpath.basename(path))[0],
}
_DRIVE = re.compile(r"[A-Za-z]:/")
_formatter = string.Formatter()


class Field(NamedTuple):
    """A pair of braces in a template, and the text before it."""

    before: str
    column: str
    spec: str = ""
    conversion: str | None = None


class OutsideFolder(ValueError):
    """A row names a file that does not lie under the template's folder."""


@dataclass(frozen=True)
class Template:
    """A folder, and the fields and the ending that name a file under it."""

    folder: str
    fields: tuple[Field, ...]
    ending: str = ""

    @staticmethod
    def parse(template: Any) -> "Template":
        if not isinstance(template, str | os.PathLike):
            raise UsageError(
                f'attach takes templates such as "images/{{id}}.jpg", not {template!r}.'
            )
        text = os.fspath(template)
        fields = []
        before = ""
        try:
            for literal, column, spec, conversion in _formatter.parse(text):
                before += literal
                if column is not None:
                    fields.append(Field(before, column, spec or "", conversion))
                    before = ""
        except ValueError as error:
            raise UsageError(f"a template of attach has a stray brace: {error}.") from None
        if not fields:
            raise UsageError(
                f"the template {describe([text])} names no column, so every row would get the "
                'same file. Put a column in braces, as in "images/{id}.jpg".'
            )
        folder, slash, start = fields[0].before.rpartition("/")
        if not fields[0].before or (slash and not folder) or folder.endswith(":/"):
            raise UsageError(
                "a template of attach must begin with the folder that all its files lie under, as "
                f'in "s3://bucket/images/{{{fields[0].column}}}" or "./{{{fields[0].column}}}". '
                "The column may then hold whole paths."
            )
        fields[0] = fields[0]._replace(before=start)
        parsed = Template(absolute(folder or ".")[0], tuple(fields), before)
        if "://" in folder and "?" in parsed.relative and redact(str(parsed)) != str(parsed):
            raise UsageError(
                f"the template under {describe([parsed.folder])} ends in a query, which attach "
                "cannot send. Leave it out, and sign in with storage_options=."
            )
        return parsed

    def __str__(self) -> str:
        return f"{describe([self.folder])}/{self.relative}"

    @property
    def relative(self) -> str:
        """The template without its folder."""
        fields = (
            f"{before}{{{column}{f'!{conversion}' if conversion else ''}{spec and ':'}{spec}}}"
            for before, column, spec, conversion in self.fields
        )
        return "".join(fields) + self.ending

    @property
    def reads(self) -> list[str]:
        """The columns that it may use."""
        named = [field.column for field in self.fields]
        return [*named, "path"] if PATH_PARTS.keys() & named else named

    def columns_among(self, present: Collection[str]) -> list[str]:
        """For each field, the column that gives its value."""
        used = [
            "path" if name in PATH_PARTS and name not in present and "path" in present else name
            for name in (field.column for field in self.fields)
        ]
        check_columns(f"the template {self}", used, list(present))
        return used

    def values(self, columns: Mapping[str, list[Any]]) -> Iterable[tuple[Any, ...]]:
        """For each row, the value of each field."""
        found = [
            columns[used]
            if used == field.column
            else [path and PATH_PARTS[field.column](_slashed(path)) for path in columns[used]]
            for field, used in zip(self.fields, self.columns_among(columns), strict=True)
        ]
        return zip(*found, strict=True)

    def name(self, values: tuple[Any, ...]) -> str | None:
        """The name under the folder, or None if a value is null."""
        if any(value is None or value != value for value in values):
            return None
        texts = list(map(self._formatted, self.fields, values))
        if not self.fields[0].before and _is_whole(texts[0]):
            texts[0] = self._within(texts[0])
        joined = "".join(f.before + text for f, text in zip(self.fields, texts, strict=True))
        name = posixpath.normpath((joined + self.ending).lstrip("/"))
        if name.partition("/")[0] == "..":
            raise OutsideFolder(name)
        return name

    def _formatted(self, field: Field, value: Any) -> str:
        if isinstance(value, float) and field.spec.endswith("d") and value.is_integer():
            value = int(value)  # pandas holds integers as floats once one is missing.
        try:
            return _slashed(format(_formatter.convert_field(value, field.conversion), field.spec))
        except (ValueError, TypeError) as error:
            raise UsageError(
                f"the template {self} cannot format {value!r:.60} of {field.column!r}: {error}. "
                "Change what follows the colon, or give the reader types= for that column."
            ) from None

    def _within(self, whole: str) -> str:
        """The rest of a whole path that begins with the folder."""
        whole = whole.removeprefix("file://")
        for folder in (self.folder, os.path.realpath(self.folder)):
            if whole.startswith(start := f"{folder.rstrip('/')}/"):
                return whole[len(start) :]
        raise OutsideFolder(whole)


def _slashed(text: str) -> str:
    """A table that was written on Windows has backslashes in its paths."""
    return text.replace("\\", "/")


def _is_whole(text: str) -> bool:
    return text.startswith("/") or bool(URL.match(text) or _DRIVE.match(text))
