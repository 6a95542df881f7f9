"""`forebay index`."""

import os
import secrets
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from forebay._errors import UsageError
from forebay.cli.options import (
    AsJson,
    FormatOption,
    ReaderCall,
    ReaderOptions,
    Sources,
    StorageOptions,
)
from forebay.cli.output import counted, emit

if TYPE_CHECKING:
    from forebay.blocks.table.source import TableSource
    from forebay.order.hashing import Indices


def index(
    source: Sources,
    out: Annotated[str, typer.Option(metavar="FILE", help="Where to write it, on this machine.")],
    ray: Annotated[bool, typer.Option("--ray", help="Count on the running Ray cluster.")] = False,
    snapshot: Annotated[
        bool,
        typer.Option(
            "--snapshot", help="Let jobs skip the listing. They will not see files added later."
        ),
    ] = False,
    format: FormatOption = None,
    option: ReaderOptions = None,
    storage_option: StorageOptions = None,
    as_json: AsJson = False,
) -> None:
    """Count a source's rows once, so that jobs with index=FILE need not.

    \b
    forebay index gs://logs/clicks --out clicks.index
    forebay index "s3://pets/train-{000..511}.tar" --out pets.index --ray
    """
    from forebay.blocks.table.source import TableSource
    from forebay.catalog.index import pack_index
    from forebay.cli.walk import source_of
    from forebay.dataset.readers.image_metadata import DescribedImages

    path = _writable(out)
    name, dataset = ReaderCall.parse(source, format, option, storage_option).open()
    stored = source_of(dataset)
    files = stored.files
    listing = files.listing
    if path.exists() and os.path.abspath(path) in listing.keys:
        raise UsageError(f"{out} would be indexed as one of the source's files. Delete it first.")
    if snapshot and isinstance(stored, DescribedImages) and stored.metadata is not None:
        raise UsageError(
            f"a snapshot of {files} would not hold its metadata tables. Leave --snapshot out, or "
            "pass -o metadata=False."
        )
    if ray and isinstance(stored, TableSource) and (stored.layout.rows < 0).any():
        from forebay.integrations.cluster import spread

        for blocks, rows in spread(partial(_count, stored)):
            stored.layout.rows[blocks] = rows
    count = dataset.count()
    report = {"index": out, "format": name, "files": len(listing), "samples": count}
    table = None
    if isinstance(stored, TableSource):
        table = stored.opener, stored.layout, stored.opened.format
    _write(path, pack_index(listing, files.sources, files.extensions, name, table, snapshot))
    sizes = f"{counted(len(listing), 'file')} with {counted(count, 'sample')}"
    emit(report, as_json, lambda _: [f"Indexed {sizes}. Give read_{name} index={out!r}."])


def _count(table: "TableSource", part: int, parts: int) -> tuple["Indices", "Indices"]:
    (blocks,) = (table.counter.owners(parts) == part).nonzero()
    return blocks, table.counter.of_blocks(blocks)


def _writable(out: str) -> Path:
    """Checked before the counting, which may take long."""
    from forebay.catalog.index import MAGIC

    if "://" in out:
        raise UsageError("--out is a local file. Upload it afterwards: index= takes a URL too.")
    path = Path(out).expanduser()
    if not os.access(path.parent, os.W_OK) or not path.parent.is_dir():
        raise UsageError(f"cannot write {out}: its folder is missing or read-only.")
    if path.exists():
        if path.is_file():
            with path.open("rb") as stream:
                if stream.read(len(MAGIC)) in (MAGIC, b""):
                    return path
        raise UsageError(f"{out} exists and is not an index file. Give --out another name.")
    return path


def _write(path: Path, contents: bytes) -> None:
    """A job that starts meanwhile finds the old index or the new one."""
    partial = path.with_name(f".{path.name}.{secrets.token_hex(4)}")
    try:
        partial.write_bytes(contents)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
