"""Where the cache is and how much may be used: from `configure`, the environment or defaults."""

import multiprocessing
import os
from collections import ChainMap
from dataclasses import dataclass

import humanfriendly
import platformdirs

from forebay._errors import UsageError
from forebay._machine import usable_memory

MOST_DEFAULT_MEMORY = 8 * 10**9

_configured: dict[str, str] = {}  # By the names of the variables that they override.
_PROCESS_KEY = "forebay_settings"


@dataclass(frozen=True)
class Settings:
    """The cache's place and the limits, as they were when a dataset or loader started reading."""

    cache_dir: str
    cache_limit: int | None  # None means half of the room on the cache's disk.
    memory_limit: int

    def as_environment(self) -> dict[str, str]:
        """The variables that give another process these settings."""
        return {
            "FOREBAY_CACHE_DIR": self.cache_dir,
            "FOREBAY_CACHE_LIMIT": "" if self.cache_limit is None else str(self.cache_limit),
            "FOREBAY_MEMORY_LIMIT": str(self.memory_limit),
        }


def configure(
    *,
    cache_dir: str | os.PathLike[str] | None = None,
    cache_limit: int | str | None = None,
    memory_limit: int | str | None = None,
) -> None:
    """Override `FOREBAY_CACHE_DIR`, `FOREBAY_CACHE_LIMIT` and `FOREBAY_MEMORY_LIMIT`.

    Settings hold for datasets and loaders that start reading afterwards, in their workers too.
    One left out stays.

        fb.configure(cache_dir="/nvme/cache", cache_limit="500GB", memory_limit="4GB")
    """
    if cache_dir is not None:
        _configured["FOREBAY_CACHE_DIR"] = absolute_path(cache_dir)
    for name, size in (("cache_limit", cache_limit), ("memory_limit", memory_limit)):
        if size is not None:
            _configured[f"FOREBAY_{name.upper()}"] = str(parse_size(size, name))
    _process_config()[_PROCESS_KEY] = _inherited() | _configured


def current_settings() -> Settings:
    variables = ChainMap(_configured, _inherited(), os.environ)

    def size(name: str) -> int | None:
        return parse_size(text, name) if (text := variables.get(name)) else None

    folder = variables.get("FOREBAY_CACHE_DIR") or platformdirs.user_cache_dir("forebay")
    memory = size("FOREBAY_MEMORY_LIMIT")
    if memory is None:
        memory = min(usable_memory() // 4, MOST_DEFAULT_MEMORY)
    return Settings(absolute_path(folder), size("FOREBAY_CACHE_LIMIT"), memory)


def _process_config() -> dict[str, dict[str, str]]:
    """`multiprocessing` copies this to each process that it starts, such as a DataLoader's."""
    return vars(multiprocessing.current_process())["_config"]  # type: ignore[no-any-return]


def _inherited() -> dict[str, str]:
    """What `configure` had set in the process that started this one through `multiprocessing`."""
    return _process_config().get(_PROCESS_KEY, {}) if multiprocessing.parent_process() else {}


def parse_size(size: int | str, name: str) -> int:
    try:
        return int(humanfriendly.parse_size(size if isinstance(size, str) else str(int(size))))
    except (humanfriendly.InvalidSize, TypeError, ValueError, OverflowError):
        raise UsageError(f'{name} is {size!r}. Give bytes or a size such as "50GB".') from None


def absolute_path(path: str | os.PathLike[str]) -> str:
    """With `~` expanded. Links are not followed."""
    return os.path.abspath(os.path.expanduser(path))
