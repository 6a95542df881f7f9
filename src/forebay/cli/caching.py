"""`forebay cache`: what the cache holds, and clearing it."""

from collections.abc import Iterator
from datetime import datetime

from humanfriendly import format_size

from forebay._errors import UsageError
from forebay._settings import current_settings
from forebay.cache.contents import CachedDataset, Contents
from forebay.cli.output import Report, table
from forebay.storage.listing.sources import absolute, describe


def survey(source: str | None) -> Report:
    contents = Contents(current_settings())
    datasets = [
        {
            "source": name,
            "bytes": size,
            "in_use": held.in_use,
            "last_used": datetime.fromtimestamp(held.last_used).astimezone().isoformat(),
        }
        for name, held in _chosen(contents, source).items()
        if (size := contents.size_of(held.ids))
    ]
    return {
        "folder": contents.folder,
        "bytes": contents.used,
        "limit": contents.limit,
        "datasets": sorted(datasets, key=lambda each: (-each["bytes"], each["source"])),
    }


def lines(report: Report) -> Iterator[str]:
    used = format_size(report["bytes"])
    limit = format_size(report["limit"])
    yield f"{report['folder']} holds {used}, and its limit is {limit}."
    rows = [
        (
            format_size(each["bytes"]),
            "in use" if each["in_use"] else each["last_used"][:16].replace("T", " "),
            each["source"],
        )
        for each in report["datasets"]
    ]
    if rows:
        yield ""
        yield from table([("size", "last used", "dataset"), *rows])


def clear(source: str | None) -> Report:
    contents = Contents(current_settings())
    freed = contents.clear(None if source is None else _chosen(contents, source).values())
    return {"folder": contents.folder, "bytes_freed": freed}


def cleared_lines(report: Report) -> Iterator[str]:
    yield f"Freed {format_size(report['bytes_freed'])} in {report['folder']}."


def _chosen(contents: Contents, source: str | None) -> dict[str, CachedDataset]:
    datasets = contents.datasets()
    if source is None:
        return datasets
    top = describe(absolute(source)).rstrip("/")
    found = {
        name: held
        for name, held in datasets.items()
        if name == source or f"{name}/".startswith(f"{top}/")
    }
    if not found:
        raise UsageError(f"the cache has no dataset at {top}. `forebay cache` lists those it has.")
    return found
