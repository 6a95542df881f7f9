"""`forebay doctor`: how fast this machine can feed a source, what limits that, what to change."""

import math
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from humanfriendly import format_size

import forebay as fb
from forebay._errors import UsageError
from forebay._machine import machine_memory, usable_cpus
from forebay._progress import Progress
from forebay._settings import Settings, current_settings
from forebay.blocks.files import FileSource
from forebay.blocks.selections.rule import Rule
from forebay.blocks.selections.values import Readers
from forebay.blocks.table.source import TableSource
from forebay.cache.cache import Cache
from forebay.cli import missing, probes
from forebay.cli.inspecting import SAMPLES, image_columns, with_decoding
from forebay.cli.layouts import find_layout
from forebay.cli.options import ReaderCall
from forebay.cli.output import Report, counted, table
from forebay.cli.scratch import scratch
from forebay.cli.walk import source_of
from forebay.dataset.dataset import Dataset
from forebay.display.preview import rows
from forebay.kernel.jobs import has_kernel, kernel_advice
from forebay.loader.stats.advice import SMALL_REQUEST
from forebay.order.hashing import Indices
from forebay.steps.attach.folder import ListedFolder
from forebay.steps.decode.decode import Decode

CROP = 224
# How much of the dataset is measured.
SAMPLE_BYTES = 64 << 20  # For each core.
SAMPLE_FILES = 1024  # For each core.
SAMPLE_ROWS = 500_000
MOST_SAMPLE_BYTES = 512 << 20
DISTANT_S = 0.07  # Within a region, a first byte takes 10 to 50 ms.
SLOW_LISTING_S = 10.0

LIMITS = {
    "distance": "a distant store",
    "tiny files": "tiny files",
    "bandwidth": "the network's bandwidth",
    "disk": "the files' disk",
    "cache disk": "the cache's disk",
    "small cache": "a small cache",
    "cores": "the number of cores",
}


def examine(wanted: ReaderCall, seconds: float) -> Report:
    settings = current_settings()
    with scratch("doctor"), Progress("Measuring", "steps", 4) as progress:
        return _measure(wanted, settings, seconds, progress)


