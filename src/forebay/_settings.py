"""Where the cache is and how much may be used: from `configure`, the environment or defaults."""

import math
import multiprocessing
import os
import sys
from collections import ChainMap
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import humanfriendly
import platformdirs

from forebay._errors import UsageError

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
        allowed = min([machine_memory(), *_cgroup_numbers("memory.max")])
        memory = min(allowed // 4 // _ranks_here(), MOST_DEFAULT_MEMORY)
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


def machine_memory() -> int:
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")


def usable_cpus() -> int:
    """This process's part of the CPUs that its affinity, its container and Ray allow."""
    affinity = getattr(os, "sched_getaffinity", None)
    cpus = len(affinity(0)) if affinity else os.cpu_count() or 1
    if len(quota := _cgroup_numbers("cpu.max")) == 2:
        cpus = min(cpus, math.ceil(quota[0] / quota[1]))
    return max(1, min(cpus, _ray_cpus()) or cpus // _ranks_here())


def _ray_cpus() -> int:
    """What Ray gave this task, trial or Train worker. 0 outside one, or if it asked for none."""
    ray = sys.modules.get("ray")
    if ray is None or not ray.is_initialized():
        return 0
    context = ray.get_runtime_context()
    if context.worker.mode != ray.WORKER_MODE:
        return 0
    return math.ceil(float(context.get_assigned_resources().get("CPU", 0)))


def _ranks_here() -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE") or 1)


def _cgroup_numbers(name: str) -> list[int]:
    with suppress(OSError, ValueError):  # No cgroup, or its limit is "max".
        return [int(word) for word in Path("/sys/fs/cgroup", name).read_text().split()]
    return []


def absolute_path(path: str | os.PathLike[str]) -> str:
    """With `~` expanded. Links are not followed."""
    return os.path.abspath(os.path.expanduser(path))
