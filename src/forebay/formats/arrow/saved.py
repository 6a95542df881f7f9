"""Which files of a folder from Hugging Face's `save_to_disk` hold its rows, and in what order."""

import json
from collections import defaultdict

import numpy as np

from forebay._errors import FormatError
from forebay.fetch.access import Access
from forebay.storage.listing.listing import Listing

STATE = "state.json"
SPLITS = "dataset_dict.json"


def data_files(listing: Listing, access: Access) -> Listing:
    if not any(name in listing.names.buffer.lower() for name in (STATE.encode(), SPLITS.encode())):
        return listing
    folders: dict[tuple[int, str], dict[str, int]] = defaultdict(dict)
    for number, (origin, path) in enumerate(
        zip(listing.origins.tolist(), listing.names, strict=True)
    ):
        folder, _, name = path.rpartition("/")
        folders[origin, folder][name] = number
    splits = defaultdict[tuple[int, str], list[str]](list)
    for origin, folder in folders:
        parent, _, name = folder.rpartition("/")
        splits[origin, parent] += [name] if name else []
    saved = []
    # Each folder's files take the places that they had among the others, in the saved order.
    chosen = np.arange(len(listing))
    for (origin, folder), files in folders.items():
        if SPLITS in files:
            is_source = folder == listing.folders[origin].rstrip("/")
            _check_one_split(listing, files[SPLITS], splits[origin, folder], is_source)
        if STATE in files and not _plain(files):
            saved.append(files)
        chosen[[at for name, at in files.items() if name.lower().endswith((STATE, SPLITS))]] = -1
    for files, order in zip(
        saved, access.each(lambda f: _order(listing, f, access), saved), strict=True
    ):
        if order is not None:
            chosen[list(files.values())] = order + [-1] * (len(files) - len(order))
    if not (chosen >= 0).any():
        raise FormatError(
            f"found no Arrow file beside {listing.file(0).url}. Give a folder that has some."
        )
    return listing.subset(chosen[chosen >= 0])


def _plain(files: dict[str, int]) -> bool:
    """Whether the names say it all, so that thousands of folders need not each be read."""
    count = len(files) - 1
    return count > 0 and all(f"data-{at:05d}-of-{count:05d}.arrow" in files for at in range(count))


def _order(listing: Listing, files: dict[str, int], access: Access) -> list[int] | None:
    file = listing.file(files[STATE])
    try:
        state = json.loads(access.read([file.whole])[0])
        names = list(dict.fromkeys(entry["filename"] for entry in state["_data_files"]))
    except (KeyError, TypeError, ValueError):
        return None  # Some other program's.
    if state.get("_indices_data_files") or state.get("_indices_files"):
        raise FormatError(
            f"{file.url} selects rows through a separate file, as early versions of `datasets` "
            "did. Load the folder with a recent version and save it again."
        )
    if missing := [name for name in names if name not in files]:
        raise FormatError(
            f"{file.url} lists {missing[0]}, which is not there. Copy the whole folder, or read "
            "the files that are with a pattern such as folder/data-*.arrow."
        )
    return [files[name] for name in names]


def _check_one_split(listing: Listing, marker: int, splits: list[str], is_source: bool) -> None:
    if len(splits) > 1 or (splits and is_source):
        folder = listing.file(marker).url.removesuffix(SPLITS)
        raise FormatError(
            f"{folder} is a DatasetDict with the splits {', '.join(splits)}. "
            f"Read one of them, such as {folder}{'train' if 'train' in splits else splits[0]}."
        )
