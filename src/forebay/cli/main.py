"""The `forebay` command. Each subcommand imports its work when it runs, so that help is quick."""

import functools
import os
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer

from forebay._errors import ForebayError
from forebay.cli import indexing, sharing
from forebay.cli.options import (
    AsJson,
    Attachments,
    FormatOption,
    ReaderCall,
    ReaderOptions,
    Sources,
    StorageOptions,
)
from forebay.cli.output import emit, printable
from forebay.storage.redaction import redact_message

app = typer.Typer(add_completion=False, rich_markup_mode=None, pretty_exceptions_enable=False)


@app.callback(invoke_without_command=True)
def forebay(
    context: typer.Context,
    version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False,
) -> None:
    """Feed model training from files where they are, as they are.

    \b
    forebay demo
    forebay inspect s3://pets/train
    forebay doctor s3://pets/train
    """
    if version:
        import importlib.metadata

        print(importlib.metadata.version("forebay"))
        raise typer.Exit
    if context.invoked_subcommand is None:
        print(context.get_help())


@app.command()
def demo(
    images: Annotated[int, typer.Option(min=8, help="How many to make.")] = 1024,
    epochs: Annotated[int, typer.Option(min=1, help="How long to train.")] = 5,
    latency_ms: Annotated[float, typer.Option(min=0, max=2000, help="Of the store.")] = 50,
    as_json: AsJson = False,
) -> None:
    """Train a small model from a slow store on this machine.

    It needs no account and no network, and leaves nothing behind.

    \b
    forebay demo
    forebay demo --latency-ms 200
    """
    from forebay.cli.demo import demo

    rows = list(demo(images, epochs, latency_ms, as_json))
    if as_json:
        emit({"epochs": rows}, as_json, lambda _: ())


@app.command()
def inspect(
    source: Sources,
    check: Annotated[
        bool, typer.Option("--check", help="Read everything, and list the bad files.")
    ] = False,
    sheet: Annotated[
        Path | None,
        typer.Option(dir_okay=False, metavar="OUT.png", help="Draw a contact sheet of images."),
    ] = None,
    label: Annotated[
        str | None, typer.Option(metavar="COLUMN", help="Whose class balance to show.")
    ] = None,
    attach: Attachments = None,
    format: FormatOption = None,
    option: ReaderOptions = None,
    storage_option: StorageOptions = None,
    as_json: AsJson = False,
) -> None:
    """Show what a source holds, and the Python that reads it.

    \b
    forebay inspect s3://pets/train --sheet pets.png
    forebay inspect photos.zip --check
    forebay inspect "logs/*.csv.gz" -o encoding=latin-1 --label clicked
    """
    from forebay.cli import inspecting

    wanted = ReaderCall.parse(source, format, option, storage_option, attach)
    report = inspecting.inspect(wanted, check, sheet, label)
    emit(report, as_json, inspecting.lines)
    if problems := report.get("problems"):
        raise ForebayError(f"the check found {len(problems):,} bad files or samples.")


@app.command()
def doctor(
    source: Sources,
    seconds: Annotated[
        float, typer.Option(min=0.1, help="About how long each measurement takes.")
    ] = 3,
    attach: Attachments = None,
    format: FormatOption = None,
    option: ReaderOptions = None,
    storage_option: StorageOptions = None,
    as_json: AsJson = False,
) -> None:
    """Measure how fast this machine can feed a source, and why.

    It downloads up to about 2 GB, and keeps none of it.

    \b
    forebay doctor s3://pets/train
    forebay doctor train.csv --attach "image=images/{id}.jpg"
    forebay doctor gs://shop/orders -o columns=price,label --json
    """
    from forebay.cli import doctor

    wanted = ReaderCall.parse(source, format, option, storage_option, attach)
    emit(doctor.examine(wanted, seconds), as_json, doctor.lines)


@app.command()
def warm(
    source: Sources,
    ray: Annotated[
        bool, typer.Option("--ray", help="On every node of the running Ray cluster.")
    ] = False,
    format: FormatOption = None,
    option: ReaderOptions = None,
    storage_option: StorageOptions = None,
    as_json: AsJson = False,
) -> None:
    """Fill the cache, so that the first epoch is as quick as the rest.

    Give it the reader's options that training will use.

    \b
    forebay warm s3://pets/train
    forebay warm gs://shop/orders -o columns=price,label --ray
    """
    from forebay.cli import warming

    work = functools.partial(warming.warm, ReaderCall.parse(source, format, option, storage_option))
    if ray:
        from forebay.integrations.cluster import on_every_node

        emit({"nodes": on_every_node(work)}, as_json, warming.node_lines)
    else:
        emit(work(), as_json, warming.lines)


@app.command()
def cache(
    source: Annotated[
        str | None,
        typer.Argument(metavar="[SOURCE]", help="Only the datasets at or under this path or URL."),
    ] = None,
    clear: Annotated[
        bool, typer.Option("--clear", help="Delete their entries. Running jobs fetch them again.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """List the cache by dataset, show its limit, or clear it.

    \b
    forebay cache
    forebay cache --clear s3://pets/train
    forebay cache --clear
    """
    from forebay.cli import caching

    if clear:
        emit(caching.clear(source), as_json, caching.cleared_lines)
    else:
        emit(caching.survey(source), as_json, caching.lines)


app.command()(indexing.index)
app.command()(sharing.serve)
app.command()(sharing.mount)


def main(arguments: Sequence[str] | None = None) -> int:
    """Give the exit status: 1 if the work failed, 2 if the command line was wrong."""
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: _complain("Warning", str(message))
            status = app(arguments, "forebay", standalone_mode=False)
        sys.stdout.flush()
    except typer.TyperException as error:
        message = redact_message(error.format_message())  # It may quote an argument.
        _complain("Error", f"{message.rstrip('.')}. See --help.")
        return 2
    except BrokenPipeError:  # As under `head`. Python would try to flush again as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except ForebayError as error:
        _complain("Error", str(error))
        return 1
    except (OSError, ValueError) as error:
        _complain("Error", redact_message(str(error)))
        return 1
    return int(status or 0)


def _complain(kind: str, message: str) -> None:
    print(f"{kind}: {printable(' '.join(message.splitlines()))}", file=sys.stderr)


if __name__ == "__main__":
    sys.exit(main())