def _measure(wanted: ReaderCall, settings: Settings, seconds: float, progress: Progress) -> Report:
    cpus = usable_cpus()
    crop = fb.RandomResizedCrop(CROP, flip=True)
    layout = find_layout(wanted)
    format, dataset = (
        wanted.open(transform=crop) if layout is None else (layout.format, layout.dataset)
    )
    source = source_of(dataset)
    attached = [
        step.folder.files
        for step in missing.attachments(dataset)
        if isinstance(step.folder, ListedFolder)
    ]
    # A table that only names images is nothing beside them.
    files = attached[0] if attached and isinstance(source, TableSource) else source.files
    started = time.perf_counter()
    listing = files.listing
    listing_seconds = time.perf_counter() - started
    size = listing.total_size
    remote = listing.remote
    latency = probes.latency(listing, seconds) if remote else None
    progress.add(1)
    reading = probes.reading(listing, seconds)
    progress.add(1)
    disk = probes.disk(settings.cache_dir, seconds)
    progress.add(1)
    parsing = probes.parsing(source) if isinstance(source, TableSource) and not attached else None
    count = round(parsing.rows / parsing.share) if parsing else dataset.count()
    images = image_columns(dataset, list(rows(dataset._plan(), range(SAMPLES), CROP)))
    without_files = {} if layout is None else {"missing": missing.missing_files(dataset)}
    if layout is not None and any(isinstance(step, Decode) for step in dataset._steps):
        images = ["image"]
    dataset = with_decoding(dataset, images, crop)
    sample_bytes = max(1, size // max(1, count))
    budget = min(SAMPLE_BYTES * cpus, MOST_SAMPLE_BYTES, seconds * reading.bytes_per_second)
    most = SAMPLE_FILES * cpus if dataset._steps or not parsing else SAMPLE_ROWS
    most = min(most, int(budget) // sample_bytes, parsing.rows if parsing else most)
    feeding = _feeding(dataset, max(cpus, most), seconds)
    progress.add(1)
    needed = parsing.cached_bytes if parsing else 0
    if remote and not (parsing and parsing.decoded):
        needed = max(needed, size)
    found = {
        "source": str(source.files),
        "format": format,
        "remote": remote,
        "files": len(listing),
        "bytes": size,
        "samples": count,
        "images": bool(dataset._steps),
        "cpus": cpus,
        "kernel": has_kernel(),
        "listing_seconds": listing_seconds,
        "latency_seconds": latency,
        "read_bytes_per_second": reading.bytes_per_second,
        "requests_per_second": reading.requests_per_second,
        "cache_dir": settings.cache_dir,
        "cache_limit": Cache(settings).limit,
        "cache_bytes_needed": needed,
        "cache_write_bytes_per_second": disk,
        "parsed_samples_per_second": parsing
        and parsing.rows * cpus / max(parsing.cpu_seconds, 1e-3),
        "decoded_samples_per_second": feeding.later,
    }
    # A table's sample was opened to be parsed, so its first epoch here was not a cold one.
    return found | without_files | _judge(found, None if parsing else feeding)


@dataclass(frozen=True, eq=False)
class _Spread(Rule):
    """Keeps so many loose files, from all over the listing."""

    count: int

    def __repr__(self) -> str:
        return f"spread({self.count})"

    def keep(self, addresses: Indices, readers: Readers) -> Indices:
        return np.unique(np.linspace(0, len(addresses) - 1, self.count).astype(np.int64))


def _feeding(dataset: Dataset, count: int, seconds: float) -> probes.Feeding:
    """Time a loader over about `count` samples of the dataset."""
    if not isinstance(dataset._source, FileSource):
        some = dataset.take(count)
    else:
        some = dataset._keeping(_Spread(dataset._source, count))
    largest = 64 if dataset._plan().steps else 1024
    batch_size = max(1, min(largest, len(some) // (2 * usable_cpus())))
    try:
        return probes.feeding(some, batch_size, seconds)
    except UsageError:  # Its arrays differ in shape, so training has a collate_fn of its own.
        return probes.feeding(some, batch_size, seconds, collate_fn=list)


def _judge(found: Report, cold: probes.Feeding | None) -> dict[str, Any]:
    """Each epoch's rate and its limit. The stages work at once, so the slowest sets the rate."""
    needed = found["cache_bytes_needed"]
    disk = found["cache_write_bytes_per_second"]
    fetch = found["read_bytes_per_second"] * found["samples"] / max(1, found["bytes"]) or math.inf
    parse = found["parsed_samples_per_second"] or math.inf
    decode = found["decoded_samples_per_second"]
    reading = _slow_reading(found)
    first = {reading: fetch, "cores": 1 / (1 / parse + 1 / decode)}
    if cold:  # Fetching takes its share of the cores, which only a real run shows.
        limit = reading if cold.fetching else "cores"
        first[limit] = min(first[limit], cold.first)
    later = {"cores": decode}
    if needed and disk:
        first["cache disk"] = disk * found["samples"] / needed
    uncached = max(0.0, 1 - found["cache_limit"] * bool(disk) / needed) if needed else 0.0
    if uncached:
        later["small cache"] = min(fetch, parse) / uncached
    if not found["remote"] and found["bytes"] > max(2 * needed, machine_memory() // 2):
        later["disk"] = fetch  # It is read in place, and is too large to stay in memory.
    limits = [min(rates, key=rates.__getitem__) for rates in (first, later)]
    causes = list(limits)
    if found["images"] and not found["kernel"]:
        causes.insert(0, "no kernel")
    if uncached:
        causes.append("small cache")
    if found["listing_seconds"] > SLOW_LISTING_S:
        causes.append("listing")
    return {
        "first_epoch": {"samples_per_second": first[limits[0]], "limit": limits[0]},
        "later_epochs": {"samples_per_second": later[limits[1]], "limit": limits[1]},
        "advice": [_advice(cause, found) for cause in dict.fromkeys(causes)],
    }


def _slow_reading(found: Report) -> str:
    """What limits reading, as a key of `LIMITS`."""
    if not found["remote"]:
        return "disk"
    if found["latency_seconds"] > DISTANT_S:
        return "distance"
    tiny = found["read_bytes_per_second"] < SMALL_REQUEST * found["requests_per_second"]
    return "tiny files" if tiny else "bandwidth"


def _advice(cause: str, found: Report) -> str:
    warm = "or run `forebay warm` before training."
    match cause:
        case "distance":
            return (
                f"A request takes {found['latency_seconds'] * 1e3:.0f} ms, where 10 to 50 is usual "
                f"within a region. Train in the bucket's region, {warm}"
            )
        case "tiny files":
            return (
                f"Files of {format_size(found['bytes'] // found['files'])} take longer to ask for "
                f"than to arrive. Keep many samples in a file, as Parquet or tar shards do, {warm}"
            )
        case "bandwidth":
            return f"Bytes arrive slower than they can be used. Use a faster network, {warm}"
        case "disk":
            return "Put the files on a faster disk, such as a local SSD."
        case "cache disk":
            return "Point FOREBAY_CACHE_DIR at a faster disk, such as a local SSD."
        case "small cache" if found["cache_write_bytes_per_second"] is None:
            return "The cache cannot be written. Point FOREBAY_CACHE_DIR at a folder that can."
        case "small cache":
            return (
                f"The data takes {format_size(found['cache_bytes_needed'])} in the cache, and what "
                "does not fit is read again each epoch. Raise FOREBAY_CACHE_LIMIT, or point "
                "FOREBAY_CACHE_DIR at a larger disk."
            )
        case "no kernel":
            return str(kernel_advice())
        case "listing":
            return "Listing is slow. Run `forebay index`, and give the reader its file as index=."
    less = "select fewer columns"
    if found["images"]:
        less = "keep smaller images with .decode(image=fb.Resize(256)).cache()"
    return f"If training needs more, use more than {counted(found['cpus'], 'core')}, or {less}."


def lines(report: Report) -> Iterator[str]:
    def rate(size: float) -> str:
        return f"{format_size(round(size))}/s"

    latency = report["latency_seconds"]
    disk = report["cache_write_bytes_per_second"]
    parsed = report["parsed_samples_per_second"]
    cores = counted(report["cpus"], "core")
    crops = f", as {CROP}-pixel random crops" * report["images"]
    yield (
        f"{report['source']}: {report['format']}, {counted(report['files'], 'file')}, "
        f"{format_size(report['bytes'])}"
    )
    measured = {
        "Listing": f"{report['listing_seconds']:.2f} s",
        "Latency": latency and f"{latency * 1e3:.0f} ms",
        "Bandwidth" if report["remote"] else "Reading": (
            f"{rate(report['read_bytes_per_second'])}, in "
            f"{report['requests_per_second']:,.0f} reads a second"
        ),
        "Cache": (
            f"{f'writes {rate(disk)}' if disk else 'cannot be written'}; the data needs "
            f"{format_size(report['cache_bytes_needed'])} of its "
            f"{format_size(report['cache_limit'])}"
        ),
        "Parsing": parsed and f"{_about(parsed)} samples a second on {cores}",
        "Batches": f"{_about(report['decoded_samples_per_second'])} samples a second on {cores}"
        + crops,
    }
    yield from ("", *table([pair for pair in measured.items() if pair[1]], 2), "")
    for title, epoch in (("First epoch", "first_epoch"), ("Later epochs", "later_epochs")):
        yield (
            f"{title}: about {_about(report[epoch]['samples_per_second'])} samples a second, "
            f"limited by {LIMITS[report[epoch]['limit']]}."
        )
    yield from ("", *(f"- {advice}" for advice in report["advice"]))
    if "missing" in report:
        yield from ("", *missing.lines(report["missing"]))


def _about(number: float) -> str:
    rounded = float(f"{number:.2g}")
    return f"{rounded:,.0f}" if rounded >= 10 else f"{rounded:g}"
