"""From a loader's measurements, name what holds training back and say what to change."""

from collections.abc import Mapping
from typing import NamedTuple

from humanfriendly import format_size

STAGES = ("listing", "fetching", "decoding", "function", "transfer")
NEGLIGIBLE = 0.05  # A wait of this part of the loop's time is not worth advice.
QUICK_LISTING_S = 1.0  # An index would save little of a listing this short.
MANY_RETRIES = 0.05  # More retries than this for each request show a struggling store.
OVERFLOWING = 0.1  # The cache is too small if it refuses this part of the bytes fetched.
SMALL_REQUEST = 64_000  # Fewer bytes than this take far longer to ask for than to arrive.
BY_NODE = (
    'Each epoch gives this node other files: pass shuffle="node" so that it keeps to one share, '
    "and reads later epochs from its own cache."
)


class Setup(NamedTuple):
    """What the advice needs to know of the loader."""

    workers: int = 0
    inline: bool = False
    cpus: int = 1
    rows: bool = False  # Whether it only gathers a table's rows, with no work for each sample.
    no_kernel: str | None = None  # What is being lost, if it decodes images without the kernel.
    fusions: tuple[str, ...] = ()  # What was fused of each recipe of torchvision's.
    fetches_anew: bool = False  # Whether `shuffle="node"` would keep its files on their nodes.


def bottleneck(stats: Mapping[str, float]) -> str:
    """Name what sets the pace. Start-up and a quick listing are left out, as in `_paid_once`."""
    waits = {stage: stats[f"{stage}_seconds"] for stage in STAGES}
    if stats["listing_seconds"] < QUICK_LISTING_S:
        del waits["listing"]
    waited = sum(waits.values())
    if waited <= NEGLIGIBLE * (waited + stats["training_seconds"]):
        return "training"
    stage = max(waits, key=waits.__getitem__)
    if stage == "decoding" and stats["bytes_not_cached"] and not stats["requests"]:
        return "cache"  # A local table is being parsed again each epoch.
    if stage != "fetching":
        return stage
    if stats["retries"] > MANY_RETRIES * stats["requests"]:
        return "retries"
    if stats["bytes_not_cached"] > OVERFLOWING * stats["bytes_fetched"]:
        return "cache"
    return "network" if stats["requests"] else "disk"


def advise(stats: Mapping[str, float], setup: Setup) -> str:
    if not stats["batches"]:
        return "No batch has been taken yet: ask again after some steps of training."
    advice = _remedy(stats, setup)
    if bottleneck(stats) != "training" and _paid_once(stats) > stats["wait_seconds"] / 2:
        return f"Most of the wait was for starting, which is paid once. {advice}"
    return advice


def _paid_once(stats: Mapping[str, float]) -> float:
    """The wait for start-up and a quick listing, which would outweigh any stage in a short run."""
    listing = stats["listing_seconds"]
    return stats["startup_seconds"] + (listing if listing < QUICK_LISTING_S else 0)


def _remedy(stats: Mapping[str, float], setup: Setup) -> str:
    match bottleneck(stats):
        case "listing":
            return (
                "Listing the files takes most of the wait, all of it before the first batch: "
                "if the files no longer change, run `forebay index --snapshot` and give the "
                "reader index=."
            )
        case "retries":
            return (
                f"The store is refusing or dropping requests ({stats['retries']:,} retries): "
                "run fewer jobs against it at once, or fetch the data first with `forebay warm`."
            )
        case "cache" | "network" if setup.fetches_anew:
            return f"Fetching is the limit. {BY_NODE}"
        case "cache":
            return (
                f"The cache had no room for {format_size(stats['bytes_not_cached'])}, which is "
                "read again each epoch: raise FOREBAY_CACHE_LIMIT, or point FOREBAY_CACHE_DIR "
                "at a larger disk."
            )
        case "network":
            small = stats["bytes_fetched"] < SMALL_REQUEST * stats["requests"]
            return (
                f"The network is the limit{', with many small requests' * small}: later epochs "
                "read from the cache, and for the first, run `forebay warm` beforehand or train "
                "in the bucket's region."
            )
        case "disk":
            return (
                "Reading from disk is the limit: put the files, or FOREBAY_CACHE_DIR if they are "
                "remote, on a local SSD."
            )
        case "decoding" if setup.rows:
            return (
                "Parsing and gathering rows is the limit, though only the first epoch parses: "
                f"{_more_cores(setup)}, select fewer columns, or run `forebay warm` beforehand."
            )
        case "decoding" if setup.no_kernel:
            return f"Decoding is the limit. {setup.no_kernel}"
        case "decoding":
            return (
                f"Decoding is the limit: {_more_cores(setup)}, or keep smaller images in the "
                "cache with .decode(image=fb.Resize(256)).cache()."
            )
        case "function" if stats["function_blocked_seconds"] > stats["function_seconds"] / 2:
            workers = "leave out num_workers=0" if setup.inline else "raise num_workers"
            return (
                "Your own functions are the limit, and they mostly wait, as for the network or a "
                "disk: have attach or a reader get the files, which fetches ahead and caches, or "
                f"{workers} so that more of them wait at once."
            )
        case "function":
            return (
                f"Your own functions are the limit: {_more_cores(setup)}, or call them less, with "
                'map_batches, a built-in transform, or .cache("name") after those that are not '
                "random."
            )
        case "transfer":
            return (
                "Copying to the device is the limit: send fewer bytes, such as uint8 images that "
                "are converted and normalised on the device."
            )
    return "Once started, the loader keeps up: training itself sets the pace."


def _more_cores(setup: Setup) -> str:
    if setup.inline:
        return "leave out num_workers=0, which does the work between your steps"
    if 0 < setup.workers < setup.cpus - 1:
        return f"raise num_workers from {setup.workers} towards the {setup.cpus} CPUs here"
    return f"use a machine with more CPUs than the {setup.cpus} here"
