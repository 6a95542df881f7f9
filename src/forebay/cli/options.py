"""The arguments with which commands name a dataset."""

import inspect
import json
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any, Literal, TypeAlias

import typer

from forebay._errors import UsageError
from forebay.cli.output import literal
from forebay.storage.redaction import redact, redact_message

if TYPE_CHECKING:
    from forebay.dataset.dataset import Dataset

Format: TypeAlias = Literal[
    "images", "files", "csv", "json", "jsonl", "parquet", "arrow", "numpy", "webdataset",
    "mds", "litdata", "beton", "text", "tokens",
]  # fmt: skip
LISTS = ("columns", "classes")  # These may be given as a,b,c.

Sources = Annotated[
    list[str],
    typer.Argument(metavar="SOURCE", help="A file, folder, archive or pattern: a path or a URL."),
]
FormatOption = Annotated[
    Format | None, typer.Option("--format", help="The reader, in place of a guess from the files.")
]
ReaderOptions = Annotated[
    list[str] | None,
    typer.Option(
        "--option", "-o", metavar="NAME=VALUE", help="An option of the reader, as JSON or text."
    ),
]
StorageOptions = Annotated[
    list[str] | None,
    typer.Option(
        "--storage-option", "-s", metavar="NAME=VALUE", help="One of its storage_options."
    ),
]
Attachments = Annotated[
    list[str] | None,
    typer.Option("--attach", metavar="COLUMN=TEMPLATE", help="The file that each row names."),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]


@dataclass(frozen=True, repr=False)
class ReaderCall:
    """The call of a reader that a command line asks for.

    It means the same in another working directory.
    """

    typed: tuple[str, ...]  # The sources as the user typed them.
    sources: tuple[str, ...]  # The same sources, made absolute.
    format: str | None
    options: dict[str, Any]
    storage_options: dict[str, str]
    attach: dict[str, str]  # Templates by column.

    @staticmethod
    def parse(
        sources: list[str],
        format: str | None,
        options: list[str] | None,
        storage_options: list[str] | None,
        attach: list[str] | None = None,
    ) -> "ReaderCall":
        from forebay.storage.listing.sources import absolute

        given = {name: _value(name, text) for name, text in pairs(options, "--option").items()}
        stored = pairs(storage_options, "--storage-option")
        return ReaderCall(
            tuple(sources), absolute(sources), format, given, stored, pairs(attach, "--attach")
        )

    def shown_sources(self) -> list[str]:
        """As they were typed, but a URL may hold a password or a signature."""
        return [_without_secrets(typed) for typed in self.typed]

    def shown_attach(self) -> dict[str, str]:
        return {name: _without_secrets(template) for name, template in self.attach.items()}

    def shown_options(self) -> dict[str, Any]:
        return {
            name: redact(value) if name in ("index", "images") and isinstance(value, str) else value
            for name, value in self.options.items()
        }

    def arguments(self) -> list[str]:
        """The reader's arguments as Python, with no secret in them."""
        sources = list(map(literal, self.shown_sources()))
        return [
            sources[0] if len(sources) == 1 else f"[{', '.join(sources)}]",
            *(f"{name}={literal(value)}" for name, value in self.shown_options().items()),
            *self.hidden_storage_options(),
        ]

    def hidden_storage_options(self) -> list[str]:
        hidden = ", ".join(f"{literal(name)}: ..." for name in self.storage_options)
        return [f"storage_options={{{hidden}}}"] if hidden else []

    def open(self, **defaults: Any) -> tuple[str, "Dataset"]:
        """The format and the dataset. Of `defaults`, a reader gets those that it knows."""
        from forebay.dataset.readers.auto import READERS, format_of

        index = self.options.get("index")
        format = self.format or format_of(self.sources, self.storage_options, index)
        reader = READERS[format]
        known = inspect.signature(reader).parameters.keys() - {"source", "storage_options"}
        if unknown := self.options.keys() - known:
            raise UsageError(
                f"{reader.__name__} has no option {min(unknown)!r}. It has "
                f"{', '.join(sorted(known))}."
            )
        options = {name: defaults[name] for name in known & defaults.keys()} | self.options
        try:
            dataset = reader(self.sources, storage_options=self.storage_options, **options)
        except TypeError as error:
            problem = redact_message(f"{self.options}: {error}")
            raise UsageError(f"{reader.__name__} cannot take {problem}") from None
        return format, dataset


def _without_secrets(typed: str) -> str:
    from forebay.storage.listing.sources import absolute, describe
    from forebay.storage.places import URL

    source = absolute([typed])
    return describe(source) if URL.match(source[0]) else typed


def pairs(texts: list[str] | None, option: str) -> dict[str, str]:
    split = [text.partition("=") for text in texts or ()]
    if not all(name and mark for name, mark, _ in split):
        raise typer.BadParameter("give NAME=VALUE.", param_hint=option)
    return {name: value for name, _, value in split}


def _value(name: str, text: str) -> Any:
    if name in LISTS and not text.startswith("["):
        return text.split(",")
    try:
        return json.loads(text)
    except ValueError:
        return {"True": True, "False": False, "None": None}.get(text, text)
